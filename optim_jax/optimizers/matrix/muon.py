"""Muon: momentum, orthogonalized."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.optimizers.adamw import Numbers
from optim_jax.optimizers.arithmetic import never_zero
from optim_jax.optimizers.matrix.layouts import Overrides
from optim_jax.optimizers.matrix.rule import Matrices, matrix_rule
from optim_jax.optimizers.matrix.stacks import shared_out, stack, unstack
from optim_jax.optimizers.quantization import MEAN, update_moments
from optim_jax.specs import optimizer

ADAM_RMS = 0.2  # the usual root mean square of AdamW's update, at a rate of 1
_POLYNOMIAL = 3.4445, -4.775, 2.0315
_ITERATIONS = 5


@optimizer(
    adaptive=True,
    defaults={"learning_rate": 4e-3},
    examples=[{"matrices": {"*": True}}, {"quantize": True}],
)
def muon(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    momentum: Scalar = 0.95,
    weight_decay: PyTree = 0.01,
    *,
    nesterov: bool = True,
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    matrices: Overrides = None,
    quantize: bool = False,
) -> optax.GradientTransformation:
    """Step equally far along all singular directions of each hidden matrix's momentum.

    This is Muon with the scale of Liu et al. (arXiv:2502.16982), so that AdamW's rate and decay
    carry over. For a matrix of ``a`` by ``b``::

        m  = momentum * m + (1 - momentum) * g
        u  = momentum * m + (1 - momentum) * g if nesterov else m
        w -= learning_rate * (0.2 * sqrt(max(a, b)) * orthogonalize(u) + weight_decay * w)

    ``orthogonalize`` is five Newton-Schulz iterations, which bring the singular values near 1.
    Embeddings, the output layer, norms and biases take the steps of :func:`adamw`.

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        momentum: The decay of the matrices' running mean.
        weight_decay: As in :func:`adamw`, for all weights.
        nesterov: Whether to use Nesterov's momentum.
        b1: AdamW's ``b1``, for the other weights.
        b2: Its ``b2``.
        eps: Its ``eps``, and the least norm by which ``u`` is divided before the iterations.
        matrices: Corrections to the choice that :func:`describe_matrices` shows. Each pattern maps
            to True for a matrix, False for AdamW, or a word for each axis, such as
            ``"stack in out"``. The first pattern that matches counts.
        quantize: Keep the momentum and AdamW's averages in 8 bits.

    >>> tx, w = muon(0.1, weight_decay=0.0), jnp.diag(jnp.array([9.0, 1.0, 3.0, 5.0]))
    >>> updates, _ = tx.update(w, tx.init(w), w)
    >>> [round(x, 2) for x in jnp.diag(updates).tolist()]
    [-0.04, -0.03, -0.03, -0.04]
    """
    _checks.below_one(momentum=momentum)
    _checks.flags(nesterov=nesterov)

    def first(weights: Matrices) -> PyTree:
        return MEAN.init(weights.tree, quantize)

    def directions(grads: Matrices, mean: PyTree, x: Numbers) -> tuple[PyTree, PyTree]:
        found, mean = orthogonal_momentum(grads, mean, x, nesterov)
        sides = (max(own.size("in"), own.size("out")) for own in grads.layouts)
        scaled = [ADAM_RMS * math.sqrt(n) * u for n, u in zip(sides, found, strict=True)]
        return grads.tree_of(scaled), mean

    numbers = {"gain": 1 - momentum, "b1": b1, "b2": b2, "eps": eps}
    return matrix_rule(
        first, directions, learning_rate, weight_decay, matrices, quantize, **numbers
    )


def orthogonal_momentum(
    grads: Matrices, mean: PyTree, x: Numbers, nesterov: bool
) -> tuple[list[jax.Array], PyTree]:
    """The orthogonalized momentum of each matrix, and the new running mean."""
    [mean] = update_moments(grads.tree, x["step"], (MEAN, mean, x["gain"]))
    values = MEAN.values(mean)
    leaves = jax.tree.leaves(MEAN.update(values, grads.tree, x["gain"]) if nesterov else values)
    fn = partial(orthogonalize, eps=never_zero(x["eps"]))
    stacks = {
        key: shared_out(fn, u, replica_axis=grads.replica_axis)
        for key, u in stack(leaves, grads.layouts).items()
    }
    return unstack(stacks, leaves, grads.layouts), mean


def orthogonalize(x: jax.Array, eps: jax.Array) -> jax.Array:
    """Drive the singular values of a stack's matrices towards 1.

    All products go over the shorter side, so the work grows only linearly with the longer.
    """
    a, b, c = _POLYNOMIAL
    eps = eps.astype(x.dtype)
    # In two stages, so that no square overflows. A factor too near the limit would be flushed.
    peak = jnp.clip(abs(x).max((1, 2), keepdims=True), eps, 1e30)
    x /= peak
    x /= jnp.maximum(jnp.linalg.norm(x, axis=(1, 2), keepdims=True), eps / peak)

    def iterate(_: jax.Array, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * (gram @ gram)) @ x

    return jax.lax.fori_loop(0, _ITERATIONS, iterate, x)
