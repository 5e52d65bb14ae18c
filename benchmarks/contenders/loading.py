"""How well a loader's time hides behind the step's."""

import time

import numpy as np
import optax
import torch
from flax import nnx

import optim_jax as oj
from benchmarks.racing.harness import Work

SIZES, BATCH = (512, 1024, 1024, 10), 256


class Waiting(torch.utils.data.Dataset):
    """Whole batches, each after a wait as for a disk or a network."""

    def __init__(self, seconds: float, steps: int) -> None:
        rows = np.random.default_rng(0).standard_normal((BATCH, SIZES[0]), np.float32)
        self.batch = rows, rows[:, : SIZES[-1]].argmax(-1)
        self.seconds, self.steps = seconds, steps

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        time.sleep(self.seconds)
        return self.batch


def alone(wait: float, steps: int) -> Work:
    loader = torch.utils.data.DataLoader(Waiting(wait, steps), batch_size=None)
    return Work(lambda: list(loader))


def train(wait: float | None, steps: int, as_iterator: bool = False) -> Work:
    forward, params, _ = oj.models.as_function(oj.models.MLP(SIZES, rngs=nnx.Rngs(0)))
    criterion = optax.softmax_cross_entropy_with_integer_labels
    engine = oj.Engine(forward, oj.adam(), criterion=criterion)
    loader = torch.utils.data.DataLoader(Waiting(wait or 0, steps), batch_size=None)
    source = [loader.dataset.batch] * steps if wait is None else loader

    def run() -> float:
        return engine.train(params, iter(source) if as_iterator else source).history[0]["loss"]

    return Work(run, run)
