"""What a run folder holds, and which of its saves is the model to use."""

import json
from pathlib import Path

from optim_jax.errors import CheckpointError, InputError, log
from optim_jax.training.loading import model_of
from optim_jax.training.snapshot import Snapshot
from optim_jax.training.store import Store
from optim_jax.training.stored import DamagedError

# Where the run that --overwrite replaces waits until the new one has finished.
REPLACED = "replaced-run"


def has_save(folder: Path) -> bool:
    """Whether the run in ``folder`` has saved a checkpoint or a model."""
    return any(Store(folder / name).numbers() for name in ("model", "checkpoints"))


def is_finished(folder: Path) -> bool:
    """Whether ``summary.json`` is there, and the run has not gone on since it was written."""
    if not (path := folder / "summary.json").is_file():
        return False
    try:
        steps = json.loads(path.read_bytes())["steps"]
    except (ValueError, KeyError, TypeError):
        return True
    return Store(folder / "checkpoints").peek().get("step", steps) == steps


def stored_model(run: Path) -> Snapshot:
    """The weights to use, as ``params``, with the classifier's description as the data.

    They are those of ``model/``, unless the run has gone on since and not finished.
    """
    if not has_save(run):
        if not has_save(run / REPLACED):
            raise InputError(f"{run} has no trained model: give the folder that train wrote")
        log.warning("the new run in %s has saved nothing, so this is the one that it replaces", run)
        run /= REPLACED
    model, checkpoints = Store(run / "model"), Store(run / "checkpoints")
    finished = is_finished(run) or not checkpoints.numbers()
    if model.numbers() and (finished or "record" in model.peek()):  # Ray saves each new best there
        saved = _read_model(model, run)
        step = saved.data.get("record", {}).get("step")
    else:
        saved, finished = model_of(checkpoints.load()), False
        step = saved.data.get("step")
    if "labels" not in (description := saved.data.get("metadata", saved.data)):
        raise InputError(f"{run} has no trained model: give the folder that train wrote")
    if not finished:
        log.warning("%s is unfinished; using its weights at step %s", run, step)
    return Snapshot(saved.arrays, description)


def _read_model(model: Store, run: Path) -> Snapshot:
    try:
        return model.read()
    except DamagedError as error:
        way_out = "There is no checkpoint to rebuild it from: restore it from a copy"
        if Store(run / "checkpoints").numbers():
            way_out = f"To rebuild it from the last checkpoint, train with --out {run} --resume"
        raise CheckpointError(f"{error}. {way_out}") from error
