"""The schedulers that follow a cosine, or cycle the rate and the momentum."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax._trees import Scalar
from optim_jax.errors import OptionError
from optim_jax.pytorch.lr_scheduler.base import (
    Scheduler,
    check_base_rate,
    falling_cosine,
    power,
    share,
    traceable,
)


class CosineAnnealingLR(Scheduler):
    """Fall to ``eta_min`` in ``T_max`` epochs. As in PyTorch, the rate then rises again.

    >>> [round(float(CosineAnnealingLR(0.1, T_max=2)(epoch)), 6) for epoch in range(4)]
    [0.1, 0.05, 0.0, 0.05]
    """

    lr: Scalar
    T_max: int
    eta_min: Scalar = 0.0
    last_epoch: int = -1

    def prepare(self) -> None:
        check_base_rate(self.lr)
        _checks.positive(T_max=self.T_max)
        _checks.non_negative(eta_min=self.eta_min)

    def rate(self, epoch: jax.Array) -> Scalar:
        height = falling_cosine(share(epoch.astype(float) % (2 * self.T_max), self.T_max))
        return self.eta_min + (self.lr - self.eta_min) * height

    def first(self, rate: Scalar) -> Scalar:
        return rate

    def change(self, epochs: np.ndarray) -> tuple[Any, Any]:
        now, before = (np.cos(np.pi / 2 * x / self.T_max) ** 2 for x in (epochs, epochs - 1))
        leaves_bottom = (epochs - 1) % (2 * self.T_max) == self.T_max
        rise = (self.lr - self.eta_min) * np.sin(np.pi / 2 / self.T_max) ** 2
        a = np.where(leaves_bottom, 1.0, now / before)
        return a, np.where(leaves_bottom, rise, (1 - a) * self.eta_min)


class CosineAnnealingWarmRestarts(Scheduler):
    """Fall towards ``eta_min`` for ``T_0`` epochs, then restart for ``T_mult`` times as long."""

    lr: Scalar
    T_0: int
    T_mult: int = 1
    eta_min: Scalar = 0.0
    last_epoch: int = -1

    def prepare(self) -> None:
        check_base_rate(self.lr)
        _checks.counting(T_0=self.T_0, T_mult=self.T_mult)
        _checks.non_negative(eta_min=self.eta_min)

    def rate(self, epoch: jax.Array) -> Scalar:
        return self.eta_min + (self.lr - self.eta_min) * falling_cosine(share(*self.period(epoch)))

    def period(self, epoch: jax.Array) -> tuple[jax.Array, Scalar]:
        """The number of epochs since the latest restart, and from that to the next."""
        if self.T_mult == 1:
            return epoch % self.T_0, self.T_0
        starts = [0]
        length = int(self.T_0)
        while starts[-1] + length < 2**31:  # a logarithm could round to the wrong period
            starts.append(starts[-1] + length)
            length *= int(self.T_mult)
        index = jnp.sum(epoch[..., None] >= np.array(starts[1:], int), -1)
        lengths = jnp.array([*np.diff(starts), float(length)], float)
        return epoch - jnp.array(starts)[index], lengths[index]


class CyclicLR(Scheduler):
    """Go from ``base_lr`` up to ``max_lr`` and back, over and over (Smith, 2017).

    As in PyTorch, ``base_lr`` takes the place of ``lr``. With ``cycle_momentum``, an optimizer of
    ``optim_jax.pytorch`` takes its momentum, or its first beta, from this schedule's ``momentum``.
    ``scale_fn`` may be plain Python, as the function of :class:`LambdaLR` may.
    """

    lr: Scalar
    base_lr: Scalar
    max_lr: Scalar
    step_size_up: float = 2000
    step_size_down: float | None = None
    mode: str = "triangular"
    gamma: Scalar = 1.0
    scale_fn: Callable[[int], float] | None = None
    scale_mode: str = "cycle"
    cycle_momentum: bool = True
    base_momentum: Scalar = 0.8
    max_momentum: Scalar = 0.9
    last_epoch: int = -1

    def prepare(self) -> None:
        check_base_rate(self.lr)
        self._down = self.step_size_up if self.step_size_down is None else self.step_size_down
        _checks.non_negative(base_lr=self.base_lr, max_lr=self.max_lr, gamma=self.gamma)
        _checks.non_negative(base_momentum=self.base_momentum, max_momentum=self.max_momentum)
        _checks.non_negative(step_size_down=self._down)
        _checks.positive(step_size_up=self.step_size_up)
        _check_choice("scale_mode", self.scale_mode, "cycle", "iterations")
        modes: dict[str, Callable[[jax.Array], Scalar]] = {
            "triangular": lambda cycle: 1.0,
            "triangular2": lambda cycle: power(0.5, cycle - 1),
            "exp_range": lambda epoch: power(self.gamma, epoch),
        }
        if self.scale_fn is None:
            _check_choice("mode", self.mode, *modes)
            self._scale = modes[self.mode]
            self._by_cycle = self.mode != "exp_range"
        else:
            self._by_cycle = self.scale_mode == "cycle"
            self._scale = traceable("scale_fn", self.scale_fn, start=int(self._by_cycle))

    def rate(self, epoch: jax.Array) -> Scalar:
        return self.base_lr + (self.max_lr - self.base_lr) * self._height(epoch)

    def cycles_momentum(self) -> bool:
        return self.cycle_momentum

    def momentum_at(self, epoch: jax.Array) -> Scalar:
        return self.max_momentum - (self.max_momentum - self.base_momentum) * self._height(epoch)

    def _height(self, epoch: jax.Array) -> jax.Array:
        up = self.step_size_up
        down = self._down
        done, place = jnp.divmod(epoch.astype(float), up + down)
        height = jnp.where(place <= up, share(place, up), share(up + down - place, down or 1))
        return height * self._scale(done.astype(int) + 1 if self._by_cycle else epoch)


class OneCycleLR(Scheduler):
    """Rise to ``max_lr`` and then fall far below the start (Smith and Topin, 2019).

    As in PyTorch, the rates follow from ``max_lr`` alone; without it, ``lr`` is that peak. With
    ``cycle_momentum``, an optimizer of ``optim_jax.pytorch`` takes its momentum, or its first beta,
    from this schedule's ``momentum``. After its end, where PyTorch's fails, it keeps its last rate.

    >>> schedule = OneCycleLR(0.1, total_steps=10)
    >>> [round(float(x), 6) for x in (schedule(0), schedule(2), schedule.momentum(2))]
    [0.004, 0.1, 0.85]
    """

    lr: Scalar
    max_lr: Scalar | None = None
    total_steps: int | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    pct_start: float = 0.3
    anneal_strategy: str = "cos"
    cycle_momentum: bool = True
    base_momentum: Scalar = 0.85
    max_momentum: Scalar = 0.95
    div_factor: Scalar = 25.0
    final_div_factor: Scalar = 1e4
    three_phase: bool = False
    last_epoch: int = -1

    def prepare(self) -> None:
        check_base_rate(self.lr)
        self._peak = self.lr if self.max_lr is None else self.max_lr
        _checks.non_negative(max_lr=self._peak)
        _checks.non_negative(base_momentum=self.base_momentum, max_momentum=self.max_momentum)
        _checks.positive(div_factor=self.div_factor, final_div_factor=self.final_div_factor)
        _checks.up_to_one(pct_start=self.pct_start)
        _check_choice("anneal_strategy", self.anneal_strategy, "cos", "linear")
        if self.total_steps is not None:
            _checks.counting(total_steps=self.total_steps)
            self._total = self.total_steps
        elif self.epochs is not None and self.steps_per_epoch is not None:
            _checks.counting(epochs=self.epochs, steps_per_epoch=self.steps_per_epoch)
            self._total = self.epochs * self.steps_per_epoch
        else:
            raise OptionError("OneCycleLR needs total_steps, or epochs and steps_per_epoch")

    @property
    def initial_lr(self) -> Scalar:
        """The first rate."""
        return self._peak / self.div_factor

    def rate(self, epoch: jax.Array) -> Scalar:
        start = self.initial_lr
        return self._through(epoch, start, self._peak, start / self.final_div_factor)

    def cycles_momentum(self) -> bool:
        return self.cycle_momentum

    def momentum_at(self, epoch: jax.Array) -> Scalar:
        return self._through(epoch, self.max_momentum, self.base_momentum, self.max_momentum)

    def _through(self, epoch: jax.Array, start: Scalar, turn: Scalar, end: Scalar) -> jax.Array:
        rise = self.pct_start * self._total - 1
        points = [(0.0, start), (rise, turn), *[(2 * rise, start)] * self.three_phase]
        points.append((self._total - 1, end))
        # PyTorch still gives a value one step past the last point.
        now = jnp.where(epoch > self._total, self._total - 1, epoch).astype(float)
        value = None
        for (since, a), (until, b) in zip(points[-2::-1], points[:0:-1], strict=True):
            progress = share(now - since, until - since) if until != since else jnp.ones_like(now)
            left = falling_cosine(progress) if self.anneal_strategy == "cos" else 1 - progress
            own = b + (a - b) * left
            value = own if value is None else jnp.where(now <= until, own, value)
        return jnp.asarray(value)


def _check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
