"""``minimize`` in a box."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from tests.helpers import assert_close
from tests.lbfgs.bounded_problems import BOUNDED, boxed, with_scipy

pytestmark = pytest.mark.usefixtures("x64")
SEEN = []


@jax.jit
def watched(start, bounds, a, b):
    def squares(x):
        jax.debug.callback(lambda flag: SEEN.append(bool(flag)), jnp.all(jnp.clip(x, *bounds) == x))
        return jnp.sum((a @ x - b) ** 2)

    return oj.minimize(squares, start, bounds=bounds)


@given(st.integers(0, 10**6))
def test_random_boxes_give_the_exact_least_squares_and_are_never_left(seed):
    rng = np.random.default_rng(seed)
    a, b, lower = rng.normal(size=(12, 6)), 3 * rng.normal(size=12), rng.normal(size=6)
    upper = lower + rng.choice([0, 1e-3, 1, np.inf], 6)
    lower[rng.random(6) < 0.2] = -np.inf
    SEEN.clear()
    result = watched(5 * rng.normal(size=6), (lower, upper), a, b)
    jax.effects_barrier()
    wider = lower, np.where(lower == upper, upper + 1e-12, upper)
    assert result.success
    assert result.fun <= 2 * scipy.optimize.lsq_linear(a, b, wider, "bvls").cost + 1e-8
    assert_close(result.x, np.clip(result.x - 2 * a.T @ (a @ result.x - b), lower, upper), 1e-5)
    assert len(SEEN) == result.nfev
    assert all(SEEN)


def test_traced_bounds_that_cross_give_no_answer():
    result = watched(np.zeros(6), (np.ones(6), np.zeros(6)), np.ones((12, 6)), np.ones(12))
    assert (result.success, result.status) == (False, oj.LBFGSStatus.CROSSED_BOUNDS)
    assert np.isnan(result.x).all()
    jax.effects_barrier()


@pytest.mark.slow
def test_bounds_may_end_above_or_below_the_leaves():
    start = {"layer": (jnp.zeros(2, "f4"), jnp.zeros((2, 2))), "z": 0j, "gain": 9.0}

    def loss(p):
        return sum(jnp.sum(jnp.abs(x - 5) ** 2) for x in jax.tree.leaves(p))

    upper = {"layer": ([1, None], np.array([2, 3])), "z": None, "gain": np.inf}
    result = oj.minimize(loss, start, bounds=({"layer": -1, "z": None, "gain": 6}, upper))
    layer = np.array([1, 5]), np.array([[2, 3], [2, 3]])
    assert result.success
    assert_close(result.x, {"layer": layer, "z": 5, "gain": 6}, 1e-5)


@pytest.mark.parametrize(
    ("start", "bounds", "message"),
    [
        ({"w": np.zeros(3)}, (0, {"w": [1, -1, 1]}), r"w\[1\] leave no room: the lower is 0.0"),
        (0.0, (np.nan, 1), "x leave no room"),
        (0.0, (np.inf, None), "x leave no room"),
        (np.zeros(2), [(0, 1), (0, 1)], "not a pair for each variable"),
        (np.zeros(3), [(0, 1)] * 3, "not a pair for each variable"),
        (
            np.zeros(3),
            ([0, 0], None),
            r"lower bound of x must be numbers that fit its shape \(3,\)",
        ),
        ({"w": 0.0}, (None, {"v": 1}), "upper bounds must be shaped like x0"),
        (0j, (0, None), "x is complex"),
    ],
)
def test_bad_bounds_are_named(start, bounds, message):
    with pytest.raises(ValueError, match=message):
        oj.minimize(jnp.sum, start, bounds=bounds)


@pytest.mark.slow
def test_it_solves_what_scipy_solves_in_as_few_evaluations():
    rows = {}
    for name, (loss, start, lower, upper) in [*BOUNDED.items(), *boxed()]:
        peer = with_scipy(loss, start, lower, upper)
        result = oj.minimize(loss, start, bounds=(lower, upper), tolerance_grad=1e-5)
        if np.abs(np.clip(peer.jac, peer.x - upper, peer.x - lower)).max() <= 1e-5:
            grad = jax.jit(jax.grad(loss))(result.x)
            assert result.success, name
            assert np.abs(np.clip(grad, result.x - upper, result.x - lower)).max() <= 1e-5, name
            assert result.fun <= peer.fun + 1e-5 * max(1, abs(peer.fun)), name
            rows[name] = int(result.nfev), peer.nfev
    ours, theirs = np.sum(list(rows.values()), axis=0)
    print(f"SciPy solves {len(rows)}: {ours} evaluations to its {theirs}", rows)
    assert len(rows) >= 20
    assert ours <= 1.15 * theirs
