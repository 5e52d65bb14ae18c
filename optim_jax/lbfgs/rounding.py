"""Telling a search that has used up its dtype's precision from one that is stuck.

A gradient cannot be brought below the change that the rounding of ``x`` makes in it, nor below the
rounding of its own sum, which for a sum of squares is about ``eps * sqrt(loss * curvature)``. Both
follow from how the gradient changes over a short distance. That distance is still thousands of
roundings long, so the jump at a kink counts for next to nothing.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from optim_jax._sharding import like
from optim_jax.lbfgs.domains import Domain, Place
from optim_jax.lbfgs.vectors import largest

PROBES = 4
_DISTANCE = 2.0**-10  # of a probe, as a share of x
_ROUNDINGS = 32  # that a gradient may be off
_SMOOTH = 0.01  # at a kink, the gradient is more than this share of its change


def is_rounding(
    visit: Callable[[jax.Array], Place],
    domain: Domain,
    here: Place,
    target: jax.Array,
    tolerance: float,
    enabled: jax.Array,
) -> jax.Array:
    """Whether each entry of the projected gradient is within ``target`` or within its rounding.

    Where the loss is smooth, ``tolerance`` is enough too. Unless ``enabled``, nothing is evaluated.
    """
    x, eps = here.x, float(jnp.finfo(here.x.dtype).eps)
    extent = jnp.maximum(largest(x), 1)
    free, size = domain.free(here), jnp.abs(domain.projected_gradient(here))

    def probe(i: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Half of them move each variable by its own size, and half move all alike."""
        is_relative, (is_noise, steepest) = i % 2 == 0, found
        signs = like(_signs(x, flips=i >= 2), x)
        step = jnp.where(free, _DISTANCE * signs * jnp.where(is_relative, x, extent), 0)
        change = jnp.abs(visit(domain.project(x + step)).grad - here.grad)
        change = jnp.where(jnp.isfinite(change), change, 0)
        root = jnp.sqrt(jnp.abs(here.loss)) * jnp.sqrt(change / (_DISTANCE * extent))
        # Below this, a step along one variable would gain less than the rounding of the loss.
        useless = jnp.minimum(eps**0.5 * root, _SMOOTH * change)
        of_sum = jnp.maximum(_ROUNDINGS * eps * root, useless)
        noise = jnp.where(is_relative, _ROUNDINGS * eps * change / _DISTANCE, of_sum)
        return is_noise | (size <= noise), jnp.maximum(steepest, largest(change))

    count, start = (
        jnp.where(enabled, jnp.int32(PROBES), 0),
        (size <= target, jnp.zeros([], x.dtype)),
    )
    is_noise, steepest = jax.lax.fori_loop(jnp.int32(0), count, probe, start)
    return enabled & jnp.all(is_noise | (size <= jnp.minimum(tolerance, _SMOOTH * steepest)))


def _signs(x: jax.Array, flips: jax.Array) -> jax.Array:
    """Scrambled signs for the entries of ``x``. With ``flips``, every other one is turned."""
    places = jnp.arange(x.size, dtype=jnp.uint32)
    bits = (places * places * jnp.uint32(2654435761) >> 31) ^ (places & flips.astype(jnp.uint32))
    return 1 - 2 * bits.astype(x.dtype)
