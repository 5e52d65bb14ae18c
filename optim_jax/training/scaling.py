"""Dynamic loss scaling, which keeps float16's small gradients from vanishing."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_jax import _checks
from optim_jax.errors import OptionError

# What is still not finite at this scale is no overflow.
LEAST_SCALE = 2.0**-16


class ScaleState(NamedTuple):
    """The ``scale``, the updates since it changed, and whether the next one is spoilt already."""

    scale: jax.Array
    good_updates: jax.Array
    has_overflowed: jax.Array


@dataclasses.dataclass(frozen=True)
class LossScale:
    """The settings of ``torch.amp.GradScaler``, for ``make_train_step(loss_scale=...)``.

    The backward pass runs on the loss times the scale, and its gradients are divided by it again.
    If one is not finite, the update is skipped and the scale shrinks.

    Attributes:
        init_scale: The first scale.
        growth_factor: What the scale is multiplied by when it grows.
        backoff_factor: What it is multiplied by after an overflow.
        growth_interval: The number of updates in a row without overflow after which it grows.
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000

    def __post_init__(self) -> None:
        _checks.finite(init_scale=self.init_scale, growth_factor=self.growth_factor)
        _checks.positive(init_scale=self.init_scale, backoff_factor=self.backoff_factor)
        _checks.below_one(backoff_factor=self.backoff_factor)
        _checks.counting(growth_interval=self.growth_interval)
        if self.growth_factor <= 1:
            raise OptionError(f"growth_factor must be above 1, got {self.growth_factor!r}")


def first_scale(settings: LossScale) -> ScaleState:
    return ScaleState(jnp.float32(settings.init_scale), jnp.int32(0), jnp.bool_(False))


def next_scale(settings: LossScale, old: ScaleState, overflows: jax.Array, due: Any) -> ScaleState:
    """The state after a batch. As in PyTorch, the scale changes only when an update is ``due``."""
    is_spoilt, good = old.has_overflowed | overflows, old.good_updates + 1
    grows, larger = good >= settings.growth_interval, old.scale * settings.growth_factor
    scale = jnp.where(grows & jnp.isfinite(larger), larger, old.scale)
    scale = jnp.where(is_spoilt, old.scale * settings.backoff_factor, scale)
    good = jnp.where(is_spoilt | grows, 0, good)
    kept = jnp.where(due, scale, old.scale), jnp.where(due, good, old.good_updates)
    return ScaleState(*kept, is_spoilt & jnp.logical_not(due))
