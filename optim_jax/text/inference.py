"""Running a trained network on texts, in few enough shapes to compile only a few times."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from optim_jax._trees import PyTree, one_behind
from optim_jax.data.examples import MAX_TEXT_CHARACTERS
from optim_jax.errors import InputError
from optim_jax.models.ensemble import vote
from optim_jax.models.packing import Capacity, pack_flat, pad, size_of
from optim_jax.text.architecture import Model
from optim_jax.text.batches import Texts


def checked_texts(texts: Iterable[str]) -> list[str]:
    """The texts that a caller has given, as a list."""
    if isinstance(texts, str):
        raise TypeError("give a list of texts, not one text: predict([text])")
    texts = list(texts)
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"texts[{i}] is {text!r}, not a string")
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InputError(f"texts[{i}] has over {MAX_TEXT_CHARACTERS:,} characters")
    return texts


class Predictor:
    """Gives a network's scores: log-probabilities or, for any number of labels, log-odds."""

    def __init__(self, network: Callable[..., jax.Array], model: Model) -> None:
        def forward(params: PyTree, inputs: Any) -> jax.Array:
            return vote(network(params, inputs, key=jax.random.key(0)), model.multi_label)

        self.forward, self._model, self._capacities = jax.jit(forward), model, list[Capacity]()

    def scores(
        self, params: PyTree, texts: list[str], encode: Callable[[list[str]], Texts]
    ) -> Iterator[np.ndarray]:
        """Yield the scores of ``texts``, a batch at a time."""
        begun = ((self.forward(params, x), rows) for x, rows in self._batches(texts, encode))
        return itertools.starmap(_checked, one_behind(begun))

    def _batches(
        self, texts: list[str], encode: Callable[[list[str]], Texts]
    ) -> Iterator[tuple[Any, int]]:
        size = self._model.scored_at_once
        stretch = 4096 if self._model.encoder else size  # an encoder sorts them by length
        for start in range(0, len(texts), stretch):
            corpus, numbers = encode(part := texts[start : start + stretch]), np.arange(len(part))
            for rows in np.split(numbers, numbers[size::size]):
                packed = pack_flat(*corpus.take(rows), self._model.width)
                yield corpus.inputs(pad(packed, self._capacity(size_of(packed)))), len(rows)

    def _capacity(self, size: Capacity) -> Capacity:
        """A shape that is compiled already, unless all are too small or far too large."""
        most = self._model.scored_at_once
        for capacity in sorted(self._capacities):
            if all(n <= room <= 4 * max(n, most) for n, room in zip(size, capacity, strict=True)):
                return capacity
        rows = min(64, most) if size.rows <= 64 else most
        self._capacities.append(Capacity(rows, *(64 * -(-5 * n // 256) for n in size[1:])))
        return self._capacities[-1]


def _checked(scores: jax.Array, rows: int) -> np.ndarray:
    if np.isnan(real := np.asarray(scores)[:rows]).any():
        raise InputError("the model's scores are NaN, so its run had diverged: train it again")
    return real
