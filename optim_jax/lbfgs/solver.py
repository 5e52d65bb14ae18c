"""The iterations of ``minimize``, on flat vectors."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_jax.lbfgs.bounds import has_no_room
from optim_jax.lbfgs.convergence import examine
from optim_jax.lbfgs.domains import Box, Domain, Pair, Place, first_pair
from optim_jax.lbfgs.history import History, change_between, forget
from optim_jax.lbfgs.line_search import Point, strong_wolfe
from optim_jax.lbfgs.status import LBFGSStatus, first_reason
from optim_jax.lbfgs.vectors import ValueAndGrad, dot, is_finite, largest, total

_TOLERANCE = 1e-5
_MAX_TRIALS = 40  # evaluations in one line search
_PATIENCE = 30  # iterations without a new lowest loss or gradient; in a long run, a quarter of it
_ROUNDING = 16  # units in the last place within which two losses cannot be told apart
_ROUND = 100  # after this many iterations, and 10 for each variable, the units are to blame
_RESCALINGS = 8  # after which a search that is stuck gives up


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


class _Problem(NamedTuple):
    visit: Callable[[jax.Array], Place]
    domain: Domain
    loss_eps: float


class _Loop(NamedTuple):
    """``pair`` and ``history`` are in the round's units."""

    place: Place
    pair: Pair
    history: History
    extent: jax.Array | None  # the largest magnitude that each variable has had
    lowest_loss: jax.Array
    lowest_grad: jax.Array
    idle: jax.Array  # iterations since either of the two fell; a long search counts as several
    nit: jax.Array
    nfev: jax.Array
    status: jax.Array
    record: Record | None


class _Round(NamedTuple):
    """The iterations between two applications of the default test of convergence."""

    units: jax.Array  # of the variables
    goal: jax.Array  # for the free variables' gradient, in those units
    rescalings: jax.Array
    is_last: jax.Array


def solve(
    objective: ValueAndGrad,
    x: jax.Array,
    domain: Domain,
    limits: Limits,
    history_size: int,
    record_size: int,
) -> Solved:
    """Iterate from ``x`` until something stops it."""
    x = domain.project(x)
    loss, grad = objective(x)
    loss_eps = max(float(jnp.finfo(x.dtype).eps), float(jnp.finfo(loss.dtype).eps))
    first = domain.place(x, loss.astype(x.dtype), grad)
    first_size = largest(domain.projected_gradient(first))
    is_default = limits.tolerance_grad is None
    if is_default:
        limits = limits._replace(tolerance_grad=_TOLERANCE * jnp.minimum(1, first_size))

    def visit(x: jax.Array) -> Place:
        loss, grad = objective(x)
        return domain.place(x, loss.astype(x.dtype), grad)

    blank = Record(*[jnp.full(record_size, jnp.nan, x.dtype)] * 2) if record_size else None
    is_empty = has_no_room(*domain).any() if isinstance(domain, Box) else jnp.bool_(False)
    start = _Loop(
        place=first,
        pair=first_pair(first),
        history=domain.first_history(history_size, first),
        extent=jnp.abs(x) if is_default else None,
        lowest_loss=first.loss,
        lowest_grad=first_size,
        idle=jnp.int32(0),
        nit=jnp.int32(0),
        nfev=jnp.int32(1),
        status=first_reason(
            (is_empty, LBFGSStatus.CROSSED_BOUNDS),
            (~(jnp.isfinite(first.loss) & is_finite(first.grad)), LBFGSStatus.NON_FINITE),
            (first_size <= limits.tolerance_grad, LBFGSStatus.CONVERGED),
            (limits.max_eval <= 1, LBFGSStatus.MAX_EVAL),
        ),
        record=_noted(blank, 0, first.loss, first_size),
    )
    problem = _Problem(visit, domain, loss_eps)
    end = (_in_rounds if is_default else _iterate)(problem, limits, start)
    x, loss, _ = end.place
    if isinstance(domain, Box):
        x, loss = jnp.where(is_empty, jnp.nan, x), jnp.where(is_empty, jnp.nan, loss)
    return Solved(x, loss, end.status, end.nit, end.nfev, end.record)


def _in_rounds(problem: _Problem, limits: Limits, start: _Loop) -> _Loop:
    """Iterate, test for convergence, and after a failure go on, in better units if need be."""
    visit, domain, loss_eps = problem
    x = start.place.x
    shortest = min(_ROUND + 10 * x.size, 2**30)

    def one_round(carry: tuple[_Loop, _Round]) -> tuple[_Loop, _Round]:
        before, now = carry
        length = jnp.minimum(jnp.maximum(shortest, before.nit), limits.max_iter - before.nit)
        loop = _iterate(problem, limits._replace(max_iter=before.nit + length), before, now)
        here, status = loop.place, loop.status
        is_stuck = (status == LBFGSStatus.NO_PROGRESS.value) | (
            status == LBFGSStatus.NON_FINITE.value
        )
        is_near = status == LBFGSStatus.CONVERGED.value
        is_exhausted = is_stuck & (now.rescalings > 0)
        may_pass = is_near | (loop.nit < limits.max_iter)
        assert loop.extent is not None
        verdict = examine(
            visit,
            domain,
            here,
            loop.extent,
            start.place.loss - here.loss,
            needs_units=~is_near,
            # In float32, rounding can also slow a search without ever stopping it.
            is_exhausted=is_exhausted | (~is_near & (now.rescalings > 0) & (x.dtype == jnp.float32)),
            loss_eps=loss_eps,
            max_evaluations=jnp.where(may_pass & ~now.is_last, limits.max_eval - loop.nfev, 0),
        )
        nfev = loop.nfev + verdict.evaluations
        rescales = verdict.has_units
        gained = before.place.loss - here.loss > _ROUNDING * loss_eps * jnp.abs(here.loss)
        gives_up = is_exhausted & (~gained | (now.rescalings >= _RESCALINGS))
        status = first_reason(
            (verdict.excess <= 1, LBFGSStatus.CONVERGED),
            (loop.nit >= limits.max_iter, LBFGSStatus.MAX_ITER),
            (nfev >= limits.max_eval, LBFGSStatus.MAX_EVAL),
            (gives_up & (status == LBFGSStatus.NON_FINITE.value), LBFGSStatus.NON_FINITE),
            (gives_up, LBFGSStatus.NO_PROGRESS),
        )
        units = jnp.where(rescales, verdict.units, now.units)
        size = _free_gradient(domain, here, units)
        goal = size / jnp.clip(2 * verdict.excess, 4, 1e5)
        loop = loop._replace(
            pair=loop.pair._replace(
                min_curvature=jnp.where(rescales, jnp.inf, loop.pair.min_curvature)
            ),
            history=forget(loop.history, rescales, 1.0),
            idle=jnp.int32(0),
            nfev=nfev,
            status=status,
        )
        return loop, _Round(units, goal, now.rescalings + rescales.astype("i4"), status != 0)

    first = _Round(jnp.ones_like(x), jnp.array(jnp.inf, x.dtype), jnp.int32(0), start.status != 0)
    return jax.lax.while_loop(lambda carry: ~carry[1].is_last, one_round, (start, first))[0]


def _iterate(problem: _Problem, limits: Limits, start: _Loop, now: _Round | None = None) -> _Loop:
    """Iterate until the gradient is within the tolerance and the round's goal, or it must stop."""
    visit, domain, loss_eps = problem
    max_iter, max_eval, tolerance = limits
    eps = float(jnp.finfo(start.place.x.dtype).eps)
    rounding = max(_ROUNDING * eps, 2 * loss_eps)
    units = 1 if now is None else now.units

    def iteration(loop: _Loop) -> _Loop:
        here = loop.place
        scaled = Place(here.x / units, here.loss, here.grad * units)
        scaled_domain = jax.tree.map(lambda bound: bound / units, domain)
        history, direction = scaled_domain.direction(loop.history, loop.pair, scaled)
        direction = direction * units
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
        idle = jnp.where(gained, 0, loop.idle + jnp.maximum(1, found.evaluations // 2))
        nit, nfev = loop.nit + moved.astype(jnp.int32), loop.nfev + found.evaluations
        is_small = grad_size <= tolerance
        if now is not None:
            is_small &= _free_gradient(domain, there, now.units) <= now.goal
        # A failed search gets a second try, down the gradient.
        stuck = ~moved & (history.pairs == 0)
        status = first_reason(
            (is_small, LBFGSStatus.CONVERGED),
            (nit >= max_iter, LBFGSStatus.MAX_ITER),
            (nfev >= max_eval, LBFGSStatus.MAX_EVAL),
            (stuck & (found.blocked | ~jnp.isfinite(slope)), LBFGSStatus.NON_FINITE),
            (stuck | (idle >= jnp.maximum(_PATIENCE, nit // 4)), LBFGSStatus.NO_PROGRESS),
        )
        change = change_between(scaled.grad, there.grad * units)
        return _Loop(
            place=there,
            pair=Pair(s / units, change, -eps * step * slope),
            history=forget(history, ~moved, history.scale),
            extent=None if loop.extent is None else jnp.maximum(loop.extent, jnp.abs(there.x)),
            lowest_loss=jnp.minimum(loop.lowest_loss, there.loss),
            lowest_grad=jnp.minimum(loop.lowest_grad, grad_size),
            idle=idle,
            nit=nit,
            nfev=nfev,
            status=status,
            record=_noted(loop.record, nit, there.loss, grad_size),
        )

    return jax.lax.while_loop(lambda loop: loop.status == 0, iteration, start)


def _free_gradient(domain: Domain, place: Place, units: jax.Array) -> jax.Array:
    return largest(jnp.where(domain.free(place), place.grad * units, 0))


def _noted(record: Record | None, nit: jax.Array | int, *values: jax.Array) -> Record | None:
    if record is None:
        return None
    return Record(*(row.at[nit].set(x, mode="drop") for row, x in zip(record, values, strict=True)))
