"""Training a text classifier on Ray's parameter server."""

import math
from functools import partial
from pathlib import Path

import jax
import optax

from optim_jax._signals import print_or_stop
from optim_jax.errors import DivergenceError, InputError, OptionError
from optim_jax.parameter_server.cluster import import_ray
from optim_jax.parameter_server.driver import RayRun
from optim_jax.parameter_server.train import check_size, train_on_ray
from optim_jax.text.folder import drop_summary
from optim_jax.text.optimizer import build_optimizer
from optim_jax.text.recipe import count_updates, step_options
from optim_jax.text.settings import Cluster, Ray, Settings
from optim_jax.text.task import Task
from optim_jax.text.trainer import Trained, describe, require_finite, resume_from
from optim_jax.training.build import make_train_step
from optim_jax.training.engine import Engine


def check_options(settings: Settings) -> None:
    """Refuse what cannot go with Ray, or needs it, before any file is read."""
    if settings.ray.ray_address is None:
        if settings.ray != Ray():
            raise OptionError(
                "--shards and --test-seconds need --ray-address, as does resuming a run on Ray"
            )
        return
    import_ray()
    obstacles = {
        "--coordinator or --detect-cluster": settings.cluster != Cluster(),
        "--lazy-embeddings": settings.training.lazy_embeddings,
        "--tensorboard": settings.output.tensorboard,
    }
    for option, given in obstacles.items():
        if given:
            raise OptionError(f"--ray-address does not go with {option}")
    check_size(settings.parallel.workers, settings.ray.shards or 1)


class RayTrainer:
    """As ``EngineTrainer``, on the cluster that has been joined. The model is the best centre."""

    place = "Ray"

    def __init__(self, task: Task) -> None:
        settings = self._settings = task.settings
        if settings.training.patience is not None and task.valid_batches is None:
            raise InputError("--patience needs validation rows")
        updates = -(-count_updates(settings, len(task.batches)) // settings.parallel.workers)
        self._task, self._optimizer = task, build_optimizer(settings, updates)
        make_train_step(task.classifier._network[0], optax.identity(), **step_options(settings))
        self._params = task.initial_params(settings.training.seed)

    def train(self, folder: Path) -> Trained:
        task, settings = self._task, self._settings
        assert settings.ray.shards is not None
        run = train_on_ray(
            task.classifier._network[0],
            self._optimizer,
            self._params,
            task.batches.epoch,
            workers=settings.parallel.workers,
            shards=settings.ray.shards,
            epochs=settings.training.epochs,
            valid=task.valid_batches,
            test=task.scored(task.test),
            test_seconds=settings.ray.test_seconds,
            metric="valid_accuracy",
            patience=settings.training.patience,
            on_record=partial(self._report, folder),
            directory=folder,
            resume=resume_from(settings),
            checkpoint_seconds=30,
            checkpoint_steps=settings.output.checkpoint_every,
            metadata=describe(task),
            seed=settings.training.seed,
            **step_options(settings),
        )
        if task.valid_batches is None and not run.stopped:  # no tester has looked at this model
            judge = Engine(task.classifier._network[0], optax.identity(), **step_options(settings))
            require_finite(judge.evaluate(run.best_params, task.sample()), run.step)
        trainable = {k: v for k, v in self._params.items() if k not in settings.training.freeze}
        size = sum(w.nbytes for w in jax.tree.leaves(trainable))
        figures = {
            "valid_accuracy": (run.best_record or {}).get("valid_accuracy"),
            "bytes_exchanged": 2 * size * sum(worker["syncs"] for worker in run.workers),
            "ray_workers": run.workers,
        }
        return Trained(run.best_params, run.history, run.step, run.stopped, figures)

    def _report(self, folder: Path, run: RayRun) -> None:
        record, epochs = run.history[-1], self._settings.training.epochs
        drop_summary(folder)
        parts = [
            f"{record['seconds']:5.0f} s",
            f"epoch {record['epoch']:>{len(str(epochs))}}/{epochs}",
        ]
        parts += [f"loss {record['loss']:#.4g}"]
        parts += [
            f"{x} {record[x]:.2%}" for x in ("valid_accuracy", "test_accuracy") if x in record
        ]
        parts += [f"{record['examples_per_second']:,.0f} examples/s"]
        print_or_stop("  ".join(parts + ["saved"] * (record is run.best_record)))
        steps = record["step"] - (run.history[-2]["step"] if len(run.history) > 1 else 0)
        telling = steps >= min(10, len(self._task.batches) // 2)
        if (telling and 2 * record["skipped"] > steps) or math.isnan(record.get("valid_loss", 0)):
            raise DivergenceError(f"the run has diverged by step {record['step']}")
