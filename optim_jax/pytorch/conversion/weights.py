"""A model's weights, in both directions."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from optim_jax._trees import PyTree, path_name
from optim_jax.pytorch.conversion import ports, tensors
from optim_jax.pytorch.conversion.links import Link


def leaves_of(params: PyTree, model_state: PyTree) -> dict[str, Any]:
    """The leaves of both trees by their paths."""
    leaves: dict[str, Any] = {}
    for tree in params, model_state:
        for path, leaf in jax.tree.leaves_with_path(tree):
            if (name := path_name(path)) in leaves:
                raise ValueError(f"{name} occurs twice in params and model_state")
            leaves[name] = leaf
    return leaves


def addends_of(weights: Mapping[str, Any], links: Mapping[str, Link]) -> dict[str, np.ndarray]:
    """For each leaf that is a sum of two tensors' pieces, the second of them."""
    return {
        path: piece
        for name, link in links.items()
        if link.is_addend
        for path, piece in link.to_jax(tensors.to_numpy(weights[name])).items()
        if path in link.sums
    }


def import_weights(
    weights: Mapping[str, Any], links: Mapping[str, Link], leaves: Mapping[str, Any]
) -> dict[str, Any]:
    """``leaves`` with PyTorch's values, each in its own dtype and placement."""
    result, addends = dict(leaves), addends_of(weights, links)
    sources: dict[str, str] = {}
    for name, link in links.items():
        for path, piece in link.to_jax(tensors.to_numpy(weights[name])).items():
            if link.is_addend and path in link.sums:
                continue
            if (first := sources.setdefault(path, name)) == name:
                value = piece + addends[path] if path in link.sums else piece
                result[path] = tensors.to_jax(value, leaves[path], name)
                ports.note(result[path], ports.settings_of(leaves[path]))  # for the way back
            elif not _equal(weights[first], weights[name]):
                raise ValueError(f"{first} and {name} are both {path}, but their values differ")
    return result


def export_weights(
    weights: Mapping[str, Any],
    links: Mapping[str, Link],
    leaves: Mapping[str, Any],
    addends: Mapping[str, Any],
) -> dict[str, Any]:
    """``weights`` with our values. A sum's second term is in ``addends``, or stays as it is."""
    addends = addends_of(weights, links) | dict(addends)
    # A copy keeps the module versions that PyTorch attaches to a state_dict.
    result = copy.copy(weights) if isinstance(weights, dict) else dict(weights)
    sources: dict[Any, str] = {}
    for name, link in links.items():
        whole = link.to_torch(link.terms(leaves, addends))
        value = tensors.to_weight(whole, weights[name], link.paths[0])
        first = sources.setdefault(tensors.identity(weights[name]), name)
        if first != name and not _equal(result[first], value):
            raise ValueError(
                f"{first} and {name} are tied in PyTorch, but their values differ here"
            )
        result[name] = value if first == name else result[first]
    return result


def _equal(a: Any, b: Any) -> bool:
    return np.array_equal(tensors.to_numpy(a), tensors.to_numpy(b), equal_nan=True)
