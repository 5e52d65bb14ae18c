"""The checked arguments of ``make_train_step``."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import optax

from optim_jax import _checks, _patterns
from optim_jax._trees import PyTree, Scalar
from optim_jax.errors import OptionError
from optim_jax.optimizers.states import last_rates
from optim_jax.training.averaging import Average, Averaged
from optim_jax.training.extras import StepState, extras_of
from optim_jax.training.lazy import Select
from optim_jax.training.objective import Objective
from optim_jax.training.placement import Placement
from optim_jax.training.rates import RateFactor
from optim_jax.training.scaling import LossScale, first_scale
from optim_jax.training.state import TrainState


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """``make_train_step`` documents the fields. ``halts`` is true for ``nonfinite="raise"``."""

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
    pad: Callable[[PyTree], PyTree] | None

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

    def wanted(self, extras: StepState) -> set[str]:
        """The options that such a state must have. A rate that has been lowered stays so."""
        flags = {
            "rate_factor": self.adjustable_rate or extras.rate_factor is not None,
            "weight_average": self.average,
            "loss_scale": self.loss_scale,
        }
        return {name for name, flag in flags.items() if flag}

    def completed(self, state: TrainState) -> TrainState:
        """Return ``state`` with what the options keep in it, starting what it lacks afresh."""
        own, rate, average, scale = extras = extras_of(state)
        if self.adjustable_rate and rate is None:
            rate = RateFactor.first(own)
        if self.average and average is None:
            average = Averaged.empty(self.trainable(state.params), state.model_state)
        if self.loss_scale and scale is None:
            scale = first_scale(self.loss_scale)
        whole = StepState(own, rate, average, scale).only(self.wanted(extras))
        return state._replace(opt_state=whole.packed())

    def rates(self, extras: StepState) -> list[jax.Array]:
        """Return the learning rate of each group of parameters, as far as they are known."""
        own, factor = extras.optimizer_state, extras.rate_factor
        return last_rates(own) if factor is None else factor.rates(self.optimizer, own)

    def trainable(self, params: optax.Params) -> optax.Params:
        """Return ``params`` with None in the place of each frozen weight."""
        if not jax.tree.leaves(trainable := _patterns.trainable(params, self.frozen)):
            raise OptionError("nothing is left to train: every parameter is frozen or an integer")
        return trainable

    def coefficients(self, params: optax.Params) -> list[PyTree]:
        """Return the L1 and the L2 coefficient of each trainable weight."""
        trainable = self.trainable(params)
        each = (_patterns.spread(name, getattr(self, name), params, 0) for name in ("l1", "l2"))
        return [jax.tree.map(lambda c, w: None if w is None else c, x, trainable) for x in each]
