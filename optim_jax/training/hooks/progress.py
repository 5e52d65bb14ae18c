"""A progress bar, and a line of results for each epoch."""

import contextlib
import sys

from optim_jax._signals import print_or_stop
from optim_jax.distributed.processes import is_first
from optim_jax.training.engine import Engine
from optim_jax.training.handlers import Order
from optim_jax.training.policy import progress_line
from optim_jax.training.run import Run


class Progress:
    """Print each record's results to standard output, with a bar on standard error meanwhile."""

    def attach(self, engine: Engine) -> None:
        """Register this hook. ``Engine(hooks=...)`` does that for you.

        Args:
            engine: The engine to register with.
        """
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
