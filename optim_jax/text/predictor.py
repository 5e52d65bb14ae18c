"""Running a classifier's network outside training, in few enough shapes to compile seldom."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from optim_jax._trees import PyTree, one_behind
from optim_jax.errors import InputError
from optim_jax.models import as_function
from optim_jax.models.layers import to_scores
from optim_jax.models.packing import Capacity, pack_flat, pad, size_of
from optim_jax.text.architecture import Model
from optim_jax.text.batches import Texts


class Outputs(NamedTuple):
    """For a batch of texts: the scores, the last layer's input, and their rows in a corpus.

    The scores are log-probabilities or, for any number of labels, log-odds.
    """

    scores: np.ndarray
    features: np.ndarray
    corpus: Texts
    rows: np.ndarray


def members_of(layer: dict[Any, Any]) -> list[dict[str, Any]]:
    """The weights of a layer, for each member of an ensemble or for the one network."""
    return [layer] if "kernel" in layer else [layer[i] for i in sorted(layer)]


def last_layer(params: PyTree) -> tuple[Any, Any]:
    """The kernel and the bias that give the members' vote from all their features side by side."""
    layers = members_of(params["output"])
    kernel = jnp.concatenate([layer["kernel"] for layer in layers])
    return kernel / len(layers), sum(layer["bias"] for layer in layers) / len(layers)


class _Features(nnx.Module):
    def __init__(self, network: Any) -> None:
        self.network = network

    def __call__(self, inputs: Any) -> jax.Array:
        return jnp.concatenate(self.network.features(inputs), axis=1)


class Predictor:
    """Gives the :class:`Outputs` of the network that ``module`` builds."""

    def __init__(self, module: Callable[[], nnx.Module], model: Model) -> None:
        def forward(params: PyTree, inputs: Any) -> tuple[jax.Array, jax.Array]:
            network = as_function(nnx.eval_shape(lambda: _Features(module())))[0]
            features = network({"network": params}, inputs, key=jax.random.key(0))
            kernel, bias = last_layer(params)
            return to_scores(features @ kernel + bias, model.multi_label), features

        self._forward = jax.jit(forward)
        self._model = model
        self._capacities = list[Capacity]()

    def of_texts(
        self, params: PyTree, texts: list[str], encode: Callable[[list[str]], Texts]
    ) -> Iterator[Outputs]:
        """Yield the outputs for ``texts``, a batch at a time."""
        size = 4096 if self._model.encoder else self._model.scored_at_once  # it sorts by length
        parts = (texts[start : start + size] for start in range(0, len(texts), size))
        return self._outputs(params, ((encode(part), np.arange(len(part))) for part in parts))

    def of_rows(self, params: PyTree, corpus: Texts, rows: np.ndarray) -> Iterator[Outputs]:
        """The same for some rows of a corpus."""
        return self._outputs(jax.device_put(params), [(corpus, rows)])

    def _outputs(
        self, params: PyTree, parts: Iterable[tuple[Texts, np.ndarray]]
    ) -> Iterator[Outputs]:
        size = self._model.scored_at_once

        def begun() -> Iterator[tuple[Any, ...]]:
            for corpus, numbers in parts:
                for start in range(0, len(numbers), size):
                    rows = numbers[start : start + size]
                    packed = pack_flat(*corpus.take(rows), self._model.width)
                    inputs = corpus.inputs(pad(packed, self._capacity(size_of(packed))))
                    yield *self._forward(params, inputs), corpus, rows

        return itertools.starmap(_checked, one_behind(begun()))

    def _capacity(self, size: Capacity) -> Capacity:
        """A shape that is compiled already, unless all are too small or far too large."""
        most = self._model.scored_at_once
        for capacity in sorted(self._capacities):
            if all(n <= room <= 4 * max(n, most) for n, room in zip(size, capacity, strict=True)):
                return capacity
        rows = min(64, most) if size.rows <= 64 else most
        self._capacities.append(Capacity(rows, *(64 * -(-5 * n // 256) for n in size[1:])))
        return self._capacities[-1]


def _checked(scores: jax.Array, features: jax.Array, corpus: Texts, rows: np.ndarray) -> Outputs:
    real = np.asarray(scores)[: len(rows)]
    if np.isnan(real).any():
        raise InputError("the model's scores are NaN, so its run had diverged: train it again")
    return Outputs(real, np.asarray(features)[: len(rows)], corpus, rows)
