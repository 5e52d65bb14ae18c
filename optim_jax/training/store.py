"""Numbered snapshots of arrays and JSON data on Orbax, with a format version and a checksum.

Orbax makes each save atomic, but restores a flipped bit in silence; hence the checksum.
"""

import contextlib
import errno
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._trees import PyTree, leaf_names

FORMAT = 2


class CheckpointError(OSError):
    """A checkpoint could not be written or read, or does not fit. The message says why."""


class Snapshot(NamedTuple):
    """Arrays by path, and JSON data."""

    arrays: dict[str, np.ndarray]
    data: dict[str, Any]

    def fill(self, name: str, target: PyTree) -> PyTree:
        """The tree saved as ``name``, which must have ``target``'s paths, shapes and dtypes."""
        paths = leaf_names({name: target})
        stored = {path for path in self.arrays if path.split("/")[0] == name}
        if missing := [path for path in paths if path not in stored]:
            raise CheckpointError(f"the checkpoint has no {missing[0]}")
        if extra := stored.difference(paths):
            raise CheckpointError(f"the checkpoint has {min(extra)}, which is not expected here")
        leaves = []
        for path, like in zip(paths, jax.tree.leaves(target), strict=True):
            array, raw = self.arrays[path], jax.eval_shape(_without_key_type, like)
            if (array.shape, array.dtype) != (raw.shape, raw.dtype):
                raise CheckpointError(
                    f"{path} is {array.dtype}{list(array.shape)} in the checkpoint, "
                    f"but {raw.dtype}{list(raw.shape)} here"
                )
            if _is_key(like):
                leaves.append(
                    jax.random.wrap_key_data(jnp.array(array), impl=jax.random.key_impl(like))
                )
            else:
                leaves.append(jnp.array(array))
        return jax.tree.unflatten(jax.tree.structure(target), leaves)


class Store:
    """A folder of snapshots, numbered in the order of saving. The last ``keep`` are kept."""

    def __init__(self, directory: str | os.PathLike[str], keep: int = 1) -> None:
        self.directory, self._keep = Path(directory).expanduser().resolve(), keep

    def numbers(self) -> list[int]:
        names = (path.name for path in self.directory.glob("*") if path.is_dir())
        return sorted(int(name) for name in names if name.isascii() and name.isdigit())

    def save(self, trees: dict[str, PyTree], data: dict[str, Any]) -> None:
        """Write a new snapshot, and return once it is complete."""
        import orbax.checkpoint as ocp

        leaves = [np.asarray(_without_key_type(x)) for x in jax.tree.leaves(trees)]
        listing = [
            [path, str(x.dtype), x.shape] for path, x in zip(leaf_names(trees), leaves, strict=True)
        ]
        header = json.loads(json.dumps({"format": FORMAT, "arrays": listing, "data": data}))
        header["checksum"] = _checksum(header, leaves)
        # Numbered, because a path may hold any character. Orbax refuses empty arrays.
        arrays = {str(i): x for i, x in enumerate(leaves) if x.size}
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(arrays), header=ocp.args.JsonSave(header)
        )
        try:
            with self._manager(writes=True) as manager:
                saved = manager.save(max(self.numbers(), default=0) + 1, args=items, force=True)
                manager.wait_until_finished()
        except Exception as error:  # Orbax and TensorStore raise many types
            raise CheckpointError(
                f"could not save to {self.directory}: {_cause(error)}. Earlier saves are intact"
            ) from error
        if not saved:
            raise CheckpointError(f"could not save to {self.directory}: Orbax declined")

    def load(self, number: int | None = None) -> Snapshot:
        """Read and verify a snapshot, by default the last. An error names the latest sound one."""
        numbers = self.numbers()
        if not numbers or (number is not None and number not in numbers):
            wanted = "no checkpoint" if number is None else f"no checkpoint {number}"
            raise CheckpointError(f"{self.directory} has {wanted}; it holds {numbers or 'none'}")
        number = numbers[-1] if number is None else number
        try:
            return self._read(number)
        except _Damaged as error:
            message = f"{self.directory / str(number)} is damaged ({error})"
        for earlier in reversed(numbers[: numbers.index(number)]):
            with contextlib.suppress(_Damaged):
                self._read(earlier)
                raise CheckpointError(
                    f"{message}. Checkpoint {earlier} is sound: go on from it with "
                    f"resume={earlier}, or --from-checkpoint {earlier} on the command line"
                )
        raise CheckpointError(message)

    def _read(self, number: int) -> Snapshot:
        import orbax.checkpoint as ocp

        try:
            with self._manager(writes=False) as manager:
                items = ocp.args.Composite(header=ocp.args.JsonRestore())
                header = dict(manager.restore(number, args=items)["header"])
                if header["format"] > FORMAT:
                    raise CheckpointError(
                        f"{self.directory} has format {header['format']}, and this release reads "
                        f"up to {FORMAT}: upgrade optim-jax"
                    )
                leaves = [np.empty(shape, jnp.dtype(kind)) for _, kind, shape in header["arrays"]]
                target = {str(i): x for i, x in enumerate(leaves) if x.size}
                items = ocp.args.Composite(arrays=ocp.args.StandardRestore(target))
                for i, array in manager.restore(number, args=items)["arrays"].items():
                    leaves[int(i)] = np.asarray(array)
                checksum = header.pop("checksum")
        except CheckpointError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many types
            raise _Damaged(_cause(error)) from error
        if checksum != _checksum(header, leaves):
            raise _Damaged("its checksum does not match")
        paths = (path for path, _, _ in header["arrays"])
        return Snapshot(dict(zip(paths, leaves, strict=True)), header["data"])

    @contextlib.contextmanager
    def _manager(self, *, writes: bool) -> Iterator[Any]:
        import orbax.checkpoint as ocp

        me = jax.process_index()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=self._keep if writes else None,
            read_only=not writes,
            save_interval_steps=int(writes),
            create=False,
            cleanup_tmp_directories=writes,
            enable_async_checkpointing=False,
            multiprocessing_options=ocp.options.MultiprocessingOptions(me, {me}),
        )
        if writes:
            self.directory.mkdir(parents=True, exist_ok=True)
        # Orbax logs each failure at length before it raises, and we report it ourselves.
        log = logging.getLogger("absl")
        was, log.disabled = log.disabled, True
        try:
            with ocp.CheckpointManager(self.directory, options=options) as manager:
                yield manager
        finally:
            log.disabled = was


class _Damaged(Exception):
    pass


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _without_key_type(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def _checksum(header: dict[str, Any], leaves: list[np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for leaf in leaves:
        digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _cause(error: BaseException) -> str:
    """The first cause of ``error`` in one short line, without TensorStore's bracketed details."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(error).strip().split("\n")[0]
    if code := re.search(r"os_error_code='(\w+)'", text):
        return os.strerror(
            int(code[1]) if code[1].isdigit() else getattr(errno, code[1], errno.EIO)
        )
    return text.split(" [source locations")[0][:200] or type(error).__name__
