"""The default test of convergence, and the units that it finds when it fails.

The test depends on no unit. A few evaluations nearby, the probes, show how the gradient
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
from optim_jax.quasi_newton.domains import Domain, Place
from optim_jax.quasi_newton.vectors import largest, total

_MOVE = 1e-8  # the share of a variable's size that is negligible
GAIN = 1e-9  # the share of the loss that is negligible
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


def _size_of(x: jax.Array, extent: jax.Array) -> jax.Array:
    """Each variable's magnitude. One near zero takes it from ``extent``, the largest it has had."""
    return jnp.maximum(jnp.abs(x), _SMALLEST * extent)


def is_negligible(step: jax.Array, x: jax.Array, extent: jax.Array) -> jax.Array:
    """Whether a step changes each variable by only a tiny share of its size."""
    return jnp.all(jnp.abs(step) <= _negligible_share(x) * _size_of(x, extent))


def _negligible_share(x: jax.Array) -> float:
    return max(_MOVE, 2 * float(jnp.finfo(x.dtype).eps))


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
    move = jnp.where(is_exhausted, rounding, _negligible_share(x)).astype(x.dtype)
    is_coarse = is_exhausted | (x.dtype == jnp.float32)
    distance = jnp.where(is_coarse, _DISTANCE, _FINE_DISTANCE).astype(x.dtype)
    gain = jnp.maximum(GAIN * jnp.minimum(level, fall), (_ROUNDINGS * eps) ** 2 * level)
    is_zero = is_exhausted & (jnp.abs(x) <= move * extent)
    size = jnp.where(is_zero, extent, _size_of(x, extent))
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
        # A search may be stuck or slow at a kink, which to a short probe is a huge curvature.
        by_gain = jnp.where(needs_units | is_exhausted, jnp.minimum(by_gain, _SMOOTH), by_gain)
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
