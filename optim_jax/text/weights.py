"""A classifier's starting weights: random ones, with word vectors or another run's laid over."""

import math
from collections.abc import Mapping

import jax
import numpy as np

from optim_jax._trees import PyTree
from optim_jax.models.packing import END
from optim_jax.text.classifier import Classifier


def random_weights(classifier: Classifier, seed: int) -> PyTree:
    """Weights as the network draws them, but from NumPy, which needs seconds less to start."""
    rng, shapes = np.random.default_rng(seed), dict(classifier.shapes)
    table = rng.standard_normal(shapes.pop("embed")["embedding"].shape, np.float32)
    table *= classifier.model.embedding_scale
    table[: END + 1] = 0

    def draw(layer: dict[str, jax.ShapeDtypeStruct]) -> dict[str, np.ndarray]:
        bound = math.prod(layer["kernel"].shape[:-1]) ** -0.5
        return jax.tree.map(lambda x: rng.uniform(-bound, bound, x.shape).astype("f4"), layer)

    layers = jax.tree.map(draw, shapes, is_leaf=lambda node: "kernel" in node)
    return {"embed": {"embedding": table}, **layers}


def copy_vectors(params: PyTree, vectors: Mapping[int, np.ndarray]) -> None:
    """Copy word vectors into the table. Every member of an ensemble gets the same ones."""
    table = params["embed"]["embedding"]
    for row, vector in vectors.items():
        table[row] = np.resize(vector, table.shape[1])


def copy_weights(params: PyTree, classifier: Classifier, earlier: Classifier) -> None:
    """Copy in the weights of a model whose words and pieces are the first of the classifier's."""
    old = jax.device_get(earlier.params)
    params |= {name: old[name] for name in ("project", "conv", "hidden")}
    table, old_table = params["embed"]["embedding"], old["embed"]["embedding"]
    words, first_piece = len(earlier.vocabulary), len(classifier.vocabulary)
    table[:words] = old_table[:words]
    table[first_piece : first_piece + len(earlier.pieces)] = old_table[words:]
    columns = {label: i for i, label in enumerate(earlier.labels)}
    shared = [i for i, label in enumerate(classifier.labels) if label in columns]
    theirs = [columns[classifier.labels[i]] for i in shared]
    for new, source in zip(*(jax.tree.leaves(p["output"]) for p in (params, old)), strict=True):
        new[..., shared] = source[..., theirs]
