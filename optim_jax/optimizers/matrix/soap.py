"""SOAP: Adam in the eigenbases of Shampoo's preconditioners."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._branches import when
from optim_jax._trees import PyTree, Scalar
from optim_jax.errors import OptionError
from optim_jax.optimizers.adam import adam_rule
from optim_jax.optimizers.adamw import Numbers
from optim_jax.optimizers.arithmetic import bias_correction, never_zero
from optim_jax.optimizers.matrix.decompositions import eigenvectors, orthonormalize
from optim_jax.optimizers.matrix.layouts import Overrides
from optim_jax.optimizers.matrix.rule import OTHER_MATRICES, Matrices, matrix_rule
from optim_jax.optimizers.matrix.stacks import by_matrix, on_own_device, shared_out, stack, unstack
from optim_jax.specs import optimizer

_LONGEST_SIDE = 4096
# A gradient that repeats is diagonal in its own bases. Only eps keeps the rest, rounding, small.
_EXAMPLE = {"matrices": {"*": True}, "eps": 0.1}


class Side(NamedTuple):
    """The running covariance of the gradients' rows or columns, and its eigenvectors as columns."""

    covariance: jax.Array
    basis: jax.Array


class Rotated(NamedTuple):
    """The state of a stack of matrices. A side that is too long is None, and is not rotated.

    Adam's two averages are kept in the eigenbases.
    """

    mean: jax.Array
    mean_square: jax.Array
    rows: Side | None
    columns: Side | None


@optimizer(adaptive=True, defaults={"learning_rate": 4e-3}, examples=[_EXAMPLE])
def soap(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    b1: Scalar = 0.95,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: PyTree = 0.01,
    *,
    precondition_frequency: int = 10,
    max_precondition_dim: int | None = None,
    matrices: Overrides = None,
) -> optax.GradientTransformation:
    """Run Adam in the bases in which a matrix's gradients are uncorrelated (arXiv:2409.11321).

    ``P`` and ``Q`` are the eigenvectors of ``L`` and ``R``::

        u  = P @ adam(P.T @ g @ Q) @ Q.T
        w -= learning_rate * (u + weight_decay * w)
        L  = b2 * L + (1 - b2) * g @ g.T
        R  = b2 * R + (1 - b2) * g.T @ g

    A matrix's first gradient only gives it its first bases. They then follow ``L`` and ``R`` by
    one power iteration and a QR decomposition at a time. Embeddings, the output layer, norms and
    biases take the steps of :func:`adamw`.

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        b1: The decay of the gradients' running mean.
        b2: The decay of their running mean square, and of ``L`` and ``R``.
        eps: A small number that is added to Adam's denominator.
        weight_decay: As in :func:`adamw`, for all weights.
        precondition_frequency: The number of steps between changes of the bases.
        max_precondition_dim: The longest side that is rotated; by default 4,096. A side of ``n``
            keeps ``2 * n**2`` numbers, and a longer one none.
        matrices: As in :func:`muon`.

    >>> tx, w = soap(0.1, weight_decay=0.0), jnp.array([[3.0, 1.0], [1.0, 3.0]])
    >>> _, state = tx.update(w, tx.init(w), w)
    >>> round(float(tx.update(w, state, w)[0].trace()), 1) < 0
    True
    """
    _checks.counting(precondition_frequency=precondition_frequency)
    longest = _LONGEST_SIDE if max_precondition_dim is None else max_precondition_dim
    _checks.counting(max_precondition_dim=longest)

    def first(weights: Matrices) -> dict[str, Rotated]:
        if _checks.known(longest) is None:
            raise OptionError("max_precondition_dim sets shapes: name it among the static_args")

        def zeros(x: jax.Array) -> Rotated:
            def side(n: int) -> Side | None:
                shape = len(x), n, n
                return (
                    Side(*(jnp.zeros(shape, x.dtype) for _ in range(2))) if n <= longest else None
                )

            return Rotated(jnp.zeros_like(x), jnp.zeros_like(x), *map(side, x.shape[1:]))

        def all_zeros(leaves: list[jax.Array]) -> dict[str, Rotated]:
            return {key: zeros(x) for key, x in stack(leaves, weights.layouts).items()}

        return by_matrix(all_zeros, jax.tree.leaves(weights.tree))

    def directions(grads: Matrices, old: dict[str, Rotated], x: Numbers) -> tuple[PyTree, PyTree]:
        leaves = jax.tree.leaves(grads.tree)
        stacks = by_matrix(partial(stack, layouts=grads.layouts), leaves)
        if {k: g.shape for k, g in stacks.items()} != {k: s.mean.shape for k, s in old.items()}:
            raise ValueError(OTHER_MATRICES)

        def change_bases(state: dict[str, Rotated], is_first: bool) -> dict[str, Rotated]:
            change = _first_bases if is_first else _next_bases
            return {key: change(own, grads.replica_axis) for key, own in state.items()}

        # The bases change before a step and not after the last, so that XLA need not copy them.
        taken = x["step"] - 2
        is_due = (taken > 0) & (taken % x["frequency"].astype(taken.dtype) == 0)
        state = when(taken == 0, partial(change_bases, is_first=True), old, as_loop=True)
        state = when(is_due, partial(change_bases, is_first=False), state, as_loop=True)
        found = {}
        new = {}
        for key, g in stacks.items():
            found[key], new[key] = _step(g, state[key], x)
        return grads.tree_of(unstack(found, leaves, grads.layouts)), new

    numbers = {"b1": b1, "b2": b2, "eps": eps, "frequency": precondition_frequency}
    return matrix_rule(first, directions, learning_rate, weight_decay, matrices, False, **numbers)


def _step(g: jax.Array, old: Rotated, x: Numbers) -> tuple[jax.Array, Rotated]:
    """The direction of a stack, and its new state."""
    limit = float(jnp.finfo(g.dtype).max) ** 0.4  # so that no sum of squares overflows
    g = jnp.clip(g, -limit, limit)
    steps = jnp.maximum(x["step"] - 1, 1)
    size = jnp.sqrt(bias_correction(x["b2"], steps)) / bias_correction(x["b1"], steps)
    numbers = {"size": -size, "gain1": x["gain1"], "gain2": x["gain2"], "eps": never_zero(x["eps"])}
    numbers = {name: value.astype(g.dtype) for name, value in numbers.items()}
    rotated = jnp.where(x["step"] > 1, _rotate(g, old), 0)
    u, mean, mean_square = adam_rule(rotated, old.mean, old.mean_square, **numbers)

    def accumulated(side: Side | None, g: jax.Array) -> Side | None:
        if side is None:
            return None
        return side._replace(covariance=optax.incremental_update(g @ g.mT, side.covariance, gain))

    gain = numbers["gain2"]
    sides = accumulated(old.rows, g), accumulated(old.columns, g.mT)
    return _rotate(u, old, back=True), Rotated(mean, mean_square, *sides)


def _rotate(x: jax.Array, state: Rotated, back: bool = False) -> jax.Array:
    """Take a stack into the eigenbases, or ``back`` out of them."""
    if state.rows is not None:
        x = (state.rows.basis if back else state.rows.basis.mT) @ x
    if state.columns is not None:
        x = x @ (state.columns.basis.mT if back else state.columns.basis)
    return x


def _first_bases(state: Rotated, replica_axis: str | None) -> Rotated:
    def started(side: Side | None) -> Side | None:
        if side is None:
            return None
        # The basis is still zero. Unless it is read, XLA moves this work out of its branch.
        covariance = jax.lax.stop_gradient(_normalized(side.covariance + side.basis))
        decompose = partial(on_own_device, eigenvectors)
        return side._replace(basis=shared_out(decompose, covariance, replica_axis=replica_axis))

    return state._replace(rows=started(state.rows), columns=started(state.columns))


def _next_bases(state: Rotated, replica_axis: str | None) -> Rotated:
    """The mean is carried over exactly. The mean square only follows the eigenvectors' order."""

    def power_iteration(covariance: jax.Array, basis: jax.Array) -> tuple[jax.Array, jax.Array]:
        product = _normalized(covariance @ basis)
        order = jnp.argsort(-jnp.sum(basis * product, 1, keepdims=True))
        return on_own_device(orthonormalize, jnp.take_along_axis(product, order, 2)), order

    def followed(side: Side | None, squares: jax.Array) -> tuple[Side | None, jax.Array]:
        """The new side, and the mean square with its columns in the new order."""
        if side is None:
            return None, squares
        arrays = jax.lax.stop_gradient(side)
        basis, order = shared_out(power_iteration, *arrays, replica_axis=replica_axis)
        return side._replace(basis=basis), jnp.take_along_axis(squares, order, 2)

    rows, turned = followed(state.rows, state.mean_square.mT)
    columns, mean_square = followed(state.columns, turned.mT)
    new = Rotated(state.mean, mean_square, rows, columns)
    return new._replace(mean=_rotate(_rotate(state.mean, state, back=True), new))


def _normalized(x: jax.Array) -> jax.Array:
    peak = abs(x).max((1, 2), keepdims=True)
    return x / jnp.where(peak > 0, peak, 1)
