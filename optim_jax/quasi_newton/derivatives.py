"""The derivative of a solution, from the implicit function theorem.

At a minimum the gradient of the free variables is zero whatever the data are, so
``H @ dx = -(the gradient's change at fixed x)``. A variable that a bound holds moves with that
bound. Conjugate gradients solve for ``dx`` with products by ``H``, and keep a few vectors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from optim_jax.quasi_newton.domains import Box, Domain, Place
from optim_jax.quasi_newton.tracing import Function, Traced
from optim_jax.quasi_newton.vectors import dot, full_precision, largest

_NEWTON_STEPS = 2


def with_derivatives(
    function: Traced, solution: Place, success: jax.Array, domain: Domain, units: jax.Array | None
) -> Place:
    """Give a solution its derivatives for the domain and the function's data.

    The linear systems are solved in ``units``, if there are any.
    """

    @jax.custom_jvp
    def attach(solution: Place, *_: Any) -> Place:
        return solution

    def rule(primals: tuple[Any, ...], changes: tuple[Any, ...]) -> tuple[Any, Any]:
        solution = attach(*primals)
        units, success, domain, data = primals[1:]
        bounds = jax.tree.map(_instantiated, changes[3])
        moving = {i: dx for i, dx in enumerate(changes[4]) if _moves(dx)}
        with full_precision():
            rules = function.rules(data, solution.x, list(moving))
            arguments = solution.x, units, success, domain, data, bounds, moving
            return solution, function.run(_tangents, *arguments, rules=rules)

    attach.defjvp(rule, symbolic_zeros=True)
    return attach(solution, units, success, domain, function.data)


def _moves(change: Any) -> bool:
    return not isinstance(change, SymbolicZero) and change.dtype != jax.dtypes.float0


def _instantiated(change: Any) -> jax.Array:
    return change if _moves(change) else jnp.zeros(change.shape, change.dtype)


def _tangents(
    function: Function,
    x: jax.Array,
    units: jax.Array | None,
    success: jax.Array,
    domain: Domain,
    data: Sequence[Any],
    bounds: Domain,
    moving: dict[int, jax.Array],
) -> Place:
    """The changes in the solution, for those in the bounds and in some of the data."""
    solve = partial(_conjugate_gradients, units=1 if units is None else units)
    still = jax.lax.stop_gradient((data, domain, x))
    box = still[1]
    shift = _off_singularities(function, still[0], box, still[2]) if isinstance(box, Box) else 0

    def place(x: jax.Array, moved: dict[int, jax.Array]) -> Place:
        loss, grad, _ = function([moved.get(i, value) for i, value in enumerate(data)], x + shift)
        return Place(x, loss.astype(x.dtype), grad)

    better = _polished(lambda x: place(x, dict(enumerate(still[0]))), *still[1:], success, solve)
    x = better + (x - still[2])  # which has the derivative of x, for those of higher order
    here = place(x, {})
    free = domain.free(here)
    now = {i: data[i] for i in moving}
    held = jnp.where(free, 0, domain.on_bounds(x, here.grad, bounds))  # type: ignore[arg-type]
    _, change = jax.jvp(place, (x, now), (held, moving))
    hessian = _hessian(partial(place, moved={}), x, free)
    right = jnp.where(free, -change.grad, 0)
    dx = jax.lax.custom_linear_solve(hessian, right, solve, symmetric=True)
    factor = jnp.where(success, jnp.ones([], x.dtype), jnp.nan)
    dx = jnp.where(free, dx, held)
    # Only the gradient of a variable that a bound holds can change.
    dgrad = jnp.zeros_like(x)
    if isinstance(box, Box):
        pressure = jax.jvp(place, (x, now), (dx, moving))[1].grad
        dgrad = jnp.where(free | (box.lower == box.upper), 0, pressure)
    return Place(factor * dx, factor * change.loss, factor * dgrad)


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
    visit: Callable[[jax.Array], Place],
    domain: Domain,
    x: jax.Array,
    enabled: jax.Array,
    solve: Callable[..., jax.Array],
) -> jax.Array:
    """A few of Newton's steps, so that the derivative is not off by the search's tolerance."""

    def newton(_: jax.Array, here: Place) -> Place:
        free = domain.free(here)
        right = jnp.where(free & enabled, here.grad, 0)
        eps = float(jnp.finfo(x.dtype).eps)
        step = solve(_hessian(visit, here.x, free), right, eps**0.5)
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
    hessian: Callable[[jax.Array], jax.Array],
    right: jax.Array,
    tolerance: float | None = None,
    *,
    units: jax.Array | int,
) -> jax.Array:
    """Solve ``hessian(x) = right``, or give NaN if it is singular or indefinite there."""

    def product(v: jax.Array) -> jax.Array:
        return units * hessian(units * v)

    right = units * right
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
    return jnp.where(largest(product(x) - b) <= eps ** (1 / 3), size * x * units, jnp.nan)
