"""AdamW, with its state in 8 bits if asked, and what the matrix optimizers share with it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._patterns import spread
from optim_jax._sharding import automatically, like, specs_of
from optim_jax._trees import PyTree, Scalar
from optim_jax.optimizers.adam import adam_step
from optim_jax.optimizers.arithmetic import (
    as_rule,
    bias_correction,
    never_zero,
    zero_count,
)
from optim_jax.optimizers.quantization import MEAN, MEAN_SQUARE, update_moments
from optim_jax.optimizers.rounding import round_updates
from optim_jax.specs import optimizer

# A rule's numbers as arrays, with the ``step`` from 1, the ``rate``, and each weight's ``decay``.
Numbers: TypeAlias = dict[str, Any]
# No running mean is larger, or its square would have overflowed.
_LARGEST_MEAN = 1e20


class AdamWState(NamedTuple):
    """State of :func:`adamw`. With ``quantize``, each average has ``codes`` and ``scales``."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    history_steps: jax.Array
    mean: PyTree
    mean_square: PyTree


@optimizer(adaptive=True, defaults={"learning_rate": 2e-3}, examples=[{}, {"quantize": True}])
def adamw(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: PyTree = 0.01,
    *,
    quantize: bool = False,
) -> optax.GradientTransformation:
    """Take Adam's steps, and shrink the weights apart from them (arXiv:1711.05101).

    On step ``k``, counted from 1::

        m  = b1 * m + (1 - b1) * g
        v  = b2 * v + (1 - b2) * g**2
        w -= learning_rate * (m / (1 - b1**k) / (sqrt(v / (1 - b2**k)) + eps) + weight_decay * w)

    These are PyTorch's equations and defaults. Weights of 16 bits are rounded stochastically.

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        b1: The decay of the gradients' running mean.
        b2: The decay of their running mean square.
        eps: A small number that is added to the denominator.
        weight_decay: The share of the weights, times the rate, that each step takes off. It may
            differ by module, as in :func:`add_l2`: ``{"*/kernel": 0.1}`` spares all other weights.
        quantize: Keep both averages in 8 bits, which takes 2.125 bytes a weight in place of 8.

    >>> tx, w = adamw(0.1, weight_decay=0.5, quantize=True), jnp.ones(64)
    >>> updates, state = tx.update(w, tx.init(w), w)
    >>> round(float(updates[0]), 2), state.mean.codes.dtype.name, state.mean.scales.shape
    (-0.15, 'int8', (1,))
    """
    _checks.flags(quantize=quantize)

    def directions(grads: PyTree, history: tuple[Any, ...], x: Numbers) -> tuple[PyTree, ...]:
        return adam_directions(grads, history[0], history[1], x)

    def first(params: PyTree) -> tuple[PyTree, ...]:
        return adam_averages(params, quantize)

    return with_decay(
        AdamWState, first, directions, learning_rate, weight_decay, b1=b1, b2=b2, eps=eps
    )


def adam_averages(params: optax.Params, quantize: bool) -> tuple[PyTree, PyTree]:
    """The mean and the mean square before the first step."""
    return MEAN.init(params, quantize), MEAN_SQUARE.init(params, quantize)


def adam_directions(
    grads: optax.Updates, mean: PyTree, mean_square: PyTree, x: Numbers
) -> tuple[PyTree, PyTree, PyTree]:
    """What Adam takes off the weights at a rate of 1, and its two new averages."""
    root = jnp.sqrt(bias_correction(x["b2"], x["step"]))
    mean, mean_square = update_moments(
        grads, x["step"], (MEAN, mean, x["gain1"]), (MEAN_SQUARE, mean_square, x["gain2"])
    )
    size = -root / bias_correction(x["b1"], x["step"])
    eps = never_zero(root * x["eps"])

    def direction(m: jax.Array, v: jax.Array) -> jax.Array:
        return adam_step(m, v, size.astype(m.dtype), eps.astype(m.dtype))

    directions = jax.tree.map(direction, MEAN.values(mean), MEAN_SQUARE.values(mean_square))
    return directions, mean, mean_square


def with_decay(
    state_type: Callable[..., Any],
    first: Callable[[optax.Params], tuple[Any, ...]],
    directions: Callable[[optax.Updates, tuple[Any, ...], Numbers], tuple[Any, ...]],
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: PyTree,
    **numbers: Scalar,
) -> optax.GradientTransformation:
    """Build the rule ``w -= rate * (direction + weight_decay * w)``.

    Its state has ``history_steps``, and then what ``first(params)`` returns. ``directions(grads,
    history, numbers)`` returns the directions and the new history. It sees all axes of a mesh as
    Auto, so it must take its numbers from that argument. Adam's three are always among them.
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.below_one(b1=numbers["b1"], b2=numbers["b2"])
    _checks.non_negative(eps=numbers["eps"])
    decays = jax.tree.leaves(weight_decay)
    for decay in decays:
        _checks.non_negative(weight_decay=decay)
    numbers |= {"gain1": 1 - numbers["b1"], "gain2": 1 - numbers["b2"]}

    def start(params: PyTree) -> tuple[PyTree, ...]:
        _each_decay(weight_decay, params)  # a misspelt module fails here
        return zero_count(), *first(params)

    def whole(grads: PyTree, params: PyTree, history: Any, x: Numbers) -> tuple[PyTree, Any]:
        found, *history = directions(grads, history, x)

        def update(direction: jax.Array, w: jax.Array, decay: jax.Array) -> jax.Array:
            decay, rate = (y.astype(direction.dtype) for y in (decay, x["rate"]))
            return -rate * (direction + decay * w.astype(direction.dtype))

        updates = jax.tree.map(update, found, params, x["decay"])
        updates = round_updates(updates, params, x["step"])
        return optax.tree.cast_like(updates, grads), tuple(history)

    def step(grads: PyTree, state: Any, params: PyTree, rate: jax.Array) -> tuple[PyTree, ...]:
        grads = jax.tree.map(jnp.asarray, grads)
        if params is None:
            raise ValueError("this optimizer needs the weights: call update(grads, state, params)")
        x = numbers | {"rate": rate, "decay": _each_decay(weight_decay, grads)}
        x = jax.tree.map(lambda number: jnp.asarray(number, float), x)
        x["step"] = optax.safe_increment(state.history_steps)
        old = jax.tree.map(jnp.asarray, params), tuple(state[3:])
        updates, history = like(automatically(whole, grads, *old, x, specs=specs_of(old)), old)
        return updates, x["step"], *history

    def largest_step(state: Any, gradient: jax.Array, weights: jax.Array) -> jax.Array:
        own = _LARGEST_MEAN / jnp.asarray(numbers["eps"] * numbers["gain1"], jnp.float32)
        return jnp.where(jnp.isfinite(gradient**2), own + sum(decays) * weights, jnp.inf)

    return as_rule(state_type, start, step, learning_rate, largest_step=largest_step)


def _each_decay(weight_decay: PyTree, params: optax.Params) -> PyTree:
    return spread("weight_decay", weight_decay, params, 0.0)
