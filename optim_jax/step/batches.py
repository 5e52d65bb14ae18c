"""A batch: its parts, its number of examples, and its way from a loader to the device."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._patterns import listing
from optim_jax._trees import PyTree
from optim_jax.metrics.measures import combined
from optim_jax.pytorch.tensors import is_tensor, to_numpy

_TARGETS = ("labels", "label", "targets", "target", "y")
_MANY_SHAPES = 8
MANY_SHAPES_WARNING = "the batches have had many shapes"
_NUMPY = (np.ndarray, np.generic)


class Parts(NamedTuple):
    """A batch, as a model and its criterion see it."""

    inputs: PyTree
    targets: PyTree
    weights: jax.Array | None


class BatchForm(NamedTuple):
    """How to take a batch apart. ``make_train_step`` documents the fields."""

    target: str | None = None
    ignore_index: int | None = None

    def parts(self, batch: PyTree) -> Parts:
        """Take apart a batch that has targets. Ignored targets become 0, and have the weight 0."""
        if isinstance(batch, Mapping) and (key := self._key(batch)) is not None:
            batch = self.inputs(batch), batch[key]
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            keys = f" of {listing(map(str, batch))}" if isinstance(batch, Mapping) else ""
            raise TypeError(
                "with a criterion, a batch is (inputs, targets) or (inputs, targets, weights), "
                f"not this {type(batch).__name__}{keys}. A dict needs exactly one of the keys "
                f"{', '.join(_TARGETS)}, or the one that target= names"
            )
        inputs = batch[0]
        targets = batch[1]
        weights = batch[2] if len(batch) == 3 else None
        if self.ignore_index is None:
            return Parts(inputs, targets, weights)
        kept = jnp.asarray(targets) != self.ignore_index
        return Parts(inputs, jnp.where(kept, targets, 0), combined(weights, kept))

    def inputs(self, batch: PyTree) -> PyTree:
        """The inputs of a batch that may lack its targets."""
        if isinstance(batch, Mapping):
            rest = {key: x for key, x in batch.items() if key != self._key(batch)}
            return next(iter(rest.values())) if len(rest) == 1 else rest
        return batch[0] if isinstance(batch, tuple | list) and 0 < len(batch) <= 3 else batch

    def named_targets(self, batch: PyTree) -> PyTree:
        """The targets of a batch that is a dict, or None if it has no such key."""
        key = self._key(batch) if isinstance(batch, Mapping) else None
        return None if key is None else batch[key]

    def _key(self, batch: Mapping[str, Any]) -> str | None:
        found = [x for x in (_TARGETS if self.target is None else [self.target]) if x in batch]
        return found[0] if len(found) == 1 else None


class ShapeCounter:
    """Warns once if batches of many shapes are compiled for. Only tracing calls it."""

    def __init__(self, is_padded: bool) -> None:
        self._many = _MANY_SHAPES * (3 if is_padded else 1)
        self._seen: dict[str, set[Any]] = defaultdict(set)
        self._has_warned = False

    def __len__(self) -> int:
        return sum(map(len, self._seen.values()))

    def note(self, use: str, batch: PyTree) -> None:
        self._seen[use].add(shapes := tuple(map(jnp.shape, jax.tree.leaves(batch))))
        if len(self._seen[use]) >= self._many and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{MANY_SHAPES_WARNING} in {use}, the latest being {listing(map(str, shapes))}, "
                f"and each of the {self._many} needs a compilation. Pad them to a few sizes, as "
                "pad=optim_jax.Padding(...) does",
                stacklevel=2,
            )


def check_integers(batch: PyTree) -> None:
    """Refuse 64-bit integers that JAX would wrap around when it narrows them to 32 bits."""
    for leaf in jax.tree.leaves(batch):
        if _overflows(leaf):
            paths = jax.tree.leaves_with_path(batch)
            field = next(jax.tree_util.keystr(path) for path, x in paths if x is leaf)
            value = max(int(leaf.min()), int(leaf.max()), key=abs)
            raise ValueError(
                f"batch{field} holds {value}, which does not fit the 32 bits that JAX gives an "
                "integer. Leave that field out, renumber it, or set JAX_ENABLE_X64=1"
            )


def _overflows(x: Any) -> bool:
    if not isinstance(x, _NUMPY) or x.itemsize != 8 or x.dtype.kind not in "iu" or not x.size:
        return False
    if x.dtype.kind == "u":
        fits = x.max() < 2**32
    else:  # where none is negative, as is usual, one pass tells
        fits = 0 <= np.bitwise_or.reduce(x, None) < 2**31 or -(2**31) <= x.min() <= x.max() < 2**31
    return not fits and not jax.config.read("jax_enable_x64")


def is_foreign(batch: PyTree) -> bool:
    """Whether :func:`on_host` has anything to convert."""
    return any(hasattr(x, "numpy") or isinstance(x, Mapping) for x in jax.tree.leaves(batch))


def on_host(batch: PyTree) -> PyTree:
    """A copy with NumPy's arrays for tensors, and dicts for the mappings that JAX does not know."""

    def leaf(x: Any) -> Any:
        if isinstance(x, Mapping):
            return on_host(dict(x))
        if isinstance(x, np.ndarray):
            return x.copy()
        if is_tensor(x):
            return to_numpy(x)
        return x.numpy() if callable(getattr(x, "numpy", None)) else x  # as TensorFlow's have

    return jax.tree.map(leaf, batch)


def sender(device: Any) -> Callable[[PyTree], PyTree]:
    """A function that sends a batch's numbers to ``device``. Any thread may call it.

    Integers that would not fit stay behind, for a hook to mend or the step to refuse.
    """
    has_x64 = jax.config.read("jax_enable_x64")

    def leaf(x: Any) -> Any:
        is_numeric = isinstance(x, np.ndarray) and x.dtype.kind in "biufc"
        return jax.device_put(x) if is_numeric and not _overflows(x) else x

    def send(batch: PyTree) -> PyTree:
        with jax.enable_x64(has_x64), jax.default_device(device):
            return jax.tree.map(leaf, batch)

    return send


def stated_count(count: Any) -> jax.Array:
    """Check the metric ``examples`` that a loss function or a criterion has returned."""
    if jnp.size(count) != 1:
        raise ValueError(
            "the metric 'examples' is one number, by which the batch's loss is a mean; got shape "
            f"{jnp.shape(count)}"
        )
    return jax.lax.stop_gradient(jnp.asarray(count, jnp.float32).reshape(()))


class RowCounter:
    """Reads the number of rows from shapes, while a step is traced."""

    def __init__(self) -> None:
        self._seen: dict[Any, list[int]] = {}

    def count(self, batch: PyTree, losses: jax.Array, targets: PyTree = None) -> int:
        """The length that the ``targets`` agree on, or else the batch's arrays, or the losses'."""
        for tree in (targets, batch, losses):
            lengths = set(_lengths(tree))
            if len(lengths) == 1:
                return lengths.pop()
        every = _lengths(batch)
        if not every:
            return 1

        # Some arrays have no rows, such as a table of classes' weights or a graph's edges.
        entries = jax.tree.leaves(batch, is_leaf=lambda node: node is not batch)
        uniform = [own[0] for own in map(_lengths, entries) if len(set(own)) == 1]
        votes = Counter(uniform or every)
        rows = votes.most_common(1)[0][0]
        earlier = self._seen.setdefault((jax.tree.structure(batch), rows), every)
        if len(votes) > 1 and earlier != every:
            raise ValueError(
                f"one batch has arrays of the lengths {earlier} and another of {every}, so their "
                "numbers of examples are unknown: return (loss, {'examples': count})"
            )
        return rows


def _lengths(tree: PyTree) -> list[int]:
    return [len(x) for x in jax.tree.leaves(tree) if jnp.ndim(x)]
