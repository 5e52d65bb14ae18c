"""What a metric can return for a batch, and how that is reduced over the batch's examples."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from optim_jax._sharding import automatically
from optim_jax._trees import widen
from optim_jax.training.batches import aligned, combined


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
        if not isinstance(values := self.measure(output, targets), Mapping):
            raise TypeError(f"a SetMetric's measure returns a dict, not {type(values).__name__}")
        return Measured(dict(values), mask, self)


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


def over_batch(value: Any, weights: jax.Array | None, source: str = "") -> Any:
    """The weighted mean of per-example values, or a tally's counts. Weight 0 hides any value.

    ``source`` names the function that gave ``value``, for errors.
    """
    if isinstance(value, Measured):
        return _reduced(value, combined(weights, value.mask))
    if isinstance(value, Tally):
        amounts = 1.0 if weights is None else aligned(weights, value.cell[0])
        return Counts(automatically(partial(_counted, value.shape), value.cell, amounts))
    value = widen(value)
    if weights is None:
        return value.mean()
    if value.ndim == 0 and weights.ndim:
        raise ValueError(
            f"the batch has weights, but {source} returns one number, to which they cannot be "
            "applied: return a value for each example"
        )
    weights = aligned(weights, value).astype(value.dtype)
    total = weights.sum()
    return _weighted_sum(value, weights) / jnp.where(total == 0, 1, total)


def _reduced(measured: Measured, weights: jax.Array | None) -> Sums | Rows:
    values, _, metric = measured
    if metric.keep:
        coarsest = min(values.values(), key=jnp.ndim)
        weights = jnp.ones(()) if weights is None else weights
        return Rows(values, aligned(weights, coarsest), metric)

    def total(value: Any) -> jax.Array:
        if isinstance(value, Tally):
            return over_batch(value, weights).table
        value = widen(value)
        return value.sum() if weights is None else _weighted_sum(value, aligned(weights, value))

    return Sums({name: total(value) for name, value in values.items()}, metric)


def _weighted_sum(value: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.sum(jnp.where(weights != 0, value, 0) * weights)


def _counted(shape: tuple[int, ...], cell: tuple[jax.Array, ...], amounts: Any) -> jax.Array:
    cells = jnp.zeros(shape, jnp.float32).at[cell]
    return cells.add(amounts, mode="drop", wrap_negative_indices=False)


def prepared(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A score for each label, a label for each example, and whether its scores are numbers."""
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if logits.shape[-1:] == (1,):
        labels = labels[..., 0] if labels.shape == logits.shape else labels
        logits = jnp.concatenate([jnp.zeros_like(logits), logits], axis=-1)
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"scores of shape {logits.shape} need one label id each, in shape "
            f"{logits.shape[:-1]}; got labels of shape {jnp.shape(labels)}"
        )
    return logits, labels, ~jnp.isnan(logits).any(-1)
