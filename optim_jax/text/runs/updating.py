"""Teaching a trained model new labels or more rows in seconds, without its earlier rows.

Only the last layer's columns for the labels of the new rows change. They are fitted to those rows,
and to features drawn from the model's clusters, on which it must go on answering as it did.
"""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.data.examples import Example
from optim_jax.data.labels import label_ids
from optim_jax.data.reading import read_labelled
from optim_jax.data.splits import BLANK, all_labels
from optim_jax.data.tables import FileOptions, Labelling
from optim_jax.errors import InputError, log
from optim_jax.models.packing import UNKNOWN
from optim_jax.quasi_newton.minimize import minimize
from optim_jax.text import saves
from optim_jax.text.classifier import Classifier
from optim_jax.text.confidence.calibration import log_sum
from optim_jax.text.confidence.clusters import groups_of
from optim_jax.text.predictor import last_layer, members_of
from optim_jax.text.runs import trained_rows
from optim_jax.text.runs.fit import save_alone
from optim_jax.text.runs.origin import origin_of
from optim_jax.text.runs.task import first_thresholds
from optim_jax.text.scoring import is_right
from optim_jax.text.thresholds import flags_of
from optim_jax.text.vocabulary import Vocabulary, frequent_words

_PENALTY = 0.03  # on the change of a column, in units of the variance within a cluster
_ITERATIONS = 100
_LEARNT = 0.7  # the share of the new rows that should be right afterwards
_NEVER = -1e4  # the score of what cannot be


class _Rows(NamedTuple):
    """Centred features, their scores before the update, and the probabilities to learn.

    For a single label, a last column stands for all the labels that do not change.
    """

    features: np.ndarray
    scores: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def update_folder(
    run: Path, path: Path, options: FileOptions, given: Collection[str], out: Path
) -> tuple[Classifier, list[str], int]:
    """Write the model in ``run``, updated with a file, into ``out``.

    Returns it, with the labels that are new and the number of rows.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} is in use: choose a new folder")
    before = Classifier.load(run)
    origin = origin_of(run)
    options = origin.options_for(path, options, given)
    labelling = Labelling(before.model.multi_label)
    rows, used = read_labelled(path, options, set(before.labels), labelling, origin.files)
    labels = all_labels(path, rows, labelling, BLANK._replace(labels=before.labels))
    classifier = updated(before, path, rows, labels)
    memory = trained_rows.read(saves.folder_in_use(run), origin.fingerprint)
    file = trained_rows.file_of(str(path.absolute()), options, used, labelling)
    save_alone(
        out, classifier, origin.as_data(), trained_rows.with_rows(memory, labels, rows, [file])
    )
    return classifier, sorted(set(labels) - set(before.labels)), len(rows)


def updated(
    before: Classifier, source: object, rows: list[Example], labels: list[str]
) -> Classifier:
    """The classifier after it has learnt ``rows``. ``labels`` are theirs and its own."""
    if before.clusters is None or before.wording is None:
        raise InputError(
            "this model has no record of where its labels lie, and so cannot be updated. Add one "
            "with train --out RUN --resume, or go on from it with --init-from"
        )
    ids = label_ids(source, rows, labels)
    if not (ids >= 0).any():
        raise InputError(f"no row of {source} has a label")
    columns = {label: i for i, label in enumerate(before.labels)}
    places = np.array([columns.get(label, -1) for label in labels])
    texts = [row.text for row in rows]
    classifier = _with_labels(_with_words(before, texts), labels, places)
    batches = list(classifier.outputs(texts))
    features = np.concatenate([x.features for x in batches])
    weights = np.array([row.weight for row in rows], np.float32)
    params = _refitted(classifier, places < 0, features, ids, weights / (weights.mean() or 1))
    groups = groups_of(ids, len(labels))
    clusters = before.clusters.joined(np.append(places, len(columns)), features, groups)
    parts = zip(*(x.corpus.table_ids(x.rows) for x in batches), strict=True)
    tokens, lengths = map(np.concatenate, parts)
    wording = before.wording.joined(places, classifier.wording_of(tokens, lengths, ids))
    classifier = classifier.changed(params=params, clusters=clusters, wording=wording)
    _warn_unless_learnt(classifier, features, ids)
    return classifier


def _warn_unless_learnt(classifier: Classifier, features: np.ndarray, ids: np.ndarray) -> None:
    kernel, bias = map(np.asarray, last_layer(classifier.params))
    scores = classifier.calibration.applied(features @ kernel + bias, classifier.model.multi_label)
    share = is_right(classifier, scores, ids).mean()
    if share < _LEARNT:
        log.warning(
            "the model gets only %.0f%% of the new rows right, as its last layer cannot tell them "
            "from its earlier ones. To train all layers, use --init-from",
            100 * share,
        )


def _with_words(classifier: Classifier, texts: list[str]) -> Classifier:
    """A new word is the unknown word with a random difference, by which it can be told apart."""
    if classifier.encoder is not None:
        return classifier
    known = classifier.vocabulary
    words = [word for word in frequent_words(texts, classifier.max_tokens) if word not in known.ids]
    table = np.asarray(classifier.params["embed"]["embedding"])
    noise = np.random.default_rng(0).standard_normal((len(words), table.shape[1]), np.float32)
    new = table[UNKNOWN] + table[: len(known)].std() * noise
    table = np.concatenate([table[: len(known)], new, table[len(known) :]])
    params = classifier.params | {"embed": {"embedding": table}}
    vocabulary = Vocabulary(known.words + words)
    return dataclasses.replace(classifier, vocabulary=vocabulary, params=params)


def _with_labels(classifier: Classifier, labels: list[str], places: np.ndarray) -> Classifier:
    """A new label, whose place is -1, starts with the mean of the others' weights."""

    def widened(x: Any) -> np.ndarray:
        x = np.asarray(x)
        return np.concatenate([x, x.mean(-1, keepdims=True)], -1)[..., places]

    params = classifier.params | {"output": jax.tree.map(widened, classifier.params["output"])}
    thresholds = first_thresholds(labels, classifier) if classifier.model.multi_label else []
    return dataclasses.replace(classifier, labels=labels, params=params, thresholds=thresholds)


def _refitted(
    classifier: Classifier,
    is_new: np.ndarray,
    features: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
) -> PyTree:
    """The weights after the fit. It works on calibrated scores, which it so keeps honest."""
    assert classifier.clusters is not None
    multi_label = classifier.model.multi_label
    (scale, shift) = classifier.calibration
    kernel, bias = map(np.asarray, last_layer(classifier.params))
    flags = flags_of(ids, len(is_new))
    changes = flags.any(0) | is_new
    centre = classifier.metric.centre

    def scores_of(x: np.ndarray) -> np.ndarray:
        scores = scale * (x @ kernel + bias) + shift
        if multi_label:
            return scores[:, changes]
        return np.column_stack([scores[:, changes], log_sum(np.where(changes, _NEVER, scores))])

    drawn, counts = classifier.clusters.draw()
    scores = scores_of(drawn)
    as_before = scores.copy()
    as_before[:, np.flatnonzero(is_new[changes])] = _NEVER
    targets = flags[:, changes].astype(np.float32)
    if multi_label:
        kept = np.asarray(jax.nn.sigmoid(as_before))
    else:
        kept = np.exp(as_before - log_sum(as_before)[:, None])
        targets = np.pad(targets / targets.sum(1, keepdims=True), [(0, 0), (0, 1)])
    new = _Rows(features - centre, scores_of(features), targets, weights)
    old = _Rows(drawn - centre, scores, kept, counts)
    rows = _Rows(*map(np.concatenate, zip(new, old, strict=True)))
    start = np.zeros((len(centre), changes.sum()), "f4"), np.zeros(changes.sum(), "f4")
    penalty = _PENALTY * classifier.clusters.variance
    found = minimize(
        _loss, start, args=(rows, penalty, multi_label), max_iter=_ITERATIONS, tolerance_grad=0
    )
    slopes, offsets = (np.asarray(x) / scale for x in found.x)

    output = jax.tree.map(np.array, classifier.params["output"])
    layers = members_of(output)
    for layer, own in zip(layers, np.split(slopes, len(layers)), strict=True):
        layer["kernel"][:, changes] += len(layers) * own
        layer["bias"][changes] += offsets - centre @ slopes
    return classifier.params | {"output": output}


def _loss(
    change: tuple[jax.Array, jax.Array], rows: _Rows, penalty: float, multi_label: bool
) -> jax.Array:
    slopes, offsets = change
    scores = jnp.asarray(rows.scores).at[:, : len(offsets)].add(rows.features @ slopes + offsets)
    if multi_label:
        losses = jax.nn.softplus(scores) - rows.targets * scores
    else:
        losses = -rows.targets * jax.nn.log_softmax(scores)
    return rows.weights @ losses.sum(1) + penalty / 2 * jnp.sum(slopes**2)
