"""Putting the tuned layers behind Flax's own, for the calls that ``as_function`` makes.

A layer keeps its weights and its meaning. One that the user has given another function, a precision
or an option that has no tuned form is left alone.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from optim_jax._sharding import mesh_of
from optim_jax.layers import convolution, products
from optim_jax.layers.dot_product_attention import Operands, as_rows, attend
from optim_jax.models import tuned_rnn


def _tuned_attention(original: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    @functools.wraps(original)  # linen passes only the options that the signature names
    def attention_fn(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> Any:
        rest, operands = dict(options), (query, key, value)
        mask, is_causal = rest.pop("mask", None), rest.pop("is_causal", False)
        dropout = rest.pop("dropout_rate") * (not rest.pop("deterministic"))
        source, is_shared = rest.pop("dropout_rng"), rest.pop("broadcast_dropout")
        is_usual = rest.pop("dtype") in (None, query.dtype) and not any(rest.values())
        is_usual &= products.is_ordinary(query, key) and products.is_ordinary(key, value)
        mesh = mesh_of(operands)
        if not is_usual or (dropout and not is_shared) or (mesh is not None and mesh.explicit_axes):
            return original(*operands, **options)
        return _attention(
            *operands, mask, source[None, None] if dropout else None, dropout, is_causal
        )

    return attention_fn


def _attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    dropout_keys: jax.Array | None,
    dropout: float,
    is_causal: bool,
) -> jax.Array:
    """With Flax's order of axes, and its mean of all values for a query that may see no key."""
    leading, bias = query.shape[:-3], None
    query, key, value = (as_rows(x, leading).swapaxes(1, 2) for x in (query, key, value))
    if mask is not None:
        seen = as_rows(jnp.asarray(mask, bool), leading)
        if is_causal:
            seen &= jnp.tri(query.shape[2], key.shape[2], dtype=bool)[None, None]
        is_blind = ~seen.any(-1, keepdims=True)
        query, bias = jnp.where(is_blind, 0, query), jnp.where(seen | is_blind, 0.0, -jnp.inf)
    operands = Operands(query, key, value, bias, dropout_keys)
    y = attend(operands, dropout, is_causal and mask is None, None).swapaxes(1, 2)
    return y.reshape(leading + y.shape[1:])


# The layers that take a function, the field that holds it, its default, and what we put there.
_FIELDS: list[tuple[tuple[type, ...], str, Any, Callable[..., Any]]] = [
    ((nnx.Linear,), "dot_general", jax.lax.dot_general, products.dot_general),
    (
        (nnx.LinearGeneral, linen.Dense, linen.DenseGeneral),
        "dot_general",
        None,
        products.dot_general,
    ),
    (
        (nnx.Conv,),
        "conv_general_dilated",
        jax.lax.conv_general_dilated,
        convolution.conv_general_dilated,
    ),
    ((linen.Conv,), "conv_general_dilated", None, convolution.conv_general_dilated),
    (
        (nnx.MultiHeadAttention,),
        "attention_fn",
        nnx.dot_product_attention,
        _tuned_attention(nnx.dot_product_attention),
    ),
    (
        (linen.MultiHeadDotProductAttention,),
        "attention_fn",
        linen.dot_product_attention,
        _tuned_attention(linen.dot_product_attention),
    ),
]


def tune_nnx(model: nnx.Module) -> None:
    """Change the layers of ``model``, which must be a copy of the user's."""
    for _, layer in nnx.iter_graph(model):
        _replace_function(layer)
        if type(layer) is nnx.RNN:
            object.__setattr__(layer, "__class__", tuned_rnn.RNN)


def tune_linen(
    method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], context: Any
) -> Any:
    """For ``linen.intercept_methods``. The layer that it changes lasts for only one ``apply``."""
    layer = context.module
    if context.method_name == "__call__" and layer.scope is not None:
        _replace_function(layer)
        if type(layer) is linen.RNN:
            return tuned_rnn.call(layer, method, *args, **kwargs)
    return method(*args, **kwargs)


def _replace_function(layer: Any) -> None:
    for kinds, field, default, tuned in _FIELDS:
        if isinstance(layer, kinds) and getattr(layer, field) is default:
            object.__setattr__(layer, field, tuned)
