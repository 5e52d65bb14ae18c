from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from optim_jax import LBFGSStatus as Status
from tests.helpers import assert_close
from tests.quasi_newton.problems import PROBLEMS
from tests.quasi_newton.support import rosenbrock


@jax.jit
def valley(x0, scale=1.0, offset=0.0, **settings):
    return oj.minimize(lambda w: scale * rosenbrock(w) + offset, x0, **settings)


def start(n=2):
    return jnp.array([-1.2, 1.0] * (n // 2))


def test_rosenbrock_takes_about_as_many_evaluations_as_scipy_and_counts_them_all(x64):
    seen = []

    def counted(w):
        jax.debug.callback(seen.append, w)
        return rosenbrock(w)

    result = oj.minimize(counted, start())
    jax.effects_barrier()
    assert result.success
    assert result.status == Status.CONVERGED
    assert result.nit < result.nfev == len(seen) <= 48
    assert jnp.abs(jax.grad(rosenbrock)(result.x)).max() <= 1e-5
    assert_close(result.fun, rosenbrock(result.x), 1e-20)


def test_float32_stops_when_its_precision_is_used_up_and_says_so():
    for tolerance in (1e-5, 0.0):
        result = valley(start(20), tolerance_grad=tolerance)
        assert result.nfev <= 220
        assert_close(result.x, jnp.ones(20), 1e-4)
        met = jnp.abs(jax.grad(rosenbrock)(result.x)).max() <= tolerance
        assert result.success == met
        assert result.status == (Status.CONVERGED if met else Status.NO_PROGRESS)


def test_a_tiny_loss_is_solved_rather_than_declared_solved(x64):
    result = valley(start(), 1e-8)
    assert result.success
    assert_close(result.x, jnp.ones(2), 1e-3)


def test_the_scale_of_the_loss_hardly_matters_in_float32():
    for exponent in range(-22, 33):
        result = valley(start(), 10.0**exponent)
        assert_close(result.x, jnp.ones(2), 1e-3)
        assert result.nfev < 100


@pytest.mark.slow
def test_slopes_lead_on_where_float32_cannot_tell_the_losses_apart():
    result = valley(start(), offset=1e4, tolerance_grad=1e-3)
    assert result.success
    assert_close(result.x, jnp.ones(2), 1e-3)


@pytest.mark.slow
def test_an_ill_conditioned_regression_converges_in_float32():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(5000, 50)) * np.geomspace(0.1, 10, 50))
    y = np.float32(np.sign(x @ rng.normal(size=50) + 20 * rng.normal(size=5000)))

    def loss(w):
        return jnp.mean(jax.nn.softplus(-y * (x @ w))) + 1e-4 * w @ w

    result = oj.minimize(loss, jnp.zeros(50))
    assert result.success
    assert jnp.abs(jax.grad(loss)(result.x)).max() < 1.1e-5


def test_starting_again_from_the_result_succeeds(x64):
    assert valley(valley(start()).x).success
    exact = valley(jnp.ones(2))
    assert (exact.success, exact.nit, exact.nfev) == (True, 0, 1)


def test_a_nan_start_stops_at_once(x64):
    result = valley(jnp.array([jnp.nan, 1.0]))
    assert (result.success, result.status, result.nfev) == (False, Status.NON_FINITE, 1)


@pytest.mark.slow
def test_it_backs_off_from_non_finite_values():
    starts = jnp.array([0.9, 0.2, 1e-4, 500.0])
    result = jax.vmap(lambda x0: oj.minimize(lambda x: 10 * x - jnp.log(x), x0))(starts)
    assert result.success.all()
    assert_close(result.x, jnp.full(4, 0.1), 1e-6)


@pytest.mark.slow
def test_it_crosses_a_long_concave_stretch_quickly(x64):
    result = oj.minimize(lambda x: -1e4 * jnp.exp(-((x / 1000) ** 2)), 2500.0)
    assert abs(result.x) < 1e-3
    assert result.nfev < 25


@pytest.mark.slow
def test_losses_without_a_smooth_minimum_end_without_success():
    losses = [lambda x: -x, lambda x: jnp.abs(x - 0.3), lambda x: jnp.where(x == 1, x, jnp.nan)]
    solve = jax.jit(lambda i: oj.minimize(lambda x: jax.lax.switch(i, losses, x), 1.0))
    for i in range(3):
        result = solve(i)
        assert not result.success
        assert np.isfinite([result.x, result.fun]).all()
        assert result.status in (Status.NO_PROGRESS, Status.NON_FINITE)
    assert (result.status, result.x) == (Status.NON_FINITE, 1)


@given(st.integers(1, 25), st.integers(1, 30))
@pytest.mark.slow
def test_the_limits_hold_and_are_named(max_iter, max_eval):
    result = valley(start(), max_iter=max_iter, max_eval=max_eval)
    assert result.nit <= max_iter
    assert result.nfev <= max_eval
    assert result.nit == max_iter or result.nfev == max_eval
    assert result.status == (Status.MAX_ITER if result.nit == max_iter else Status.MAX_EVAL)
    assert not result.success
    assert result.fun <= rosenbrock(start()) * (1 + 1e-6)


@pytest.mark.slow
def test_vmap_gives_each_start_its_own_run(x64):
    starts = jnp.array([[-1.2, 1.0], [1.0, 1.0], [jnp.inf, 0.0], [2.0, -1.0]])
    together = jax.jit(jax.vmap(valley))(starts)
    for i, x0 in enumerate(starts):
        assert_close(
            replace(jax.tree.map(lambda x, i=i: x[i], together), fun=0),
            replace(valley(x0), fun=0),
            1e-8,
        )


@pytest.mark.slow
def test_a_pytree_keeps_its_holes_and_dtypes(x64):
    x0 = {"a": (jnp.zeros((2, 1), "f4"), None), "b": jnp.zeros([], "c8"), "c": jnp.zeros(0, "f2")}

    def loss(p):
        return jnp.sum((p["a"][0] - 2) ** 2) + jnp.abs(p["b"] - (1 - 3j)) ** 2

    with jax.numpy_dtype_promotion("strict"):
        result = oj.minimize(loss, x0)
    chex.assert_trees_all_equal_shapes_and_dtypes(result.x, x0)
    assert_close(result.x, x0 | {"a": (jnp.full((2, 1), 2.0), None), "b": 1 - 3j}, 1e-5)


@pytest.mark.parametrize(
    ("fun", "x0", "settings", "message"),
    [
        (jnp.sum, {"w": jnp.arange(2)}, {}, "parameter 'w' is int32"),
        (jnp.sum, {}, {}, "at least one parameter"),
        (jnp.sin, jnp.ones(2), {}, r"result of fun .* shape \(2,\)"),
        (lambda x: (x, x), 1.0, {}, "result of fun .* tuple"),
        (None, 1.0, {}, "fun must be a function"),
        (jnp.sum, 1.0, {"history_size": 0}, "history_size"),
        (jnp.sum, 1.0, {"max_eval": 1.5}, "max_eval"),
        (jnp.sum, 1.0, {"tolerance_grad": -1}, "tolerance_grad"),
    ],
)
def test_bad_input_is_named(fun, x0, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oj.minimize(fun, x0, **settings)


@pytest.mark.slow
def test_it_solves_what_scipy_solves_in_as_few_evaluations(x64):
    rows, history_size = {}, 10
    for name, (loss, x0) in PROBLEMS.items():
        peer = scipy.optimize.minimize(
            jax.jit(jax.value_and_grad(loss)),
            x0,
            jac=True,
            method="L-BFGS-B",
            options={"maxcor": history_size, "gtol": 1e-5, "ftol": 0},
        )
        result = oj.minimize(loss, x0, tolerance_grad=1e-5, history_size=history_size)
        assert result.success, name
        assert np.abs(jax.grad(loss)(result.x)).max() <= 1e-5, name
        if np.abs(peer.jac).max() <= 1e-5:
            assert result.fun <= peer.fun + 1e-5 * max(1, peer.fun), name
            rows[name] = int(result.nfev), peer.nfev
    ours, theirs = np.sum(list(rows.values()), axis=0)
    print(f"SciPy solves {len(rows)} of {len(PROBLEMS)}: {ours} evaluations to its {theirs}", rows)
    assert len(rows) >= 20
    assert ours <= 1.15 * theirs


@pytest.mark.slow
def test_a_problem_that_float32_cannot_solve_further_is_a_success():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(2000, 10)))
    y = np.float32(10 * x @ rng.normal(size=10) + 5 * rng.normal(size=2000))

    def squares(w, x, y):
        return jnp.sum((x @ w - y) ** 2)

    ill = x * np.geomspace(1, 300, 10, dtype="f4")
    for data in (x, y), (ill, y), (x, y - x @ np.linalg.lstsq(x, y)[0]):  # the last ends near 0
        result = oj.minimize(squares, jnp.ones(10), args=data)
        assert result.success
        assert jnp.abs(jax.grad(squares)(result.x, *data)).max() > 1e-5
        assert_close(result.x, np.linalg.lstsq(*map(np.float64, data))[0], 1e-3)
        assert oj.minimize(squares, result.x, args=data).success


@pytest.mark.slow
def test_a_stall_is_no_success_at_any_scale():
    def kinked(w, scale, offset):
        return scale * ((1 - w[0]) ** 2 + 100 * jnp.abs(w[1] - w[0] ** 2)) + offset

    for arguments in (1.0, 0.0), (1e-10, 0.0), (1e10, 0.0), (1.0, 1e6):
        result = oj.minimize(kinked, start(), args=arguments)
        assert result.success == (jnp.abs(result.x - 1).max() < 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lbfgs", "ssbroyden"])
def test_a_stall_is_no_success_in_float64_from_any_start(method, x64):
    def solve(x0, offset):
        def kinked(w):
            return offset + (1 - w[0]) ** 2 + (1 + 9 * jnp.abs(w[1] - w[0] ** 2)) ** 2

        return oj.minimize(kinked, x0, method=method)

    starts = np.random.default_rng(0).normal(size=(40, 2))
    results = jax.jit(jax.vmap(solve))(starts, np.tile([0.0, 1e3], 20))
    is_short = np.abs(results.x[:, 0] - 1) > 1e-2
    assert is_short.sum() > 10
    assert not results.success[is_short].any()


def test_aux_and_the_record_pass_through_jit_and_leave_six_fields():
    def solve(x0):
        return oj.minimize(
            lambda w: (rosenbrock(w), {"twice": 2 * w}), x0, has_aux=True, record=True
        )

    x, fun, success, _, nit, _ = result = jax.jit(solve)(start())
    losses, norms = result.record
    assert success
    assert_close(result.aux, {"twice": 2 * x})
    assert_close([losses[0], norms[0], losses[nit]], [24.2, 215.6, fun], rtol=1e-6)
    assert (np.diff(losses[: nit + 1]) <= 0).all()
    assert np.isnan(losses[nit + 1 :]).all()
