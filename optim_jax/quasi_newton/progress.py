"""What every solver counts, records and reports as it goes, and the limits at which it stops."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.quasi_newton.bounds import has_no_room
from optim_jax.quasi_newton.domains import Box, Domain, Place
from optim_jax.quasi_newton.state import LBFGSStatus, first_reason
from optim_jax.quasi_newton.vectors import Flattener, is_finite, largest


class Limits(NamedTuple):
    """When to stop. ``minimize`` documents the fields."""

    max_iter: jax.Array
    max_eval: jax.Array
    tolerance_grad: jax.Array | None


class Record(NamedTuple):
    """The loss and the projected gradient's largest magnitude, at the start and each iteration."""

    loss: jax.Array
    grad_norm: jax.Array


class Progress(NamedTuple):
    """How far a solve has come. It goes on while ``status`` is zero."""

    status: jax.Array
    nit: jax.Array
    nfev: jax.Array
    record: Record | None


class Solved(NamedTuple):
    """Where a solve ended.

    Attributes:
        units: For each variable, a length in which its curvature is near the others'.
        hess_inv: The matrix of a dense method.
    """

    place: Place
    progress: Progress
    units: jax.Array | None
    hess_inv: jax.Array | None


class IntermediateResult(NamedTuple):
    """What a callback gets if its parameter is named ``intermediate_result``, as in SciPy."""

    x: PyTree
    fun: float
    nit: int
    nfev: int


@dataclasses.dataclass(frozen=True)
class Callback:
    """The user's function, called from the compiled loop. Equal ones share a program."""

    function: Callable[..., Any] = dataclasses.field(compare=False)
    flattener: Flattener = dataclasses.field(compare=False)
    key: Hashable

    @classmethod
    def of(cls, function: Callable[..., Any], flattener: Flattener) -> "Callback":
        if not callable(function):
            raise TypeError(f"callback must be a function, got {function!r}")
        identity = function if isinstance(function, Hashable) else id(function)
        return cls(function, flattener, (identity, flattener.layout))

    def stops(self, is_due: jax.Array, place: Place, nit: jax.Array, nfev: jax.Array) -> jax.Array:
        """Call the function if that ``is_due``, and say whether it raised ``StopIteration``."""
        try:
            wants_all = "intermediate_result" in inspect.signature(self.function).parameters
        except ValueError:  # it has no signature
            wants_all = False

        # As bytes, because `jax.enable_x64` does not reach the thread that makes the call.
        shown = self.flattener.unflatten(place.x), place.loss
        encoded = jax.tree.map(lambda x: x.ravel().view(jnp.uint8), shown)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shown)

        def decode(raw: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
            return np.array(raw).view(like.dtype).reshape(like.shape)

        def call(is_due: Any, encoded: PyTree, nit: Any, nfev: Any) -> np.bool_:
            x, loss = jax.tree.map(decode, encoded, shapes)
            result = IntermediateResult(x, float(loss), int(nit), int(nfev))
            try:
                if is_due and wants_all:
                    self.function(intermediate_result=result)
                elif is_due:
                    self.function(result.x)
            except StopIteration:
                return np.True_
            return np.False_

        flag = jax.ShapeDtypeStruct((), bool)
        return jax.pure_callback(call, flag, is_due, encoded, nit, nfev, vmap_method="sequential")


def begin(domain: Domain, first: Place, limits: Limits, record_size: int) -> Progress:
    """The progress after the first evaluation. Without a tolerance, the gradient must be zero."""
    size = largest(domain.projected_gradient(first))
    blank = Record(*[jnp.full(record_size, jnp.nan, size.dtype)] * 2) if record_size else None
    is_empty = has_no_room(*domain).any() if isinstance(domain, Box) else jnp.bool_(False)
    status = first_reason(
        (is_empty, LBFGSStatus.CROSSED_BOUNDS),
        (~(jnp.isfinite(first.loss) & is_finite(first.grad)), LBFGSStatus.NON_FINITE),
        (
            size <= (0 if limits.tolerance_grad is None else limits.tolerance_grad),
            LBFGSStatus.CONVERGED,
        ),
        (limits.max_eval <= 1, LBFGSStatus.MAX_EVAL),
    )
    return Progress(status, jnp.int32(0), jnp.int32(1), _noted(blank, 0, first.loss, size))


def counted(
    progress: Progress,
    place: Place,
    grad_size: jax.Array,
    moved: jax.Array,
    evaluations: Any,
    callback: Callback | None,
) -> Progress:
    """The progress after an attempt at a step. Its status is ``STOPPED`` if the callback asks."""
    nit = progress.nit + moved.astype(jnp.int32)
    nfev = progress.nfev + evaluations
    status = progress.status
    if callback is not None:
        # Under `vmap`, a solve that has ended still takes part in the others' iterations.
        stops = callback.stops(moved & (status == 0), place, nit, nfev)
        status = first_reason((stops, LBFGSStatus.STOPPED))
    return Progress(status, nit, nfev, _noted(progress.record, nit, place.loss, grad_size))


def judged(
    progress: Progress,
    limits: Limits,
    has_converged: jax.Array,
    is_stuck: jax.Array,
    is_blocked: jax.Array,
) -> Progress:
    """Set the status. A solve that ``is_blocked`` is stuck at values that are not finite."""
    status = first_reason(
        (progress.status == LBFGSStatus.STOPPED.value, LBFGSStatus.STOPPED),
        (has_converged, LBFGSStatus.CONVERGED),
        (progress.nit >= limits.max_iter, LBFGSStatus.MAX_ITER),
        (progress.nfev >= limits.max_eval, LBFGSStatus.MAX_EVAL),
        (is_stuck & is_blocked, LBFGSStatus.NON_FINITE),
        (is_stuck, LBFGSStatus.NO_PROGRESS),
    )
    return progress._replace(status=status)


def finish(
    place: Place, progress: Progress, units: jax.Array | None, hess_inv: jax.Array | None = None
) -> Solved:
    """The result, with NaN for the point if the bounds left no room for one."""
    is_empty = progress.status == LBFGSStatus.CROSSED_BOUNDS.value
    place = jax.tree.map(lambda x: jnp.where(is_empty, jnp.nan, x), place)
    return Solved(place, progress, units, hess_inv)


def _noted(record: Record | None, nit: jax.Array | int, *values: jax.Array) -> Record | None:
    if record is None:
        return None
    return Record(*(row.at[nit].set(x, mode="drop") for row, x in zip(record, values, strict=True)))
