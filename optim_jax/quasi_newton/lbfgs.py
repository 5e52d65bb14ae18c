"""L-BFGS as an Optax transformation whose one update is one Torch ``step(closure)``."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import Scalar
from optim_jax.errors import OptionError
from optim_jax.quasi_newton.closures import require_made_for, with_closure
from optim_jax.quasi_newton.history import Change, advance, change_between, forget
from optim_jax.quasi_newton.line_search import Found, Point, strong_wolfe
from optim_jax.quasi_newton.state import (
    LBFGSState,
    LBFGSStatus,
    add_counts,
    as_count,
    first_reason,
    initial_state,
)
from optim_jax.quasi_newton.vectors import (
    ValueAndGrad,
    dot,
    is_finite,
    largest,
    total,
)
from optim_jax.specs import optimizer

_MIN_CURVATURE = 1e-10
_PYTORCH_BRACKET = 1e-9  # PyTorch's line search uses this, whatever tolerance_change is


class Controls(NamedTuple):
    """When to stop, how to step, and whether to follow PyTorch where it differs from Torch7."""

    max_iter: int | jax.Array
    max_eval: int | jax.Array
    tolerance_grad: Scalar
    tolerance_change: Scalar
    line_search: bool
    pytorch: bool


class _Loop(NamedTuple):
    """``state`` holds the loss and gradient at ``x`` while the loop runs.

    The last iteration leaves them alone, so they end as the previous ones. Carrying both gradients
    and shifting one into the other would cost four copies an iteration.
    """

    x: jax.Array
    grad_change: Change
    iterations: jax.Array
    evaluations: jax.Array
    state: LBFGSState


def iterate(
    objective: ValueAndGrad,
    x: jax.Array,
    loss: jax.Array,
    grad: jax.Array,
    state: LBFGSState,
    rate: jax.Array,
    controls: Controls,
) -> tuple[jax.Array, LBFGSState]:
    """Iterate from ``x``, where ``objective`` gave ``loss`` and ``grad``, until it must stop."""
    size = largest if controls.pytorch else total
    max_iter = as_count(controls.max_iter)
    max_eval = as_count(controls.max_eval)
    tolerance_grad = jnp.asarray(controls.tolerance_grad, x.dtype)
    tolerance_change = jnp.asarray(controls.tolerance_change, x.dtype)
    first_step = jnp.where(state.n_iter == 0, rate * jnp.minimum(1, 1 / total(grad)), rate)

    def iteration(loop: _Loop) -> _Loop:
        state = loop.state
        iterations = loop.iterations + 1
        loss = state.previous_loss
        grad = state.previous_grad
        history, direction = advance(
            state.history,
            state.step_length,
            state.direction,
            loop.grad_change,
            grad,
            _MIN_CURVATURE,
        )
        step = jnp.where(iterations == 1, first_step, rate)
        slope = dot(grad, direction)
        length = size(direction)
        broken = jnp.isnan(slope) | ~jnp.isfinite(step * length)
        moves = ~broken & (slope <= -tolerance_change)

        def evaluate(step: jax.Array) -> Point:
            loss, grad = objective(loop.x + step * direction)
            return Point(step, loss.astype(x.dtype), dot(grad, direction), grad)

        origin = Point(jnp.zeros_like(step), loss, slope, grad)
        if controls.line_search:
            # PyTorch leaves the first trial out of the budget.
            budget = max_eval - loop.evaluations + int(controls.pytorch)
            width = (_PYTORCH_BRACKET if controls.pytorch else tolerance_change) / length
            found = strong_wolfe(evaluate, origin, step, budget, width, moves, controls.pytorch)
        else:
            found = _fixed_step(evaluate, origin, step, moves, iterations < max_iter)
        taken, new_loss, _, new_grad = found.point
        evaluations = loop.evaluations + found.evaluations

        status = first_reason(
            (broken | found.blocked, LBFGSStatus.NON_FINITE),
            (~moves, LBFGSStatus.SMALL_SLOPE),
            ((found.evaluations > 0) & (size(new_grad) <= tolerance_grad), LBFGSStatus.CONVERGED),
            (iterations >= max_iter, LBFGSStatus.MAX_ITER),
            (evaluations >= max_eval, LBFGSStatus.MAX_EVAL),
            ((taken == 0) & (step > 0) & (tolerance_change >= 0), LBFGSStatus.NO_PROGRESS),
            (taken * length <= tolerance_change, LBFGSStatus.SMALL_STEP),
            (jnp.abs(new_loss - loss) < tolerance_change, LBFGSStatus.SMALL_CHANGE),
        )
        # Without a move, both originals still pair a step length with the new direction.
        unused = step if controls.pytorch else state.step_length
        state = state._replace(
            direction=direction,
            step_length=jnp.where(moves | broken, taken, unused),
            history=history,
        )
        moved = jnp.where(taken == 0, loop.x, loop.x + taken * direction)
        return _arrive(moved, new_loss, new_grad, iterations, evaluations, state, status)

    status = first_reason(
        (~(jnp.isfinite(loss) & is_finite(grad)), LBFGSStatus.NON_FINITE),
        (size(grad) <= tolerance_grad, LBFGSStatus.CONVERGED),
    )
    start = _arrive(x, loss, grad, jnp.int32(0), jnp.int32(1), state, status)
    end = jax.lax.while_loop(lambda loop: loop.state.status == 0, iteration, start)

    # A history that overflowed would spoil every later update.
    overflowed = ~is_finite(end.state.direction)
    return end.x, end.state._replace(
        n_iter=add_counts(state.n_iter, end.iterations),
        func_evals=add_counts(state.func_evals, end.evaluations),
        direction=jnp.where(overflowed, 0, end.state.direction),
        history=forget(end.state.history, overflowed, 1.0),
    )


def _arrive(
    x: jax.Array,
    loss: jax.Array,
    grad: jax.Array,
    iterations: jax.Array,
    evaluations: jax.Array,
    state: LBFGSState,
    status: jax.Array,
) -> _Loop:
    grad_change = change_between(state.previous_grad, grad)
    # Depending on the change also tells the compiler that the old gradient may be overwritten.
    status = jnp.where(jnp.isnan(grad_change.squared), LBFGSStatus.NON_FINITE.value, status)
    state = state._replace(
        status=status,
        previous_loss=jnp.where(status == 0, loss, state.previous_loss),
        previous_grad=jnp.where(status == 0, grad, state.previous_grad),
    )
    return _Loop(x, grad_change, iterations, evaluations, state)


def _fixed_step(
    evaluate: Callable[[jax.Array], Point],
    origin: Point,
    step: jax.Array,
    enabled: jax.Array,
    look: jax.Array,
) -> Found:
    """Take ``step``, unless the loss is evaluated there (``look``) and is not finite."""
    evaluates = enabled & look
    point = jax.lax.cond(evaluates, evaluate, lambda _: jax.tree.map(jnp.zeros_like, origin), step)
    blocked = evaluates & (~jnp.isfinite(point.value) | ~is_finite(point.kept))
    point = point._replace(step=jnp.where(enabled & ~blocked, step, 0))
    return Found(point, evaluates.astype(jnp.int32), blocked)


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

    def first_state(x: jax.Array) -> LBFGSState:
        if capacity is None:
            raise ValueError(
                "history_size sets the shape of the state, so it cannot be traced. "
                "With optax.inject_hyperparams, pass static_args='history_size'"
            )
        return initial_state(int(capacity), x)

    def require_fit(state: LBFGSState, x: jax.Array) -> None:
        require_made_for(state.history.steps, x)
        rows = len(state.history.steps)
        if capacity is not None and capacity != rows:
            raise ValueError(f"the L-BFGS state was made with history_size {rows}, not {capacity}")

    return with_closure(
        learning_rate, first_state, require_fit, partial(iterate, controls=controls)
    )
