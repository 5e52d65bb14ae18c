"""Averages of the weights along a run, as in ``torch.optim.swa_utils``."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._sharding import zeros_like
from optim_jax._trees import PyTree, widen
from optim_jax.errors import OptionError
from optim_jax.optimizers.arithmetic import zero_count, zeros
from optim_jax.optimizers.evaluation import map_weights


class Averaged(NamedTuple):
    """The average of so many ``models``: its weights, and the model state that goes with them."""

    models: jax.Array
    weights: optax.Params
    statistics: PyTree

    @classmethod
    def empty(cls, params: optax.Params, model_state: PyTree) -> "Averaged":
        return cls(zero_count(), zeros(params), jax.tree.map(zeros_like, model_state))

    def eval_params(self, params: optax.Params) -> optax.Params:
        """The average, or ``params`` until it has begun."""
        return map_weights(lambda w, x: jnp.where(self.models > 0, x, w), params, self.weights)

    def eval_model_state(self, model_state: PyTree) -> PyTree:
        """The same for the model state."""
        return optax.tree.where(self.models > 0, self.statistics, model_state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Average(abc.ABC):
    """When the weights are taken into an average. A subclass says with what share."""

    start: int = 0
    every: int | None = None
    use_buffers: bool = False

    def __post_init__(self) -> None:
        _checks.counting(every=_checks.optional(self.every))
        if not isinstance(self.start, int) or self.start < 0:
            raise OptionError(f"start must be a whole number of steps, got {self.start!r}")

    @abc.abstractmethod
    def gain(self, models: jax.Array) -> Any:
        """The share of a model that joins ``models`` others."""

    def is_due(self, step: jax.Array, has_updated: jax.Array) -> jax.Array:
        """Whether to take the weights after this ``step``, counted from 1."""
        on_turn = has_updated if self.every is None else (step - self.start) % self.every == 0
        return on_turn & (step > self.start)

    def add(self, old: Averaged, params: optax.Params, model_state: PyTree, due: Any) -> Averaged:
        """Take one more model into the average, if that is ``due``."""
        gain = jnp.where(old.models == 0, 1, self.gain(old.models))

        def mix(mean: jax.Array, x: jax.Array) -> jax.Array:
            if not jnp.issubdtype(mean.dtype, jnp.inexact):
                return x
            wide = widen(mean)
            return (wide + gain.astype(wide.dtype) * (widen(x) - wide)).astype(mean.dtype)

        if self.use_buffers:
            model_state = jax.tree.map(mix, old.statistics, model_state)
        new = Averaged(old.models + 1, jax.tree.map(mix, old.weights, params), model_state)
        return optax.tree.where(due, new, old)


@dataclasses.dataclass(frozen=True)
class EMA(Average):
    """An exponential moving average of the weights, for ``make_train_step(average=...)``.

    It starts as a copy of the weights, and then follows ``a = decay * a + (1 - decay) * w``.

    Attributes:
        decay: The share of the average that is kept each time.
        start: The number of steps before the averaging begins.
        every: The steps between two of the weights that are averaged. None takes every update's.
        use_buffers: Whether to average the model state too, and not only to copy it.
    """

    decay: float = 0.999

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.up_to_one(decay=self.decay)

    def gain(self, models: jax.Array) -> Any:
        """Give the share of the next model.

        Args:
            models: How many are in the average.

        Returns:
            ``1 - decay``.
        """
        return jnp.asarray(1 - self.decay, float)


@dataclasses.dataclass(frozen=True)
class SWA(Average):
    """The plain mean of the weights (Izmailov et al., 2018), for ``make_train_step(average=...)``.

    To average the ends of the epochs after the fifth, with ``n`` updates in each, give
    ``SWA(start=5 * n, every=n)``.

    Attributes:
        start: The number of steps before the averaging begins.
        every: The steps between two of the weights that are averaged. None takes every update's.
        use_buffers: Whether to average the model state too, and not only to copy it.
    """

    def gain(self, models: jax.Array) -> Any:
        """Give the share of the next model.

        Args:
            models: How many are in the average.

        Returns:
            ``1 / (models + 1)``.
        """
        return 1 / (models.astype(float) + 1)
