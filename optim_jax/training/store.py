"""Numbered snapshots of arrays and JSON data on Orbax, with a format version and a checksum.

Orbax makes each save atomic, but restores a flipped bit in silence; hence the checksum.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._files import local_path
from optim_jax._trees import PyTree, leaf_names
from optim_jax.errors import CheckpointError
from optim_jax.training import orbax_io

FORMAT = 3


class DamagedError(CheckpointError):
    """A snapshot cannot be read, or is not what was written."""


class Snapshot(NamedTuple):
    """Arrays by path, and JSON data."""

    arrays: dict[str, np.ndarray]
    data: dict[str, Any]

    def part(self, source: str, name: str) -> dict[str, np.ndarray]:
        """The arrays at or below the path ``source``, with ``name`` in the place of that path."""
        below = (path for path in self.arrays if f"{path}/".startswith(f"{source}/"))
        return {name + path.removeprefix(source): self.arrays[path] for path in below}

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
        self.directory, self._keep = local_path(directory).resolve(), keep

    def numbers(self) -> list[int]:
        names = (path.name for path in self.directory.glob("*") if path.is_dir())
        return sorted(int(name) for name in names if name.isascii() and name.isdigit())

    def save(self, trees: dict[str, PyTree], data: dict[str, Any]) -> None:
        """Write a new snapshot and read it back. Only then are the oldest ones removed."""
        leaves = [np.asarray(_without_key_type(x)) for x in jax.tree.leaves(trees)]
        listing = [
            [path, str(x.dtype), x.shape] for path, x in zip(leaf_names(trees), leaves, strict=True)
        ]
        header = json.loads(json.dumps({"format": FORMAT, "arrays": listing, "data": data}))
        header["checksum"] = _checksum(header, leaves)
        number = max(self.numbers(), default=0) + 1
        try:
            orbax_io.write(self.directory, number, header, leaves)
            self.read(number)
        except Exception as error:  # Orbax and TensorStore raise many types
            shutil.rmtree(self.directory / str(number), ignore_errors=True)
            stage = "what was written cannot be read: " * isinstance(error, DamagedError)
            raise CheckpointError(
                f"could not save to {self.directory}: {stage}{orbax_io.cause(error)}. Earlier "
                "saves are intact"
            ) from error
        for old in self.numbers()[: -self._keep]:
            shutil.rmtree(self.directory / str(old), ignore_errors=True)

    def load(self, number: int | None = None) -> Snapshot:
        """As :meth:`read`, for a run to go on from. An error says how it still can."""
        try:
            return self.read(number)
        except DamagedError as error:
            earlier = [n for n in self.numbers() if n < (number or self.numbers()[-1])]
            way_out = "No earlier one is sound, so start a new run"
            if sound := self.last_sound(earlier):
                way_out = (
                    f"Checkpoint {sound[0]} is sound: go on from it with resume={sound[0]}, or "
                    f"--from-checkpoint {sound[0]} on the command line"
                )
            raise DamagedError(f"{error}. {way_out}") from error

    def last_sound(self, numbers: list[int]) -> tuple[int, Snapshot] | None:
        """The last of these snapshots that can be read, with its number."""
        for number in reversed(numbers):
            with contextlib.suppress(DamagedError):
                return number, self.read(number)
        return None

    def read(self, number: int | None = None) -> Snapshot:
        """Read and verify a snapshot, by default the last, and bring it to the current format."""
        numbers = self.numbers()
        if not numbers or (number is not None and number not in numbers):
            wanted = "no checkpoint" if number is None else f"no checkpoint {number}"
            raise CheckpointError(f"{self.directory} has {wanted}; it holds {numbers or 'none'}")
        chosen = numbers[-1] if number is None else number
        try:
            return self._verified(chosen)
        except DamagedError:
            if number is None and chosen not in self.numbers():  # a run has just saved a newer one
                return self.read()
            raise

    def peek(self) -> dict[str, Any]:
        """The last snapshot's data, quickly and unverified. It is empty if none can be read."""
        with contextlib.suppress(DamagedError):
            for number in self.numbers()[-1:]:
                with self._reading(number):
                    return dict(orbax_io.read_header(self.directory, number)["data"])
        return {}

    def _verified(self, number: int) -> Snapshot:
        with self._reading(number):
            header = orbax_io.read_header(self.directory, number)
            if header["format"] > FORMAT:
                raise CheckpointError(
                    f"{self.directory} has format {header['format']}, and this release reads "
                    f"up to {FORMAT}: upgrade optim-jax"
                )
            like = [np.empty(shape, jnp.dtype(kind)) for _, kind, shape in header["arrays"]]
            leaves = orbax_io.read_arrays(self.directory, number, like)
            if header.pop("checksum") != _checksum(header, leaves):
                raise ValueError("its checksum does not match")
        arrays = dict(zip((path for path, _, _ in header["arrays"]), leaves, strict=True))
        return Snapshot(arrays if header["format"] >= 3 else _to_format_3(arrays), header["data"])

    @contextlib.contextmanager
    def _reading(self, number: int) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax and TensorStore raise many types
            path = self.directory / str(number)
            raise DamagedError(f"{path} is damaged ({orbax_io.cause(error)})") from error


def _to_format_3(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Add what accumulation now keeps. The weight -1 counts each batch as the next one."""
    added = {}
    for path, batches in arrays.items():
        owner, _, rest = path.partition("/")
        if rest == "accumulated/batches" and f"{owner}/fault/step" in arrays:
            added[f"{owner}/accumulated/examples"] = np.where(batches, -1, 0).astype("f4")
            added[f"{owner}/accumulated/loss"] = np.zeros(batches.shape, jnp.result_type(float))
    return arrays | added


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _without_key_type(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def _checksum(header: dict[str, Any], leaves: list[np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for leaf in leaves:
        digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
