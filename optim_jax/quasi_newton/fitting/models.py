"""The residuals as a linear function of the step, with the Jacobian or with its products alone.

Steps are scaled: ``z = scale * step``. Each model gives ``A @ z + b``, half of whose squared length
changes as the loss does, and can minimize that over some variables within a radius.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._branches import when
from optim_jax._sharding import automatically
from optim_jax.quasi_newton.domains import Box, Domain, Place
from optim_jax.quasi_newton.fitting.factors import compressed, damped, normalized, rank_tolerance
from optim_jax.quasi_newton.vectors import dot, inner, is_finite

_COLUMNS_AT_ONCE = 64
_LEAST_WEIGHT = 0.2  # of a residual in the curvature, as a share of its weight in the gradient
_OVERSHOOT = 1.1  # a step may be this many times the radius
_DAMPINGS = 10  # the most that are tried for one step
_SKETCHES = 16  # random products from which the columns' lengths are estimated
_FORCING = 1e-4  # the share of the gradient that conjugate gradients leave, and less near the end


class Values(NamedTuple):
    """What the residual function gives at a point.

    Attributes:
        slopes: The loss's derivative for each residual, over that residual.
        curvatures: Its second derivative for each. Both are 1 for a plain sum of squares.
    """

    residuals: jax.Array
    loss: jax.Array
    slopes: jax.Array
    curvatures: jax.Array

    def weighted(self) -> tuple[jax.Array, jax.Array]:
        """A factor for each row of the Jacobian, and the model's ``b``.

        A robust loss has little curvature at an outlier, or a negative one. A floor keeps the
        model convex, and its steps in proportion while all residuals are still large.
        """
        root = jnp.sqrt(jnp.maximum(self.curvatures, _LEAST_WEIGHT * self.slopes))
        return root, self.residuals * jnp.where(root == 0, 0, self.slopes / root)


class Residuals(NamedTuple):
    """The user's function on flat vectors, and whether it has a derivative in forward mode."""

    values: Callable[[jax.Array], Values]
    is_forward: bool

    def with_aux(self, x: jax.Array) -> tuple[jax.Array, Values]:
        values = self.values(x)
        return values.residuals, values


class Solution(NamedTuple):
    z: jax.Array
    is_inside: jax.Array  # whether it is the model's minimum, which the radius has not cut short


class Linear(NamedTuple):
    """A model around a point.

    Attributes:
        times: From ``z`` to ``A @ z``.
        solve: From the free variables, a right-hand side and a radius, to their best step.
    """

    b: jax.Array
    times: Callable[[jax.Array], jax.Array]
    solve: Callable[[jax.Array, jax.Array, jax.Array], Solution]


class Sample(NamedTuple):
    """An evaluation: the place, the length of each column of the Jacobian, and its factors."""

    place: Place
    lengths: jax.Array
    factors: tuple[jax.Array, jax.Array] | None


def columns_at(function: Residuals, domain: Domain, x: jax.Array) -> tuple[Values, jax.Array]:
    """The values, and the Jacobian's columns as rows. That of a fixed variable is zero."""
    if function.is_forward:
        _, product, values = jax.linearize(function.with_aux, x, has_aux=True)
        columns = _for_each_axis(product, x)
    else:
        _, pull, values = jax.vjp(function.with_aux, x, has_aux=True)
        columns = _for_each_axis(pull, values.residuals)[0].T

    def with_differences(columns: jax.Array) -> jax.Array:
        step = float(jnp.finfo(x.dtype).eps) ** 0.5 * jnp.where(x == 0, 1, jnp.abs(x))
        # Work that did not depend on `columns` would be moved out of the branch, and always done.
        step = jnp.where(jnp.isfinite(columns).all(1), 0, step)
        ahead = domain.project(x + step)
        behind = domain.project(x - step)
        moved = jnp.where(2 * (ahead - x) < x - behind, behind, ahead)

        def change(axis: jax.Array) -> jax.Array:
            return function.values(jnp.where(axis == 1, moved, x)).residuals - values.residuals

        differences = _for_each_axis(change, x) / (moved - x)[:, None]
        return jnp.where(jnp.isfinite(columns), columns, differences)

    # A power or a root of 0, as in (t / tau) ** beta at t = 0, is NaN to automatic differentiation.
    has_gaps = ~is_finite(columns) & jnp.isfinite(values.loss)
    columns = when(has_gaps, with_differences, columns, as_loop=True)
    if isinstance(domain, Box):
        columns = jnp.where((domain.lower == domain.upper)[:, None], 0, columns)
    return values, columns


def _for_each_axis(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """``fn`` of each unit vector like ``x``, a few at a time to bound the memory."""

    def one(i: jax.Array) -> jax.Array:
        return fn(jnp.where(jnp.arange(x.size) == i, 1, jnp.zeros_like(x)))

    return jax.lax.map(one, jnp.arange(x.size), batch_size=_COLUMNS_AT_ONCE)


class Factored(NamedTuple):
    """The Jacobian is formed, and compressed to a small square matrix."""

    function: Residuals
    domain: Domain

    def sample(self, x: jax.Array) -> Sample:
        values, columns = columns_at(self.function, self.domain, x)
        root, b = values.weighted()
        units, lengths = normalized(columns * root)
        grad = lengths * dot(units, b)
        return Sample(
            self.domain.place(x, values.loss, grad), lengths, automatically(compressed, units, b)
        )

    def around(self, sample: Sample, scale: jax.Array) -> Linear:
        assert sample.factors is not None
        units, b = sample.factors
        lengths = sample.lengths / scale
        columns = units * lengths[:, None]
        # With this much damping, dependent columns share a step, which is then the shortest.
        least = jnp.maximum(rank_tolerance(b) * lengths, jnp.finfo(b.dtype).tiny ** 0.4)

        def solve(free: jax.Array, right: jax.Array, radius: jax.Array) -> Solution:
            return _levenberg_marquardt(jnp.where(free[:, None], columns, 0), right, least, radius)

        return Linear(b, lambda z: dot(z, columns), solve)


def _levenberg_marquardt(
    columns: jax.Array, right: jax.Array, least: jax.Array, radius: jax.Array
) -> Solution:
    """Raise the damping until the step fits, by Newton's method on 1 / length (Moré, 1978)."""
    right, size = normalized(right)
    radius /= size

    def attempt(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        _, _, weight, tries = carry
        z, inverse = damped(columns, right, jnp.sqrt(weight + least**2))
        unit, length = normalized(z)
        weight += (length / radius - 1) / jnp.sum(dot(inverse, unit) ** 2)
        return z, length, weight, tries + 1

    def goes_on(carry: tuple[jax.Array, ...]) -> jax.Array:
        return (carry[3] == 0) | ((carry[1] > _OVERSHOOT * radius) & (carry[3] < _DAMPINGS))

    zero = jnp.zeros_like(radius)
    start: tuple[jax.Array, ...] = jnp.zeros_like(least), zero, zero, jnp.int32(0)
    z, length, _, tries = jax.lax.while_loop(goes_on, attempt, start)
    return Solution(z * jnp.minimum(1, _OVERSHOOT * radius / length) * size, tries == 1)


class MatrixFree(NamedTuple):
    """Only products with the Jacobian and its transpose are taken."""

    function: Residuals
    domain: Domain

    def sample(self, x: jax.Array) -> Sample:
        _, pull, values = jax.vjp(self.function.with_aux, x, has_aux=True)
        root, b = values.weighted()

        def add(i: jax.Array, lengths: jax.Array) -> jax.Array:
            noise = jax.random.normal(jax.random.key(i), b.shape, jnp.float32).astype(b.dtype)
            return jnp.hypot(lengths, pull(root * noise)[0] / _SKETCHES**0.5)

        lengths = jax.lax.fori_loop(0, _SKETCHES, add, jnp.zeros_like(x))
        place = self.domain.place(x, values.loss, pull(root * b)[0])
        return Sample(place, jnp.where(jnp.isfinite(lengths), lengths, 0), None)

    def around(self, sample: Sample, scale: jax.Array) -> Linear:
        x = sample.place.x
        _, pull, values = jax.vjp(self.function.with_aux, x, has_aux=True)
        root, b = values.weighted()
        if self.function.is_forward:
            product = jax.linearize(lambda x: self.function.values(x).residuals, x)[1]
        else:
            product = lambda v: jax.vjp(pull, b)[1]((v,))[0]  # noqa: E731

        def times(z: jax.Array) -> jax.Array:
            return root * product(z / scale)

        def solve(free: jax.Array, right: jax.Array, radius: jax.Array) -> Solution:
            def transposed(r: jax.Array) -> jax.Array:
                return jnp.where(free, pull(root * r)[0] / scale, 0)

            return _steihaug(times, transposed, right, radius)

        return Linear(b, times, solve)


class _Iterate(NamedTuple):
    z: jax.Array
    residual: jax.Array
    direction: jax.Array
    squared: jax.Array  # the squared length of the model's gradient
    steps: jax.Array
    is_inside: jax.Array


def _steihaug(
    times: Callable[[jax.Array], jax.Array],
    transposed: Callable[[jax.Array], jax.Array],
    right: jax.Array,
    radius: jax.Array,
) -> Solution:
    """Conjugate gradients for least squares, stopped at the radius (Steihaug, 1983)."""
    right, size = normalized(right)
    radius /= size
    grad = transposed(right)
    squared = inner(grad, grad)
    goal = jnp.minimum(_FORCING**2, squared) * squared

    def step(now: _Iterate) -> _Iterate:
        change = times(now.direction)
        best = now.squared / inner(change, change)
        (along, own) = inner(now.z, now.direction), inner(now.direction, now.direction)
        room = jnp.maximum(radius**2 - inner(now.z, now.z), 0)
        to_edge = (jnp.sqrt(along**2 + own * room) - along) / own
        length = jnp.minimum(best, to_edge)
        residual = now.residual + length * change
        grad = transposed(residual)
        squared = inner(grad, grad)
        direction = squared / now.squared * now.direction - grad
        # The new gradient is at right angles to the old direction, until only rounding is left.
        is_rounding = jnp.abs(inner(grad, now.direction)) > now.squared / 2
        squared = jnp.where(is_rounding, 0, squared)
        z = now.z + length * now.direction
        return _Iterate(z, residual, direction, squared, now.steps + 1, best <= to_edge)

    def goes_on(now: _Iterate) -> jax.Array:
        return now.is_inside & (now.squared > goal) & (now.steps < min(4 * grad.size + 20, 2**30))

    start = _Iterate(jnp.zeros_like(grad), right, -grad, squared, jnp.int32(0), jnp.bool_(True))
    end = jax.lax.while_loop(goes_on, step, start)
    return Solution(end.z * size, end.is_inside)
