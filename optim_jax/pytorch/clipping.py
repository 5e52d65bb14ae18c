"""Gradient clipping by PyTorch's formula."""

import numbers

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import Scalar, widen
from optim_jax.specs import AdjustRate, as_transformation
from optim_jax.transforms.clipping import Norm, clip, global_norm


def clip_grad_norm(max_norm: Scalar, norm_type: Scalar = 2.0) -> optax.GradientTransformation:
    """Multiply by ``min(1, max_norm / (norm + 1e-6))``, as ``torch.nn.utils.clip_grad_norm_`` does.

    ``norm`` is the joint norm of all gradients, of order ``norm_type``, which may be infinity.
    Gradients whose powers overflow keep their direction, where PyTorch gives zeros.

    Args:
        max_norm: The bound on the joint norm.
        norm_type: The order of the norm.

    >>> tx, g = clip_grad_norm(2e-6), jnp.array([0.0, 3e-6])
    >>> [round(x, 9) for x in tx.update(g, tx.init(g))[0].tolist()]
    [0.0, 1.5e-06]
    """
    _checks.positive(max_norm=max_norm, norm_type=norm_type)
    euclidean = isinstance(norm_type, numbers.Real) and norm_type == 2

    def update(
        grads: optax.Updates, state: optax.EmptyState, params: optax.Params | None, _: AdjustRate
    ) -> tuple[optax.Updates, optax.EmptyState]:
        norm = global_norm(grads) if euclidean else _norm(grads, norm_type)
        return clip(grads, Norm(norm.scaled + 1e-6 * norm.unit, norm.unit), max_norm), state

    return as_transformation(optax.init_empty_state, update)


def _norm(grads: optax.Updates, order: Scalar) -> Norm:
    sizes = [jnp.abs(widen(g)).astype(float) for g in jax.tree.leaves(grads)]
    peak = jnp.max(jnp.array([0.0, *(jnp.max(x, initial=0) for x in sizes)]))
    order = jnp.asarray(order, float)
    # Ratios to the peak cannot overflow. The division may round, and the peak's must be exactly 1.
    ratios = (jnp.where(x < peak, x / jnp.where(peak == 0, 1, peak), 1) for x in sizes)
    total = sum((jnp.sum(ratio**order) for ratio in ratios), jnp.zeros_like(peak))
    unit = jnp.where(peak > 2.0**64, 2.0**-64, jnp.ones_like(peak))
    return Norm(peak * unit * total ** (1 / order), unit)
