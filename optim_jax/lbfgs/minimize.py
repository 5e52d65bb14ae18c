"""L-BFGS run to convergence in one call."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_jax import _checks
from optim_jax._sharding import under_mesh
from optim_jax._trees import PyTree, Scalar
from optim_jax.lbfgs.history import Change, History, advance, change_between, empty_for, forget
from optim_jax.lbfgs.iterations import as_count
from optim_jax.lbfgs.line_search import Point, strong_wolfe
from optim_jax.lbfgs.status import LBFGSStatus, first_reason
from optim_jax.lbfgs.vectors import Flattener, ValueAndGrad, dot, is_finite, largest, total
from optim_jax.transforms.clipping import global_norm

_TOLERANCE = 1e-5
_MAX_TRIALS = 40  # evaluations in one line search
_PATIENCE = 30  # iterations without a new lowest loss or gradient; in a long run, a quarter of it
_ROUNDING = 16  # units in the last place within which two losses cannot be told apart


class MinimizeResult(NamedTuple):
    """Result of :func:`minimize`: the point, its loss, why it stopped, and the work done."""

    x: PyTree
    fun: jax.Array
    success: jax.Array
    status: jax.Array
    nit: jax.Array
    nfev: jax.Array


def minimize(
    fun: Callable[[PyTree], Scalar],
    x0: PyTree,
    *,
    max_iter: int = 15_000,
    max_eval: int = 15_000,
    tolerance_grad: Scalar | None = None,
    history_size: int = 10,
) -> MinimizeResult:
    """Minimize ``fun`` from the pytree ``x0``, by L-BFGS with a strong-Wolfe line search.

    ``success`` means ``max(abs(gradient)) <= tolerance_grad`` and nothing else. Otherwise
    ``status``, an ``LBFGSStatus``, says what stopped it. The default tolerance is 1e-5; where the
    gradient at ``x0`` is below 1, the search goes on towards 1e-5 of that for as long as it makes
    progress. ``nit`` counts iterations and ``nfev`` evaluations, each with its gradient.

    The matrix products in ``fun`` run at the highest precision, because a line search stalls on the
    rounding of TF32 or bfloat16. A product's own ``precision``, or ``jax.default_matmul_precision``
    around the call, overrules that.

    The call works under ``jit`` and ``vmap``. Outside ``jit`` it compiles each time.

    Args:
        fun: A function from the parameters to one real number.
        x0: The parameters to start from.
        max_iter: The most iterations.
        max_eval: The most evaluations.
        tolerance_grad: The bound on the gradient's largest magnitude at a solution.
        history_size: How many of the latest steps are kept to estimate the curvature.

    Returns:
        A named tuple of the point ``x``, its loss ``fun``, ``success``, ``status``, ``nit`` and
        ``nfev``.

    >>> def rosenbrock(w):
    ...     return 100 * (w["y"] - w["x"] ** 2) ** 2 + (1 - w["x"]) ** 2
    >>> result = minimize(rosenbrock, {"x": -1.2, "y": 1.0}, tolerance_grad=1e-3)
    >>> bool(result.success), {name: round(float(w), 2) for name, w in result.x.items()}
    (True, {'x': 1.0, 'y': 1.0})
    """
    _checks.counting(max_iter=max_iter, max_eval=max_eval, history_size=history_size)
    if tolerance_grad is not None:
        _checks.non_negative(tolerance_grad=tolerance_grad)
    if _checks.known(history_size) is None:
        raise ValueError("history_size sets the shape of the history, so it cannot be traced")
    flattener = Flattener(x0)
    objective = flattener.objective(fun, "fun")

    def solve(x: jax.Array) -> MinimizeResult:
        limits = as_count(max_iter), as_count(max_eval)
        return _solve(objective, x, *limits, tolerance_grad, int(history_size))

    # The data that `fun` closes over become arguments of the program, not constants in it. JAX
    # frees the program along with the function that is made for it here.
    start = flattener.flatten(x0)
    with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
        program = jax.make_jaxpr(under_mesh(solve))(start)
    run = jax.jit(under_mesh(lambda data, x: jax.core.eval_jaxpr(program.jaxpr, data, x)))
    x, *rest = run(program.consts, start)
    return MinimizeResult(flattener.unflatten(x), *rest)


class _Place(NamedTuple):
    x: jax.Array
    loss: jax.Array
    grad: jax.Array


class _Loop(NamedTuple):
    place: _Place
    s: jax.Array
    change: Change
    min_curvature: jax.Array
    history: History
    lowest_loss: jax.Array
    lowest_grad: jax.Array
    idle: jax.Array  # iterations since either of the two fell
    nit: jax.Array
    nfev: jax.Array
    status: jax.Array


def _solve(
    objective: ValueAndGrad,
    x: jax.Array,
    max_iter: jax.Array,
    max_eval: jax.Array,
    tolerance_grad: Scalar | None,
    history_size: int,
) -> MinimizeResult:
    loss, grad = objective(x)
    eps = float(jnp.finfo(x.dtype).eps)
    rounding = max(_ROUNDING * eps, 2 * float(jnp.finfo(loss.dtype).eps))
    first = _Place(x, loss.astype(x.dtype), grad)
    tolerance = jnp.asarray(_TOLERANCE if tolerance_grad is None else tolerance_grad, x.dtype)
    target = tolerance * jnp.minimum(1, largest(grad)) if tolerance_grad is None else tolerance

    def iteration(loop: _Loop) -> _Loop:
        here = loop.place
        history, direction = advance(
            loop.history, 1, loop.s, loop.change, here.grad, loop.min_curvature
        )
        slope = dot(here.grad, direction)
        noise = rounding * jnp.abs(here.loss)

        def evaluate(step: jax.Array) -> Point:
            loss, grad = objective(here.x + step * direction)
            loss = loss.astype(x.dtype)
            rise, new_slope = loss - here.loss, dot(grad, direction)
            # Near a minimum the loss drowns in rounding long before the gradient does. There the
            # two slopes give the rise (the approximate Wolfe conditions of Hager and Zhang, 2005).
            estimate = step * (slope + new_slope) / 2
            drowned = (jnp.abs(rise) <= noise) & (jnp.abs(estimate) <= 2 * noise)
            return Point(step, jnp.where(drowned, estimate, rise), new_slope, (loss, grad))

        zero = jnp.zeros_like(slope)
        found = strong_wolfe(
            evaluate,
            Point(zero, zero, slope, (here.loss, here.grad)),
            step=jnp.ones_like(slope),
            max_evaluations=jnp.minimum(_MAX_TRIALS, max_eval - loop.nfev),
            # Steps closer together than this give the same point.
            min_width=jnp.min(jnp.where(direction == 0, jnp.inf, eps * abs(here.x / direction))),
            enabled=(slope < 0) & jnp.isfinite(slope),
        )
        step = found.point.step
        there = _Place(jnp.where(step == 0, here.x, here.x + step * direction), *found.point.kept)
        s, grad_size = there.x - here.x, largest(there.grad)
        moved = total(s) > 0
        gained = (there.loss < loop.lowest_loss) | (grad_size < loop.lowest_grad)
        idle = jnp.where(gained, 0, loop.idle + 1)
        nit, nfev = loop.nit + moved.astype(jnp.int32), loop.nfev + found.evaluations
        # A failed search gets a second try, down the gradient.
        stuck = ~moved & (history.pairs == 0)
        status = first_reason(
            (grad_size <= target, LBFGSStatus.CONVERGED),
            (nit >= max_iter, LBFGSStatus.MAX_ITER),
            (nfev >= max_eval, LBFGSStatus.MAX_EVAL),
            (stuck & (found.blocked | ~jnp.isfinite(slope)), LBFGSStatus.NON_FINITE),
            (stuck | (idle >= jnp.maximum(_PATIENCE, nit // 4)), LBFGSStatus.NO_PROGRESS),
        )
        return _Loop(
            place=there,
            s=s,
            change=change_between(here.grad, there.grad),
            min_curvature=-eps * step * slope,
            history=forget(history, ~moved, history.scale),
            lowest_loss=jnp.minimum(loop.lowest_loss, there.loss),
            lowest_grad=jnp.minimum(loop.lowest_grad, grad_size),
            idle=idle,
            nit=nit,
            nfev=nfev,
            status=status,
        )

    start = _Loop(
        place=first,
        s=jnp.zeros_like(x),
        change=change_between(grad, grad),
        min_curvature=jnp.zeros([], x.dtype),
        # The first trial step has length 1, whatever the scale of the loss.
        history=empty_for(history_size, x)._replace(scale=1 / global_norm(grad).value),
        lowest_loss=first.loss,
        lowest_grad=largest(grad),
        idle=jnp.int32(0),
        nit=jnp.int32(0),
        nfev=jnp.int32(1),
        status=first_reason(
            (~(jnp.isfinite(first.loss) & is_finite(grad)), LBFGSStatus.NON_FINITE),
            (largest(grad) <= target, LBFGSStatus.CONVERGED),
            (max_eval <= 1, LBFGSStatus.MAX_EVAL),
        ),
    )
    end = jax.lax.while_loop(lambda loop: loop.status == 0, iteration, start)

    stalled = end.status == LBFGSStatus.NO_PROGRESS.value
    close_enough = stalled & (largest(end.place.grad) <= tolerance)
    status = jnp.where(close_enough, LBFGSStatus.CONVERGED.value, end.status)
    success = status == LBFGSStatus.CONVERGED.value
    return MinimizeResult(end.place.x, end.place.loss, success, status, end.nit, end.nfev)
