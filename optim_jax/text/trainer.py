"""Training a text classifier with the engine, in this process."""

import math
import signal
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from optim_jax._trees import PyTree
from optim_jax.distributed.processes import is_first
from optim_jax.errors import DivergenceError, InputError
from optim_jax.text.folder import drop_summary
from optim_jax.text.recipe import build_engine
from optim_jax.text.record import Record, as_data
from optim_jax.text.settings import Settings
from optim_jax.text.task import Task
from optim_jax.training import hooks
from optim_jax.training.engine import Engine, Hooks
from optim_jax.training.run import Run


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
        for hook in _RunCheckpoint(task, folder, engine), *_logs(task, folder):
            hook.attach(engine)
        engine.on("end_epoch", partial(_require_progress, rows=len(task.train.examples)), order=2)
        epochs = task.settings.training.epochs
        run = engine.train(self._state, task.batches.epoch, epochs=epochs, valid=task.valid_batches)
        params = run.best_params if _keeps_best(task.settings) else None
        params = engine.step.eval_params(run.state) if params is None else params
        last = run.history[-1] if run.history else {}
        figures = {"valid_accuracy": None, "bytes_exchanged": last.get("bytes_exchanged", 0)}
        if task.valid_batches is not None and run.stopped not in signal.Signals.__members__:
            scores = require_finite(engine.evaluate(params, task.valid_batches), run.step)
            figures["valid_accuracy"] = scores["accuracy"]
        return Trained(params, run.history, run.step, run.stopped, figures)


class _RunCheckpoint(hooks.Checkpoint):
    """Saves only weights that still predict, and then withdraws the summary of older ones."""

    def __init__(self, task: Task, folder: Path, engine: Engine) -> None:
        super().__init__(
            folder / "checkpoints",
            resume=resume_from(task.settings),
            every_seconds=30,
            every_steps=task.settings.output.checkpoint_every,
            metadata=describe(task),
        )
        self._folder, self._trainer, self._sample = folder, engine, task.sample()

    def save(self, run: Run) -> None:
        self._trainer.step.check(run.state)
        require_finite(self._trainer.evaluate(run.state, self._sample), run.step)
        super().save(run)
        if is_first():
            drop_summary(self._folder)


def require_finite(scores: dict[str, Any], step: int) -> dict[str, Any]:
    """Return the ``scores`` of the weights after ``step``, unless they show that it diverged."""
    if not math.isfinite(scores["loss"]):
        raise DivergenceError(f"the run has diverged: after step {step} its loss is not finite")
    return scores


def _require_progress(run: Run, rows: int) -> None:
    """Under ``--nonfinite skip``, a run that has diverged would go on skipping to its end."""
    if 2 * run.history[-1]["examples"] < rows:
        raise DivergenceError(
            f"the run has diverged: most steps of epoch {run.epoch} were not finite"
        )


def describe(task: Task) -> dict[str, Any]:
    """What a checkpoint needs to be used on its own."""
    return task.classifier._describe() | as_data(Record(task.settings, task.fingerprint))


def resume_from(settings: Settings) -> bool | int:
    output = settings.output
    return output.resume if output.from_checkpoint is None else output.from_checkpoint


def _keeps_best(settings: Settings) -> bool:
    return settings.training.keep_best or settings.training.patience is not None


def _selection(task: Task) -> list[Hooks]:
    recipe = task.settings.training
    if not _keeps_best(task.settings):
        return []
    if task.valid_batches is None:
        raise InputError("--patience and --keep-best need validation rows: set --valid-fraction")
    chosen: list[Hooks] = [hooks.KeepBest("valid_accuracy")]
    if recipe.patience is not None:
        chosen.append(hooks.EarlyStopping("valid_accuracy", patience=recipe.patience))
    return chosen


def _logs(task: Task, folder: Path) -> list[Hooks]:
    logs: list[Hooks] = [hooks.JsonLines(folder / "metrics.jsonl"), hooks.Progress()]
    if task.settings.output.tensorboard:
        logs.append(hooks.TensorBoard(folder / "tensorboard"))
    return logs
