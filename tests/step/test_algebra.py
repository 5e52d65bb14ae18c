"""Properties of the step that hold for any batch, split and order of calls."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from tests.helpers import assert_close

ROWS = 12
START = np.array([0.5, -1.0], "f4")


@functools.cache
def regression(accumulate=1, workers=None):
    options = {"criterion": optax.l2_loss, "accumulate": accumulate, "workers": workers}
    return oj.make_train_step(lambda w, x: x @ w, oj.sgd(1.0), **options)


def problem(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(ROWS, 2)).astype("f4"), rng.normal(size=ROWS).astype("f4")


def gradient_of(step, batches):
    state = step.init(START)
    for batch in batches:
        state, _ = step(state, batch)
    step.check(state)
    return START - step.eval_params(state)


def whole_gradient(x, y, weights):
    weights = np.array(weights, float)
    return x.T @ (weights * (x @ START - y)) / (weights.sum() or 1)


@pytest.mark.parametrize(
    ("parts", "workers"),
    [(3, None), (2, 2), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(1, 4), (2, 6)])],
)
@given(
    seed=st.integers(0, 1000),
    weights=st.lists(st.sampled_from([0, 0, 1, 1, 0.25, 7, 1e-6]), min_size=ROWS, max_size=ROWS),
    scale=st.sampled_from([0, 1, 1e-25, 1e25]),
)
def test_any_split_of_a_weighted_batch_has_its_gradient(parts, workers, seed, weights, scale):
    (x, y), weights = problem(seed), np.array(weights, "f4") * np.float32(scale)
    batches = zip(*(np.split(array, parts) for array in (x, y, weights)), strict=True)
    found = gradient_of(regression(parts, workers), batches)
    assert_close(found, whole_gradient(x, y, weights), 1e-5)


@given(seed=st.integers(0, 1000), cuts=st.sampled_from([(1, 2), (1, 11), (10, 11), (4, 8)]))
@pytest.mark.slow
def test_parts_of_unequal_sizes_count_by_their_rows(seed, cuts):
    x, y = problem(seed)
    batches = zip(np.split(x, cuts), np.split(y, cuts), strict=True)
    assert_close(gradient_of(regression(3), batches), whole_gradient(x, y, [1] * ROWS), 1e-5)


def test_a_loss_functions_batches_count_by_their_rows_in_the_gradient_and_the_value():
    def update(grads, state, params, value, **_):
        return jnp.array([grads[0], value]), state

    tx = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    step = oj.make_train_step(lambda w, x: (w[0] * x).mean(), tx, accumulate=2)
    state, _ = step(step.init(jnp.array([2.0, 0.0])), np.zeros(63, "f4"))
    assert step.waiting(state) == 1
    assert step(state, np.full(1, 64, "f4"))[0].params.tolist() == [2 + 1, 2]


@pytest.mark.parametrize("source", ["the criterion", "the metric 'mean'"])
def test_weights_are_never_ignored(source):
    def mean(output, targets):
        return optax.l2_loss(output, targets).mean()

    options = {"criterion": optax.l2_loss, "metrics": {"mean": mean}}
    options = {"criterion": mean} if source == "the criterion" else options
    step = oj.make_train_step(lambda w, x: w * x, oj.sgd(1.0), **options)
    with pytest.raises(ValueError, match=f"weights, but {source} returns one number"):
        step(step.init(1.0), (np.ones(2), np.ones(2), np.array([1.0, 0.0])))


@functools.cache
def shared(nonfinite, copy):
    def loss(w, x, key):
        return (w * jax.random.uniform(key) - x) ** 2

    return oj.make_train_step(loss, oj.adam(0.1), noise=0.1, accumulate=2, nonfinite=nonfinite)


@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 2, -3, np.nan])), max_size=14))
def test_two_states_never_affect_each_other_through_one_step(nonfinite, calls):
    def outcomes(steps):
        states, seen = [steps[0].init(0.0, seed=0), steps[1].init(1.0, seed=1)], []
        for i, x in calls:
            try:
                states[i], metrics = steps[i](states[i], np.float32(x))
                seen.append(bool(metrics["skipped"]))
            except oj.NonFiniteError as error:
                states[i] = error.state
                seen.append(str(error))
        return seen, states

    one, other = shared(nonfinite, 0), shared(nonfinite, 1)
    together, apart = outcomes([one, one]), outcomes([one, other])
    assert together[0] == apart[0]
    assert_close(together[1], apart[1])
