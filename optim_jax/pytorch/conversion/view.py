"""Letting an optimizer see PyTorch's tensors, where it would step differently on our leaves.

That is so for a leaf that is the sum of two biases, each of which PyTorch steps, and for a rule
such as Muon on a matrix that is divided or rearranged here.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._sharding import automatically, like, specs_of
from optim_jax._trees import PyTree, find, leaf_names, path_name
from optim_jax.optimizers.arithmetic import zeros
from optim_jax.pytorch.conversion import tensors
from optim_jax.pytorch.conversion.links import Link


class ViewState(NamedTuple):
    """``addends`` has the second term of each leaf that is a sum, by the leaf's path."""

    addends: dict[str, jax.Array]
    inner_state: optax.OptState


def view_name(link: Link) -> str:
    """The name under which the optimizer sees a tensor. It does not depend on PyTorch's names."""
    return f"{'addend' if link.is_addend else 'tensor'}({', '.join(link.paths)})"


def with_view(
    tx: optax.GradientTransformation, links: Sequence[Link]
) -> optax.GradientTransformationExtraArgs:
    """Give ``tx`` a flat dict, with the tensors of ``links`` in the place of their leaves."""
    positions = {view_name(link): link.positions() for link in links}
    orders = {
        name: np.argsort(np.concatenate([x.ravel() for x in own.values()])).astype(np.int32)
        for name, own in positions.items()
    }
    hidden = {path for link in links for path in link.paths}

    def view(tree: PyTree, addends: Mapping[str, jax.Array] | None) -> dict[str, jax.Array]:
        """Both terms of a sum have its gradient, so gradients need no ``addends``."""
        leaves = _by_path(tree)
        seen = {path: leaf for path, leaf in leaves.items() if path not in hidden}
        for link in links:
            pieces = leaves if addends is None else link.terms(leaves, addends)
            own = [pieces[path].astype(leaves[path].dtype) for path in link.paths]
            order = orders[view_name(link)].reshape(link.shape)
            seen[view_name(link)] = automatically(partial(_gathered, order), *own)
        return seen

    def init(params: optax.Params) -> ViewState:
        leaves = _by_path(params)
        addends = zeros({path: leaves[path] for link in links for path in link.sums})
        return ViewState(addends, tx.init(view(params, addends)))

    def update(
        grads: optax.Updates, state: ViewState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, ViewState]:
        seen = None if params is None else view(params, state.addends)
        steps, inner_state = optax.with_extra_args_support(tx).update(
            view(grads, None), state.inner_state, seen, adjust_rate=extra.get("adjust_rate")
        )
        leaves, addends = _by_path(grads), dict(state.addends)
        updates = {path: steps[path] for path in leaves if path not in hidden}
        for link in links:
            for path, own in positions[view_name(link)].items():
                take, specs = partial(_gathered, own), specs_of(leaves[path])
                piece = like(automatically(take, steps[view_name(link)], specs=specs), leaves[path])
                updates[path] = updates.get(path, 0) + piece
                if link.is_addend and path in link.sums:
                    addends[path] += piece.astype(addends[path].dtype)
        whole = jax.tree.map_with_path(lambda path, _: updates[path_name(path)], grads)
        return whole, ViewState(addends, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def addends_in(state: optax.OptState) -> dict[str, jax.Array]:
    """The second terms that any view in ``state`` keeps."""
    return {path: x for node in find(state, _is_view) for path, x in node.addends.items()}


def with_addends(state: optax.OptState, addends: Mapping[str, np.ndarray]) -> optax.OptState:
    """``state`` with these second terms in any view that it has."""

    def fill(node: Any) -> Any:
        if not _is_view(node):
            return node
        own = {path: tensors.to_jax(addends[path], x, path) for path, x in node.addends.items()}
        return node._replace(addends=own)

    return jax.tree.map(fill, state, is_leaf=_is_view)


def _is_view(node: Any) -> bool:
    return isinstance(node, ViewState)


def _by_path(tree: PyTree) -> dict[str, jax.Array]:
    return dict(zip(leaf_names(tree), map(jnp.asarray, jax.tree.leaves(tree)), strict=True))


def _gathered(indices: np.ndarray, *arrays: jax.Array) -> jax.Array:
    return jnp.concatenate([x.ravel() for x in arrays])[indices]
