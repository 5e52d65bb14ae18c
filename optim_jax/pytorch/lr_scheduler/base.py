"""What the schedulers share. As in PyTorch, an epoch is one step of a scheduler.

The other way, a call from the compiled step back into Python, would slow every step down.
"""

import abc
import contextlib
import dataclasses
import itertools
import numbers
from collections.abc import Callable
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax import _checks
from optim_jax._trees import Scalar
from optim_jax.errors import OptionError

EPOCHS = 2**21


@dataclass_transform(eq_default=False)
class Scheduler(abc.ABC):
    """An Optax schedule. A subclass's fields are its arguments.

    Attributes:
        lr: The base rate.
        last_epoch: The epoch before the schedule's first.
    """

    lr: Any
    last_epoch: int

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, eq=False)

    def __post_init__(self) -> None:
        if not isinstance(self.last_epoch, numbers.Integral) or self.last_epoch < -1:
            raise OptionError(f"last_epoch must be -1 or a later epoch, got {self.last_epoch!r}")
        self.prepare()

    def __call__(self, count: Any) -> jax.Array:
        return jnp.asarray(self.rate(self.epoch(count)), float)

    def epoch(self, count: Any) -> jax.Array:
        """The epoch after ``count`` steps. A fraction stays one, as in ``scheduler.step(1.5)``."""
        count = jnp.asarray(count)
        dtype = float if jnp.issubdtype(count.dtype, jnp.floating) else int
        return count.astype(dtype) + (self.last_epoch + 1)

    @property
    def momentum(self) -> optax.Schedule | None:
        """The schedule of the momentum, if this one cycles it."""
        if not self.cycles_momentum():
            return None
        return lambda count: jnp.asarray(self.momentum_at(self.epoch(count)), float)

    @abc.abstractmethod
    def prepare(self) -> None:
        """Check the arguments, and compute whatever can be known before the first call."""

    @abc.abstractmethod
    def rate(self, epoch: jax.Array) -> Scalar:
        """The rate in ``epoch``, if no other scheduler changes it."""

    def cycles_momentum(self) -> bool:
        """Whether there is a :meth:`momentum_at`."""
        return False

    def momentum_at(self, epoch: jax.Array) -> Scalar:
        """The momentum in ``epoch``."""
        raise NotImplementedError

    # PyTorch's schedulers act on the optimizer's current rate, which matters once they are
    # combined. These two methods say how. By default a scheduler overwrites the rate.

    def first(self, rate: Scalar) -> Scalar:
        """What creating the scheduler makes of an optimizer's ``rate``."""
        return self.rate(jnp.asarray(0))

    def change(self, epochs: np.ndarray) -> tuple[Any, Any]:
        """The ``a`` and ``b`` with which the step into each epoch makes a rate ``a * rate + b``."""
        return 0.0, np.asarray(self.rate(jnp.asarray(epochs)), np.float64)


def check_base_rate(lr: Any) -> None:
    if hasattr(lr, "param_groups") or isinstance(lr, optax.GradientTransformation):
        raise OptionError("a scheduler takes the base rate, such as 0.1, in place of the optimizer")
    _checks.non_negative(lr=lr)


def power(base: Scalar, exponent: jax.Array) -> jax.Array:
    """``base**exponent``. Rounding 0.9999 to float32 first would spoil its high powers."""
    exponent = exponent.astype(float)
    if isinstance(base, numbers.Real) and base > 0:
        return jnp.exp(exponent * float(np.log(float(base))))
    return jnp.asarray(base, float) ** exponent


def share(epoch: jax.Array, total: Scalar) -> jax.Array:
    """``epoch / total``, in the widest floating type."""
    return epoch.astype(float) / jnp.asarray(total, float)


def falling_cosine(progress: jax.Array) -> jax.Array:
    """``(1 + cos(pi * progress)) / 2``, in a form that keeps its precision near zero."""
    return jnp.sin(jnp.pi / 2 * (1 - progress)) ** 2


class Stretched(Scheduler):
    """A schedule that steps once in ``steps`` updates, and is ``lead`` of its own steps ahead."""

    schedule: optax.Schedule
    steps: int
    lead: int = 0
    last_epoch = -1

    def prepare(self) -> None:
        if not callable(self.schedule):
            raise OptionError(f"schedule must be a function of the step, got {self.schedule!r}")
        _checks.counting(steps_per_epoch=self.steps)

    def epoch(self, count: Any) -> jax.Array:
        epoch = jnp.maximum(jnp.asarray(count).astype(int) // int(self.steps) + self.lead, 0)
        return self.schedule.epoch(epoch) if isinstance(self.schedule, Scheduler) else epoch

    def rate(self, epoch: jax.Array) -> Scalar:
        return (self.schedule.rate if isinstance(self.schedule, Scheduler) else self.schedule)(
            epoch
        )

    def cycles_momentum(self) -> bool:
        return isinstance(self.schedule, Scheduler) and self.schedule.cycles_momentum()

    def momentum_at(self, epoch: jax.Array) -> Scalar:
        return self.schedule.momentum_at(epoch)


class Gliding(Stretched):
    """A schedule that each update moves by ``1 / steps``, and that is ``lead`` updates ahead."""

    def epoch(self, count: Any) -> jax.Array:
        # One division could round the start of an epoch down, and so miss a restart.
        whole, rest = jnp.divmod(jnp.maximum(jnp.asarray(count) + self.lead, 0), self.steps)
        return whole + share(rest, self.steps)


def per_epoch(schedule: optax.Schedule, steps_per_epoch: int) -> optax.Schedule:
    """Step a schedule once an epoch, and not with every update.

    Args:
        schedule: Any schedule. If it cycles the momentum, so does the result.
        steps_per_epoch: The number of updates in an epoch.

    Returns:
        A schedule over updates.

    >>> halving = per_epoch(lambda epoch: 0.5**epoch, steps_per_epoch=2)
    >>> [float(halving(count)) for count in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    return Stretched(schedule, steps_per_epoch)


class Table:
    """A function of the epoch, from its first ``EPOCHS`` values. After those it is NaN."""

    def __init__(self, values: np.ndarray) -> None:
        same = (values == values[-1]) | (np.isnan(values) & np.isnan(values[-1]))
        changes = np.flatnonzero(~same)  # most schedules end in a constant, which is kept once
        self._values = values[: changes[-1] + 2 if len(changes) else 1].copy()

    def __call__(self, epoch: jax.Array) -> jax.Array:
        index = jnp.clip(epoch, 0, len(self._values) - 1).astype(int)
        known = _checks.known(index)
        if known is None:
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
    table = Table(tabulated(name, function, start))

    def looked_up(epoch: jax.Array) -> jax.Array:
        """The table has no fractions of an epoch, but outside ``jit`` the function has."""
        if not jnp.issubdtype(jnp.result_type(epoch), jnp.floating):
            return table(epoch)
        known = _checks.known(epoch)
        if known is not None and np.any(known % 1):
            return jnp.asarray(np.vectorize(function, otypes=[float])(known), float)
        return jnp.where(epoch % 1 == 0, table(epoch), jnp.nan)

    return looked_up


def tabulated(name: str, function: Callable[[Any], Any], start: int = 0) -> np.ndarray:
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
    value = function(start)
    if not hasattr(value, "__float__") or np.ndim(value):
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


def later_epochs() -> np.ndarray:
    """The epochs of a table, but for the first."""
    return np.arange(1, EPOCHS)
