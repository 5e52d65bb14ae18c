"""A ResNet, an LSTM and a transformer encoder: their sizes, batches and weights.

The weights have PyTorch's names and shapes. Each network is a classifier, trained with AdamW.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.racing.harness import Work

RATE, STEPS, CLASSES, VOCABULARY = 1e-4, 4, 10, 2000
Shapes = Iterator[tuple[str, tuple[int, ...]]]


class ResNet(NamedTuple):
    """A first convolution, and then one basic block for each number of ``channels``."""

    channels: tuple[int, ...]
    batch_size: int
    side: int = 32

    def __str__(self) -> str:
        channels = f"{self.channels[0]} to {self.channels[-1]} channels"
        return f"ResNet of {channels}, batch {self.batch_size} of {self.side} by {self.side}"

    def inputs(self, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((self.batch_size, 3, self.side, self.side), np.float32)

    def shapes(self) -> Shapes:
        def normed(name: str, inputs: int, outputs: int, size: int) -> Shapes:
            yield f"{name}.conv.weight", (outputs, inputs, size, size)
            yield from _with_bias(f"{name}.norm", outputs)

        yield from normed("stem", 3, self.channels[0], 3)
        for i, (inputs, outputs) in enumerate(
            itertools.pairwise(self.channels[:1] + self.channels)
        ):
            yield from normed(f"blocks.{i}.first", inputs, outputs, 3)
            yield from normed(f"blocks.{i}.second", outputs, outputs, 3)
            if i:
                yield from normed(f"blocks.{i}.shortcut", inputs, outputs, 1)
        yield from _with_bias("head", CLASSES, self.channels[-1])


class LSTM(NamedTuple):
    layers: int
    features: int
    hidden: int
    batch_size: int
    length: int

    def __str__(self) -> str:
        return (
            f"LSTM, {self.layers} by {self.hidden} units, batch {self.batch_size} by {self.length}"
        )

    def inputs(self, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(VOCABULARY, size=(self.batch_size, self.length))

    def shapes(self) -> Shapes:
        yield "tokens.weight", (VOCABULARY, self.features)
        for i in range(self.layers):
            yield f"lstm.weight_ih_l{i}", (4 * self.hidden, self.hidden if i else self.features)
            yield f"lstm.weight_hh_l{i}", (4 * self.hidden, self.hidden)
            yield f"lstm.bias_ih_l{i}", (4 * self.hidden,)
            yield f"lstm.bias_hh_l{i}", (4 * self.hidden,)
        yield from _with_bias("head", CLASSES, self.hidden)


class Encoder(NamedTuple):
    """The layers of ``torch.nn.TransformerEncoder`` with GELU. Token 0 is padding."""

    layers: int
    heads: int
    width: int
    batch_size: int
    length: int

    def __str__(self) -> str:
        batch = f"batch {self.batch_size} by {self.length}"
        return f"Encoder, {self.layers} layers of width {self.width}, {batch}"

    def inputs(self, rng: np.random.Generator) -> np.ndarray:
        tokens = rng.integers(1, VOCABULARY, size=(self.batch_size, self.length))
        lengths = rng.integers(self.length // 2, self.length + 1, size=(self.batch_size, 1))
        return tokens * (np.arange(self.length) < lengths)

    def shapes(self) -> Shapes:
        width = self.width
        yield "tokens.weight", (VOCABULARY, width)
        yield "positions.weight", (self.length, width)
        for name in (f"layers.{i}" for i in range(self.layers)):
            yield f"{name}.self_attn.in_proj_weight", (3 * width, width)
            yield f"{name}.self_attn.in_proj_bias", (3 * width,)
            yield from _with_bias(f"{name}.self_attn.out_proj", width, width)
            yield from _with_bias(f"{name}.linear1", 4 * width, width)
            yield from _with_bias(f"{name}.linear2", width, 4 * width)
            yield from _with_bias(f"{name}.norm1", width)
            yield from _with_bias(f"{name}.norm2", width)
        yield from _with_bias("head", CLASSES, width)


Network = ResNet | LSTM | Encoder
NETWORKS: list[Network] = [
    ResNet((16, 32, 64), 32),
    ResNet((64, 128, 256), 16),
    LSTM(1, 64, 128, 32, 64),
    LSTM(2, 256, 512, 32, 32),
    Encoder(2, 4, 128, 16, 64),
    Encoder(4, 6, 384, 8, 128),
]


def _with_bias(name: str, *shape: int) -> Shapes:
    yield f"{name}.weight", shape
    yield f"{name}.bias", shape[:1]


def weights_of(network: Network) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    weights = {
        name: 0.05 * rng.standard_normal(shape, np.float32) for name, shape in network.shapes()
    }
    return {name: w + ("norm" in name and "weight" in name) for name, w in weights.items()}


def batches_of(network: Network) -> list[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(1)
    return [
        (network.inputs(rng), rng.integers(CLASSES, size=network.batch_size)) for _ in range(STEPS)
    ]


def in_our_step(forward: Any, params: Any, model_state: Any, batches: Any, criterion: Any) -> Work:
    import optim_jax as oj

    step = oj.make_train_step(forward, oj.pytorch.AdamW(RATE), criterion=criterion)
    state = step.init(params, model_state=model_state)

    def run() -> float:
        nonlocal state
        for batch in batches:
            state, metrics = step(state, batch)
        return float(metrics["loss"])

    return Work(run, run)
