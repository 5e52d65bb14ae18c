"""The guard raises for every step that is not finite, and for no other."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_jax as oj
from tests.helpers import assert_close
from tests.step.test_step import linear, run


@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_a_loss_that_reaches_zero_beside_an_unused_weight_trains_on(clip_norm):
    def hinge(p, _):
        return jnp.maximum(1 - p["w"].sum(), 0)

    step = oj.make_train_step(hinge, oj.sgd(0.4), clip_norm=clip_norm)
    state, reports = run(step, {"w": jnp.zeros(2), "spare": jnp.ones(3)}, [None] * 5)
    step.check(state)
    assert (reports[-1]["loss"], reports[-1]["grad_norm"], state.skipped) == (0, 0, 0)


def test_a_batch_whose_weights_are_all_zero_changes_nothing():
    step = oj.make_train_step(lambda p, x: x * p["w"], oj.sgd(0.1), criterion=optax.l2_loss)
    params = {"w": jnp.ones(()), "spare": jnp.ones(3)}
    state, _ = run(step, params, [(jnp.ones(2), jnp.zeros(2), jnp.zeros(2))] * 2)
    step.check(state)
    assert_close(state.params, params)


OVERFLOWS = {
    "float32": (oj.sgd(2.0, momentum=0.5), "f4", 3e38),
    "look-ahead": (oj.msgd(2.0, momentum=0.5), "f4", 3e38),
    "float16": (oj.sgd(2.0), "f2", 6e4),
    "optax": (optax.sgd(2.0, momentum=0.5), "f2", 6e4),
}


@pytest.mark.parametrize("case", OVERFLOWS)
@pytest.mark.slow
def test_an_update_that_overflows_is_undone(case):
    tx, dtype, huge = OVERFLOWS[case]
    params, good = {"a": jnp.ones((), dtype), "w": jnp.zeros((), dtype)}, np.array(1, dtype)

    def train(nonfinite, batches):
        engine = oj.Engine(lambda p, x: p["a"] + _slope(p["w"], x), tx, nonfinite=nonfinite)
        return engine.train(params, batches).state

    with pytest.raises(oj.NonFiniteError, match=r"step 2: .* w is not finite after") as caught:
        train("raise", [good, np.array(huge, dtype)])
    assert_close(caught.value.state[:2], train("raise", [good])[:2])
    skipped = train("skip", [good, np.array(huge, dtype), good])
    assert skipped.skipped == 1
    assert_close(skipped[:2], train("raise", [good, good])[:2])


def _slope(w, slope):
    """Zero, with the gradient ``slope``."""
    return (w - jax.lax.stop_gradient(w)) * slope


@pytest.mark.parametrize(
    ("tx", "dtype"), [(oj.adam(4e4), "f2"), (oj.adam(3e38), "f4"), (oj.adam(lambda t: 3e38), "f4")]
)
def test_adam_cannot_overflow_either(tx, dtype):
    engine = oj.Engine(lambda w, _: _slope(w, 1), tx)
    with pytest.raises(oj.NonFiniteError, match="not finite") as caught:
        engine.train(jnp.zeros((), dtype), [None] * 2)
    assert np.isfinite(caught.value.state.params)


def test_a_weight_that_starts_at_minus_infinity_may_stay_there():
    step = oj.make_train_step(lambda w, _: -jax.nn.log_softmax(w)[0], oj.sgd(1.0))
    state, _ = run(step, jnp.array([0, 0, -np.inf]), [None] * 2)
    assert (state.skipped, state.params[0] > 0.5) == (0, True)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.slow
def test_a_workers_overflow_reaches_neither_the_centre_nor_its_own_weights(dtype):
    huge = float(np.finfo(dtype).max)
    batches = list(np.array([[1, 1], [1, huge], [1, 1]], dtype))
    options = {"workers": 2, "nonfinite": "skip"}
    engine = oj.Engine(lambda w, x: _slope(w, x[0]), oj.downpour(2.0), **options)
    state = engine.train(jnp.zeros((), dtype), batches).state
    assert state.skipped.tolist() == [0, 1]
    assert np.isfinite([*state.params, engine.step.eval_params(state)]).all()


def test_of_two_states_that_share_a_step_the_one_that_meets_a_nan_raises():
    step = oj.make_train_step(linear, oj.sgd(1.0))
    a, b = step.init(0.0), step.init(0.0)
    a, _ = step(a, np.nan)
    b, _ = step(b, 1.0)
    with pytest.raises(oj.NonFiniteError, match="step 1"):
        step(a, 1.0)
    assert step(b, 1.0)[0].params == -2


@pytest.mark.parametrize("through", ["a checkpoint", "the state"])
def test_a_run_that_once_skipped_goes_on_under_raise_until_a_new_fault(through, tmp_path):
    def train(start, nonfinite, epochs, batches):
        hooks = [oj.hooks.Checkpoint(tmp_path, resume=True)] * (through == "a checkpoint")
        engine = oj.Engine(linear, oj.sgd(1.0), nonfinite=nonfinite, hooks=hooks)
        return engine.train(0.0 if hooks else start, batches, epochs=epochs).state

    state = train(train(0.0, "skip", 1, [1.0, np.nan]), "raise", 2, [1.0, 1.0])
    assert (state.params, state.skipped) == (-3, 1)
    with pytest.raises(oj.NonFiniteError, match="step 5") as caught:
        train(state, "raise", 3, [np.nan, 1.0])
    assert caught.value.state.skipped == 2


def with_statistics(w, x, model_state):
    """The loss stays finite, as it does behind a batch normalization."""
    var = 0.9 * model_state["var"] + 0.1 * jnp.mean(x**2)
    return w * jnp.tanh(x).mean(), model_state | {"var": var}


STATISTICS = {"least": jnp.float32(np.inf), "seen": jnp.int32(0), "var": jnp.float32(1)}
WITH_A_HUGE_INPUT = list(np.float32([[1, 1], [1, 1e20], [1, 1]]))


def test_a_model_state_that_is_no_longer_finite_raises_and_is_named():
    with pytest.raises(oj.NonFiniteError, match=r"step 2: .* model_state/var is not") as caught:
        oj.Engine(with_statistics, oj.sgd(1.0)).train(
            0.0, WITH_A_HUGE_INPUT, model_state=STATISTICS
        )
    assert caught.value.state.model_state["var"] == 1
    assert caught.value.state.params == pytest.approx(-np.tanh(1))


@pytest.mark.parametrize("options", [{"workers": 2}, {"accumulate": 2}, {"loss_scale": True}])
def test_such_a_batch_is_skipped_by_all(options):
    engine = oj.Engine(with_statistics, oj.sgd(1.0), nonfinite="skip", **options)
    state = engine.train(0.0, WITH_A_HUGE_INPUT, model_state=STATISTICS).state
    assert np.all(state.skipped == 1)
    assert np.all(state.model_state["var"] == 1)
    assert np.allclose(state.params, -np.tanh(1) * 2 / engine.step.accumulate)


@pytest.mark.parametrize("tx", [oj.adam(0.1), oj.pytorch.RMSprop(0.1), optax.adam(0.1)])
def test_a_gradient_that_would_stop_a_weight_for_good_is_not_finite(tx):
    """Its square would stay in the optimizer's average as infinity."""
    with pytest.raises(oj.NonFiniteError, match=r"step 2: .* the optimizer's state") as caught:
        oj.Engine(_slope, tx).train(0.0, list(np.float32([1, 1e25, 1])))
    assert np.isfinite(jax.tree.leaves(caught.value.state.opt_state)).all()


@pytest.mark.parametrize(("tx", "clip_norm"), [(oj.sgd(1e-25, 0.5), None), (oj.adam(1.0), 1.0)])
def test_a_huge_gradient_that_overflows_nothing_is_taken(tx, clip_norm):
    run = oj.Engine(_slope, tx, clip_norm=clip_norm).train(0.0, [np.float32(1e25)])
    assert run.state.params == pytest.approx(-1, rel=1e-5)


BOUNDED = {
    "AdamW": lambda rate: oj.pytorch.AdamW(rate, weight_decay=0.5),
    "Adam": lambda rate: oj.pytorch.Adam(rate, weight_decay=0.5, amsgrad=True),
    "SGD": lambda rate: oj.pytorch.SGD(rate, 0.9, nesterov=True, weight_decay=0.5),
    "groups": lambda rate: oj.pytorch.param_groups({"a": oj.sgd(rate, 2.0)}, oj.pytorch.Adam(rate)),
}


@pytest.mark.parametrize(
    "name", ["AdamW", *(pytest.param(x, marks=pytest.mark.slow) for x in [*BOUNDED][1:])]
)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_an_optimizer_that_bounds_its_update_is_guarded_as_one_that_does_not(name, dtype):
    """Weights, gradients and rates of all sizes, of which many overflow in the update."""
    rng, top = np.random.default_rng(0), np.log10(float(jnp.finfo(dtype).max))
    rates = jnp.array(10 ** rng.uniform(-3, min(top + 3, 38), 200), "f4")
    tx = BOUNDED[name](lambda count: rates[count % 200])
    assert tx.largest_update is not None

    def loss(p, x):
        return sum(jnp.sum((w - jax.lax.stop_gradient(w)) * x) for w in p.values())

    both = tx, optax.GradientTransformation(tx.init, tx.update)
    steps = [oj.make_train_step(loss, own, nonfinite="skip", donate=False) for own in both]
    outcomes = set()
    for count in range(200):
        w, x = (rng.normal(size=2).clip(-1, 1) * 10 ** rng.uniform(-3, top, 2)).astype(dtype)[
            :, None
        ]
        first = steps[0].init({"a": w, "b": 1 + 0 * w})
        first = first._replace(opt_state=optax.tree.set(first.opt_state, count=jnp.int32(count)))
        ours, checked = (step(step(first, x)[0], x)[0] for step in steps)
        assert_close((ours.skipped, ours.fault), (checked.skipped, checked.fault))
        assert_close(ours.params, checked.params, rtol=1e-3)
        assert np.isfinite(jax.tree.leaves(ours.params)).all()
        outcomes.add(int(ours.skipped))
    assert {0, 2} <= outcomes
