"""What a run folder holds, and which of its saves is the model to use."""

import json
import shutil
from pathlib import Path
from typing import Any

from optim_jax.checkpoint.arrays import DamagedError
from optim_jax.checkpoint.loading import model_of
from optim_jax.checkpoint.store import Snapshot, Store
from optim_jax.errors import CheckpointError, InputError, log
from optim_jax.text.encoder import Encoder

# Where the run that --overwrite replaces waits until the new one has finished.
REPLACED = "replaced-run"
TRAINED_ROWS = "trained-rows.json"


def has_save(folder: Path) -> bool:
    """Whether the run in ``folder`` has saved a checkpoint or a model."""
    return any(Store(folder / name).numbers() for name in ("model", "checkpoints"))


def is_finished(folder: Path) -> bool:
    """Whether ``summary.json`` is there, and the run has not gone on since it was written."""
    path = folder / "summary.json"
    if not path.is_file():
        return False
    try:
        steps = json.loads(path.read_bytes())["steps"]
    except (ValueError, KeyError, TypeError):
        return True
    return Store(folder / "checkpoints").peek().get("step", steps) == steps


def stored_model(run: Path) -> tuple[Snapshot, Encoder | None]:
    """The weights to use, as ``params`` with the classifier's description, and its encoder."""
    folder = folder_in_use(run)
    store = _store_in_use(folder)
    if folder != run:
        log.warning("the new run in %s has saved nothing, so this is the one that it replaces", run)
    is_model = store.directory == Store(folder / "model").directory
    saved = _read_model(store, folder) if is_model else model_of(store.load())
    description = _description(saved.data)
    if "labels" not in description:
        raise _no_model(folder)
    if not (is_model and _has_ended(folder)):
        step = saved.data.get("record", saved.data).get("step")
        log.warning("%s is unfinished; using its weights at step %s, uncalibrated", folder, step)
        if set(description.get("thresholds", ())) == {0.5}:
            log.warning("until the run has finished, every label's threshold is 0.5")
    return Snapshot(saved.arrays, description), stored_encoder(folder, description)


def stored_description(run: Path) -> dict[str, Any]:
    """The description of the model that :func:`stored_model` gives, quickly and unverified."""
    return _description(_store_in_use(folder_in_use(run)).peek())


def folder_in_use(run: Path) -> Path:
    """``run``, or the run that it replaces while it has saved nothing."""
    folder = run if has_save(run) else run / REPLACED
    if not has_save(folder):
        raise _no_model(run)
    return folder


def stored_encoder(run: Path, description: dict[str, Any]) -> Encoder | None:
    """The encoder of the classifier with that ``description``, if it has one."""
    fingerprint = description.get("encoder")
    if not fingerprint:
        return None
    try:
        return Encoder.read(_encoder_store(run, fingerprint))
    except CheckpointError as error:
        raise CheckpointError(f"the encoder cannot be read: {error}. {_way_out(run)}") from error


def save_encoder(run: Path, encoder: Encoder) -> None:
    """Write the encoder once, apart from the weights, which are saved again and again."""
    store = _encoder_store(run, encoder.fingerprint)
    if store.last_sound(store.numbers()[-1:]) is None:
        encoder.save(store)


def save_model(
    run: Path, arrays: dict[str, Any], description: dict[str, Any], on_ray: bool = False
) -> None:
    """Write the finished model, whose encoder has been saved. On Ray it is the tester's best."""
    store = Store(run / "model", keep=3 if on_ray else 1)
    last = store.peek() if on_ray else {}
    data = last | {"metadata": last["metadata"] | description} if on_ray else description
    store.save(arrays, data)
    own = _encoder_store(run, description["encoder"]).directory
    for other in set(store.directory.glob("encoder-" + "[0-9a-f]" * 16)) - {own}:
        shutil.rmtree(other)


def start_store(run: Path) -> Store:
    """Where a run keeps first weights that it could not draw again, for training a twin."""
    return Store(run / "checkpoints" / "start")


def _store_in_use(folder: Path) -> Store:
    """``model/``, unless the run has gone on since and not finished."""
    model = Store(folder / "model")
    if model.numbers() and (_has_ended(folder) or "record" in model.peek()):  # Ray saves each best
        return model
    return Store(folder / "checkpoints")


def _has_ended(folder: Path) -> bool:
    return is_finished(folder) or not Store(folder / "checkpoints").numbers()


def _description(data: dict[str, Any]) -> dict[str, Any]:
    return data.get("metadata", data)


def _no_model(run: Path) -> InputError:
    return InputError(f"{run} has no trained model: give the folder that train wrote")


def _encoder_store(run: Path, fingerprint: str | None) -> Store:
    return Store(run / "model" / f"encoder-{fingerprint}")


def _read_model(model: Store, run: Path) -> Snapshot:
    try:
        return model.read()
    except DamagedError as error:
        raise CheckpointError(f"{error}. {_way_out(run)}") from error


def _way_out(run: Path) -> str:
    if Store(run / "checkpoints").numbers():
        return f"To rebuild it from the last checkpoint, train with --out {run} --resume"
    return "There is no checkpoint to rebuild it from: restore it from a copy"
