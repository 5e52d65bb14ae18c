"""Small language models on local text, trained as the optimizers' benchmarks need them."""

import sysconfig
import time
from collections.abc import Callable, Iterable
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
TUNING_SEEDS, SEEDS = (0, 4), (1, 2, 3)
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


def gpt(seed: int, width: int = 64, layers: int = 2, dtype: str = "float32") -> tuple[Any, Any]:
    model = GPT(256, context=CONTEXT, layers=layers, heads=4, width=width, rngs=nnx.Rngs(seed))
    nnx.update(model, optax.tree.cast(nnx.state(model, nnx.Param), dtype))
    return as_function(model)[:2]


def lstm(seed: int, width: int = 96) -> tuple[Callable[..., Any], Any]:
    """One layer between an embedding and an output layer, named and started as in PyTorch."""
    rng = np.random.default_rng(seed)
    shapes = {"head.weight": (256, width), "head.bias": (256,), "rnn.bias_ih": (4 * width,)}
    shapes |= {"rnn.weight_ih": (4 * width, 32), "rnn.weight_hh": (4 * width, width)}
    params = {name: rng.uniform(-1, 1, shape) / width**0.5 for name, shape in shapes.items()}
    params["embedding.weight"] = rng.normal(size=(256, 32))

    def forward(w: Any, ids: jax.Array) -> jax.Array:
        own = (w[f"rnn.{name}"] for name in ("weight_ih", "weight_hh", "bias_ih"))
        x, _ = oj.layers.lstm(w["embedding.weight"][ids], *own, batch_first=True)
        return oj.layers.linear(x, w["head.weight"], w["head.bias"])

    return forward, {name: jnp.asarray(w, jnp.float32) for name, w in params.items()}


def schedule(peak: Any, steps: Any) -> optax.Schedule:
    """Up in a fifth of the steps, as AdamW needs at its best rates, and straight down to zero."""
    return lambda count: peak * jnp.minimum(5 * (count + 1) / steps, (1 - count / steps) / 0.8)


class Trainer:
    """Trains with ``build(schedule, **settings)``. All numbers are traced, so it seldom compiles.

    The ``options`` are the step's, and ``dtype`` is that of the weights.
    """

    def __init__(
        self, model: Any, build: Any, text: Text, dtype: Any = "float32", **options: Any
    ) -> None:
        self._weights = lambda seed: optax.tree.cast(model(seed)[1], dtype)
        self._text = text
        forward, _ = model(0)

        def step_for(rate: Any, steps: Any, **settings: Any) -> oj.TrainStep:
            tx = build(schedule(rate, steps), **settings)
            return oj.make_train_step(forward, tx, criterion=criterion, clip_norm=CLIP, **options)

        self.step = step_for(1.0, 1.0)
        self._advance = jax.jit(lambda state, x, at: step_for(**at)(state, x), donate_argnums=0)
        self._loss = jax.jit(lambda w, x, y: criterion(forward(optax.tree.cast(w, "f4"), x), y))

    def train(self, steps: int, seed: int = 0, **settings: float) -> oj.TrainState:
        """A whole run. The ``rate`` is among the settings."""
        state = self.step.init(self._weights(seed))
        at = {name: np.float32(x) for name, x in (settings | {"steps": steps}).items()}
        for batch in batches(self._text.train, steps, seed):
            state, _ = self._advance(state, batch, at)
        return jax.block_until_ready(state)

    def try_out(self, steps: int, **settings: float) -> float:
        """The loss by which settings are chosen, on other seeds and text than those reported."""
        return float(self._losses(TUNING_SEEDS, self._text.tuning, steps, settings).mean())

    def validate(self, steps: int, **settings: float) -> np.ndarray:
        """The validation loss of a whole run for each seed."""
        return self._losses(SEEDS, self._text.valid, steps, settings)

    def _losses(self, seeds: Any, held_out: list[Any], steps: int, settings: Any) -> np.ndarray:
        ends = (self.step.eval_params(self.train(steps, seed, **settings)) for seed in seeds)
        return np.array([np.mean([self._loss(w, *batch) for batch in held_out]) for w in ends])

    def timer(self, steps: int = 20) -> Callable[[], float]:
        """A function that goes on with a run, and returns the seconds that a step took."""
        state = self.train(steps, rate=1e-3)
        at = {"rate": np.float32(1e-3), "steps": np.float32(1e4)}

        def seconds() -> float:
            nonlocal state
            began = time.perf_counter()
            for batch in batches(self._text.train, steps, 0):
                state, _ = self._advance(state, batch, at)
            jax.block_until_ready(state)
            return (time.perf_counter() - began) / steps

        return seconds


def step_seconds(trainers: Iterable[Trainer], rounds: int = 25) -> np.ndarray:
    """The time of each one's step. They take turns, and each is compared with the first."""
    timers = [trainer.timer() for trainer in trainers]
    times = np.array([[seconds() for seconds in timers] for _ in range(rounds)])
    return np.median(times / times[:, :1], axis=0) * np.median(times[:, 0])
