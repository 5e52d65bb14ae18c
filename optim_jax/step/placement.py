"""Where a step runs: as one worker, or as several."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._sharding import automatically, specs_of
from optim_jax._trees import PyTree, widen
from optim_jax.distributed import axis
from optim_jax.distributed.exchange import bytes_sent, exchanges
from optim_jax.distributed.workers import Workers, common, gather
from optim_jax.metrics.totals import fetch
from optim_jax.step.state import TrainState
from optim_jax.transforms.noise import share_noise


class Placement:
    """How the state and the batches lie on the devices, and how the devices work together.

    This class is for one worker, whose state lies where its weights do: on one device or on a mesh.
    The methods up to ``traffic`` run on the host, and the others inside the traced step.

    Attributes:
        workers: The size of the worker axis, or None without one.
        axis_name: Its name.
    """

    workers: int | None = None
    axis_name: str | None = None

    def map(self, fn: Callable[..., Any], in_axes: int | None = 0) -> Callable[..., Any]:
        """Make ``fn``, which is written for one worker, run on all of them."""
        return fn

    def split(self, batch: PyTree, state: TrainState) -> PyTree:
        """Give each worker of ``state`` its part of a batch."""
        return batch

    def put(self, state: TrainState) -> TrainState:
        """Move a whole state, as read from a file, to the devices."""
        return state

    def first(self, tree: PyTree) -> PyTree:
        """Return one copy of values that all workers have alike."""
        return tree

    def total(self, sums: PyTree) -> PyTree:
        """Bring sums to the host, added up over the workers."""
        return fetch(sums)

    def traffic(self, state: TrainState, trainable: Callable[[PyTree], PyTree]) -> dict[str, int]:
        """Return what an epoch's record says of the bytes that workers have sent so far."""
        return {}

    def start(self, state: TrainState) -> TrainState:
        """Finish a new state."""
        return state

    def own_key(self, key: jax.Array) -> jax.Array:
        """Derive this worker's own key."""
        return key

    def average(self, tree: PyTree, weight: jax.Array) -> tuple[PyTree, jax.Array]:
        """Return the workers' weighted mean of ``tree``, and their total weight."""
        return tree, weight

    def agreed(self, flag: jax.Array) -> jax.Array:
        """Return a flag that all workers have alike, in a form on which they can branch."""
        return flag


class WorkerAxis(Placement):
    """Each array of the state and the metrics has an entry for each worker."""

    axis_name: str

    def __init__(self, count: int) -> None:
        self._workers = Workers(count)
        self.workers = count
        self.axis_name = self._workers.axis_name

    def map(self, fn: Callable[..., Any], in_axes: int | None = 0) -> Callable[..., Any]:
        return self._workers.map(fn, in_axes)

    def split(self, batch: PyTree, state: TrainState) -> PyTree:
        return self._workers.deal(batch, state.step)

    def put(self, state: TrainState) -> TrainState:
        return self._workers.put(state)

    def first(self, tree: PyTree) -> PyTree:
        return self._workers.first(tree)

    def total(self, sums: PyTree) -> PyTree:
        return jax.tree.map(lambda x: np.asarray(x, np.float64).sum(0), gather(sums))

    def traffic(self, state: TrainState, trainable: Callable[[PyTree], PyTree]) -> dict[str, int]:
        workers = self._workers.count
        if parts := exchanges(state.opt_state):
            return {"bytes_exchanged": sum(bytes_sent(part, workers) for part in parts)}
        weights: list[optax.Params] = jax.tree.leaves(trainable(state.params))
        size = sum(w.size // workers * max(w.dtype.itemsize, 4) for w in weights)
        return {"bytes_exchanged": 2 * (workers - 1) * size * common(state.run_batches())}

    def start(self, state: TrainState) -> TrainState:
        return state if exchanges(state.opt_state) else share_noise(state, self.axis_name)

    def own_key(self, key: jax.Array) -> jax.Array:
        return jax.random.fold_in(key, jax.lax.axis_index(self.axis_name))

    def average(self, tree: PyTree, weight: jax.Array) -> tuple[PyTree, jax.Array]:
        add_up = partial(jax.lax.psum, axis_name=self.axis_name)
        total = automatically(add_up, weight)
        share = weight / jnp.where(total == 0, 1, total)

        def mean(x: jax.Array) -> jax.Array:
            if not jnp.issubdtype(x.dtype, jnp.inexact):
                return x
            weighted = jnp.where(share == 0, 0, widen(x) * share.astype(widen(x).dtype))
            return automatically(add_up, weighted, specs=specs_of(x)).astype(x.dtype)

        return jax.tree.map(mean, tree), total

    def agreed(self, flag: jax.Array) -> jax.Array:
        return axis.agreed(flag, self.axis_name)
