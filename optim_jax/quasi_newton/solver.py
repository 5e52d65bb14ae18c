"""The iterations of ``minimize`` on flat vectors: a direction, a line search, and a test."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._branches import stored
from optim_jax.quasi_newton import dense
from optim_jax.quasi_newton.convergence import GAIN, examine, is_negligible
from optim_jax.quasi_newton.dense import Dense
from optim_jax.quasi_newton.domains import Curvature, Domain, Place, first_pair
from optim_jax.quasi_newton.history import History, Pair, change_between, empty_for, forget
from optim_jax.quasi_newton.line_search import Point, strong_wolfe
from optim_jax.quasi_newton.progress import (
    Callback,
    Limits,
    Progress,
    Solved,
    begin,
    counted,
    finish,
    judged,
)
from optim_jax.quasi_newton.state import LBFGSStatus
from optim_jax.quasi_newton.vectors import ValueAndGrad, dot, largest, total

_TOLERANCE = 1e-5
_MAX_TRIALS = 40  # evaluations in one line search
_PATIENCE = 30  # iterations without a new lowest loss or gradient; in a long run, a quarter of it
_ROUNDING = 16  # units in the last place within which two losses cannot be told apart
_ROUND = 100  # after this many iterations, and 10 for each variable, the units are to blame
_RESCALINGS = 8  # after which a search that is stuck gives up


class _Problem(NamedTuple):
    visit: Callable[[jax.Array], Place]
    domain: Domain
    loss_eps: float
    rate: jax.Array | float  # the first step length that a line search tries
    callback: Callback | None
    users_domain: Domain
    to_user: Callable[[Place], Place]  # from the units of `domain` to those of `users_domain`


class _Loop(NamedTuple):
    place: Place
    extent: jax.Array | None  # the largest magnitude that each variable has had
    lowest_loss: jax.Array
    lowest_grad: jax.Array
    idle: jax.Array  # iterations since either of the two fell; a long search counts as several
    progress: Progress


class _Round(NamedTuple):
    """The iterations between two applications of the default test of convergence."""

    units: jax.Array  # of the variables
    scale: jax.Array  # the first guess at the inverse Hessian, in those units
    dense: Dense | None  # which lasts from round to round, unlike a history
    goal: jax.Array  # for the free variables' gradient, in those units
    rescalings: jax.Array
    is_last: jax.Array


def solve(
    objective: ValueAndGrad,
    x: jax.Array,
    domain: Domain,
    limits: Limits,
    known: Curvature,
    *,
    record_size: int = 0,
    callback: Callback | None = None,
    rate: jax.Array | float = 1.0,
    at_start: tuple[jax.Array, jax.Array] | None = None,
) -> Solved:
    """Iterate from ``x`` and the ``known`` curvature until something stops it.

    ``at_start`` is the loss and the gradient at ``x``, if the caller has them.
    """
    x = domain.project(x)
    loss, grad = at_start or objective(x)
    loss_eps = max(float(jnp.finfo(x.dtype).eps), float(jnp.finfo(loss.dtype).eps))
    first = domain.place(x, loss.astype(x.dtype), grad)
    first_size = largest(domain.projected_gradient(first))
    is_default = limits.tolerance_grad is None
    if is_default:
        limits = limits._replace(tolerance_grad=_TOLERANCE * jnp.minimum(1, first_size))

    def visit(x: jax.Array) -> Place:
        loss, grad = objective(x)
        return domain.place(x, loss.astype(x.dtype), grad)

    start = _Loop(
        place=first,
        extent=jnp.abs(x) if is_default else None,
        lowest_loss=first.loss,
        lowest_grad=first_size,
        idle=jnp.int32(0),
        progress=begin(domain, first, limits, record_size),
    )
    problem = _Problem(visit, domain, loss_eps, rate, callback, domain, lambda place: place)
    known = known._replace(scale=domain.first_scale(first))
    if is_default:
        return _in_rounds(problem, limits, start, known)
    end, known = _iterate(problem, limits, start, known)
    return finish(end.place, end.progress, None, known.matrix if isinstance(known, Dense) else None)


def _in_rounds(problem: _Problem, limits: Limits, start: _Loop, initial: Curvature) -> Solved:
    """Iterate, test for convergence, and after a failure go on, in better units if need be."""
    x = start.place.x
    shortest = min(_ROUND + 10 * x.size, 2**30)

    def one_round(carry: tuple[_Loop, _Round]) -> tuple[_Loop, _Round]:
        before, now = carry
        own = _in_units(problem, now.units)
        nit = before.progress.nit
        end = nit + jnp.minimum(jnp.maximum(shortest, nit), limits.max_iter - nit)
        # Each round has a history of its own, so that the probes can use its memory.
        known = empty_for(len(initial.steps), x) if isinstance(initial, History) else now.dense
        assert known is not None
        known = known._replace(scale=now.scale)
        loop, known = _iterate(own, limits._replace(max_iter=end), before, known, now.goal)
        here = loop.place
        (status, nit, nfev, _) = loop.progress
        is_near = status == LBFGSStatus.CONVERGED.value
        is_blocked = status == LBFGSStatus.NON_FINITE.value
        is_stuck = is_blocked | (status == LBFGSStatus.NO_PROGRESS.value)
        # In float32, rounding can also slow a search without ever stopping it.
        is_exhausted = (now.rescalings > 0) & (~is_near if x.dtype == jnp.float32 else is_stuck)
        is_over = now.is_last | (status == LBFGSStatus.STOPPED.value)
        may_probe = ~is_over & (is_near | (nit < limits.max_iter))
        assert loop.extent is not None
        verdict = examine(
            own.visit,
            own.domain,
            here,
            loop.extent,
            start.place.loss - here.loss,
            needs_units=~is_near,
            is_exhausted=is_exhausted,
            loss_eps=problem.loss_eps,
            max_evaluations=jnp.where(may_probe, limits.max_eval - nfev, 0),
        )
        gained = before.place.loss - here.loss > _ROUNDING * problem.loss_eps * jnp.abs(here.loss)
        gives_up = is_stuck & is_exhausted & (~gained | (now.rescalings >= _RESCALINGS))
        progress = loop.progress._replace(nfev=nfev + verdict.evaluations)
        has_converged = verdict.excess <= 1
        if isinstance(known, Dense):  # its steps are still worth taking
            has_converged &= is_near | is_stuck | is_exhausted
        progress = judged(progress, limits, has_converged, gives_up, is_blocked)

        rescales = verdict.has_units & (progress.status == 0)
        factor = jnp.where(rescales, verdict.units, 1)
        size = largest(jnp.where(own.domain.free(here), here.grad * factor, 0))
        if isinstance(known, Dense):
            # Where the curvature is near 1, no diagonal entry of its inverse is far below 1.
            matrix = dense.rescaled(known.matrix, factor, rescales.astype(x.dtype))
            known = known._replace(matrix=matrix)
        following = _Round(
            units=now.units * factor,
            scale=jnp.where(rescales, 1, known.scale),
            dense=known if isinstance(known, Dense) else None,
            goal=size / jnp.clip(2 * verdict.excess, 4, 1e5),
            rescalings=now.rescalings + rescales.astype(jnp.int32),
            is_last=progress.status != 0,
        )
        loop = loop._replace(
            place=Place(here.x / factor, here.loss, here.grad * factor),
            extent=loop.extent / factor,
            idle=jnp.int32(0),
            progress=progress,
        )
        return loop, following

    first = _Round(
        units=jnp.ones_like(x),
        scale=initial.scale,
        dense=initial if isinstance(initial, Dense) else None,
        goal=jnp.array(jnp.inf, x.dtype),
        rescalings=jnp.int32(0),
        is_last=start.progress.status != 0,
    )
    end, last = jax.lax.while_loop(lambda carry: ~carry[1].is_last, one_round, (start, first))
    matrix = None if last.dense is None else dense.rescaled(last.dense.matrix, 1 / last.units)
    place = _in_units(problem, last.units).to_user(end.place)
    return finish(place, end.progress, last.units, matrix)


def _in_units(problem: _Problem, units: jax.Array) -> _Problem:
    """The same problem for ``x / units``. As these are powers of two, nothing is rounded."""

    def visit(scaled: jax.Array) -> Place:
        there = problem.visit(problem.domain.project(scaled * units))
        return Place(scaled, there.loss, there.grad * units)

    def to_user(place: Place) -> Place:
        return Place(problem.domain.project(place.x * units), place.loss, place.grad / units)

    domain = jax.tree.map(lambda bound: bound / units, problem.domain)
    return problem._replace(visit=visit, domain=domain, to_user=to_user)


def _iterate(
    problem: _Problem, limits: Limits, start: _Loop, known: Curvature, goal: jax.Array | None = None
) -> tuple[_Loop, Curvature]:
    """Iterate until the gradient is within the tolerance and ``goal``, or something stops it."""
    domain = problem.domain
    tolerance = limits.tolerance_grad
    assert tolerance is not None
    eps = float(jnp.finfo(start.place.x.dtype).eps)
    rounding = max(_ROUNDING * eps, 2 * problem.loss_eps)

    def iteration(carry: tuple[_Loop, Pair, Curvature]) -> tuple[_Loop, Pair, Curvature]:
        loop, pair, known = carry
        here = loop.place
        known, direction = domain.direction(known, pair, here)
        slope = dot(here.grad, direction)
        path = domain.path(here, direction, slope, rounding * jnp.abs(here.loss))

        def point_at(step: jax.Array) -> jax.Array:
            """Apart from its uses, so that it is rounded alike in the search and after it."""
            return stored(lambda: jnp.where(step == 0, here.x, path.at(step)))

        def evaluate(step: jax.Array) -> Point:
            there = problem.visit(point_at(step))
            return path.measure(step, there)._replace(kept=there[1:])

        zero = jnp.zeros_like(slope)
        found = strong_wolfe(
            evaluate,
            Point(zero, zero, slope, here[1:]),
            step=problem.rate * path.first * (known.length if isinstance(known, Dense) else 1),
            max_evaluations=jnp.minimum(_MAX_TRIALS, limits.max_eval - loop.progress.nfev),
            # Steps closer together than this give the same point.
            min_width=jnp.min(jnp.where(direction == 0, jnp.inf, eps * abs(here.x / direction))),
            enabled=(slope < 0) & jnp.isfinite(slope),
        )
        step = found.point.step
        there = Place(point_at(step), *found.point.kept)
        s = there.x - here.x
        shown = problem.to_user(there)
        grad_size = largest(problem.users_domain.projected_gradient(shown))
        moved = total(s) > 0
        gained = (there.loss < loop.lowest_loss) | (grad_size < loop.lowest_grad)
        idle = jnp.where(gained, 0, loop.idle + jnp.maximum(1, found.evaluations // 2))
        progress = counted(
            loop.progress, shown, grad_size, moved, found.evaluations, problem.callback
        )
        is_small = grad_size <= tolerance
        if goal is not None:
            is_small &= largest(jnp.where(domain.free(there), there.grad, 0)) <= goal
        if loop.extent is not None and isinstance(known, Dense):
            # In a narrow valley the gradient is negligible long before the steps are.
            gains_little = -step * slope <= GAIN * jnp.abs(there.loss)
            is_small &= gains_little | is_negligible(s, there.x, loop.extent) | (grad_size == 0)
        # A failed search gets a second try, down the gradient.
        stuck = ~moved & (known.pairs == 0)
        is_blocked = stuck & (found.blocked | ~jnp.isfinite(slope))
        stuck |= idle >= jnp.maximum(_PATIENCE, progress.nit // 4)
        expected = jnp.where(step <= path.straight, -step * step * slope, 0)
        pair = Pair(s, change_between(here.grad, there.grad), -eps * step * slope, expected)
        loop = _Loop(
            place=there,
            extent=None if loop.extent is None else jnp.maximum(loop.extent, jnp.abs(there.x)),
            lowest_loss=jnp.minimum(loop.lowest_loss, there.loss),
            lowest_grad=jnp.minimum(loop.lowest_grad, grad_size),
            idle=idle,
            progress=judged(progress, limits, is_small, stuck, is_blocked),
        )
        if isinstance(known, Dense):
            return loop, pair, known._replace(pairs=jnp.where(moved, known.pairs, 0))
        return loop, pair, forget(known, ~moved, known.scale)

    def goes_on(carry: tuple[_Loop, Pair, Curvature]) -> jax.Array:
        return carry[0].progress.status == 0

    end, pair, known = jax.lax.while_loop(
        goes_on, iteration, (start, first_pair(start.place), known)
    )
    if isinstance(
        known, Dense
    ):  # the matrix outlives the loop, so it learns from the last pair too
        known, _ = domain.direction(known, pair, end.place)
    return end, known
