"""What a metric can return for a batch, and how that is reduced over the batch's examples."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optim_jax._sharding import automatically
from optim_jax._trees import widen
from optim_jax.metrics.pairing import call_paired

# Before a metric's name, this names its count, where that is not the loss's ``examples``.
OWN_COUNT = "examples/"


class Tally(NamedTuple):
    """A metric returns this to count examples in a table, in place of averaging them.

    Examples whose cell lies outside the table are not counted.

    Attributes:
        cell: For each axis of the table, every example's index along it.
        shape: The table's shape.
    """

    cell: tuple[jax.Array, ...]
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class SetMetric:
    """A metric of all examples together, which no mean over batches gives.

    Attributes:
        measure: A JAX function from a batch's ``(output, targets)`` to a dict. Each entry has a
            value for each example, or is a :class:`Tally`.
        finish: A NumPy function that takes the entries by name, each summed over all examples by
            their weights, and returns a number or an array.
        keep: Give ``finish`` every example's own values in place of their sums, and also
            ``weights``. Those of weight 0 are left out. Memory then grows with the set.

    >>> rmse = SetMetric(
    ...     lambda output, y: {"error": (output - y) ** 2, "count": jnp.ones_like(y)},
    ...     lambda error, count: (error / count) ** 0.5,
    ... )
    """

    measure: Callable[[Any, Any], Mapping[str, Any]]
    finish: Callable[..., Any]
    keep: bool = False

    def __call__(self, output: Any, targets: Any, mask: jax.Array | None = None) -> "Measured":
        """Measure a batch. A loss function may return the result among its metrics.

        Args:
            output: The model's output.
            targets: The batch's targets.
            mask: A weight for each example or token, beside those that the batch has.

        Returns:
            What the step adds up.
        """
        values = call_paired(self.measure, output, targets, "a SetMetric's measure")
        if not isinstance(values, Mapping):
            raise TypeError(f"a SetMetric's measure returns a dict, not {type(values).__name__}")
        return Measured(dict(values), mask, self)


class Classes(NamedTuple):
    """A measure's entry with a flag for each class. The step clears its ``ignore_index``'s."""

    counted: jax.Array


class Measured(NamedTuple):
    """What a :class:`SetMetric` has measured of each example."""

    values: dict[str, Any]
    mask: jax.Array | None
    metric: SetMetric


Metric: TypeAlias = Callable[[Any, Any], jax.Array | Tally | Measured]


class Counts(NamedTuple):
    """A batch's metric that is summed over batches, not averaged."""

    table: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sums:
    """A batch's sums for a :class:`SetMetric`."""

    tables: dict[str, jax.Array]
    metric: SetMetric = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """A batch's values for a :class:`SetMetric` that keeps them, with a weight for each row."""

    values: dict[str, jax.Array]
    weights: jax.Array
    metric: SetMetric = dataclasses.field(metadata={"static": True})


def over_batch(
    value: Any, weights: jax.Array | None, source: str = "", ignore_index: int | None = None
) -> Any:
    """The weighted mean of per-example values, or a tally's counts. Weight 0 hides any value.

    ``source`` names the function that gave ``value``, for errors.
    """
    if isinstance(value, Measured):
        return _reduced(value, combined(weights, value.mask), ignore_index)
    if isinstance(value, Tally):
        amounts = 1.0 if weights is None else _spread(weights, value.cell[0])
        return Counts(automatically(partial(_counted, value.shape), value.cell, amounts))
    value = widen(value)
    if weights is None:
        return value.mean()
    if value.ndim == 0 and weights.ndim:
        raise ValueError(
            f"the batch has weights, but {source} returns one number, to which they cannot be "
            "applied: return a value for each example"
        )
    weights = _spread(weights, value).astype(value.dtype)
    total = weights.sum()
    return _weighted_sum(value, weights) / jnp.where(total == 0, 1, total)


def _spread(weights: jax.Array, value: jax.Array) -> jax.Array:
    """A weight for each element of ``value``. A column of weights has one for each row."""
    while weights.ndim > value.ndim and weights.shape[-1] == 1:
        weights = weights[..., 0]
    return aligned(weights, value)


def _reduced(
    measured: Measured, weights: jax.Array | None, ignore_index: int | None
) -> Sums | Rows:
    values, _, metric = measured
    if metric.keep:
        return _rows(values, jnp.ones(()) if weights is None else jnp.asarray(weights), metric)

    def total(value: Any) -> jax.Array:
        if isinstance(value, Classes):
            return widen(value.counted & counts(jnp.arange(len(value.counted)), ignore_index))
        if isinstance(value, Tally):
            return over_batch(value, weights).table
        value = widen(value)
        return value.sum() if weights is None else _weighted_sum(value, _spread(weights, value))

    return Sums({name: total(value) for name, value in values.items()}, metric)


def _rows(values: dict[str, jax.Array], weights: jax.Array, metric: SetMetric) -> Rows:
    coarsest = min(values.values(), key=jnp.ndim)
    within = tuple(range(coarsest.ndim, weights.ndim))
    if all(weights.shape[axis] == 1 for axis in within):
        return Rows(values, _spread(weights, coarsest), metric)
    # A weight for each flag of a row. The row is kept if any of them counts.
    own = aligned(weights, max(values.values(), key=jnp.ndim))
    return Rows(values | {"weights": own}, aligned((weights != 0).any(within), coarsest), metric)


def _weighted_sum(value: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.sum(jnp.where(weights != 0, value, 0) * weights)


def _counted(shape: tuple[int, ...], cell: tuple[jax.Array, ...], amounts: Any) -> jax.Array:
    cells = jnp.zeros(shape, jnp.float32).at[cell]
    return cells.add(amounts, mode="drop", wrap_negative_indices=False)


def counts(targets: jax.Array, ignore_index: int | None) -> jax.Array:
    """Whether each target is other than ``ignore_index``."""
    return jnp.ones_like(targets, bool) if ignore_index is None else targets != ignore_index


def prepared(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A score for each label, a label for each example, and whether its scores are numbers."""
    logits = jnp.asarray(logits)
    labels = jnp.asarray(labels)
    if logits.ndim == 1 and labels.shape[:1] == logits.shape:
        logits = logits[:, None]
    if labels.shape == (*logits.shape[:-1], 1):
        labels = labels[..., 0]
    if logits.shape[-1:] == (1,):
        logits = jnp.concatenate([jnp.zeros_like(logits), logits], axis=-1)
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"scores of shape {logits.shape} need one label id each, in shape "
            f"{logits.shape[:-1]}; got labels of shape {jnp.shape(labels)}"
        )
    return logits, labels, ~jnp.isnan(logits).any(-1)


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
