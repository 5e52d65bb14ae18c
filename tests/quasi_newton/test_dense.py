"""BFGS and self-scaled Broyden, in ``minimize`` and as transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from optim_jax.quasi_newton import dense
from optim_jax.quasi_newton.history import Pair, change_between
from tests.helpers import assert_close
from tests.quasi_newton.bounded_problems import BOUNDED, with_scipy
from tests.quasi_newton.support import rosenbrock

pytestmark = pytest.mark.usefixtures("x64")
both_methods = pytest.mark.parametrize("method", ["bfgs", "ssbroyden"])


def self_scaled_broyden(matrix, s, y):
    """The paper's update, with the matrix's own inverse for ``b``."""
    hy, n = matrix @ y, len(s)
    b, h = s @ np.linalg.solve(matrix, s) / (y @ s), y @ hy / (y @ s)
    a = b * h - 1
    rho = min(1, h * (1 - np.sqrt(a / (1 + a))))
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma = 1 + theta * a
    root = abs(sigma) ** (1 / (1 - n))
    tau = min(min(1, 1 / b) * root, sigma) if theta <= 0 else min(1, 1 / b) * min(root, 1 / theta)
    v = np.sqrt(y @ hy) * (s / (y @ s) - hy / (y @ hy))
    kept = matrix - np.outer(hy, hy) / (y @ hy) + (1 - theta) / sigma * np.outer(v, v)
    return kept / tau + np.outer(s, s) / (y @ s)


@jax.jit
def updated(matrix, step, before, after, is_self_scaled):
    s = -step * matrix @ before
    pair = Pair(s, change_between(before, after), 0.0, -step * s @ before)
    known = dense.from_matrix(matrix, s, True, is_self_scaled)
    known, direction = dense.advance(known, pair, after, known.free)
    return known.matrix, direction


@given(st.integers(0, 10**6))
def test_an_update_is_scipys_or_the_papers_and_exactly_symmetric(seed):
    rng = np.random.default_rng(seed)
    matrix, hessian = (np.cov(rng.normal(size=(7, 12))) * 10 ** rng.uniform(-1, 1) for _ in "ab")
    matrix = (matrix + matrix.T) / 2
    before, step = rng.normal(size=7), rng.uniform(0.1, 2)
    s = -step * matrix @ before
    y = hessian @ s
    peer = scipy.optimize.BFGS(init_scale=matrix)
    peer.initialize(7, "inv_hess")
    peer.update(s, y)
    for is_scaled, expected in (
        (False, peer.get_matrix()),
        (True, self_scaled_broyden(matrix, s, y)),
    ):
        new, direction = updated(matrix, step, before, before + y, is_scaled)
        assert_close((new, direction), (expected, -expected @ (before + y)), 1e-9, 1e-8)
        assert_close(new, new.T)
        assert np.linalg.eigvalsh(new)[0] > 0


def test_rosenbrock_in_scipys_spelling_and_about_its_evaluations():
    result = oj.minimize(rosenbrock, np.array([-1, 1]), method="BFGS", tolerance_grad=1e-5)
    peer = scipy.optimize.minimize(scipy.optimize.rosen, [-1, 1], jac=scipy.optimize.rosen_der)
    assert result.success
    assert result.nfev <= 1.25 * peer.nfev
    assert_close(result.x, peer.x, 1e-5)
    assert_close(result.hess_inv, np.linalg.inv(scipy.optimize.rosen_hess(peer.x)), 0, 0.1)


def poisson(p, t):
    """A small physics-informed network's residual, for a solution of ``sin(pi t)``."""
    curvature = jax.vmap(jax.grad(jax.grad(lambda t: solution(p, t))))(t)
    return jnp.mean((curvature + jnp.pi**2 * jnp.sin(jnp.pi * t)) ** 2)


def solution(p, t):
    return t * (1 - t) * (p["out"] @ jnp.tanh(p["hidden"] @ jnp.tanh(p["in"] * t + p["shift"])))


def error(p):
    t = np.linspace(0, 1, 101)
    return np.abs(jax.vmap(solution, (None, 0))(p, t) - np.sin(np.pi * t)).max()


def network():
    rng = np.random.default_rng(0)
    shapes = {"in": 8, "shift": 8, "hidden": (8, 8), "out": 8}
    return {name: rng.normal(size=shape) / 2 for name, shape in shapes.items()}


@pytest.mark.slow
def test_self_scaling_goes_much_further_on_a_pinn_and_goes_on_after_new_points():
    t = np.linspace(0, 1, 40)
    settings = {"args": (t,), "max_eval": 1000}
    limited = oj.minimize(poisson, network(), history_size=100, **settings)
    scaled = oj.minimize(poisson, network(), method="ssbroyden", **settings)
    assert error(scaled.x) < error(limited.x) / 100

    first = oj.minimize(poisson, network(), method="ssbroyden", args=(t,), max_eval=200)
    settings = {"method": "ssbroyden", "args": (t**0.9,), "max_eval": 40}
    afresh = oj.minimize(poisson, first.x, **settings)
    continued = oj.minimize(poisson, first.x, hess_inv0=first.hess_inv, **settings)
    assert continued.fun < afresh.fun / 2


@pytest.mark.slow
def test_going_on_loses_nothing_and_a_useless_matrix_is_given_up():
    @jax.jit
    def solve(x, hess_inv0, max_iter):
        return oj.minimize(rosenbrock, x, method="bfgs", hess_inv0=hess_inv0, max_iter=max_iter)

    start = np.array([-1.2, 1, 0, 0])
    half, whole = solve(start, np.eye(4), 10), solve(start, np.eye(4), 20)
    rest = solve(half.x, half.hess_inv, 10)
    assert_close((rest.x, rest.hess_inv), (whole.x, whole.hess_inv), 1e-9)
    for matrix in -np.eye(4), np.zeros((4, 4)), np.full((4, 4), np.nan):
        result = solve(start, matrix, 1000)
        assert result.success
        assert np.isfinite(result.hess_inv).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hs38", "obstacle", "nnls_correlated", "svm_dual"])
def test_bounds_give_scipys_optimum(name):
    loss, start, *bounds = BOUNDED[name]
    result = oj.minimize(loss, start, method="ssbroyden", bounds=tuple(bounds), tolerance_grad=1e-5)
    peer = with_scipy(loss, start, *bounds)
    assert result.success
    assert_close(result.fun, peer.fun, 1e-7, 1e-7)
    assert result.nfev <= 2 * peer.nfev


@pytest.mark.slow
@both_methods
def test_a_batch_of_derivatives_and_one_variable(method):
    def solved(a):
        return oj.minimize(lambda x: jnp.exp(x) - a * x, 0.0, method=method).x

    a = np.array([0.5, 1.0, 7.0])
    assert_close(jax.vmap(jax.value_and_grad(solved))(a), (np.log(a), 1 / a), 1e-6)


@pytest.mark.slow
def test_the_matrix_is_held_once():
    x = jnp.zeros(1000)
    for settings in {}, {"tolerance_grad": 1e-5}, {"bounds": (0, 2)}:
        solve = jax.jit(lambda x, own=settings: oj.minimize(rosenbrock, x, method="bfgs", **own))
        assert solve.lower(x).compile().memory_analysis().temp_size_in_bytes < 0.1 * 8 * x.size**2
    step = oj.make_train_step(lambda w, _: rosenbrock(w), oj.ssbroyden())
    program = jax.jit(step, donate_argnums=0).lower(step.init(x), x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 0.1 * 8 * x.size**2


@pytest.mark.slow
@both_methods
def test_in_the_engine_after_adam_with_new_points_and_a_resume(method, tmp_path):
    batches = list(np.random.default_rng(0).uniform(size=(30, 100)))
    warm = oj.Engine(poisson, oj.adam(1e-2)).train(network(), batches * 5).state.params

    def train(optimizer, steps, **options):
        return oj.Engine(poisson, optimizer, **options).train(warm, batches, steps=steps).state

    build = getattr(oj, method)
    whole = train(build(), 30)
    assert error(whole.params) < error(train(oj.lbfgs(line_search="strong_wolfe"), 30).params) / 3
    assert whole.opt_state.n_iter == 600
    for steps in 10, 30:
        resumed = train(build(), steps, hooks=[oj.hooks.Checkpoint(tmp_path, resume=True)])
    assert_close(resumed.params, whole.params)


@pytest.mark.slow
def test_a_bad_batch_is_skipped_and_the_matrix_outlasts_it_until_it_is_cleared():
    step = oj.make_train_step(poisson, oj.ssbroyden(max_iter=5), nonfinite="skip", donate=False)
    t = np.linspace(0, 1, 40)
    before, _ = step(step.init(network()), t)
    after, _ = step(before, t * np.nan)
    assert_close(
        (after.params, after.opt_state.hess_inv), (before.params, before.opt_state.hess_inv)
    )
    cleared = step(before._replace(opt_state=oj.clear_history(before.opt_state)), t)[0]
    assert_close(cleared.params, step(step.init(before.params), t)[0].params)


@pytest.mark.parametrize(
    ("size", "settings", "message"),
    [
        (3_000_000, {"method": "ssbroyden"}, "ssbroyden on 3,000,000 parameters needs .* L-BFGS"),
        (2, {"method": "newton"}, "'lbfgs', 'bfgs' or 'ssbroyden'"),
        (2, {"hess_inv0": np.eye(2)}, "hess_inv0 needs method"),
        (2, {"method": "bfgs", "hess_inv0": np.eye(3)}, r"2 by 2 .* \(3, 3\)"),
    ],
)
def test_bad_input_is_named(size, settings, message):
    with pytest.raises(ValueError, match=message):
        oj.minimize(jnp.sum, np.zeros(size), **settings)


def test_a_model_too_large_for_the_transformation_is_refused():
    with pytest.raises(ValueError, match="Use L-BFGS"):
        oj.bfgs().init(np.zeros(3_000_000))
