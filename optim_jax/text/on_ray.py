"""Training a text classifier on Ray's parameter server."""

from pathlib import Path

import jax
import optax

from optim_jax.parameter_server.cluster import import_ray
from optim_jax.parameter_server.driver import RayRun
from optim_jax.parameter_server.train import check_size, train_on_ray
from optim_jax.text.examples import InputError
from optim_jax.text.optimizer import build_optimizer
from optim_jax.text.recipe import count_updates, step_options
from optim_jax.text.settings import Cluster, Ray, Settings
from optim_jax.text.task import Task
from optim_jax.text.trainer import Trained, describe, resume_from
from optim_jax.training.build import make_train_step


def check_options(settings: Settings) -> None:
    """Refuse what cannot go with Ray, or needs it, before any file is read."""
    if settings.ray.ray_address is None:
        if settings.ray != Ray():
            raise InputError(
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
            raise InputError(f"--ray-address does not go with {option}")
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
            on_record=self._report,
            directory=folder,
            resume=resume_from(settings),
            checkpoint_seconds=30,
            checkpoint_steps=settings.output.checkpoint_every,
            metadata=describe(task),
            seed=settings.training.seed,
            **step_options(settings),
        )
        trainable = {k: v for k, v in self._params.items() if k not in settings.training.freeze}
        size = sum(w.nbytes for w in jax.tree.leaves(trainable))
        figures = {
            "valid_accuracy": (run.best_record or {}).get("valid_accuracy"),
            "bytes_exchanged": 2 * size * sum(worker["syncs"] for worker in run.workers),
            "ray_workers": run.workers,
        }
        return Trained(run.best_params, run.history, run.step, run.stopped, figures)

    def _report(self, run: RayRun) -> None:
        record, epochs = run.history[-1], self._settings.training.epochs
        parts = [
            f"{record['seconds']:5.0f} s",
            f"epoch {record['epoch']:>{len(str(epochs))}}/{epochs}",
        ]
        parts += [f"loss {record['loss']:#.4g}"]
        parts += [
            f"{x} {record[x]:.2%}" for x in ("valid_accuracy", "test_accuracy") if x in record
        ]
        parts += [f"{record['examples_per_second']:,.0f} examples/s"]
        print(*parts, *["saved"] * (record is run.best_record), sep="  ", flush=True)
