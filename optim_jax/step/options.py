"""The options of a step. ``make_train_step`` documents them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import jax
import optax

from optim_jax import _checks, _patterns
from optim_jax._trees import PyTree, Scalar
from optim_jax.errors import OptionError
from optim_jax.metrics.measures import Metric
from optim_jax.step.averaging import Average, Averaged
from optim_jax.step.events import TracedHook
from optim_jax.step.lazy import Select
from optim_jax.step.mixed_precision import LossScale, first_scale
from optim_jax.step.objective import Objective
from optim_jax.step.placement import Placement
from optim_jax.step.rates import RateFactor
from optim_jax.step.state import TrainState


class ModelOptions(TypedDict, total=False):
    """The options that say how the model is called and scored, in training and in evaluation."""

    criterion: Callable[[Any, Any], Any] | None
    metrics: Mapping[str, Metric] | None
    target: str | None
    ignore_index: int | None
    pad: Callable[[PyTree], PyTree] | Literal[False] | None
    compute_dtype: jax.typing.DTypeLike | None
    full_precision: PyTree
    traced_hooks: Mapping[str, Sequence[TracedHook]] | None


class UpdateOptions(ModelOptions, total=False):
    """Those, and the options that say how one worker gets from a gradient to new weights."""

    l1: PyTree
    l2: PyTree
    noise: Scalar
    clip_norm: Scalar | None
    frozen: PyTree
    lazy: Mapping[str, Select] | None
    accumulate: int
    nonfinite: Literal["raise", "skip"]
    eval_params: Callable[[optax.OptState, optax.Params], optax.Params]
    average: Average | None
    loss_scale: LossScale | bool
    adjustable_rate: bool
    donate: bool


class StepOptions(UpdateOptions, total=False):
    """All the options."""

    workers: int | None


def model_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Pick out the :class:`ModelOptions`."""
    return {name: x for name, x in options.items() if name in ModelOptions.__optional_keys__}


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """The checked options, as the step uses them. ``halts`` is true for ``nonfinite="raise"``."""

    objective: Objective
    optimizer: optax.GradientTransformation
    placement: Placement
    l1: PyTree
    l2: PyTree
    noise: Scalar
    clip_norm: Scalar | None
    frozen: PyTree
    lazy: Mapping[str, Select]
    accumulate: int
    halts: bool
    eval_params: Callable[[optax.OptState, optax.Params], optax.Params]
    average: Average | None
    loss_scale: LossScale | None
    adjustable_rate: bool

    def __post_init__(self) -> None:
        if not isinstance(self.average, Average | None):
            raise TypeError(f"average must be EMA(decay) or SWA(), got {self.average!r}")
        if not isinstance(self.loss_scale, LossScale | None):
            raise TypeError(f"loss_scale must be True or a LossScale, got {self.loss_scale!r}")
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(f"optimizer must have init and update, got {self.optimizer!r}")
        for name in ("l1", "l2"):
            for c in jax.tree.leaves(getattr(self, name)):
                _checks.non_negative(**{name: c})
        _checks.non_negative(noise=self.noise)
        _checks.positive(clip_norm=_checks.optional(self.clip_norm))
        _checks.counting(accumulate=self.accumulate)
        if self.lazy and (self.accumulate > 1 or self.placement.workers is not None):
            raise OptionError("lazy updates go with neither accumulate nor workers")

    def is_complete(self, state: TrainState) -> bool:
        """Whether :meth:`completed` would leave ``state`` as it is."""
        return (
            (state.rate_factor is not None or not self.adjustable_rate)
            and (state.average is None) == (self.average is None)
            and (state.loss_scale is None) == (self.loss_scale is None)
        )

    def completed(self, state: TrainState) -> TrainState:
        """Start what the options keep in the state, and drop the rest. A lowered rate stays so."""
        if self.adjustable_rate and state.rate_factor is None:
            state = state._replace(rate_factor=RateFactor.first(state.opt_state))
        if self.average is None:
            state = state._replace(average=None)
        elif state.average is None:
            average = Averaged.empty(self.trainable(state.params), state.model_state)
            state = state._replace(average=average)
        if self.loss_scale is None:
            return state._replace(loss_scale=None)
        return state._replace(loss_scale=state.loss_scale or first_scale(self.loss_scale))

    def trainable(self, params: optax.Params) -> optax.Params:
        """Return ``params`` with None in the place of each frozen weight."""
        trainable = _patterns.trainable(params, self.frozen)
        if not jax.tree.leaves(trainable):
            raise OptionError("nothing is left to train: every parameter is frozen or an integer")
        return trainable

    def coefficients(self, params: optax.Params) -> list[PyTree]:
        """Return the L1 and the L2 coefficient of each trainable weight."""
        trainable = self.trainable(params)
        each = (_patterns.spread(name, getattr(self, name), params, 0) for name in ("l1", "l2"))
        return [jax.tree.map(lambda c, w: None if w is None else c, x, trainable) for x in each]
