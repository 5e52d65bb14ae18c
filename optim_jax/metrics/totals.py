"""Adding batches' metrics up without waiting for the device."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._json import decode, encode
from optim_jax._trees import widen
from optim_jax.distributed.workers import gather
from optim_jax.metrics.measures import OWN_COUNT, Counts, Rows, SetMetric, Sums

# Sums move to the host's float64 this often, long before float32 stops counting exactly.
_BATCHES_ON_DEVICE = 1024


def shares(metrics: dict[str, Any]) -> dict[str, Any]:
    """One batch's share of the sums. A skipped batch adds only to ``skipped``. Rows have none."""
    skipped = metrics.get("skipped", jnp.zeros_like(metrics["examples"], bool))
    examples = jnp.where(skipped, 0, metrics["examples"])

    def share(value: Any, weight: jax.Array) -> jax.Array:
        weight = jax.lax.broadcast_in_dim(weight, jnp.shape(value), tuple(range(weight.ndim)))
        return jnp.where(weight == 0, 0, widen(value) * weight)

    def weight_of(name: str) -> jax.Array:
        own = metrics.get(OWN_COUNT + name)
        return examples if own is None else jnp.where(skipped, 0, own.table)

    parts = {
        name: jax.tree.map(lambda table: share(table, 1.0 - skipped), value)
        if isinstance(value, Counts | Sums)
        else share(value, weight_of(name))
        for name, value in metrics.items()
        if not isinstance(value, Rows)
    }
    return parts | {"examples": Counts(examples), "skipped": Counts(widen(skipped))}


def no_sums(metrics: dict[str, Any], batches: int) -> dict[str, Any]:
    """Where a compiled loop adds up so many batches with such metrics. It stacks their rows."""
    stack = partial(jax.tree.map, lambda x: jnp.zeros((batches, *x.shape), x.dtype))
    return jax.tree.map(jnp.zeros_like, shares(metrics)) | stack(_rows_of(metrics))


def with_batch(sums: dict[str, Any], metrics: dict[str, Any], number: jax.Array) -> dict[str, Any]:
    """Add the batch with this number to :func:`no_sums`."""
    result = {name: jax.tree.map(jnp.add, sums[name], x) for name, x in shares(metrics).items()}
    for name, rows in _rows_of(metrics).items():
        rows = dataclasses.replace(rows, weights=rows.weights * ~metrics["skipped"])
        result[name] = jax.tree.map(lambda stack, x: stack.at[number].set(x), sums[name], rows)
    return result


def _rows_of(metrics: dict[str, Any]) -> dict[str, Rows]:
    return {name: value for name, value in metrics.items() if isinstance(value, Rows)}


def _sum(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """A loss function may make its ``SetMetric`` anew each time that it is traced."""
    same = {k: Sums(x.tables, other[k].metric) for k, x in one.items() if isinstance(x, Sums)}
    return jax.tree.map(jnp.add, one | same, other)


_first = jax.jit(shares)
_add = jax.jit(lambda sums, new: _sum(sums, shares(new)), donate_argnums=0)
_add_sums = jax.jit(_sum, donate_argnums=0)


def fetch(sums: Any) -> Any:
    """Bring arrays to the host, wherever on a mesh they lie."""
    return jax.device_get(gather(sums))


class Totals:
    """Example-weighted means, plain counts and metrics of the whole set over many batches.

    ``fetch`` brings a pytree of sums to the host, and adds up the workers' if there are several.
    ``metrics`` has those by name that :meth:`load` may bring sums for.
    """

    def __init__(
        self, fetch: Callable[[Any], Any] = fetch, metrics: Mapping[str, Any] | None = None
    ) -> None:
        self._fetch = fetch
        self._metrics = {k: x for k, x in (metrics or {}).items() if isinstance(x, SetMetric)}
        self._device: dict[str, Any] | None = None
        self._kept: list[str] = []
        self.load({"means": {}, "counts": {}})

    def add(self, metrics: dict[str, Any]) -> None:
        if self._device is None:
            self._device = _first(metrics)
            self._kept = list(_rows_of(metrics))
        else:
            self._device = _add(self._device, metrics)
        for name in self._kept:
            self._waiting.append((name, metrics[name], metrics.get("skipped", False)))
        self._count(1)

    def add_sums(self, sums: dict[str, Any], batches: int) -> None:
        """Add the summed ``shares`` of several batches."""
        if rows := _rows_of(sums):
            self._kept = list(rows)
            sums = {k: x for k, x in sums.items() if k not in rows}
            self._waiting += [(name, x, False) for name, x in rows.items()]
        self._device = sums if self._device is None else _add_sums(self._device, sums)
        self._count(batches)

    def add_on_host(self, sums: dict[str, Any]) -> None:
        """The same, for sums that have left the device."""
        for name, value in sums.items():
            if isinstance(value, Sums):
                self._metrics[name] = value.metric
                own = self._sets[name]
                tables = value.tables
            elif isinstance(value, Counts):
                own = self._host["counts"]
                tables = {name: value.table}
            else:
                own = self._host["means"]
                tables = {name: value}
            for key, table in tables.items():
                own[key] = np.add(own.get(key, 0.0), np.asarray(table, np.float64))

    def result(self) -> dict[str, Any]:
        """Numbers, and nested lists for arrays. Waits for the device."""
        self._drain()
        counts = dict(self._host["counts"])
        means = {}
        for name, total in self._host["means"].items():
            count = counts.pop(OWN_COUNT + name, counts.get("examples"))
            means[name] = np.divide(total, count or np.nan).tolist()
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            for name, arguments in (self._sets | self._joined()).items():
                if name in self._metrics:
                    means[name] = np.asarray(self._metrics[name].finish(**arguments)).tolist()
        return means | {name: _whole(np.asarray(x)).tolist() for name, x in counts.items()}

    def dump(self) -> dict[str, Any]:
        """The sums so far, as JSON data for :meth:`load`."""
        self._drain()
        plain = {
            kind: {name: np.asarray(x).tolist() for name, x in sums.items()}
            for kind, sums in self._host.items()
        }
        wholes = {"sets": self._sets, "rows": self._joined()}
        return plain | {kind: encode(own) for kind, own in wholes.items() if own}

    def load(self, dumped: dict[str, Any]) -> None:
        self._device = None
        self._batches = 0
        self._waiting: list[tuple[str, Rows, Any]] = []
        self._host = {kind: dumped[kind] for kind in ("means", "counts")}
        self._sets: dict[str, dict[str, Any]] = defaultdict(dict, decode(dumped.get("sets", [])))
        rows = dict(decode(dumped.get("rows", [])))
        self._rows = defaultdict(list, {name: [values] for name, values in rows.items()})

    def _count(self, batches: int) -> None:
        while len(self._waiting) > 8 * len(self._kept):  # the device has long finished the first
            self._take_rows(*self._waiting.pop(0))
        self._batches += batches
        if self._batches >= _BATCHES_ON_DEVICE:
            self._drain()

    def _drain(self) -> None:
        while self._waiting:
            self._take_rows(*self._waiting.pop(0))
        if self._device is not None:
            self.add_on_host(self._fetch(self._device))
        self._device = None
        self._batches = 0

    def _take_rows(self, name: str, rows: Rows, skipped: Any) -> None:
        rows, skipped = fetch((rows, skipped))
        counts = ((rows.weights != 0).T & np.logical_not(skipped)).T
        weights = rows.values.get("weights", rows.weights)
        values = rows.values | {"weights": weights.astype(np.float64)}
        self._metrics[name] = rows.metric
        self._rows[name].append({key: x[counts] for key, x in values.items()})

    def _joined(self) -> dict[str, dict[str, np.ndarray]]:
        for parts in self._rows.values():
            parts[:] = [{key: np.concatenate([x[key] for x in parts]) for key in parts[0]}]
        return {name: parts[0] for name, parts in self._rows.items()}


def _whole(x: np.ndarray) -> np.ndarray:
    return x.astype(np.int64) if np.all(x == np.round(x)) else x
