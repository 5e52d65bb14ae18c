"""What an ordinary hook sees of the run, and when each hook is called."""

import contextlib
import dataclasses
import enum
import json
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import optax

from optim_jax._json import decode, encode
from optim_jax._trees import PyTree
from optim_jax.checkpoint.migrations import current_position
from optim_jax.distributed.processes import from_each
from optim_jax.errors import CheckpointError, log
from optim_jax.metrics.totals import Totals
from optim_jax.step.state import TrainState

_COUNTERS = ("epoch", "step", "batches", "seconds", "best_epoch", "best_step")


def _no_position() -> None:
    return None


@dataclasses.dataclass
class Run:
    """One call of ``Engine.train`` or ``Engine.evaluate``, as it stands.

    The counters are Python integers, so reading them never waits for the device.

    Attributes:
        training: False during evaluation.
        state: The training state; a hook may replace it. The next step reuses its memory, so
            copy what you keep. None when bare weights are evaluated.
        totals: The sums of the metrics since the latest record.
        epochs: The number of the last epoch, or 0 if only ``steps`` limits the run.
        epoch: The current epoch, from 1.
        step: Updates so far.
        batches: Batches finished in this epoch or evaluation.
        total_batches: How many there will be, if that is known.
        batch: The current batch; a ``sample`` hook may replace it.
        metrics: The latest batch's metrics, on the device.
        history: A record for each finished epoch, and for each ``valid_every`` or ``log_every``
            steps. It has the means of the metrics since the one before, the validation's as
            ``valid_*``, and ``epoch``, ``step``, ``seconds``, ``seconds_per_batch`` and
            ``examples_per_second``. An evaluation has one dict at its end.
        best_params: The weights that ``KeepBest`` has kept.
        best_model_state: The model state that goes with them.
        best_epoch: The epoch that they are from.
        stopped: The reason given to :meth:`stop`.
        seconds: The time spent since the latest record.
        restored: Whether the run goes on from a checkpoint.
        cleanup: An ``ExitStack`` that closes when the run ends, even by an exception.
        best_step: The step after which the best weights were kept.
        steps: The number of the last step, or 0 if only ``epochs`` limits the run.
        valid_every: The steps between validations, if they do not follow the epochs.
        hook_state: Whatever hooks want to find again after a resume, each under a key of its own:
            numbers, text and small arrays, in lists, tuples and dicts.
        data_position: A function that tells where the batches have got to, for :meth:`progress`.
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
    best_step: int | None = None
    steps: int = 0
    valid_every: int | None = None
    hook_state: dict[str, Any] = dataclasses.field(default_factory=dict)
    data_position: Callable[[], dict[str, Any] | None] = dataclasses.field(
        default_factory=lambda: _no_position
    )

    @classmethod
    def for_evaluation(cls, epoch: int = 0, step: int = 0) -> "Run":
        """Begin an evaluation of the weights after that epoch and step. It has no state yet."""
        return cls(False, cast(TrainState, None), Totals(), epoch=epoch, step=step)

    def stop(self, reason: str = "stopped by a hook") -> None:
        """Take no further step. ``stopped`` keeps the first reason, and ``end`` hooks still run."""
        self.stopped = self.stopped or reason

    def progress(self) -> dict[str, Any]:
        """Describe the run apart from its arrays, for a checkpoint.

        Returns:
            JSON data with the counters, the history, the sums since its latest record, the hooks'
            state and the position in the batches.
        """
        history = json.loads(json.dumps(self.history, default=lambda array: array.tolist()))
        counters = {name: getattr(self, name) for name in _COUNTERS}
        try:
            hooks = encode(self.hook_state)
        except TypeError as error:
            raise CheckpointError(f"run.hook_state cannot be saved: {error}") from error
        positions = from_each(encoded_position(self.data_position()))
        rest = {"totals": self.totals.dump(), "hooks": hooks, "positions": positions}
        return counters | {"history": history} | rest

    def restore(self, state: TrainState, progress: dict[str, Any]) -> None:
        """Go on from a checkpoint. Call this in a ``start`` hook.

        Args:
            state: The saved state, from ``TrainStep.place``.
            progress: What :meth:`progress` returned when the state was saved.
        """
        vars(self).update({name: progress.get(name) for name in _COUNTERS})
        self.state = state
        self.history = progress["history"]
        self.restored = True
        self.totals.load(progress["totals"])
        self.hook_state = dict(decode(progress.get("hooks", [])))
        self.data_position = partial(_own_position, progress.get("positions", []))

    def restart_epoch(self) -> None:
        """Take this epoch again from the source's first batch. Call this in a ``start`` hook.

        The weights, the optimizer and the step go on. Use it when a resumed run has another source,
        or one whose order cannot be restored.
        """
        self.state = self.state._replace(batch=self.state.batch * 0)
        self.batches = 0
        self.data_position = dict

    def __repr__(self) -> str:
        return f"Run(epoch={self.epoch}, step={self.step}, stopped={self.stopped!r})"


def encoded_position(position: dict[str, Any] | None) -> Any:
    """JSON data for a position in the batches. It can do without a state that holds objects."""
    try:
        return encode(position)
    except TypeError as error:
        assert position is not None
        warnings.warn(
            f"the loader's state is not saved, as {error}. A resumed run will therefore draw the "
            "earlier batches again, to find its place",
            stacklevel=2,
        )
        return encode({key: value for key, value in position.items() if key != "states"})


def _own_position(positions: list[Any]) -> dict[str, Any] | None:
    """This process's position. With another number of processes, their shares may be others."""
    if len(positions) == jax.process_count():
        return current_position(decode(positions[jax.process_index()]))
    if not positions or positions[0] is None:
        return None
    doubt = f"it had {len(positions)} process(es), and now has {jax.process_count()}"
    if jax.process_count() == 1:
        return current_position(decode(positions[0]) | {"doubt": doubt})
    log.warning("the run may get its rows in another order, as %s", doubt)
    return None


class Order(enum.IntEnum):
    """When the ready-made hooks run among those of their event. Any number between them serves.

    Attributes:
        SAVE_ON_SIGNAL: After a signal, every checkpoint hook saves.
        INTERRUPT: Then the first of them ends the run.
        RESTORE: A checkpoint is restored, before any other hook looks at the run.
        DEFAULT: Your own hooks, which may add to a record.
        REPORT: The record is printed and logged.
        CHECK: A run that has diverged is ended.
        DECIDE: Hooks that watch a metric act on one that was added meanwhile.
        SAVE: A checkpoint is saved.
        AFTER_SAVE: What must not keep the last checkpoint from being written.
    """

    SAVE_ON_SIGNAL = -(10**9) - 1
    INTERRUPT = -(10**9)
    RESTORE = -100
    DEFAULT = 0
    REPORT = 1
    CHECK = 2
    DECIDE = 99
    SAVE = 100
    AFTER_SAVE = 101


class Handler(NamedTuple):
    """``Engine.on`` documents the fields."""

    event: str
    hook: Callable[[Run], Any]
    every: int
    training: bool | None
    order: int
    exact: bool


class Handlers:
    """At an epoch's end, the hooks of ``end_epoch`` and of ``record`` run in one order."""

    def __init__(self) -> None:
        self._lists: dict[str, list[Handler]] = defaultdict(list)

    def add(self, handler: Handler) -> None:
        own = self._lists["end_epoch" if handler.event == "record" else handler.event]
        own.append(handler)
        own.sort(key=lambda handler: handler.order)

    def fire(self, event: str, run: Run, count: int = 0, advance: int = 1) -> None:
        """Call the hooks whose ``every`` divides one of the ``advance`` numbers up to ``count``."""
        for handler in self._lists[event]:
            if count % handler.every < advance and handler.training in (None, run.training):
                handler.hook(run)

    def fire_after(self, run: Run, *, record: bool, epoch: bool) -> None:
        """Call the hooks for a new record, for the end of an epoch, or for both."""
        counts = {"record": record and len(run.history), "end_epoch": epoch and run.epoch}
        for handler in self._lists["end_epoch"]:
            count = counts[handler.event]
            if count and count % handler.every == 0 and handler.training is not False:
                handler.hook(run)

    def intervals(self, event: str) -> list[int]:
        """The ``every`` of each hook that must see training's very step."""
        own = (x for x in self._lists[event] if x.training is not False)
        return [x.every for x in own if x.exact or event != "update"]
