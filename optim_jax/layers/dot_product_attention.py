"""Scaled dot-product attention: in blocks on a CPU, and with cuDNN's kernel on a GPU."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from optim_jax import _checks
from optim_jax._branches import apart
from optim_jax._trees import wide_dtype, widen
from optim_jax.layers import cudnn
from optim_jax.layers.forms import WithDerivative, by_device, layer
from optim_jax.layers.products import matmul
from optim_jax.layers.random import bernoulli

_MOST_KEYS_STORED = 256  # with more, the backward pass computes the scores again
_SCORES_AT_ONCE = 2**21  # on a CPU, when they are computed again
_LEAST_BLOCK = 64
_MOST_BLOCKS = 8  # of queries, for which causal attention skips the later keys
_KEPT = "attention"  # the name of what is stored even then


class Operands(NamedTuple):
    """Each has an axis of rows and one of heads first. In the last two, these may have length 1.

    ``bias`` is added to the scores, and ``dropout_keys`` has the source of each head's dropout.
    """

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None
    dropout_keys: jax.Array | None


@layer
def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    attn_mask: jax.Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """Attend as ``torch.nn.functional.scaled_dot_product_attention`` does.

    A query that may see no key gives zeros. Past 256 keys, the scores are not kept for the backward
    pass. In 16 bits on an NVIDIA GPU, cuDNN's fused kernel does the work if there is no dropout.

    Args:
        query: Any leading axes, and then heads, positions and features.
        key: Likewise. With fewer heads than ``query``, each serves a group of its heads.
        value: The same heads and positions as ``key``.
        attn_mask: True where a query may see a key, or numbers to add to the scores. It is
            broadcast to the leading axes, heads, queries and keys.
        dropout_p: The share of the attention weights to drop.
        is_causal: No query sees a key at a later position. A mask may be given as well.
        scale: The factor of the scores; by default one over the root of the number of features.
        dropout_key: The source of dropout, from ``jax.random.key``.

    Returns:
        ``query``'s axes, with ``value``'s features.

    >>> x = jnp.ones((8, 4, 10, 16))  # rows, heads, positions, features
    >>> attention(x, x[:, :2], x[:, :2], is_causal=True).shape
    (8, 4, 10, 16)
    """
    _checks.up_to_one(dropout_p=dropout_p)
    if dropout_p and dropout_key is None:
        raise ValueError("dropout needs a dropout_key")
    if min(x.ndim for x in (query, key, value)) < 2 or not _fit(query, key, value):
        raise ValueError(
            "query, key and value must end in heads, positions and features that fit, but have "
            f"shapes {query.shape}, {key.shape} and {value.shape}"
        )
    leading = jnp.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))
    ndim = max(x.ndim for x in (query, key, value))
    dtype = jnp.result_type(query, key, value)
    query, key, value = (as_rows(x, leading, True).astype(dtype) for x in (query, key, value))
    bias = keys = None
    if attn_mask is not None:
        bias = as_rows(_as_bias(attn_mask, (*leading, *query.shape[1:3], key.shape[2])), leading)
    if dropout_p and dropout_key is not None:
        keys = jax.random.split(dropout_key, query.shape[:2])
    y = attend(Operands(query, key, value, bias, keys), dropout_p, is_causal, scale)
    return y.reshape((*leading, *y.shape[1:])[-ndim:])


def _fit(query: jax.Array, key: jax.Array, value: jax.Array) -> bool:
    heads = [math.prod(x.shape[-3:-2]) for x in (query, key, value)]
    has_groups = heads[1] == heads[2] and heads[0] % heads[1] == 0
    return has_groups and query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2]


def _as_bias(mask: jax.Array, scores: tuple[int, ...]) -> jax.Array:
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(own not in (1, wanted) for own, wanted in sizes):
        raise ValueError(f"attn_mask has shape {mask.shape}, but the scores have {scores}")
    if jnp.issubdtype(mask.dtype, jnp.integer):
        raise TypeError("attn_mask holds whole numbers: convert it to bool, or to float as a bias")
    return jnp.where(mask, 0.0, -jnp.inf) if mask.dtype == bool else mask


def as_rows(x: jax.Array, leading: tuple[int, ...], in_full: bool = False) -> jax.Array:
    """Merge the ``leading`` axes, before the last three. An array that all share keeps one row."""
    x = x.reshape((1,) * (len(leading) + 3 - x.ndim) + x.shape)
    if in_full or math.prod(x.shape[:-3]) > 1:
        x = jnp.broadcast_to(x, leading + x.shape[-3:])
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


@partial(jax.jit, static_argnums=(1, 2, 3))
def attend(operands: Operands, dropout: float, is_causal: bool, scale: float | None) -> jax.Array:
    """:func:`attention` on checked operands."""
    scale = operands.query.shape[-1] ** -0.5 if scale is None else scale
    settings: dict[str, Any] = {"dropout": dropout, "is_causal": is_causal, "scale": scale}
    plain: Callable[[Operands], jax.Array] = partial(_plain, **settings)
    special: dict[str, Callable[[Operands], jax.Array]] = {}
    if all(x.size for x in operands[:3]):
        special["cpu"] = partial(_on_cpu, **settings)
    if not dropout and operands.value.shape == operands.key.shape:
        arrays, reference = operands[:4], lambda *arrays: plain(Operands._make([*arrays, None]))
        if fused := cudnn.kernel_for(reference, *arrays, is_causal=is_causal, scale=scale):
            special["cuda"] = lambda operands: fused(*operands[:4])
    is_long = operands.key.shape[2] > _MOST_KEYS_STORED
    return by_device(jax.checkpoint(plain) if is_long else plain, operands, **special)


def _plain(operands: Operands, dropout: float, is_causal: bool, scale: float) -> jax.Array:
    query, key, value, bias, sources = _ungrouped(operands)
    scores = widen(query @ key.mT) * scale
    if bias is not None:
        scores += bias.astype(scores.dtype)
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[2], key.shape[2], dtype=bool), scores, -jnp.inf)
    weights, total = _exponentials(scores)
    weights /= total
    if dropout:
        weights *= _dropout_factors(sources, dropout, weights.shape[2:], weights.dtype)
    return weights.astype(value.dtype) @ value


def _ungrouped(operands: Operands) -> Operands:
    """Give each head of the queries its own keys and values."""
    group = operands.query.shape[1] // operands.key.shape[1]
    key, value = (x if group == 1 else jnp.repeat(x, group, axis=1) for x in operands[1:3])
    return operands._replace(key=key, value=value)


def _exponentials(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The numerators and the denominator of a softmax, which is zero if no score is above -inf."""
    lowest = jnp.finfo(scores.dtype).min
    highest = jax.lax.stop_gradient(scores).max(-1, keepdims=True, initial=lowest)
    numerators = jnp.exp(scores - checkpoint_name(highest, _KEPT))
    total = numerators.sum(-1, keepdims=True)
    return numerators, checkpoint_name(jnp.where(total == 0, 1, total), _KEPT)


def _dropout_factors(keys: Any, dropout: float, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    draw = partial(bernoulli, p=1 - dropout, shape=shape)
    is_kept = jax.vmap(jax.vmap(draw))(keys)
    return is_kept.astype(dtype) * (1 / (1 - dropout) if dropout < 1 else 0)


def _on_cpu(operands: Operands, dropout: float, is_causal: bool, scale: float) -> jax.Array:
    query, key, value, bias, keys = _ungrouped(operands)
    laid = Operands(query * scale, key.mT, value.mT, bias, keys)
    if is_causal:  # stored so, the blocks' gradients are added as they come from their products
        laid = jax.lax.optimization_barrier(laid)
    in_blocks = partial(_in_blocks, dropout=dropout, is_causal=is_causal)
    if key.shape[2] <= _MOST_KEYS_STORED:
        return in_blocks(laid).astype(query.dtype)
    # A few heads at a time, whose scores then stay in the processor's cache.
    policy = jax.checkpoint_policies.save_only_these_names(_KEPT)
    again = jax.checkpoint(in_blocks, prevent_cse=False, policy=policy)
    room = _SCORES_AT_ONCE // (query.shape[2] * key.shape[2])
    of_rows = partial(_in_parts, again, axis=1, most=room)
    return _in_parts(of_rows, laid, axis=0, most=room // query.shape[1]).astype(query.dtype)


def _in_parts(
    fn: Callable[[Operands], jax.Array], operands: Operands, axis: int, most: int
) -> jax.Array:
    """Apply ``fn`` in a loop to equal parts of an axis, of up to ``most`` places each."""
    length = operands.query.shape[axis]
    size = max(n for n in range(1, max(min(most, length), 1) + 1) if length % n == 0)
    if size == length:  # outside a loop or a branch, XLA would store the scores after all
        return fn(operands) if axis else apart(fn, operands)

    def divided(x: jax.Array | None) -> jax.Array | None:
        if x is None or x.shape[axis] != length:
            return None
        return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis, 0)

    def one(parts: list[Any]) -> jax.Array:
        pairs = zip(parts, operands, strict=True)
        return fn(Operands._make(shared if own is None else own for own, shared in pairs))

    y = jnp.moveaxis(jax.lax.map(one, list(map(divided, operands))), 0, axis)
    return y.reshape(*y.shape[:axis], length, *y.shape[axis + 2 :])


def _in_blocks(operands: Operands, dropout: float, is_causal: bool) -> jax.Array:
    """Take the queries in blocks, each with the keys that it may see.

    The keys and values come with their positions last.
    """
    queries = operands.query.shape[2]
    keys = operands.key.shape[3]
    factors = None
    if dropout:
        factors = _dropout_factors(
            operands.dropout_keys, dropout, (queries, keys), wide_dtype(operands.query)
        )
    # An axis of length 1 would keep XLA from multiplying an operand as it lies.
    single = [axis for axis in (0, 1) if operands.query.shape[axis] == 1]
    query, key, value, bias, factors = jax.tree.map(
        partial(jnp.squeeze, axis=tuple(single)), (*operands[:4], factors)
    )
    blocks = min(max(queries // _LEAST_BLOCK, 1), _MOST_BLOCKS) if is_causal else 1
    results = []
    for start, stop in itertools.pairwise(queries * i // blocks for i in range(blocks + 1)):
        seen = min(stop, keys) if is_causal else keys
        window = partial(_window, queries=slice(start, stop), keys=slice(seen))
        scores = widen(matmul(query[..., start:stop, :], key[..., :seen]))
        if bias is not None:
            scores += window(bias).astype(scores.dtype)
        if is_causal:
            scores += jnp.where(jnp.tri(stop - start, seen, start, bool), 0.0, -jnp.inf)
        results.append(_mix(scores, value[..., :seen].mT, jax.tree.map(window, factors)))
    return jnp.expand_dims(jnp.concatenate(results, axis=-2), single)


def _window(x: jax.Array, queries: slice, keys: slice) -> jax.Array:
    return x[..., queries if x.shape[-2] > 1 else slice(1), keys]


@WithDerivative
def _mix(scores: jax.Array, value: jax.Array, factors: jax.Array | None) -> jax.Array:
    """``(softmax(scores) * factors) @ value``. Only the small result is divided by the total."""
    numerators, total = _exponentials(scores)
    kept = numerators if factors is None else numerators * factors
    return kept.astype(value.dtype) @ value / total


@_mix.defjvp
def _mix_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    (scores, value, factors) = primals
    (dscores, dvalue, _) = tangents
    numerators, total = _exponentials(scores)
    changes = numerators * dscores
    both = (x if factors is None else x * factors for x in (numerators, changes))
    kept, dkept = (x.astype(value.dtype) for x in both)
    mixed, dmixed = jax.jvp(matmul, (kept, value), (dkept, dvalue))
    y = checkpoint_name(mixed / total, _KEPT)
    return y, (dmixed - y * changes.sum(-1, keepdims=True)) / total
