"""A pretrained encoder of the BERT family: loading it, and finding each token's vector."""

import dataclasses
import functools
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from optim_jax import _checks
from optim_jax._files import local_path
from optim_jax._trees import PyTree, one_behind
from optim_jax.checkpoint.arrays import checksum
from optim_jax.checkpoint.store import Store
from optim_jax.errors import InputError, MissingExtraError, log
from optim_jax.models import as_function
from optim_jax.models.bert import ACTIVATIONS, Bert, BertConfig
from optim_jax.models.encoded_cnn import Encoded
from optim_jax.models.packing import RESERVED, Packed
from optim_jax.pytorch import from_torch, load
from optim_jax.pytorch.conversion.files import read_json
from optim_jax.pytorch.tensors import to_numpy
from optim_jax.text.tokenizer import FILES, MARKS, Tokenizer, library, longest_text
from optim_jax.text.vocabulary import Corpus

_TOKENS_AT_ONCE = 1024
_FEW_TOKENS = 128  # a smaller shape, so that a single text is answered quickly
_SHORT = 64
_SAMPLE_TEXTS = 128
_SAMPLE_TOKENS = 64
_DTYPE = np.dtype(np.float16)
_SLOW_TOKENS = 20_000  # from here on, encoding takes long enough to be announced
_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
_FAMILY = ("bert", "distilbert", *_ROBERTAS)
_EXAMPLE = "sentence-transformers/all-MiniLM-L6-v2"
_MAX_LAYERS = 100
_EMBEDDINGS = {
    "embeddings.word_embeddings": "table",
    "embeddings.position_embeddings": "bert/positions",
    "embeddings.LayerNorm": "bert/norm",
}
# Each layer of a block, with its name in BERT and in DistilBERT.
_BLOCK = {
    "query": ("attention.self.query", "attention.q_lin"),
    "key": ("attention.self.key", "attention.k_lin"),
    "value": ("attention.self.value", "attention.v_lin"),
    "attention_output": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "mlp_hidden": ("intermediate.dense", "ffn.lin1"),
    "mlp_output": ("output.dense", "ffn.lin2"),
    "mlp_norm": ("output.LayerNorm", "output_layer_norm"),
}
_DISTILBERT_SETTINGS = {
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
}


def shapes_of(config: BertConfig) -> PyTree:
    """The shapes of a ``Bert``'s weights."""
    return _split(config)[1]


def power_of_two(size: int, least: int) -> int:
    return max(1 << (int(size) - 1).bit_length(), least)


def positions_in(lengths: np.ndarray) -> np.ndarray:
    """Each token's place in its text, for texts of these ``lengths`` that lie end to end."""
    starts = np.cumsum(lengths) - lengths
    return (np.arange(lengths.sum()) - np.repeat(starts, lengths)).astype(np.int32)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Encoder:
    """A ``Bert``'s sizes and weights, its table of token embeddings, and its tokenizer."""

    config: BertConfig
    params: PyTree
    table: np.ndarray
    tokenizer: Tokenizer

    def tokenize(self, texts: Sequence[str], max_tokens: int) -> Corpus:
        """Number each text's first tokens, in as many windows as the encoder needs for them."""
        return self.tokenizer.encode(texts, max_tokens, self.config.context)

    @property
    def window(self) -> int:
        """The most tokens that the encoder reads at once, not counting the marks."""
        return self.config.context - MARKS

    def positions(self, corpus: Corpus) -> np.ndarray:
        """Each token's place in its window."""
        return positions_in(np.diff(corpus.starts)) % self.config.context

    def windows(self, corpus: Corpus) -> Corpus:
        """The same tokens, with a row for each window."""
        starts = np.flatnonzero(self.positions(corpus) == 0)
        return corpus._replace(starts=np.append(starts, len(corpus.tokens)))

    def vectors(self, corpus: Corpus) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each row's number and vectors, the longest first. A row is one window."""
        groups = ((rows, *corpus.take(rows)) for rows in _groups(np.diff(corpus.starts)))
        begun = ((rows, lengths, self._encode(ids, lengths)) for rows, ids, lengths in groups)
        for rows, lengths, vectors in one_behind(begun):
            each = np.split(np.asarray(vectors), np.cumsum(lengths))
            yield from zip(rows.tolist(), each, strict=False)

    def statistics(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of a token's vector and embedding, over some of ``texts``."""
        some = texts[:: -(-len(texts) // _SAMPLE_TEXTS)]
        sample = self.tokenize(some, min(_SAMPLE_TOKENS, self.window))
        vectors = np.concatenate([own for _, own in self.vectors(sample)])
        both = vectors, self.table[sample.tokens]
        deviations = [np.sqrt(x.var(0).mean()) or np.float32(1) for x in both]
        return np.concatenate([x.mean(0) for x in both]), np.repeat(deviations, self.config.width)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A short hash of everything in the encoder."""
        trees, data = self._contents()
        return checksum(map(np.asarray, jax.tree.leaves(trees)), data)[:16]

    def save(self, store: Store) -> None:
        store.save(*self._contents())

    @classmethod
    def read(cls, store: Store) -> "Encoder":
        """Read what :meth:`save` wrote."""
        saved = store.read()
        config = BertConfig(**saved.data)
        arrays = saved.arrays
        params = saved.fill("params", shapes_of(config))
        return cls(
            config, params, arrays["table"], Tokenizer(arrays["tokenizer"].tobytes().decode())
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.config, self.params, self.table, self.tokenizer)

    def _contents(self) -> tuple[dict[str, PyTree], dict[str, Any]]:
        text = np.frombuffer(self.tokenizer.specification.encode(), np.uint8)
        trees = {"params": self.params, "table": self.table, "tokenizer": text}
        return trees, self.config._asdict()

    def _encode(self, ids: np.ndarray, lengths: np.ndarray) -> jax.Array:
        longest = _row_length(lengths.max())
        size, most = _room(longest)
        if len(ids) <= _FEW_TOKENS or len(lengths) == 1:
            size = max(_FEW_TOKENS, longest)
        texts = min(power_of_two(len(lengths), size // longest), most)
        spare = 0, size - len(ids)
        positions = np.pad(positions_in(lengths), spare, constant_values=-1)
        embeddings = self.table[np.pad(ids, spare)]
        return _compiled(self.config)(self._on_device, embeddings, positions, texts, longest)

    @functools.cached_property
    def _on_device(self) -> PyTree:
        return jax.device_put(self.params)


def _row_length(longest: int) -> int:
    """The length to which attention pads. Its cost counts for long texts, which get finer steps."""
    length = power_of_two(longest, 16)
    return 3 * length // 4 if length > _SHORT and longest <= 3 * length // 4 else length


def _room(length: int) -> tuple[int, int]:
    """The most tokens and texts in a group with such rows."""
    size = max(_TOKENS_AT_ONCE, 8 * length)
    return size, 2 * size // length if length <= _SHORT else 5 * size // (4 * length)


def _groups(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """The rows by falling length, in groups that the encoder takes at once."""
    order = np.argsort(-lengths, kind="stable")
    ends = np.cumsum(lengths[order])
    start = 0
    while start < len(order):
        size, most = _room(_row_length(lengths[order[start]]))
        room = ends[start] - lengths[order[start]] + size
        stop = max(min(int(np.searchsorted(ends, room, "right")), start + most), start + 1)
        yield order[start:stop]
        start = stop


@functools.cache
def _split(config: BertConfig) -> tuple[Callable[..., jax.Array], PyTree]:
    return as_function(nnx.eval_shape(lambda: Bert(config, rngs=nnx.Rngs(0))))[:2]


@functools.cache
def _compiled(config: BertConfig) -> Callable[..., jax.Array]:
    def encode(params: PyTree, *inputs: Any) -> jax.Array:
        return _split(config)[0](params, inputs, key=jax.random.key(0))

    return jax.jit(encode, static_argnums=(3, 4))


class EncodedCorpus:
    """Like a ``Corpus``, but a token's id is its place, since its vector depends on its text."""

    def __init__(self, source: object, encoder: Encoder, corpus: Corpus, frozen: bool) -> None:
        self._source = source
        self._encoder = encoder
        self._corpus = corpus
        self._frozen = frozen

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of ``rows`` end to end, and the rows' lengths."""
        places, lengths = self._corpus.places(rows)
        return places + RESERVED, lengths

    def table_ids(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As :meth:`take`, with the ids that the tokens have in the encoder's table."""
        return self._corpus.take(rows)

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
        positions = spread(self._positions[places], -1)
        context = self._encoder.config.context
        has_windows = bool(packed.lengths.max() > context)
        longest = context if has_windows else power_of_two(packed.lengths.max(), 64)
        return Encoded(packed, embeddings, None, positions, longest, has_windows)

    @functools.cached_property
    def _positions(self) -> np.ndarray:
        return self._encoder.positions(self._corpus)

    @functools.cached_property
    def _vectors(self) -> "_VectorFile":
        """Every text is encoded once, when the first batch is needed."""
        from rich import console, progress

        windows = self._encoder.windows(self._corpus)
        tokens = len(self._corpus.tokens)
        file = _VectorFile(tokens, self._encoder.config.width)
        if is_slow := tokens >= _SLOW_TOKENS:
            log.info("%s: encoding %s texts", self._source, f"{len(self._corpus.starts) - 1:,}")
        place = console.Console(stderr=True)
        hidden = not (is_slow and sys.stderr.isatty())
        with progress.Progress(console=place, transient=True, disable=hidden) as bar:
            task = bar.add_task("encoding", total=tokens)
            for row, vectors in self._encoder.vectors(windows):
                file.write(int(windows.starts[row]), vectors)
                bar.advance(task, len(vectors))
        return file


class _VectorFile:
    """A matrix in a file that has no name, and so is gone however the process ends."""

    def __init__(self, rows: int, width: int) -> None:
        self._width = width
        self._row_bytes = width * _DTYPE.itemsize
        folder = tempfile.gettempdir()
        size = rows * self._row_bytes
        free = shutil.disk_usage(folder).free
        if size > free:
            raise InputError(
                f"the encoder's vectors need {size / 1e9:.1f} GB in {folder}, which has "
                f"{free / 1e9:.1f} GB free. Set TMPDIR to another folder, or lower --max-tokens"
            )
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def write(self, start: int, rows: np.ndarray) -> None:
        self._file.seek(start * self._row_bytes)
        self._file.write(rows.astype(_DTYPE).tobytes())

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Each run of neighbouring ``rows`` takes one read."""
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        parts = []
        with self._lock:
            for run in filter(len, runs):
                self._file.seek(int(run[0]) * self._row_bytes)
                parts.append(self._file.read(len(run) * self._row_bytes))
        return np.frombuffer(b"".join(parts), _DTYPE).reshape(-1, self._width)


def load_encoder(name: str) -> Encoder:
    """Load the encoder in the folder ``name`` or, if there is none, the hub's of that name."""
    library()  # a missing extra shows before any download
    folder = local_path(name)
    is_local = folder.exists() or name.startswith((".", "~", os.sep))
    if not is_local:
        folder = _download(name, "config.json")
    if not (folder / "config.json").is_file():
        raise InputError(
            f"the encoder {name} is not a folder with a config.json. Give the folder that "
            f"save_pretrained wrote, or a name on Hugging Face such as {_EXAMPLE}"
        )
    try:
        settings = read_json(folder / "config.json")
        config = _config(settings)  # another architecture is refused before its weights come
        if not is_local:
            weights = "model*.safetensors", "model.safetensors.index.json"
            folder = _download(name, *FILES, *weights)
            if not any(folder.glob("*.safetensors")):
                folder = _download(name, "pytorch_model*.bin", "pytorch_model.bin.index.json")
        table, params = _converted(load(folder), settings, config)
        tokenizer = Tokenizer.of_model(folder)
        if tokenizer.size > len(table):
            raise ValueError(f"its tokenizer has {tokenizer.size} tokens, its weights {len(table)}")
        context = min(longest_text(folder) or config.context, config.context)
        params["positions"] = jax.tree.map(lambda x: x[:context], params["positions"])
        return Encoder(config._replace(context=context), params, table, tokenizer)
    except (ValueError, ImportError) as error:
        raise InputError(f"cannot use the encoder {name}: {error}") from error


def _download(name: str, *patterns: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise MissingExtraError.naming("An encoder", "encoder") from None
    try:
        return Path(str(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns))))
    except Exception as error:  # the hub's client and its HTTP library raise many types
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"{name} is not a folder here, and could not be downloaded from Hugging Face "
            f"({cause}). Check the name and the connection, or give a folder that has the model"
        ) from error


def _config(settings: Mapping[str, Any]) -> BertConfig:
    kind = settings.get("model_type", "bert")
    if kind not in _FAMILY:
        raise ValueError(
            f"its architecture is {kind}, and only {', '.join(_FAMILY)} can be read. Try {_EXAMPLE}"
        )
    usual = {"position_embedding_type": "absolute", "is_decoder": False, "auto_map": None}
    for key, value in usual.items():
        if (settings.get(key) or value) != value:
            raise ValueError(f"its architecture is not plain {kind}: {key} is {settings[key]}")
    if kind == "distilbert":
        settings = {_DISTILBERT_SETTINGS.get(key, key): x for key, x in settings.items()}
    names = "max_position_embeddings num_hidden_layers num_attention_heads hidden_size"
    sizes = {key: settings.get(key) for key in (*names.split(), "intermediate_size")}
    if odd := [key for key, size in sizes.items() if not isinstance(size, int) or size < 1]:
        raise ValueError(f"its config.json needs a positive whole number for {odd[0]}")
    context, layers, heads, width, hidden = (settings[key] for key in sizes)
    if layers > _MAX_LAYERS:
        raise ValueError(f"it has {layers:,} layers, and the limit is {_MAX_LAYERS}")
    if width % heads:
        raise ValueError(f"its width of {width} is not a multiple of its {heads} heads")
    activation = str(settings.get("hidden_act", "gelu"))
    if activation not in ACTIVATIONS:
        raise ValueError(f"its activation is {activation}, not one of {', '.join(ACTIVATIONS)}")
    epsilon = settings.get("layer_norm_eps", 1e-12)
    _checks.positive(layer_norm_eps=epsilon)
    context -= _first_position(settings)
    return BertConfig(context, layers, heads, width, hidden, activation, epsilon)


def _first_position(settings: Mapping[str, Any]) -> int:
    """RoBERTa numbers a text's positions from after the id of its padding."""
    return settings.get("pad_token_id", 1) + 1 if settings.get("model_type") in _ROBERTAS else 0


def _converted(
    saved: Mapping[str, Any], settings: Mapping[str, Any], config: BertConfig
) -> tuple[np.ndarray, Any]:
    """The table of token embeddings, and the weights of a ``Bert``."""
    is_distilled = settings.get("model_type") == "distilbert"
    blocks = "transformer.layer" if is_distilled else "encoder.layer"
    weights = _encoder_part(saved, blocks)
    rename = _EMBEDDINGS | {
        f"{blocks}.*.{theirs[is_distilled]}": f"bert/blocks/*/{ours}"
        for ours, theirs in _BLOCK.items()
    }
    # A single text has only the first token type, whose vector therefore joins the positions'.
    types = weights.pop("embeddings.token_type_embeddings.weight", [0])
    key = "embeddings.position_embeddings.weight"
    if key in weights:
        own = to_numpy(weights[key]).astype(np.float32)[_first_position(settings) :]
        weights[key] = own + to_numpy(types)[0]
    rows = len(weights["embeddings.word_embeddings.weight"])
    table = {"embedding": jax.ShapeDtypeStruct((rows, config.width), np.float32)}
    like = {"table": table, "bert": shapes_of(config)}
    params = jax.device_get(from_torch(weights, params=like, rename=rename).params)
    return params["table"]["embedding"], params["bert"]


def _encoder_part(saved: Mapping[str, Any], blocks: str) -> dict[str, Any]:
    """The encoder's tensors by their plain names, without a pooler or the layers of a task."""
    table = "embeddings.word_embeddings.weight"
    prefix = next((x.removesuffix(table) for x in saved if x.endswith(table)), None)
    if prefix is None:
        raise ValueError(f"its weights have no {table}")
    weights = {}
    for full, tensor in saved.items():
        name = full.removeprefix(prefix).replace(".gamma", ".weight").replace(".beta", ".bias")
        if name.startswith(("embeddings.", blocks)) and not name.endswith("_ids"):
            weights[name] = tensor
    return weights
