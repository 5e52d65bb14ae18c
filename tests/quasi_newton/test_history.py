"""The direction against the two-loop recursion, and the state as plain vectors."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from optim_jax.quasi_newton import history as ring
from optim_jax.quasi_newton.state import from_flat, to_flat
from tests.helpers import assert_close
from tests.quasi_newton.support import rosenbrock, run, step, two_loop


@jax.jit
def advance(history, s, before, after):
    return ring.advance(history, 1, s, ring.change_between(before, after), after, 0)


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, float) - expected) / np.linalg.norm(expected)


def check_against_two_loop(seed, capacity, size, curves_up):
    rng = np.random.default_rng(seed)
    history, grad = ring.empty(capacity, size, jnp.float64), rng.normal(size=size)
    steps, changes = [], []
    for up in curves_up:
        s = rng.normal(size=size) * 10.0 ** rng.integers(-4, 2)
        new_grad = grad + (1 if up else -1) * rng.uniform(0.5, 5, size) * s
        history, direction = advance(history, s, grad, new_grad)
        if up:
            steps, changes = [*steps, s][-capacity:], [*changes, new_grad - grad][-capacity:]
        grad = new_grad
        assert relative_error(direction, two_loop(steps, changes, grad)) < 1e-11
    assert_close(ring.to_pairs(history), tuple(np.reshape(x, (-1, size)) for x in (steps, changes)))


@given(st.integers(0, 2**31), st.sampled_from([1, 4]), st.lists(st.booleans(), max_size=14))
def test_any_run_of_stored_and_rejected_pairs_gives_the_two_loop_direction(
    x64, seed, capacity, curves_up
):
    check_against_two_loop(seed, capacity, 7, curves_up)


@pytest.mark.parametrize("capacity", [6, 18])
@pytest.mark.slow
def test_long_vectors_give_it_too_while_the_history_fills(capacity, x64):
    check_against_two_loop(0, capacity, 2**14, [False, *[True] * capacity, False, True, True])


def float32_errors(condition, size, capacity, rate=1.0):
    """Errors of our direction and of a float32 two-loop, along a run on a rotated quadratic."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(size, size)))[0]
    hessian = basis * np.geomspace(1, condition, size) @ basis.T
    x = basis @ (rng.normal(size=size) / np.geomspace(1, condition, size) ** 0.5)
    history, grad = ring.empty(capacity, size, jnp.float32), np.float32(hessian @ x)
    direction, steps, changes, errors = -grad, [], [], []
    for _ in range(150):
        d = np.asarray(direction, float)
        s = np.float32(-rate * rng.uniform(0.5, 1.5) * (grad @ d) / (d @ hessian @ d) * d)
        x = x + s
        if x @ hessian @ x < 1e-14:  # solved, as far as float32 goes
            break
        new_grad = np.float32(hessian @ x)
        history, direction = advance(history, s, grad, new_grad)
        steps, changes = [*steps, s][-capacity:], [*changes, new_grad - grad][-capacity:]
        grad = new_grad
        exact = two_loop(np.float64(steps), np.float64(changes), np.float64(grad))
        errors.append(
            [relative_error(d, exact) for d in (direction, two_loop(steps, changes, grad))]
        )
    return np.transpose(errors)


@pytest.mark.parametrize(
    ("condition", "size", "capacity", "rate"),
    [
        (1e4, 200, 10, 1),
        (1e8, 200, 10, 1),
        (1e6, 200, 100, 1),
        (1e8, 30, 100, 1),
        (1e8, 5, 10, 1),
        (1e6, 200, 10, 1e-3),
    ],
)
def test_float32_is_about_as_accurate_as_the_two_loop_recursion(condition, size, capacity, rate):
    ours, theirs = float32_errors(condition, size, capacity, rate)
    assert np.median(ours) < 4 * np.median(theirs)
    assert ours.max() < 10 * theirs.max()


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_gradients_whose_squares_leave_float32(size):
    s, y, grad = np.array([[1.0, 2.0], [3.0, 1.0], [1.0, -1.0]]) * [[1], [size], [size]]
    _, direction = advance(ring.empty(2, 2, jnp.float32), s, grad - y, grad)
    assert relative_error(direction, two_loop([s], [y], grad)) < 1e-5


@pytest.mark.slow
def test_a_run_continues_from_plain_vectors_whether_or_not_the_ring_has_wrapped(x64):
    tx = oj.lbfgs(max_iter=3, history_size=4, line_search="strong_wolfe")
    one, w = jax.jit(partial(step, tx, rosenbrock)), jnp.linspace(-1, 0.5, 6)
    state = tx.init(w)
    for pairs in [0, 2, 4, 4]:
        flat = jax.tree.map(np.asarray, to_flat(state))
        assert len(flat.steps) == pairs
        rebuilt = from_flat(flat, tx.init(w))
        chex.assert_trees_all_equal_shapes_and_dtypes(rebuilt, state)
        resumed, (w, state) = one(w, rebuilt), one(w, state)
        assert_close((resumed[0], to_flat(resumed[1])), (w, to_flat(state)), 1e-9, 1e-9)


@pytest.mark.slow
def test_plain_vectors_that_do_not_fit_are_refused():
    w = jnp.zeros(3)
    _, state = run(oj.lbfgs(0.1, max_iter=4, history_size=4), rosenbrock, w)
    flat = to_flat(state)
    with pytest.raises(ValueError, match="3 pairs, but history_size is 2"):
        from_flat(flat, oj.lbfgs(history_size=2).init(w))
    with pytest.raises(ValueError, match=r"direction must have shape \(3,\), got \(1,\)"):
        from_flat(flat._replace(direction=np.ones(1)), state)
    with pytest.raises(ValueError, match="positive product"):
        from_flat(flat._replace(steps=-flat.steps), state)
