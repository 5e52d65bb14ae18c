"""From a batch to the arguments of a model's ``forward``, by the example's pattern."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from optim_jax.pytorch.tensors import to_numpy


class TensorType(NamedTuple):
    """All that a graph depends on of a tensor among the arguments."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Signature(NamedTuple):
    """The arguments of one call, with a :class:`TensorType` for each tensor. It can be hashed."""

    structure: Any
    leaves: tuple[Any, ...]

    def types(self) -> list[TensorType]:
        return [x for x in self.leaves if isinstance(x, TensorType)]


class Arguments:
    """How the example is given to the model, and so every later batch.

    A tuple or a list holds positional arguments. A dict holds keywords, unless ``forward`` has no
    such keywords and takes the dict whole. A keyword of the example that is no tensor is a default.

    Attributes:
        example: The example, with plain dicts for its mappings.
    """

    def __init__(self, model: torch.nn.Module, example: Any) -> None:
        self.example = _plain(example)
        self._takes_dict = isinstance(example, Mapping) and _takes_dict(model, example)
        self._defaults: dict[str, Any] = {}
        self._kwargs: dict[str, Any] = {}
        self._call = _, self._kwargs = self._split(self.example)
        self._defaults = {k: x for k, x in self._kwargs.items() if not _has_arrays(x)}
        leaves = jax.tree.leaves_with_path(self._call)
        self._dtypes = {path: x.dtype for path, x in leaves if torch.is_tensor(x)}
        if not any(_is_array(x) for _, x in leaves):
            raise ValueError(
                "example must be the model's input: a tensor, a tuple of arguments or a dict of "
                f"keywords, but this {type(example).__name__} has no tensor"
            )

    def signature(self, inputs: Any) -> tuple[Signature, list[Any]]:
        """The signature of a call with ``inputs``, and their arrays."""
        leaves, structure = jax.tree.flatten_with_path(self._split(_plain(inputs)))
        types = tuple(self._type(path, x) if _is_array(x) else x for path, x in leaves)
        arrays = [to_numpy(x) if torch.is_tensor(x) else x for _, x in leaves if _is_array(x)]
        return Signature(structure, types), arrays

    def filled(self, signature: Signature, tensors: Iterable[Any]) -> tuple[Any, dict[str, Any]]:
        """The positional arguments and the keywords, with these tensors in them."""
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(x, TensorType) else x for x in signature.leaves]
        return _in_order(jax.tree.unflatten(signature.structure, leaves), self._call)

    def for_torch(self, inputs: Any) -> tuple[Any, dict[str, Any]]:
        """As :meth:`filled`, with copies of the arrays of ``inputs``."""
        signature, arrays = self.signature(inputs)
        pairs = zip(arrays, signature.types(), strict=True)
        return self.filled(signature, (torch.tensor(to_numpy(x)).to(t.dtype) for x, t in pairs))

    def _split(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(inputs, dict) and not self._takes_dict:
            return (), self._defaults | inputs
        if isinstance(inputs, tuple | list):
            return tuple(inputs), self._defaults
        # Of a dict with one entry beside its targets, the engine gives only the value.
        alike = [name for name, x in self._kwargs.items() if _is_alike(x, inputs)]
        if len(alike) == 1:
            return (), self._defaults | {alike[0]: inputs}
        return (inputs,), self._defaults

    def _type(self, path: Any, x: Any) -> TensorType:
        """Floats have the example's dtype. JAX's usual integers stand for PyTorch's."""
        name = _dtype_name(x)
        dtype = getattr(torch, "int64" if name == "int32" else name)
        known = self._dtypes.get(path, dtype)
        is_float = dtype.is_floating_point and known.is_floating_point
        return TensorType(tuple(x.shape), known if is_float else dtype)


def _dtype_name(x: Any) -> str:
    if torch.is_tensor(x):
        return str(x.dtype).removeprefix("torch.")
    return jnp.result_type(x).name


def _is_array(x: Any) -> bool:
    is_numeric = isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSU"
    return is_numeric or isinstance(x, jax.Array | torch.Tensor)


def _has_arrays(tree: Any) -> bool:
    return any(map(_is_array, jax.tree.leaves(tree)))


def _is_alike(one: Any, other: Any) -> bool:
    if not (_is_array(one) and _is_array(other)):
        return False
    return one.ndim == other.ndim and ("float" in _dtype_name(one)) == (
        "float" in _dtype_name(other)
    )


def _plain(inputs: Any) -> Any:
    """With dicts for the mappings, such as a tokenizer's, and their keys in the same order."""
    if isinstance(inputs, Mapping):
        return {key: _plain(x) for key, x in inputs.items()}
    return type(inputs)(map(_plain, inputs)) if type(inputs) in (tuple, list) else inputs


def _in_order(tree: Any, example: Any) -> Any:
    """JAX sorts the keys of a dict, and a model may go through them in the example's order."""
    if type(tree) is dict and type(example) is dict:
        keys = [*(key for key in example if key in tree), *tree]
        return {key: _in_order(tree[key], example.get(key)) for key in keys}
    if type(tree) in (tuple, list) and type(example) in (tuple, list) and len(tree) == len(example):
        return type(tree)(map(_in_order, tree, example))
    return tree


def _takes_dict(model: torch.nn.Module, example: Mapping[Any, Any]) -> bool:
    first = next(iter(inspect.signature(model.forward).parameters.values()), None)
    if first is None or first.kind is not first.POSITIONAL_OR_KEYWORD:
        return False
    names = inspect.signature(model.forward).parameters
    return first.default is first.empty and not any(key in names for key in example)
