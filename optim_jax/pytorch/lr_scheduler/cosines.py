"""The schedulers that follow a cosine from the base rate down to ``eta_min``."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax._trees import Scalar
from optim_jax.pytorch.lr_scheduler.base import Scheduler, check_base_rate, falling_cosine, share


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
        starts, length = [0], int(self.T_0)
        while starts[-1] + length < 2**31:  # a logarithm could round to the wrong period
            starts.append(starts[-1] + length)
            length *= int(self.T_mult)
        index = jnp.sum(epoch[..., None] >= np.array(starts[1:], int), -1)
        lengths = jnp.array([*np.diff(starts), float(length)], float)
        return epoch - jnp.array(starts)[index], lengths[index]
