"""The iterations of ``minimize``, on flat vectors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_jax.lbfgs.bounds import has_no_room
from optim_jax.lbfgs.domains import Box, Domain, Pair, Place, first_pair
from optim_jax.lbfgs.history import History, change_between, forget
from optim_jax.lbfgs.line_search import Point, strong_wolfe
from optim_jax.lbfgs.rounding import PROBES, is_rounding
from optim_jax.lbfgs.status import LBFGSStatus, first_reason
from optim_jax.lbfgs.vectors import ValueAndGrad, dot, is_finite, largest, total

_TOLERANCE = 1e-5
_MAX_TRIALS = 40  # evaluations in one line search
_PATIENCE = 30  # iterations without a new lowest loss or gradient; in a long run, a quarter of it
_ROUNDING = 16  # units in the last place within which two losses cannot be told apart


class Limits(NamedTuple):
    """When to stop. ``minimize`` documents the fields."""

    max_iter: jax.Array
    max_eval: jax.Array
    tolerance_grad: jax.Array | None


class Record(NamedTuple):
    """The loss and the projected gradient's largest magnitude, at the start and each iteration."""

    loss: jax.Array
    grad_norm: jax.Array


class Solved(NamedTuple):
    x: jax.Array
    loss: jax.Array
    status: jax.Array
    nit: jax.Array
    nfev: jax.Array
    record: Record | None


class _Loop(NamedTuple):
    place: Place
    pair: Pair
    history: History
    lowest_loss: jax.Array
    lowest_grad: jax.Array
    idle: jax.Array  # iterations since either of the two fell
    nit: jax.Array
    nfev: jax.Array
    status: jax.Array
    record: Record | None


def solve(
    objective: ValueAndGrad,
    x: jax.Array,
    domain: Domain,
    limits: Limits,
    history_size: int,
    record_size: int,
) -> Solved:
    """Iterate from ``x`` until something stops it."""
    loss, grad = objective(x := domain.project(x))
    eps, (max_iter, max_eval, tolerance) = float(jnp.finfo(x.dtype).eps), limits
    rounding = max(_ROUNDING * eps, 2 * float(jnp.finfo(loss.dtype).eps))
    first = domain.place(x, loss.astype(x.dtype), grad)
    first_size = largest(domain.projected_gradient(first))
    target = _TOLERANCE * jnp.minimum(1, first_size) if tolerance is None else tolerance

    def visit(x: jax.Array) -> Place:
        loss, grad = objective(x)
        return domain.place(x, loss.astype(x.dtype), grad)

    def iteration(loop: _Loop) -> _Loop:
        here = loop.place
        history, direction = domain.direction(loop.history, loop.pair, here)
        slope = dot(here.grad, direction)
        path = domain.path(here, direction, slope, rounding * jnp.abs(here.loss))

        def evaluate(step: jax.Array) -> Point:
            there = visit(path.at(step))
            return path.measure(step, there)._replace(kept=there[1:])

        zero = jnp.zeros_like(slope)
        found = strong_wolfe(
            evaluate,
            Point(zero, zero, slope, here[1:]),
            step=path.first,
            max_evaluations=jnp.minimum(_MAX_TRIALS, max_eval - loop.nfev),
            # Steps closer together than this give the same point.
            min_width=jnp.min(jnp.where(direction == 0, jnp.inf, eps * abs(here.x / direction))),
            enabled=(slope < 0) & jnp.isfinite(slope),
        )
        step = found.point.step
        there = Place(jnp.where(step == 0, here.x, path.at(step)), *found.point.kept)
        s, grad_size = there.x - here.x, largest(domain.projected_gradient(there))
        moved = total(s) > 0
        gained = (there.loss < loop.lowest_loss) | (grad_size < loop.lowest_grad)
        idle = jnp.where(gained, 0, loop.idle + 1)
        nit, nfev = loop.nit + moved.astype(jnp.int32), loop.nfev + found.evaluations
        # A failed search gets a second try, down the gradient.
        stuck = ~moved & (history.pairs == 0)
        status = first_reason(
            (grad_size <= target, LBFGSStatus.CONVERGED),
            (nit >= max_iter, LBFGSStatus.MAX_ITER),
            (nfev >= max_eval, LBFGSStatus.MAX_EVAL),
            (stuck & (found.blocked | ~jnp.isfinite(slope)), LBFGSStatus.NON_FINITE),
            (stuck | (idle >= jnp.maximum(_PATIENCE, nit // 4)), LBFGSStatus.NO_PROGRESS),
        )
        return _Loop(
            place=there,
            pair=Pair(s, change_between(here.grad, there.grad), -eps * step * slope),
            history=forget(history, ~moved, history.scale),
            lowest_loss=jnp.minimum(loop.lowest_loss, there.loss),
            lowest_grad=jnp.minimum(loop.lowest_grad, grad_size),
            idle=idle,
            nit=nit,
            nfev=nfev,
            status=status,
            record=_noted(loop.record, nit, there.loss, grad_size),
        )

    blank = Record(*[jnp.full(record_size, jnp.nan, x.dtype)] * 2) if record_size else None
    is_empty = has_no_room(*domain).any() if isinstance(domain, Box) else jnp.bool_(False)
    start = _Loop(
        place=first,
        pair=first_pair(first),
        history=domain.first_history(history_size, first),
        lowest_loss=first.loss,
        lowest_grad=first_size,
        idle=jnp.int32(0),
        nit=jnp.int32(0),
        nfev=jnp.int32(1),
        status=first_reason(
            (is_empty, LBFGSStatus.CROSSED_BOUNDS),
            (~(jnp.isfinite(first.loss) & is_finite(first.grad)), LBFGSStatus.NON_FINITE),
            (first_size <= target, LBFGSStatus.CONVERGED),
            (max_eval <= 1, LBFGSStatus.MAX_EVAL),
        ),
        record=_noted(blank, 0, first.loss, first_size),
    )
    end = jax.lax.while_loop(lambda loop: loop.status == 0, iteration, start)

    status, nfev = end.status, end.nfev
    if tolerance is None:
        asks = (status == LBFGSStatus.NO_PROGRESS.value) & (nfev + PROBES <= max_eval)
        is_solved = is_rounding(visit, domain, end.place, target, _TOLERANCE, asks)
        status = jnp.where(is_solved, LBFGSStatus.CONVERGED.value, status)
        nfev += jnp.where(asks, jnp.int32(PROBES), 0)
    x, loss, _ = end.place
    if isinstance(domain, Box):
        x, loss = jnp.where(is_empty, jnp.nan, x), jnp.where(is_empty, jnp.nan, loss)
    return Solved(x, loss, status, end.nit, nfev, end.record)


def _noted(record: Record | None, nit: jax.Array | int, *values: jax.Array) -> Record | None:
    if record is None:
        return None
    return Record(*(row.at[nit].set(x, mode="drop") for row, x in zip(record, values, strict=True)))
