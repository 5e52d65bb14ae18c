"""A step is an update: accumulated batches train as one large batch does, and none is dropped."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optim_jax as oj
from tests.helpers import assert_close

ROWS = np.random.default_rng(0).normal(size=(200, 2, 3)).astype("f4")


def squared(w, x):
    return jnp.mean((w - x) ** 2)


def linear(w, x):
    return (w * x).mean()


@functools.cache
def engine_with(accumulate):
    tx = oj.adam(optax.linear_schedule(0.1, 0.0, 12))
    options = {"l2": 0.1, "clip_norm": 0.9, "average": oj.SWA(start=1, every=2)}
    return oj.Engine(squared, tx, accumulate=accumulate, **options)


def joined(batches, count):
    return [np.concatenate(batches[i : i + count]) for i in range(0, len(batches), count)]


@settings(max_examples=15)
@given(
    batches=st.integers(1, 7),
    has_length=st.booleans(),
    end=st.sampled_from([{"epochs": 3}, {"steps": 5}, {"steps": 4, "epochs": 2}]),
    log_every=st.sampled_from([None, 1, 2]),
    valid_every=st.sampled_from([None, 3]),
)
def test_a_run_equals_that_on_the_joined_batches(batches, has_length, end, log_every, valid_every):
    def train(accumulate, batches):
        source = batches if has_length else lambda epoch: iter(batches)
        options = {"log_every": log_every, "valid_every": valid_every, "valid": [ROWS[-1]]}
        return engine_with(accumulate).train(jnp.ones(3), source, **end, **options)

    small, large = train(3, list(ROWS[:batches])), train(1, joined(ROWS[:batches], 3))
    assert small.step == small.state.step == large.step
    assert_close(small.state[:2], large.state[:2], 1e-6)
    names = "epoch", "step", "loss", "examples", "valid_loss"
    figures = ([[x.get(name, -1) for name in names] for x in run.history] for run in (small, large))
    assert_close(*figures, 1e-5)


@pytest.mark.parametrize("steps_per_call", [None, 1, 4])
def test_steps_end_the_schedule_and_hooks_count_updates(steps_per_call):
    """So many batches of a small model are taken in compiled loops."""
    engine = oj.Engine(linear, oj.sgd(optax.linear_schedule(1.0, 0.0, 120)), accumulate=2)
    seen = []
    engine.on("update", lambda run: seen.append(int(run.state.opt_state.count)), every=40)
    batches = [np.ones(1, "f4")] * 160
    run = engine.train(0.0, batches, steps=120, log_every=60, steps_per_call=steps_per_call)
    assert seen == [40, 80, 120]
    assert [record["step"] for record in run.history] == [60, 80, 120]
    assert run.state.params == pytest.approx(-60.5)
    assert run.state.run_batches() == 240


@pytest.mark.parametrize("tx", [oj.sgd(1.0), oj.diloco(oj.sgd(1.0), oj.sgd(1.0), 1)])
def test_the_remainder_of_workers_is_an_update_too(tx):
    engine = oj.Engine(linear, tx, accumulate=4, workers=2)
    run = engine.train(0.0, list(np.arange(14, dtype="f4").reshape(7, 2)), epochs=2)
    assert run.step == 4
    assert engine.step.eval_params(run.state) == pytest.approx(-2 * (3.5 + 10.5))


def test_a_skipped_batch_gives_its_place_to_the_next():
    engine = oj.Engine(linear, oj.sgd(1.0), accumulate=2, nonfinite="skip")
    batches = list(np.float32([1, np.nan, 3, 10, 20, 100, 100]))
    run = engine.train(0.0, batches, steps=2)
    assert (run.step, run.batches, run.state.params) == (2, 5, -17)
    with pytest.warns(UserWarning, match="every step was skipped"):
        run = engine.train(0.0, [np.float32(np.nan)] * 3, steps=3)
    assert (run.step, run.state.skipped, len(run.history)) == (3, 6, 2)


def test_a_remainder_that_overflows_raises_and_changes_nothing():
    engine = oj.Engine(lambda w, x: (w - jax.lax.stop_gradient(w)) * x, oj.sgd(2.0), accumulate=2)
    with pytest.raises(oj.NonFiniteError, match=r"step 2: .* after the update") as caught:
        engine.train(0.0, list(np.float32([1, 1, 3e38])))
    assert caught.value.state.params == -2


def test_an_overflow_under_loss_scaling_skips_the_remainder_and_lowers_the_scale():
    scale = oj.LossScale(init_scale=4.0)
    engine = oj.Engine(linear, oj.sgd(1.0), accumulate=3, loss_scale=scale)
    run = engine.train(0.0, list(np.float32([1, 1, 1, 3e38, 1])))
    assert (run.step, run.state.params, run.state.loss_scale.scale) == (2, -1, 2)


def test_a_state_goes_on_under_another_accumulate_with_the_batches_that_wait():
    steps = {n: oj.make_train_step(linear, oj.sgd(1.0), accumulate=n) for n in (1, 2, 3)}
    state = steps[3].init(0.0)
    for accumulate, batch in [(3, 1), (3, 2), (1, 6), (1, 10), (2, 100), (2, 300)]:
        state, _ = steps[accumulate](state, np.float32(batch))
    assert (state.step, state.params) == (3, -213)


def test_flushing_with_no_batch_waiting_changes_nothing():
    step = oj.make_train_step(squared, oj.adam(0.1), accumulate=2, l2=1.0, donate=False)
    state = step.init(jnp.ones(3))
    assert_close(step.flush(state)[0], state)


@pytest.mark.slow
def test_sophia_gets_the_last_batch_for_the_remainders_hessian():
    def train(accumulate, batches):
        tx = optax.contrib.sophia(0.1, update_interval=1)
        return oj.Engine(squared, tx, accumulate=accumulate).train(jnp.ones(3), batches).state

    assert_close(train(2, list(ROWS[:3])).params, train(1, joined(ROWS[:3], 2)).params, 1e-6)
