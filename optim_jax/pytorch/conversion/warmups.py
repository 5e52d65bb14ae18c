"""The schedules of Hugging Face's Trainer, as factors on the base rate."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._patterns import listing
from optim_jax.pytorch.lr_scheduler.base import falling_cosine


class _Run(NamedTuple):
    """The current ``step`` of a run of ``steps``, of which the first ``warmup`` warm up."""

    step: jax.Array
    warmup: int
    steps: int
    lr: float

    def progress(self, ahead: int = 0) -> jax.Array:
        return (self.step + ahead - self.warmup) / max(self.steps - self.warmup, 1)

    def after_warmup(self, factor: Any, rising: Any = None) -> jax.Array:
        rising = self.step / max(self.warmup, 1) if rising is None else rising
        return jnp.where(self.step < self.warmup, rising, jnp.maximum(factor, 0))


def _cosine(run: _Run, num_cycles: float = 0.5) -> jax.Array:
    return run.after_warmup(falling_cosine(2 * num_cycles * run.progress()))


def _restarts(run: _Run, num_cycles: int = 1) -> jax.Array:
    # In whole steps, so that rounding cannot move a restart.
    length = max(run.steps - run.warmup, 1)
    place = num_cycles * (run.step - run.warmup) % length / length
    return run.after_warmup(jnp.where(run.step < run.steps, falling_cosine(place), 0))


def _polynomial(run: _Run, lr_end: float = 1e-7, power: float = 1.0) -> jax.Array:
    left = jnp.clip(1 - run.progress(), 0, 1) ** power
    return run.after_warmup(_above(lr_end / run.lr, left))


def _inverse_sqrt(run: _Run, timescale: int | None = None) -> jax.Array:
    since = jnp.maximum(run.step - run.warmup, 0)
    return run.after_warmup((1 + since / (timescale or run.warmup or 10_000)) ** -0.5)


def _cosine_to_floor(
    run: _Run, num_cycles: float = 0.5, min_lr: float = 0.0, min_lr_rate: float | None = None
) -> jax.Array:
    floor = min_lr_rate or (min_lr or 0) / run.lr
    return run.after_warmup(_above(floor, falling_cosine(2 * num_cycles * run.progress())))


def _cosine_from_floor(
    run: _Run,
    num_cycles: float = 0.5,
    min_lr: float = 0.0,
    min_lr_rate: float | None = None,
    warmup_lr_rate: float | None = None,
) -> jax.Array:
    floor = min_lr_rate or (min_lr or 0) / run.lr
    rising = (run.step + 1) / max(run.warmup, 1)
    if warmup_lr_rate is not None:
        rising = _above(warmup_lr_rate, run.step / max(run.warmup - 1, 1))
    return run.after_warmup(_above(floor, falling_cosine(2 * num_cycles * run.progress(1))), rising)


def _stable_decay(
    run: _Run,
    num_decay_steps: int,
    num_stable_steps: int | None = None,
    warmup_type: str = "linear",
    decay_type: str = "cosine",
    min_lr_ratio: float = 0.0,
    num_cycles: float = 0.5,
) -> jax.Array:
    def falling(kind: str, progress: jax.Array, cycles: float = 0.5) -> jax.Array:
        x = jnp.clip(progress, 0, 1)
        shapes = {"linear": 1 - x, "cosine": falling_cosine(2 * cycles * x), "1-sqrt": 1 - x**0.5}
        return _above(min_lr_ratio, shapes[kind])

    start = (
        run.steps - num_decay_steps if num_stable_steps is None else run.warmup + num_stable_steps
    )
    decay = falling(decay_type, (run.step - start) / max(num_decay_steps, 1), num_cycles)
    later = jnp.where(run.step < start + num_decay_steps, decay, min_lr_ratio)
    return run.after_warmup(later, falling(warmup_type, 1 - run.step / max(run.warmup, 1)))


def _above(floor: float, factor: jax.Array) -> jax.Array:
    return floor + (1 - floor) * factor


# The Trainer passes no further arguments to the first two.
_KINDS: dict[str, Callable[..., Any]] = {
    "constant": lambda run, **_: jnp.ones_like(run.step),
    "constant_with_warmup": lambda run, **_: run.after_warmup(1.0),
    "linear": lambda run: run.after_warmup(1 - run.progress()),
    "cosine": _cosine,
    "cosine_with_restarts": _restarts,
    "polynomial": _polynomial,
    "inverse_sqrt": _inverse_sqrt,
    "cosine_with_min_lr": _cosine_to_floor,
    "cosine_warmup_with_min_lr": _cosine_from_floor,
    "warmup_stable_decay": _stable_decay,
}


def factor_of(
    kind: str, warmup: int, steps: int, lr: float, options: Mapping[str, Any]
) -> Callable[[Any], jax.Array]:
    """The function of the step for an ``lr_scheduler_type`` and its ``lr_scheduler_kwargs``."""
    advice = "pass scheduler= with the schedule itself"
    if kind not in _KINDS:
        raise ValueError(f"lr_scheduler_type={kind!r} is none of {listing(_KINDS)}; {advice}")
    try:
        inspect.signature(_KINDS[kind]).bind(None, **options)
    except TypeError as error:
        raise ValueError(f"lr_scheduler_kwargs do not fit {kind!r}: {error}; {advice}") from error
    return lambda step: _KINDS[kind](_Run(jnp.asarray(step, float), warmup, steps, lr), **options)
