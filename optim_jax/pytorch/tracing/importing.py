"""From a live module and an example to its function, its parameters and its buffers."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import nn

from optim_jax._patterns import listing
from optim_jax.pytorch import tensors
from optim_jax.pytorch.modules.forward import Forward, StatefulForward, Weights
from optim_jax.pytorch.tracing import check
from optim_jax.pytorch.tracing.arguments import Arguments
from optim_jax.pytorch.tracing.check import CHECKS as CHECKS
from optim_jax.pytorch.tracing.export import Graphs, dtype_of
from optim_jax.pytorch.tracing.padding import padding_for
from optim_jax.pytorch.tracing.snapshot import Snapshot

Arrays = dict[str, jax.Array]


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside those of ``torch.compile`` and of data parallelism."""
    while len(children := dict(model.named_children())) == 1:
        is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
        if not is_parallel and "_orig_mod" not in children:
            break
        (model,) = children.values()
    return model


def import_module(
    model: torch.nn.Module, example: Any, may_differ: Collection[str]
) -> tuple[Forward, Arrays, Arrays | None]:
    """Return ``forward``, ``params`` and ``model_state``, once they agree with PyTorch.

    The model state has the buffers of the ``state_dict``, and any other that the model changes.
    """
    snapshot = Snapshot(model)
    arguments = Arguments(model, example)
    _require_64_bits(snapshot.parameters)
    graphs = Graphs(snapshot, arguments)
    training, evaluation = (graphs(example, mode)[0] for mode in (True, False))
    params, buffers = (
        {name: _array(x) for name, x in own.items()}
        for own in (snapshot.parameters, snapshot.buffers)
    )
    check.check(snapshot, arguments, evaluation, params | buffers, False, may_differ)
    trained = check.check(snapshot, arguments, training, params | buffers, True, may_differ)

    kept = {*snapshot.persistent, *training.results.buffers, *evaluation.results.buffers}
    model_state = {name: x for name, x in buffers.items() if name in kept}
    frozen = tuple(name for name in params if name not in trained)
    unused = {name for name in frozen if snapshot.parameters[name].requires_grad}
    constants = {name: tensors.to_numpy(x) for name, x in buffers.items() if name not in kept}
    weights = Weights(
        tuple(params),
        frozen,
        unused - set(training.weights.values()),
        tuple(model_state),
        constants,
    )
    padding = padding_for(snapshot, arguments, check.tolerance_of(evaluation))
    forward = (StatefulForward if model_state else Forward)(graphs, weights, padding)
    return forward, params, model_state or None


def _array(x: torch.Tensor) -> jax.Array:
    return jnp.asarray(tensors.to_numpy(x), jax.dtypes.canonicalize_dtype(dtype_of(x.dtype)))


def _require_64_bits(parameters: dict[str, torch.Tensor]) -> None:
    wide = [k for k, x in parameters.items() if x.dtype in (torch.float64, torch.complex128)]
    if wide and not jax.config.read("jax_enable_x64"):
        raise ValueError(
            f"{listing(wide[:3])} has 64 bits, which JAX would narrow to 32. Call model.float(), "
            "or jax.config.update('jax_enable_x64', True)"
        )
