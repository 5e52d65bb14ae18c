"""A classifier's starting weights: random ones, with what is known already laid over."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.models.encoded_cnn import fine_tuned
from optim_jax.models.packing import END
from optim_jax.text.classifier import Classifier
from optim_jax.text.encoder import Encoder

_LAYERS = ("project", "conv", "hidden", "output")


def random_weights(classifier: Classifier, seed: int) -> PyTree:
    """Weights as the network draws them, but from NumPy, which needs seconds less to start."""
    rng, shapes, params = np.random.default_rng(seed), classifier.shapes, {}
    if "embed" in shapes:
        table = rng.standard_normal(shapes["embed"]["embedding"].shape, np.float32)
        table *= classifier.model.embedding_scale
        table[: END + 1] = 0
        params["embed"] = {"embedding": table}

    def draw(layer: dict[str, jax.ShapeDtypeStruct]) -> dict[str, np.ndarray]:
        bound = math.prod(layer["kernel"].shape[:-1]) ** -0.5
        return jax.tree.map(lambda x: rng.uniform(-bound, bound, x.shape).astype("f4"), layer)

    layers = {name: shapes[name] for name in _LAYERS}
    return params | jax.tree.map(draw, layers, is_leaf=lambda node: "kernel" in node)


def set_base_rates(params: PyTree, ids: np.ndarray) -> None:
    """Start each label's log-odds at its share of the rows, whose label ids are ``ids``."""
    for bias in (x for x in jax.tree.leaves(params["output"]) if x.ndim == 1):
        counts = np.bincount(ids[ids >= 0], minlength=len(bias))
        bias[:] = np.log((counts + 1) / (len(ids) - counts + 1))


def add_encoder(params: PyTree, classifier: Classifier, texts: Sequence[str]) -> None:
    """Add the weights that come from the encoder, among them its statistics on ``texts``."""
    assert classifier.encoder is not None
    mean, deviation = classifier.encoder.statistics(texts)
    params["standardize"] = {"mean": mean, "deviation": deviation}
    if classifier.model.fine_tune:
        params["pretrained"] = jax.device_get(classifier.encoder.params)
        params["changes"] = jax.tree.map(np.zeros_like, params["pretrained"])


def encoder_of(classifier: Classifier) -> Encoder:
    """A trained classifier's encoder, with all that fine-tuning has changed in it."""
    assert classifier.encoder is not None
    if not classifier.model.fine_tune:
        return classifier.encoder
    own = jax.device_get(classifier.params)
    params = fine_tuned(own["pretrained"], own["changes"], classifier.model.encoder_rate)
    return dataclasses.replace(classifier.encoder, params=params)


def copy_vectors(params: PyTree, vectors: Mapping[int, np.ndarray]) -> None:
    """Copy word vectors into the table. Every member of an ensemble gets the same ones."""
    for row, vector in vectors.items():
        table = params["embed"]["embedding"]
        table[row] = np.resize(vector, table.shape[1])


def copy_weights(params: PyTree, classifier: Classifier, earlier: Classifier) -> None:
    """Copy in the weights of a model whose words and pieces are the first of the classifier's."""
    old = jax.device_get(earlier.params)
    params |= {name: old[name] for name in (*_LAYERS[:-1], "standardize") if name in old}
    if "embed" in old:
        table, old_table = params["embed"]["embedding"], old["embed"]["embedding"]
        words, first_piece = len(earlier.vocabulary), len(classifier.vocabulary)
        table[:words] = old_table[:words]
        table[first_piece : first_piece + len(earlier.pieces)] = old_table[words:]
    columns = {label: i for i, label in enumerate(earlier.labels)}
    shared = [i for i, label in enumerate(classifier.labels) if label in columns]
    theirs = [columns[classifier.labels[i]] for i in shared]
    for new, source in zip(*(jax.tree.leaves(p["output"]) for p in (params, old)), strict=True):
        new[..., shared] = source[..., theirs]
