"""Noting the settings of a model's layers, which a conversion checks against PyTorch's."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from flax import linen, nnx

from optim_jax._trees import PyTree, path_name
from optim_jax.models.mlp import MLP
from optim_jax.pytorch.conversion import layers

Modules: TypeAlias = dict[str, Any]  # by their paths

_CONVOLUTION = ("strides", "padding", "kernel_dilation")
_SETTINGS = {
    (nnx.Conv, linen.Conv): _CONVOLUTION,
    (nnx.ConvTranspose, linen.ConvTranspose): (*_CONVOLUTION, "transpose_kernel"),
    (nnx.LayerNorm, linen.LayerNorm, nnx.RMSNorm, linen.RMSNorm): ("epsilon",),
    (nnx.BatchNorm, linen.BatchNorm, nnx.InstanceNorm, linen.InstanceNorm): ("epsilon",),
    (nnx.GroupNorm, linen.GroupNorm): ("epsilon", "num_groups"),
}
_ACTIVATIONS = ("relu", "tanh", "sigmoid", "silu", "gelu", "elu", "leaky_relu", "softplus")


def nnx_modules(model: nnx.Module) -> Modules:
    nodes = nnx.iter_graph(model)
    return {"/".join(map(str, path)): x for path, x in nodes if isinstance(x, nnx.Module)}


@contextlib.contextmanager
def linen_modules() -> Iterator[Modules]:
    """Collect the modules that are called meanwhile, since linen makes them only then."""
    found: Modules = {}

    def collect(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.module.scope is not None:
            found["/".join(context.module.path)] = context.module
        return method(*args, **kwargs)

    with linen.intercept_methods(collect):
        yield found


def describe(params: PyTree, modules: Mapping[str, Any]) -> None:
    """Note for each weight the settings of its layer."""
    activations = _activations(modules)
    for path, leaf in jax.tree.leaves_with_path(params):
        if not isinstance(leaf, jax.Array | np.ndarray):
            continue
        owners = [modules.get(path_name(path[:n])) for n in reversed(range(len(path)))]
        layer = owners[0]
        names = next((names for kinds, names in _SETTINGS.items() if isinstance(layer, kinds)), ())
        settings = {name: getattr(layer, name) for name in names}
        heads = (getattr(x, name, None) for x in owners for name in ("num_heads", "heads"))
        settings["heads"] = next((x for x in heads if isinstance(x, int)), None)
        settings["activation"] = activations.get(id(layer))
        layers.note(leaf, {name: x for name, x in settings.items() if x is not None})


def _activations(modules: Mapping[str, Any]) -> dict[int, str]:
    """By the id of a layer, the name of JAX's function that is known to follow it."""
    pairs: list[tuple[Any, Any]] = []
    for module in modules.values():
        if isinstance(module, MLP):
            pairs += [(layer, module.activation) for layer in list(module.layers)[:-1]]
        elif isinstance(module, nnx.Sequential | linen.Sequential):
            pairs += zip(module.layers, list(module.layers)[1:], strict=False)
    return {
        id(layer): name
        for layer, function in pairs
        for name in _ACTIVATIONS
        if function is getattr(jax.nn, name)
    }
