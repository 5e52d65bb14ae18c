"""Derivatives of the solution of ``minimize``, against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import optim_jax as oj
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(20, 6)), RNG.normal(size=20)


def valley(w, a):
    return 100 * (w[1] - w[0] ** 2) ** 2 + (a - w[0]) ** 2


def test_from_afar_from_the_solution_and_after_a_failure():
    @jax.jit
    @jax.jacfwd
    def slope(a, start, max_iter):
        return oj.minimize(lambda w: valley(w, a), start, max_iter=max_iter).x

    for start in np.zeros(2), np.array([2.0, 4.0]):
        assert_close(slope(2.0, start, 100), np.array([1, 4]), 1e-9)
    assert np.isnan(slope(2.0, np.zeros(2), 5)).all()


@pytest.mark.slow
def test_a_second_derivative_and_a_bound_that_moves():
    def height(a):
        return oj.minimize(valley, np.zeros(2), args=(a,)).x[1]

    def capped(upper):
        x, fun, *_ = oj.minimize(valley, np.zeros(2), args=(2.0,), bounds=(None, [upper, None]))
        return x, fun

    assert_close(jax.hessian(height)(2.0), 2, 1e-6)
    assert_close(jax.jacrev(capped)(1.5), (np.array([1, 3]), -1), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_non_negative_least_squares_against_finite_differences(jacobian):
    def solve(b):
        def loss(x, data, name):
            residual = data[name] @ x - b
            return residual @ residual, residual[0]

        result = oj.minimize(loss, np.ones(6), bounds=(0, None), args=({"a": A}, "a"), has_aux=True)
        return jnp.append(result.x, jnp.array([result.fun, result.aux]))

    def exact(b):
        x, norm = scipy.optimize.nnls(A, b)
        return np.array([*x, norm**2, A[0] @ x - b[0]])

    assert 0 < np.sum(exact(B) == 0) < 6
    differences = [(exact(B + step) - exact(B - step)) / 2e-6 for step in 1e-6 * np.eye(20)]
    assert_close(jacobian(solve)(B), np.transpose(differences), 1e-6)


@pytest.mark.slow
def test_ridge_under_vmap_needs_no_memory_for_the_iterations():
    def slopes(penalties, max_iter):
        def total(penalty):
            def loss(w):
                return jnp.sum((A @ w - B) ** 2) + penalty * w @ w

            return oj.minimize(loss, np.zeros(6), max_iter=max_iter).x.sum()

        return jax.vmap(jax.grad(total))(penalties)

    penalties = np.array([0.1, 10.0])
    inverses = [np.linalg.inv(A.T @ A + penalty * np.eye(6)) for penalty in penalties]
    program = jax.jit(lambda x: slopes(x, 10**6)).lower(penalties).compile()
    assert_close(program(penalties), np.array([-(x @ x @ A.T @ B).sum() for x in inverses]), 1e-9)
    assert program.memory_analysis().temp_size_in_bytes < 10**5


@pytest.mark.slow
def test_a_singular_minimum_has_the_derivatives_that_exist():
    def parts(a):
        result = oj.minimize(lambda w: (w[0] + w[1] - a) ** 2 + a**2, np.zeros(2))
        return result.x.sum(), result.fun, result.x[0]

    total, loss, one = (jax.jit(jax.jacrev(parts)))(3.0)
    assert_close([total, loss], [1, 6], 1e-9)
    assert np.isnan(one)
