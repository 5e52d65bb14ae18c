"""Training a text classifier with the engine, in this process."""

from pathlib import Path
from typing import Any, NamedTuple

import jax

from optim_jax._trees import PyTree
from optim_jax.distributed.processes import is_first
from optim_jax.errors import InputError
from optim_jax.runs.folder import drop_summary
from optim_jax.runs.optimizer import OptimizerChoice
from optim_jax.runs.recipe import CHECKPOINT_SECONDS, build_engine, metric_of
from optim_jax.runs.settings import Output, Training
from optim_jax.runs.task import Task
from optim_jax.training import hooks
from optim_jax.training.engine import Engine
from optim_jax.training.handlers import Order
from optim_jax.training.policy import Record, prefixed, require_not_diverged
from optim_jax.training.run import Run


class Trained(NamedTuple):
    """The model's weights, how the run went, and the summary's figures that depend on where."""

    params: PyTree
    history: list[Record]
    steps: int
    stopped: str | None
    figures: dict[str, Any]


class EngineTrainer:
    """Trains in this process. Its constructor validates the settings, and writes nothing."""

    def __init__(
        self, task: Task, choice: OptimizerChoice, training: Training, output: Output
    ) -> None:
        self._task, self._training, self._output = task, training, output
        self._engine = engine = build_engine(task.classifier, choice, training, len(task.batches))
        if training.keeps_best and task.valid_batches is None:
            raise InputError(
                "--patience and --keep-best need validation rows: give --valid or --valid-fraction"
            )
        self._metric = metric_of(task.classifier.model)
        if training.keeps_best:
            hooks.KeepBest(f"valid_{self._metric}").attach(engine)
        if training.patience is not None:
            hooks.EarlyStopping(f"valid_{self._metric}", patience=training.patience).attach(engine)
        self._state = engine.step.init(task.initial_params(training.seed), seed=training.seed)
        if jax.process_count() == 1:
            jax.eval_shape(engine.step, self._state, task.batches.epoch(1)[0])
        if output.tensorboard:
            hooks.TensorBoard(".")  # fails without the extra
        device = jax.devices()[0]
        kind = "" if device.platform == "cpu" else f" ({device.device_kind})"
        self.place = device.platform.upper() + kind

    def train(self, folder: Path, metadata: dict[str, Any]) -> Trained:
        """Train to the end, with ``metadata`` in each checkpoint."""
        task, engine = self._task, self._engine
        _RunCheckpoint(folder, self._output, metadata, engine, task.sample).attach(engine)
        hooks.JsonLines(folder / "metrics.jsonl").attach(engine)
        hooks.Progress().attach(engine)
        if self._output.tensorboard:
            hooks.TensorBoard(folder / "tensorboard").attach(engine)
        return self.run()

    def run(self) -> Trained:
        """Train without a folder."""
        task, engine, epochs = self._task, self._engine, self._training.epochs
        engine.on("end_epoch", self._require_progress, order=Order.CHECK)
        run = engine.train(self._state, task.batches.epoch, epochs=epochs, valid=task.valid_batches)
        params = run.best_params if self._training.keeps_best else None
        params = engine.step.eval_params(run.state) if params is None else params
        figures = {"bytes_exchanged": 0} | engine.step.traffic(run.state)
        if task.valid_batches is not None:
            scores = engine.evaluate(params, task.valid_batches)
            require_not_diverged(prefixed("valid", scores), run.step)
            figures[f"valid_{self._metric}"] = scores[self._metric]
        return Trained(params, run.history, run.step, run.stopped, figures)

    def _require_progress(self, run: Run) -> None:
        """Under ``--nonfinite skip``, a run that has diverged would skip on to its end."""
        batches = len(self._task.batches) * (self._engine.step.workers or 1)
        require_not_diverged(run.history[-1], run.step, batches)


class _RunCheckpoint(hooks.Checkpoint):
    """Saves only weights that still predict, and then withdraws the summary of older ones."""

    compares_settings = False  # the run's manifest has

    def __init__(
        self, folder: Path, output: Output, metadata: dict[str, Any], engine: Engine, sample: Any
    ) -> None:
        super().__init__(
            folder / "checkpoints",
            resume=output.checkpoint,
            every_seconds=CHECKPOINT_SECONDS,
            every_steps=output.checkpoint_every,
            metadata=metadata,
        )
        self._folder, self._evaluator, self._sample = folder, engine, sample
        self._has_summary = (folder / "summary.json").exists()

    def save(self, run: Run) -> None:
        self._evaluator.step.check(run.state)
        scores = self._evaluator.evaluate(run.state, self._sample)
        require_not_diverged(prefixed("valid", scores), run.step)
        super().save(run)
        if self._has_summary:
            self.wait()
            self._has_summary = False
            if is_first():
                drop_summary(self._folder)
