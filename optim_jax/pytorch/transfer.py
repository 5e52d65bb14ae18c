"""Moving weights and optimizer state between PyTorch and JAX."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optim_jax._patterns import Patterns, listing, select, trainable
from optim_jax._trees import PyTree, leaf_names, path_name
from optim_jax.pytorch.conversion import tensors
from optim_jax.pytorch.conversion.matching import Layout, match
from optim_jax.pytorch.conversion.saved import read_entries
from optim_jax.pytorch.conversion.states import export_state, import_state


class Imported(NamedTuple):
    """What :func:`from_torch` returns. ``step`` is None if neither side knows it."""

    params: optax.Params
    opt_state: optax.OptState
    model_state: PyTree
    step: int | None


class Exported(NamedTuple):
    """What :func:`to_torch` returns: a ``state_dict`` for each ``load_state_dict``."""

    model: dict[str, Any]
    optimizer: dict[str, Any] | None


def from_torch(
    model: Any,
    optimizer: Any = None,
    *,
    params: optax.Params,
    tx: optax.GradientTransformation | None = None,
    model_state: PyTree = None,
    frozen: Patterns = (),
    names: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    layouts: Mapping[str, Layout] | None = None,
    ignore: Patterns = (),
    step: int | None = None,
    may_differ: Patterns = (),
) -> Imported:
    """Continue a PyTorch run: convert its weights and, if given, its optimizer's state.

    Parameters are matched by name. ``fc.weight`` is ``fc/kernel``, with its axes in Flax's order,
    or else ``fc/embedding`` or ``fc/scale``; ``running_mean`` and ``running_var`` are ``mean`` and
    ``var``. Whatever is missing, left over, of another shape or set differently is an error.

    Args:
        model: A module, its ``state_dict``, or the path of a file that holds the ``state_dict``.
        optimizer: The same for the optimizer. Without it, only weights are converted.
        params: A pytree that gives the paths, shapes and dtypes of the result.
        tx: The optimizer here, built from ``optim_jax.pytorch``. It may be chained and wrapped.
        model_state: Like ``params``, for running statistics and other buffers.
        frozen: Patterns for the parameters that ``tx`` is given as None, as they are under
            ``make_train_step(frozen=...)``.
        names: The optimizer's parameters in its order, group after group. Needed unless it was
            built from ``named_parameters()``, or both ``model`` and ``optimizer`` are live objects.
        rename: From PyTorch's name of a module or tensor to its path here.
        layouts: From a pattern over PyTorch's names to a function that rearranges such a NumPy
            array into its layout here. It replaces the usual change of axes.
        ignore: Patterns for names on either side that are not converted.
        step: The number of steps taken, for schedules. PyTorch's SGD and LBFGS do not record it.
        may_differ: Settings, such as ``"lr"``, in which ``tx`` departs from PyTorch on purpose.

    Returns:
        A named tuple of ``params``, ``opt_state``, ``model_state`` and ``step``.

    >>> weights = {"fc.weight": np.array([[1.0, 2.0]]), "fc.bias": np.array([3.0])}
    >>> params = {"fc": {"kernel": np.zeros((2, 1)), "bias": np.zeros(1)}}
    >>> from_torch(weights, params=params).params["fc"]["kernel"].tolist()
    [[1.0], [2.0]]
    """
    if (optimizer is None) != (tx is None):
        raise ValueError("to convert an optimizer's state, pass both optimizer and tx")
    if step is not None and (np.ndim(step) or np.asarray(step).dtype.kind not in "iu" or step < 0):
        raise ValueError(f"step must be a whole number of at least 0, got {step!r}")
    step = None if step is None else int(step)
    weights, leaves = _weights(model), _leaves(params, model_state)
    matching = match(weights, leaves, rename or {}, layouts or {}, ignore)

    sources: dict[str, str] = {}
    for name, link in matching.links.items():
        first = sources.setdefault(link.path, name)
        if first == name:
            value = link.to_jax(tensors.to_numpy(weights[name]))
            leaves[link.path] = tensors.to_jax(value, leaves[link.path], name)
        elif not _equal(weights[first], weights[name]):
            raise ValueError(f"{first} and {name} are both {link.path}, but their values differ")
    params, model_state = (
        jax.tree.map_with_path(lambda path, _: leaves[path_name(path)], tree)
        for tree in (params, model_state)
    )
    if tx is None:
        return Imported(params, None, model_state, step)

    entries = read_entries(_saved(optimizer), _names(model, optimizer, names), matching)
    trained = _without(params, frozen)
    opt_state, step = import_state(entries, matching.ignored_paths, tx, trained, step, may_differ)
    return Imported(params, opt_state, model_state, step)


def to_torch(
    model: Any,
    optimizer: Any = None,
    *,
    params: optax.Params,
    tx: optax.GradientTransformation | None = None,
    opt_state: optax.OptState = None,
    model_state: PyTree = None,
    frozen: Patterns = (),
    names: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    layouts: Mapping[str, Layout] | None = None,
    ignore: Patterns = (),
) -> Exported:
    """Continue a run in PyTorch: build the ``state_dict`` of its model and of its optimizer.

    ``model`` and ``optimizer`` supply the names, shapes and groups, and are not changed. The groups
    of the result have the settings of ``tx``, with the rate of its next step. Ignored entries keep
    the values of ``model``. The arguments are those of :func:`from_torch`, and ``rename`` and
    ``layouts`` still read from PyTorch to JAX.

    The result holds tensors, or NumPy arrays if ``model`` does.

    Args:
        model: A module, its ``state_dict``, or the path of a file that holds the ``state_dict``.
        optimizer: The same for the optimizer. Without it, only weights are converted.
        params: The weights to export.
        tx: The optimizer here, built from ``optim_jax.pytorch``.
        opt_state: Its state.
        model_state: The running statistics and other buffers to export.
        frozen: As in :func:`from_torch`.
        names: As in :func:`from_torch`.
        rename: As in :func:`from_torch`.
        layouts: As in :func:`from_torch`.
        ignore: As in :func:`from_torch`.

    Returns:
        A named tuple of the ``model``'s and the ``optimizer``'s ``state_dict``.

    >>> params = {"fc": {"kernel": np.array([[1.0], [2.0]])}}
    >>> to_torch({"fc.weight": np.zeros((1, 2))}, params=params).model
    {'fc.weight': array([[1., 2.]])}
    """
    if len({optimizer is None, tx is None, opt_state is None}) > 1:
        raise ValueError("to convert an optimizer's state, pass optimizer, tx and opt_state")
    weights, leaves = _weights(model), _leaves(params, model_state)
    matching = match(weights, leaves, rename or {}, layouts or {}, ignore)

    # A copy keeps the module versions that PyTorch attaches to a state_dict.
    result = copy.copy(weights) if isinstance(weights, dict) else dict(weights)
    sources: dict[Any, str] = {}
    for name, link in matching.links.items():
        value = tensors.to_weight(link.to_torch(leaves[link.path]), weights[name], link.path)
        first = sources.setdefault(tensors.identity(weights[name]), name)
        if first != name and not _equal(result[first], value):
            raise ValueError(
                f"{first} and {name} are tied in PyTorch, but their values differ here"
            )
        result[name] = value if first == name else result[first]
    if tx is None:
        return Exported(result, None)

    saved = _saved(optimizer)
    entries = read_entries(saved, _names(model, optimizer, names), matching)
    example = next((weights[name] for name in matching.links), None)
    trained = _without(params, frozen)
    state = export_state(saved, entries, matching.ignored_paths, tx, opt_state, trained, example)
    return Exported(result, state)


def _state_dict(argument: str, source: Any) -> Mapping[str, Any]:
    if isinstance(source, str | os.PathLike):
        source = tensors.load(source)
    elif hasattr(source, "state_dict"):
        source = source.state_dict()
    if not isinstance(source, Mapping):
        raise ValueError(f"{argument} must be or have a state_dict, got {type(source).__name__}")
    return source


def _weights(model: Any) -> Mapping[str, Any]:
    weights = _state_dict("model", model)
    for name, value in weights.items():
        extra = isinstance(name, str) and name.endswith("_extra_state")
        if not extra and not (isinstance(name, str) and hasattr(value, "shape")):
            raise ValueError(
                f"model must map names to tensors, but {name!r} is a {type(value).__name__}. If "
                "this is a whole checkpoint, pass the model's entry, as in load(path)['model']"
            )
    return weights


def _saved(optimizer: Any) -> Mapping[str, Any]:
    saved = _state_dict("optimizer", optimizer)
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            f"optimizer must have state and param_groups, but has {listing(map(str, saved))}"
        )
    return saved


def _names(model: Any, optimizer: Any, names: Sequence[str] | None) -> Sequence[str] | None:
    """The given names, or else those that live objects reveal."""
    if names is not None or not hasattr(model, "named_parameters"):
        return names
    known = {id(tensor): name for name, tensor in model.named_parameters()}
    groups = getattr(optimizer, "param_groups", ())
    found = [known.get(id(tensor), "") for group in groups for tensor in group["params"]]
    if not all(found):
        raise ValueError("the optimizer has parameters that are not the model's")
    return found or None


def _leaves(params: optax.Params, model_state: PyTree) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for tree in params, model_state:
        for path, leaf in jax.tree.leaves_with_path(tree):
            if (name := path_name(path)) in leaves:
                raise ValueError(f"{name} occurs twice in params and model_state")
            leaves[name] = leaf
    return leaves


def _without(params: optax.Params, frozen: Patterns) -> optax.Params:
    """Return what an optimizer is given, with None for frozen parameters and for integers."""
    return trainable(params, select("frozen", frozen, leaf_names(params)))


def _equal(a: Any, b: Any) -> bool:
    return np.array_equal(tensors.to_numpy(a), tensors.to_numpy(b), equal_nan=True)
