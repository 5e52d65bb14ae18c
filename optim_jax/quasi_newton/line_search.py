"""A search for a step length that meets the strong Wolfe conditions.

It first lengthens the step until an acceptable one is enclosed, then narrows the bracket by cubic
interpolation (Nocedal and Wright, 2006, algorithms 3.5 and 3.6). Both phases share one loop, so
that the loss is compiled once. A point where the loss or its slope is not finite counts as too far.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._trees import PyTree, Scalar

DECREASE = 1e-4  # the share of the predicted decrease that a step must achieve
_CURVATURE = 0.9  # the share of the first slope that may remain
_MARGIN = 0.1  # the share of a bracket, at either end, that counts as too near that end


class Point(NamedTuple):
    """A step length, the loss and its slope there, and whatever else the caller wants kept."""

    step: jax.Array
    value: jax.Array
    slope: jax.Array
    kept: PyTree = None


class Found(NamedTuple):
    """The chosen point, which is the origin if no lower one was found."""

    point: Point
    evaluations: jax.Array
    blocked: jax.Array  # whether it is the origin because the nearest trial was not finite


class _Search(NamedTuple):
    low: Point  # the best point so far
    high: Point  # the other end of the bracket; before there is one, the point before `low`
    step: jax.Array  # the next trial
    evaluations: jax.Array
    bracketed: jax.Array
    low_wins_ties: jax.Array
    crowded: jax.Array  # whether the latest trial lay near an end of the bracket
    done: jax.Array


class _Wolfe(NamedTuple):
    too_far: jax.Array  # the loss has not fallen enough
    accepted: jax.Array  # it has, and the slope is flat enough
    turned: jax.Array  # it has, but it rises again from here towards the bracket's other end


def strong_wolfe(
    evaluate: Callable[[jax.Array], Point],
    origin: Point,
    step: jax.Array,
    max_evaluations: jax.Array,
    min_width: Scalar,
    enabled: jax.Array,
    pytorch: bool = False,
) -> Found:
    """Search from ``origin``, whose step is 0 and whose slope is negative, trying ``step`` first.

    It ends early after ``max_evaluations`` (but makes at least one), or once the bracket is
    narrower than ``min_width``. Unless ``enabled``, it evaluates nothing. With ``pytorch``, it
    lengthens steps as PyTorch does.
    """

    def attempt(search: _Search) -> _Search:
        trial = evaluate(search.step)
        evaluations = search.evaluations + 1
        is_last = evaluations >= max_evaluations
        undefined = ~(jnp.isfinite(trial.slope) & (trial.value > -jnp.inf))
        # Out of evaluations with no bracket, the last trial competes with the origin alone.
        against_origin = is_last & ~search.bracketed & ~(undefined & (trial.value != jnp.inf))
        trial = trial._replace(value=jnp.where(undefined, jnp.inf, trial.value))

        wolfe = _test(trial, origin, search)
        search = _move_ends(search, trial, wolfe, origin, against_origin)

        low = search.low
        high = search.high
        bracketed = search.bracketed
        inside, crowded = _interpolate(low, high, search.crowded)
        narrow = bracketed & (jnp.abs(high.step - low.step) < min_width)
        return search._replace(
            step=jnp.where(bracketed, inside, _extrapolate(high, low, pytorch)),
            evaluations=evaluations,
            crowded=bracketed & crowded,
            done=wolfe.accepted | is_last | narrow,
        )

    no = jnp.array(False)
    yes = jnp.array(True)
    start = _Search(origin, _bare(origin), step, jnp.int32(0), no, yes, no, ~enabled)
    end = jax.lax.while_loop(lambda search: ~search.done, attempt, start)
    return Found(end.low, end.evaluations, (end.low.step == 0) & jnp.isinf(end.high.value))


def _test(trial: Point, origin: Point, search: _Search) -> _Wolfe:
    """Test a trial against the strong Wolfe conditions."""
    too_far = trial.value > origin.value + DECREASE * trial.step * origin.slope
    too_far |= (search.bracketed | (search.evaluations > 1)) & (trial.value >= search.low.value)
    flat = jnp.abs(trial.slope) <= -_CURVATURE * origin.slope
    ahead = jnp.where(search.bracketed, search.high.step - search.low.step, 1)
    return _Wolfe(too_far, ~too_far & flat, ~too_far & (trial.slope * ahead >= 0))


def _move_ends(
    search: _Search, trial: Point, wolfe: _Wolfe, origin: Point, against_origin: jax.Array
) -> _Search:
    """Put the trial in the place of one end of the bracket."""
    low = search.low
    encloses = wolfe.too_far | wolfe.turned
    # Where the trial and `low` become the two ends, the lower of them is the new `low`.
    compared = wolfe.too_far | (wolfe.turned & ~search.bracketed & ~wolfe.accepted)
    lower = jnp.where(search.low_wins_ties, trial.value < low.value, trial.value <= low.value)
    improves = jnp.where(against_origin, trial.value < origin.value, ~compared | lower)
    other_end = _choose(search.bracketed & ~encloses, search.high, _bare(low))
    return search._replace(
        low=_choose(improves, trial, _choose(against_origin, origin, low)),
        high=_choose(improves, other_end, _bare(trial)),
        bracketed=search.bracketed | encloses,
        low_wins_ties=search.low_wins_ties ^ (compared & improves),
    )


def cubic_minimum(a: Point, b: Point) -> jax.Array:
    """Where the cubic with these values and slopes has its local minimum, or NaN without one."""
    near, far = _choose(a.step <= b.step, (_bare(a), _bare(b)), (_bare(b), _bare(a)))
    width = far.step - near.step
    bend = near.slope + far.slope - 3 * (far.value - near.value) / width
    # The unit keeps the squares in range.
    unit = jnp.maximum(jnp.abs(bend), jnp.maximum(jnp.abs(near.slope), jnp.abs(far.slope)))
    root = unit * jnp.sqrt((bend / unit) ** 2 - (near.slope / unit) * (far.slope / unit))
    return far.step - width * ((far.slope + root - bend) / (far.slope - near.slope + 2 * root))


def _within(step: jax.Array, shortest: jax.Array, longest: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(step), (shortest + longest) / 2, jnp.clip(step, shortest, longest))


def _extrapolate(before: Point, latest: Point, pytorch: bool) -> jax.Array:
    step = cubic_minimum(before, latest)
    gained = latest.step - before.step
    if pytorch:
        return _within(step, latest.step + 0.01 * gained, 10 * latest.step)
    # Where the loss is concave, the cubic's minimum lies behind. Clipping that would creep.
    step = jnp.where(step > latest.step, step, jnp.nan)
    return _within(step, latest.step + gained, 10 * latest.step)


def _interpolate(low: Point, high: Point, crowded: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The next trial in a bracket. It may lie near an end, but not on one, nor twice running."""
    left = jnp.minimum(low.step, high.step)
    right = jnp.maximum(low.step, high.step)
    step = _within(cubic_minimum(low, high), left, right)
    margin = _MARGIN * (right - left)
    gap = jnp.minimum(step - left, right - step)
    push = (gap < margin) & (crowded | (gap <= 0))
    pushed = jnp.where(right - step < step - left, right - margin, left + margin)
    return jnp.where(push, pushed, step), (gap < margin) & ~push


def _bare(point: Point) -> Point:
    return point._replace(kept=None)


def _choose(condition: jax.Array, this: PyTree, that: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), this, that)
