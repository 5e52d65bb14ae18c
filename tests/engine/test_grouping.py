"""By default a small model's steps run in compiled loops, and nothing shows it but the time."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optim_jax as oj
from optim_jax.models import MLP, as_function
from tests.helpers import assert_close

X = np.random.default_rng(0).normal(size=(150, 8, 4)).astype("f4")
BATCHES = [(x, x.argmax(-1)) for x in (*X, X[0, :3])]


@pytest.fixture
def loops():
    """The number of steps in each loop."""
    counts, scan = [], oj.TrainStep.scan

    def counted(step, state, batches, steps):
        counts.append(steps)
        return scan(step, state, batches, steps)

    with mock.patch.object(oj.TrainStep, "scan", counted):
        yield counts


def mlp(**options):
    forward, params, _ = as_function(MLP([4, 16, 4], dropout=0.1, rngs=nnx.Rngs(0)))
    criterion = optax.softmax_cross_entropy_with_integer_labels
    return oj.Engine(forward, oj.adam(0.01), criterion=criterion, **options), params


@pytest.mark.slow
def test_a_hook_sees_the_very_steps_that_it_would_one_at_a_time(loops, tmp_path):
    engine, params = mlp(l2=1e-3, noise=0.01, clip_norm=1.0, hooks=[oj.hooks.Progress()])
    seen = []

    @engine.on("update", every=100)
    def look(run):
        seen.append(jax.device_get((run.step, run.batches, run.batch, run.state, run.metrics)))

    runs = [engine.train(params, BATCHES, epochs=2, steps_per_call=n) for n in (None, 1)]
    assert loops == [64, 36, 50, 1, 49, 64, 36, 1, 1]
    assert_close([x[:4] for x in seen[:3]], [x[:4] for x in seen[3:]])
    assert_close(seen[:3], seen[3:], rtol=1e-6)
    assert_close(runs[0].state, runs[1].state)
    assert runs[0].history[1]["loss"] == pytest.approx(runs[1].history[1]["loss"])


@pytest.mark.slow
def test_a_run_that_a_hook_watches_stops_and_resumes_ends_with_the_same_bits(tmp_path):
    """XLA rounds this model's step differently in a loop."""
    rngs = nnx.Rngs(0)
    layers = nnx.Conv(1, 4, (3,), rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
    forward, params, stats = as_function(nnx.Sequential(lambda x: x[..., None], *layers))
    batches = [(x, np.tanh(x)[..., None].repeat(4, -1)) for x, _ in BATCHES[-70:]]

    def train(*hooks, stop_at=None):
        engine = oj.Engine(forward, oj.adam(0.01), criterion=optax.l2_loss, hooks=hooks)
        if stop_at:
            engine.on("update", lambda run: run.step == stop_at and run.stop())
        return engine.train(params, batches, epochs=2, model_state=stats).state

    train(oj.hooks.Checkpoint(tmp_path), stop_at=69)
    assert_close(train(oj.hooks.Checkpoint(tmp_path, resume=True)), train())


def slope(w, x):
    return w * x.sum()


class Refilled:
    """A source that fills one array again and again."""

    def __len__(self):
        return 70

    def __iter__(self):
        batch = np.zeros(1, "f4")
        for batch[0] in range(70):
            yield batch


@pytest.mark.parametrize("source", [Refilled(), list(jnp.arange(70.0))], ids=["refilled", "jax"])
def test_each_batch_is_taken_once(source, loops):
    assert oj.Engine(slope, oj.sgd(1.0)).train(0.0, source).state.params == -sum(range(70))
    assert loops == [64, 6]


@pytest.mark.parametrize("reason", ["sample", "update", "generator", "numbers", "large"])
def test_steps_go_one_at_a_time_where_a_loop_would_show_or_not_pay(reason, loops):
    engine, batches = oj.Engine(lambda w, x: (w * x).sum(), oj.sgd(1.0)), list(np.ones(64, "f4"))
    if reason in ("sample", "update"):
        engine.on(reason, lambda run: None)
    batches = {"generator": iter(batches), "numbers": [1.0] * 64}.get(reason, batches)
    weights = jnp.zeros(2_000_000 if reason == "large" else 1)
    assert (engine.train(weights, batches).state.params[0], max(loops, default=1)) == (-64, 1)


def test_a_step_that_is_not_finite_raises_before_a_later_hook(loops):
    engine, batches = oj.Engine(slope, oj.sgd(1.0)), np.ones((64, 1), "f4")
    batches[11], seen = np.nan, []
    engine.on("update", lambda run: seen.append(run.step), every=10)
    with pytest.raises(oj.NonFiniteError, match="step 12") as caught:
        engine.train(0.0, list(batches))
    assert (seen, loops, caught.value.state.params, caught.value.state.step) == (
        [10],
        [10] * 2,
        -11,
        12,
    )
