"""What an ordinary hook sees of the engine's work."""

import contextlib
import dataclasses
import json
from typing import Any

import optax

from optim_jax._trees import PyTree
from optim_jax.training.state import TrainState
from optim_jax.training.totals import Totals

_COUNTERS = ("epoch", "step", "batches", "seconds", "best_epoch")


@dataclasses.dataclass
class Run:
    """One call of ``Engine.train`` or ``Engine.evaluate``, as it stands.

    The counters are Python integers, so reading them never waits for the device.

    Attributes:
        training: False during evaluation.
        state: The training state; a hook may replace it. The next step reuses its memory, so
            copy what you keep. None when bare weights are evaluated.
        totals: The sums of the metrics of this epoch or evaluation so far.
        epochs: The number of the last epoch.
        epoch: The current epoch, from 1.
        step: Training batches taken so far.
        batches: Batches finished in this epoch or evaluation.
        total_batches: How many there will be, if that is known.
        batch: The current batch; a ``sample`` hook may replace it.
        metrics: The latest batch's metrics, on the device.
        history: A dict for each finished epoch, with the means of the metrics, the validation's
            as ``valid_*``, and ``epoch``, ``step``, ``seconds``, ``seconds_per_batch`` and
            ``examples_per_second``. An evaluation has one dict at its end.
        best_params: The weights that ``KeepBest`` has kept.
        best_model_state: The model state that goes with them.
        best_epoch: The epoch that they are from.
        stopped: The reason given to :meth:`stop`.
        seconds: The time spent in this epoch so far.
        restored: Whether the run goes on from a checkpoint.
        cleanup: An ``ExitStack`` that closes when the run ends, even by an exception.
    """

    training: bool
    state: TrainState
    totals: Totals
    epochs: int = 0
    epoch: int = 0
    step: int = 0
    batches: int = 0
    total_batches: int | None = None
    batch: PyTree = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_params: optax.Params | None = None
    best_model_state: PyTree = None
    stopped: str | None = None
    seconds: float = 0.0
    restored: bool = False
    cleanup: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    best_epoch: int | None = None

    def stop(self, reason: str = "stopped by a hook") -> None:
        """Take no further step. The ``end`` hooks still run.

        Args:
            reason: What ``stopped`` will say, unless the run has been stopped already.
        """
        self.stopped = self.stopped or reason

    def progress(self) -> dict[str, Any]:
        """Describe the run apart from its arrays, for a checkpoint.

        Returns:
            JSON data with the counters, the history and the sums of the current epoch.
        """
        history = json.loads(json.dumps(self.history, default=lambda array: array.tolist()))
        counters = {name: getattr(self, name) for name in _COUNTERS}
        return counters | {"history": history, "totals": self.totals.dump()}

    def restore(self, state: TrainState, progress: dict[str, Any]) -> None:
        """Go on from a checkpoint. Call this in a ``start`` hook.

        Args:
            state: The saved state, from ``TrainStep.place``.
            progress: What :meth:`progress` returned when the state was saved.
        """
        vars(self).update({name: progress.get(name) for name in _COUNTERS})
        self.state, self.history, self.restored = state, progress["history"], True
        self.totals.load(progress["totals"])

    def __repr__(self) -> str:
        return f"Run(epoch={self.epoch}, step={self.step}, stopped={self.stopped!r})"
