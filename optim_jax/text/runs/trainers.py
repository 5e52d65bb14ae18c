"""Training a text classifier by a run's settings: with the engine, or on Ray."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_jax import hooks
from optim_jax._patterns import trainable
from optim_jax._signals import on_signals, print_or_stop
from optim_jax._trees import PyTree
from optim_jax.distributed.processes import is_first
from optim_jax.engine.engine import Engine
from optim_jax.engine.evaluator import Evaluator
from optim_jax.engine.records import Record, prefixed, progress_line, require_not_diverged
from optim_jax.engine.run import Handlers, Order, Run
from optim_jax.errors import InputError
from optim_jax.parameter_server.driver import RayRun
from optim_jax.parameter_server.train import train_on_ray
from optim_jax.step.options import model_options
from optim_jax.step.train_step import make_train_step
from optim_jax.text import objective
from optim_jax.text.architecture import Model
from optim_jax.text.classifier import Classifier
from optim_jax.text.runs.folder import drop_summary
from optim_jax.text.runs.optimizer import OptimizerChoice
from optim_jax.text.runs.settings import Output, Ray, Training
from optim_jax.text.runs.task import Task

CHECKPOINT_SECONDS = 30


def build_engine(
    classifier: Classifier, choice: OptimizerChoice, training: Training, batches: int
) -> Engine:
    """Build an engine that trains the classifier's network on epochs of that many ``batches``."""
    optimizer = choice.build(count_updates(training, batches))
    options = step_options(training, classifier.model)
    return Engine(classifier.network, optimizer, workers=choice.workers, **options)


def metric_of(model: Model) -> str:
    """The name of the metric that is shown, and by which the best epoch is chosen."""
    return "f1" if model.multi_label else "accuracy"


def count_updates(training: Training, batches: int) -> int:
    """Count the updates of a worker that takes that many ``batches`` in each epoch."""
    return training.epochs * -(-batches // training.accumulate)


def step_options(training: Training, model: Model) -> dict[str, Any]:
    """Return the arguments of ``make_train_step`` that the recipe decides."""
    smoothing = training.label_smoothing
    multi_label = model.multi_label
    fixed = ["standardize"] * bool(model.encoder) + ["pretrained"] * model.fine_tune
    return {
        "criterion": partial(objective.criterion, smoothing=smoothing, multi_label=multi_label),
        "metrics": {metric_of(model): objective.F1 if multi_label else objective.accuracy},
        "l1": training.l1,
        "l2": training.l2,
        "noise": training.noise,
        "clip_norm": training.clip_norm,
        "frozen": (*training.freeze, *fixed),
        "lazy": {"embed/embedding": objective.used_rows} if training.lazy_embeddings else None,
        "accumulate": training.accumulate,
        "compute_dtype": jnp.bfloat16 if training.bfloat16 else None,
        "nonfinite": training.nonfinite,
    }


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
        self._task = task
        self._training = training
        self._output = output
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
        task = self._task
        engine = self._engine
        _RunCheckpoint(folder, self._output, metadata, engine, task.sample).attach(engine)
        hooks.JsonLines(folder / "metrics.jsonl").attach(engine)
        hooks.Progress().attach(engine)
        if self._output.tensorboard:
            hooks.TensorBoard(folder / "tensorboard").attach(engine)
        return self.run()

    def run(self) -> Trained:
        """Train without a folder."""
        task = self._task
        engine = self._engine
        epochs = self._training.epochs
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

    def twin(self, batches: Callable[[int], Sequence[Any]]) -> PyTree:
        """Train again from the start, on other batches and with no record. A signal stops it."""
        engine = self._engine
        engine.handlers = Handlers()
        engine.on("start", lambda run: run.cleanup.enter_context(on_signals(lambda _: run.stop())))
        engine.on("end_epoch", self._require_progress)
        run = engine.train(self._state, batches, epochs=self._training.epochs)
        return engine.step.eval_params(run.state)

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
        self._folder = folder
        self._evaluator = engine
        self._sample = sample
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


class RayTrainer:
    """As ``EngineTrainer``, on the cluster that has been joined. The model is the best centre."""

    place = "Ray"

    def __init__(
        self, task: Task, choice: OptimizerChoice, training: Training, output: Output, ray: Ray
    ) -> None:
        if training.patience is not None and task.valid_batches is None:
            raise InputError("--patience needs validation rows")
        self._task = task
        self._training = training
        self._output = output
        self._ray = ray
        self._workers = choice.parallel.workers
        updates = -(-count_updates(training, len(task.batches)) // self._workers)
        self._optimizer = choice.build(updates)
        self._params = task.initial_params(training.seed)
        self._options = step_options(training, task.classifier.model)
        make_train_step(task.classifier.network, self._optimizer, **self._options)  # checks them
        self._metric = metric_of(task.classifier.model)
        trained = trainable(self._params, self._options["frozen"])
        self._bytes = sum(w.nbytes for w in jax.tree.leaves(trained))

    def train(self, folder: Path, metadata: dict[str, Any]) -> Trained:
        """Train to the end, with ``metadata`` in each checkpoint."""
        task = self._task
        training = self._training
        metric = f"valid_{self._metric}"
        run = self._train(
            task.batches.epoch,
            valid=task.valid_batches,
            test=task.scored(task.test),
            test_seconds=self._ray.test_seconds,
            metric=metric,
            patience=training.patience,
            on_record=partial(self._report, folder),
            directory=folder,
            resume=self._output.checkpoint,
            checkpoint_seconds=CHECKPOINT_SECONDS,
            checkpoint_steps=self._output.checkpoint_every,
            metadata=metadata,
        )
        if task.valid_batches is None:  # no tester has looked at this model
            evaluator = Evaluator(task.classifier.network, **model_options(self._options))
            scores = evaluator.evaluate(run.best_params, task.sample)
            require_not_diverged(prefixed("valid", scores), run.step)
        figures = {
            metric: (run.best_record or {}).get(metric),
            "bytes_exchanged": 2 * self._bytes * sum(worker["syncs"] for worker in run.workers),
            "ray_workers": run.workers,
        }
        return Trained(run.best_params, run.history, run.step, run.stopped, figures)

    def twin(self, batches: Callable[[int], Sequence[Any]]) -> PyTree:
        """Train again from the start, on other batches and without a folder."""
        return self._train(batches).best_params

    def _train(self, batches: Callable[[int], Sequence[Any]], **options: Any) -> RayRun:
        return train_on_ray(
            self._task.classifier.network,
            self._optimizer,
            self._params,
            batches,
            workers=self._workers,
            shards=self._ray.shards or 1,
            epochs=self._training.epochs,
            seed=self._training.seed,
            **options,
            **self._options,
        )

    def _report(self, folder: Path, run: RayRun) -> None:
        record = run.history[-1]
        drop_summary(folder)
        names = "loss", f"valid_{self._metric}", f"test_{self._metric}"
        line = progress_line(record, self._training.epochs, names)
        print_or_stop(
            f"{record['seconds']:5.0f} s  {line}" + "  saved" * (record is run.best_record)
        )
        steps = record["step"] - (run.history[-2]["step"] if len(run.history) > 1 else 0)
        telling = steps >= min(10, len(self._task.batches) // self._training.accumulate // 2)
        batches = steps * self._training.accumulate if telling else 0
        require_not_diverged(record, record["step"], batches)
