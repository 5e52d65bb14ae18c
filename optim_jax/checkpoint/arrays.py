"""One save's files: its header, and arrays that Orbax writes and that are checked when read.

Orbax restores a flipped bit in silence; hence the checksums. Each block, which is a shard as it was
saved, has its own, so that no process needs more than the blocks that it shares in.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax.errors import CheckpointError, silenced

FORMAT = 6
_PLAIN_NAME = re.compile(r"(?!.*\.__lock$)[\w .,+=@~()'&-]+")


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
        self.folder = folder
        self.number = number
        self.shape = shape
        self.dtype = dtype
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
            return read_part(self.folder, self.number, index).view(self.dtype)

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
        return list(read_shards(folder, shapes).values())


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many types
        _require_readable(folder)
        raise DamagedError(f"{folder} is damaged ({first_cause(error)})") from error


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


def begin_write(folder: Path, arrays: Sequence[Any], together: bool) -> contextlib.ExitStack:
    """Copy this process's shards to the host, and start to write them as ``folder/arrays``.

    Closing the result waits until all is written. With ``together``, all processes must call this.
    Arrays go by number, because a path may hold any character. Orbax refuses empty ones.
    """
    import orbax.checkpoint as ocp

    errors: list[Exception] = []

    class PatientNumpyHandler(ocp.type_handlers.NumpyHandler):
        """Keeps a write's error until all have ended. The rest would report to a closed loop."""

        async def _open_and_write(self, *arguments: Any) -> None:
            try:
                await super()._open_and_write(*arguments)
            except Exception as error:
                errors.append(error)

    def raise_first_error() -> None:
        if errors:
            raise errors[0]

    me = jax.process_index()
    who = ocp.options.MultiprocessingOptions(*(() if together else (me, {me})))
    # Cutting replicated arrays up would compile a program for each shape.
    types = ocp.type_handlers
    sharded = types.ArrayHandler(primary_host=who.primary_host, use_replica_parallel=False)
    registry = types.create_type_handler_registry(
        (jax.Array, sharded), (np.ndarray, PatientNumpyHandler(deepcopy_host_arrays=False))
    )
    # This handler sets no limit on the bytes in flight, and so writes JAX's arrays in one
    # transaction, which fails as one.
    handler = ocp.BasePyTreeCheckpointHandler(
        use_compression=False,  # weights hardly compress, and the training needs the processor
        enable_pinned_host_transfer=False,  # JAX's own copy on the host also serves the checksums
        multiprocessing_options=who,
        type_handler_registry=registry,
    )
    in_place = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE)
    with contextlib.ExitStack() as stack:
        stack.enter_context(silenced("orbax"))
        path = stack.enter_context(_plain(folder))
        stack.callback(raise_first_error)
        writer = ocp.AsyncCheckpointer(
            ocp.PyTreeCheckpointHandler(handler_impl=handler, multiprocessing_options=who),
            multiprocessing_options=who,
            atomicity_options=in_place,
        )
        stack.enter_context(writer)
        numbered = {str(i): x for i, x in enumerate(arrays) if x.size}
        if numbered:
            writer.save(path / "arrays", args=ocp.args.PyTreeSave(numbered))
        return stack.pop_all()


def read_shards(folder: Path, wanted: Mapping[int, jax.ShapeDtypeStruct]) -> dict[int, jax.Array]:
    """Read this process's shards of the numbered arrays, for their shardings here."""
    import orbax.checkpoint as ocp

    me = jax.process_index()
    items = {str(i): like for i, like in wanted.items()}
    who = ocp.options.MultiprocessingOptions(me, {me})
    how = {key: ocp.ArrayRestoreArgs(sharding=like.sharding) for key, like in items.items()}
    arguments = ocp.args.PyTreeRestore(items, restore_args=how, partial_restore=True)
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=who)
    reader = ocp.Checkpointer(handler, multiprocessing_options=who)
    with silenced("orbax"), _readable(folder) as path, reader:
        found = reader.restore(path, args=arguments)
    return {i: found[str(i)] for i in wanted}


def read_part(folder: Path, number: int, index: tuple[Any, ...]) -> np.ndarray:
    """Read a part of one array to the host, which Orbax itself has no call for."""
    import tensorstore

    with _readable(folder) as path:
        base = {"driver": "file", "path": f"{path}/"}
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": str(number)}}
        return tensorstore.open(spec, read=True).result()[index].read().result()


def first_cause(error: BaseException) -> str:
    """The first line of the first cause of ``error``."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def _plain(directory: Path) -> Iterator[Path]:
    """A path to ``directory`` that Orbax takes literally: its own, or else a temporary link.

    Orbax reads ``[1]`` and ``*`` as patterns, a backslash as a separator and ``gs:`` as a bucket.
    """
    if all(_PLAIN_NAME.fullmatch(part) for part in directory.parts[1:]):
        yield directory
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "link")
        link.symlink_to(directory, target_is_directory=True)
        yield link


@contextlib.contextmanager
def _readable(folder: Path) -> Iterator[Path]:
    """A plain path to the arrays, also for format 1 or 2 that was saved under ``[brackets]``.

    Those lie in the writing process's own folder, which Orbax failed to merge.
    """
    unmerged = folder / "arrays/ocdbt.process_0"
    if (folder / "arrays/manifest.ocdbt").exists() or not unmerged.is_dir():
        with _plain(folder) as path:
            yield path / "arrays"
        return
    with tempfile.TemporaryDirectory() as temporary:
        entries = {x.name: x for source in (unmerged.parent, unmerged) for x in source.iterdir()}
        for name, entry in entries.items():
            Path(temporary, name).symlink_to(entry)
        yield Path(temporary)
