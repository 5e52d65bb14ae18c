from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optim_jax as oj
from optim_jax.models import as_function
from tests.helpers import assert_close, reference

RECORDED = reference("train_step")


def run(step, params, batches, **init):
    state, reports = step.init(params, **init), []
    for batch in batches:
        state, metrics = step(state, batch)
        reports.append(metrics)
    return state, reports


def linear(params, slopes):
    """A loss whose gradient is the batch."""
    return optax.tree.vdot(params, slopes)


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["optimizer"])
def test_recorded_runs_of_myoptimizer(case, x64):
    def layers(flat):
        return {f"layer{i}": {k: np.array(flat[f"{k}{i}"]) for k in "wb"} for i in (1, 2)}

    def loss(p, batch):
        hidden = jnp.tanh(batch[0] @ p["layer1"]["w"].T + p["layer1"]["b"])
        return jnp.mean(((hidden @ p["layer2"]["w"].T + p["layer2"]["b"])[:, 0] - batch[1]) ** 2)

    tx = oj.make_optimizer({"name": case["optimizer"], **case["args"]})
    step = oj.make_train_step(loss, tx, l2=case["l2"], clip_norm=case["clip_norm"])
    x, y = (np.array(RECORDED["problem"][k]) for k in "xy")
    batches = [(x[t % 7], y[t % 7]) for t in range(len(case["losses"]))]
    state, reports = run(step, layers(RECORDED["initial"]), batches)
    assert_close([r["loss"] for r in reports], case["losses"], 1e-10)
    assert_close(state.params, layers(case["final"]), 1e-10)


@pytest.mark.parametrize("tx", [oj.sgd, optax.inject_hyperparams(optax.sgd)])
def test_the_report(tx):
    step = oj.make_train_step(
        lambda w, g: (w @ g, {"first": w[0]}),
        tx(lambda t: 1 / (t + 2)),
        l1=0.5,
        l2=1.0,
        clip_norm=1,
    )
    _, (first, second) = run(step, jnp.array([1.0, 2.0]), [jnp.array([1.5, 1.5])] * 2)
    expected = {"loss": 4.5, "penalty": 4.0, "grad_norm": 5.0, "learning_rate": 0.5}
    assert_close(first, expected | {"first": 1.0, "skipped": False, "examples": 2}, 1e-6)
    assert second["learning_rate"] == pytest.approx(1 / 3)


def test_noise_is_annealed_scaled_by_the_rate_and_clipped():
    zeros = jnp.zeros(10_000)
    step = oj.make_train_step(linear, oj.sgd(0.5), noise=2.0)
    state, _ = step(step.init(zeros), zeros)
    first = np.array(state.params)
    state, _ = step(state.next_epoch().next_epoch().next_epoch(), zeros)
    assert first.std() == pytest.approx(1.0, rel=0.03)
    assert (state.params - first).std() == pytest.approx(0.5, rel=0.03)
    assert abs(np.corrcoef(first, state.params - first)[0, 1]) < 0.03

    state, _ = run(oj.make_train_step(linear, oj.sgd(1.0), noise=2.0, clip_norm=3), zeros, [zeros])
    assert jnp.linalg.norm(state.params) == pytest.approx(3, rel=1e-5)


@pytest.mark.parametrize("frozen", ["a", ["a/w"], {"a": True}, {"a": {"w": True}, "b": False}])
def test_frozen_weights_stay_put_and_out_of_the_norm(frozen):
    params = {"a": {"w": jnp.array([-0.0, 7.0])}, "b": jnp.ones(2), "ids": jnp.arange(2)}
    step = oj.make_train_step(
        lambda p, _: 1e6 * p["a"]["w"].sum() + p["b"].sum(),
        oj.msgd(0.1, momentum=0.9),
        l2=0.1,
        noise=0.01,
        clip_norm=10.0,
        frozen=frozen,
    )
    state, reports = run(step, params, [None] * 3)
    for weights in (state.params, oj.eval_params(state.opt_state, state.params)):
        assert np.array(weights["a"]["w"]).tobytes() == np.array(params["a"]["w"]).tobytes()
        assert (weights["b"] < 0.9).all()
    assert reports[0]["grad_norm"] == pytest.approx(1.1 * 2**0.5, rel=0.03)


def test_accumulating_equals_a_larger_batch():
    x = np.random.default_rng(0).normal(size=(12, 2)).astype("f4")
    build = partial(
        oj.make_train_step, lambda w, x: jnp.mean((w - x) ** 2), oj.adam(0.1), l2=0.5, clip_norm=0.9
    )
    small, _ = run(build(accumulate=3), jnp.ones(2), np.split(x, 6))
    large, _ = run(build(), jnp.ones(2), np.split(x, 2))
    assert_close(small.params, large.params, 1e-6)
    assert small.opt_state.count == 2


def test_a_nan_batch_is_skipped_while_accumulating():
    step = oj.make_train_step(linear, oj.sgd(1.0), accumulate=2, nonfinite="skip")
    state, reports = run(step, 0.0, np.array([np.nan] + [1.0] * 19, "f4"))
    assert [bool(r["skipped"]) for r in reports] == [True] + [False] * 19
    assert (state.skipped, state.step, state.params) == (1, 9, -9)
    assert step.flush(state)[0].params == -10


def test_a_nan_stops_the_run_with_its_step_and_parameter_and_loses_nothing():
    def loss(p, x):
        return p["a"] + jnp.sqrt(x * p["b"]["w"])

    step = oj.make_train_step(loss, oj.adam(0.1))
    params = {"a": 1.0, "b": {"w": 1.0}}
    with pytest.raises(oj.NonFiniteError, match="step 3: the gradient of b/w") as caught:
        run(step, params, [1.0, 1.0, 0.0, 1.0])
    state = caught.value.state
    assert (caught.value.step, state.step, state.skipped) == (3, 3, 1)
    assert_close(state.params, run(step, params, [1.0] * 2)[0].params)
    assert_close(step(state, 1.0)[0].params, run(step, params, [1.0] * 3)[0].params)


@pytest.mark.parametrize(
    ("params", "offset", "message"),
    [({"w": 1.0}, np.inf, "step 1: the loss"), ({"w": np.nan}, 0.0, "step 1: the value of w")],
)
def test_check_covers_the_last_step(params, offset, message):
    step = oj.make_train_step(lambda p, x: p["w"] + x, oj.sgd(0.1))
    state, _ = run(step, params, [offset])
    with pytest.raises(oj.NonFiniteError, match=message):
        step.check(state)


def test_huge_gradients_are_clipped_not_skipped():
    step = oj.make_train_step(linear, oj.sgd(1.0), clip_norm=1.0)
    state, _ = run(step, jnp.zeros(2), [jnp.array([2.4e38, 3.2e38])])
    assert_close(state.params, np.array([-0.6, -0.8]), 1e-6)


def test_keys_differ_by_step_and_seed_and_repeat():
    step = oj.make_train_step(lambda w, _, key: w * jax.random.uniform(key), oj.sgd(0.0))
    a, b, c = (
        [float(r["loss"]) for r in run(step, 1.0, [None] * 3, seed=seed)[1]]
        for seed in (1, 1, jax.random.key(2))
    )
    assert a == b
    assert len({*a, *c}) == 6


def test_batch_statistics_and_dropout_of_a_flax_model():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(2, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    forward, params, statistics = as_function(model)
    step = oj.make_train_step(forward, oj.sgd(0.0), criterion=optax.l2_loss, nonfinite="skip")
    x = np.random.default_rng(0).normal(size=(32, 2)).astype("f4") + 4
    state, reports = run(step, params, [(x, x), (x * np.nan, x), (x, x)], model_state=statistics)
    assert_close(state.model_state["layers"][0]["mean"], 0.75 * x.mean(0), 1e-5)
    assert reports[0]["loss"] != reports[2]["loss"]
    output, unchanged = forward(params, x, model_state=state.model_state)
    assert (output != 0).all()
    assert_close(unchanged, state.model_state)


def test_bfloat16_compute_keeps_float32_weights():
    def loss(w, x):
        return w @ x

    step = oj.make_train_step(loss, oj.sgd(1e-4), compute_dtype=jnp.bfloat16)
    state, (report,) = run(step, jnp.ones(2), [jnp.ones(2)])
    assert state.params.dtype == report["loss"].dtype == jnp.float32
    assert_close(state.params, np.full(2, 0.9999), 1e-7)


def test_one_compilation_and_donation_with_a_state_that_aliases_the_weights():
    chex.clear_trace_counter()
    aliasing = optax.GradientTransformation(lambda p: (p, p), lambda g, s, p: (g, s))
    step = oj.make_train_step(
        chex.assert_max_traces(linear, 1), optax.chain(aliasing, oj.adam()), accumulate=2
    )
    params = jnp.ones(3)
    first = step.init(params)
    state, _ = step(first, params)
    for _ in range(3):
        state, _ = step(state.next_epoch(), params)
    assert first.params.is_deleted()
    assert_close(state.params, params - 0.002, 1e-6)


def test_the_step_under_scan_and_vmap():
    step = oj.make_train_step(lambda w, x: (w - x) ** 2, optax.adam(0.1), clip_norm=1.0)
    xs = jnp.arange(4.0)
    together = jax.vmap(lambda w: jax.lax.scan(step, step.init(w), xs)[0].params)(jnp.arange(2.0))
    assert_close(together[1], run(step, 1.0, xs)[0].params, 1e-6)


def test_a_line_search_sees_the_penalty():
    step = oj.make_train_step(lambda w, _: jnp.sum((w - 1) ** 2) / 2, optax.lbfgs(), l2=1.0)
    assert_close(run(step, jnp.zeros(1), [None] * 4)[0].params, np.array([0.5]), 1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"clip_norm": -1}, ValueError, "clip_norm"),
        ({"l2": {"w": -1}}, ValueError, "l2"),
        ({"l1": {"v": 1}}, ValueError, "l1 names 'v'"),
        ({"noise": -1}, ValueError, "noise"),
        ({"accumulate": 0}, ValueError, "accumulate"),
        ({"nonfinite": "ignore"}, ValueError, "nonfinite"),
        ({"compute_dtype": int}, ValueError, "compute_dtype"),
        ({"frozen": ["v"]}, ValueError, "frozen names 'v'"),
        ({"frozen": "w"}, ValueError, "nothing is left"),
        ({"optimizer": oj.adam}, TypeError, "optimizer must"),
        ({"fn": lambda p, x, rng: 0}, TypeError, "'rng'"),
        ({"fn": lambda p, x: (p["w"], x)}, TypeError, "dict of metrics"),
        ({"fn": lambda p, x: (p["w"], {"loss": x})}, ValueError, "already reported"),
        ({"criterion": optax.l2_loss}, TypeError, r"\(inputs, targets\)"),
        ({"metrics": {"accuracy": oj.metrics.accuracy}}, ValueError, "need a criterion"),
    ],
)
def test_mistakes_are_named(options, error, message):
    arguments = {"fn": lambda p, x: p["w"] * x, "optimizer": oj.sgd(0.1)} | options
    with pytest.raises(error, match=message):
        run(oj.make_train_step(**arguments), {"w": 1.0}, [1.0])


def test_without_jit_a_sound_step_is_not_reported_as_skipped():
    step = oj.make_train_step(lambda w, x: (w - x) ** 2, oj.sgd(0.25))
    with jax.disable_jit():
        _, metrics = step(step.init(0.0), 3.0)
    assert not metrics["skipped"]
