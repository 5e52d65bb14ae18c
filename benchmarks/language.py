"""Small language models on local text, trained as the optimizers' benchmarks need them."""

import sysconfig
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optim_jax as oj
from optim_jax.models import GPT, as_function

BATCH, CONTEXT, DECAY, CLIP = 32, 64, 0.1, 1.0
criterion = partial(oj.layers.cross_entropy, channels_last=True)


class Text(NamedTuple):
    """Bytes to train on, and two sets of held-out batches: to tune on, and to report."""

    train: np.ndarray
    tuning: list[Any]
    valid: list[Any]

    @classmethod
    def read(cls, path: Path | None) -> "Text":
        """A file, or by default the top-level modules of Python's standard library."""
        files = [path] if path else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        data = np.frombuffer(b"".join(x.read_bytes() for x in files), np.uint8).astype(np.int32)
        pages = data[: len(data) // 4096 * 4096].reshape(-1, 4096)
        share = np.arange(len(pages)) % 20
        held_out = (list(batches(pages[share == i].ravel(), 24, seed=0)) for i in (0, 1))
        return cls(pages[share > 1].ravel(), *held_out)


def batches(data: np.ndarray, count: int, seed: int, size: int = BATCH) -> Any:
    starts = np.random.default_rng(seed).integers(len(data) - CONTEXT, size=(count, size, 1))
    for rows in (data[x + np.arange(CONTEXT + 1)] for x in starts):
        yield rows[:, :-1], rows[:, 1:]


def gpt(seed: int, width: int = 64, layers: int = 2) -> tuple[Callable[..., Any], Any]:
    model = GPT(256, context=CONTEXT, layers=layers, heads=4, width=width, rngs=nnx.Rngs(seed))
    return as_function(model)[:2]


def schedule(peak: Any, steps: Any) -> optax.Schedule:
    """Up in a twentieth of the steps, and then straight down to zero."""
    return lambda count: peak * jnp.minimum(20 * (count + 1) / steps, (1 - count / steps) / 0.95)


class Result(NamedTuple):
    """The final losses, and a curve of steps, seconds of training and validation loss."""

    tuning: float
    valid: float
    curve: np.ndarray


class Trainer:
    """Trains with ``build(schedule)``. The rate and the length are traced, so it compiles once."""

    def __init__(self, model: Any, build: Any, text: Text, **options: Any) -> None:
        self._model = model
        self._text = text
        forward, _ = model(0)

        def step_for(rate: Any, steps: Any) -> oj.TrainStep:
            tx = build(schedule(rate, steps))
            return oj.make_train_step(forward, tx, criterion=criterion, clip_norm=CLIP, **options)

        self.step = step_for(1.0, 1.0)
        self._advance = jax.jit(lambda state, x, *at: step_for(*at)(state, x), donate_argnums=0)
        self._loss = jax.jit(lambda params, x, y: criterion(forward(params, x), y))

    def run(self, rate: float, steps: int, seed: int = 0, points: int = 1) -> Result:
        weights = self._model(seed)[1]
        at = np.float32(rate), np.float32(steps)
        first = next(batches(self._text.train, 1, seed))
        jax.block_until_ready(self._advance(self.step.init(weights), first, *at))  # compiles
        self.state = self.step.init(weights)
        source = batches(self._text.train, steps, seed)
        curve = []
        seconds = 0.0
        for part in np.array_split(np.arange(1, steps + 1), points):
            began = time.perf_counter()
            for _ in part:
                self.state, _ = self._advance(self.state, next(source), *at)
            jax.block_until_ready(self.state)
            seconds += time.perf_counter() - began
            curve.append((part[-1], seconds, self._mean_loss(self._text.valid)))
        return Result(self._mean_loss(self._text.tuning), curve[-1][2], np.array(curve))

    def _mean_loss(self, held_out: list[Any]) -> float:
        weights = self.step.eval_params(self.state)
        return float(np.mean([self._loss(weights, *batch) for batch in held_out]))
