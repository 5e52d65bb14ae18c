"""The step and the engine with workers. The tests have 4 devices, so 6 workers share one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_jax as oj
from tests.helpers import assert_close

RNG = np.random.default_rng(0)
BATCHES = [
    (RNG.normal(size=(12, 3)).astype("f4"), RNG.normal(size=12).astype("f4"), np.arange(12) < real)
    for real in (12, 12, 12, 5)
]
both_layouts = pytest.mark.parametrize("workers", [3, pytest.param(6, marks=pytest.mark.slow)])


def engine(tx, **options):
    return oj.Engine(lambda w, x: x @ w["w"] + w["b"], tx, criterion=optax.l2_loss, **options)


START = {"w": jnp.ones(3), "b": jnp.array(1.0)}


@both_layouts
def test_data_parallel_training_equals_one_worker(workers):
    options = {"l2": 0.1, "noise": 0.1, "clip_norm": 1.0, "accumulate": 2, "frozen": "b"}
    one, many = (
        engine(oj.adam(0.1), workers=n, **options).train(START, BATCHES, epochs=2, valid=BATCHES)
        for n in (None, workers)
    )
    assert_close(many.state.params["w"], jnp.stack([one.state.params["w"]] * workers), 1e-6)
    for name in ("loss", "valid_loss", "examples", "grad_norm", "learning_rate"):
        assert many.history[1][name] == pytest.approx(one.history[1][name], rel=1e-5)
    assert many.history[1]["bytes_exchanged"] == 8 * 2 * (workers - 1) * 12


@pytest.mark.slow
def test_noise_in_a_data_parallel_optimizer_keeps_the_copies_equal():
    tx = optax.chain(oj.add_gradient_noise(1.0), oj.sgd(0.1))
    w = engine(tx, workers=3).train(START, BATCHES).state.params["w"]
    assert_close(w[0], w[2])


@both_layouts
def test_workers_have_their_own_data_dropout_and_noise(workers):
    step = oj.make_train_step(
        lambda w, x, key: (0 * w, {"x": x[0], "draw": jax.random.uniform(key)}),
        oj.eamsgd(1.0),
        noise=1.0,
        workers=workers,
    )
    state, metrics = step(step.init(0.0), np.arange(workers))
    assert metrics["x"].tolist() == list(range(workers))
    assert len(set(metrics["draw"].tolist())) == len(set(state.params.tolist())) == workers


@both_layouts
def test_a_workers_nan_is_counted_or_raised_and_the_others_go_on(workers):
    batches = np.ones((4, workers), "f4")
    batches[1, 2] = np.nan

    def train(nonfinite):
        tx = oj.downpour(1.0, period=3)
        options = {"workers": workers, "nonfinite": nonfinite, "clip_norm": 5.0}
        engine = oj.Engine(lambda p, x: p["w"] * x[0], tx, **options)
        return engine, engine.train({"w": 0.0}, list(batches))

    trained, run = train("skip")
    assert trained.step.eval_params(run.state)["w"] == -(4 * workers - 1)
    assert run.history[0]["skipped"] == 1
    with pytest.raises(oj.NonFiniteError, match=r"step 2: the gradient of w .* on worker 2"):
        train("raise")


@both_layouts
def test_the_centre_is_evaluated_saved_and_resumed(workers, tmp_path):
    tx = oj.eamsgd(0.1, 0.2, momentum=0.5, period=3)
    whole = engine(tx, workers=workers, noise=0.1).train(START, BATCHES, epochs=2)
    broken = engine(
        tx, workers=workers, noise=0.1, hooks=[oj.hooks.Checkpoint(tmp_path, resume=True)]
    )
    broken.on("update", lambda run: run.step == 5 and run.stop())
    assert broken.train(START, BATCHES, epochs=2).step == 5
    run = broken.train(START, BATCHES, epochs=2, valid=BATCHES)
    assert_close(run.state, whole.state)

    center = oj.hooks.load_params(tmp_path, START)
    assert_close(center["w"], np.ravel(run.state.opt_state.server.center["w"])[:3])
    assert run.history[1]["valid_loss"] == engine(oj.sgd(0)).evaluate(center, BATCHES)["loss"]
    assert run.history[1]["bytes_exchanged"] == 3 * 2 * (workers - 1) * 4 * 2 * workers


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="does not divide among 5 workers"):
        engine(oj.sgd(0.1), workers=5).train(START, BATCHES)
    with pytest.raises(ValueError, match="pass workers="):
        engine(oj.downpour(0.1)).train(START, BATCHES)
    with pytest.raises(ValueError, match="run on one worker"):
        engine(oj.lbfgs(), workers=3).train(START, BATCHES)
