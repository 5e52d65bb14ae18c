"""``minimize`` in a box."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from optim_jax.quasi_newton.bounds import read_bounds
from tests.helpers import assert_close
from tests.quasi_newton.bounded_problems import BOUNDED, boxed, with_scipy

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
        ((0.0, 0.0), ((0, 5), (0, 10)), r"ambiguous.* \[\(0, 5\), \(0, 10\)\].* \(\[0, 5\], "),
        (np.zeros(2), [[0, 5], [0, 10]], "ambiguous"),
        (np.zeros(2), np.array([[0, 5], [0, 10]]), "ambiguous"),
        (np.zeros(3), [(0, 1)] * 2, "2 pairs, but x0 has 3 variables"),
        ({"b": 0.0, "a": 0.0}, [(0, 1), (2, 3)], "x0 is a pytree"),
        ((np.zeros(2), np.zeros(2)), [(0, 1), (2, 3)], "x0 is a pytree"),
        (np.zeros(2), [(0, 1), (3, 2)], r"x\[1\] leave no room"),
        (np.zeros(2), 1.0, r"bounds must be \(lower, upper\)"),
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


@pytest.mark.parametrize(
    ("start", "bounds", "lower", "upper"),
    [
        ((0.0, 0.0), [(0, 5), (0, 10)], [0, 0], [5, 10]),
        (np.zeros(2), [(None, 5), (1, None)], [-np.inf, 1], [5, np.inf]),
        (np.zeros(3), ((0, None),) * 3, [0] * 3, [np.inf] * 3),
        (np.zeros(3), np.array([[0, 1], [2, 3], [4, 5]]), [0, 2, 4], [1, 3, 5]),
        (np.zeros((2, 2)), [(0, 1), (2, 3), (4, None), (6, 7)], [0, 2, 4, 6], [1, 3, np.inf, 7]),
        (0.0, [(1, 2)], [1], [2]),
        ([0.0, 0.0], [(1, 2)], [1, 1], [2, 2]),
        (np.zeros(2), [[3, 4], [1, 2]], [3, 1], [4, 2]),  # as sides, these would cross
        ((0.0, 0.0), ((-1, -2), (1, 2)), [-1, -2], [1, 2]),  # as pairs, these would
        ((0.0, 0.0), ([0, 5], [0, None]), [0, 5], [0, np.inf]),
        (np.zeros(2), [np.array([0, 5]), np.array([1, 6])], [0, 5], [1, 6]),
        ((0.0, 0.0), scipy.optimize.Bounds([0, 5], [1, 6]), [0, 5], [1, 6]),
        ({"a": 0.0, "b": np.zeros(2)}, scipy.optimize.Bounds(0, 1), [0] * 3, [1] * 3),
        ({"b": 0.0, "a": 0.0}, {"b": (0, 5)}, [-np.inf, 0], [np.inf, 5]),
    ],
)
def test_each_form_of_bounds_is_read_as_it_is_meant(start, bounds, lower, upper):
    sides = read_bounds(bounds, jax.tree.map(np.asarray, start))
    assert [np.hstack([x.ravel() for x in jax.tree.leaves(side)]).tolist() for side in sides] == [
        lower,
        upper,
    ]


@pytest.mark.slow
def test_scipys_pairs_give_scipys_answer():
    def loss(x):
        return (x[0] - 9) ** 2 + (x[1] - 9) ** 2

    result = oj.minimize(loss, (0.0, 0.0), bounds=[(0, 5), (0, 10)])
    peer = scipy.optimize.minimize(loss, (0.0, 0.0), bounds=[(0, 5), (0, 10)])
    assert result.success
    assert_close(result.x, tuple(peer.x), 1e-6)


@pytest.mark.slow
def test_an_infinite_gradient_at_a_bound_spoils_neither_the_solution_nor_its_derivative():
    def loss(x, a):
        return (x[0] - a - jnp.sqrt(x[1])) ** 2 + a * (jnp.sqrt(x[1]) + jnp.sqrt(1 - x[2]))

    def solve(a, width):
        bounds = [(None, None), (0, width), (1 - width, 1)]
        result = oj.minimize(loss, np.array([0, 0.3, 0.8]), args=(a,), bounds=bounds)
        return result.x, result

    both = jax.jit(jax.jacrev(solve, has_aux=True))
    for width in 0.0, 1.0, np.inf:  # fixed, and then held
        slope, result = both(2.0, width)
        assert result.success
        assert_close((result.x, slope), (np.array([2, 0, 1]), np.array([1, 0, 0])), 1e-7)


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
