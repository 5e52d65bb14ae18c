"""How many examples a batch has, which is its weight among other batches."""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp

from optim_jax._trees import PyTree


def stated_count(count: Any) -> jax.Array:
    """Check the metric ``examples`` that a loss function or a criterion has returned."""
    if jnp.size(count) != 1:
        raise ValueError(
            "the metric 'examples' is one number, by which the batch's loss is a mean; got shape "
            f"{jnp.shape(count)}"
        )
    return jax.lax.stop_gradient(jnp.asarray(count, jnp.float32).reshape(()))


class RowCounter:
    """Reads the number of rows from shapes, while a step is traced."""

    def __init__(self) -> None:
        self._seen: dict[Any, list[int]] = {}

    def count(self, batch: PyTree, losses: jax.Array, targets: PyTree = None) -> int:
        """The length that the ``targets`` agree on, or else the batch's arrays, or the losses'."""
        for tree in (targets, batch, losses):
            if len(lengths := set(_lengths(tree))) == 1:
                return lengths.pop()
        if not (every := _lengths(batch)):
            return 1

        # Some arrays have no rows, such as a table of classes' weights or a graph's edges.
        entries = jax.tree.leaves(batch, is_leaf=lambda node: node is not batch)
        uniform = [own[0] for own in map(_lengths, entries) if len(set(own)) == 1]
        votes = Counter(uniform or every)
        rows = votes.most_common(1)[0][0]
        earlier = self._seen.setdefault((jax.tree.structure(batch), rows), every)
        if len(votes) > 1 and earlier != every:
            raise ValueError(
                f"one batch has arrays of the lengths {earlier} and another of {every}, so their "
                "numbers of examples are unknown: return (loss, {'examples': count})"
            )
        return rows


def _lengths(tree: PyTree) -> list[int]:
    return [len(x) for x in jax.tree.leaves(tree) if jnp.ndim(x)]
