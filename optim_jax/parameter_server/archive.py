"""What a run on Ray keeps on disk. The driver writes it all, so no other node needs the folder."""

import contextlib
import json
import os
import shutil
import tempfile
from typing import Any

import jax
import optax

from optim_jax._files import local_path
from optim_jax._json import outline
from optim_jax._trees import PyTree
from optim_jax.checkpoint.store import Saver, Snapshot, Store, locked
from optim_jax.errors import CheckpointError, log
from optim_jax.parameter_server.tester import Best


class Archive:
    """``checkpoints/`` to resume from, the tester's snapshots in ``model/``, and its records."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        metadata: dict[str, Any] | None,
        every_seconds: float,
        every_steps: int | None,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.directory = local_path(directory).resolve()
        self._checkpoints = Store(self.directory / "checkpoints", keep=3)
        self._snapshots = Store(self.directory / "model", keep=3)
        self.log_path = self.directory / "metrics.jsonl"
        self._metadata = json.loads(json.dumps(metadata or {}))
        cleanup.enter_context(locked(self._checkpoints.directory))
        self.saver = Saver(self._checkpoints, every_seconds, every_steps)
        self._best_saver = Saver(self._snapshots)
        cleanup.callback(self.saver.wait)
        cleanup.callback(self._best_saver.wait)

    def open(self, resume: bool | int) -> Snapshot | None:
        """The checkpoint to go on from, if any."""
        folder = self.directory
        if resume is False and (self._snapshots.numbers() or self.log_path.exists()):
            raise CheckpointError(f"{folder} has a run: pass resume=True, or another folder")
        number = self._checkpoints.to_resume(resume)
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
        data = {"record": best.record} | self._about(best.params, best.model_state)
        self._best_saver.save(trees, data, "model", best.record["step"])

    def checkpoint(self, trees: dict[str, PyTree], data: dict[str, Any]) -> None:
        about = self._about(trees["weights"], trees["model_state"])
        self.saver.save(trees, data | about, "ray", data["step"])

    def wait(self) -> None:
        """Wait for the saves in hand, and raise the error of one that failed."""
        self._best_saver.wait()
        self.saver.wait()

    def _about(self, params: optax.Params, model_state: PyTree) -> dict[str, Any]:
        shapes = {"params": outline(params), "model_state": outline(model_state)}
        return {"metadata": self._metadata, "outline": shapes}


def part(saved: Snapshot | None, name: str) -> Snapshot | None:
    """One actor's share of a checkpoint, under the name ``state``."""
    own = None if saved is None else saved.part(name, "state")
    return Snapshot(own, {}) if own else None
