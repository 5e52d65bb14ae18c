"""One save, from the copy of its arrays to the moment when it appears under its number."""

import errno
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._trees import PyTree, leaf_names
from optim_jax.distributed.processes import failing_together, highest, is_first
from optim_jax.errors import CheckpointError
from optim_jax.training import migrations, orbax_io
from optim_jax.training.migrations import Kind
from optim_jax.training.snapshot import without_key_type
from optim_jax.training.stored import (
    Block,
    DamagedError,
    StoredArray,
    bounds_of,
    checksum,
    marker_of,
    remove,
    write_header,
)

_POLL_SECONDS = 0.05
_ELSEWHERE = "another process failed"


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
            writing = orbax_io.begin_write(self._folder, arrays, together)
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
            blocks += json.loads((path := self._folder / f"blocks-{i}").read_bytes())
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
        cause = orbax_io.cause(error)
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
