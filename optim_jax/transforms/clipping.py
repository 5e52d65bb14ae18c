"""Clipping by the joint L2 norm, safe against overflow and underflow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._branches import rarely
from optim_jax._trees import PyTree, Scalar, squared, widen
from optim_jax.specs import AdjustRate, as_transformation


class Norm(NamedTuple):
    """The norm of ``unit * tree``. ``unit`` is a power of two that keeps the squares in range."""

    scaled: jax.Array
    unit: jax.Array

    @property
    def value(self) -> jax.Array:
        """The norm itself, which may overflow although every element is finite."""
        return self.scaled / self.unit

    @property
    def is_finite(self) -> jax.Array:
        """Whether every element is finite."""
        return jnp.isfinite(self.scaled)


def global_norm(tree: PyTree) -> Norm:
    """The joint L2 norm of all leaves: one pass, or two if the squares leave the dtype's range."""
    leaves = [widen(leaf) for leaf in jax.tree.leaves(tree)]
    info = jnp.finfo("f8" if any(jnp.finfo(x.dtype).bits == 64 for x in leaves) else "f4")

    def sum_of_squares(unit: jax.Array | None = None) -> jax.Array:
        parts = leaves
        if unit is not None:
            # The unit may lie outside a narrower leaf's range. Without the minimum, XLA would
            # square the unit first for a constant leaf, and zero times that is NaN.
            parts = [jnp.minimum(jnp.abs(x).astype(info.dtype) * unit, info.max) for x in leaves]
        sums = (jnp.sum(squared(x).real).astype(info.dtype) for x in parts)
        return sum(sums, jnp.zeros([], info.dtype))

    plain = sum_of_squares()
    far = jnp.asarray(2.0 ** (3 * info.maxexp // 4), info.dtype)
    unit = jnp.where(jnp.isinf(plain), 1 / far, jnp.where(plain < 1 / far, far, 1))
    total = rarely(unit != 1, lambda: sum_of_squares(unit), plain)
    # The inner `where` keeps the derivative finite at a zero gradient.
    return Norm(jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total))), unit)


def clip(tree: PyTree, norm: Norm, max_norm: Scalar) -> PyTree:
    """Scale ``tree``, whose norm is ``norm``, down to at most ``max_norm``."""
    bound = jnp.asarray(max_norm, norm.scaled.dtype)
    exceeds = norm.value > bound
    # Two factors, because their product can be too small for the dtype.
    unit = jnp.where(exceeds, norm.unit, 1)
    factor = jnp.where(exceeds, bound / jnp.where(exceeds, norm.scaled, 1), 1)

    def leaf(g: jax.Array) -> jax.Array:
        wide = widen(g)
        scaled = wide * unit.astype(wide.dtype) * factor.astype(wide.dtype)
        return scaled.astype(jnp.result_type(g))

    return jax.tree.map(leaf, tree)


def clip_by_global_norm(max_norm: Scalar) -> optax.GradientTransformation:
    """Multiply all gradients by ``max_norm / norm`` when their joint L2 norm exceeds ``max_norm``.

    Gradients whose squares overflow keep their direction; ``optax.clip_by_global_norm`` turns them
    into zeros.

    Args:
        max_norm: The bound on the joint norm.

    >>> tx, g = clip_by_global_norm(1.0), jnp.array([3e19, 4e19])
    >>> [round(x, 6) for x in tx.update(g, tx.init(g))[0].tolist()]
    [0.6, 0.8]
    """
    _checks.positive(max_norm=max_norm)

    def update(
        grads: optax.Updates, state: optax.EmptyState, params: optax.Params | None, _: AdjustRate
    ) -> tuple[optax.Updates, optax.EmptyState]:
        return clip(grads, global_norm(grads), max_norm), state

    return as_transformation(optax.init_empty_state, update)
