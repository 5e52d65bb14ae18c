"""Parameters as one real vector, and the loss as a function of that vector."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import psutil

from optim_jax._sharding import automatically, divided, undivided
from optim_jax._trees import PyTree, path_name
from optim_jax.errors import OptionError

ValueAndGrad: TypeAlias = Callable[[jax.Array], tuple[jax.Array, jax.Array]]
_SHORT = 256  # under vmap, products of vectors up to this length are faster as plain sums


class Flattener:
    """Where each leaf of a pytree lies in a flat vector.

    Leaves follow ``jax.tree.leaves``, each in row-major order, and a complex number takes two
    neighbouring places. The vector has the widest dtype among the leaves, and at least float32.
    On a mesh the vector is divided among the devices, and each leaf gets its own sharding back.
    ``noun`` is what errors call an entry, and ``layout`` is equal for trees that lie alike.
    """

    def __init__(self, tree: PyTree, noun: str = "parameter") -> None:
        self._tree = tree
        self._structure: Any = jax.tree.structure(tree)
        self._shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
        self._dtypes = []
        for path, leaf in jax.tree.leaves_with_path(tree):
            dtype = jnp.result_type(leaf)
            if not jnp.issubdtype(dtype, jnp.inexact):
                where = f"{noun} {path_name(path)!r}" if path else f"the {noun} array"
                raise TypeError(f"the solver needs floating-point numbers, but {where} is {dtype}")
            self._dtypes.append(dtype)
        self._sizes = [
            math.prod(shape) * (2 if _is_complex(dtype) else 1)
            for shape, dtype in zip(self._shapes, self._dtypes, strict=True)
        ]
        self.size = sum(self._sizes)
        if self.size == 0:
            raise ValueError(f"the solver needs at least one {noun}, but there are none")
        self.dtype = jnp.dtype("f8" if any(jnp.finfo(d).bits == 64 for d in self._dtypes) else "f4")
        self.layout = self._structure, *self._shapes, *self._dtypes

    def flatten(self, tree: PyTree, name: str = "params") -> jax.Array:
        """``tree`` as a vector. ``name`` is the argument that it came from, for errors."""
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
        if jax.tree.structure(tree) != self._structure or shapes != self._shapes:
            raise ValueError(
                f"{name} must have the structure and shapes of the parameters, "
                f"{self._structure.unflatten(self._shapes)}, got {jax.tree.map(jnp.shape, tree)}. "
                "The solver moves all of its parameters together: to freeze some, leave them out "
                "and let value_fn close over them"
            )
        return divided(self._joined, tree)

    def unflatten(self, vector: jax.Array) -> PyTree:
        """The pytree for ``vector``, each leaf in its own dtype."""
        return undivided(self._parted, vector, self._tree)

    def _joined(self, tree: PyTree) -> jax.Array:
        parts = []
        for leaf, dtype in zip(jax.tree.leaves(tree), self._dtypes, strict=True):
            if _is_complex(dtype):
                leaf = jnp.stack([jnp.real(leaf), jnp.imag(leaf)], axis=-1)
            parts.append(jnp.asarray(leaf, self.dtype).ravel())
        return jnp.concatenate(parts)

    def _parted(self, vector: jax.Array) -> PyTree:
        leaves = []
        parts = jax.lax.split(vector, self._sizes)
        for part, shape, dtype in zip(parts, self._shapes, self._dtypes, strict=True):
            if _is_complex(dtype):
                part = jax.lax.complex(part[0::2], part[1::2])
            leaves.append(part.reshape(shape).astype(dtype))
        return self._structure.unflatten(leaves)

    def objective(self, fun: Callable[[PyTree], Any], name: str) -> ValueAndGrad:
        """The value and gradient of ``fun`` at a vector. The value keeps its own dtype."""
        if not callable(fun):
            raise TypeError(f"{name} must be a function of the parameters, got {fun!r}")

        def value(vector: jax.Array) -> jax.Array:
            return real_scalar(fun(self.unflatten(vector)), f"the result of {name}")

        def value_and_grad(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
            with full_precision():
                return jax.value_and_grad(value)(vector)

        return value_and_grad


def real_scalar(value: Any, name: str) -> jax.Array:
    """``value`` as an array, if it is one floating-point number."""
    if isinstance(value, float) or hasattr(value, "dtype"):
        array = jnp.asarray(value)
        if array.shape == () and jnp.issubdtype(array.dtype, jnp.floating):
            return array
        found = f"{array.dtype} of shape {array.shape}"
    else:
        found = type(value).__name__
    raise TypeError(f"{name} must be one real floating-point number, the loss; got {found}")


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf has no value yet."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


def require_memory(needed: int, job: str, advice: str) -> None:
    """Refuse a job that needs more bytes than the device has, or on a CPU than are available."""
    device = jax.local_devices()[0].memory_stats() or {}
    limit = device.get("bytes_limit") or psutil.virtual_memory().available
    if needed > limit:
        raise OptionError(
            f"{job} needs {needed / 1e9:,.1f} GB, and there are {limit / 1e9:,.1f}. {advice}"
        )


def full_precision() -> AbstractContextManager[None]:
    """Trace matrix products at the highest precision, unless the user has chosen one.

    A line search stalls on the rounding of TF32 or bfloat16, which accelerators use by default.
    """
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """``a @ b`` in the full precision of the dtype, which accelerators do not use by default."""
    return automatically(partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST), a, b)


def inner(a: jax.Array, b: jax.Array) -> jax.Array:
    """The product of two vectors, in the form that is faster for their length."""
    return jnp.sum(a * b) if a.size <= _SHORT else dot(a, b)


def largest(vector: jax.Array) -> jax.Array:
    """The largest magnitude."""
    return jnp.max(jnp.abs(vector))


def total(vector: jax.Array) -> jax.Array:
    """The sum of magnitudes."""
    return jnp.sum(jnp.abs(vector))


def is_finite(vector: jax.Array) -> jax.Array:
    """Whether the sum of magnitudes is finite, which is much faster to find than ``all``."""
    return jnp.isfinite(total(vector))


def _is_complex(dtype: jnp.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)
