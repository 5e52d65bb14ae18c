"""Texts as an ``EncodedCNN`` reads them. A frozen encoder's vectors wait in a temporary file."""

import functools
import shutil
import sys
import tempfile
import threading
import weakref

import numpy as np

from optim_jax.errors import InputError, log
from optim_jax.models.encoded_cnn import Encoded
from optim_jax.models.packing import RESERVED, Packed
from optim_jax.text.encoder import Encoder, positions_in, power_of_two
from optim_jax.text.vocabulary import Corpus

_DTYPE = np.dtype(np.float16)
_SLOW_TOKENS = 20_000  # from here on, encoding takes long enough to be announced


class EncodedCorpus:
    """Like a ``Corpus``, but a token's id is its place, since its vector depends on its text."""

    def __init__(self, source: object, encoder: Encoder, corpus: Corpus, frozen: bool) -> None:
        self._source, self._encoder, self._corpus, self._frozen = source, encoder, corpus, frozen

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of ``rows`` end to end, and the rows' lengths."""
        places, lengths = self._corpus.places(rows)
        return places + RESERVED, lengths

    def inputs(self, packed: Packed) -> Encoded:
        """What the network takes for a batch of these ids."""
        is_token = packed.words >= RESERVED
        places = packed.words[is_token] - RESERVED

        def spread(values: np.ndarray, fill: int = 0) -> np.ndarray:
            result = np.full((len(is_token), *values.shape[1:]), fill, values.dtype)
            result[is_token] = values
            return result

        embeddings = spread(self._encoder.table[self._corpus.tokens[places]])
        if self._frozen:
            return Encoded(packed, embeddings, vectors=spread(self._vectors.read(places)))
        positions, longest = self._positions[places], power_of_two(packed.lengths.max(), 64)
        return Encoded(packed, embeddings, positions=spread(positions, -1), longest=longest)

    @functools.cached_property
    def _positions(self) -> np.ndarray:
        return positions_in(np.diff(self._corpus.starts))

    @functools.cached_property
    def _vectors(self) -> "_VectorFile":
        """Every text is encoded once, when the first batch is needed."""
        from rich import console, progress

        starts, tokens = self._corpus.starts, len(self._corpus.tokens)
        file = _VectorFile(tokens, self._encoder.config.width)
        if is_slow := tokens >= _SLOW_TOKENS:
            log.info("%s: encoding %s texts", self._source, f"{len(starts) - 1:,}")
        place, hidden = console.Console(stderr=True), not (is_slow and sys.stderr.isatty())
        with progress.Progress(console=place, transient=True, disable=hidden) as bar:
            task = bar.add_task("encoding", total=tokens)
            for row, vectors in self._encoder.vectors(self._corpus):
                file.write(int(starts[row]), vectors)
                bar.advance(task, len(vectors))
        return file


class _VectorFile:
    """A matrix in a file that has no name, and so is gone however the process ends."""

    def __init__(self, rows: int, width: int) -> None:
        self._width, self._row_bytes = width, width * _DTYPE.itemsize
        folder, size = tempfile.gettempdir(), rows * self._row_bytes
        if size > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"the encoder's vectors need {size / 1e9:.1f} GB in {folder}, which has "
                f"{free / 1e9:.1f} GB free. Set TMPDIR to another folder, or lower --max-tokens"
            )
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, start: int, rows: np.ndarray) -> None:
        self._file.seek(start * self._row_bytes)
        self._file.write(rows.astype(_DTYPE).tobytes())

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Each run of neighbouring ``rows`` takes one read."""
        runs, parts = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1), []
        with self._lock:
            for run in filter(len, runs):
                self._file.seek(int(run[0]) * self._row_bytes)
                parts.append(self._file.read(len(run) * self._row_bytes))
        return np.frombuffer(b"".join(parts), _DTYPE).reshape(-1, self._width)
