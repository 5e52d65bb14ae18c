"""The schedulers that are made of others."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax._trees import Scalar
from optim_jax.errors import OptionError
from optim_jax.pytorch.lr_scheduler.base import (
    Scheduler,
    Stretched,
    check_base_rate,
    later_epochs,
    recurrence,
)
from optim_jax.pytorch.lr_scheduler.cycles import CosineAnnealingLR, CyclicLR, OneCycleLR
from optim_jax.pytorch.lr_scheduler.factors import MultiplicativeLR, Multiplying


class SequentialLR(Scheduler):
    """Follow each of ``schedulers`` in turn, from its epoch 0, and change at the ``milestones``.

    >>> from optim_jax.pytorch.lr_scheduler import ExponentialLR, LinearLR
    >>> parts = [LinearLR(1.0, start_factor=0.5, total_iters=2), ExponentialLR(1.0, gamma=0.1)]
    >>> [round(float(SequentialLR(1.0, parts, [2])(epoch)), 6) for epoch in range(4)]
    [0.5, 0.75, 1.0, 0.1]
    """

    lr: Scalar
    schedulers: Sequence[Scheduler]
    milestones: Sequence[int]
    last_epoch: int = -1

    def prepare(self) -> None:
        check_base_rate(self.lr)
        _check_members(self.schedulers)
        if any(isinstance(x, SequentialLR) for x in self.schedulers):
            raise OptionError("a SequentialLR cannot hold another: list all schedulers in one")
        if np.shape(self.milestones) != (len(self.schedulers) - 1,):
            raise OptionError(
                f"milestones must list {len(self.schedulers) - 1} epochs, one fewer than there "
                f"are schedulers, got {self.milestones!r}"
            )
        _checks.non_negative(milestones=self.milestones)
        if any(x % 1 for x in self.milestones) or list(self.milestones) != sorted(self.milestones):
            raise OptionError(f"milestones must be rising whole numbers, got {self.milestones!r}")
        self._base, members = _rebased(self.lr, self.schedulers)
        self._turns = list(zip([0, *map(int, self.milestones)], members, strict=True))
        self._opener = [member for start, member in self._turns if start == 0][-1]
        self._rate = self._in_turn if self._is_plain() else _simulated(self)

    def rate(self, epoch: jax.Array) -> Scalar:
        return self._rate(epoch)

    def cycles_momentum(self) -> bool:
        return any(member.cycles_momentum() for member in self.schedulers)

    def momentum_at(self, epoch: jax.Array) -> Scalar:
        # The optimizer keeps the momentum that a scheduler has set until another sets it.
        value = _last_to_cycle(self.schedulers).momentum_at(jnp.asarray(0))
        for (start, member), end in zip(self._turns, [*self.milestones, 2**31], strict=True):
            if member.cycles_momentum() and start < end:
                own = member.momentum_at(jnp.clip(epoch - start, 0, int(end) - start - 1))
                value = jnp.where(epoch >= start, own, value)
        return value

    def first(self, rate: Scalar) -> Scalar:
        if isinstance(self._opener, ChainedScheduler):  # PyTorch steps its members into epoch 0
            a, b = self._opener.change(np.zeros(1, int))
            return np.ravel(a * self._base + b)[0]
        return self._opener.first(self._base)

    def change(self, epochs: np.ndarray) -> tuple[Any, Any]:
        a = np.ones(len(epochs))
        b = np.zeros(len(epochs))
        for start, member in self._turns:
            own = epochs >= start
            a[own], b[own] = member.change(epochs[own] - start)
            if start and not isinstance(member, MultiplicativeLR):  # that one never starts afresh
                a[epochs == start] = 0
                b[epochs == start] = member.rate(jnp.asarray(0))
        return a, b

    def _is_plain(self) -> bool:
        """Whether each member gives the rates that it would give alone."""
        if any(isinstance(x, ChainedScheduler) for x in self.schedulers):
            return False
        if any(isinstance(x, MultiplicativeLR) and start for start, x in self._turns):
            return False
        if not isinstance(self._opener, Multiplying | CosineAnnealingLR):
            return True
        return _may_be_equal(self._base, self._opener.lr)

    def _in_turn(self, epoch: jax.Array) -> Scalar:
        value: Scalar = 0.0
        for start, member in self._turns:
            value = jnp.where(epoch >= start, member.rate(jnp.maximum(epoch - start, 0)), value)
        return value


class ChainedScheduler(Scheduler):
    """Let each of ``schedulers``, in order, change the rate in every epoch.

    ``lr`` is by default the first one's. Unless all of them only multiply the rate, the rates are
    computed beforehand for the first 2,097,152 epochs, after which the rate is NaN.
    """

    schedulers: Sequence[Scheduler]
    lr: Any = None
    last_epoch = -1

    def prepare(self) -> None:
        _check_members(self.schedulers)
        self.lr = self.schedulers[0].lr if self.lr is None else self.lr
        check_base_rate(self.lr)
        factors = [member for member in self.schedulers if isinstance(member, Multiplying)]
        if len(factors) == len(self.schedulers):
            self._rate = lambda epoch: self.lr * math.prod(x.scale(epoch) for x in factors)
        else:
            self._rate = _simulated(self)

    def rate(self, epoch: jax.Array) -> Scalar:
        return self._rate(epoch)

    def cycles_momentum(self) -> bool:
        return any(member.cycles_momentum() for member in self.schedulers)

    def momentum_at(self, epoch: jax.Array) -> Scalar:
        return _last_to_cycle(self.schedulers).momentum_at(epoch)

    def first(self, rate: Scalar) -> Scalar:
        return functools.reduce(lambda rate, member: member.first(rate), self.schedulers, rate)

    def change(self, epochs: np.ndarray) -> tuple[Any, Any]:
        a = 1.0
        b = 0.0
        for times, plus in (member.change(epochs) for member in self.schedulers):
            a = times * a
            b = times * b + plus
        return a, b


def _rebased(lr: Scalar, members: Sequence[Scheduler]) -> tuple[Scalar, list[Scheduler]]:
    """In PyTorch a cycle overwrites the optimizer's base rate for all that is created after it."""
    base = lr
    result = list[Scheduler]()
    for member in members:
        if isinstance(member, OneCycleLR):
            base = member.initial_lr
        elif isinstance(member, CyclicLR) and not result:
            base = member.base_lr
        elif base is not lr and _may_be_equal(member.lr, lr):
            member = dataclasses.replace(member, lr=base)  # type: ignore[type-var]
        result.append(member)
    return base, result


def _may_be_equal(a: Scalar, b: Scalar) -> bool:
    return _checks.known(a) is None or _checks.known(b) is None or bool(a == b)


def _simulated(scheduler: SequentialLR | ChainedScheduler) -> Callable[[jax.Array], Scalar]:
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        first = float(scheduler.first(scheduler.lr))
        return recurrence(first, *scheduler.change(later_epochs()))


def _last_to_cycle(members: Sequence[Scheduler]) -> Scheduler:
    return [member for member in members if member.cycles_momentum()][-1]


def _check_members(members: Any) -> None:
    if not isinstance(members, list | tuple) or not members:
        raise OptionError(f"schedulers must be a list of schedulers, got {members!r}")
    for member in members:
        if isinstance(member, Stretched):
            raise OptionError("put per_epoch around the whole scheduler, and not around a member")
        if not isinstance(member, Scheduler):
            raise OptionError(f"schedulers must be from lr_scheduler, got {member!r}")
        if member.last_epoch != -1:
            raise OptionError("give last_epoch to the whole scheduler, and not to a member")
