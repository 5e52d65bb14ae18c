"""NorMuon: Muon with steps of one size for all neurons."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.optimizers.adamw import Numbers
from optim_jax.optimizers.arithmetic import average, never_zero, zeros
from optim_jax.optimizers.matrix.layouts import Layout, Overrides
from optim_jax.optimizers.matrix.muon import ADAM_RMS, orthogonal_momentum
from optim_jax.optimizers.matrix.rule import Matrices, matrix_rule
from optim_jax.optimizers.quantization import MEAN
from optim_jax.specs import optimizer


class NeuronAverages(NamedTuple):
    """The matrices' momentum, and the mean square of each neuron's orthogonalized step."""

    mean: PyTree
    mean_square: PyTree


@optimizer(adaptive=True, defaults={"learning_rate": 4e-3}, examples=[{"matrices": {"*": True}}])
def normuon(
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
    """Take Muon's step, evened out among the neurons (Li et al., arXiv:2510.05491).

    With ``o`` for the orthogonalized momentum of :func:`muon`, and ``v`` for each output::

        v  = b2 * v + (1 - b2) * mean(o**2 over the inputs)
        u  = o / (sqrt(v) + eps)
        w -= learning_rate * (0.2 * u / rms(u) + weight_decay * w)

    Embeddings, the output layer, norms and biases take the steps of :func:`adamw`.

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        momentum: The decay of the matrices' running mean.
        weight_decay: As in :func:`adamw`, for all weights.
        nesterov: Whether to use Nesterov's momentum.
        b1: AdamW's ``b1``, for the other weights.
        b2: The decay of ``v``, and AdamW's ``b2``.
        eps: A small number that keeps each denominator from zero.
        matrices: As in :func:`muon`.
        quantize: Keep the momentum and AdamW's averages in 8 bits.

    >>> tx, w = normuon(0.1, weight_decay=0.0), jnp.diag(jnp.array([9.0, 1.0, 3.0, 5.0]))
    >>> updates, _ = tx.update(w, tx.init(w), w)
    >>> [round(x, 4) for x in jnp.diag(updates).tolist()]
    [-0.04, -0.04, -0.04, -0.04]
    """
    _checks.below_one(momentum=momentum)
    _checks.flags(nesterov=nesterov)

    def first(weights: Matrices) -> NeuronAverages:
        def for_each_neuron(w: jax.Array, layout: Layout) -> jax.Array:
            return zeros(w.sum(layout.axes("in"), keepdims=True))

        neurons = list(map(for_each_neuron, jax.tree.leaves(weights.tree), weights.layouts))
        return NeuronAverages(MEAN.init(weights.tree, quantize), weights.tree_of(neurons))

    def directions(grads: Matrices, old: NeuronAverages, x: Numbers) -> tuple[PyTree, PyTree]:
        def normalize(o: jax.Array, v: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array]:
            gain, eps = (y.astype(o.dtype) for y in (x["gain2"], never_zero(x["eps"])))
            inputs = layout.axes("in")
            square = jnp.mean(o**2, inputs, keepdims=True)
            new = average(v.astype(o.dtype), square, gain)
            divisor = jnp.sqrt(new) + eps
            mean = jnp.mean(square / divisor / divisor, layout.axes("out"), keepdims=True)
            return o / divisor * (ADAM_RMS / jnp.maximum(jnp.sqrt(mean), eps)), new.astype(v.dtype)

        found, mean = orthogonal_momentum(grads, old.mean, x, nesterov)
        pairs = list(map(normalize, found, jax.tree.leaves(old.mean_square), grads.layouts))
        steps, squares = (grads.tree_of([pair[i] for pair in pairs]) for i in range(2))
        return steps, NeuronAverages(mean, squares)

    numbers = {"gain": 1 - momentum, "b1": b1, "b2": b2, "eps": eps}
    return matrix_rule(
        first, directions, learning_rate, weight_decay, matrices, quantize, **numbers
    )
