"""Loading a trained model from a folder of checkpoints."""

import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import optax

from optim_jax._json import template
from optim_jax._trees import PyTree
from optim_jax.checkpoint.arrays import is_save
from optim_jax.checkpoint.migrations import template_of_paths
from optim_jax.checkpoint.store import Snapshot, Store, read_save
from optim_jax.errors import CheckpointError

T = TypeVar("T")


def load_model(
    directory: str | os.PathLike[str],
    params: optax.Params = None,
    model_state: PyTree = None,
    *,
    best: bool = False,
) -> tuple[optax.Params, PyTree]:
    """Load the weights and the model state of a checkpoint.

    Args:
        directory: The folder of a ``Checkpoint`` hook, whose last checkpoint is taken, or the
            folder of one checkpoint, such as ``run/6``.
        params: Weights with the structure, shapes and dtypes of the stored ones. Any difference is
            an error that names it. The result is sharded as these are. They may be
            ``jax.ShapeDtypeStruct``s. Without them the result has the structure that was saved,
            with dicts and named tuples in the place of other classes, and lies on one device.
        model_state: The same for the model's other state, such as batch statistics. With
            ``params``, a model that has such state needs it.
        best: Load what ``KeepBest`` had kept, and not the latest ``eval_params``.

    Returns:
        The weights and the model state, as ``Engine.evaluate`` takes them.
    """

    def load(saved: Snapshot) -> tuple[optax.Params, PyTree]:
        model = model_of(saved, best)
        like = model_state
        if params is None and model_state is None:
            like = _template(model, "model_state")
        return _weights(model, params), model.fill("model_state", like)

    return _load(directory, load)


def load_params(directory: str | os.PathLike[str], like: optax.Params = None) -> optax.Params:
    """Load the ``eval_params`` of a checkpoint, to use or to start a new run from.

    For a model with batch statistics, or for the best weights, use :func:`load_model`.

    Args:
        directory: As in :func:`load_model`.
        like: As ``params`` in :func:`load_model`.

    Returns:
        The weights.
    """

    def load(saved: Snapshot) -> tuple[optax.Params, bool]:
        model = model_of(saved)
        return _weights(model, like), bool(model.part("model_state", "model_state"))

    params, has_state = _load(directory, load)
    if has_state:
        warnings.warn(
            "the checkpoint also has model state, such as batch statistics, without which these "
            "weights may predict badly: load_model loads both",
            stacklevel=2,
        )
    return params


def model_of(saved: Snapshot, best: bool = False) -> Snapshot:
    """The model in a snapshot of any kind, as ``params`` and ``model_state``."""

    def parts(weights: str, model_state: str) -> dict[str, Any]:
        return saved.part(weights, "params") | saved.part(model_state, "model_state")

    if saved.kind == "model":
        arrays = parts("params", "model_state")
    elif best:
        arrays = parts("best/0", "best/1")
        if not arrays:
            raise CheckpointError(
                "the checkpoint has no best weights. The engine keeps them with the KeepBest hook, "
                "and a run on Ray in its folder model/"
            )
    elif saved.kind == "ray":
        arrays = parts("weights", "model_state")
    else:  # the engine stores the model to evaluate apart only if it may differ from the state's
        weights = saved.part("weights", "params") or saved.part("state/params", "params")
        own = saved.part("state/model_state", "model_state")
        state = saved.part("model_state", "model_state") or {
            path: saved.mean_over_workers(x) for path, x in own.items()
        }
        arrays = weights | state
    return Snapshot(arrays, saved.data)


def _load(directory: str | os.PathLike[str], use: Callable[[Snapshot], T]) -> T:
    store = Store(directory)
    if is_save(store.directory):
        return read_save(store.directory, use)
    if not store.numbers():
        for inner in (store.directory / name for name in ("model", "checkpoints")):
            if Store(inner).numbers():
                raise CheckpointError(f"{store.directory} is a whole run: give {inner}")
    return store.load_with(use)


def _weights(model: Snapshot, like: optax.Params) -> optax.Params:
    return model.fill("params", _template(model, "params") if like is None else like)


def _template(model: Snapshot, name: str) -> PyTree:
    if "outline" in model.data:
        return template(model.data["outline"][name])
    return template_of_paths(model.arrays, name)
