"""Finding the PyTorch-style optimizers inside any chain or wrapper, with their settings.

A transformation is a pair of closures, so its settings cannot be read from outside. Instead we
call its ``update`` once, eagerly, and each of our optimizers reports itself in place of stepping.
What it reports is what it would use, whatever schedules and ``inject_hyperparams`` stand above it.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._trees import PyTree, find

_Arguments = ParamSpec("_Arguments")
_Transformation = TypeVar("_Transformation", bound=optax.GradientTransformation)

# These choose among PyTorch's kernels and change no equation.
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")


class Rule(NamedTuple):
    """One optimizer as it stands before its next step."""

    kind: str
    settings: dict[str, Any]
    scheduled: bool
    state: Any
    params: PyTree  # with holes for the parameters that are not this optimizer's


_reports: ContextVar[list[Rule] | None] = ContextVar("reports", default=None)


def _wanted() -> list[Rule] | None:
    return _reports.get()  # an update that named the variable itself could not be pickled for Ray


def discoverable(
    factory: Callable[_Arguments, _Transformation],
) -> Callable[_Arguments, _Transformation]:
    """Let :func:`rules_in` find the optimizers that ``factory`` builds."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def build(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Transformation:
        tx = factory(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()

        @functools.wraps(tx.update)
        def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
            if (reports := _wanted()) is None:
                return tx.update(grads, state, params, **extra)
            settings = {
                name: _plain(value(state.count.astype(int)) if callable(value) else value)
                for name, value in bound.arguments.items()
                if name not in _KERNEL_CHOICES
            }
            if settings.get("max_eval", 0) is None:  # PyTorch saves the value, not the default
                settings["max_eval"] = settings["max_iter"] * 5 // 4
            scheduled = callable(bound.arguments["lr"])
            reports.append(Rule(factory.__name__, settings, scheduled, state, grads))
            return grads, state

        return type(tx)(tx.init, update)

    return build


def rules_in(tx: optax.GradientTransformation, state: optax.OptState, params: PyTree) -> list[Rule]:
    """Every optimizer in ``tx``. Each one's ``state`` is the very object inside ``state``."""
    rules: list[Rule] = []
    zeros, loss = optax.tree.zeros_like(params), jnp.zeros([], float)
    token = _reports.set(rules)
    try:
        with jax.disable_jit():
            optax.with_extra_args_support(tx).update(
                zeros, state, params, value=loss, grad=zeros, value_fn=lambda *_, **__: loss
            )
    finally:
        _reports.reset(token)
    if not rules:
        raise ValueError("tx has no optimizer from optim_jax.pytorch, such as pytorch.Adam")
    if len(find(state, lambda node: any(node is rule.state for rule in rules))) != len(rules):
        raise ValueError(
            f"a wrapper in tx rebuilds the state of pytorch.{rules[0].kind}, so it cannot be "
            "located; convert the state of the optimizer without that wrapper"
        )
    return rules


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_plain(item) for item in value)
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return tuple(value.tolist()) if value.ndim else value.item()
    return value
