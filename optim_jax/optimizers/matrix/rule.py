"""One optimizer for a whole model: a rule for its hidden matrices, and AdamW for the rest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from optim_jax import _checks
from optim_jax._patterns import with_frozen
from optim_jax._trees import PyTree, Scalar, leaf_names, widen
from optim_jax.optimizers.adamw import Numbers, adam_averages, adam_directions, with_decay
from optim_jax.optimizers.matrix.layouts import Layout, Overrides, check_overrides, layouts
from optim_jax.specs import Transformation, largest_update_of

OTHER_MATRICES = (
    "the optimizer was given other matrices than its state was made for. A table with lazy updates "
    "must go to AdamW: name it in matrices=, with False"
)


class MatrixState(NamedTuple):
    """State of a matrix optimizer. The two averages are AdamW's, with None for each matrix."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    history_steps: jax.Array
    mean: PyTree
    mean_square: PyTree
    matrices: PyTree


class Matrices(NamedTuple):
    """The matrices of a model, or their gradients.

    Attributes:
        tree: The model's tree, with None for the other weights.
        layouts: The layout of each of its leaves.
        replica_axis: An axis along which all workers have these same values, if there is one.
    """

    tree: PyTree
    layouts: list[Layout]
    replica_axis: str | None = None

    def tree_of(self, leaves: list[Any]) -> PyTree:
        """Other leaves in the same tree."""
        return jax.tree.unflatten(jax.tree.structure(self.tree), leaves)


def matrix_rule(
    first: Callable[[Matrices], PyTree],
    directions: Callable[[Matrices, PyTree, Numbers], tuple[PyTree, PyTree]],
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: PyTree,
    overrides: Overrides,
    quantize: bool,
    **numbers: Scalar,
) -> optax.GradientTransformation:
    """Build the optimizer from the matrices' ``first`` state and their ``directions``.

    That function takes their gradients, their state and the numbers as ``with_decay`` does, and
    returns the directions and the new state.
    """
    check_overrides(overrides)
    _checks.flags(quantize=quantize)

    def split(tree: PyTree, replica_axis: str | None = None) -> tuple[Matrices, PyTree]:
        leaves, structure = jax.tree.flatten(tree)
        found = list(layouts(tree, overrides).values())
        pairs = list(zip(leaves, found, strict=True))
        matrices = jax.tree.unflatten(structure, [x if own.is_matrix else None for x, own in pairs])
        others = jax.tree.unflatten(structure, [None if own.is_matrix else x for x, own in pairs])
        wide = jax.tree.map(widen, matrices)
        return Matrices(wide, [own for own in found if own.is_matrix], replica_axis), others

    def start(params: PyTree) -> tuple[PyTree, ...]:
        matrices, others = split(params)
        return *adam_averages(others, quantize), first(matrices)

    def along(replica_axis: str | None) -> optax.GradientTransformation:
        def both(grads: PyTree, history: tuple[Any, ...], x: Numbers) -> tuple[PyTree, ...]:
            matrices, others = split(grads, replica_axis)
            if leaf_names(others) != leaf_names(history[0].codes if quantize else history[0]):
                raise ValueError(OTHER_MATRICES)
            adams, mean, mean_square = adam_directions(others, history[0], history[1], x)
            own, state = directions(matrices, history[2], x)
            return with_frozen(with_frozen(grads, adams), own), mean, mean_square, state

        return with_decay(MatrixState, start, both, learning_rate, weight_decay, **numbers)

    def update(grads: PyTree, state: MatrixState, params: PyTree = None, **extra_args: Any) -> Any:
        return along(extra_args.get("replica_axis")).update(grads, state, params, **extra_args)

    alone = along(None)
    tx = Transformation(alone.init, update)
    tx.largest_update = largest_update_of(alone)
    return tx
