"""What every update rule needs: zeroed state, the current rate, and a map over leaves."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._sharding import zeros_like
from optim_jax._trees import PyTree, Scalar, squared, wide_dtype, widen
from optim_jax.specs import HIGHEST_RATE, AdjustRate, Bound, as_transformation


def zero_count() -> jax.Array:
    return jnp.zeros([], jnp.int32)


def zeros(params: optax.Params) -> optax.Updates:
    """Zeros like ``params``, in at least float32: in bfloat16 a slow average would stall."""
    return jax.tree.map(lambda w: zeros_like(w, wide_dtype(w)), params)


def first_rate(learning_rate: optax.ScalarOrSchedule) -> jax.Array:
    """The rate that a new state reports: that of its first update."""
    return jnp.array(rate_at(learning_rate, zero_count()), jnp.float32)


def as_rule(
    state_type: Callable[..., Any],
    first: Callable[[optax.Params], tuple[Any, ...]],
    step: Callable[..., tuple[Any, ...]],
    learning_rate: optax.ScalarOrSchedule,
    lr_decay: Scalar = 0,
    is_bounded: bool = False,
    largest_step: Bound | None = None,
) -> optax.GradientTransformation:
    """Build a rule whose state is its ``count``, its ``last_rate``, and then its history.

    ``first(params)`` returns the first history. ``step(grads, state, params, rate)`` returns the
    updates and then the new history. ``is_bounded`` promises what ``Transformation`` describes,
    and ``largest_step`` is its ``largest_update`` at a rate of 1.
    """

    def next_rate(state: Any) -> jax.Array:
        return rate_at(learning_rate, state.count, lr_decay)

    def init(params: optax.Params) -> Any:
        return state_type(zero_count(), first_rate(learning_rate), *first(params))

    def update(
        grads: optax.Updates, state: Any, params: optax.Params, adjust_rate: AdjustRate
    ) -> tuple[optax.Updates, Any]:
        rate = rate_at(learning_rate, state.count, lr_decay, adjust_rate)
        updates, *history = step(grads, state, params, rate)
        count = optax.safe_increment(state.count)
        return updates, state_type(count, rate.astype(jnp.float32), *history)

    def largest_update(state: Any, gradient: jax.Array, weights: jax.Array) -> jax.Array:
        assert largest_step is not None
        rate = abs(next_rate(state))  # past the highest, a term of the update may overflow alone
        return jnp.where(rate <= HIGHEST_RATE, rate, jnp.inf) * largest_step(
            state, gradient, weights
        )

    watched = next_rate if is_bounded else None
    return as_transformation(init, update, watched, largest_step and largest_update)


def rate_at(
    learning_rate: optax.ScalarOrSchedule,
    count: jax.Array,
    lr_decay: Scalar = 0,
    adjust_rate: AdjustRate = None,
) -> jax.Array:
    """The rate after ``count`` steps: ``learning_rate / (1 + count * lr_decay)``."""
    rate = value_at(learning_rate, count)
    if adjust_rate is not None:
        rate = adjust_rate(rate)
    if _checks.is_off(lr_decay):
        return rate
    return rate / (1 + count.astype(float) * jnp.asarray(lr_decay, float))


def value_at(setting: optax.ScalarOrSchedule, count: jax.Array) -> jax.Array:
    """A number, or a schedule's value after ``count`` steps."""
    # The widest integer: dividing an int32 gives float32 even when float64 is switched on.
    return jnp.asarray(setting(count.astype(int)) if callable(setting) else setting, float)


def bias_correction(decay: Scalar, steps: jax.Array) -> jax.Array:
    """``1 - decay**steps``, without the cancellation that costs float32 three digits."""
    return -jnp.expm1(steps.astype(float) * jnp.log1p(-jnp.asarray(1 - decay, float)))


def never_zero(eps: Scalar) -> jax.Array:
    """``eps``, or a tiny number for 0, so that a zero gradient gives a zero step and not 0/0."""
    eps = jnp.asarray(eps, float)
    return jnp.where(eps == 0, float(jnp.finfo(jnp.float32).tiny), eps)


def average(old: jax.Array, x: jax.Array, gain: jax.Array, times: Any = 1) -> jax.Array:
    """Move a running average by the share ``gain`` of the way to ``x * times``.

    The first form is the more precise. The second takes over where the first overflows, and gives
    a large number or infinity there, as in PyTorch, and never NaN.
    """
    usual = old + gain * (x * times - old)
    kept = jnp.where(gain == 1, 0, (1 - gain) * old)
    return jnp.where(jnp.isfinite(usual), usual, kept + (gain * x) * times)


def variance(mean_square: jax.Array, mean: jax.Array) -> jax.Array:
    """``mean_square - mean**2``, which neither rounding makes negative nor overflow makes NaN."""
    difference = jnp.where(jnp.isinf(mean_square), mean_square, mean_square - squared(mean))
    return jnp.where(difference.real < 0, 0, difference)


def per_leaf(
    rule: Callable[..., tuple[Any, ...]], grads: optax.Updates, *slots: PyTree, **scalars: Any
) -> tuple[PyTree, ...]:
    """Map ``rule(g, *slots, **scalars) -> (update, *slots)`` over the leaves of ``grads``.

    The rule sees everything in one dtype of at least 32 bits. Updates come back in the gradients'
    dtypes and slots in their own. A slot that is None is passed as None and stays None.
    """
    shape: Any
    leaves, shape = jax.tree.flatten(grads)
    columns = [[None] * len(leaves) if s is None else shape.flatten_up_to(s) for s in slots]
    results = []
    for inputs in zip(leaves, *columns, strict=True):
        dtype = widen(inputs[0]).dtype
        outputs = rule(
            *(None if x is None else jnp.asarray(x).astype(dtype) for x in inputs),
            **{name: jnp.asarray(value, dtype) for name, value in scalars.items()},
        )
        results.append(
            [
                None if old is None else new.astype(jnp.result_type(old))
                for old, new in zip(inputs, outputs, strict=True)
            ]
        )
    return tuple(
        None if tree is None else shape.unflatten(result[i] for result in results)
        for i, tree in enumerate((grads, *slots))
    )
