"""LSTM and GRU layers, whose loop holds only the product that cannot be done outside it."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from optim_jax._trees import widen
from optim_jax.layers.forms import WithDerivative, by_device, layer
from optim_jax.layers.products import linear

_MANY_WEIGHTS = 2**18  # from which on a CPU gains by turning the hidden state's product

State: TypeAlias = tuple[jax.Array, ...]  # the hidden state comes first
Cell: TypeAlias = Callable[[State, jax.Array, jax.Array], State]


@layer
def lstm(
    x: jax.Array,
    weight_ih: jax.Array,
    weight_hh: jax.Array,
    bias_ih: jax.Array | None = None,
    bias_hh: jax.Array | None = None,
    *,
    state: tuple[jax.Array, jax.Array] | None = None,
    lengths: jax.Array | None = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Run one layer and one direction of ``torch.nn.LSTM``.

    Args:
        x: Time steps, rows and features.
        weight_ih: The input's weights for the input, forget, cell and output gates, stacked.
        weight_hh: The hidden state's weights for the same.
        bias_ih: A term for each row of the weights.
        bias_hh: Another, as PyTorch has two.
        state: The first ``(h, c)``, each of rows by hidden features; by default zeros.
        lengths: Each row's number of steps, as in a packed sequence. Later outputs are zero.
        reverse: Go from each row's last step to its first. The outputs keep ``x``'s order.
        batch_first: The rows come before the time steps, in ``x`` and in the outputs.

    Returns:
        The outputs, and each row's last ``(h, c)``.

    >>> outputs, (h, c) = lstm(jnp.ones((10, 8, 3)), jnp.ones((4 * 5, 3)), jnp.ones((4 * 5, 5)))
    >>> outputs.shape, h.shape
    ((10, 8, 5), (8, 5))
    """
    weights = weight_ih, weight_hh, bias_ih, bias_hh
    first = _first_state(x, weights, state or (None, None), 4, batch_first)
    outputs, (h, c) = over_steps(lstm_states, x, weights, first, lengths, reverse, batch_first)
    return outputs, (h, c)


@layer
def gru(
    x: jax.Array,
    weight_ih: jax.Array,
    weight_hh: jax.Array,
    bias_ih: jax.Array | None = None,
    bias_hh: jax.Array | None = None,
    *,
    state: jax.Array | None = None,
    lengths: jax.Array | None = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Run one layer and one direction of ``torch.nn.GRU``.

    Args:
        x: Time steps, rows and features.
        weight_ih: The input's weights for the reset, update and new gates, stacked.
        weight_hh: The hidden state's weights for the same.
        bias_ih: A term for each row of ``weight_ih``.
        bias_hh: A term for each row of ``weight_hh``.
        state: The first hidden state, of rows by hidden features; by default zeros.
        lengths: Each row's number of steps, as in a packed sequence. Later outputs are zero.
        reverse: Go from each row's last step to its first. The outputs keep ``x``'s order.
        batch_first: The rows come before the time steps, in ``x`` and in the outputs.

    Returns:
        The outputs, and each row's last hidden state.
    """
    weights = weight_ih, weight_hh, bias_ih, bias_hh
    first = _first_state(x, weights, (state,), 3, batch_first)
    outputs, (h,) = over_steps(gru_states, x, weights, first, lengths, reverse, batch_first)
    return outputs, h


def lstm_states(x: jax.Array, first: State, *weights: Any) -> State:
    """The ``(h, c)`` after each of ``x``'s steps, given :func:`lstm`'s four weights."""
    weight_ih, weight_hh, *biases = weights
    given = [bias for bias in biases if bias is not None]
    gates = linear(x, weight_ih, sum(given[1:], given[0]) if given else None)
    return _states(lstm_cell, widen(gates), weight_hh, _loop_state(first, gates))


def gru_states(x: jax.Array, first: State, *weights: Any) -> State:
    """The ``(h,)`` after each of ``x``'s steps, given :func:`gru`'s four weights."""
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    reset, update, new = jnp.split(widen(linear(x, weight_ih, bias_ih)), 3, axis=-1)
    # The reset gate scales only the hidden state's part of the new gate, not the input's.
    gates = jnp.concatenate([reset, update, jnp.zeros_like(new), new], axis=-1)
    if bias_hh is not None:
        gates += _filled(bias_hh[None, None], gates)
    return _states(_gru_cell, gates, weight_hh, _loop_state(first, gates))


def _first_state(
    x: jax.Array, weights: tuple[Any, ...], given: tuple[Any, ...], gates: int, batch_first: bool
) -> State:
    if x.ndim != 3 or not x.shape[batch_first]:
        raise ValueError(f"the input needs time steps, rows and features, but has shape {x.shape}")
    rows = x.shape[not batch_first]
    size = weights[1].shape[-1]
    height = gates * size
    shapes = [(height, x.shape[2]), (height, size), (height,), (height,)] + [(rows, size)] * 2
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "state", "state"
    for name, array, shape in zip(names, (*weights, *given), shapes, strict=False):
        if array is not None and array.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return tuple(jnp.zeros((rows, size), x.dtype) if own is None else own for own in given)


def over_steps(
    states_of: Callable[..., State],
    x: jax.Array,
    weights: tuple[Any, ...],
    first: State,
    lengths: jax.Array | None,
    reverse: bool,
    batch_first: bool,
) -> tuple[jax.Array, State]:
    """The outputs and the last state of a layer whose ``states_of`` is like :func:`lstm_states`.

    A row runs on past its length, and that part is dropped.
    """
    x = x.swapaxes(0, 1) if batch_first else x
    dtype = jnp.result_type(x, weights[0])
    if lengths is None:
        states = states_of(x[::-1] if reverse else x, first, *weights)
        outputs = states[0][::-1] if reverse else states[0]
        last = tuple(own[-1] for own in states)
    else:
        ends = jnp.asarray(lengths).astype(int)[None, :, None]
        steps = jnp.arange(len(x))[:, None, None]

        def ordered(values: jax.Array) -> jax.Array:
            if reverse:
                values = jnp.take_along_axis(values, (ends - 1 - steps) % len(x), axis=0)
            return jnp.where(steps < ends, values, 0)

        states = states_of(ordered(x), first, *weights)
        outputs = ordered(states[0])
        last = tuple(
            jnp.where(ends[0] > 0, jnp.take_along_axis(own, jnp.maximum(ends - 1, 0), 0)[0], start)
            for own, start in zip(states, first, strict=True)
        )
    outputs = outputs.swapaxes(0, 1) if batch_first else outputs
    return outputs.astype(dtype), tuple(own.astype(dtype) for own in last)


def _loop_state(first: State, gates: jax.Array) -> State:
    """In at least float32 and, under ``shard_map``, as different between devices as ``gates``."""
    return tuple(own + jnp.zeros_like(widen(gates[0, :, : own.shape[1]])) for own in first)


def _sigmoid(x: jax.Array) -> jax.Array:
    return 0.5 * jnp.tanh(0.5 * x) + 0.5  # XLA has a fast tanh, but divides in its own sigmoid


def lstm_cell(state: State, gates: jax.Array, product: jax.Array) -> State:
    entry, forget, new, output = jnp.split(gates + product, 4, axis=-1)
    c = _sigmoid(forget) * state[1] + _sigmoid(entry) * jnp.tanh(new)
    return _sigmoid(output) * jnp.tanh(c), c


def _gru_cell(state: State, gates: jax.Array, product: jax.Array) -> State:
    shared, own = jnp.split(gates, [product.shape[-1]], axis=-1)
    reset, update, hidden = jnp.split(shared + product, 3, axis=-1)
    new = jnp.tanh(own + _sigmoid(reset) * hidden)
    return (new + _sigmoid(update) * (state[0] - new),)


def _filled(part: jax.Array, gates: jax.Array) -> jax.Array:
    """The hidden state's ``part`` of the gates, with zeros for those in which it has none."""
    return jnp.pad(widen(part), [(0, 0), (0, 0), (0, gates.shape[-1] - part.shape[-1])])


def _states(cell: Cell, gates: jax.Array, weight: jax.Array, first: State) -> State:
    plain, turned = (partial(_loop, cell, is_turned) for is_turned in (False, True))
    special = {"cpu": turned} if weight.size >= _MANY_WEIGHTS else {}
    return by_device(plain, gates, weight, first, **special)


def _scan(cell: Cell, is_turned: bool, gates: jax.Array, weight: jax.Array, first: State) -> State:
    kernel = jax.lax.optimization_barrier(weight.T)  # or XLA would transpose it in each step
    # Of a step's own values, the backward pass keeps only those of tanh.
    cell = jax.checkpoint(cell, prevent_cse=False, policy=_is_tanh)

    def step(state: State, gates: jax.Array) -> tuple[State, State]:
        h = state[0].astype(weight.dtype)
        product = _turned_product(weight, kernel, h) if is_turned else h @ kernel
        state = cell(state, gates, widen(product))
        return state, state

    return jax.lax.scan(step, first, gates)[1]


def _is_tanh(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive is jax.lax.tanh_p


_loop = WithDerivative(_scan, nondiff_argnums=(0, 1))


@_loop.defjvp
def _loop_jvp(cell: Cell, is_turned: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """A change of the weights is one of the gates, which one product gives for all steps."""
    (gates, weight, first) = primals
    (dgates, dweight, dfirst) = tangents
    with_fixed_weight = partial(_scan, cell, is_turned)
    states, derivative = jax.linearize(lambda g, s: with_fixed_weight(g, weight, s), gates, first)
    before = jnp.concatenate([first[0][None], states[0][:-1]]).astype(weight.dtype)
    return states, derivative(dgates + _filled(linear(before, dweight), gates), dfirst)


@WithDerivative
def _turned_product(weight: jax.Array, kernel: jax.Array, h: jax.Array) -> jax.Array:
    """``h @ kernel``, with the weights on the left in both passes. ``kernel`` is ``weight.T``.

    A CPU rearranges a product's right operand each time, which for a few rows takes half the time.
    """
    return jax.lax.optimization_barrier(weight @ h.T).T


@partial(_turned_product.defjvp, symbolic_zeros=True)
def _turned_product_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (_, kernel, h) = primals
    (_, dkernel, dh) = tangents
    terms = [] if isinstance(dkernel, SymbolicZero) else [h @ dkernel]
    if not isinstance(dh, SymbolicZero):
        turned = jnp.tensordot(kernel, jax.lax.optimization_barrier(dh.T), (0, 0))
        terms.append(jax.lax.optimization_barrier(turned).T)
    return _turned_product(*primals), sum(terms[1:], terms[0])
