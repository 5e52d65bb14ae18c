"""What a save holds, and how its arrays are put into a tree on that tree's devices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._sharding import put, sharding_of
from optim_jax._trees import PyTree, leaf_names, mean_of
from optim_jax.errors import CheckpointError
from optim_jax.training import migrations
from optim_jax.training.migrations import Kind
from optim_jax.training.stored import StoredArray, read_sharded


class Snapshot(NamedTuple):
    """Arrays by path, and JSON data. The arrays are NumPy's, or are read when they are used."""

    arrays: dict[str, Any]
    data: dict[str, Any]
    kind: Kind = "model"

    def part(self, source: str, name: str) -> dict[str, Any]:
        """The arrays at or below the path ``source``, with ``name`` in the place of that path."""
        below = (path for path in self.arrays if f"{path}/".startswith(f"{source}/"))
        return {name + path.removeprefix(source): self.arrays[path] for path in below}

    def fill(self, name: str, target: PyTree) -> PyTree:
        """The tree saved as ``name``, which must have ``target``'s paths, shapes and dtypes.

        It is sharded as ``target`` is, and each process reads only its own shards.
        """
        self.require_fit(name, target)
        paths = leaf_names({name: target})
        likes = jax.tree.leaves(target)
        places = {path: sharding_of(like) for path, like in zip(paths, likes, strict=True)}
        sharded = {
            path: (array, place)
            for path, place in places.items()
            if isinstance(array := self.arrays[path], StoredArray)
            and all(array.shape)
            and isinstance(place, jax.sharding.NamedSharding)
        }
        read = dict(zip(sharded, read_sharded(list(sharded.values())), strict=True))

        def leaf(path: str, like: Any) -> jax.Array:
            x = read[path] if path in read else put(self.arrays[path], places[path])
            return jax.random.wrap_key_data(x, dtype=like.dtype) if _is_key(like) else x

        return jax.tree.unflatten(jax.tree.structure(target), map(leaf, paths, likes))

    def for_resuming(self, accumulate: int) -> "Snapshot":
        """The same run, with its steps counted as a run with that ``accumulate`` counts them."""
        return Snapshot(*migrations.counting_updates(*self, accumulate), self.kind)

    def without(self, name: str) -> "Snapshot":
        """The same without the arrays at or below the path ``name``."""
        dropped = self.part(name, name)
        return self._replace(arrays={k: x for k, x in self.arrays.items() if k not in dropped})

    @property
    def workers(self) -> tuple[int, ...]:
        """The leading shape of the engine's state: the number of workers, or nothing."""
        return self.arrays["state/step"].shape if "state/step" in self.arrays else ()

    def for_workers(self, workers: tuple[int, ...]) -> "Snapshot":
        """The state of a data-parallel run, for other :attr:`workers`.

        Those that saved it all held the same, apart from the model state, whose mean is taken.
        """
        state = self.part("state", "state")
        each = {path: _Repeated(x, bool(self.workers), workers) for path, x in state.items()}
        for path, x in self.part("state/model_state", "state/model_state").items():
            each[path] = _Repeated(self.mean_over_workers(x), False, workers)
        return self._replace(arrays=self.arrays | each)

    def mean_over_workers(self, array: Any) -> Any:
        """One array from that of the engine's state, in which each worker has its own entry."""
        return mean_of(list(np.asarray(array))) if self.workers else array

    def require_fit(self, name: str, target: PyTree) -> None:
        """Name the first difference between ``target`` and what is saved at the path ``name``."""
        paths = leaf_names({name: target})
        likes = jax.tree.leaves(target)
        stored = set(self.part(name, name))
        if missing := [path for path in paths if path not in stored]:
            raise CheckpointError(f"the checkpoint has no {missing[0]}")
        if extra := stored.difference(paths):
            raise CheckpointError(f"the checkpoint has {min(extra)}, which is not expected here")
        shapes = jax.eval_shape(lambda leaves: list(map(without_key_type, leaves)), likes)
        for path, raw in zip(paths, shapes, strict=True):
            array = self.arrays[path]
            if (array.shape, array.dtype) != (raw.shape, raw.dtype):
                raise CheckpointError(
                    f"{path} is {array.dtype}{list(array.shape)} in the checkpoint, "
                    f"but {raw.dtype}{list(raw.shape)} here"
                )


class _Repeated:
    """An array, or with ``first`` its first entry, repeated along the new ``leading`` shape."""

    def __init__(self, array: Any, first: bool, leading: tuple[int, ...]) -> None:
        self._array, self._first, self._leading = array, first, leading
        self.shape, self.dtype = (*leading, *array.shape[first:]), array.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        within = index[len(self._leading) :]
        one = self._array[slice(0, 1), *within][0] if self._first else self._array[within]
        return np.broadcast_to(one, (*self._leading, *one.shape))[index[: len(self._leading)]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[(slice(None),) * len(self.shape)])


def without_key_type(x: Any) -> Any:
    """The raw data of a typed random key, or any other array as it is."""
    return jax.random.key_data(x) if _is_key(x) else x


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
