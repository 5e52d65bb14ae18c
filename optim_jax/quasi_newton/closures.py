"""An Optax transformation around a method that evaluates the loss itself, on a flat vector."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax import _checks
from optim_jax._branches import by_platform
from optim_jax._sharding import like
from optim_jax._trees import Scalar, widen
from optim_jax.optimizers.arithmetic import first_rate, rate_at
from optim_jax.quasi_newton.state import BFGSState, LBFGSState
from optim_jax.quasi_newton.vectors import Flattener, ValueAndGrad, largest, real_scalar

State = TypeVar("State", LBFGSState, BFGSState)
_REASON = (
    "A quasi-Newton method was given updates that differ from grad, so something before it changed "
    "the gradient. It differentiates value_fn itself and compares successive gradients, so a "
    "penalty, noise, clipping or accumulation before it would be lost or would corrupt its "
    "history. Add penalties to value_fn, and use a line search in place of clipping"
)
_ROUNDING = 8  # units in the last place by which two computations of one gradient may differ


def with_closure(
    learning_rate: optax.ScalarOrSchedule,
    first_state: Callable[[jax.Array], State],
    require_fit: Callable[[State, jax.Array], None],
    iterate: Callable[..., tuple[jax.Array, State]],
) -> optax.GradientTransformationExtraArgs:
    """The transformation whose update is ``iterate(objective, x, loss, grad, state, rate)``.

    ``first_state`` makes the state for a vector, and ``require_fit`` refuses one made for another.
    """

    def init(params: optax.Params) -> State:
        state = first_state(Flattener(params).flatten(params))
        return state._replace(last_rate=first_rate(learning_rate))

    def update(
        updates: optax.Updates,
        state: State,
        params: optax.Params | None = None,
        *,
        value: Scalar | None = None,
        grad: optax.Updates | None = None,
        value_fn: Callable[..., Scalar] | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, State]:
        if params is None or value is None or grad is None or value_fn is None:
            given = {"params": params, "value": value, "grad": grad, "value_fn": value_fn}
            raise ValueError(
                f"this optimizer needs {', '.join(name for name, x in given.items() if x is None)}"
                ": call update(grad, state, params, value=value, grad=grad, value_fn=value_fn)"
            )
        flattener = Flattener(params)
        objective = flattener.objective(_bind(value_fn, extra_args), "value_fn")
        x = flattener.flatten(params)
        require_fit(state, x)
        flat_grad = flattener.flatten(grad, "grad")
        flattener.flatten(updates, "updates")  # for its check of the shapes
        loss = real_scalar(value, "value").astype(flattener.dtype)
        loss, flat_grad = _at_full_precision(objective, x, loss, flat_grad)
        loss = _require_same(updates, grad, loss)

        rate = rate_at(learning_rate, state.count, adjust_rate=extra_args.get("adjust_rate"))
        end, new = iterate(objective, x, loss, flat_grad, state, rate.astype(x.dtype))
        count = optax.safe_increment(state.count)
        state = like(new._replace(count=count, last_rate=rate.astype(jnp.float32)), state)
        return flattener.unflatten(jnp.where(jnp.isfinite(x), end - x, 0)), state

    return optax.GradientTransformationExtraArgs(init, update)


def require_made_for(rows: jax.Array, x: jax.Array) -> None:
    """Refuse a state whose ``rows`` are not vectors like ``x``."""
    if (rows.shape[1], rows.dtype) != (x.size, x.dtype):
        raise ValueError(
            f"the optimizer's state was made for {rows.shape[1]} parameters in {rows.dtype}, "
            f"but params has {x.size} in {x.dtype}"
        )


def _at_full_precision(
    objective: ValueAndGrad, x: jax.Array, loss: jax.Array, grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The given loss and gradient, or new ones if an accelerator has rounded those more coarsely.

    A loss that was rounded down would be lower than any that the search could find.
    """
    if jax.default_matmul_precision.value is not None:
        return loss, grad

    def again() -> tuple[jax.Array, jax.Array]:
        new_loss, new_grad = objective(x)
        return new_loss.astype(loss.dtype), like(new_grad, grad)

    return by_platform(lambda: (loss, grad), again)


def _bind(value_fn: Callable[..., Scalar], extra_args: dict[str, Any]) -> Callable[..., Scalar]:
    """``value_fn`` with those extra arguments that its signature names after the parameters."""
    try:
        names = list(inspect.signature(value_fn).parameters)[1:]
    except (TypeError, ValueError):  # it has no signature
        return value_fn
    return partial(value_fn, **{name: extra_args[name] for name in names if name in extra_args})


def _require_same(updates: optax.Updates, grad: optax.Updates, loss: jax.Array) -> jax.Array:
    """Raise if ``updates`` is not ``grad``: now if their values are known, or else when they are.

    Returns ``loss``, tied to the check so that the compiler cannot drop it.
    """
    pairs = zip(jax.tree.leaves(updates), jax.tree.leaves(grad), strict=True)
    pairs_to_compare = [(u, g) for u, g in pairs if u is not g and jnp.size(g)]
    if not pairs_to_compare:
        return loss
    differs = jax.lax.stop_gradient(jnp.array([_differ(u, g) for u, g in pairs_to_compare]).any())
    if _checks.known(differs) is not None:
        _refuse(differs)
        return loss

    # Under `vmap` both branches run, so the callback looks at the flags itself.
    def ask_host() -> jax.Array:
        flag = jax.ShapeDtypeStruct((), bool)
        return jax.pure_callback(_refuse, flag, differs, vmap_method="broadcast_all")

    return jnp.where(jax.lax.cond(differs, ask_host, lambda: differs), jnp.nan, loss)


def _differ(update: jax.Array, grad: jax.Array) -> jax.Array:
    eps = max(float(jnp.finfo(jnp.result_type(x)).eps) for x in (update, grad))
    grad = widen(grad)
    size = largest(grad)
    close = jnp.abs(jnp.asarray(update, grad.dtype) - grad) <= _ROUNDING * eps * size
    # A gradient that is not finite has a status of its own.
    return jnp.isfinite(grad).all() & ~close.all()


def _refuse(differs: Any) -> np.ndarray:
    if np.any(differs):
        raise ValueError(_REASON)
    return np.asarray(differs)
