"""EMA and SWA, and dynamic loss scaling: the options that keep state in the step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optim_jax as oj
from optim_jax import pytorch
from tests import meshes
from tests.helpers import assert_close

X = np.random.default_rng(0).normal(size=(12, 6, 3)) * 2 + 1


def counting(w, x, model_state):
    """Each step moves the weight down by the rate, and counts itself."""
    return w["w"] + w["still"] + 0 * x.sum(), {"seen": model_state["seen"] + 1}


def test_the_average_is_validated_kept_and_saved(tmp_path):
    hooks = [oj.hooks.KeepBest(), oj.hooks.Checkpoint(tmp_path)]
    average = oj.SWA(start=4, every=2)
    engine = oj.Engine(counting, oj.sgd(1.0), average=average, frozen=["still"], hooks=hooks)
    start, seen, batches = {"w": 0.0, "still": 0.0}, {"seen": np.float32(0)}, list(X[:3])
    run = engine.train(start, batches, epochs=3, valid=batches, model_state=seen)
    assert [record["valid_loss"] for record in run.history] == [-3, -6, -7]
    assert run.state.params["w"] == -9
    model = {"w": -7.0, "still": 0.0}, {"seen": 8.0}
    assert_close((run.best_params, run.best_model_state), model)
    assert_close(oj.hooks.load_model(tmp_path, start, seen), model)
    assert engine.step.eval_params(run.state)["w"] == -7


def test_ema_follows_updates_and_not_batches():
    step = oj.make_train_step(
        jnp.multiply, oj.sgd(1.0), average=oj.EMA(0.5), accumulate=2, nonfinite="skip"
    )
    state = step.init(0.0)._replace(opt_state=oj.sgd(1.0).init(0.0))  # as after from_torch
    for x in 1.0, 1.0, np.nan, 1.0, 1.0, 1.0:
        state, _ = step(state, x)
    assert (state.params, step.eval_params(state), state.opt_state.count) == (-2, -1.5, 2)


@pytest.mark.torch
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("kind", ["EMA", "SWA"])
def test_against_swa_utils_with_batch_normalization(kind, use_buffers, x64):
    import torch
    from torch.optim import swa_utils

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).double()
    options = {"rngs": nnx.Rngs(0), "param_dtype": jnp.float64}
    net = nnx.Sequential(nnx.Linear(3, 3, **options), nnx.BatchNorm(3, momentum=0.9, **options))
    forward, params, statistics = oj.models.as_function(net)

    def here(model):
        run = pytorch.from_torch(model, params=params, model_state=statistics)
        return run.params, run.model_state

    def check(model, expected):
        """Flax keeps its statistics in float32, and averages the biased variance."""
        assert_close(model[0], expected[0], 1e-12)
        assert_close(*(x[1]["layers"][1]["mean"] for x in (model, expected)), 1e-5)

    when = {"start": 2, "every": 3} if kind == "SWA" else {"decay": 0.8}
    average = getattr(oj, kind)(**when, use_buffers=use_buffers)
    engine = oj.Engine(forward, oj.sgd(0.1), criterion=optax.l2_loss, average=average)
    start, batches = here(model), list(zip(X, np.sin(X), strict=True))
    run = engine.train(start[0], batches, model_state=start[1])

    rule = swa_utils.get_ema_multi_avg_fn(0.8) if kind == "EMA" else None
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=rule, use_buffers=use_buffers)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, x in enumerate(torch.tensor(X), 1):
        optimizer.zero_grad()
        ((model(x) - x.sin()) ** 2 / 2).mean().backward()
        optimizer.step()
        if kind == "EMA" or step in (5, 8, 11):
            averaged.update_parameters(model)
    check(engine.step.eval_model(run.state), here(averaged.module))

    swa_utils.update_bn(torch.tensor(X), averaged)
    fresh, expected = engine.batch_statistics(run.state, batches), here(averaged.module)[1]
    expected["layers"][1]["var"] *= 5 / 6
    assert_close(fresh, expected, rtol=1e-5)


def half_precision(**options):
    def loss(w, x):
        return jnp.vdot(w, x) * 1e-8

    return oj.make_train_step(loss, oj.sgd(1e8), compute_dtype=jnp.float16, **options)


def test_loss_scaling_saves_gradients_that_float16_would_lose():
    moved = []
    for step in half_precision(), half_precision(loss_scale=True):
        moved.append(float(step(step.init(0.0), 1.0)[0].params))
    assert moved == [0, pytest.approx(-1, 1e-3)]


def test_what_no_scale_mends_is_still_an_error():
    step = half_precision(loss_scale=oj.LossScale(2.0**-13))
    state = step.init(1.0)
    for _ in range(3):
        state, metrics = step(state, np.nan)
    step.check(state)
    assert (state.params, state.skipped, metrics["loss_scale"]) == (1, 3, 2.0**-15)
    with pytest.raises(oj.NonFiniteError, match="step 4"):
        step.check(step(state, np.nan)[0])


@pytest.mark.torch
@pytest.mark.parametrize("accumulate", [1, 3])
def test_against_grad_scaler(accumulate):
    import torch

    inputs = 2.0 ** np.random.default_rng(0).integers(-3, 4, size=(60, 1)).astype("f4")
    step = oj.make_train_step(
        lambda w, x: (w @ x) / accumulate,
        pytorch.SGD(0.01 * accumulate, 0.5),
        compute_dtype=jnp.float16,
        loss_scale=oj.LossScale(growth_interval=2),
        accumulate=accumulate,
    )
    w, state = torch.ones(1, requires_grad=True), step.init(jnp.ones(1))
    optimizer, scaler = (
        torch.optim.SGD([w], 0.01, 0.5),
        torch.amp.GradScaler("cpu", growth_interval=2),
    )
    for count, x in enumerate(inputs, 1):
        state, metrics = step(state, x)
        assert metrics["loss_scale"] == scaler.get_scale()
        scaler.scale((w.half() * torch.tensor(x).half()).float().sum() / accumulate).backward()
        if count % accumulate == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert_close(state.params, w.detach().numpy(), 1e-5)
    step.check(state)
    assert 5 < state.skipped < 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tx", "workers"),
    [("Auto", oj.adam(0.1), None), ("Explicit", oj.adam(0.1), None), (None, oj.sgd(0.1), 2)],
)
def test_sharded_or_with_workers_they_give_the_same(kind, tx, workers):
    def train(weights, workers):
        options = {"average": oj.EMA(0.5, every=2), "loss_scale": True, "workers": workers}
        plateau = oj.hooks.ReduceLROnPlateau("loss", "max", patience=0)
        engine = oj.Engine(meshes.loss, tx, hooks=[plateau], **options)
        with meshes.compilations() as compiled:
            run = engine.train(weights, meshes.BATCHES, epochs=3)
        assert compiled.count("jit(step)") == 1
        assert run.history[-1]["learning_rate"] == pytest.approx(0.01)
        return engine.step.eval_params(run.state), run.state

    weights = meshes.sharded_weights(meshes.mesh_of(kind)) if kind else meshes.WEIGHTS
    average, state = train(weights, workers)
    assert_close(jax.device_get(average), train(meshes.WEIGHTS, None)[0], 1e-5)
    if kind:
        meshes.assert_divided((average, state), weights)
