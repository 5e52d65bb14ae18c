"""The iterations of ``least_squares``: Gauss-Newton steps within a radius, and within the bounds.

Each variable is scaled by the longest that its column of the Jacobian has been (Moré, 1978), so
the iterates depend on no unit. In a box, variables that a step takes to a bound are held there, and
the step is solved again for the others.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax._branches import when
from optim_jax.quasi_newton.convergence import GAIN, examine
from optim_jax.quasi_newton.domains import Box, Domain, Place, rise_of
from optim_jax.quasi_newton.fitting.factors import normalized
from optim_jax.quasi_newton.fitting.models import Factored, Linear, MatrixFree, Sample
from optim_jax.quasi_newton.line_search import DECREASE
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
from optim_jax.quasi_newton.vectors import inner, is_finite, largest

_POOR = 0.25  # the radius is halved if a step gains less than this share of the model's prediction
_GOOD = 0.75  # and doubled above this share
_FIRST_RADIUS = 0.1  # at least, as a share of the residuals' length
_DOUBLING = 0.2  # doubling all variables counts as a step of at least this share of that length
_ROBUST_DOUBLING = 1.0  # the same under a robust loss, which is flat far from the data
_APPROACH = 0.7  # the share of its way to a bound that a variable may go at the first attempt
_PASSES = 10  # the most times that one step is solved, each time with more variables held
_SHORTEST = 1e-3  # the least share of a step that is tried along the box, before its first bound
_NEAR = 1e-2  # a step that gains less than this share of the loss is near the solution
_MOVE = 1e-7  # the share of a variable that a last step may change
_NO_GAIN = 1e-17  # with a gain below this share of the loss, it may change a variable by more
_ROUNDINGS = 2  # by which a residual may be off
_VANISHING = 1e-3  # a variable below this share of its extent may be on its way to zero
_CRAWL = 1e-12  # a step that the radius cuts down to this share of the loss is idle
_PATIENCE = 20  # idle steps in a row, after which the solve is stuck


class _Step(NamedTuple):
    x: jax.Array  # where it leads
    length: jax.Array  # scaled
    gain: jax.Array  # as the model predicts
    is_minimum: jax.Array  # whether it leads to the model's minimum in the box
    held: jax.Array  # the variables that a bound has stopped
    plain: jax.Array  # the change in the variables, before any extrapolation


class _Loop(NamedTuple):
    sample: Sample
    step: _Step  # the next to try
    longest: jax.Array  # the greatest length that each column has had
    radius: jax.Array
    extent: jax.Array  # the largest magnitude that each variable has had
    first_loss: jax.Array
    idle: jax.Array
    progress: Progress


def solve(
    model: Factored | MatrixFree,
    x: jax.Array,
    limits: Limits,
    loss_eps: float,
    is_robust: bool,
    record_size: int,
    callback: Callback | None,
) -> Solved:
    """Iterate from ``x`` until something stops it. ``loss_eps`` is the residuals' precision."""
    domain = model.domain
    x = domain.project(x)

    def iteration(loop: _Loop) -> _Loop:
        """The first turn takes the start for its trial, so that the function is compiled once."""
        is_first = loop.progress.nfev == 0
        tried = loop.step
        trial = model.sample(tried.x)
        (here, there) = loop.sample.place, trial.place
        is_defined = jnp.isfinite(there.loss) & is_finite(there.grad)
        noise = _roundings(loop.sample, loss_eps).of_loss
        from_slopes = inner(here.grad + there.grad, there.x - here.x) / 2
        ratio = -rise_of(there.loss - here.loss, from_slopes, noise) / tried.gain
        moved = ~is_first & is_defined & (tried.gain > 0) & (ratio > DECREASE)
        sample = optax.tree.where(moved | is_first, trial, loop.sample)
        place = sample.place

        extent = jnp.maximum(loop.extent, jnp.abs(place.x))
        longest = jnp.maximum(loop.longest, sample.lengths)
        misfit = jnp.sqrt(2 * jnp.abs(place.loss))
        scale = longest
        if isinstance(model, Factored):  # it would spoil the convergence of conjugate gradients
            # A variable with little effect must not run off to where it has none.
            least = (_ROBUST_DOUBLING if is_robust else _DOUBLING) * misfit / x.size**0.5 / extent
            scale = jnp.maximum(scale, jnp.where(extent > 0, least, 0))
        scale = jnp.where(scale > 0, jnp.minimum(scale, jnp.finfo(x.dtype).max), 1)
        radius = jnp.where(ratio > _GOOD, jnp.maximum(loop.radius, 2 * tried.length), loop.radius)
        radius = jnp.where(moved & (ratio >= _POOR), radius, tried.length / 2)
        first_radius = jnp.maximum(_length(longest * x), _FIRST_RADIUS * misfit)
        radius = jnp.where(is_first, first_radius, radius)

        linear = model.around(sample, scale)
        step = _step(linear, domain, place, scale, radius, may_arrive=tried.held & moved)
        grad_size = largest(domain.projected_gradient(place))
        if limits.tolerance_grad is None:
            has_converged = _has_converged(domain, sample, step, loss_eps)
        else:
            has_converged = grad_size <= limits.tolerance_grad
        faster = _extrapolated(linear, place, scale, step, tried, there.x - here.x)
        is_steady = moved & tried.is_minimum & step.is_minimum & (step.gain < _NEAR * place.loss)
        fits = (faster.length < radius) & jnp.all(domain.project(faster.x) == faster.x)
        step = optax.tree.where(is_steady & fits & (faster.gain > 0), faster, step)

        # Two failures within the loss's rounding are enough.
        is_lost = ~moved & ~is_first & ~(tried.gain > noise)
        idle = loop.idle + jnp.where(is_lost, _PATIENCE // 2, ~tried.is_minimum)
        idle = jnp.where(tried.gain > noise + _CRAWL * jnp.abs(here.loss), 0, idle)
        is_stuck = (idle >= _PATIENCE) | ~is_finite(step.x)
        progress = counted(loop.progress, place, grad_size, moved, 1, callback)
        progress = judged(progress, limits, has_converged, is_stuck, ~is_defined)
        first = begin(domain, there, limits, record_size)
        first = first._replace(status=jnp.where(first.status == 0, progress.status, first.status))
        progress = optax.tree.where(is_first, first, progress)
        first_loss = jnp.where(is_first, place.loss, loop.first_loss)
        return _Loop(sample, step, longest, radius, extent, first_loss, idle, progress)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(model.sample, x))
    zero = blank.place.loss
    zeros = jnp.zeros_like(x)
    start = _Loop(
        sample=blank,
        step=_Step(x, zero, zero, jnp.bool_(False), zeros.astype(bool), zeros),
        longest=zeros,
        radius=zero,
        extent=jnp.abs(x),
        first_loss=zero,
        idle=jnp.int32(0),
        progress=jax.tree.map(jnp.zeros_like, begin(domain, blank.place, limits, record_size)),
    )
    end = jax.lax.while_loop(lambda loop: loop.progress.status == 0, iteration, start)
    progress = end.progress
    if limits.tolerance_grad is None:
        progress = _examined(model, end, limits, loss_eps)
        status = progress.status
        is_finished = status == LBFGSStatus.CONVERGED.value
        is_finished |= status == LBFGSStatus.NO_PROGRESS.value
        is_lost = _has_underflowed(model, end, is_finished, loss_eps)
        progress = progress._replace(status=jnp.where(is_lost, LBFGSStatus.UNDERFLOW.value, status))
    lengths = end.sample.lengths
    return finish(end.sample.place, progress, jnp.where(lengths > 0, 1 / lengths, 1))


def _has_underflowed(
    model: Factored | MatrixFree, end: _Loop, is_finished: jax.Array, loss_eps: float
) -> jax.Array:
    """Whether underflow has hidden a misfit from the loss of a solve that ``is_finished``.

    The residuals themselves tell. Nothing is hidden if they are within their rounding, or if they
    are exactly zero once the variables that were on their way to zero are put there.
    """
    (place, lengths, _) = end.sample
    info = jnp.finfo(place.loss.dtype)
    terms = lengths * jnp.abs(place.x) + jnp.abs(place.grad) / jnp.where(lengths > 0, lengths, 1)
    size = _length(terms)
    is_tiny = (jnp.abs(place.loss) < info.tiny / info.eps) & (size < info.tiny**0.5 / info.eps)

    def hides_misfit(is_doubted: jax.Array) -> jax.Array:
        # Work that did not depend on `is_doubted` would be moved out of the branch.
        vanishes = is_doubted & (jnp.abs(place.x) < _VANISHING * end.extent)
        limit = model.domain.project(jnp.where(vanishes, 0, place.x))

        def misfit(i: jax.Array) -> jax.Array:
            return largest(model.function.values(jnp.where(i == 0, place.x, limit)).residuals)

        here, at_limit = jax.lax.map(misfit, jnp.arange(2))
        return is_doubted & (here > _ROUNDINGS * loss_eps * size) & (at_limit != 0)

    is_doubted = is_finished & is_tiny
    return when(is_doubted, hides_misfit, is_doubted, as_loop=True)


class _Roundings(NamedTuple):
    of_loss: jax.Array
    of_gain: jax.Array  # what the model predicts from the residuals' rounding alone


def _roundings(sample: Sample, loss_eps: float) -> _Roundings:
    """The residuals are off by the rounding of themselves, and by that of the variables."""
    length = jnp.sqrt(2 * jnp.abs(sample.place.loss))
    terms = _length(sample.lengths * sample.place.x)
    error = _ROUNDINGS * loss_eps * (length + terms)
    return _Roundings(error * (2 * length + error), error**2 / 2)


def _has_converged(domain: Domain, sample: Sample, step: _Step, loss_eps: float) -> jax.Array:
    """Whether the step to the model's minimum is negligible, and so is any one variable's gain."""
    place = sample.place
    slope = jnp.abs(place.grad)
    alone = jnp.minimum((slope / sample.lengths) ** 2 / 2, slope * domain.room(place))
    gain = jnp.maximum(step.gain, largest(jnp.where(slope == 0, 0, alone)))
    level = jnp.abs(place.loss)
    is_short = jnp.all(jnp.abs(step.plain) <= _MOVE * jnp.abs(place.x)) & (gain <= GAIN * level)
    is_rounding = gain <= _roundings(sample, loss_eps).of_gain + _NO_GAIN * level
    return (step.is_minimum & (is_short | is_rounding)) | (largest(slope) == 0)


def _examined(
    model: Factored | MatrixFree, end: _Loop, limits: Limits, loss_eps: float
) -> Progress:
    """Judge a solve that is stuck by the test of ``minimize``.

    The model leaves out the residuals' own curvature. At a minimum that only this creates, it goes
    on promising a gain.
    """
    (status, _, nfev, _) = end.progress
    is_stuck = (status == LBFGSStatus.NO_PROGRESS.value) | (status == LBFGSStatus.NON_FINITE.value)
    is_stuck &= nfev > 1
    verdict = examine(
        lambda x: model.sample(x).place,
        model.domain,
        end.sample.place,
        end.extent,
        end.first_loss - end.sample.place.loss,
        needs_units=jnp.bool_(False),
        is_exhausted=jnp.bool_(True),
        loss_eps=loss_eps,
        max_evaluations=jnp.where(is_stuck, limits.max_eval - nfev, 0),
    )
    status = jnp.where(is_stuck & (verdict.excess <= 1), LBFGSStatus.CONVERGED.value, status)
    return end.progress._replace(status=status, nfev=nfev + verdict.evaluations)


def _step(
    linear: Linear,
    domain: Domain,
    place: Place,
    scale: jax.Array,
    radius: jax.Array,
    may_arrive: jax.Array,
) -> _Step:
    """The step within the radius. Only variables that ``may_arrive`` go all the way to a bound."""
    x = place.x
    free = domain.free(place)
    if not isinstance(domain, Box):
        z, is_minimum = linear.solve(free, linear.b, radius)
        return _Step(x + z / scale, _length(z), _gain(linear, z), is_minimum, ~free, z / scale)

    # On a bound, a height of 0 would hide its peak's place and width from all later steps.
    share = jnp.where(may_arrive, 1, _APPROACH).astype(x.dtype)
    room = Box(*(share * scale * (bound - x) for bound in domain))
    z, still_free, is_minimum = _within(linear, room, free, radius)
    held = free & ~still_free
    ends = jnp.where(z < 0, domain.lower, domain.upper)
    there = jnp.where(held & may_arrive & (z != 0), ends, domain.project(x + z / scale))
    is_minimum &= ~jnp.any(held & (z != 0))
    return _Step(there, _length(z), _gain(linear, z), is_minimum, held, z / scale)


def _extrapolated(
    linear: Linear, place: Place, scale: jax.Array, step: _Step, before: _Step, taken: jax.Array
) -> _Step:
    """Anderson's acceleration, from two whole steps in a row, of which the first led by ``taken``.

    Where the residuals stay large, each Gauss-Newton step leaves the same share of the error.
    """
    difference = step.plain - before.plain
    effect = linear.times(scale * difference)
    weight = inner(linear.times(scale * step.plain), effect) / inner(effect, effect)
    change = step.plain - weight * (taken + difference)
    length = jnp.maximum(step.length, _length(scale * change))
    return step._replace(x=place.x + change, length=length, gain=-inner(place.grad, change) / 2)


class _Pass(NamedTuple):
    z: jax.Array
    free: jax.Array
    is_minimum: jax.Array
    is_last: jax.Array
    passes: jax.Array


def _within(
    linear: Linear, room: Box, free: jax.Array, radius: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A step inside ``room``, the variables that are still free, and whether it is the minimum."""

    def one_pass(now: _Pass) -> _Pass:
        held = jnp.where(now.free, 0, now.z)
        own, is_inside = linear.solve(now.free, linear.b + linear.times(held), radius)
        target = jnp.where(now.free, own, held)
        direction = target - now.z
        ends = jnp.where(direction > 0, room.upper, room.lower)
        arrivals = jnp.where(direction == 0, jnp.inf, (ends - now.z) / direction)
        first = jnp.min(arrivals)

        def at(share: jax.Array) -> jax.Array:
            return jnp.where(share >= arrivals, ends, now.z + share * direction)

        # Up to the first bound the model surely falls. A longer share of the way must gain more.
        sure = _gain(linear, at(jnp.minimum(first, 1)))

        def is_too_far(share: jax.Array) -> jax.Array:
            return (share > first) & (_gain(linear, at(share)) <= sure)

        def shorter(share: jax.Array) -> jax.Array:
            return jnp.where(share > _SHORTEST, jnp.maximum(share / 4, first), first)

        share = jax.lax.while_loop(is_too_far, shorter, jnp.ones_like(first))
        stops = share >= arrivals
        is_last = ~stops.any()
        return _Pass(at(share), now.free & ~stops, is_last & is_inside, is_last, now.passes + 1)

    def goes_on(now: _Pass) -> jax.Array:
        return ~now.is_last & (now.passes < _PASSES)

    no = jnp.bool_(False)
    start = _Pass(jnp.zeros_like(room.lower), free, no, no, jnp.int32(0))
    return jax.lax.while_loop(goes_on, one_pass, start)[:3]


def _gain(linear: Linear, z: jax.Array) -> jax.Array:
    change = linear.times(z)
    return -inner(change, linear.b + change / 2)


def _length(vector: jax.Array) -> jax.Array:
    return normalized(vector)[1]
