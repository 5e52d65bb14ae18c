"""A progress bar, and a line of results for each epoch."""

import contextlib
import sys
from typing import Any

from optim_jax._signals import print_or_stop
from optim_jax.distributed.processes import is_first
from optim_jax.training.engine import Engine
from optim_jax.training.run import Run

_UNSHOWN = {"epoch", "step", "examples", "valid_examples", "seconds", "seconds_per_batch"}
_UNSHOWN |= {"grad_norm", "learning_rate", "examples_per_second", "bytes_exchanged"}


class Progress:
    """Print each epoch's results to standard output, with a bar on standard error meanwhile."""

    def attach(self, engine: Engine) -> None:
        if not is_first():
            return
        engine.on("start", self._start, training=True)
        engine.on("update", self._advance)
        engine.on("end_epoch", self._report, order=1)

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
            title = f"epoch {run.epoch}/{run.epochs}"
            self._task = self._bar.add_task(title, total=run.total_batches)
            self._bar.start()
        self._bar.update(self._task, completed=run.batches)

    def _hide(self) -> None:
        if self._task is not None:
            with contextlib.suppress(OSError):  # the terminal has closed
                self._bar.stop()
            self._bar.remove_task(self._task)
            self._task = None

    def _report(self, run: Run) -> None:
        self._hide()
        record = run.history[-1]
        parts = [f"epoch {run.epoch:>{len(str(run.epochs))}}/{run.epochs}"]
        parts += [_format(name, value) for name, value in _shown(record)]
        print_or_stop("  ".join([*parts, f"{record['examples_per_second']:,.0f} examples/s"]))


def _shown(record: dict[str, Any]) -> list[tuple[str, Any]]:
    """The plain numbers: training before validation, and each one's loss first."""
    shown = [
        (name, value)
        for name, value in record.items()
        if name not in _UNSHOWN
        and isinstance(value, int | float)
        and (value or name not in ("penalty", "skipped"))
    ]
    return sorted(shown, key=lambda x: (x[0].startswith("valid_"), not x[0].endswith("loss")))


def _format(name: str, value: float) -> str:
    if "accuracy" in name:
        return f"{name} {value:.2%}"
    return f"{name} {value}" if isinstance(value, int) else f"{name} {value:#.4g}"
