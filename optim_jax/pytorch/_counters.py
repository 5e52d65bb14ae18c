"""Setting every step counter in an optimizer's state."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax._trees import find


def at_step(state: optax.OptState, step: int) -> optax.OptState:
    """``state`` with its rules, schedules and wrappers at ``step``.

    A count that corrects an average, as in ``optax.ema``, stays: that average starts afresh.
    """

    def visit(node: Any) -> Any:
        if not _is_state(node):
            return node
        node = type(node)(*(at_step(child, step) for child in node))
        if isinstance(node, optax.MultiStepsState):
            return node._replace(gradient_step=jnp.full_like(node.gradient_step, step))
        if _counts_steps(node):
            return node._replace(count=jnp.full_like(node.count, step))
        return node

    return jax.tree.map(visit, state, is_leaf=_is_state)


def has_schedule(state: optax.OptState) -> bool:
    """Whether something in ``state``, other than a rule, acts on its step count."""
    return any(
        (_counts_steps(node) and not {"last_rate", "hyperparams"} & set(node._fields))
        or has_schedule(tuple(node))
        for node in find(state, _is_state)
    )


def _is_state(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _counts_steps(node: Any) -> bool:
    if "count" not in node._fields:
        return False
    averages = any(jnp.issubdtype(jnp.result_type(x), jnp.inexact) for x in jax.tree.leaves(node))
    return not averages or bool({"last_rate", "hyperparams"} & set(node._fields))
