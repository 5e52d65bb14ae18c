"""The schedulers that multiply the rate by a factor, or by a function of the epoch."""

import abc
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax._trees import Scalar
from optim_jax.errors import OptionError
from optim_jax.pytorch.lr_scheduler.base import (
    Scheduler,
    Table,
    check_base_rate,
    power,
    share,
    tabulated,
    traceable,
)


class Multiplying(Scheduler):
    """A scheduler whose rate is the base rate times a factor."""

    lr: Scalar

    def __post_init__(self) -> None:
        check_base_rate(self.lr)
        super().__post_init__()

    @abc.abstractmethod
    def scale(self, epoch: jax.Array) -> Scalar:
        """The factor on the base rate in ``epoch``."""

    @abc.abstractmethod
    def ratio(self, epochs: np.ndarray) -> Any:
        """The factor that the step into each epoch applies."""

    def rate(self, epoch: jax.Array) -> Scalar:
        return jnp.asarray(self.lr, float) * self.scale(epoch)

    def first(self, rate: Scalar) -> Scalar:
        return rate * self.scale(jnp.asarray(0))

    def change(self, epochs: np.ndarray) -> tuple[Any, Any]:
        return self.ratio(epochs), 0.0


class StepLR(Multiplying):
    """Multiply the rate by ``gamma`` every ``step_size`` epochs.

    >>> [round(float(StepLR(0.1, step_size=2)(epoch)), 6) for epoch in range(4)]
    [0.1, 0.1, 0.01, 0.01]
    """

    step_size: int
    gamma: Scalar = 0.1
    last_epoch: int = -1

    def prepare(self) -> None:
        _checks.counting(step_size=self.step_size)
        _checks.non_negative(gamma=self.gamma)

    def scale(self, epoch: jax.Array) -> Scalar:
        return power(self.gamma, epoch // self.step_size)

    def ratio(self, epochs: np.ndarray) -> Any:
        return np.where((epochs > 0) & (epochs % self.step_size == 0), self.gamma, 1.0)


class MultiStepLR(Multiplying):
    """Multiply the rate by ``gamma`` in each of the epochs that ``milestones`` lists."""

    milestones: Iterable[int]
    gamma: Scalar = 0.1
    last_epoch: int = -1

    def prepare(self) -> None:
        if not isinstance(self.milestones, Iterable):
            raise OptionError(f"milestones must list epochs, got {self.milestones!r}")
        listed = list(Counter(self.milestones).elements())
        _checks.non_negative(milestones=listed, gamma=self.gamma)
        if any(epoch % 1 for epoch in listed):  # PyTorch would never reach such a one
            raise OptionError(f"milestones must be whole numbers, got {listed!r}")
        self.milestones = sorted(map(int, listed))

    def scale(self, epoch: jax.Array) -> Scalar:
        return power(self.gamma, jnp.sum(epoch[..., None] >= np.array(self.milestones, int), -1))

    def ratio(self, epochs: np.ndarray) -> Any:
        before, upto = (
            np.searchsorted(list(self.milestones), epochs, x) for x in ("left", "right")
        )
        return float(self.gamma) ** (upto - before)


class ConstantLR(Multiplying):
    """Multiply the rate by ``factor`` during the first ``total_iters`` epochs."""

    factor: Scalar = 1 / 3
    total_iters: int = 5
    last_epoch: int = -1

    def prepare(self) -> None:
        _checks.up_to_one(factor=self.factor)
        _checks.non_negative(total_iters=self.total_iters)

    def scale(self, epoch: jax.Array) -> Scalar:
        # With total_iters=0, PyTorch never takes the factor back.
        is_over = (epoch >= self.total_iters) & (self.total_iters > 0)
        return jnp.where(is_over, 1, jnp.asarray(self.factor, float))

    def ratio(self, epochs: np.ndarray) -> Any:
        back = np.divide(1, self.factor)
        return np.select([epochs == 0, epochs == self.total_iters], [self.factor, back], 1.0)


class LinearLR(Multiplying):
    """Move the rate's factor from ``start_factor`` to ``end_factor`` in ``total_iters`` epochs."""

    start_factor: Scalar = 1 / 3
    end_factor: Scalar = 1.0
    total_iters: int = 5
    last_epoch: int = -1

    def prepare(self) -> None:
        _checks.up_to_one(start_factor=self.start_factor, end_factor=self.end_factor)
        _checks.positive(start_factor=self.start_factor)
        _checks.non_negative(total_iters=self.total_iters)

    def scale(self, epoch: jax.Array) -> Scalar:
        return self._at(share(jnp.minimum(epoch, self.total_iters), max(self.total_iters, 1)))

    def ratio(self, epochs: np.ndarray) -> Any:
        now, before = (self._at(x / max(self.total_iters, 1)) for x in (epochs, epochs - 1))
        is_over = epochs > self.total_iters
        return np.select([epochs == 0, is_over], [self.start_factor, 1.0], now / before)

    def _at(self, progress: Any) -> Any:
        return (1 - progress) * self.start_factor + progress * self.end_factor


class ExponentialLR(Multiplying):
    """Multiply the rate by ``gamma`` in every epoch."""

    gamma: Scalar
    last_epoch: int = -1

    def prepare(self) -> None:
        _checks.non_negative(gamma=self.gamma)

    def scale(self, epoch: jax.Array) -> Scalar:
        return power(self.gamma, epoch)

    def ratio(self, epochs: np.ndarray) -> Any:
        return float(self.gamma)


class PolynomialLR(Multiplying):
    """Multiply the rate by ``(1 - epoch / total_iters)**power``, which ends at zero."""

    total_iters: int = 5
    power: Scalar = 1.0
    last_epoch: int = -1

    def prepare(self) -> None:
        _checks.counting(total_iters=self.total_iters)
        _checks.non_negative(power=self.power)

    def scale(self, epoch: jax.Array) -> Scalar:
        left = jnp.maximum(self.total_iters - epoch, 0)
        return share(left, self.total_iters) ** jnp.asarray(self.power, float)

    def ratio(self, epochs: np.ndarray) -> Any:
        left = self.total_iters - epochs
        return np.where(left < 0, 1.0, left / (left + 1)) ** self.power


class LambdaLR(Scheduler):
    """Give the base rate times ``lr_lambda(epoch)``.

    The function may be plain Python, with ``if`` and ``math``. One that JAX cannot trace is called
    beforehand for the first 2,097,152 whole epochs, and under ``jit`` the rate of any other is NaN.

    >>> warm_up = LambdaLR(0.5, lambda epoch: min(1, epoch / 4))
    >>> float(jax.jit(warm_up)(2))
    0.25
    """

    lr: Scalar
    lr_lambda: Callable[[int], float]
    last_epoch: int = -1

    def prepare(self) -> None:
        check_base_rate(self.lr)
        self._scale = traceable("lr_lambda", self.lr_lambda)

    def rate(self, epoch: jax.Array) -> Scalar:
        return jnp.asarray(self.lr, float) * self._scale(epoch)


class MultiplicativeLR(Multiplying):
    """Multiply the rate by ``lr_lambda(epoch)`` in each epoch from 1 on.

    The products are computed beforehand for 2,097,152 epochs, after which the rate is NaN.
    """

    lr_lambda: Callable[[int], float]
    last_epoch: int = -1

    def prepare(self) -> None:
        self._ratios = tabulated("lr_lambda", self.lr_lambda, start=1)
        with np.errstate(over="ignore", invalid="ignore"):
            self._scale = Table(np.cumprod(np.append(1.0, self._ratios[1:])))

    def scale(self, epoch: jax.Array) -> Scalar:
        return self._scale(epoch)

    def ratio(self, epochs: np.ndarray) -> Any:
        # Only SequentialLR steps a scheduler into epoch 0.
        at_zero = float(self.lr_lambda(0)) if (epochs == 0).any() else np.nan
        return np.where(epochs == 0, at_zero, self._ratios[epochs])
