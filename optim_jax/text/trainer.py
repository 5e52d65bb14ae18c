"""Training a text classifier with the engine, in this process."""

from pathlib import Path
from typing import Any, NamedTuple

import jax

from optim_jax._trees import PyTree
from optim_jax.text.examples import InputError
from optim_jax.text.folder import lasting
from optim_jax.text.recipe import build_engine
from optim_jax.text.settings import Settings
from optim_jax.text.task import Task
from optim_jax.training import hooks
from optim_jax.training.engine import Hooks


class Trained(NamedTuple):
    """The model's weights, how the run went, and the summary's figures that depend on where."""

    params: PyTree
    history: list[dict[str, Any]]
    steps: int
    stopped: str | None
    figures: dict[str, Any]


class EngineTrainer:
    """Making one refuses all that can be refused, and touches no folder."""

    def __init__(self, task: Task) -> None:
        settings, seed = task.settings, task.settings.training.seed
        self._task = task
        self._engine = build_engine(task.classifier, settings, len(task.batches))
        for hook in _selection(task):
            hook.attach(self._engine)
        self._state = self._engine.step.init(task.initial_params(seed), seed=seed)
        if jax.process_count() == 1:
            jax.eval_shape(self._engine.step, self._state, task.batches.epoch(1)[0])
        if settings.output.tensorboard:
            hooks.TensorBoard(".")  # fails without the extra
        device = jax.devices()[0]
        kind = "" if device.platform == "cpu" else f" ({device.device_kind})"
        self.place = device.platform.upper() + kind

    def train(self, folder: Path) -> Trained:
        task, engine = self._task, self._engine
        for hook in _records(task, folder):
            hook.attach(engine)
        epochs = task.settings.training.epochs
        run = engine.train(self._state, task.batches.epoch, epochs=epochs, valid=task.valid_batches)
        last = run.history[-1] if run.history else {}
        params, valid = run.best_params, last.get("valid_accuracy")
        if params is None:
            params = engine.step.eval_params(run.state)
        else:
            valid = max(record["valid_accuracy"] for record in run.history)
        figures = {"valid_accuracy": valid, "bytes_exchanged": last.get("bytes_exchanged", 0)}
        return Trained(params, run.history, run.step, run.stopped, figures)


def describe(task: Task) -> dict[str, Any]:
    """What a checkpoint needs to be used on its own."""
    return task.classifier._describe() | {"settings": lasting(task.settings)}


def resume_from(settings: Settings) -> bool | int:
    output = settings.output
    return output.resume if output.from_checkpoint is None else output.from_checkpoint


def _selection(task: Task) -> list[Hooks]:
    recipe = task.settings.training
    if recipe.patience is None and not recipe.keep_best:
        return []
    if task.valid_batches is None:
        raise InputError("--patience and --keep-best need validation rows: set --valid-fraction")
    chosen: list[Hooks] = [hooks.KeepBest("valid_accuracy")]
    if recipe.patience is not None:
        chosen.append(hooks.EarlyStopping("valid_accuracy", patience=recipe.patience))
    return chosen


def _records(task: Task, folder: Path) -> list[Hooks]:
    output = task.settings.output
    checkpoint = hooks.Checkpoint(
        folder / "checkpoints",
        resume=resume_from(task.settings),
        every_seconds=30,
        every_steps=output.checkpoint_every,
        metadata=describe(task),
    )
    records: list[Hooks] = [checkpoint, hooks.JsonLines(folder / "metrics.jsonl"), hooks.Progress()]
    if output.tensorboard:
        records.append(hooks.TensorBoard(folder / "tensorboard"))
    return records
