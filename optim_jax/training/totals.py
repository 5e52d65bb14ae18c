"""Reducing metrics over a batch, and adding batches up without waiting for the device."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._sharding import automatically
from optim_jax._trees import widen
from optim_jax.distributed.workers import gather
from optim_jax.training.metrics import Tally

# Sums move to the host's float64 this often, long before float32 stops counting exactly.
_BATCHES_ON_DEVICE = 1024


class Counts(NamedTuple):
    """A batch's metric that is summed over batches, not averaged."""

    table: jax.Array


def over_batch(value: Any, weights: jax.Array | None, source: str = "") -> jax.Array | Counts:
    """The weighted mean of per-example values, or a tally's counts. Weight 0 hides any value.

    ``source`` names the function that gave ``value``, for errors.
    """
    if isinstance(value, Tally):
        amounts = 1.0 if weights is None else _aligned(weights, value.cell[0])
        return Counts(automatically(partial(_counted, value.shape), value.cell, amounts))
    value = widen(value)
    if weights is None:
        return value.mean()
    if value.ndim == 0 and weights.ndim:
        raise ValueError(
            f"the batch has weights, but {source} returns one number, to which they cannot be "
            "applied: return a value for each example"
        )
    weights = _aligned(weights, value).astype(value.dtype)
    total = weights.sum()
    return jnp.sum(jnp.where(weights != 0, value, 0) * weights) / jnp.where(total == 0, 1, total)


def _counted(shape: tuple[int, ...], cell: tuple[jax.Array, ...], amounts: Any) -> jax.Array:
    cells = jnp.zeros(shape, jnp.float32).at[cell]
    return cells.add(amounts, mode="drop", wrap_negative_indices=False)


def _aligned(weights: jax.Array, value: jax.Array) -> jax.Array:
    if weights.shape != value.shape[: weights.ndim]:
        raise ValueError(f"weights of shape {weights.shape} for values of shape {value.shape}")
    leading = tuple(range(weights.ndim))
    return jax.lax.broadcast_in_dim(weights.astype(jnp.float32), value.shape, leading)


def shares(metrics: dict[str, Any]) -> dict[str, Any]:
    """One batch's share of the sums. A skipped batch adds only to ``skipped``."""
    skipped = metrics.get("skipped", jnp.zeros_like(metrics["examples"], bool))
    examples = jnp.where(skipped, 0, metrics["examples"])

    def share(value: Any, weight: jax.Array) -> jax.Array:
        weight = jax.lax.broadcast_in_dim(weight, jnp.shape(value), tuple(range(weight.ndim)))
        return jnp.where(weight == 0, 0, widen(value) * weight)

    parts = {
        name: Counts(share(value.table, 1.0 - skipped))
        if isinstance(value, Counts)
        else share(value, examples)
        for name, value in metrics.items()
    }
    return parts | {"examples": Counts(examples), "skipped": Counts(widen(skipped))}


_first = jax.jit(shares)
_add = jax.jit(lambda sums, new: jax.tree.map(jnp.add, sums, shares(new)), donate_argnums=0)
_add_sums = jax.jit(lambda sums, new: jax.tree.map(jnp.add, sums, new), donate_argnums=0)


def on_host(sums: Any) -> Any:
    """Bring sums to the host, wherever on a mesh they lie."""
    return jax.device_get(gather(sums))


class Totals:
    """Example-weighted means and plain counts over many batches' metrics.

    ``fetch`` brings a pytree of sums to the host, and adds up the workers' if there are several.
    """

    def __init__(self, fetch: Callable[[Any], Any] = on_host) -> None:
        self._fetch = fetch
        self._device: dict[str, Any] | None = None
        self._batches = 0
        self._host: dict[str, dict[str, Any]] = {"means": {}, "counts": {}}

    def add(self, metrics: dict[str, Any]) -> None:
        self._device = _first(metrics) if self._device is None else _add(self._device, metrics)
        self._count(1)

    def add_sums(self, sums: dict[str, Any], batches: int) -> None:
        """Add the summed ``shares`` of several batches."""
        self._device = sums if self._device is None else _add_sums(self._device, sums)
        self._count(batches)

    def add_on_host(self, sums: dict[str, Any]) -> None:
        """The same, for sums that have left the device."""
        for name, value in sums.items():
            own = self._host["counts" if isinstance(value, Counts) else "means"]
            value = value.table if isinstance(value, Counts) else value
            own[name] = np.add(own.get(name, 0.0), np.asarray(value, np.float64))

    def _count(self, batches: int) -> None:
        self._batches += batches
        if self._batches >= _BATCHES_ON_DEVICE:
            self._drain()

    def result(self) -> dict[str, Any]:
        """Numbers, and nested lists for arrays. Waits for the device."""
        self._drain()
        counts = self._host["counts"]
        examples = counts.get("examples") or np.nan
        means = {name: np.divide(x, examples).tolist() for name, x in self._host["means"].items()}
        return means | {name: _whole(np.asarray(x)).tolist() for name, x in counts.items()}

    def dump(self) -> dict[str, dict[str, Any]]:
        """The sums so far, as JSON data for :meth:`load`."""
        self._drain()
        return {
            kind: {name: np.asarray(x).tolist() for name, x in sums.items()}
            for kind, sums in self._host.items()
        }

    def load(self, dumped: dict[str, dict[str, Any]]) -> None:
        self._device, self._host = None, dumped

    def _drain(self) -> None:
        if self._device is None:
            return
        self.add_on_host(self._fetch(self._device))
        self._device, self._batches = None, 0


def _whole(x: np.ndarray) -> np.ndarray:
    return x.astype(np.int64) if np.all(x == np.round(x)) else x
