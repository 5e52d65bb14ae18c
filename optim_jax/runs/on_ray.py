"""Training a text classifier on Ray's parameter server."""

from functools import partial
from pathlib import Path
from typing import Any

import jax

from optim_jax._patterns import trainable
from optim_jax._signals import print_or_stop
from optim_jax.errors import InputError
from optim_jax.parameter_server.driver import RayRun
from optim_jax.parameter_server.train import train_on_ray
from optim_jax.runs.folder import drop_summary
from optim_jax.runs.optimizer import OptimizerChoice
from optim_jax.runs.recipe import CHECKPOINT_SECONDS, count_updates, metric_of, step_options
from optim_jax.runs.settings import Output, Ray, Training
from optim_jax.runs.task import Task
from optim_jax.runs.trainer import Trained
from optim_jax.training.build import make_train_step
from optim_jax.training.evaluator import Evaluator
from optim_jax.training.options import model_options
from optim_jax.training.policy import prefixed, progress_line, require_not_diverged


class RayTrainer:
    """As ``EngineTrainer``, on the cluster that has been joined. The model is the best centre."""

    place = "Ray"

    def __init__(
        self, task: Task, choice: OptimizerChoice, training: Training, output: Output, ray: Ray
    ) -> None:
        if training.patience is not None and task.valid_batches is None:
            raise InputError("--patience needs validation rows")
        self._task, self._training, self._output, self._ray = task, training, output, ray
        self._workers = choice.parallel.workers
        updates = -(-count_updates(training, len(task.batches)) // self._workers)
        self._optimizer, self._params = choice.build(updates), task.initial_params(training.seed)
        self._options = step_options(training, task.classifier.model)
        make_train_step(task.classifier.network, self._optimizer, **self._options)  # checks them
        self._metric = metric_of(task.classifier.model)
        trained = trainable(self._params, self._options["frozen"])
        self._bytes = sum(w.nbytes for w in jax.tree.leaves(trained))

    def train(self, folder: Path, metadata: dict[str, Any]) -> Trained:
        """Train to the end, with ``metadata`` in each checkpoint."""
        task, training, metric = self._task, self._training, f"valid_{self._metric}"
        run = train_on_ray(
            task.classifier.network,
            self._optimizer,
            self._params,
            task.batches.epoch,
            workers=self._workers,
            shards=self._ray.shards or 1,
            epochs=training.epochs,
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
            seed=training.seed,
            **self._options,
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
