"""The schedulers that take a function of the epoch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._trees import Scalar
from optim_jax.pytorch.lr_scheduler import tables
from optim_jax.pytorch.lr_scheduler.base import Scheduler, check_base_rate
from optim_jax.pytorch.lr_scheduler.factors import Multiplying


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
        self._scale = tables.traceable("lr_lambda", self.lr_lambda)

    def rate(self, epoch: jax.Array) -> Scalar:
        return jnp.asarray(self.lr, float) * self._scale(epoch)


class MultiplicativeLR(Multiplying):
    """Multiply the rate by ``lr_lambda(epoch)`` in each epoch from 1 on.

    The products are computed beforehand for 2,097,152 epochs, after which the rate is NaN.
    """

    lr_lambda: Callable[[int], float]
    last_epoch: int = -1

    def prepare(self) -> None:
        self._ratios = tables.values("lr_lambda", self.lr_lambda, start=1)
        with np.errstate(over="ignore", invalid="ignore"):
            self._scale = tables.Table(np.cumprod(np.append(1.0, self._ratios[1:])))

    def scale(self, epoch: jax.Array) -> Scalar:
        return self._scale(epoch)

    def ratio(self, epochs: np.ndarray) -> Any:
        # Only SequentialLR steps a scheduler into epoch 0.
        at_zero = float(self.lr_lambda(0)) if (epochs == 0).any() else np.nan
        return np.where(epochs == 0, at_zero, self._ratios[epochs])
