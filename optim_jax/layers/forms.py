"""What all layers share: the choice of a form by device, and their behaviour on a mesh.

A *form* is one way to write a layer. All forms of a layer give the same result up to rounding. The
*plain* form is the usual one, which XLA compiles well for an accelerator and can shard.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import PartitionSpec

from optim_jax._sharding import automatically, mesh_of, specs_of

F = TypeVar("F", bound=Callable[..., Any])


def by_device(plain: Callable[..., Any], *arrays: Any, **special: Callable[..., Any]) -> Any:
    """Compute ``plain(*arrays)``, or the ``special`` form of the platform that it is compiled for.

    A CPU's forms merge axes and choose by their sizes, so they need known sizes and no mesh.
    """
    if mesh_of(arrays) is not None or not has_known_sizes(arrays):
        special.pop("cpu", None)
    if not special:
        return plain(*arrays)
    return jax.lax.platform_dependent(*arrays, default=plain, **special)


class WithDerivative:
    """As ``jax.custom_jvp``, but the rule multiplies at the precision that was set for the call.

    JAX traces a rule later, when a ``jax.default_matmul_precision`` around the call has ended.
    """

    def __init__(self, fn: Callable[..., Any], nondiff_argnums: tuple[int, ...] = ()) -> None:
        self._fn = fn
        self._nondiff_argnums = nondiff_argnums

    def defjvp(self, rule: F, symbolic_zeros: bool = False) -> F:
        self._rule = rule
        self._symbolic_zeros = symbolic_zeros
        return rule

    def __call__(self, *args: Any) -> Any:
        precision = jax.default_matmul_precision.value

        def rule(*args: Any) -> Any:
            with jax.default_matmul_precision(precision):
                return self._rule(*args)

        fn = jax.custom_jvp(self._fn, self._nondiff_argnums)
        fn.defjvp(rule, self._symbolic_zeros)
        return fn(*args)


def has_known_sizes(tree: Any) -> bool:
    """Whether no size is one of ``jax.export``'s symbols."""
    sizes = (size for x in jax.tree.leaves(tree) for size in np.shape(x))
    return not any(map(jax.export.is_symbolic_dim, sizes))


def layer(fn: F) -> F:
    """Trace ``fn`` once for each set of shapes and settings, and let it run on Explicit axes.

    Arguments that are not arrays are static. On Explicit axes, the compiler shards the work, and
    the first result lies as the first argument does for as many dimensions as their sizes agree.
    """

    def traced(arrays: list[Any], settings: tuple[Any, ...], structure: Any) -> Any:
        def call(arrays: list[Any]) -> Any:
            leaves = (y if x is None else x for x, y in zip(arrays, settings, strict=True))
            args, kwargs = jax.tree.unflatten(structure, leaves)
            return fn(*args, **kwargs)

        mesh = mesh_of(arrays)
        if mesh is None or not mesh.explicit_axes:
            return call(arrays)
        shapes, results = jax.tree.flatten(jax.eval_shape(lambda: automatically(call, arrays)))
        specs = [PartitionSpec()] * len(shapes)
        specs[0] = _leading_spec(jax.tree.leaves(arrays)[0], shapes[0].shape)
        return automatically(call, arrays, specs=jax.tree.unflatten(results, specs))

    traced.__name__ = fn.__name__  # for profiles
    compiled = jax.jit(traced, static_argnums=(1, 2))

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = [x if isinstance(x, jax.Array | np.ndarray) else None for x in leaves]
        settings = tuple(y if x is None else None for x, y in zip(arrays, leaves, strict=True))
        return compiled(arrays, settings, structure)

    return wrapper  # type: ignore[return-value]


def _leading_spec(x: jax.Array, shape: tuple[int, ...]) -> PartitionSpec:
    dimensions = zip(specs_of(x), x.shape, shape, strict=False)
    agreeing = itertools.takewhile(lambda sizes: sizes[1] == sizes[2], dimensions)
    return PartitionSpec(*(axes for axes, _, _ in agreeing))
