"""Hooks that report the run's records: on the terminal, as JSON and to TensorBoard."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from optim_jax._files import local_path, replace_text
from optim_jax._json import to_json
from optim_jax._signals import print_or_stop
from optim_jax.distributed.processes import is_first
from optim_jax.engine.engine import Engine
from optim_jax.engine.records import progress_line
from optim_jax.engine.run import Order, Run
from optim_jax.errors import MissingExtraError


class Progress:
    """Print each record's results to standard output, with a bar on standard error meanwhile."""

    def attach(self, engine: Engine) -> None:
        """Register this hook. ``Engine(hooks=...)`` does that for you."""
        if not is_first():
            return
        engine.on("start", self._start, training=True)
        engine.on("update", self._advance, exact=False)
        engine.on("record", self._report, order=Order.REPORT)

    def _start(self, run: Run) -> None:
        from rich import console, progress

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            refresh_per_second=4,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task: progress.TaskID | None = None
        run.cleanup.callback(self._hide)

    def _advance(self, run: Run) -> None:
        if not (self._bar.console.is_terminal or self._bar.console.is_jupyter):
            return
        if self._task is None:
            title = "step" if run.steps else f"epoch {run.epoch}/{run.epochs}"
            self._task = self._bar.add_task(title, total=run.steps or run.total_batches)
            self._bar.start()
        self._bar.update(self._task, completed=run.step if run.steps else run.batches)

    def _hide(self) -> None:
        if self._task is not None:
            with contextlib.suppress(OSError):  # the terminal has closed
                self._bar.stop()
            self._bar.remove_task(self._task)
            self._task = None

    def _report(self, run: Run) -> None:
        self._hide()
        epochs = [record["epoch"] for record in run.history[-2:]]
        by_steps = run.steps or run.batches or epochs == [run.epoch] * 2
        print_or_stop(
            progress_line(run.history[-1], run.epochs, steps=run.steps if by_steps else None)
        )


class JsonLines:
    """Write each record of ``run.history`` as a line of JSON. NaN becomes null.

    A run that carries on from a checkpoint or a state replaces the lines of the epochs that it
    repeats. A new run refuses a file that has lines, unless ``overwrite`` is set.

    Args:
        path: The file to write.
        overwrite: Whether a new run may replace another's lines.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        self._path = local_path(path)
        self._overwrite = overwrite

    def attach(self, engine: Engine) -> None:
        """Register this hook. ``Engine(hooks=...)`` does that for you."""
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
        """Register this hook. ``Engine(hooks=...)`` does that for you."""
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


def write_records(path: Path, records: list[dict[str, Any]]) -> None:
    replace_text(path, "".join(map(_line, records)))


def append_record(path: Path, record: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_line(record))


def _line(record: dict[str, Any]) -> str:
    return json.dumps(to_json(record)) + "\n"
