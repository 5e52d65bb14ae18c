"""The ResNet, the LSTM and the encoder built from ``optim_jax.layers``, in PyTorch's layouts."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.contenders import networks
from benchmarks.racing.harness import Work
from optim_jax import layers

Weights = dict[str, jax.Array]


def _pair(w: Weights, name: str) -> tuple[jax.Array, jax.Array]:
    return w[f"{name}.weight"], w[f"{name}.bias"]


def resnet(sizes: networks.ResNet, w: Weights, x: jax.Array, model_state: Any) -> Any:
    statistics = {}

    def normed(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
        kernel = w[f"{name}.conv.weight"]
        x = layers.conv(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        x, *statistics[name] = layers.batch_norm(
            x, *model_state[name], *_pair(w, f"{name}.norm"), training=True
        )
        return x

    x = jax.nn.relu(normed("stem", x))
    for i in range(len(sizes.channels)):
        y = jax.nn.relu(normed(f"blocks.{i}.first", x, 2 if i else 1))
        y = normed(f"blocks.{i}.second", y)
        x = jax.nn.relu(y + (normed(f"blocks.{i}.shortcut", x, 2) if i else x))
    return layers.linear(x.mean((2, 3)), *_pair(w, "head")), statistics


def lstm(sizes: networks.LSTM, w: Weights, ids: jax.Array) -> jax.Array:
    x = layers.embedding(ids, w["tokens.weight"])
    for i in range(sizes.layers):
        own = (w[f"lstm.{name}_l{i}"] for name in "weight_ih weight_hh bias_ih bias_hh".split())
        x, _ = layers.lstm(x, *own, batch_first=True)
    return layers.linear(x[:, -1], *_pair(w, "head"))


def encoder(sizes: networks.Encoder, w: Weights, ids: jax.Array) -> jax.Array:
    x = layers.embedding(ids, w["tokens.weight"]) + w["positions.weight"]
    for name in (f"layers.{i}" for i in range(sizes.layers)):
        own = (w[f"{name}.self_attn.in_proj_{part}"] for part in ("weight", "bias"))
        parts = jnp.split(layers.linear(x, *own), 3, axis=-1)
        heads_first = (y.reshape(*ids.shape, sizes.heads, -1).swapaxes(1, 2) for y in parts)
        y = layers.attention(*heads_first, (ids != 0)[:, None, None]).swapaxes(1, 2)
        y = layers.linear(y.reshape(x.shape), *_pair(w, f"{name}.self_attn.out_proj"))
        x = layers.layer_norm(x + y, sizes.width, *_pair(w, f"{name}.norm1"))
        y = layers.gelu(layers.linear(x, *_pair(w, f"{name}.linear1")))
        y = layers.linear(y, *_pair(w, f"{name}.linear2"))
        x = layers.layer_norm(x + y, sizes.width, *_pair(w, f"{name}.norm2"))
    return layers.linear(x[:, 0], *_pair(w, "head"))


def train(network: networks.Network) -> Work:
    weights = networks.weights_of(network)
    kinds = {networks.ResNet: resnet, networks.LSTM: lstm, networks.Encoder: encoder}
    statistics = {
        name.removesuffix(".norm.bias"): [0 * w, 0 * w + 1]
        for name, w in weights.items()
        if name.endswith(".norm.bias")
    }
    forward, batches = partial(kinds[type(network)], network), networks.batches_of(network)
    return networks.in_our_step(forward, weights, statistics or None, batches, layers.cross_entropy)
