"""A folder of numbered saves, each of which appears whole or not at all: writing and reading."""

import contextlib
import errno
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._files import local_path
from optim_jax._sharding import put, sharding_of
from optim_jax._trees import PyTree, leaf_names, mean_of
from optim_jax.checkpoint import migrations
from optim_jax.checkpoint.arrays import (
    Block,
    DamagedError,
    StoredArray,
    begin_write,
    bounds_of,
    checksum,
    first_cause,
    is_save,
    marker_of,
    open_arrays,
    read_header,
    read_sharded,
    remove,
    unreadable,
    write_header,
)
from optim_jax.checkpoint.migrations import Kind
from optim_jax.distributed.processes import failing_together, highest, is_first
from optim_jax.errors import CheckpointError

_POLL_SECONDS = 0.05
_ELSEWHERE = "another process failed"
T = TypeVar("T")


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
        self._array = array
        self._first = first
        self._leading = leading
        self.shape = (*leading, *array.shape[first:])
        self.dtype = array.dtype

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


class Save:
    """Writes ``trees`` and ``data`` as ``folder`` while the caller goes on.

    The folder is marked as unfinished. Each process writes its own shards and reads them back. Once
    all have, the first adds the header, removes the mark and calls ``after``. With ``together``,
    all processes must make the save and call its methods together, and it appears in one of them.
    """

    def __init__(
        self,
        folder: Path,
        trees: dict[str, PyTree],
        data: dict[str, Any],
        kind: Kind,
        after: Callable[[], None],
        together: bool,
    ) -> None:
        self._folder = folder
        self._after = after
        self._together = together
        self._is_leader = is_first() or not together
        arrays = [_as_array(x) for x in jax.tree.leaves(trees)]
        paths = zip(leaf_names(trees), arrays, strict=True)
        listing = [[path, str(x.dtype), x.shape] for path, x in paths]
        self._header = json.loads(json.dumps({"kind": kind, "arrays": listing, "data": data}))
        self._bytes = sum(x.nbytes for x in arrays)
        self._is_begun = False
        self._on_all(self._prepare)
        try:
            writing = begin_write(self._folder, arrays, together)
        except Exception as error:  # Orbax and TensorStore raise many types
            raise self._failure(error) from error
        thread = ThreadPoolExecutor(1)
        self._job = thread.submit(self._finish_writing, writing, list(self._own_parts(arrays)))
        thread.shutdown(wait=False)

    def is_done(self) -> bool:
        """Whether the save has appeared. If it has failed, that is raised."""
        is_running = not self._job.done()
        error = None if is_running else self._job.exception()
        failed = error is not None
        if self._together:
            is_running, failed = map(bool, highest(is_running, failed))
        if failed:
            raise self._failure(error or OSError(_ELSEWHERE)) from error
        if self._together and not is_running:
            self._on_all(self._commit)
        return not is_running

    def wait(self) -> None:
        """Wait until :meth:`is_done`."""
        while not self.is_done():
            if self._job.done():
                time.sleep(_POLL_SECONDS)  # for the other processes
            wait([self._job], _POLL_SECONDS)

    def _prepare(self) -> None:
        """Remove what killed saves have left."""
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        for stale in list(self._folder.parent.glob("[0-9]*tmp*")):
            if stale.is_dir() and migrations.EARLIER_TEMPORARY.fullmatch(stale.name):
                shutil.rmtree(stale, ignore_errors=True)
            elif stale.stem.isdecimal() and stale == marker_of(stale.with_suffix("")):
                with suppress(OSError):
                    remove(stale.with_suffix(""))
        if self._folder.exists():
            raise FileExistsError(f"{self._folder} is in the way")
        marker_of(self._folder).touch()
        self._is_begun = True
        self._folder.mkdir()

    def _own_parts(self, arrays: list[Any]) -> Iterator[tuple[int, Any, np.ndarray]]:
        """The blocks that this process answers for, on the host, where no step can change them."""
        for i, x in enumerate(arrays):
            if x.size and isinstance(x, jax.Array):
                for shard in (shard for shard in x.addressable_shards if shard.replica_id == 0):
                    yield i, bounds_of(shard.index, x.shape), np.asarray(shard.data)
            elif x.size and self._is_leader:
                yield i, [(0, length) for length in x.shape], x

    def _finish_writing(self, writing: ExitStack, parts: list[tuple[int, Any, np.ndarray]]) -> None:
        blocks = []
        with writing:
            while parts:
                number, bounds, values = parts.pop()
                blocks.append(Block(number, bounds, checksum([values])))
        for block in blocks:
            _, dtype, shape = self._header["arrays"][block.array]
            written = StoredArray(self._folder, block.array, tuple(shape), jnp.dtype(dtype))
            written.unverified.append(block)
            written.verify()
        (self._folder / f"blocks-{jax.process_index()}").write_text(json.dumps(blocks))
        if not self._together:
            self._commit()

    def _commit(self) -> None:
        blocks = []
        for i in range(jax.process_count()) if self._together else [jax.process_index()]:
            path = self._folder / f"blocks-{i}"
            blocks += json.loads(path.read_bytes())
            os.remove(path)
        write_header(self._folder, self._header | {"blocks": sorted(blocks)})
        marker_of(self._folder).unlink()
        self._is_begun = False
        self._after()

    def _on_all(self, action: Callable[[], None]) -> None:
        """Have the leader do ``action``. The others wait for it, and fail if it does."""
        elsewhere = OSError(_ELSEWHERE)
        try:
            with failing_together(elsewhere) if self._together else nullcontext():
                if self._is_leader:
                    action()
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: BaseException) -> CheckpointError:
        if self._is_begun:  # the mark stays, since writes that are under way may add files
            shutil.rmtree(self._folder, ignore_errors=True)
        stage = "what was written cannot be read: " * isinstance(error, DamagedError)
        cause = first_cause(error)
        if not isinstance(error, OSError):  # TensorStore's errors have no number, and a long text
            cause = _why_no_room(self._folder.parent, self._bytes) or cause
        return CheckpointError(
            f"could not save to {self._folder.parent}: {stage}{cause}. Earlier saves are intact"
        )


def _as_array(x: Any) -> jax.Array | np.ndarray:
    """Of an array that each process has for itself, Orbax takes only a copy on the host."""
    x = without_key_type(x)
    is_own = jax.process_count() > 1 and getattr(x, "is_fully_addressable", True)
    return np.array(x) if is_own or not isinstance(x, jax.Array) else x


def _why_no_room(folder: Path, size: int) -> str | None:
    """The system's reason, if it would refuse so many bytes in ``folder``."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
        return os.strerror(errno.ENOSPC) if shutil.disk_usage(folder).free < size else None
    except OSError as error:
        return error.strerror


class Store:
    """A folder of snapshots, numbered in the order of saving. The last ``keep`` are kept."""

    def __init__(self, directory: str | os.PathLike[str], keep: int = 1) -> None:
        self.directory = local_path(directory).resolve()
        self._keep = keep

    def numbers(self) -> list[int]:
        """The numbers of the saves that are whole."""
        try:
            names = [x for x in os.listdir(self.directory) if x.isascii() and x.isdigit()]
            folders = (self.directory / name for name in names)
            return sorted(int(x.name) for x in folders if not marker_of(x).is_file() and x.is_dir())
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise unreadable(error, self.directory) from error

    def save(self, trees: dict[str, PyTree], data: dict[str, Any], kind: Kind = "model") -> None:
        """Write a new snapshot from this process alone, and wait for it."""
        self.begin_save(trees, data, kind, together=False).wait()

    def begin_save(
        self, trees: dict[str, PyTree], data: dict[str, Any], kind: Kind, together: bool
    ) -> Save:
        """Start a :class:`Save`. Only when it has been read back are the oldest ones removed."""

        def remove_oldest() -> None:
            for old in self.numbers()[: -self._keep]:
                with contextlib.suppress(OSError):
                    remove(self.directory / str(old))

        last = max(self.numbers(), default=0)
        last = highest(last)[0] if together else last
        return Save(self.directory / str(last + 1), trees, data, kind, remove_oldest, together)

    def to_resume(self, resume: bool | int) -> int | None:
        """The number of the checkpoint that ``resume`` asks for: none, the last, or itself."""
        folder = self.directory
        if is_save(folder):
            raise CheckpointError(
                f"{folder} is one checkpoint: give the folder that holds it, and its number "
                "as resume"
            )
        if resume is False and self.numbers():
            raise CheckpointError(f"{folder} has checkpoints: pass resume=True, or another folder")
        return max(self.numbers(), default=None) if isinstance(resume, bool) else resume

    def load(self, number: int | None = None) -> Snapshot:
        """As :meth:`read`, for a run to go on from. An error says how it still can."""
        return self.load_with(_in_memory, number)

    def load_with(self, use: Callable[[Snapshot], T], number: int | None = None) -> T:
        """As :meth:`load`, but ``use`` gets the arrays on disk, and reads what it needs of them.

        One of several processes also verifies no more than that.
        """
        try:
            return self._read_with(use, number)
        except DamagedError as error:
            earlier = [n for n in self.numbers() if n < (number or self.numbers()[-1])]
            way_out = "No earlier one is sound, so start a new run"
            if sound := self.last_sound(earlier):
                way_out = (
                    f"Checkpoint {sound} is sound: go on from it with resume={sound}, or "
                    f"--from-checkpoint {sound} on the command line"
                )
            raise DamagedError(f"{error}. {way_out}") from error

    def last_sound(self, numbers: list[int]) -> int | None:
        """The number of the last of these snapshots that can be read."""
        for number in reversed(numbers):
            with contextlib.suppress(DamagedError):
                folder = self.directory / str(number)
                for array in open_arrays(folder, read_header(folder)).values():
                    array.verify()
                return number
        return None

    def read(self, number: int | None = None) -> Snapshot:
        """Read and verify a snapshot, by default the last, and bring it to the current format."""
        return self._read_with(_in_memory, number)

    def _read_with(self, use: Callable[[Snapshot], T], number: int | None) -> T:
        numbers = self.numbers()
        if not numbers or (number is not None and number not in numbers):
            wanted = "no checkpoint" if number is None else f"no checkpoint {number}"
            raise CheckpointError(f"{self.directory} has {wanted}; it holds {numbers or 'none'}")
        chosen = numbers[-1] if number is None else number
        try:
            return read_save(self.directory / str(chosen), use)
        except DamagedError:
            if number is None and chosen not in self.numbers():  # a run has just saved a newer one
                return self._read_with(use, None)
            raise

    def peek(self) -> dict[str, Any]:
        """The last snapshot's data, quickly and unverified. It is empty if none can be read."""
        with contextlib.suppress(DamagedError):
            for number in self.numbers()[-1:]:
                return read_header(self.directory / str(number))["data"]
        return {}


class Saver:
    """Saves a run in the background, one save at a time, and tells when the next is due.

    That is after ``every_seconds`` or, if that is given, at each multiple of ``every_steps``. With
    ``together``, all processes must call the methods together, but for :meth:`is_due`.
    """

    def __init__(
        self,
        store: Store,
        every_seconds: float = math.inf,
        every_steps: int | None = None,
        together: bool = False,
    ) -> None:
        self.store = store
        self._every_seconds = every_seconds
        self._every_steps = every_steps
        self._together = together
        self._pending: Save | None = None
        self.count_from(0)

    def count_from(self, step: int) -> None:
        """Take the run for saved now, at this step."""
        self._saved_at = time.monotonic()
        self._saved_step = step

    def is_due(self, step: int) -> bool:
        if self._every_steps is not None:
            return step // self._every_steps > self._saved_step // self._every_steps
        has_advanced = step > self._saved_step
        return has_advanced and time.monotonic() - self._saved_at >= self._every_seconds

    def save(self, trees: dict[str, PyTree], data: dict[str, Any], kind: Kind, step: int) -> None:
        """Wait for the save before, and begin this one."""
        self.wait()
        self._pending = self.store.begin_save(trees, data, kind, self._together)
        self.count_from(step)

    def is_busy(self) -> bool:
        """Whether a save is being written. If it has failed, that is raised, once."""
        save = self.abandon()
        if save is not None and not save.is_done():
            self._pending = save
        return self._pending is not None

    def wait(self) -> None:
        """Wait until the latest save is on disk. If it has failed, that is raised, once."""
        save = self.abandon()
        if save is not None:
            save.wait()

    def abandon(self) -> Save | None:
        """Let go of the latest save, and return it."""
        save = self._pending
        self._pending = None
        return save


def read_save(folder: Path, use: Callable[[Snapshot], T]) -> T:
    """Call ``use`` on the snapshot in ``folder``, brought to the current format, and verify it."""
    if marker_of(folder).is_file():
        raise DamagedError(f"{folder} is not a finished save")
    header = read_header(folder)
    arrays = open_arrays(folder, header)
    migrated, kind = migrations.current(header, arrays)
    result = use(Snapshot(migrated, header["data"], kind))
    for array in arrays.values() if jax.process_count() == 1 else ():
        array.verify()  # the blocks that were not needed
    return result


def _in_memory(saved: Snapshot) -> Snapshot:
    return saved._replace(arrays={path: np.asarray(x) for path, x in saved.arrays.items()})


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Hold ``directory`` for this run. The system lets go of it when the process dies."""
    import filelock

    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise CheckpointError(f"another run is using {directory}") from None
    with lock:
        yield
