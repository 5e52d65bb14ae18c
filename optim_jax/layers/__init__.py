"""Layers as pure functions of arrays, with PyTorch's semantics and in forms that XLA runs fast."""

from optim_jax.layers.activations import gelu
from optim_jax.layers.convolution import conv
from optim_jax.layers.dot_product_attention import attention
from optim_jax.layers.lookup import embedding
from optim_jax.layers.losses import cross_entropy
from optim_jax.layers.normalization import batch_norm, layer_norm, rms_norm
from optim_jax.layers.pooling import adaptive_avg_pool, avg_pool, max_pool
from optim_jax.layers.products import linear
from optim_jax.layers.recurrent import gru, lstm
from optim_jax.layers.rematerialization import remat

__all__ = [
    "adaptive_avg_pool",
    "attention",
    "avg_pool",
    "batch_norm",
    "conv",
    "cross_entropy",
    "embedding",
    "gelu",
    "gru",
    "layer_norm",
    "linear",
    "lstm",
    "max_pool",
    "remat",
    "rms_norm",
]
