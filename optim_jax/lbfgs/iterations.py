"""The iterations of one Torch ``step(closure)``, on flat vectors."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._trees import Scalar
from optim_jax.lbfgs.history import Change, advance, change_between, forget
from optim_jax.lbfgs.line_search import Found, Point, strong_wolfe
from optim_jax.lbfgs.state import LBFGSState
from optim_jax.lbfgs.status import LBFGSStatus, first_reason
from optim_jax.lbfgs.vectors import ValueAndGrad, dot, is_finite, largest, total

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
    max_iter, max_eval = as_count(controls.max_iter), as_count(controls.max_eval)
    tolerance_grad = jnp.asarray(controls.tolerance_grad, x.dtype)
    tolerance_change = jnp.asarray(controls.tolerance_change, x.dtype)
    first_step = jnp.where(state.n_iter == 0, rate * jnp.minimum(1, 1 / total(grad)), rate)

    def iteration(loop: _Loop) -> _Loop:
        state, iterations = loop.state, loop.iterations + 1
        loss, grad = state.previous_loss, state.previous_grad
        history, direction = advance(
            state.history,
            state.step_length,
            state.direction,
            loop.grad_change,
            grad,
            _MIN_CURVATURE,
        )
        step = jnp.where(iterations == 1, first_step, rate)
        slope, length = dot(grad, direction), size(direction)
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
        n_iter=_add(state.n_iter, end.iterations),
        func_evals=_add(state.func_evals, end.evaluations),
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


def as_count(limit: int | jax.Array) -> jax.Array:
    """A limit as int32. One too large for that can never be reached, so it is lowered."""
    return jnp.asarray(limit if isinstance(limit, jax.Array) else min(limit, 2**30), jnp.int32)


def _add(count: jax.Array, more: jax.Array) -> jax.Array:
    return jnp.minimum(count, jnp.iinfo(jnp.int32).max - more) + more
