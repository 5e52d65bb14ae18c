"""Between PyTorch's tensors and arrays."""

import math
import sys
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._sharding import put, sharding_of


def is_tensor(x: Any) -> bool:
    """Whether ``x`` is PyTorch's. Whoever holds a tensor has already imported PyTorch."""
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def plain(setting: Any) -> Any:
    """A setting with Python's numbers for tensors and arrays, and with tuples for lists."""
    if type(setting) is dict:
        return {name: plain(value) for name, value in setting.items()}
    if isinstance(setting, tuple | list):
        return tuple(map(plain, setting))
    if is_tensor(setting) or isinstance(setting, jax.Array | np.ndarray | np.generic):
        return setting.item() if math.prod(setting.shape) == 1 else plain(setting.tolist())
    return setting


def to_numpy(x: Any) -> np.ndarray:
    """A copy, which later steps of a live model cannot change."""
    if is_tensor(x):
        x = x.detach().cpu().to_dense()
        if x.is_floating_point() and x.element_size() < 4:  # NumPy has no bfloat16
            x = x.float()
        x = x.numpy(force=True)
    x = np.array(x)
    return x.astype(np.float32) if x.dtype == jnp.bfloat16 else x


def to_jax(array: np.ndarray, example: Any, name: str) -> jax.Array:
    """``array`` with the dtype and the placement of ``example``."""
    dtype = jnp.result_type(example)
    _check_cast(array, jnp.issubdtype(dtype, jnp.inexact), dtype.kind == "c", name)
    with np.errstate(over="ignore"):
        result = np.array(array, dtype, order="C")
    if (np.isfinite(array) & ~np.isfinite(result)).any():
        raise ValueError(f"{name} has values too large for {dtype}")
    return put(result, sharding_of(example))


def to_weight(array: np.ndarray, example: Any, name: str) -> Any:
    """A copy of ``array`` with the type and the dtype of ``example``."""
    if not is_tensor(example):
        dtype = example.dtype
        _check_cast(array, jnp.issubdtype(dtype, jnp.inexact), dtype.kind == "c", name)
        return np.array(array, dtype, order="C")
    _check_cast(array, example.is_floating_point(), example.is_complex(), name)
    return from_numpy(array, example).to(example.dtype)


def from_numpy(array: np.ndarray, example: Any) -> Any:
    """A copy of ``array``: a tensor if ``example`` is one."""
    array = np.array(array, order="C")
    if not is_tensor(example):
        return array
    if array.dtype.isbuiltin == 2:  # bfloat16 and the other types that JAX adds to NumPy
        array = array.astype(np.float32)
    return sys.modules["torch"].from_numpy(array)


def _check_cast(array: np.ndarray, to_fractions: bool, to_complex: bool, name: str) -> None:
    if array.dtype.kind == "c" and not to_complex:
        raise ValueError(f"{name} is complex, and its counterpart is not")
    if jnp.issubdtype(array.dtype, jnp.floating) and not (to_fractions or to_complex):
        raise ValueError(f"{name} is floating point, and its counterpart holds integers")


def identity(x: Any) -> Hashable:
    """Equal for the entries of a ``state_dict`` that are one tied parameter."""
    if is_tensor(x) and not x.is_sparse and x.data_ptr():
        return x.device, x.data_ptr(), x.dtype, x.shape, x.stride()
    return id(x)
