"""``least_squares`` against SciPy, closed forms and finite differences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from optim_jax import LBFGSStatus as Status
from tests import meshes
from tests.helpers import assert_close
from tests.quasi_newton.nist import NIST, digits
from tests.quasi_newton.problems import PROBLEMS, RESIDUALS

pytestmark = pytest.mark.usefixtures("x64")
both_ways = pytest.mark.parametrize("matrix_free", [False, True], ids=["factored", "matrix-free"])
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
T = np.linspace(0, 5, 40)
Y = 3 * np.exp(-T / 2) + 0.5 + np.random.default_rng(0).normal(0, 0.05, T.size)
START = np.array([1.0, 1.0, 0.1])


def decay(p, y=Y, t=T):
    return p[0] * jnp.exp(-p[1] * t) + p[2] - y


def with_scipy(residuals, start, **settings):
    slopes = jax.jit(jax.jacfwd(residuals))
    return scipy.optimize.least_squares(jax.jit(residuals), start, slopes, **TIGHT | settings)


@both_ways
def test_residuals_that_underflow_are_no_success_unless_the_data_are_zero(matrix_free):
    def fit(size, start):
        return oj.least_squares(decay, start, args=(size * Y,), matrix_free=matrix_free)

    results = jax.vmap(fit)(np.array([1e-160, 0]), np.array([[1e-160, 1, 0], START]))
    assert results.status.tolist() == [Status.UNDERFLOW, Status.CONVERGED]


@both_ways
def test_tiny_data_is_not_taken_for_zeros_from_an_ordinary_start(matrix_free):
    def fit(size):
        return oj.least_squares(decay, START, args=(size * Y,), matrix_free=matrix_free)

    results = jax.vmap(fit)(np.array([1e-155, 1e-170, 1e-250]))
    assert not results.success.any()


@pytest.mark.parametrize(
    ("residuals", "root"), [(lambda x: x - 1e-15, 1e-15), (lambda x: x**2, 0), (lambda x: x**4, 0)]
)
def test_a_root_is_a_success_though_its_loss_underflows(residuals, root):
    with jax.enable_x64(False):
        result = oj.least_squares(residuals, 1.0)
    assert result.success
    assert float(result.x) == pytest.approx(root, rel=1e-6, abs=0 if root else 1e-4)


def test_a_variable_that_has_shrunk_by_thirty_digits_is_not_taken_for_rounding():
    """Without the Jacobian, the way from MGH10's far start leads through such a place."""
    problem = NIST["MGH10"]
    result = oj.least_squares(problem.residuals, problem.starts[0], matrix_free=True)
    assert result.success == (digits(result.x, problem.values) >= 4)


def test_a_bounded_fit_is_scipys_and_stays_inside_its_bounds():
    seen = []

    def watched(p):
        jax.debug.callback(seen.append, jnp.all((p >= 0) & (p <= np.array(bounds[1]))))
        return decay(p)

    bounds = 0, [10, 10, 0.2]
    result = oj.least_squares(watched, START, bounds=bounds, record=True)
    peer = with_scipy(decay, START, bounds=bounds)
    jax.effects_barrier()
    x, fun, success, _, nit, _ = result
    assert success
    assert x[2] == 0.2
    assert_close((x, fun, result.cost), (peer.x, peer.cost, peer.cost), 1e-7)
    assert_close((result.residuals, result.jacobian), (peer.fun, peer.jac), 1e-6)
    assert_close(result.jac, peer.grad, 1e-5)
    assert len(seen) >= result.nfev
    assert all(seen)
    assert result.record.loss[nit] == fun
    assert (np.diff(result.record.loss[: nit + 1]) <= 1e-14).all()


@jax.jit(static_argnames="matrix_free")
def linear(a, b, start, bounds=None, matrix_free=False, **settings):
    settings |= {"bounds": bounds, "matrix_free": matrix_free}
    return oj.least_squares(lambda x: a @ x - b, start, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "matrix_free"), [(6, False), (24, False), (24, True)])
@given(seed=st.integers(0, 10**6))
def test_random_boxes_give_the_exact_optimum(n, matrix_free, seed):
    rng = np.random.default_rng(seed)
    units = 10 ** rng.uniform(-6, 6, n)
    a, b = rng.normal(size=(40, n)) + rng.uniform(0, 2), 3 * rng.normal(size=40)
    lower = np.where(rng.random(n) < 0.7, rng.normal(size=n) / 3, -np.inf)
    upper = np.where(rng.random(n) < 0.5, np.maximum(lower, -1) + rng.uniform(0.01, 1, n), np.inf)
    exact = scipy.optimize.lsq_linear(a, b, (lower, upper), method="bvls", tol=1e-14)
    start = rng.normal(size=n) * rng.integers(2)
    result = linear(a / units, b, start * units, (lower * units, upper * units), matrix_free)
    assert result.success
    assert_close(result.x / units, exact.x, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("m", "n", "rank"), [(30, 5, 3), (2, 5, 2), (40, 20, 12), (8, 20, 8)])
@both_ways
def test_dependent_columns_share_the_shortest_step(m, n, rank, matrix_free):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(m, rank)) @ rng.normal(size=(rank, n)), rng.normal(size=m)
    a[:, 0] = 0
    a[:, 1:] /= np.linalg.norm(a[:, 1:], axis=0)
    result = linear(a, b, np.ones(n), matrix_free=matrix_free)
    shortest = np.linalg.lstsq(a, b - a.sum(1))[0]
    assert result.success
    assert result.x[0] == 1
    assert_close(a @ result.x, a @ (1 + shortest), 1e-7)
    if matrix_free:  # its scales are estimates
        assert np.linalg.norm(result.x - 1) < 1.5 * np.linalg.norm(shortest)
    else:
        assert_close(result.x, 1 + shortest, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_any_units_give_the_same_fit_in_the_same_number_of_steps(dtype):
    start, y, t = (x.astype(dtype) for x in (START, Y, T))

    def fit(units, scale):
        return oj.least_squares(lambda z: scale * decay(z / units, y, t), start * units)

    rng = np.random.default_rng(0)
    units, scales = 10 ** rng.uniform(-12, 12, (50, 3)), 10 ** rng.uniform(-8, 8, 50)
    exact = with_scipy(decay, START).x
    with jax.enable_x64(dtype == "f8"):
        results = jax.jit(jax.vmap(fit))(units, scales)
    assert np.all(results.success)
    assert_close(
        np.asarray(results.x) / units, np.tile(exact, (50, 1)), {"f4": 1e-5, "f8": 1e-7}[dtype]
    )
    assert np.ptp(results.nfev) <= 1


@pytest.mark.slow
def test_a_value_far_from_its_start_or_from_zero_is_found_in_full():
    solve = jax.jit(lambda true, start: oj.least_squares(lambda q: T * (q - true), start))
    for true, start in (1.6e-19, 1.0), (6e23, 1.0), (1.0, 1e-15), (5.0, 0.0), (0.0, 3.0):
        result = solve(true, start)
        assert result.success
        assert_close(result.x, true, 1e-30, 1e-9)
        assert result.nfev < 90

    def pulse(centre):
        return jnp.exp(-((1.7e9 + T - centre) ** 2)) - np.exp(-((T - 2.5) ** 2))

    assert abs(oj.least_squares(pulse, 1.7e9 + 2).x - 1.7e9 - 2.5) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["freudenstein_roth", "jennrich_sampson", "brown_dennis"])
def test_a_minimum_that_only_the_residuals_curvature_makes_is_a_success(name):
    start = PROBLEMS[name][1]
    result, peer = oj.least_squares(RESIDUALS[name], start), with_scipy(RESIDUALS[name], start)
    assert result.success
    assert_close(result.fun, peer.cost, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_robust_losses_are_scipys(loss):
    spoiled = partial(decay, y=Y + 4 * (np.arange(40) % 9 == 3))
    result = oj.least_squares(spoiled, START, loss=loss, f_scale=0.1)
    peer = with_scipy(spoiled, START, loss=loss, f_scale=0.1)
    assert result.success
    assert_close((result.x, result.fun, result.jacobian), (peer.x, peer.cost, peer.jac), 1e-5)
    assert_close(result.x, np.array([3, 0.5, 0.5]), 0.1)


@pytest.mark.slow
def test_a_hundred_thousand_variables_need_only_vectors():
    n = 100_000
    signal = np.sin(np.arange(n) / 300) + np.random.default_rng(0).normal(size=n) / 2

    def residuals(x):
        return x + x**3 / 10 - signal, 3 * jnp.diff(x)

    def loss(x):
        return sum(r @ r for r in residuals(x)) / 2

    start = jnp.zeros(n)
    program = (
        jax.jit(lambda x: oj.least_squares(residuals, x, bounds=(0, 1))).lower(start).compile()
    )
    result = program(start)
    assert result.success
    assert result.jacobian is None
    assert program.memory_analysis().temp_size_in_bytes < 60 * start.nbytes
    assert jnp.abs(result.x - jnp.clip(result.x - jax.grad(loss)(result.x), 0, 1)).max() < 1e-6
    with pytest.raises(ValueError, match=r"needs [\d,.]+ GB.*matrix_free=True"):
        oj.least_squares(lambda x: x, np.zeros(10**6), matrix_free=False)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["linear", "soft_l1"])
def test_derivatives_for_the_data_a_bound_and_the_scale_in_any_units(loss):
    units = np.array([1e-7, 1e6, 1.0])

    @jax.jit
    def fit(v):
        bounds = None, [None, None, v[1]]
        settings = {"args": (Y + v[0] * T**2,), "bounds": bounds, "loss": loss, "f_scale": v[2]}
        result = oj.least_squares(lambda z, y: decay(z / units, y), START * units, **settings)
        return jnp.hstack([result.x / units, result.fun, result.residuals[0], result.jac[2]])

    at = np.array([0.0, 0.3, 0.1])
    differences = [(fit(at + h) - fit(at - h)) / 2e-4 for h in 1e-4 * np.eye(3)]
    assert_close(jax.jacrev(fit)(at), np.transpose(differences), 1e-3, 1e-3)


@pytest.mark.slow
def test_failures_are_named_and_leave_the_others_in_a_batch_alone():
    def fit(y, upper, max_eval):
        return oj.least_squares(decay, START, args=(y,), bounds=(0, upper), max_eval=max_eval)

    ys = np.array([Y, Y * np.nan, Y, Y])
    results = jax.vmap(fit)(ys, np.array([9.0, 9, -1, 9]), np.array([99, 99, 99, 3]))
    expected = [Status.CONVERGED, Status.NON_FINITE, Status.CROSSED_BOUNDS, Status.MAX_EVAL]
    assert results.status.tolist() == expected
    assert results.message.tolist() == [status.message for status in expected]
    assert results.nfev.tolist()[1:] == [1, 1, 3]
    assert_close(results.x[0], with_scipy(decay, START).x, 1e-7)


@pytest.mark.slow
def test_it_backs_off_from_nan_and_a_stall_at_a_kink_is_no_success():
    assert_close(oj.least_squares(lambda x: jnp.log(x) + 5, 9.0).x, np.exp(-5), 1e-12)
    kinked = oj.least_squares(lambda w: (1 - w[0], 1 + 9 * abs(w[1] - w[0] ** 2)), [-1.2, 1.0])
    assert kinked.success == (abs(kinked.x[0] - 1) < 1e-3)
    wall = oj.least_squares(lambda x: jnp.where(x < 1, jnp.nan, x), 2.0)
    assert (wall.status, round(float(wall.x), 6)) == (Status.NON_FINITE, 1)


@pytest.mark.slow
def test_a_tolerance_is_what_success_means():
    solve = jax.jit(lambda limit: oj.least_squares(decay, START, tolerance_grad=limit))
    loose, tight, never = solve(1e-1), solve(1e-11), solve(0.0)
    assert loose.nfev < tight.nfev < never.nfev < 40
    assert (loose.success, tight.success, never.status) == (True, True, Status.NO_PROGRESS)
    assert jnp.abs(tight.jac).max() <= 1e-11


@pytest.mark.slow
def test_powers_of_zero_have_the_derivatives_that_they_should():
    def stretched(p):  # T begins with 0
        return p[0] * jnp.exp(-((T / p[1]) ** p[2])) - Y

    start = np.array([1.0, 1.0, 0.5])
    assert np.isnan(jax.jacfwd(stretched)(start)).any()
    result = oj.least_squares(stretched, start, bounds=(0, None))
    peer = scipy.optimize.least_squares(jax.jit(stretched), start, "3-point", **TIGHT)
    assert result.success
    assert_close(result.x, peer.x, 1e-6)
    on_bound = oj.least_squares(
        lambda x: jnp.sqrt(x) - jnp.array([2, -1]), np.zeros(2), bounds=(0, 9)
    )
    assert on_bound.success
    assert_close(on_bound.x, np.array([4, 0]), 0, 1e-7)


@pytest.mark.slow
@both_ways
def test_custom_rules_are_followed_and_never_stale(matrix_free):
    factor = [1.0]

    @jax.custom_vjp
    def backward_only(x):
        return x**3

    @jax.custom_jvp
    def forward(x):
        return x**3

    backward_only.defvjp(lambda x: (x**3, x), lambda x, g: (factor[0] * 3 * x**2 * g,))
    forward.defjvp(lambda at, by: (at[0] ** 3, factor[0] * 3 * at[0] ** 2 * by[0]))
    for cube in backward_only, forward:
        solve = partial(oj.least_squares, lambda x: cube(x) - 8, 1.0, matrix_free=matrix_free)  # noqa: B023
        factor[0] = 1.0
        assert_close(solve().x, 2, 1e-12)
        with meshes.compilations() as compiled:
            assert float(solve(max_eval=1).jac) == -21
        assert not compiled
        factor[0] = 2.0
        assert solve(max_eval=1).jac == -42


@pytest.mark.slow
def test_pytrees_complex_residuals_aux_and_a_loop_of_unknown_length():
    def halved(x):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] / 2), (0, x))[1]

    def residuals(p):
        return {"z": p["z"] ** 2 - 2j, "w": [halved(p["w"]) - 1]}, {"twice": 2 * p["w"]}

    result = oj.least_squares(residuals, {"z": 1 + 0.5j, "w": np.array([1, 2])}, has_aux=True)
    assert_close(result.x, {"z": 1 + 1j, "w": np.full(2, 8)}, 1e-9)
    assert_close(result.aux, {"twice": np.full(2, 16)}, 1e-9)
    assert_close(result.residuals, {"z": 0, "w": [np.zeros(2)]}, 1e-9)


@pytest.mark.parametrize(
    ("residuals", "settings", "message"),
    [
        (None, {}, "residuals must be a function"),
        (lambda x: jnp.arange(3), {}, "residual array is int"),
        (lambda x: None, {}, "at least one residual"),
        (jnp.sin, {"has_aux": True}, "must return a pair"),
        (jnp.sin, {"loss": "l2"}, "one of linear, soft_l1"),
        (jnp.sin, {"loss": lambda z: jnp.stack([z, z, z])}, "no derivatives"),
        (jnp.sin, {"f_scale": 0}, "f_scale"),
        (jnp.sin, {"bounds": [(0, 0), (5, 10)]}, "ambiguous"),  # SciPy would read two sides
    ],
)
def test_bad_input_is_named(residuals, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oj.least_squares(residuals, np.ones(2), **settings)
