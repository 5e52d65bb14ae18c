"""Lazy embedding updates: a step that sees only the rows that its batch uses."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from optim_jax._patterns import matches
from optim_jax._sharding import automatically, specs_of
from optim_jax._trees import PyTree, leaf_names, path_name
from optim_jax.step.state import TrainState

# From a batch to the distinct rows that it uses, and the batch with its ids pointing into those.
Select: TypeAlias = Callable[[PyTree], tuple[jax.Array, PyTree]]


class UsedRows:
    """Cuts tables, and the optimizer's state for them, down to a batch's rows and back again.

    A row id outside the table is a spare place: it reads as zeros and is never written.
    """

    def __init__(self, tables: Mapping[str, Select], params: PyTree, batch: PyTree) -> None:
        shapes = dict(zip(leaf_names(params), map(jnp.shape, jax.tree.leaves(params)), strict=True))
        self._rows: dict[str, jax.Array] = {}
        for pattern, select in tables.items():
            found = [name for name, shape in shapes.items() if shape and matches(name, pattern)]
            if len(found) != 1:
                known = ", ".join(shapes)
                raise ValueError(
                    f"lazy names {pattern!r}; the parameters have {known}: pick one table"
                )
            [name] = found
            rows, batch = select(batch)
            self._rows[name] = jnp.where(rows < 0, shapes[name][0], rows)
        self._shapes = shapes
        self.batch = batch

    def cut(self, state: TrainState) -> TrainState:
        def leaf(path: Any, whole: jax.Array) -> jax.Array:
            rows = self._rows_for(path, whole)
            return whole if rows is None else automatically(_read, whole, rows)

        return jax.tree.map_with_path(leaf, state)

    def paste(self, state: TrainState, new: TrainState) -> TrainState:
        def leaf(path: Any, whole: jax.Array, part: jax.Array) -> jax.Array:
            rows = self._rows_for(path, whole)
            if rows is None:
                return part
            return automatically(_write, whole, rows, part, specs=specs_of(whole))

        return jax.tree.map_with_path(leaf, state, new)

    def without_spares(self, grads: PyTree) -> PyTree:
        """``grads`` with zeros in the spare places, whose noise must not count in the norm."""

        def leaf(path: Any, g: jax.Array) -> jax.Array:
            name = path_name(path)
            if name not in self._rows:
                return g
            real = self._rows[name] < self._shapes[name][0]
            return jnp.where(jnp.expand_dims(real, range(1, g.ndim)), g, 0)

        return jax.tree.map_with_path(leaf, grads)

    def _rows_for(self, path: Any, x: jax.Array) -> jax.Array | None:
        """An optimizer's state for a table has as many rows, and the table's path at the end."""
        where = path_name(path)
        for name, rows in self._rows.items():
            mirrors = where.startswith("opt_state/") and where.endswith(f"/{name}")
            if (where == f"params/{name}" or mirrors) and x.shape[:1] == self._shapes[name][:1]:
                return rows
        return None


def _read(table: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[rows].get(mode="fill", fill_value=0)


def _write(table: jax.Array, rows: jax.Array, part: jax.Array) -> jax.Array:
    return table.at[rows].set(part, mode="drop")
