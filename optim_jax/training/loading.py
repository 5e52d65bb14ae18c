"""Loading a trained model from a folder of checkpoints."""

import os
import warnings
from typing import Any

import optax

from optim_jax._trees import PyTree
from optim_jax.errors import CheckpointError
from optim_jax.training.snapshot import Snapshot
from optim_jax.training.store import Store


def load_model(
    directory: str | os.PathLike[str],
    params: optax.Params,
    model_state: PyTree = None,
    *,
    best: bool = False,
) -> tuple[optax.Params, PyTree]:
    """Load the weights and the model state of the last checkpoint in ``directory``.

    Args:
        directory: The folder of a ``Checkpoint`` hook.
        params: Weights with the structure, shapes and dtypes of the stored ones. Any difference is
            an error that names it. The result is sharded as these are. They may be
            ``jax.ShapeDtypeStruct``s.
        model_state: The same for the model's other state, such as batch statistics.
        best: Load what ``KeepBest`` had kept, and not the latest ``eval_params``.

    Returns:
        The weights and the model state, as ``Engine.evaluate`` takes them.
    """

    def load(saved: Snapshot) -> tuple[optax.Params, PyTree]:
        model = model_of(saved, best)
        return model.fill("params", params), model.fill("model_state", model_state)

    return Store(directory).load_with(load)


def load_params(directory: str | os.PathLike[str], like: optax.Params) -> optax.Params:
    """Load the ``eval_params`` of the last checkpoint, to use or to start a new run from.

    Any difference from ``like`` is an error that names it.
    For a model with batch statistics, or for the best weights, use :func:`load_model`.

    Args:
        directory: The folder of a ``Checkpoint`` hook.
        like: Weights with the structure, shapes and dtypes of the stored ones. The result is
            sharded as these are. They may be ``jax.ShapeDtypeStruct``s.

    Returns:
        The weights.
    """

    def load(saved: Snapshot) -> tuple[optax.Params, bool]:
        model = model_of(saved)
        return model.fill("params", like), bool(model.part("model_state", "model_state"))

    params, has_state = Store(directory).load_with(load)
    if has_state:
        warnings.warn(
            "the checkpoint also has model state, such as batch statistics, without which these "
            "weights may predict badly: load_model loads both",
            stacklevel=2,
        )
    return params


def model_of(saved: Snapshot, best: bool = False) -> Snapshot:
    """The model in a snapshot of the engine or of Ray, as ``params`` and ``model_state``."""

    def first(name: str, *sources: str) -> dict[str, Any]:
        return next(filter(None, (saved.part(source, name) for source in sources)), {})

    if best:
        if not (weights := first("params", "best/0", "params")):
            raise CheckpointError(
                "the checkpoint has no best weights. The engine keeps them with the KeepBest hook, "
                "and a run on Ray in its folder model/"
            )
        return Snapshot(weights | first("model_state", "best/1", "model_state"), saved.data)
    # The engine stores the model to evaluate apart only if it may differ from the state's.
    weights = first("params", "weights", "state/params", "params")
    own = first("model_state", "state/model_state")
    state = first("model_state", "model_state") or {
        path: saved.mean_over_workers(x) for path, x in own.items()
    }
    return Snapshot(weights | state, saved.data)
