"""The layers and losses of ``torch.nn``, on the tuned layers wherever there is one."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax import layers
from optim_jax.layers import recurrent
from optim_jax.pytorch.operations.random import dropout
from optim_jax.pytorch.operations.registry import Draws, lowering

Array = jax.Array
_REDUCTIONS = ("none", "mean", "sum")  # by PyTorch's numbers for them

lowering("conv1d", "conv2d", "conv3d")(layers.conv)


@lowering("convolution", takes_result=True)
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    _: Sequence[int],
    groups: int,
    *,
    result: Any,
) -> Array:
    settings = stride, padding, dilation, groups
    if not is_transposed:
        return layers.conv(x, weight, bias, *settings)
    # It is the gradient of a convolution. With output_padding, that may have windows to spare.
    like = jnp.zeros(result.shape, x.dtype)
    image, transposed = jax.vjp(lambda y: layers.conv(y, weight, None, *settings), like)
    spare = [(0, more - own) for more, own in zip(image.shape, x.shape, strict=True)]
    (y,) = transposed(jnp.pad(x, spare))
    return y if bias is None else y + _by_channel(bias, y)


def _by_channel(values: Array, x: Array) -> Array:
    return values.reshape(-1, *(1,) * (x.ndim - 2))


@lowering("layer_norm")
def layer_norm(x: Array, shape: Any, weight: Any, bias: Any, eps: float, *_: Any) -> Array:
    return layers.layer_norm(x, shape, weight, bias, eps)


lowering("rms_norm")(layers.rms_norm)


@lowering("group_norm", promotes=True)
def group_norm(x: Array, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Array:
    """With the channels last, as the convolutions around it have them."""
    last = jnp.moveaxis(x, 1, -1)
    places = last.reshape(len(x), math.prod(x.shape[2:]), x.shape[1])

    def mean(values: Array) -> Array:
        by_group = values.mean(1).reshape(len(x), 1, groups, x.shape[1] // groups)
        return jnp.repeat(by_group.mean(-1), by_group.shape[-1], axis=-1)

    centred = places - mean(places)
    y = centred * jax.lax.rsqrt(mean(centred * centred) + eps)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return jnp.moveaxis(y.reshape(last.shape), -1, 1)


@lowering("_native_batch_norm_legit_functional")
def batch_norm(x: Array, weight: Any, bias: Any, mean: Any, var: Any, *settings: Any) -> Any:
    y, mean, var = layers.batch_norm(x, mean, var, weight, bias, *settings)
    return y, None, None, mean, var


@lowering("_native_batch_norm_legit_no_training")
def batch_norm_in_evaluation(
    x: Array, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any
) -> Array:
    return layers.batch_norm(x, mean, var, weight, bias, False, *rest).output


@lowering("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(x: Array, weight: Any, bias: Any, *settings: Any) -> Array:
    return layers.batch_norm(x, None, None, weight, bias, *settings).output


@lowering("scaled_dot_product_attention", takes_draws=True)
def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    p: float,
    is_causal: bool,
    *,
    scale: float | None,
    draws: Draws,
    **_: Any,
) -> Array:
    heads = max(math.prod(x.shape[-3:-2]) for x in (query, key, value))
    if query.ndim > 2 and query.shape[-3] == 1 < heads:
        query = jnp.repeat(query, heads, axis=-3)
    attend = partial(layers.attention, query, key, value, mask, is_causal=is_causal, scale=scale)
    if not p:
        return attend()
    if draws.keeps_all:
        return attend() * (1 / (1 - p) if p < 1 else 0)
    return attend(dropout_p=p, dropout_key=draws.key)


@lowering("optim_jax::rnn", takes_draws=True)
def rnn(
    kind: str,
    x: Array,
    first: Sequence[Array],
    weights: Sequence[Array],
    lengths: Array | None,
    has_biases: bool,
    depth: int,
    p: float,
    is_bidirectional: bool,
    *,
    draws: Draws,
) -> list[Array]:
    """All layers of an ``nn.RNN``, ``LSTM`` or ``GRU``, with time on the first axis."""
    directions = 1 + is_bidirectional
    each = len(weights) // (depth * directions)
    states = []
    for layer in range(depth):
        if layer and p:
            x, _ = dropout(x, p, draws=draws.fold_in(layer))
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own: list[Any] = list(weights[index * each : (index + 1) * each])
            own[2:2] = [] if has_biases else [None, None]
            state = tuple(part[index] for part in first)
            output, last = _one_direction(kind, x, own, state, lengths, bool(index % directions))
            outputs.append(output)
            states.append(last)
        x = jnp.concatenate(outputs, axis=-1)
    return [x, *map(jnp.stack, zip(*states, strict=True))]


def _one_direction(
    kind: str, x: Array, weights: list[Any], state: Any, lengths: Array | None, reverse: bool
) -> tuple[Array, recurrent.State]:
    if kind == "gru":
        output, h = layers.gru(x, *weights, state=state[0], lengths=lengths, reverse=reverse)
        return output, (h,)
    if kind == "lstm" and len(weights) == 4:
        return layers.lstm(x, *weights, state=state, lengths=lengths, reverse=reverse)
    states_of = partial(_plain_states, kind)
    return recurrent.over_steps(states_of, x, tuple(weights), state, lengths, reverse, False)


def _plain_states(kind: str, x: Array, first: recurrent.State, *weights: Any) -> recurrent.State:
    """The states of the layers that have no tuned form: ``nn.RNN``, and an LSTM's ``proj_size``."""
    weight_ih, weight_hh, bias_ih, bias_hh, *projection = weights

    def step(state: recurrent.State, gates: Array) -> tuple[recurrent.State, recurrent.State]:
        product = layers.linear(state[0], weight_hh, bias_hh)
        if projection:
            h, c = recurrent.lstm_cell(state, gates, product)
            state = layers.linear(h, *projection), c
        else:
            state = ((jnp.tanh if kind == "rnn_tanh" else jax.nn.relu)(gates + product),)
        return state, state

    gates = layers.linear(x, weight_ih, bias_ih)
    # Under shard_map, the first state must differ between devices as the later ones do.
    first = tuple(part + jnp.zeros_like(gates[0, :, :1]) for part in first)
    return jax.lax.scan(step, first, gates)[1]


def _reduced(losses: Array, reduction: int) -> Array:
    return (losses, losses.mean(), losses.sum())[reduction]


@lowering("cross_entropy_loss")
def cross_entropy(
    logits: Array, target: Array, weight: Any, reduction: int, ignore_index: int, smoothing: float
) -> Array:
    options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": smoothing}
    return layers.cross_entropy(logits, target, weight, reduction=_REDUCTIONS[reduction], **options)


@lowering("binary_cross_entropy", promotes=True)
def binary_cross_entropy(p: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    losses = _binary_cross_entropy(p, target)
    return _reduced(losses if weight is None else losses * weight, reduction)


@jax.custom_jvp
def _binary_cross_entropy(p: Array, target: Array) -> Array:
    return (target - 1) * jnp.maximum(jnp.log1p(-p), -100) - target * jnp.maximum(jnp.log(p), -100)


_binary_cross_entropy.defjvps(
    lambda dp, _, p, target: dp * (p - target) / jnp.maximum(p * (1 - p), jnp.float32(1e-12)),
    lambda dtarget, _, p, target: -dtarget * jax.scipy.special.logit(p),
)


@lowering("optim_jax::ctc_loss")
def ctc_loss(log_probs: Array, targets: Array, frames: Array, lengths: Array, blank: int) -> Array:
    """Each row's loss, which is infinite if no alignment exists.

    Optax normalizes the ``log_probs`` once more, which gives PyTorch's gradient: that for logits.
    """
    if targets.ndim == 1:  # the rows' targets, one after another
        starts = jnp.cumsum(lengths) - lengths
        targets = targets.at[starts[:, None] + jnp.arange(len(log_probs))].get(mode="clip")

    def paddings(counts: Array, size: int) -> Array:
        return (jnp.arange(size) >= counts[:, None]).astype(log_probs.dtype)

    late = paddings(frames, len(log_probs))
    unused = paddings(lengths, targets.shape[1])
    losses = optax.ctc_loss(log_probs.swapaxes(0, 1), late, targets, unused, blank_id=blank)
    losses -= jax.lax.stop_gradient(jax.nn.logsumexp(log_probs, -1).T.sum(1, where=late == 0))
    repeats = jnp.sum((targets[:, 1:] == targets[:, :-1]) & (unused[:, 1:] == 0), axis=1)
    return jnp.where((lengths + repeats > frames), jnp.inf, losses)
