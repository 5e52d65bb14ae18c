"""Training on Ray against lock-step training on a mesh: throughput with a straggler, and accuracy.

It starts its own cluster, so run it in a network namespace that has only loopback.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

import optim_jax as oj
from optim_jax.text.runs.fit import read_task
from optim_jax.text.runs.settings import Settings
from optim_jax.text.runs.task import Task
from optim_jax.text.runs.trainers import step_options
from tests.parameter_server import local_ray

WORKERS, SLOWDOWN = 3, 5
RECIPES = [  # chosen on the mesh, on a validation split of BANKING77
    "downpour --learning-rate 1 --clip-norm 1 --embedding-scale 0.3",
    "eamsgd --learning-rate 0.3 --clip-norm 1 --embedding-scale 0.3",
    "adam --learning-rate 0.003 --b1 0.5 --clip-norm inf",
]
COMMON = "--workers 2 --filters 300 --hidden 300 --keep-best"


def slowed(task: Task, seconds: float, is_slow: Callable[[int], bool], worker: Any) -> Any:
    """The network, which on the slow worker first sleeps. ``worker()`` is traced."""
    forward = task.classifier.network

    def sleep(number: np.ndarray) -> np.ndarray:
        time.sleep(seconds * is_slow(int(number)))
        return np.int32(0)

    def network(params: Any, packed: Any, key: jax.Array, training: bool) -> jax.Array:
        zero = io_callback(sleep, np.int32(0), worker())
        return forward(
            params, packed._replace(words=packed.words + zero), key=key, training=training
        )

    return network


def first_to_ask(path: Path) -> Callable[[int], bool]:
    """Picks one of the actors' processes."""

    def is_slow(_: int) -> bool:
        with contextlib.suppress(FileExistsError), path.open("x") as file:
            file.write(str(os.getpid()))
        return path.read_text() == str(os.getpid())

    return is_slow


def on_ray(task: Task, tx: Any, delay: float, address: str) -> tuple[float, list[dict[str, Any]]]:
    """Examples a second after the first epoch, which has the compilation, and the workers."""
    with tempfile.TemporaryDirectory() as folder:
        network = slowed(task, delay, first_to_ask(Path(folder, "slow")), lambda: 0)
        options = {"address": address, "workers": WORKERS, "shards": 2, "epochs": 3}
        options |= step_options(Settings().training, Settings().model) | {"test_seconds": np.inf}
        run = oj.train_on_ray(network, tx, task.initial_params(0), task.batches.epoch, **options)
    first, *rest = run.history
    return sum(x["examples"] for x in rest) / (rest[-1]["seconds"] - first["seconds"]), run.workers


def in_process(task: Task, tx: Any, delay: float, workers: int | None) -> float:
    network = task.classifier.network
    if delay:
        network = slowed(task, delay, lambda i: i == 0, lambda: jax.lax.axis_index("workers"))
    recipe = step_options(Settings().training, Settings().model)
    engine = oj.Engine(network, tx, workers=workers, **recipe)
    run = engine.train(task.initial_params(0), task.batches.epoch, epochs=2)
    return run.history[-1]["examples_per_second"]


def straggler(train: Path | None, period: int, address: str) -> None:
    alone = read_task(Settings().changed(train=train))
    dealt = read_task(Settings().changed(train=train, workers=WORKERS))
    tx, lock_step = (oj.downpour(0.1, period=period, synchronous=x) for x in (False, True))
    even = on_ray(alone, tx, 0, address)[0], in_process(dealt, tx, 0, WORKERS)
    # While one sleeps the others have a core each, so a step's time is that on a core of its own.
    step = min(WORKERS, os.cpu_count() or 1) * alone.batches.size / max(even)
    delay = (SLOWDOWN - 1) * step
    print(f"A step takes {1e3 * step:.0f} ms, and the slow worker {1e3 * delay:.0f} ms more.")
    ours, workers = on_ray(alone, tx, delay, address)
    rows = {
        "Ray, no slow worker": even[0],
        "Mesh, no slow worker": even[1],
        "Ray": ours,
        "Ray, synchronous": on_ray(alone, lock_step, delay, address)[0],
        "Mesh": in_process(dealt, tx, delay, WORKERS),
    }
    print("\n| Way | Examples a second | Ray's over it |\n|---|--:|--:|")
    for name, speed in rows.items():
        print(f"| {name} | {speed:,.0f} | {ours / speed:.2f} |")
    print("\nBatches for each worker on Ray:", *(worker["batches"] for worker in workers))


def accuracy(files: list[str], recipes: list[str], epochs: int, address: str) -> None:
    def score(*options: str) -> str:
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "optim_jax", "train", *files, "--out", out]
            options = (*COMMON.split(), "--epochs", str(epochs), "--optimizer", *options)
            subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
            summary = json.loads(Path(out, "summary.json").read_text())
        return f"{summary['test_accuracy'] or summary['valid_accuracy']:.1%}"

    print("| `--optimizer` | Mesh | Ray |\n|---|--:|--:|")
    for recipe in recipes:
        ray = score(*recipe.split(), "--ray-address", address, "--shards", "2")
        print(f"| `{recipe}` | {score(*recipe.split())} | {ray} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.asynchronous", description=__doc__)
    parser.add_argument("what", choices=["straggler", "accuracy"])
    parser.add_argument("recipes", nargs="*", default=RECIPES, help="for accuracy")
    parser.add_argument("--train", type=Path, help="labelled texts; by default the built-in ones")
    parser.add_argument("--test", type=Path, help="without it, validation accuracy is shown")
    parser.add_argument("--period", type=int, default=8, help="for straggler")
    parser.add_argument("--epochs", type=int, default=15, help="for accuracy")
    arguments = parser.parse_intermixed_args()
    if not local_ray.is_isolated():
        parser.error(local_ray.NOT_ISOLATED)
    jax.config.update("jax_platforms", "cpu")  # the cluster that this starts has no GPU
    # What the command sets for itself, the actors get too.
    os.environ.update(MALLOC_ARENA_MAX="1", MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**40))
    oj.tune_for_cpu()
    jax.config.update("jax_num_cpu_devices", WORKERS)
    with local_ray.cluster() as address:
        if arguments.what == "straggler":
            straggler(arguments.train, arguments.period, address)
        else:
            files = [f"--{x}={path}" for x in ("train", "test") if (path := vars(arguments)[x])]
            accuracy(files, arguments.recipes, arguments.epochs, address)


if __name__ == "__main__":
    main()
