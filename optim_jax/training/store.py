"""A folder of numbered snapshots, each of which appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._files import local_path
from optim_jax._trees import PyTree
from optim_jax.distributed.processes import highest
from optim_jax.errors import CheckpointError
from optim_jax.training.saving import Save
from optim_jax.training.snapshot import Snapshot
from optim_jax.training.stored import DamagedError, open_arrays, read_header

T = TypeVar("T")


class Store:
    """A folder of snapshots, numbered in the order of saving. The last ``keep`` are kept."""

    def __init__(self, directory: str | os.PathLike[str], keep: int = 1) -> None:
        self.directory, self._keep = local_path(directory).resolve(), keep

    def numbers(self) -> list[int]:
        names = (path.name for path in self.directory.glob("*") if path.is_dir())
        return sorted(int(name) for name in names if name.isascii() and name.isdigit())

    def save(self, trees: dict[str, PyTree], data: dict[str, Any]) -> None:
        """Write a new snapshot from this process alone, and wait for it."""
        self.begin_save(trees, data, together=False).wait()

    def begin_save(self, trees: dict[str, PyTree], data: dict[str, Any], together: bool) -> Save:
        """Start a :class:`Save`. Only when it has been read back are the oldest ones removed."""

        def remove_oldest() -> None:
            for old in self.numbers()[: -self._keep]:
                with contextlib.suppress(OSError):  # a kill must not leave half of one
                    os.rename(self.directory / str(old), doomed := self.directory / f"{old}.tmp")
                    shutil.rmtree(doomed)

        last = max(self.numbers(), default=0)
        last = highest(last)[0] if together else last
        return Save(self.directory / str(last + 1), trees, data, remove_oldest, together)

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
            header = read_header(folder := self.directory / str(chosen))
            arrays = open_arrays(folder, header)
            current = arrays if header["format"] >= 3 else _to_format_3(arrays)
            result = use(Snapshot(current, header["data"]))
            for array in arrays.values() if jax.process_count() == 1 else ():
                array.verify()  # the blocks that were not needed
        except DamagedError:
            if number is None and chosen not in self.numbers():  # a run has just saved a newer one
                return self._read_with(use, None)
            raise
        return result

    def peek(self) -> dict[str, Any]:
        """The last snapshot's data, quickly and unverified. It is empty if none can be read."""
        with contextlib.suppress(DamagedError):
            for number in self.numbers()[-1:]:
                return read_header(self.directory / str(number))["data"]
        return {}


def _in_memory(saved: Snapshot) -> Snapshot:
    return Snapshot({path: np.asarray(x) for path, x in saved.arrays.items()}, saved.data)


def _to_format_3(arrays: dict[str, Any]) -> dict[str, Any]:
    """Add what accumulation now keeps. The weight -1 counts each batch as the next one."""
    added = {}
    for path, batches in arrays.items():
        owner, _, rest = path.partition("/")
        if rest == "accumulated/batches" and f"{owner}/fault/step" in arrays:
            added[f"{owner}/accumulated/examples"] = np.where(batches, -1, 0).astype("f4")
            added[f"{owner}/accumulated/loss"] = np.zeros(batches.shape, jnp.result_type(float))
    return arrays | added
