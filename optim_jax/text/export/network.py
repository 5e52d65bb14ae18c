"""A classifier as an ONNX graph, from padded token ids to probabilities.

As in training, the texts lie end to end, so that padding costs nothing. The graph cuts them at the
model's limit and divides them into the encoder's windows, which leaves nothing to the caller.
"""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optim_jax.errors import InputError
from optim_jax.models.packing import END, RESERVED, UNKNOWN
from optim_jax.text.classifier import Classifier
from optim_jax.text.confidence.declining import FOREIGN, SHARPNESS
from optim_jax.text.confidence.wording import SEEN, UNSEEN
from optim_jax.text.export import words
from optim_jax.text.export.graph import Graph, Value
from optim_jax.text.predictor import last_layer, members_of
from optim_jax.text.tokenizer import MARKS
from optim_jax.text.vocabulary import PIECE_LETTERS, PIECE_SIZES, PIECES_PER_WORD, Speller

_MOST_BYTES = 2**31 - 2**24  # that ONNX keeps in one file
_ACTIVATIONS: dict[str, Callable[[Graph, Value], Value]] = {
    "gelu": lambda g, x: g("Gelu", x),
    "gelu_new": lambda g, x: g("Gelu", x, approximate="tanh"),
    "gelu_pytorch_tanh": lambda g, x: g("Gelu", x, approximate="tanh"),
    "relu": lambda g, x: g("Relu", x),
    "silu": lambda g, x: x * g("Sigmoid", x),
}


class _Rows:
    """Rows of these ``lengths`` that lie end to end.

    ``owners`` and ``positions`` have each token's row and its place there. ``mask`` flags the cells
    of a padded matrix that hold a token.
    """

    def __init__(self, lengths: Value) -> None:
        g = lengths.graph
        self.lengths = lengths
        self.starts = lengths.cumsum(exclusive=True)
        self.size = lengths.sum(0)
        self.tokens = g.range(self.size)
        longest = lengths.max()
        self._columns = g.range(longest)
        self.mask = self._columns < lengths.expand(1)
        self.cells = g.range(g("Size", self.mask)).compress(self.mask)
        self.owners = self.cells / longest
        self.positions = self.cells - self.owners * longest

    def padded(self, counts: Value | None = None) -> Value:
        """A matrix of the numbers of each row's first tokens, filled up with the last of them."""
        last = (self.lengths if counts is None else counts).expand(1) - 1
        return self.starts.expand(1) + last.graph("Min", self._columns, last)

    def total(self, values: Value) -> Value:
        """For each row, the sum of its tokens' ``values``, which are vectors."""
        return (values[self.padded()] * self.mask.astype("f4").expand(2)).sum(1)

    def runs(self, is_first: Value) -> tuple[Value, Value]:
        """The starts and the lengths of the runs of tokens that begin where flagged."""
        g = is_first.graph
        starts = self.tokens.compress(is_first)
        ends = g("Concat", g("Slice", starts, [1], [2**62]), self.size.expand(0), axis=0)
        return starts, ends - starts


def converted(classifier: Classifier, int8: bool) -> tuple[bytes, dict[str, Any]]:
    """The contents of ``model.onnx``, and the specification of its tokenizer."""
    g = Graph(int8)
    ids = g.input("input_ids", "texts", "tokens")
    mask = g.input("attention_mask", "texts", "tokens")
    params = jax.device_get(classifier.params)
    read = _read_words if classifier.encoder is None else _read_with_encoder
    tokenizer, rows, own, features = read(
        classifier, params, _Rows(mask.sum(1)), ids.compress(mask > 0)
    )
    kernel, bias = map(np.asarray, last_layer(params))
    logits = g("Gemm", features, kernel, bias)
    (scale, shift) = classifier.calibration
    squash = "Sigmoid" if classifier.model.multi_label else "Softmax"
    shape = "texts", len(classifier.labels)
    outputs: dict[str, Any] = {"probabilities": (g(squash, logits * scale + shift), shape)}
    outputs["percentiles"] = _percentiles(classifier, logits, features, rows, own), ["texts"]
    if g.size > _MOST_BYTES:
        raise InputError(f"the model has {g.size / 1e9:.1f} GB, too much for ONNX. Try --int8")
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}  # type: ignore[dict-item]
    return g.serialized(outputs), tokenizer | {"padding": padding, "truncation": None}


def _in_windows(rows: _Rows, most: int, window: int) -> tuple[_Rows, Value, Value]:
    """Cut the rows after ``most`` tokens, and put marks around each ``window`` of the rest.

    Returns the new rows, and for each of their tokens its old number and its place in its window.
    """
    g = rows.lengths.graph
    kept = g("Min", rows.lengths - MARKS, most)
    new = _Rows(kept + g("Max", (kept + (window - 1)) / window, 1) * MARKS)
    number = new.positions / (window + MARKS)
    places = new.positions - number * (window + MARKS)
    is_last = g("Or", places > window, new.positions >= new.lengths[new.owners] - 1)
    old = g.where(is_last, rows.lengths[new.owners] - 1, number * window + places)
    return new, rows.starts[new.owners] + g.where(places > 0, old, 0), places


def _read_words(
    classifier: Classifier, params: Any, rows: _Rows, ids: Value
) -> tuple[dict[str, Any], _Rows, Value, Value]:
    """The tokenizer, the rows of words, their ids in the vocabulary, and the texts' features."""
    g = ids.graph
    table = params["embed"]["embedding"].copy()
    table[: END + 1] = 0
    most = classifier.max_tokens
    if classifier.pieces:
        tokenizer, tokens = words.by_letters(classifier.vocabulary.words, classifier.pieces)
        rows, ids, vectors = _spelled(classifier, table, tokens, rows, ids)
    else:
        tokenizer = words.by_words(classifier.vocabulary.words)
        rows, places, _ = _in_windows(rows, most, most)
        ids = ids[places]
        vectors = g.lookup(table, ids)
    vectors = _with_zero_row(vectors)
    size = classifier.model.embedding
    features = []
    for i, (project, conv, hidden) in enumerate(_members(params)):
        own = g("Slice", vectors, [i * size], [(i + 1) * size], [1])
        pooled = g("Tanh", _pooled(g("Tanh", g.linear(own, **project)), rows, **conv))
        features.append(g("Tanh", g.linear(pooled, **hidden)))
    return tokenizer, rows, ids, g("Concat", *features, axis=1)


def _spelled(
    classifier: Classifier, table: np.ndarray, tokens: list[str], rows: _Rows, ids: Value
) -> tuple[_Rows, Value, Value]:
    """Join letters to words. Returns their rows, their ids in the vocabulary and their vectors."""
    g = ids.graph
    goes_on = np.array([False] * RESERVED + [x.startswith(words.GOES_ON) for x in tokens])
    is_first = g("Gather", ~goes_on, ids)
    starts, lengths = rows.runs(is_first)
    counts = rows.total(is_first.astype("f4").expand(1)).reshape(-1).astype("i8")
    rows, places, _ = _in_windows(_Rows(counts), classifier.max_tokens, classifier.max_tokens)
    starts = starts[places]
    lengths = lengths[places]
    is_spelled = lengths > 1
    whole = g.where(is_spelled, UNKNOWN, ids[starts])

    # A word that is one token has its pieces' vectors added here, once.
    spelling = Speller(classifier.vocabulary, classifier.pieces).spellings(tokens)
    spelling = spelling[: len(tokens) + RESERVED - goes_on.sum()]
    scales = np.maximum((spelling[:, 1:] > 0).sum(1, keepdims=True), 1) ** -0.5
    vectors = table[spelling[:, 0]] + scales * sum(table[column] for column in spelling.T[1:])

    # The first mark goes with the spelled words. It has no pieces, and so serves for all others.
    is_chosen = g("Or", is_spelled, rows.tokens < 1)
    chosen = starts.compress(is_chosen), lengths.compress(is_chosen)
    found = _pieces(classifier, tokens, ids, *chosen)
    own = np.concatenate([table[:1], table[len(classifier.vocabulary) :]])
    count = g("Max", (found > 0).astype("f4").sum(1), 1.0).expand(1)
    added = g.lookup(own, found).sum(1) / g("Sqrt", count)
    added = added[g.where(is_spelled, is_spelled.astype("i8").cumsum(), 0)]
    return rows, g("Gather", spelling[:, 0], whole), g.lookup(vectors, whole) + added


def _pieces(
    classifier: Classifier, tokens: list[str], ids: Value, starts: Value, lengths: Value
) -> Value:
    """For each spelled word, the numbers from 1 of its first known pieces, and then zeros.

    A piece is looked up as a number whose digits are its letters.
    """
    g = ids.graph
    digits = {x: i for i, x in enumerate(sorted(set("".join(classifier.pieces) + "<>")), 2)}
    base = len(digits) + 2
    of_token = [1] * RESERVED + [digits.get(x.removeprefix(words.GOES_ON), 1) for x in tokens]
    columns = g.constant(np.arange(-1, PIECE_LETTERS + 1))
    lengths = g("Min", lengths, PIECE_LETTERS).expand(1)
    places = starts.expand(1) + g("Min", g("Max", columns, 0), lengths - 1)
    after = g.where(columns > lengths, 0, digits[">"])
    letters = g.where(columns < lengths, g("Gather", of_token, ids[places]), after)
    letters = g.where(columns < 0, digits["<"], letters)

    def number(piece: Any) -> Any:
        value, *rest = piece
        for digit in rest:
            value = value * base + digit
        return value

    def shifted(i: int, size: int) -> Value:
        return g("Slice", letters, [i], [PIECE_LETTERS + 3 - size + i], [1])

    keys = [number([shifted(i, size) for i in range(size)]) for size in PIECE_SIZES]
    found = g(
        "LabelEncoder",
        g("Concat", *keys, axis=1),
        domain="ai.onnx.ml",
        keys_int64s=[number([digits[x] for x in piece]) for piece in classifier.pieces],
        values_int64s=list(range(1, len(classifier.pieces) + 1)),
        default_int64=0,
    )
    ranks = (found > 0).astype("i8").cumsum(1).expand(2)
    return (found.expand(2) * g("Equal", ranks, np.arange(PIECES_PER_WORD) + 1).astype("i8")).sum(1)


def _read_with_encoder(
    classifier: Classifier, params: Any, rows: _Rows, ids: Value
) -> tuple[dict[str, Any], _Rows, Value, Value]:
    """As :func:`_read_words`."""
    g = ids.graph
    encoder = classifier.trained_encoder()
    config = encoder.config
    weights = jax.device_get(encoder.params)
    rows, places, positions = _in_windows(rows, classifier.max_tokens, encoder.window)
    ids = ids[places]
    windows = _Rows(rows.runs(positions < 1)[1])

    def normalized(x: Value, norm: dict[str, Any]) -> Value:
        return g("LayerNormalization", x, norm["scale"], norm["bias"], epsilon=config.epsilon)

    embeddings = g.lookup(encoder.table, ids)
    x = embeddings + g("Gather", weights["positions"]["embedding"], positions)
    x = normalized(x, weights["norm"])
    cells = windows.padded()
    barrier = g.where(windows.mask, 0.0, -1e30).expand(1, 2)
    size = config.width // config.heads
    for _, block in sorted(weights["blocks"].items()):
        query, key, value = (
            g.linear(x, **block[name])[cells].reshape(0, 0, config.heads, size)
            for name in ("query", "key", "value")
        )
        scores = g("Transpose", query, perm=[0, 2, 1, 3]) @ g("Transpose", key, perm=[0, 2, 3, 1])
        mixed = g("Softmax", scores * size**-0.5 + barrier) @ g(
            "Transpose", value, perm=[0, 2, 1, 3]
        )
        mixed = g("Transpose", mixed, perm=[0, 2, 1, 3]).reshape(-1, config.width)[windows.cells]
        x = normalized(x + g.linear(mixed, **block["attention_output"]), block["attention_norm"])
        inner = _ACTIVATIONS[config.activation](g, g.linear(x, **block["mlp_hidden"]))
        x = normalized(x + g.linear(inner, **block["mlp_output"]), block["mlp_norm"])
    if not classifier.model.fine_tune:
        x = x.astype("f2").astype("f4")  # as a frozen encoder's vectors are stored

    usual = params["standardize"]
    tokens = (g("Concat", x, embeddings, axis=1) - usual["mean"]) / usual["deviation"]
    mean = rows.total(tokens) / rows.lengths.astype("f4").expand(1)
    tokens = _with_zero_row(tokens)
    gelu = _ACTIVATIONS["gelu_new"]
    features = []
    for project, conv, hidden in _members(params):
        pooled = gelu(g, _pooled(gelu(g, g.linear(tokens, **project)), rows, **conv))
        features.append(gelu(g, g.linear(g("Concat", pooled, mean, axis=1), **hidden)))
    return json.loads(encoder.tokenizer.specification), rows, ids, g("Concat", *features, axis=1)


def _members(params: Any) -> list[tuple[Any, ...]]:
    return list(zip(*(members_of(params[x]) for x in ("project", "conv", "hidden")), strict=True))


def _with_zero_row(tokens: Value) -> Value:
    """That last row fills a text that is shorter than the convolution."""
    return tokens.graph("Pad", tokens, [0, 0, 1, 0])


def _pooled(tokens: Value, rows: _Rows, kernel: np.ndarray, bias: np.ndarray) -> Value:
    """The convolution, and each filter's highest score in each row."""
    g = tokens.graph
    (width, size, filters) = kernel.shape
    offsets = np.arange(width)
    is_inside = (rows.positions.expand(1) + offsets) < rows.lengths[rows.owners].expand(1)
    windows = tokens[g.where(is_inside, rows.tokens.expand(1) + offsets, rows.size)]
    scores = g.linear(windows.reshape(-1, width * size), kernel.reshape(-1, filters), bias)
    return scores[rows.padded(g("Max", rows.lengths - (width - 1), 1))].max(1)


def _percentiles(
    classifier: Classifier, logits: Value, features: Value, rows: _Rows, ids: Value
) -> Value:
    """As ``Classifier.percentiles``, or 1 from a model that cannot decline."""
    g = logits.graph
    ranking = classifier.ranking
    if ranking is None:
        return (rows.lengths > 0).astype("f4")
    if classifier.model.multi_label:
        scores = g("Neg", g("Softplus", g("Concat", logits, g("Neg", logits), axis=1)))
    else:
        scores = g("LogSoftmax", logits)
    entropy = g("Neg", (g("Exp", scores) * scores).sum(1))

    metric = classifier.metric
    x = (features - metric.centre) / metric.unit
    along = x @ metric.axes
    nearest = g("Neg", g("Neg", x @ metric.slopes + metric.offsets).max(1))
    distance = g("Log", g("Max", (x * x).sum(1) - (along * along).sum(1) + nearest, 0.0) + 1.0)

    reader = classifier.reader
    support = rows.total(g("Gather", reader.evidence, g("Gather", reader.slots, ids)))
    fit = (g("Softmax", logits * SHARPNESS) * support).sum(1)
    misfit = g("Neg", fit) / g("Sqrt", rows.lengths.astype("f4"))

    kinds = g("Gather", reader.kinds, ids).astype("i8").expand(1)
    seen, known = (rows.total((kinds >= x).astype("f4")).reshape(-1) for x in (SEEN, UNSEEN))
    unseen = g("Sub", 1.0, seen / g("Max", known, 1.0))
    foreign = g.where(unseen >= ranking.foreign, unseen * float(FOREIGN), 0.0)
    first, second, third = ranking.weights
    doubts = entropy * first + distance * second + misfit * third + foreign
    less_sure = (doubts.expand(1) < ranking.doubts).astype("f4").sum(1)
    return less_sure / (len(ranking.doubts) + 1.0)
