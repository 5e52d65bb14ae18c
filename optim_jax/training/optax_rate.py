"""Finding the learning rate of one of Optax's own optimizers, which no state records.

It lies in a closure of ``optax.scale`` or ``optax.scale_by_schedule``. Optax does not promise that,
so callers also cope with finding none.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax._trees import find


def optax_rate(optimizer: optax.GradientTransformation, state: optax.OptState) -> jax.Array | None:
    """The rate of the latest update, if ``optimizer`` scales its updates in exactly one place."""
    if len(sizes := list(_step_sizes(optimizer))) != 1:
        return None
    if not callable(size := sizes[0]):
        return jnp.abs(jnp.asarray(size, jnp.float32))
    counters = find(state, lambda node: isinstance(node, optax.ScaleByScheduleState))
    if len(counters) != 1:
        return None
    return jnp.abs(jnp.asarray(size(jnp.maximum(jnp.max(counters[0].count) - 1, 0)), jnp.float32))


def _step_sizes(part: Any) -> Iterator[Any]:
    if isinstance(part, optax.GradientTransformation):
        yield from _step_sizes(part.update)
    elif isinstance(part, tuple | list | dict):
        for member in part.values() if isinstance(part, dict) else part:
            yield from _step_sizes(member)
    elif inspect.isfunction(part) and part.__module__.startswith("optax."):
        variables = inspect.getclosurevars(part).nonlocals
        if part.__qualname__.split(".")[0] in ("scale", "scale_by_schedule"):
            yield from (x for name, x in variables.items() if name.startswith("step_size"))
        else:
            yield from _step_sizes(dict(variables))
