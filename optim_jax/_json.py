"""Python's values and pytrees' structures as JSON data, so that nothing needs a pickle."""

import base64
import math
from collections import namedtuple
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.pytorch.tensors import is_tensor

_SEQUENCES = {"list": list, "tuple": tuple}


def encode(value: Any) -> Any:
    """JSON data for :func:`decode`. A type that it could not bring back is a ``TypeError``."""
    if isinstance(value, np.generic):
        return encode(value.item())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(encode, value))
    if type(value) is tuple:
        return {"tuple": list(map(encode, value))}
    if isinstance(value, Mapping):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, set):
        return {"set": list(map(encode, value))}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if is_tensor(value):
        return {"tensor": encode(value.numpy(force=True))}
    if isinstance(value, np.ndarray | jax.Array) and _holds_numbers(array := np.asarray(value)):
        return {"array": [str(array.dtype), list(array.shape), encode(array.tobytes())]}
    raise TypeError(
        f"a checkpoint cannot hold a {type(value).__name__}, but only numbers, text, paths, "
        "arrays, and lists, tuples, sets and dicts of those"
    )


def decode(data: Any) -> Any:
    """Undo :func:`encode`. JAX's arrays come back as NumPy's."""
    if isinstance(data, list):
        return list(map(decode, data))
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "bytes":
        return base64.b64decode(content)
    content = decode(content)
    if kind == "tensor":
        import torch

        return torch.from_numpy(content)
    if kind == "array":
        dtype, shape, raw = content
        return np.frombuffer(raw, jnp.dtype(dtype)).reshape(shape).copy()
    return {"tuple": tuple, "dict": dict, "set": set, "path": Path}[kind](content)


def _holds_numbers(array: np.ndarray) -> bool:
    return array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)


def outline(tree: PyTree) -> Any:
    """Describe ``tree``. A class is not named, since loading a file imports nothing."""
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        return ["array", jnp.shape(tree), str(jnp.result_type(tree))]
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    keys = [path[0] for path, _ in children]
    values = [outline(child) for _, child in children]
    if keys and all(isinstance(key, jax.tree_util.GetAttrKey) for key in keys):
        return ["fields", [key.name for key in keys], values]
    if isinstance(tree, list | tuple):
        return ["list" if isinstance(tree, list) else "tuple", values]
    return ["dict", list(map(_dict_key, keys)), values]


def template(described: Any) -> PyTree:
    """Undo :func:`outline`, with named tuples and dicts in the place of other classes."""
    match described:
        case ["array", shape, dtype]:
            is_key = dtype.startswith("key<")
            return jax.ShapeDtypeStruct(tuple(shape), _key_dtype() if is_key else jnp.dtype(dtype))
        case ["fields", names, values]:
            fields: Any = namedtuple("Fields", names, rename=True)  # type: ignore[misc]
            return fields(*map(template, values))
        case ["dict", keys, values]:
            return dict(zip(keys, map(template, values), strict=True))
        case [kind, values]:
            return _SEQUENCES[kind](map(template, values))
    return None


def _dict_key(entry: Any) -> int | str:
    key = entry.key if isinstance(entry, jax.tree_util.DictKey) else None
    return key if type(key) in (int, str) else jax.tree_util.keystr((entry,), simple=True)  # type: ignore[return-value]


def _key_dtype() -> Any:
    return jax.eval_shape(jax.random.key, 0).dtype


def to_json(value: Any) -> Any:
    """``value`` with lists for arrays, and None for the numbers that JSON does not have."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
