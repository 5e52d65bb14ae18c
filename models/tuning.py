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
from flax.linen.recurrent import flip_sequences

from optim_jax._sharding import mesh_of
from optim_jax.layers import convolution, products
from optim_jax.layers.dot_product_attention import Operands, as_rows, attend
from optim_jax.layers.products import dot_general
from optim_jax.layers.recurrent import gru_states, lstm_states

# For each cell, the names of the layers that read the input and of those that read the state.
_PARTS = {
    linen.LSTMCell: ("ii if ig io", "hi hf hg ho"),
    linen.OptimizedLSTMCell: ("ii if ig io", "hi hf hg ho"),
    linen.GRUCell: ("ir iz in", "hr hz hn"),
    nnx.LSTMCell: ("ii if_ ig io", "hi hf hg ho"),
    nnx.OptimizedLSTMCell: ("dense_i", "dense_h"),
    nnx.GRUCell: ("dense_i", "dense_h"),
}
_SWITCHES = "return_carry", "time_major", "reverse", "keep_order"


def _tuned_attention(original: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    @functools.wraps(original)  # linen passes only the options that the signature names
    def attention_fn(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> Any:
        rest = dict(options)
        operands = (query, key, value)
        mask = rest.pop("mask", None)
        is_causal = rest.pop("is_causal", False)
        dropout = rest.pop("dropout_rate") * (not rest.pop("deterministic"))
        source = rest.pop("dropout_rng")
        is_shared = rest.pop("broadcast_dropout")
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
    leading = query.shape[:-3]
    bias = None
    query, key, value = (as_rows(x, leading).swapaxes(1, 2) for x in (query, key, value))
    if mask is not None:
        seen = as_rows(jnp.asarray(mask, bool), leading)
        if is_causal:
            seen &= jnp.tri(query.shape[2], key.shape[2], dtype=bool)[None, None]
        is_blind = ~seen.any(-1, keepdims=True)
        query = jnp.where(is_blind, 0, query)
        bias = jnp.where(seen | is_blind, 0.0, -jnp.inf)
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
            object.__setattr__(layer, "__class__", RNN)


def tune_linen(
    method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], context: Any
) -> Any:
    """For ``linen.intercept_methods``. The layer that it changes lasts for only one ``apply``."""
    layer = context.module
    if context.method_name == "__call__" and layer.scope is not None:
        _replace_function(layer)
        if type(layer) is linen.RNN:
            return call(layer, method, *args, **kwargs)
    return method(*args, **kwargs)


def _replace_function(layer: Any) -> None:
    for kinds, field, default, tuned in _FIELDS:
        if isinstance(layer, kinds) and getattr(layer, field) is default:
            object.__setattr__(layer, field, tuned)


class RNN(nnx.RNN):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call(self, super().__call__, *args, **kwargs)


def call(rnn: Any, original: Callable[..., Any], inputs: jax.Array, **options: Any) -> Any:
    """Do what ``original``, the call of ``rnn``, does. Anything unusual is left to that."""
    weights = _weights(rnn.cell)
    cell = rnn.cell
    given = {name: value for name, value in options.items() if value is not None}
    if weights is None or jnp.ndim(inputs) != 3 or not inputs.size or "rngs" in given:
        return original(inputs, **options)
    if "init_key" in given or mesh_of((inputs, weights)) is not None:
        return original(inputs, **options)
    is_on = {name: given.get(name, getattr(rnn, name)) for name in _SWITCHES}
    x = inputs if is_on["time_major"] else inputs.swapaxes(0, 1)
    lengths = given.get("seq_lengths")
    carry = given.get("initial_carry")
    if carry is None:
        if isinstance(rnn, linen.RNN):
            carry = cell.initialize_carry(jax.random.key(0), x.shape[1:])
        else:
            carry = cell.initialize_carry(x.shape[1:], rnn.rngs)
    is_lstm = not isinstance(cell, linen.GRUCell | nnx.GRUCell)
    first = tuple(reversed(carry)) if is_lstm else (carry,)  # Flax has the cell state first
    dtypes = {own.dtype for own in (*first, *weights)} | {jnp.result_type(x, *weights)}
    if dtypes not in ({jnp.dtype("float32")}, {jnp.dtype("float64")}):
        return original(inputs, **options)

    if is_on["reverse"]:
        x = flip_sequences(x, lengths, 1, time_major=True)
    states = (lstm_states if is_lstm else gru_states)(x.astype(dtypes.pop()), first, *weights)
    outputs = states[0]
    if is_on["reverse"] and is_on["keep_order"]:
        outputs = flip_sequences(outputs, lengths, 1, time_major=True)
    outputs = outputs if is_on["time_major"] else outputs.swapaxes(0, 1)
    if not is_on["return_carry"]:
        return outputs
    place = -1 if lengths is None else (lengths - 1, jnp.arange(x.shape[1]))
    last = tuple(own[place] for own in reversed(states))
    return last if is_lstm else last[0], outputs


def _weights(cell: Any) -> list[jax.Array] | None:
    """The two weights and the two biases as PyTorch stacks them, if ``cell`` is an ordinary one."""
    if type(cell) not in _PARTS or cell.dtype is not None:
        return None
    if cell.gate_fn is not jax.nn.sigmoid or cell.activation_fn is not jax.nn.tanh:
        return None
    groups = [names.split() for names in _PARTS[type(cell)]]
    layers: list[list[Any]]
    if isinstance(cell, linen.Module):
        if cell.is_initializing() or not cell.has_variable("params", groups[0][0]):
            return None
        layers = [[cell.get_variable("params", name) for name in names] for names in groups]
        layers = linen.meta.unbox(layers)
    else:
        parts = [[getattr(cell, name) for name in names] for names in groups]
        if not all(_is_plain(part) for own in parts for part in own):
            return None
        layers = [[nnx.to_pure_dict(nnx.state(part)) for part in own] for own in parts]
    if any(x["kernel"].ndim != 2 for own in layers for x in own):  # other weights in each step
        return None
    kernels = [jnp.concatenate([x["kernel"] for x in own], axis=1).T for own in layers]
    biases = [[x.get("bias", jnp.zeros_like(x["kernel"][0])) for x in own] for own in layers]
    return [*kernels, *map(jnp.concatenate, biases)]


def _is_plain(layer: Any) -> bool:
    return type(layer) is nnx.Linear and layer.dot_general is dot_general and not layer.precision
