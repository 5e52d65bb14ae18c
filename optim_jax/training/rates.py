"""Lowering any optimizer's learning rate while it runs.

Our own rules are given the lower rate, which is exact for all of them. Other optimizers have theirs
built in, so their updates are scaled. That is the same thing unless the state depends on the rate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax._trees import find
from optim_jax.errors import OptionError
from optim_jax.optimizers.arithmetic import adjusted_rates
from optim_jax.optimizers.states import is_rule, last_rates
from optim_jax.training.optax_rate import optax_rate

_Result = tuple[optax.Updates, optax.OptState]
_TIED_TO_UPDATES = (
    optax.contrib.ScheduleFreeState,
    optax.contrib.SAMState,
    optax.LookaheadState,
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
)


class RateFactor(NamedTuple):
    """A ``factor`` on the rate, which takes none below ``floor``."""

    factor: Any
    floor: Any

    @classmethod
    def first(cls, state: optax.OptState) -> "RateFactor":
        """No change yet. An optimizer whose rate cannot be changed is refused."""

        def is_tied(node: Any) -> bool:
            return isinstance(node, _TIED_TO_UPDATES) or hasattr(node, "eval_params")

        if not _is_ours(state) and (tied := find(state, is_tied)):
            raise OptionError(
                "this optimizer's rate cannot be changed while it runs: it is not all from "
                f"optim_jax, and its {type(tied[0]).__name__} depends on the size of its updates"
            )
        return cls(jnp.ones([], float), jnp.zeros([], float))

    def of(self, rate: jax.Array) -> jax.Array:
        """What becomes of ``rate``."""
        return jnp.maximum(rate * self.factor, jnp.minimum(rate, self.floor)).astype(rate.dtype)

    def update(
        self, update: Callable[[], _Result], optimizer: optax.GradientTransformation, state: Any
    ) -> _Result:
        """Call the ``update`` of an optimizer that is in ``state``, at the changed rate."""
        if _is_ours(state):
            with adjusted_rates(self.of):
                return update()
        updates, state = update()
        share = self.factor
        for rate in _own_rates(optimizer, state)[:1]:
            share = jnp.where(rate * share < self.floor, self.of(rate) / rate, share)
            share = jnp.where(rate == 0, 1, share)
        return jax.tree.map(lambda u: (u * share).astype(u.dtype), updates), state

    def rates(self, optimizer: optax.GradientTransformation, state: Any) -> list[jax.Array]:
        """The true rates of the latest update, as far as they can be found."""
        rates = _own_rates(optimizer, state)
        return rates if _is_ours(state) else list(map(self.of, rates))

    def times(self, other: "RateFactor", state: optax.OptState) -> tuple["RateFactor", Any]:
        """This change and then another, and a ``state`` that reports its rates after that."""

        def report(node: Any) -> Any:
            return node._replace(last_rate=other.of(node.last_rate)) if is_rule(node) else node

        state = jax.tree.map(report, state, is_leaf=is_rule) if _is_ours(state) else state
        return RateFactor(self.factor * other.factor, other.floor + 0 * self.floor), state


def _own_rates(optimizer: optax.GradientTransformation, state: optax.OptState) -> list[jax.Array]:
    return last_rates(state) or [x for x in [optax_rate(optimizer, state)] if x is not None]


def _is_ours(state: optax.OptState) -> bool:
    """Whether our own rules take all the steps. ``set_to_zero`` takes none."""

    def is_divided(node: Any) -> bool:
        return isinstance(node, optax.PartitionState) or hasattr(node, "worker")

    parts = []
    for node in find(state, is_divided):
        if isinstance(node, optax.PartitionState):
            groups = (group.inner_state for group in node.inner_states.values())
            parts += [group for group in groups if not isinstance(group, optax.EmptyState)]
        elif not isinstance(node.worker.inner, optax.EmptyState):
            parts.append(node.worker.inner)
    return bool(find(state, is_rule)) and all(map(_is_ours, parts))
