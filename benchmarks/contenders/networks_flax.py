"""The ResNet, the LSTM and the encoder in ordinary Flax (linen), for ``as_function``."""

from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from flax import traverse_util

from benchmarks.contenders import networks
from benchmarks.contenders.networks import CLASSES, VOCABULARY
from benchmarks.racing.harness import Work
from optim_jax.models import as_function


class ResNet(nn.Module):
    sizes: networks.ResNet

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def normed(name: str, x: jax.Array, channels: int, size: int, stride: int = 1) -> jax.Array:
            settings = channels, (size, size), stride, size // 2
            x = nn.Conv(*settings, use_bias=False, name=f"{name}.conv")(x)
            return nn.BatchNorm(not train, momentum=0.9, name=f"{name}.norm")(x)

        x = nn.relu(normed("stem", x, self.sizes.channels[0], 3))
        for i, channels in enumerate(self.sizes.channels):
            y = nn.relu(normed(f"blocks.{i}.first", x, channels, 3, 2 if i else 1))
            y = normed(f"blocks.{i}.second", y, channels, 3)
            x = nn.relu(y + (normed(f"blocks.{i}.shortcut", x, channels, 1, 2) if i else x))
        return nn.Dense(CLASSES, name="head")(x.mean((1, 2)))


class LSTM(nn.Module):
    sizes: networks.LSTM

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, self.sizes.features, name="tokens")(ids)
        for i in range(self.sizes.layers):
            x = nn.RNN(nn.OptimizedLSTMCell(self.sizes.hidden, name=f"l{i}"))(x)
        return nn.Dense(CLASSES, name="head")(x[:, -1])


class Encoder(nn.Module):
    sizes: networks.Encoder

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        width, mask = self.sizes.width, (ids != 0)[:, None, None]
        x = nn.Embed(VOCABULARY, width, name="tokens")(ids)
        x += nn.Embed(self.sizes.length, width, name="positions").embedding
        for name in (f"layers.{i}" for i in range(self.sizes.layers)):
            y = nn.MultiHeadAttention(self.sizes.heads, name=f"{name}.self_attn")(x, mask=mask)
            x = nn.LayerNorm(1e-5, name=f"{name}.norm1")(x + y)
            y = nn.gelu(nn.Dense(4 * width, name=f"{name}.linear1")(x), approximate=False)
            y = nn.Dense(width, name=f"{name}.linear2")(y)
            x = nn.LayerNorm(1e-5, name=f"{name}.norm2")(x + y)
        return nn.Dense(CLASSES, name="head")(x[:, 0])


def _converted(weights: dict[str, np.ndarray], path: tuple[str, ...]) -> np.ndarray:
    """PyTorch's elements for one of Flax's weights, in Flax's order."""
    module, *part, kind = path
    name = "bias" if kind == "bias" else "weight"
    if not part:
        w = weights[f"{module}.{name}"]
    elif part == ["out"]:
        w = weights[f"{module}.out_proj.{name}"]
    elif module.endswith("self_attn"):
        w = np.split(weights[f"{module}.in_proj_{name}"], 3)["qkv".index(part[0][0])]
    else:
        source, gate = part[0]
        w = weights[f"lstm.{name}_{source}h_{module}"]
        w = w + weights[f"lstm.bias_ih_{module}"] if kind == "bias" else w
        w = np.split(w, 4)["ifgo".index(gate)]
    return np.moveaxis(w, (0, 1), (-1, -2)) if kind == "kernel" else w


def train(network: networks.Network, *, tuned: bool = True) -> Work:
    """Through ``as_function`` or, if not ``tuned``, with Flax's layers as they come."""
    kinds = {networks.ResNet: ResNet, networks.LSTM: LSTM, networks.Encoder: Encoder}
    model, weights = kinds[type(network)](network), networks.weights_of(network)
    batches = [
        (x.transpose(0, 2, 3, 1).copy() if x.ndim == 4 else x, y)
        for x, y in networks.batches_of(network)
    ]
    forward, params, model_state = as_function(model, batches[0][0])
    params = traverse_util.path_aware_map(
        lambda path, w: _converted(weights, path).reshape(w.shape), params
    )

    def untuned(params: Any, x: jax.Array, model_state: Any) -> Any:
        if model_state is None:
            return model.apply({"params": params}, x), None
        return model.apply({"params": params, **model_state}, x, True, mutable=list(model_state))

    criterion = optax.softmax_cross_entropy_with_integer_labels
    fn = forward if tuned else untuned
    return networks.in_our_step(fn, params, model_state, batches, criterion)
