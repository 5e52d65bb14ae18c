import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optim_jax.quasi_newton.line_search import Point, cubic_minimum, strong_wolfe


def curve(t, bend, wiggle, wall):
    """Starts with slope -1, is bounded below, and is NaN beyond ``wall``."""
    value = -t + bend * t**2 + wiggle * (1 - jnp.cos(3 * t))
    return value + 0 * jnp.sqrt(wall - t)


@jax.jit
def search(first, budget, *shape):
    def evaluate(t):
        return Point(t, *jax.value_and_grad(curve)(t, *shape), kept=2 * t)

    return strong_wolfe(
        evaluate, evaluate(jnp.zeros([])), first + jnp.zeros([]), budget, 0, jnp.array(True)
    )


def powers(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


@given(powers(-4, 4), powers(-3, 3), st.floats(0, 2))
def test_the_step_meets_the_strong_wolfe_conditions(x64, first, bend, wiggle):
    point = search(first, 40, bend, wiggle, 1e30).point
    value, slope = jax.value_and_grad(curve)(point.step, bend, wiggle, 1e30)
    assert value <= -1e-4 * point.step < 0
    assert abs(slope) <= 0.9
    assert point.kept == 2 * point.step


@given(powers(-2, 2), st.integers(1, 12), powers(-2, 2))
def test_it_keeps_to_its_budget_and_to_finite_points_no_higher_than_the_origin(
    x64, first, budget, wall
):
    found = search(first, budget, 0.01, 0.5, wall)
    assert 1 <= found.evaluations <= budget
    assert curve(found.point.step, 0.01, 0.5, wall) <= 0
    assert found.point.kept == 2 * found.point.step
    assert found.blocked or first / 2 ** (budget - 1) < wall


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_interpolation_is_exact_on_a_cubic_of_any_scale(scale):
    a, b = (Point(*jnp.array([t, scale * (t**3 - 3 * t), scale * (3 * t**2 - 3)])) for t in (0, 3))
    np.testing.assert_allclose([cubic_minimum(a, b), cubic_minimum(b, a)], 1, rtol=1e-6)
