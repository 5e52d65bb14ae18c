"""A shard of the server: it holds one range of every weight, and serves pushes as they come."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from optim_jax._trees import PyTree
from optim_jax.checkpoint.store import Snapshot
from optim_jax.distributed.equations import Method, ServerState
from optim_jax.errors import DivergenceError
from optim_jax.optimizers.states import eval_params
from optim_jax.parameter_server.cluster import results
from optim_jax.parameter_server.job import Job


class Shard:
    """The actor that holds one range. Its calls run one at a time, so each push is atomic."""

    def start(self, method: Method, ranges: PyTree, saved: Snapshot | None) -> None:
        self._server = jax.jit(method.new_server)(ranges)
        if saved is not None:
            self._server = saved.fill("state", self._server)
        self._serve = jax.jit(method.serve, donate_argnums=0)
        self._serve_mean = jax.jit(method.serve_mean, donate_argnums=0)
        self._pushes = 0

    def serve(self, push: PyTree) -> tuple[PyTree, int]:
        """The answer, and how many pushes have been served with this one."""
        self._server, answer = self._serve(self._server, push)
        self._pushes += 1
        return jax.device_get(answer), self._pushes

    def serve_mean(self, mean: PyTree, workers: int) -> PyTree:
        self._server, answer = self._serve_mean(self._server, mean, workers)
        return jax.device_get(answer)

    def center(self) -> PyTree:
        return jax.device_get(eval_params(self._server.inner, self._server.center))

    def state(self) -> ServerState:
        return jax.device_get(self._server)


def split(tree: PyTree, parts: int) -> list[PyTree]:
    """A tree of ranges for each shard. As on a mesh, a range keeps its array's rank."""
    if parts == 1:
        return [tree]

    def piece(x: Any, part: int) -> np.ndarray:
        flat = np.array_split(np.ravel(x), parts)[part]
        return flat.reshape(*[1] * (np.ndim(x) - 1), len(flat))

    return [jax.tree.map(lambda x, part=part: piece(x, part), tree) for part in range(parts)]


def join(parts: Sequence[PyTree], like: PyTree) -> PyTree:
    """The inverse of :func:`split`."""
    return jax.tree.map(
        lambda x, *pieces: np.concatenate(pieces, axis=None).reshape(np.shape(x)), like, *parts
    )


def ask(calls: Sequence[Any]) -> list[Any]:
    """Wait for one call to each shard."""
    return results({f"server shard {i}": call for i, call in enumerate(calls)})


def fetch_center(shards: Sequence[Any], job: Job) -> optax.Params:
    """Join the shards' ranges, and the frozen weights, into the whole centre."""
    like = job.trainable(job.params)
    center = join(ask([shard.center.remote() for shard in shards]), like)
    center = jax.tree.map(lambda c, w: c.astype(w.dtype), center, like)
    if not all(np.isfinite(w).all() for w in jax.tree.leaves(center)):
        raise DivergenceError("the server's weights are not finite")
    return job.with_frozen(center)
