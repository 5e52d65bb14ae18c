"""Schedules that cannot be traced or have no closed form, computed beforehand.

The other way, a call from the compiled step back into Python, would slow every step down.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax.errors import OptionError

EPOCHS = 2**21


class Table:
    """A function of the epoch, from its first ``EPOCHS`` values. After those it is NaN."""

    def __init__(self, values: np.ndarray) -> None:
        same = (values == values[-1]) | (np.isnan(values) & np.isnan(values[-1]))
        changes = np.flatnonzero(~same)  # most schedules end in a constant, which is kept once
        self._values = values[: changes[-1] + 2 if len(changes) else 1].copy()

    def __call__(self, epoch: jax.Array) -> jax.Array:
        index = jnp.clip(epoch, 0, len(self._values) - 1).astype(int)
        if (known := _checks.known(index)) is None:
            value = jnp.asarray(self._values, float)[index]
        else:
            value = jnp.asarray(self._values[known], float)
        return jnp.where(epoch < EPOCHS, value, jnp.nan)


def recurrence(first: float, a: Any, b: Any) -> Table:
    """The table that starts with ``first`` and goes on by ``a * value + b`` from epoch 1."""
    columns = (np.broadcast_to(np.asarray(x, np.float64), EPOCHS - 1).data for x in (a, b))
    pairs = zip(*columns, strict=True)
    steps = itertools.accumulate(pairs, lambda x, ab: ab[0] * x + ab[1], initial=first)
    return Table(np.fromiter(steps, np.float64, EPOCHS))


def traceable(name: str, function: Callable[[Any], Any], start: int = 0) -> Callable[..., Any]:
    """Make a user's function of the epoch, from ``start`` on, work under ``jit``."""
    _check(name, function, start)
    if traced := _traced(function):
        return traced
    table = Table(values(name, function, start))

    def looked_up(epoch: jax.Array) -> jax.Array:
        """The table has no fractions of an epoch, but outside ``jit`` the function has."""
        if not jnp.issubdtype(jnp.result_type(epoch), jnp.floating):
            return table(epoch)
        if (known := _checks.known(epoch)) is not None and np.any(known % 1):
            return jnp.asarray(np.vectorize(function, otypes=[float])(known), float)
        return jnp.where(epoch % 1 == 0, table(epoch), jnp.nan)

    return looked_up


def values(name: str, function: Callable[[Any], Any], start: int = 0) -> np.ndarray:
    """A user's function at each epoch, and NaN before ``start`` or where it has no value."""
    result = np.full(EPOCHS, np.nan)
    if isinstance(_check(name, function, start), jax.Array) and (traced := _traced(function)):
        with jax.ensure_compile_time_eval():  # one call of JAX for each epoch would take minutes
            result[start:] = traced(jnp.arange(start, EPOCHS))
        return result
    found: list[float] = []
    # A function may end with its run: a list runs out, or a root turns complex.
    with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError, AssertionError):
        found.extend(map(float, map(function, range(start, EPOCHS))))
    result[start : start + len(found)] = found
    return result


def _check(name: str, function: Callable[[Any], Any], start: int) -> Any:
    if not callable(function):
        raise OptionError(f"{name} must be a function of the epoch, got {function!r}")
    if not hasattr(value := function(start), "__float__") or np.ndim(value):
        raise OptionError(f"{name} must give one number, got {value!r}")
    return value


def _traced(function: Callable[[Any], Any]) -> Callable[[jax.Array], jax.Array] | None:
    for dtype in float, int:  # floats first: JAX's integers overflow, and have no negative powers

        def traced(epoch: jax.Array, dtype: type = dtype) -> jax.Array:
            each = jnp.vectorize(lambda x: jnp.asarray(function(x), float))
            return each(jnp.asarray(epoch).astype(dtype))

        with contextlib.suppress(Exception):  # code for plain numbers fails on a tracer in any way
            jax.eval_shape(traced, jax.ShapeDtypeStruct((), jnp.int32))
            return traced
    return None
