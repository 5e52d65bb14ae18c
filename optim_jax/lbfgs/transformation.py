"""L-BFGS as an Optax transformation whose one update is one Torch ``step(closure)``."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._branches import by_platform
from optim_jax._sharding import like
from optim_jax._trees import Scalar
from optim_jax.errors import OptionError
from optim_jax.lbfgs.guard import require_same
from optim_jax.lbfgs.iterations import Controls, iterate
from optim_jax.lbfgs.state import LBFGSState, initial_state
from optim_jax.lbfgs.vectors import Flattener, ValueAndGrad, real_scalar
from optim_jax.optimizers.arithmetic import first_rate, rate_at
from optim_jax.specs import optimizer


# On changing batches, fixed steps diverge and many iterations overfit each batch. A history of 100
# would take 200 times the model's memory.
@optimizer(
    needs_closure=True, defaults={"line_search": "strong_wolfe", "max_iter": 2, "history_size": 10}
)
def lbfgs(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    max_iter: int = 20,
    max_eval: int = 25,
    tolerance_grad: Scalar = 1e-5,
    tolerance_change: Scalar = 1e-9,
    history_size: int = 100,
    line_search: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Take Torch7's steps of limited-memory BFGS (Liu and Nocedal, 1989).

    Call ``update(grad, state, params, value=value, grad=grad, value_fn=value_fn)``. One update
    iterates on ``value_fn`` until one of these holds, and ``state.status`` says which::

        max_iter iterations, or max_eval evaluations, of which the given value is the first
        sum(abs(gradient)) <= tolerance_grad
        the slope, sum(abs(step)) or the change in the loss is within tolerance_change

    The latest ``history_size`` steps carry over to the next update. Steps have the length
    ``learning_rate``, or with ``line_search="strong_wolfe"`` the search starts from it. Penalties
    belong in ``value_fn``: a gradient changed by an earlier transformation is refused. For speed,
    ``jit`` the step and donate the state.

    The matrix products in ``value_fn`` run at the highest precision, unless a product's own
    ``precision`` or ``jax.default_matmul_precision`` says otherwise.

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        max_iter: The most iterations in one update.
        max_eval: The most evaluations of the loss in one update.
        tolerance_grad: An update ends when the gradient's summed magnitudes are within this.
        tolerance_change: An update ends when the slope, the step or the loss's change is within
            this.
        history_size: How many of the latest steps are kept to estimate the curvature.
        line_search: None for fixed steps, or ``"strong_wolfe"``.

    Returns:
        A transformation whose ``update`` needs ``value``, ``grad`` and ``value_fn``.

    >>> def loss(w):
    ...     return jnp.sum((w - jnp.array([1.0, 2.0])) ** 2)
    >>> tx, w = lbfgs(line_search="strong_wolfe"), jnp.zeros(2)
    >>> value, grad = jax.value_and_grad(loss)(w)
    >>> updates, state = tx.update(grad, tx.init(w), w, value=value, grad=grad, value_fn=loss)
    >>> (w + updates).round(4).tolist(), int(state.n_iter), int(state.func_evals)
    ([1.0, 2.0], 2, 3)
    """
    _checks.rate(learning_rate=learning_rate)
    _checks.counting(max_iter=max_iter, max_eval=max_eval, history_size=history_size)
    _checks.non_negative(tolerance_grad=tolerance_grad, tolerance_change=tolerance_change)
    searches = uses_line_search("line_search", line_search)
    controls = Controls(max_iter, max_eval, tolerance_grad, tolerance_change, searches, False)
    return transformation(learning_rate, history_size, controls)


def uses_line_search(name: str, choice: str | None) -> bool:
    """Whether ``choice``, the value of the argument ``name``, turns the line search on."""
    if choice not in (None, "strong_wolfe"):
        raise OptionError(f"{name} must be None or 'strong_wolfe', got {choice!r}")
    return choice is not None


def transformation(
    learning_rate: optax.ScalarOrSchedule, history_size: int, controls: Controls
) -> optax.GradientTransformationExtraArgs:
    """The transformation for arguments that have been checked."""
    capacity = _checks.known(history_size)

    def init(params: optax.Params) -> LBFGSState:
        if capacity is None:
            raise ValueError(
                "history_size sets the shape of the state, so it cannot be traced. "
                "With optax.inject_hyperparams, pass static_args='history_size'"
            )
        state = initial_state(int(capacity), Flattener(params).flatten(params))
        return state._replace(last_rate=first_rate(learning_rate))

    def update(
        updates: optax.Updates,
        state: LBFGSState,
        params: optax.Params | None = None,
        *,
        value: Scalar | None = None,
        grad: optax.Updates | None = None,
        value_fn: Callable[..., Scalar] | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, LBFGSState]:
        if params is None or value is None or grad is None or value_fn is None:
            given = {"params": params, "value": value, "grad": grad, "value_fn": value_fn}
            raise ValueError(
                f"L-BFGS needs {', '.join(name for name, x in given.items() if x is None)}: call "
                "update(grad, state, params, value=value, grad=grad, value_fn=value_fn)"
            )
        flattener = Flattener(params)
        _require_fit(state, flattener, None if capacity is None else int(capacity))
        objective = flattener.objective(_bind(value_fn, extra_args), "value_fn")
        x, flat_grad = flattener.flatten(params), flattener.flatten(grad, "grad")
        flattener.flatten(updates, "updates")  # for its check of the shapes
        loss = real_scalar(value, "value").astype(flattener.dtype)
        loss, flat_grad = _at_full_precision(objective, x, loss, flat_grad)
        loss = require_same(updates, grad, loss)

        rate = rate_at(learning_rate, state.count, adjust_rate=extra_args.get("adjust_rate"))
        end, new = iterate(objective, x, loss, flat_grad, state, rate.astype(x.dtype), controls)
        count = optax.safe_increment(state.count)
        state = like(new._replace(count=count, last_rate=rate.astype(jnp.float32)), state)
        return flattener.unflatten(jnp.where(jnp.isfinite(x), end - x, 0)), state

    return optax.GradientTransformationExtraArgs(init, update)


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


def _require_fit(state: LBFGSState, flattener: Flattener, capacity: int | None) -> None:
    (rows, size), dtype = state.history.steps.shape, state.history.steps.dtype
    if (size, dtype) != (flattener.size, flattener.dtype):
        raise ValueError(
            f"the L-BFGS state was made for {size} parameters in {dtype}, "
            f"but params has {flattener.size} in {flattener.dtype}"
        )
    if capacity not in (None, rows):
        raise ValueError(f"the L-BFGS state was made with history_size {rows}, not {capacity}")


def _bind(value_fn: Callable[..., Scalar], extra_args: dict[str, Any]) -> Callable[..., Scalar]:
    """``value_fn`` with those extra arguments that its signature names after the parameters."""
    try:
        names = list(inspect.signature(value_fn).parameters)[1:]
    except (TypeError, ValueError):  # it has no signature
        return value_fn
    return partial(value_fn, **{name: extra_args[name] for name in names if name in extra_args})
