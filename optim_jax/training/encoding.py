"""Python's containers and small arrays as JSON data, so that a checkpoint needs no pickle."""

import base64
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax.pytorch.conversion.tensors import is_tensor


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
