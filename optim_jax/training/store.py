"""A folder of numbered snapshots, each of which appears whole or not at all."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from optim_jax._files import local_path
from optim_jax._trees import PyTree
from optim_jax.distributed.processes import highest
from optim_jax.errors import CheckpointError
from optim_jax.training import migrations
from optim_jax.training.migrations import Kind
from optim_jax.training.saving import Save
from optim_jax.training.snapshot import Snapshot
from optim_jax.training.stored import (
    DamagedError,
    is_save,
    marker_of,
    open_arrays,
    read_header,
    remove,
    unreadable,
)

T = TypeVar("T")


class Store:
    """A folder of snapshots, numbered in the order of saving. The last ``keep`` are kept."""

    def __init__(self, directory: str | os.PathLike[str], keep: int = 1) -> None:
        self.directory, self._keep = local_path(directory).resolve(), keep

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
