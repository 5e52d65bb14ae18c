"""Refusing a gradient that was changed on its way to L-BFGS."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax import _checks
from optim_jax._trees import widen
from optim_jax.lbfgs.vectors import largest

_REASON = (
    "L-BFGS was given updates that differ from grad, so something before it changed the gradient. "
    "It differentiates value_fn itself and compares successive gradients, so a penalty, noise, "
    "clipping or accumulation before it would be lost or would corrupt its history. "
    "Add penalties to value_fn, and use a line search in place of clipping"
)
_ROUNDING = 8  # units in the last place by which two computations of one gradient may differ


def require_same(updates: optax.Updates, grad: optax.Updates, loss: jax.Array) -> jax.Array:
    """Raise if ``updates`` is not ``grad``: now if their values are known, or else when they are.

    Returns ``loss``, tied to the check so that the compiler cannot drop it.
    """
    pairs = zip(jax.tree.leaves(updates), jax.tree.leaves(grad), strict=True)
    pairs_to_compare = [(u, g) for u, g in pairs if u is not g and jnp.size(g)]
    if not pairs_to_compare:
        return loss
    differs = jax.lax.stop_gradient(jnp.array([_differ(u, g) for u, g in pairs_to_compare]).any())
    if _checks.known(differs) is not None:
        _refuse(differs)
        return loss

    # Under `vmap` both branches run, so the callback looks at the flags itself.
    def ask_host() -> jax.Array:
        flag = jax.ShapeDtypeStruct((), bool)
        return jax.pure_callback(_refuse, flag, differs, vmap_method="broadcast_all")

    return jnp.where(jax.lax.cond(differs, ask_host, lambda: differs), jnp.nan, loss)


def _differ(update: jax.Array, grad: jax.Array) -> jax.Array:
    eps = max(float(jnp.finfo(jnp.result_type(x)).eps) for x in (update, grad))
    grad = widen(grad)
    size = largest(grad)
    close = jnp.abs(jnp.asarray(update, grad.dtype) - grad) <= _ROUNDING * eps * size
    # A gradient that is not finite has a status of its own.
    return jnp.isfinite(grad).all() & ~close.all()


def _refuse(differs: Any) -> np.ndarray:
    if np.any(differs):
        raise ValueError(_REASON)
    return np.asarray(differs)
