"""The events, and what a hook inside the step sees and returns."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import optax

from optim_jax._trees import PyTree

HOST_EVENTS = ("start", "start_epoch", "sample", "update", "end_epoch", "record", "end")
# Each traced event, with the field of `Trace` that its hooks may replace.
TRACED_EVENTS = {
    "forward": "output",
    "forward_criterion": "loss",
    "backward_criterion": "output_grad",
    "backward": "grads",
}


@dataclasses.dataclass(frozen=True)
class Trace:
    """What a hook inside the jitted step sees. The arrays are tracers, without values.

    Attributes:
        training: False during evaluation. A plain bool.
        epoch: The current epoch, from 1.
        step: The current step, from 1.
        params: All the weights.
        batch: The batch.
        output: The model's output; without a criterion, the loss.
        loss: From ``forward_criterion`` on, the loss without penalties.
        output_grad: From ``backward_criterion`` on, its gradient with respect to ``output``.
        grads: At ``backward``, its gradient with respect to the weights, before penalties, noise
            and clipping. Frozen weights have None.
    """

    training: bool
    epoch: jax.Array
    step: jax.Array
    params: optax.Params
    batch: PyTree
    output: PyTree = None
    loss: PyTree = None
    output_grad: PyTree = None
    grads: PyTree = None


@dataclasses.dataclass(frozen=True)
class Replace:
    """A traced hook returns this to swap the value of its event.

    Attributes:
        value: The new value, which has the old one's shapes unless the event is ``forward``.
        metrics: Metrics to report as well.

    >>> def halve_gradients(trace):
    ...     return Replace(jax.tree.map(lambda g: g / 2, trace.grads))
    """

    value: PyTree
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)


TracedHook: TypeAlias = Callable[[Trace], Replace | Mapping[str, Any] | None]


def check_event(event: str, *, traced: bool) -> None:
    """Refuse an unknown event, and one of the other kind."""
    if event in (TRACED_EVENTS if traced else HOST_EVENTS):
        return
    if event in TRACED_EVENTS:
        raise ValueError(
            f"{event!r} happens inside the jitted step, where ordinary Python does not run: "
            f"register a pure function with engine.trace({event!r})"
        )
    if event in HOST_EVENTS:
        raise ValueError(
            f"{event!r} happens outside the jitted step: register with engine.on({event!r})"
        )
    close = difflib.get_close_matches(str(event), [*HOST_EVENTS, *TRACED_EVENTS], n=1)
    raise ValueError(
        f"unknown event {event!r}{f' (did you mean {close[0]!r}?)' if close else ''}: `on` takes "
        f"{', '.join(HOST_EVENTS)}; `trace` takes {', '.join(TRACED_EVENTS)}"
    )
