"""Hooks that write the run's records to files."""

import json
import math
import os
from pathlib import Path
from typing import Any

from optim_jax._files import local_path, replace_text
from optim_jax.distributed.processes import is_first
from optim_jax.errors import MissingExtraError
from optim_jax.training.engine import Engine
from optim_jax.training.handlers import Order
from optim_jax.training.run import Run


class JsonLines:
    """Write each record of ``run.history`` as a line of JSON. NaN becomes null.

    A run that carries on from a checkpoint or a state replaces the lines of the epochs that it
    repeats. A new run refuses a file that has lines, unless ``overwrite`` is set.

    Args:
        path: The file to write.
        overwrite: Whether a new run may replace another's lines.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        self._path, self._overwrite = local_path(path), overwrite

    def attach(self, engine: Engine) -> None:
        """Register this hook. ``Engine(hooks=...)`` does that for you.

        Args:
            engine: The engine to register with.
        """
        if not is_first():
            return
        engine.on("start", self._start, training=True)
        engine.on("record", self._append, order=Order.REPORT)

    def _start(self, run: Run) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        text = self._path.read_text(encoding="utf-8") if self._path.exists() else ""
        if run.restored:
            write_records(self._path, run.history)
        elif not is_new(run):
            lines = [line for line in text.splitlines(keepends=True) if line.endswith("\n")]
            replace_text(self._path, "".join(x for x in lines if json.loads(x)["step"] <= run.step))
        elif text and not self._overwrite:
            raise FileExistsError(f"{self._path} has another run's metrics; see overwrite=")
        else:
            replace_text(self._path, "")

    def _append(self, run: Run) -> None:
        append_record(self._path, run.history[-1])


class TensorBoard:
    """Log each record's numbers for TensorBoard, against the step. Needs the extra of that name.

    Args:
        directory: The folder for the event files.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        try:
            import tensorboardX
        except ImportError as error:
            raise MissingExtraError.naming("logging for TensorBoard", "tensorboard") from error
        path = str(local_path(directory).resolve())  # made absolute, it is never taken for a bucket
        self._open = lambda step: tensorboardX.SummaryWriter(path, purge_step=step + 1)

    def attach(self, engine: Engine) -> None:
        """Register this hook. ``Engine(hooks=...)`` does that for you.

        Args:
            engine: The engine to register with.
        """
        if not is_first():
            return
        engine.on("start", self._start, training=True)
        engine.on("record", self._write, order=Order.REPORT)

    def _start(self, run: Run) -> None:
        self._writer = run.cleanup.enter_context(self._open(run.step))

    def _write(self, run: Run) -> None:
        for name, value in run.history[-1].items():
            if isinstance(value, int | float) and name != "step":
                self._writer.add_scalar(name, value, run.step)
        self._writer.flush()


def is_new(run: Run) -> bool:
    """Whether a run has taken no batch yet. One from PyTorch has taken steps, but none here."""
    return run.epoch == 1 and run.batches == 0


def to_json(value: Any) -> Any:
    """``value`` with lists for arrays, and None for the numbers that JSON does not have."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_records(path: Path, records: list[dict[str, Any]]) -> None:
    replace_text(path, "".join(map(_line, records)))


def append_record(path: Path, record: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_line(record))


def _line(record: dict[str, Any]) -> str:
    return json.dumps(to_json(record)) + "\n"
