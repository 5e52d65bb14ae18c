"""One save's folder: its header, and arrays that are read in parts and checked as they are.

Orbax restores a flipped bit in silence; hence the checksums. Each block, which is a shard as it was
saved, has its own, so that no process needs more than the blocks that it shares in.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax.errors import CheckpointError
from optim_jax.training import orbax_io

FORMAT = 6


class DamagedError(CheckpointError):
    """A snapshot cannot be read, or is not what was written."""


class DeniedError(CheckpointError, PermissionError):
    """A snapshot may well be sound, but its files' permissions keep this user out."""


class Block(NamedTuple):
    """A part of the array with this number: its ``(start, stop)`` in each dimension."""

    array: int
    bounds: list[tuple[int, int]]
    checksum: str

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(*pair) for pair in self.bounds)

    def overlaps(self, bounds: list[tuple[int, int]]) -> bool:
        return all(a < d and c < b for (a, b), (c, d) in zip(self.bounds, bounds, strict=True))


def bounds_of(index: tuple[slice, ...], shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """A shard's index as a block's ``bounds``."""
    return [part.indices(length)[:2] for part, length in zip(index, shape, strict=True)]


def checksum(arrays: Iterable[np.ndarray], header: Mapping[str, Any] | None = None) -> str:
    """The SHA-256 of a header, if there is one, and of arrays."""
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode() if header else b"")
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def marker_of(folder: Path) -> Path:
    """The file beside a save's folder that is there while the save is written or removed.

    Creating and deleting one file is atomic also on mounted buckets, which cannot rename a folder.
    """
    return folder.with_name(f"{folder.name}.tmp")


def remove(folder: Path) -> None:
    """Remove a save so that a kill leaves no half of it that counts."""
    marker_of(folder).touch()
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)
    marker_of(folder).unlink()


def is_save(folder: Path) -> bool:
    """Whether ``folder`` is one save, and not a folder of them."""
    return os.path.exists(folder / "header/metadata")


def write_header(folder: Path, header: dict[str, Any]) -> None:
    """Write ``header`` with the format's version and with its own checksum."""
    header = json.loads(json.dumps({"format": FORMAT, **header}))
    (folder / "header").mkdir()
    with (folder / "header/metadata").open("w", encoding="utf-8") as file:
        json.dump(header | {"checksum": checksum([], header)}, file)
        file.flush()
        os.fsync(file.fileno())


def read_header(folder: Path) -> dict[str, Any]:
    """Read a header, without verifying it."""
    with _reading(folder):
        header = json.loads((folder / "header/metadata").read_bytes())
        if header["format"] > FORMAT:
            raise CheckpointError(
                f"{folder.parent} has format {header['format']}, and this release reads up to "
                f"{FORMAT}: upgrade optim-jax"
            )
        return header | {"data": dict(header["data"])}


def open_arrays(folder: Path, header: dict[str, Any]) -> dict[str, "StoredArray"]:
    """Verify the header, and return the arrays that it lists, by path."""
    with _reading(folder):
        arrays = [
            StoredArray(folder, i, tuple(shape), jnp.dtype(kind))
            for i, (_, kind, shape) in enumerate(header["arrays"])
        ]
        rest = {key: value for key, value in header.items() if key != "checksum"}
        covered = map(np.asarray, arrays) if header["format"] < 4 else []  # one sum for it all
        if header["checksum"] != checksum(covered, rest):
            raise ValueError("its checksum does not match")
        for block in (Block(*fields) for fields in header.get("blocks", ())):
            arrays[block.array].unverified.append(block)
        return {path: x for (path, _, _), x in zip(header["arrays"], arrays, strict=True)}


class StoredArray:
    """An array on disk. Indexing it with a slice for each dimension reads that part."""

    def __init__(self, folder: Path, number: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.folder, self.number, self.shape, self.dtype = folder, number, shape, dtype
        self.unverified: list[Block] = []

    def verify(self, indices: Iterable[tuple[slice, ...]] | None = None) -> None:
        """Check the blocks that overlap these parts, or all blocks, one at a time."""
        wanted = None if indices is None else [bounds_of(index, self.shape) for index in indices]
        for block in list(self.unverified):
            if wanted is None or any(map(block.overlaps, wanted)):
                self._check(block, self._read(block.slices))

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        self.verify([index])
        return self._read(index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = self._read(()) if all(self.shape) else np.empty(self.shape, self.dtype)
        for block in list(self.unverified):
            self._check(block, whole[block.slices])
        return whole

    def _read(self, index: tuple[slice, ...]) -> np.ndarray:
        with _reading(self.folder):
            return orbax_io.read_part(self.folder, self.number, index).view(self.dtype)

    def _check(self, block: Block, values: np.ndarray) -> None:
        if checksum([values]) != block.checksum:
            raise DamagedError(f"{self.folder} is damaged (its checksum does not match)")
        self.unverified.remove(block)


def read_sharded(wanted: list[tuple[StoredArray, jax.sharding.Sharding]]) -> list[jax.Array]:
    """Verify and read this process's shards of arrays that lie in one folder."""
    if not wanted:
        return []
    for array, sharding in wanted:
        array.verify(sharding.addressable_devices_indices_map(array.shape).values())  # type: ignore[arg-type]
    shapes = {x.number: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s) for x, s in wanted}
    with _reading(folder := wanted[0][0].folder):
        return list(orbax_io.read_shards(folder, shapes).values())


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many types
        _require_readable(folder)
        raise DamagedError(f"{folder} is damaged ({orbax_io.cause(error)})") from error


def _require_readable(folder: Path) -> None:
    """Raise the system's reason if it withholds a file that is there, which is no damage."""
    try:
        for path in folder.iterdir():
            if path.is_dir():
                _require_readable(path)
            elif path.is_file():
                with path.open("rb") as file:
                    file.read(1)
    except (FileNotFoundError, NotADirectoryError):
        return
    except CheckpointError:
        raise
    except OSError as error:
        raise unreadable(error, folder) from error


def unreadable(error: OSError, folder: Path) -> CheckpointError:
    """The error for a file in ``folder`` that the system has refused to read."""
    kind = DeniedError if isinstance(error, PermissionError) else CheckpointError
    return kind(f"cannot read {error.filename or folder}: {error.strerror}")
