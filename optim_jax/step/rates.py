"""Lowering any optimizer's learning rate while it runs.

Our own rules take the extra argument ``adjust_rate``, which is exact for all of them. Others have
their rate built in, so their updates are scaled. That is the same unless the state depends on it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax._trees import find
from optim_jax.errors import OptionError
from optim_jax.optimizers.states import is_rule, last_rates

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
        if not _is_ours(state):
            _require_scalable(state)
        return cls(jnp.ones([], float), jnp.zeros([], float))

    def of(self, rate: jax.Array) -> jax.Array:
        """What becomes of ``rate``."""
        return jnp.maximum(rate * self.factor, jnp.minimum(rate, self.floor)).astype(rate.dtype)

    def update(self, update: Callable[..., _Result], state: optax.OptState) -> _Result:
        """Call the ``update`` of an optimizer that is in ``state``, at the changed rate."""
        if not _is_ours(state):
            return self._scaled(*update())
        asked = []

        def adjust_rate(rate: jax.Array) -> jax.Array:
            asked.append(rate)
            return self.of(rate)

        updates, new = update(adjust_rate=adjust_rate)
        if len(asked) >= len(_stepping_rules(state)):
            return updates, new
        if asked:
            raise OptionError(
                "the rate of one of the optimizers cannot be changed: have the transformation "
                "that wraps it pass on the extra arguments of update"
            )
        _require_scalable(state)  # a wrapper passes on no extra arguments
        return self._scaled(updates, new)[0], self.reported_in(new)

    def times(self, other: "RateFactor", state: optax.OptState) -> tuple["RateFactor", Any]:
        """This change and then another, and a ``state`` that reports its rates after that."""
        both = RateFactor(self.factor * other.factor, other.floor + 0 * self.floor)
        return both, other.reported_in(state) if _is_ours(state) else state

    def _scaled(self, updates: optax.Updates, state: optax.OptState) -> _Result:
        share = self.factor
        for rate in last_rates(state)[:1]:
            share = jnp.where(rate * share < self.floor, self.of(rate) / rate, share)
            share = jnp.where(rate == 0, 1, share)
        return jax.tree.map(lambda u: (u * share).astype(u.dtype), updates), state

    def reported_in(self, state: optax.OptState) -> optax.OptState:
        """The same state, in which the rules report their rates after this change."""

        def report(node: Any) -> Any:
            return node._replace(last_rate=self.of(node.last_rate)) if is_rule(node) else node

        return jax.tree.map(report, state, is_leaf=is_rule)


def current_rates(state: optax.OptState, factor: RateFactor | None) -> list[jax.Array]:
    """The rate of each group of parameters in the latest update, if the state records it."""
    rates = last_rates(state)
    return rates if factor is None or _is_ours(state) else list(map(factor.of, rates))


def _require_scalable(state: optax.OptState) -> None:
    tied = find(state, lambda x: isinstance(x, _TIED_TO_UPDATES) or hasattr(x, "eval_params"))
    if tied:
        raise OptionError(
            "this optimizer's rate cannot be changed while it runs: it is not all from "
            f"optim_jax, and its {type(tied[0]).__name__} depends on the size of its updates"
        )


def _stepping_rules(state: optax.OptState) -> list[Any]:
    """The rules' states that have the run's rate. A server's has it only if no worker's does."""
    rules = []
    for node in find(state, lambda node: is_rule(node) or hasattr(node, "worker")):
        if is_rule(node):
            rules.append(node)
        else:
            rules += find(node.worker, is_rule) or find(node.server, is_rule)
    return rules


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
