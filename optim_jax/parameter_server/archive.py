"""What a run on Ray keeps on disk. The driver writes it all, so no other node needs the folder."""

import contextlib
import json
import os
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import optax

from optim_jax._files import local_path
from optim_jax._trees import PyTree
from optim_jax.errors import CheckpointError, log
from optim_jax.parameter_server.tester import Best
from optim_jax.training.hooks.checkpoint import locked
from optim_jax.training.outline import outline
from optim_jax.training.policy import checkpoint_to_resume
from optim_jax.training.snapshot import Kind, Snapshot
from optim_jax.training.store import Store


class Archive:
    """``checkpoints/`` to resume from, the tester's snapshots in ``model/``, and its records."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        metadata: dict[str, Any] | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.directory = local_path(directory).resolve()
        self._checkpoints = Store(self.directory / "checkpoints", keep=3)
        self._snapshots = Store(self.directory / "model", keep=3)
        self.log_path = self.directory / "metrics.jsonl"
        self._metadata = json.loads(json.dumps(metadata or {}))
        cleanup.enter_context(locked(self._checkpoints.directory))
        # One thread saves, so that the workers need not wait for the disk.
        self._writer = cleanup.enter_context(ThreadPoolExecutor(1))
        self._saves: list[tuple[Store, Future[None]]] = []

    def open(self, resume: bool | int) -> Snapshot | None:
        """The checkpoint to go on from, if any."""
        folder = self.directory
        if resume is False and (self._snapshots.numbers() or self.log_path.exists()):
            raise CheckpointError(f"{folder} has a run: pass resume=True, or another folder")
        number = checkpoint_to_resume(self._checkpoints, resume)
        saved = None if number is None else self._checkpoints.load(number)
        if saved is not None and saved.kind != "ray":
            raise CheckpointError(f"the run in {folder} was not trained on Ray")
        return saved

    def best(self, params: optax.Params, model_state: PyTree) -> Best | None:
        """The last sound snapshot. It may be later than the last checkpoint, and still stands."""
        numbers = self._snapshots.numbers()
        number = self._snapshots.last_sound(numbers) or 0
        for damaged in (self._snapshots.directory / str(n) for n in numbers if n > number):
            log.warning("%s is damaged, and is set aside", damaged)
            shutil.move(damaged, tempfile.mkdtemp(prefix="damaged-", dir=damaged.parent))
        if not number:
            return None
        saved = self._snapshots.read(number)
        trees = saved.fill("params", params), saved.fill("model_state", model_state)
        return Best(saved.data["record"], *jax.device_get(trees))

    def keep(self, best: Best) -> None:
        trees = {"params": best.params, "model_state": best.model_state}
        self._save(self._snapshots, trees, {"record": best.record}, "model")

    def checkpoint(self, trees: dict[str, PyTree], data: dict[str, Any]) -> None:
        self._save(self._checkpoints, trees, data, "ray")

    def wait(self) -> None:
        """Wait for the saves in hand, and raise the error of one that failed."""
        for _, save in self._saves:
            save.result()

    def _save(
        self, store: Store, trees: dict[str, PyTree], data: dict[str, Any], kind: Kind
    ) -> None:
        """A save that has not begun gives way to this one, so a slow disk builds no queue."""
        earlier, self._saves = self._saves, []
        for where, save in earlier:
            if save.done():
                save.result()
            elif where is not store or not save.cancel():
                self._saves.append((where, save))
        weights = trees["weights" if kind == "ray" else "params"]
        shapes = {"params": outline(weights), "model_state": outline(trees["model_state"])}
        data = data | {"metadata": self._metadata, "outline": shapes}
        data = json.loads(json.dumps(data))  # a copy, as the run goes on
        self._saves.append((store, self._writer.submit(store.save, trees, data, kind)))


def part(saved: Snapshot | None, name: str) -> Snapshot | None:
    """One actor's share of a checkpoint, under the name ``state``."""
    own = None if saved is None else saved.part(name, "state")
    return Snapshot(own, {}) if own else None
