"""Building the transformation that steps as PyTorch's optimizers would.

That is so for a leaf that is the sum of two biases, each of which PyTorch steps, and for a rule
such as Muon on a matrix that is divided or rearranged here.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._patterns import listing
from optim_jax._sharding import automatically, like, specs_of
from optim_jax._trees import PyTree, find, leaf_names, path_name
from optim_jax.optimizers.arithmetic import zeros
from optim_jax.pytorch import tensors
from optim_jax.pytorch.clipping import clip_grad_norm
from optim_jax.pytorch.conversion.mapping import TensorMapping, unchanged
from optim_jax.pytorch.conversion.saved import Entry, is_ambiguous_adam, spec_of
from optim_jax.pytorch.groups import partition
from optim_jax.pytorch.tensors import plain
from optim_jax.specs import OptimizerSpec, Transformation, largest_update_of

_FROZEN = "frozen"


class ViewState(NamedTuple):
    """``addends`` has the second term of each leaf that is a sum, by the leaf's path."""

    addends: dict[str, jax.Array]
    inner_state: optax.OptState


def view_name(mapping: TensorMapping) -> str:
    """The name under which the optimizer sees a tensor. It does not depend on PyTorch's names."""
    return f"{'addend' if mapping.is_addend else 'tensor'}({', '.join(mapping.paths)})"


def with_view(
    tx: optax.GradientTransformation, mappings: Sequence[TensorMapping]
) -> optax.GradientTransformationExtraArgs:
    """Give ``tx`` a flat dict, with the tensors of ``mappings`` in the place of their leaves."""
    positions = {view_name(mapping): mapping.positions() for mapping in mappings}
    orders = {
        name: np.argsort(np.concatenate([x.ravel() for x in own.values()])).astype(np.int32)
        for name, own in positions.items()
    }
    hidden = {path for mapping in mappings for path in mapping.paths}

    def view(tree: PyTree, addends: Mapping[str, jax.Array] | None) -> dict[str, jax.Array]:
        """Both terms of a sum have its gradient, so gradients need no ``addends``."""
        leaves = _by_path(tree)
        seen = {path: leaf for path, leaf in leaves.items() if path not in hidden}
        for mapping in mappings:
            pieces = leaves if addends is None else mapping.terms(leaves, addends)
            own = [pieces[path].astype(leaves[path].dtype) for path in mapping.paths]
            order = orders[view_name(mapping)].reshape(mapping.shape)
            seen[view_name(mapping)] = automatically(partial(_gathered, order), *own)
        return seen

    def init(params: optax.Params) -> ViewState:
        leaves = _by_path(params)
        addends = zeros({path: leaves[path] for mapping in mappings for path in mapping.sums})
        return ViewState(addends, tx.init(view(params, addends)))

    def update(
        grads: optax.Updates, state: ViewState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, ViewState]:
        seen = None if params is None else view(params, state.addends)
        steps, inner_state = optax.with_extra_args_support(tx).update(
            view(grads, None), state.inner_state, seen, adjust_rate=extra.get("adjust_rate")
        )
        leaves = _by_path(grads)
        addends = dict(state.addends)
        updates = {path: steps[path] for path in leaves if path not in hidden}
        for mapping in mappings:
            for path, own in positions[view_name(mapping)].items():
                take = partial(_gathered, own)
                specs = specs_of(leaves[path])
                piece = like(
                    automatically(take, steps[view_name(mapping)], specs=specs), leaves[path]
                )
                updates[path] = updates.get(path, 0) + piece
                if mapping.is_addend and path in mapping.sums:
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


def require_pytorchs_own(optimizers: Sequence[Any]) -> None:
    """Another library's optimizer may have the settings and the state of one of PyTorch's."""
    for kind in (type(x) for x in optimizers if hasattr(x, "step")):
        if not kind.step.__module__.startswith("torch.optim."):
            raise ValueError(f"{kind.__name__} has a step of its own, with no equivalent here")


def build(
    model: Any,
    entries: Sequence[Entry],
    mappings: Collection[TensorMapping],
    params: PyTree,
    schedules: Mapping[int, optax.Schedule],
    max_norm: float | None,
) -> optax.GradientTransformation:
    """One optimizer for each group and step count. What PyTorch does not train stays as it is."""
    paths = leaf_names(params)
    entries = _trained(model, [e for e in entries if set(e.mapping.paths) <= set(paths)])
    if not entries:
        raise ValueError("PyTorch's optimizer trains none of the parameters")
    if _spec(entries[0]).needs_closure:
        _check_lbfgs(entries, paths, max_norm)
        return _optimizer(entries[0], schedules)

    viewed = [mapping for mapping in mappings if mapping.sums and set(mapping.paths) <= set(paths)]
    viewed += [e.mapping for e in entries if not e.mapping.sums and not e.suits(_spec(e))]
    seen = {view_name(mapping): mapping for mapping in viewed}
    hidden = {path for mapping in viewed for path in mapping.paths}
    labels = dict.fromkeys([*seen, *(path for path in paths if path not in hidden)], _FROZEN)
    optimizers = {}
    keys = sorted({(e.group_index, e.steps or 0) for e in entries})
    for entry in entries:
        label = f"group_{keys.index((entry.group_index, entry.steps or 0)):0{len(str(len(keys)))}}"
        if label not in optimizers:
            optimizers[label] = _optimizer(entry, schedules)
        name = view_name(entry.mapping)
        own = [name] if name in seen else entry.mapping.paths
        labels |= dict.fromkeys(own, label)

    def label_tree(tree: PyTree) -> PyTree:
        return jax.tree.map_with_path(lambda path, _: labels[path_name(path)], tree)

    stages = [] if max_norm is None else [clip_grad_norm(max_norm)]
    if _FROZEN in labels.values():
        optimizers[_FROZEN] = optax.set_to_zero()
        if stages:  # PyTorch has no gradients there, so they are no part of the norm
            others = dict.fromkeys(optimizers, optax.identity())
            stages.insert(0, optax.partition(others | {_FROZEN: optimizers[_FROZEN]}, label_tree))
    tx, *more = optimizers.values()
    tx = partition(optimizers, label_tree) if more else tx
    tx = _after(stages, tx) if stages else tx
    return with_view(tx, list(seen.values())) if seen else tx


def _after(
    stages: Sequence[optax.GradientTransformation], tx: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Chain ``tx`` after stages that make no gradient larger, so that its bound still holds."""
    result = Transformation(*optax.chain(*stages, tx))
    bound = largest_update_of(tx)
    if bound is not None:
        result.largest_update = lambda state, *norms: bound(state[-1], *norms)
    return result


def without_padding_rows(
    tx: optax.GradientTransformation,
    modules: Mapping[str, Any],
    mappings: Mapping[str, TensorMapping],
) -> optax.GradientTransformation:
    """Give no gradient to the row ``padding_idx`` of an embedding, as Flax has no such argument.

    A table that another module shares, such as a tied output layer, has one from there.
    """
    uses = Counter(path for mapping in mappings.values() for path in mapping.paths)
    rows = {}
    for name, mapping in mappings.items():
        row = getattr(modules.get(name.rpartition(".")[0]), "padding_idx", None)
        is_table = list(mapping.layouts.values()) == [unchanged] and len(mapping.shape) == 2
        if row is not None and is_table and uses[mapping.paths[0]] == 1:
            rows[mapping.paths[0], mapping.shape] = row
    if not rows:
        return tx

    def leaf(path: jax.tree_util.KeyPath, grad: jax.Array) -> jax.Array:
        row = rows.get((path_name(path), jnp.shape(grad)))
        return grad if row is None else jnp.where(jnp.arange(len(grad))[:, None] == row, 0, grad)

    def update(grads: optax.Updates, state: Any, params: PyTree = None, **extra: Any) -> Any:
        inner = optax.with_extra_args_support(tx)
        return inner.update(jax.tree.map_with_path(leaf, grads), state, params, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _trained(model: Any, entries: Sequence[Entry]) -> list[Entry]:
    """Only a live model tells a parameter that is frozen from one that is about to be trained."""
    if hasattr(model, "named_parameters"):
        still = {
            n for n, x in model.named_parameters(remove_duplicate=False) if not x.requires_grad
        }
        return [entry for entry in entries if entry.name not in still]
    started = {e.group_index for e in entries if e.steps != 0 and not _spec(e).needs_closure}
    if idle := [
        p for e in entries if e.steps == 0 and e.group_index in started for p in e.mapping.paths
    ]:
        raise ValueError(
            f"PyTorch has no state for {listing(idle)}, though it has for their group. List them "
            "in frozen=, or pass the live model"
        )
    return list(entries)


def _spec(entry: Entry) -> OptimizerSpec:
    spec = spec_of(entry.group)
    if spec is None:
        settings = listing(str(key) for key in entry.group if key != "params")
        raise ValueError(f"an optimizer with {settings} has no equivalent here")
    return spec


def _optimizer(entry: Entry, schedules: Mapping[int, optax.Schedule]) -> Any:
    if is_ambiguous_adam(entry.group):
        raise ValueError(
            "this older file does not tell Adam from AdamW. Set decoupled_weight_decay in each of "
            "its param_groups, to True for AdamW, or pass tx="
        )
    spec = _spec(entry)
    settings = {name: plain(x) for name, x in entry.group.items() if name in spec.parameters}
    return spec.build(**settings | {"lr": schedules.get(entry.group_index, settings["lr"])})


def _check_lbfgs(entries: Sequence[Entry], paths: Sequence[str], max_norm: float | None) -> None:
    """L-BFGS evaluates the loss itself, so nothing can stand between it and the parameters."""
    if max_norm is not None or len({entry.group_index for entry in entries}) > 1:
        raise ValueError("LBFGS goes with neither max_norm= nor another optimizer")
    trained = {path for entry in entries for path in entry.mapping.paths}
    if rest := [path for path in paths if path not in trained]:
        raise ValueError(f"PyTorch's LBFGS does not train {listing(rest)}: list them in frozen=")
