"""A list of arrays in a folder, written by Orbax and read by it or by TensorStore, its storage."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from optim_jax.errors import silenced

_PLAIN_NAME = re.compile(r"(?!.*\.__lock$)[\w .,+=@~()'&-]+")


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

    me, items = jax.process_index(), {str(i): like for i, like in wanted.items()}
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


def cause(error: BaseException) -> str:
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
        (link := Path(temporary, "link")).symlink_to(directory, target_is_directory=True)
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
