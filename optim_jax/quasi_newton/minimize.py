"""L-BFGS run to convergence in one call, and the derivative of its solution.

The derivative comes from the implicit function theorem.
At a minimum the gradient of the free variables is zero whatever the data are, so
``H @ dx = -(the gradient's change at fixed x)``. A variable that a bound holds moves with that
bound. Conjugate gradients solve for ``dx`` with products by ``H``, and keep a few vectors.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.quasi_newton.domains import Box, Domain, Everywhere, Place, read_bounds
from optim_jax.quasi_newton.lbfgs import as_count
from optim_jax.quasi_newton.solver import Limits, Record, Solved, solve
from optim_jax.quasi_newton.state import LBFGSStatus
from optim_jax.quasi_newton.tracing import Function, Traced
from optim_jax.quasi_newton.vectors import (
    Flattener,
    dot,
    full_precision,
    is_traced,
    largest,
    real_scalar,
)

_LONGEST_RECORD = 10**7
_NEWTON_STEPS = 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MinimizeResult:
    """The result of :func:`minimize`, which describes the fields. It unpacks as the first six."""

    x: PyTree
    fun: jax.Array
    success: jax.Array
    status: jax.Array
    nit: jax.Array
    nfev: jax.Array
    aux: PyTree
    record: Record | None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.fun, self.success, self.status, self.nit, self.nfev))


def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    *,
    max_iter: int = 15_000,
    max_eval: int = 15_000,
    tolerance_grad: Scalar | None = None,
    history_size: int = 10,
    bounds: Any = None,
    args: tuple[Any, ...] = (),
    has_aux: bool = False,
    record: bool | int = False,
) -> MinimizeResult:
    """Minimize ``fun`` from the pytree ``x0``, by L-BFGS with a strong-Wolfe line search.

    With a ``tolerance_grad``, ``success`` means that no entry of the projected gradient exceeds it,
    and nothing else. Without one, it means that a few evaluations nearby have shown the gradient
    to be negligible, by a test that depends on no variable's unit, nor on that of the loss. If that
    test fails, the search goes on, in better units if need be. Without ``success``, ``status``, an
    ``LBFGSStatus``, says what stopped it.

    ``nit`` counts iterations and ``nfev`` evaluations, each with its gradient. Each call traces
    ``fun`` anew, so it may read values that change between calls.

    The matrix products in ``fun`` run at the highest precision, because a line search stalls on the
    rounding of TF32 or bfloat16. A product's own ``precision``, or ``jax.default_matmul_precision``
    around the call, overrules that.

    The call works under ``jit``, ``vmap`` and ``grad``. ``x``, ``fun`` and ``aux`` have the true
    solution's derivatives for ``args``, ``bounds`` and what ``fun`` closes over, or NaN without
    ``success``.

    Args:
        fun: A function from the parameters, and then ``args``, to one real number.
        x0: The parameters to start from. They are first moved into the bounds.
        max_iter: The most iterations.
        max_eval: The most evaluations.
        tolerance_grad: The bound on the projected gradient's largest magnitude at a solution.
        history_size: How many of the latest steps are kept to estimate the curvature.
        bounds: ``(lower, upper)``, each a number or a pytree like ``x0``, with None or an infinity
            for an open side; or SciPy's ``Bounds``, or its list of ``(min, max)`` tuples. The
            search never evaluates ``fun`` outside them.
        args: Further arguments for ``fun``. Arrays and floats among them are traced. Anything
            else, such as a Python integer, reaches ``fun`` as it is.
        has_aux: Whether ``fun`` returns ``(loss, aux)``. The result's ``aux`` is that at ``x``.
        record: Whether the result's ``record`` is to have the ``loss`` and the ``grad_norm`` at the
            start and after each iteration, and NaN after the last. A number limits its length.

    Returns:
        The point ``x``, its loss ``fun``, ``success``, ``status``, ``nit`` and ``nfev``, as
        attributes of a pytree that also unpacks as these six.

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
    fixed = {"history_size": int(history_size), "record_size": _record_size(record, max_iter)}
    flattener = Flattener(x0)
    domain: Domain = Everywhere()
    if not callable(fun):
        raise TypeError(f"fun must be a function of the parameters, got {fun!r}")
    start = flattener.flatten(x0)
    if bounds is not None:
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), x0)
        domain = Box(*map(flattener.flatten, read_bounds(bounds, like)))
    tolerance = None if tolerance_grad is None else jnp.asarray(tolerance_grad, start.dtype)
    limits = Limits(as_count(max_iter), as_count(max_eval), tolerance)

    with full_precision():
        function = _traced(fun, args, has_aux, flattener, start)
    inputs = function.data, start, domain, limits
    solved = function.run(_solve, *jax.tree.map(_constant, inputs), **fixed)
    x = solved.x
    loss = solved.loss
    success = solved.status == LBFGSStatus.CONVERGED.value
    if is_traced(inputs):
        x, loss = with_derivatives(function, x, loss, success, domain)
    aux = function.aux(x) if has_aux else None
    return MinimizeResult(
        flattener.unflatten(x),
        loss,
        success,
        solved.status,
        solved.nit,
        solved.nfev,
        aux,
        solved.record if record else None,
    )


def _solve(function: Function, data: list[Any], *rest: Any, **fixed: Any) -> Solved:
    return solve(lambda x: function(data, x)[:2], *rest, **fixed)


def _constant(x: Any) -> Any:
    return jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x


def _record_size(record: bool | int, max_iter: int) -> int:
    if record is True and _checks.known(max_iter) is None:
        raise ValueError("with a traced max_iter, record must be the number of entries to keep")
    _checks.counting(record=int(record) if isinstance(record, bool) and record else record or 1)
    size = int(max_iter) + 1 if record is True else int(record)
    if size > _LONGEST_RECORD:
        raise ValueError(f"a record has at most {_LONGEST_RECORD:,} entries: give record= a number")
    return size


def _traced(
    fun: Callable[..., Any], args: Any, has_aux: bool, flattener: Flattener, x: jax.Array
) -> Traced:
    """``fun`` as a function of the arrays among ``args``, and of a vector."""
    leaves, structure = jax.tree.flatten(args if isinstance(args, tuple) else (args,))
    places = [i for i, leaf in enumerate(leaves) if _is_data(leaf)]

    def value(arrays: list[Any], vector: jax.Array) -> tuple[jax.Array, PyTree]:
        traced = dict(zip(places, arrays, strict=True))
        given = jax.tree.unflatten(structure, [traced.get(i, x) for i, x in enumerate(leaves)])
        result = fun(flattener.unflatten(vector), *given)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("with has_aux=True, fun must return (loss, aux)")
        loss, aux = result if has_aux else (result, None)
        return real_scalar(loss, "the result of fun"), aux

    return Traced(value, [leaves[i] for i in places], x)


def _is_data(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | float | complex)


def with_derivatives(
    function: Traced, x: jax.Array, loss: jax.Array, success: jax.Array, domain: Domain
) -> tuple[jax.Array, jax.Array]:
    """Give a solution and its loss their derivatives for the domain and the function's data."""

    @jax.custom_jvp
    def attach(x: jax.Array, loss: jax.Array, *_: Any) -> tuple[jax.Array, jax.Array]:
        return x, loss

    def rule(primals: tuple[Any, ...], changes: tuple[Any, ...]) -> tuple[Any, Any]:
        x, loss = attach(*primals)
        success, domain, data = primals[2:]
        bounds = jax.tree.map(_instantiated, changes[3])
        moving = {i: dx for i, dx in enumerate(changes[4]) if _moves(dx)}
        with full_precision():
            rules = function.rules(data, x, list(moving))
            arguments = x, success, domain, data, bounds, moving
            return (x, loss), function.run(_tangents, *arguments, rules=rules)

    attach.defjvp(rule, symbolic_zeros=True)
    return attach(x, loss, success, domain, function.data)


def _moves(change: Any) -> bool:
    return not isinstance(change, SymbolicZero) and change.dtype != jax.dtypes.float0


def _instantiated(change: Any) -> jax.Array:
    return change if _moves(change) else jnp.zeros(change.shape, change.dtype)


def _tangents(
    function: Function,
    x: jax.Array,
    success: jax.Array,
    domain: Domain,
    data: Sequence[Any],
    bounds: Domain,
    moving: dict[int, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """The changes in ``x`` and in the loss, for those in the bounds and in some of the data."""
    still = jax.lax.stop_gradient((data, domain, x))
    box = still[1]
    shift = _off_singularities(function, still[0], box, still[2]) if isinstance(box, Box) else 0

    def place(x: jax.Array, moved: dict[int, jax.Array]) -> Place:
        loss, grad, _ = function([moved.get(i, value) for i, value in enumerate(data)], x + shift)
        return Place(x, loss.astype(x.dtype), grad)

    better = _polished(lambda x: place(x, dict(enumerate(still[0]))), *still[1:], success)
    x = better + (x - still[2])  # which has the derivative of x, for those of higher order
    here = place(x, {})
    free = domain.free(here)
    now = {i: data[i] for i in moving}
    held = jnp.where(free, 0, domain.on_bounds(x, here.grad, bounds))  # type: ignore[arg-type]
    _, change = jax.jvp(place, (x, now), (held, moving))
    hessian = _hessian(partial(place, moved={}), x, free)
    right = jnp.where(free, -change.grad, 0)
    dx = jax.lax.custom_linear_solve(hessian, right, _conjugate_gradients, symmetric=True)
    factor = jnp.where(success, jnp.ones([], x.dtype), jnp.nan)
    return factor * jnp.where(free, dx, held), factor * change.loss


def _off_singularities(
    function: Function, data: Sequence[Any], box: Box, x: jax.Array
) -> jax.Array:
    """A negligible shift for the variables that are held where their gradient is not finite.

    They do not move, but zero times their derivative would be NaN, and spread to all the others.
    """
    info = jnp.finfo(x.dtype)
    length = jnp.maximum(float(info.eps) * jnp.abs(x), float(info.tiny) ** (1 / 3))
    is_singular = ~jnp.isfinite(function(data, x)[1])
    shift = jnp.where(is_singular, jnp.where(x > box.lower, -length, length), 0)
    # Of a fixed variable's two sides, the function may be defined on either.
    is_undefined = ~jnp.isfinite(function(data, x + shift)[1]) & (box.lower == box.upper)
    return jnp.where(is_undefined, -shift, shift)


def _hessian(
    visit: Callable[[jax.Array], Place], x: jax.Array, free: jax.Array
) -> Callable[[jax.Array], jax.Array]:
    """The product with the Hessian of the free variables."""
    _, product = jax.linearize(lambda x: visit(x).grad, x)
    return lambda v: jnp.where(free, product(jnp.where(free, v, 0)), 0)


def _polished(
    visit: Callable[[jax.Array], Place], domain: Domain, x: jax.Array, enabled: jax.Array
) -> jax.Array:
    """A few of Newton's steps, so that the derivative is not off by the search's tolerance."""

    def newton(_: jax.Array, here: Place) -> Place:
        free = domain.free(here)
        right = jnp.where(free & enabled, here.grad, 0)
        eps = float(jnp.finfo(x.dtype).eps)
        step = _conjugate_gradients(_hessian(visit, here.x, free), right, eps**0.5)
        return visit(domain.project(here.x - jnp.where(jnp.isnan(step), 0, step)))

    start = visit(x)
    end = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, start)
    before, after = (largest(domain.projected_gradient(place)) for place in (start, end))
    return jnp.where(after < before, end.x, x)


class _Iterate(NamedTuple):
    x: jax.Array
    residual: jax.Array
    direction: jax.Array
    squared: jax.Array  # the residual's squared norm
    best: jax.Array
    least: jax.Array
    steps: jax.Array
    is_convex: jax.Array


def _conjugate_gradients(
    product: Callable[[jax.Array], jax.Array], right: jax.Array, tolerance: float | None = None
) -> jax.Array:
    """Solve ``product(x) = right``, or give NaN if it is singular or indefinite there."""
    eps = float(jnp.finfo(right.dtype).eps)
    size = largest(right)
    b = right / jnp.where(size == 0, 1, size)
    goal = (tolerance or eps) ** 2 * dot(b, b)
    most = min(10 * b.size + 100, 2**30)

    def step(now: _Iterate) -> _Iterate:
        bent = product(now.direction)
        curvature = dot(now.direction, bent)
        x = now.x + now.squared / curvature * now.direction
        residual = now.residual - now.squared / curvature * bent
        squared = dot(residual, residual)
        is_convex = curvature > 0
        # With a singular Hessian, the iterates drift off once only rounding is left.
        gains = is_convex & (squared < now.least)
        best = jnp.where(gains, x, now.best), jnp.where(gains, squared, now.least)
        direction = residual + squared / now.squared * now.direction
        return _Iterate(x, residual, direction, squared, *best, now.steps + 1, is_convex)

    def goes_on(now: _Iterate) -> jax.Array:
        return now.is_convex & (now.squared > goal) & (now.steps < most)

    zeros = jnp.zeros_like(b)
    squared = dot(b, b)
    start = _Iterate(zeros, b, b, squared, zeros, squared, jnp.int32(0), jnp.bool_(True))
    x = jax.lax.while_loop(goes_on, step, start).best
    return jnp.where(largest(product(x) - b) <= eps ** (1 / 3), size * x, jnp.nan)
