"""The iterations of ``minimize`` on flat vectors, and its test of convergence.

The default test depends on no unit. A few evaluations nearby, the probes, show how the gradient
changes. An entry of it is negligible if a negligible move changes it by as much. There are two
kinds of such a move:

- It changes each variable by a tiny share of its own size. The point then has a small componentwise
  backward error (Oettli and Prager, 1964).
- It changes the loss by a tiny share. A move ``s`` that changes the gradient by ``y`` shows that
  variable ``i`` has a curvature of at least ``y[i]**2 / (s @ y)``, which bounds what it can gain.

If the test fails, further probes find units in which all variables have about the same curvature,
by adjusting each one's move until ``s[i] * y[i]`` is the same for all.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._sharding import like
from optim_jax.quasi_newton.domains import Box, Domain, Pair, Place, first_pair, has_no_room
from optim_jax.quasi_newton.history import History, change_between, empty_for, forget
from optim_jax.quasi_newton.line_search import Point, strong_wolfe
from optim_jax.quasi_newton.state import LBFGSStatus, first_reason
from optim_jax.quasi_newton.vectors import ValueAndGrad, dot, is_finite, largest, total

_MOVE = 1e-8  # the share of a variable's size that is negligible
_GAIN = 1e-9  # the share of the loss that is negligible
_ROUNDINGS = 32  # by which a gradient may be off
_DISTANCE = 2.0**-11  # of a probe, as a share of each variable's size
_FINE_DISTANCE = 2.0**-20  # the same, where the gradient is that precise
_SMOOTH = 0.01  # at a kink, the gradient is more than this share of its change
_SMALLEST = 1e-3  # a variable's size is at least this share of its extent
_FAR = 1e-4  # with a backward error above this, the units are to blame
_ENERGY = 1e-6  # the least s[i] * y[i] of a probe that looks for units, as a share of the loss
_SCALING = 4  # the first probe that looks for units
_UNDAMPED = 7  # the last one whose correction is taken whole
_PROBES = 14
_AVERAGED = 3  # the last probes, from which the units come
_TOLERANCE = 1e-5
_MAX_TRIALS = 40  # evaluations in one line search
_PATIENCE = 30  # iterations without a new lowest loss or gradient; in a long run, a quarter of it
_ROUNDING = 16  # units in the last place within which two losses cannot be told apart
_ROUND = 100  # after this many iterations, and 10 for each variable, the units are to blame
_RESCALINGS = 8  # after which a search that is stuck gives up


class Verdict(NamedTuple):
    """The result of :func:`examine`.

    Attributes:
        excess: By what factor the gradient is too large. At most 1 means success.
        units: If ``has_units``, a power of two for each variable that makes its curvature near 1.
    """

    excess: jax.Array
    evaluations: jax.Array
    has_units: jax.Array
    units: jax.Array


class _Probing(NamedTuple):
    probes: jax.Array
    negligible: jax.Array  # for each entry of the gradient
    lengths: jax.Array  # of the next probe that looks for units
    energy: jax.Array  # the aim for each s[i] * y[i]
    units: jax.Array
    is_far: jax.Array
    has_news: jax.Array  # whether the next probe would move fewer variables than the latest


def examine(
    visit: Callable[[jax.Array], Place],
    domain: Domain,
    here: Place,
    extent: jax.Array,
    fall: jax.Array,
    *,
    needs_units: jax.Array,
    is_exhausted: jax.Array,
    loss_eps: float,
    max_evaluations: jax.Array,
) -> Verdict:
    """Probe around ``here`` until its gradient proves negligible, or the probes are used up.

    Args:
        visit: Evaluates a point.
        domain: Where the probes may go.
        here: The point in question.
        extent: The largest magnitude that each variable has had. It gives a size to one near zero.
        fall: By how much the loss has fallen. Unlike the loss, it has no arbitrary offset.
        needs_units: Whether to look for units after any failure, and not only after a gross one.
        is_exhausted: Whether the search is stuck even in good units. A gradient within the rounding
            of float32, or a gain within that of the loss, is then negligible if the loss is smooth.
        loss_eps: The precision of the loss.
        max_evaluations: The most probes.
    """
    x = here.x
    level = jnp.abs(here.loss)
    eps = float(jnp.finfo(x.dtype).eps)
    rounding = _ROUNDINGS * float(jnp.finfo(jnp.float32).eps)
    move = jnp.where(is_exhausted, rounding, max(_MOVE, 2 * eps)).astype(x.dtype)
    is_coarse = is_exhausted | (x.dtype == jnp.float32)
    distance = jnp.where(is_coarse, _DISTANCE, _FINE_DISTANCE).astype(x.dtype)
    gain = jnp.maximum(_GAIN * jnp.minimum(level, fall), (_ROUNDINGS * eps) ** 2 * level)
    is_zero = is_exhausted & (jnp.abs(x) <= move * extent)
    size = jnp.where(is_zero, extent, jnp.maximum(jnp.abs(x), _SMALLEST * extent))
    is_free = domain.room(here) > jnp.where(is_exhausted, 2 * eps * size, 0)
    slope = jnp.where(is_free, jnp.abs(here.grad), 0)

    def probe(now: _Probing) -> _Probing:
        """Two probes move all free variables, and two more those that are still in doubt."""
        is_scaling = now.probes >= _SCALING
        moves = jnp.where(now.probes < 2, is_free, slope > now.negligible)
        lengths = jnp.where(is_scaling, now.lengths, jnp.where(moves, distance * size, 0))
        step = like(_signs(x, now.probes), x) * lengths
        ahead = domain.project(x + step)
        there = visit(jnp.where(ahead == x, domain.project(x - step), ahead))
        s = jnp.abs(there.x - x)
        y = jnp.abs(there.grad - here.grad)
        is_valid = jnp.isfinite(there.loss) & jnp.isfinite(total(y))
        y = jnp.where(is_valid, y, 0)

        energy = total(s * y)
        aim = jnp.where(now.probes == _SCALING, jnp.maximum(now.energy, largest(s * y)), now.energy)
        # The first probe for units is a hundred roundings long. The later ones match its energy.
        overshoot = jnp.maximum(largest(s * y) / (4 * aim), 1)
        is_rounding = (is_exhausted | (now.probes == _SCALING)) & (aim > 0)
        by_rounding = jnp.where(is_rounding, _SMOOTH / overshoot, 0)
        by_move = jnp.where(is_scaling, by_rounding, move / distance)
        by_gain = jnp.minimum(jnp.sqrt(gain / energy), 1 / distance)
        by_gain = jnp.where((energy > 0) & (energy <= level), by_gain, 0)
        negligible = jnp.maximum(now.negligible, jnp.maximum(by_move, by_gain) * y)

        lengths, units = _equilibrated(lengths, s, y, jnp.abs(here.grad), aim, is_valid)
        # Where the loss is quartic, whole corrections would go back and forth.
        is_damped = (now.probes > _UNDAMPED) & (now.lengths > 0)
        lengths = jnp.where(is_damped, jnp.cbrt(now.lengths) * jnp.cbrt(lengths) ** 2, lengths)
        is_averaged = now.probes > _PROBES - _AVERAGED
        is_far = jnp.any(slope * move > _FAR * negligible)
        return _Probing(
            probes=now.probes + 1,
            negligible=negligible,
            lengths=jnp.where(is_scaling, lengths, now.lengths),
            energy=aim,
            units=jnp.where(is_averaged, jnp.minimum(now.units, units), units),
            is_far=needs_units | is_scaling | is_far,
            has_news=jnp.any(moves & (y > 0) & (slope <= negligible)),
        )

    def goes_on(now: _Probing) -> jax.Array:
        most = jnp.where(now.is_far, _PROBES, jnp.where(now.has_news, _SCALING, 2))
        return (now.probes < jnp.minimum(most, max_evaluations)) & jnp.any(slope > now.negligible)

    # Constant vectors here would be made before the iterations, and add to their memory.
    start = _Probing(
        probes=jnp.int32(0),
        negligible=jnp.minimum(slope, 0),
        lengths=_ROUNDINGS * eps / _SMOOTH * size,
        energy=jnp.where(is_exhausted, loss_eps / _SMOOTH**2 * level, _ENERGY * level),
        units=size,
        is_far=needs_units,
        has_news=jnp.bool_(False),
    )
    end = jax.lax.while_loop(goes_on, probe, start)
    excess = largest(jnp.where(slope == 0, 0, slope / end.negligible))
    units = jax.lax.reduce_precision(end.units, jnp.finfo(x.dtype).nexp, 0)
    units = jnp.where((units > 0) & jnp.isfinite(units), units, 1)
    return Verdict(excess, end.probes, end.probes == _PROBES, units)


def _equilibrated(
    lengths: jax.Array,
    s: jax.Array,
    y: jax.Array,
    slope: jax.Array,
    energy: jax.Array,
    is_valid: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The next probe's lengths, and the units, after a probe that moved by ``s``."""
    y = jnp.maximum(y, _ENERGY**0.5 * slope)  # which keeps a variable without curvature near
    s = jnp.where(s > 0, s, lengths)
    s = jnp.where(s > 0, s, jnp.where((y > 0) & (energy > 0), energy / y, _DISTANCE))
    root = jnp.sqrt(jnp.where(energy > 0, energy, largest(s * y)))
    units = jnp.where(y > 0, jnp.sqrt(s) / jnp.sqrt(y), s / root)
    return jnp.where(is_valid, root * units, _DISTANCE * s), units


def _signs(x: jax.Array, count: jax.Array) -> jax.Array:
    """Scrambled signs for the entries of ``x``. An odd ``count`` turns every other one."""
    places = jnp.arange(x.size, dtype=jnp.uint32)
    count = count.astype(jnp.uint32)
    mixed = (places + 40503 * (count // 2)) * jnp.uint32(2654435761)
    bits = ((mixed ^ (mixed >> 15)) * jnp.uint32(2246822519) >> 31) ^ (places & count & 1)
    return 1 - 2 * bits.astype(x.dtype)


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
    measure: Callable[[Place], jax.Array]  # the projected gradient's size, in the user's units
    domain: Domain
    loss_eps: float


class _Loop(NamedTuple):
    place: Place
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
    scale: jax.Array  # the first guess at the inverse Hessian, in those units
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
    tolerance = limits.tolerance_grad
    if tolerance is None:
        tolerance = _TOLERANCE * jnp.minimum(1, first_size)
    limits = limits._replace(tolerance_grad=tolerance)

    def visit(x: jax.Array) -> Place:
        loss, grad = objective(x)
        return domain.place(x, loss.astype(x.dtype), grad)

    def measure(place: Place) -> jax.Array:
        return largest(domain.projected_gradient(place))

    blank = Record(*[jnp.full(record_size, jnp.nan, x.dtype)] * 2) if record_size else None
    is_empty = has_no_room(*domain).any() if isinstance(domain, Box) else jnp.bool_(False)
    start = _Loop(
        place=first,
        extent=jnp.abs(x) if is_default else None,
        lowest_loss=first.loss,
        lowest_grad=first_size,
        idle=jnp.int32(0),
        nit=jnp.int32(0),
        nfev=jnp.int32(1),
        status=first_reason(
            (is_empty, LBFGSStatus.CROSSED_BOUNDS),
            (~(jnp.isfinite(first.loss) & is_finite(first.grad)), LBFGSStatus.NON_FINITE),
            (first_size <= tolerance, LBFGSStatus.CONVERGED),
            (limits.max_eval <= 1, LBFGSStatus.MAX_EVAL),
        ),
        record=_noted(blank, 0, first.loss, first_size),
    )
    problem = _Problem(visit, measure, domain, loss_eps)
    history = domain.first_history(history_size, first)
    if is_default:
        end = _in_rounds(problem, limits, start, history)
    else:
        end, _ = _iterate(problem, limits, start, history)
    x, loss, _ = end.place
    if isinstance(domain, Box):
        x = jnp.where(is_empty, jnp.nan, x)
        loss = jnp.where(is_empty, jnp.nan, loss)
    return Solved(x, loss, end.status, end.nit, end.nfev, end.record)


def _in_rounds(problem: _Problem, limits: Limits, start: _Loop, history: History) -> _Loop:
    """Iterate, test for convergence, and after a failure go on, in better units if need be."""
    x = start.place.x
    shortest = min(_ROUND + 10 * x.size, 2**30)

    def one_round(carry: tuple[_Loop, _Round]) -> tuple[_Loop, _Round]:
        before, now = carry
        own = _in_units(problem, now.units)
        length = jnp.minimum(jnp.maximum(shortest, before.nit), limits.max_iter - before.nit)
        # Each round has a history of its own, so that the probes can use its memory.
        empty = empty_for(len(history.steps), before.place.x)._replace(scale=now.scale)
        loop, scale = _iterate(
            own, limits._replace(max_iter=before.nit + length), before, empty, now.goal
        )
        here = loop.place
        is_near = loop.status == LBFGSStatus.CONVERGED.value
        is_blocked = loop.status == LBFGSStatus.NON_FINITE.value
        is_stuck = is_blocked | (loop.status == LBFGSStatus.NO_PROGRESS.value)
        # In float32, rounding can also slow a search without ever stopping it.
        is_exhausted = (now.rescalings > 0) & (~is_near if x.dtype == jnp.float32 else is_stuck)
        may_probe = ~now.is_last & (is_near | (loop.nit < limits.max_iter))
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
            max_evaluations=jnp.where(may_probe, limits.max_eval - loop.nfev, 0),
        )
        nfev = loop.nfev + verdict.evaluations
        gained = before.place.loss - here.loss > _ROUNDING * problem.loss_eps * jnp.abs(here.loss)
        gives_up = is_stuck & is_exhausted & (~gained | (now.rescalings >= _RESCALINGS))
        status = first_reason(
            (verdict.excess <= 1, LBFGSStatus.CONVERGED),
            (loop.nit >= limits.max_iter, LBFGSStatus.MAX_ITER),
            (nfev >= limits.max_eval, LBFGSStatus.MAX_EVAL),
            (gives_up & is_blocked, LBFGSStatus.NON_FINITE),
            (gives_up, LBFGSStatus.NO_PROGRESS),
        )

        rescales = verdict.has_units & (status == 0)
        factor = jnp.where(rescales, verdict.units, 1)
        size = largest(jnp.where(own.domain.free(here), here.grad * factor, 0))
        following = _Round(
            units=now.units * factor,
            scale=jnp.where(rescales, 1, scale),
            goal=size / jnp.clip(2 * verdict.excess, 4, 1e5),
            rescalings=now.rescalings + rescales.astype(jnp.int32),
            is_last=status != 0,
        )
        loop = loop._replace(
            place=Place(here.x / factor, here.loss, here.grad * factor),
            extent=loop.extent / factor,
            idle=jnp.int32(0),
            nfev=nfev,
            status=status,
        )
        return loop, following

    first = _Round(
        units=jnp.ones_like(x),
        scale=history.scale,
        goal=jnp.array(jnp.inf, x.dtype),
        rescalings=jnp.int32(0),
        is_last=start.status != 0,
    )
    end, last = jax.lax.while_loop(lambda carry: ~carry[1].is_last, one_round, (start, first))
    return end._replace(place=_unscaled(problem.domain, end.place, last.units))


def _in_units(problem: _Problem, units: jax.Array) -> _Problem:
    """The same problem for ``x / units``. As these are powers of two, nothing is rounded."""

    def visit(scaled: jax.Array) -> Place:
        there = problem.visit(problem.domain.project(scaled * units))
        return Place(scaled, there.loss, there.grad * units)

    def measure(place: Place) -> jax.Array:
        return problem.measure(_unscaled(problem.domain, place, units))

    domain = jax.tree.map(lambda bound: bound / units, problem.domain)
    return _Problem(visit, measure, domain, problem.loss_eps)


def _unscaled(domain: Domain, place: Place, units: jax.Array) -> Place:
    return Place(domain.project(place.x * units), place.loss, place.grad / units)


def _iterate(
    problem: _Problem, limits: Limits, start: _Loop, history: History, goal: jax.Array | None = None
) -> tuple[_Loop, jax.Array]:
    """Iterate until the gradient is within the tolerance and ``goal``, or something else stops it.

    The second result is the history's last ``scale``.
    """
    visit, measure, domain, loss_eps = problem
    max_iter, max_eval, tolerance = limits
    assert tolerance is not None
    eps = float(jnp.finfo(start.place.x.dtype).eps)
    rounding = max(_ROUNDING * eps, 2 * loss_eps)

    def iteration(carry: tuple[_Loop, Pair, History]) -> tuple[_Loop, Pair, History]:
        loop, pair, history = carry
        here = loop.place
        history, direction = domain.direction(history, pair, here)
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
        s = there.x - here.x
        grad_size = measure(there)
        moved = total(s) > 0
        gained = (there.loss < loop.lowest_loss) | (grad_size < loop.lowest_grad)
        idle = jnp.where(gained, 0, loop.idle + jnp.maximum(1, found.evaluations // 2))
        nit = loop.nit + moved.astype(jnp.int32)
        nfev = loop.nfev + found.evaluations
        is_small = grad_size <= tolerance
        if goal is not None:
            is_small &= largest(jnp.where(domain.free(there), there.grad, 0)) <= goal
        # A failed search gets a second try, down the gradient.
        stuck = ~moved & (history.pairs == 0)
        status = first_reason(
            (is_small, LBFGSStatus.CONVERGED),
            (nit >= max_iter, LBFGSStatus.MAX_ITER),
            (nfev >= max_eval, LBFGSStatus.MAX_EVAL),
            (stuck & (found.blocked | ~jnp.isfinite(slope)), LBFGSStatus.NON_FINITE),
            (stuck | (idle >= jnp.maximum(_PATIENCE, nit // 4)), LBFGSStatus.NO_PROGRESS),
        )
        pair = Pair(s, change_between(here.grad, there.grad), -eps * step * slope)
        loop = _Loop(
            place=there,
            extent=None if loop.extent is None else jnp.maximum(loop.extent, jnp.abs(there.x)),
            lowest_loss=jnp.minimum(loop.lowest_loss, there.loss),
            lowest_grad=jnp.minimum(loop.lowest_grad, grad_size),
            idle=idle,
            nit=nit,
            nfev=nfev,
            status=status,
            record=_noted(loop.record, nit, there.loss, grad_size),
        )
        return loop, pair, forget(history, ~moved, history.scale)

    carry = start, first_pair(start.place), history
    end, _, history = jax.lax.while_loop(lambda carry: carry[0].status == 0, iteration, carry)
    return end, history.scale


def _noted(record: Record | None, nit: jax.Array | int, *values: jax.Array) -> Record | None:
    if record is None:
        return None
    return Record(*(row.at[nit].set(x, mode="drop") for row, x in zip(record, values, strict=True)))
