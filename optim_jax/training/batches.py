"""The forms that a batch can have, and its way from a loader to the device."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._patterns import listing
from optim_jax._trees import PyTree
from optim_jax.pytorch.conversion.tensors import is_tensor, to_numpy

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
        inputs, targets, weights = batch[0], batch[1], batch[2] if len(batch) == 3 else None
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


def aligned(weights: jax.Array, value: jax.Array) -> jax.Array:
    """``weights``, which are for the leading axes of ``value``, repeated along its others."""
    if weights.shape != value.shape[: weights.ndim]:
        raise ValueError(f"weights of shape {weights.shape} for values of shape {value.shape}")
    leading = tuple(range(weights.ndim))
    return jax.lax.broadcast_in_dim(weights.astype(jnp.float32), value.shape, leading)


def combined(one: jax.Array | None, other: jax.Array | None) -> jax.Array | None:
    """The product of two sets of weights, such as one for each row and one for each token."""
    if one is None or other is None:
        return other if one is None else one
    coarse, fine = sorted(map(jnp.asarray, (one, other)), key=jnp.ndim)
    return aligned(coarse, fine) * fine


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
