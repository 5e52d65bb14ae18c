"""L1 and L2 penalties, added to the gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._patterns import spread
from optim_jax._trees import PyTree, squared, widen
from optim_jax.specs import AdjustRate, as_transformation


def add_l1(c: PyTree) -> optax.GradientTransformation:
    """Add ``c * sign(w)``, the gradient of ``c * sum(abs(w))``, with ``sign(0) = 0``.

    ``c`` is a number or a pytree prefix of the parameters, as in :func:`add_l2`.

    Args:
        c: The coefficient: a number, or one for each module or pattern.

    >>> tx, w = add_l1(0.5), jnp.array([3.0, 0.0, -3.0])
    >>> tx.update(jnp.zeros(3), tx.init(w), w)[0].tolist()
    [0.5, 0.0, -0.5]
    """
    return _add_penalty("l1", c, jnp.sign)


def add_l2(c: PyTree) -> optax.GradientTransformation:
    """Add ``c * w``, the gradient of ``c * sum(w**2) / 2``. Biases are included.

    ``c`` is a number, or a pytree prefix of the parameters with a number for each module. Modules
    that a dict leaves out get no penalty.

    Args:
        c: The coefficient: a number, or one for each module or pattern.

    >>> w = {"conv": {"kernel": 4.0}, "out": {"kernel": 4.0}}
    >>> tx = add_l2({"conv": 0.5})
    >>> updates, _ = tx.update(optax.tree.zeros_like(w), tx.init(w), w)
    >>> jax.tree.map(float, updates)
    {'conv': {'kernel': 2.0}, 'out': {'kernel': 0.0}}
    """
    return _add_penalty("l2", c, lambda w: w)


def penalty(l1: PyTree, l2: PyTree, params: optax.Params) -> jax.Array:
    """The term whose gradient ``add_l1(l1)`` and ``add_l2(l2)`` add, also under ``jax.grad``."""
    terms: list[tuple[str, PyTree, Callable[[jax.Array], jax.Array], float]] = [
        # Not jnp.abs, whose derivative at 0 is 1.
        ("l1", l1, lambda w: w * jnp.conj(jax.lax.stop_gradient(jnp.sign(w))), 1.0),
        ("l2", l2, squared, 0.5),
    ]
    total = jnp.zeros([], float)
    for name, prefix, size, factor in terms:
        coefficients = jax.tree.leaves(spread(name, prefix, params, 0))
        for c, w in zip(coefficients, jax.tree.leaves(params), strict=True):
            if not _checks.is_off(c):
                sizes = size(widen(w))
                # A coefficient inside the sum would cost XLA another pass over the weights.
                term = jnp.sum(_times(c, sizes if jnp.ndim(c) else sizes.sum()))
                total += factor * term.real.astype(float)
    return total


def _times(c: PyTree, x: jax.Array) -> jax.Array:
    return jnp.asarray(c, x.dtype) * x


def _add_penalty(
    name: str, prefix: PyTree, slope: Callable[[jax.Array], jax.Array]
) -> optax.GradientTransformation:
    for c in jax.tree.leaves(prefix):
        _checks.non_negative(**{f"the {name} coefficient c": c})

    def init(params: optax.Params) -> optax.EmptyState:
        spread(name, prefix, params, 0)  # a misspelt module fails here, not at the first step
        return optax.EmptyState()

    def leaf(g: jax.Array, w: jax.Array, c: PyTree) -> jax.Array:
        if _checks.is_off(c):
            return g
        wide = widen(g)
        return (wide + _times(c, slope(widen(w))).astype(wide.dtype)).astype(jnp.result_type(g))

    def update(
        grads: optax.Updates, state: optax.EmptyState, params: optax.Params | None, _: AdjustRate
    ) -> tuple[optax.Updates, optax.EmptyState]:
        if params is None:
            raise ValueError(f"add_{name} needs the parameters: call update(grads, state, params)")
        return jax.tree.map(leaf, grads, params, spread(name, prefix, params, 0)), state

    return as_transformation(init, update)
