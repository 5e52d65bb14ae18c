"""Sharded weights through the step, the engine, L-BFGS, the models and the converter."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optim_jax as oj
from optim_jax.models import MLP, TextCNN, as_function, pack
from tests.helpers import assert_close
from tests.meshes import (
    BATCHES,
    WEIGHTS,
    assert_divided,
    assert_sharded_alike,
    both_kinds,
    compilations,
    loss,
    mesh_of,
    shard,
    sharded_weights,
)


@both_kinds
@pytest.mark.parametrize("is_set", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_stage_and_the_best_weights_keep_the_sharding(kind, is_set):
    def train(weights, batches):
        options = {"l1": 0.01, "l2": 0.1, "noise": 0.1, "clip_norm": 1.0, "accumulate": 2}
        engine = oj.Engine(
            loss, oj.adam(0.1), frozen="gain", hooks=[oj.hooks.KeepBest()], **options
        )
        return engine.train(weights, batches, epochs=2, valid=batches)

    weights = sharded_weights(mesh := mesh_of(kind))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext(), compilations() as compiled:
        run = train(weights, [shard(x, mesh, "data") for x in BATCHES])
    assert compiled.count("jit(step)") == 1
    assert_sharded_alike((run.state.params, run.best_params), (weights, weights))
    assert_divided(run.state, weights)
    whole = train(WEIGHTS, BATCHES)
    assert_close((run.state, run.best_params), (whole.state, whole.best_params), 1e-5)


@pytest.mark.slow
def test_one_step_follows_weights_of_one_shape_to_each_of_their_shardings():
    mesh, step = mesh_of(), oj.make_train_step(lambda p, _: (p[0] * p[1]).sum(), optax.adam(0.1))
    for specs in ([("data",), (None, "model")], [(), ("model", "data")]):
        weights = [shard(np.ones((4, 4), "f4"), mesh, *spec) for spec in specs]
        state, _ = step(step.init(weights), None)
        state, *_ = step.scan(state, np.zeros(2))
        assert_sharded_alike((state.params, state.opt_state[0].mu), (weights, weights))


@both_kinds
@pytest.mark.slow
def test_minimize_returns_sharded_weights(kind, x64):
    mesh, whole = mesh_of(kind), optax.tree.cast(WEIGHTS, float)
    weights, x = optax.tree.cast(sharded_weights(mesh), float), shard(BATCHES[0], mesh, "data")
    result = oj.minimize(lambda w: loss(w, x), weights, max_iter=5)
    assert_sharded_alike(result.x, weights)
    assert_close(result, oj.minimize(lambda w: loss(w, BATCHES[0]), whole, max_iter=5), 1e-8)

    def slope(weights, x):
        def fitted(pull):
            def penalized(w):
                return loss(w, x) + pull * optax.tree.norm(w, squared=True)

            return oj.minimize(penalized, weights, bounds=(0.01, None)).x["bias"].sum()

        return jax.grad(fitted)(0.1)

    with jax.set_mesh(mesh):
        sharded = slope(weights, x)
    assert_close(sharded, slope(whole, BATCHES[0]), 1e-8)


@both_kinds
@pytest.mark.slow
def test_the_dense_method_and_fits_take_sharded_data(kind, x64):
    mesh, rows = mesh_of(kind), np.float64(BATCHES[0])

    def solved(x, weights):
        def line(x, a, b):
            return a * x[:, 0] + b

        first = oj.minimize(loss, weights, args=(x,), method="ssbroyden", max_iter=3)
        settings = {"method": "ssbroyden", "max_iter": 3, "hess_inv0": first.hess_inv}
        fit = oj.curve_fit(line, x, x[:, 1], [1, 1], bounds=(-9, 9))
        free = oj.least_squares(lambda p: line(x, *p) - x[:, 1], np.ones(2), matrix_free=True)
        roots = [
            oj.least_squares(lambda w: w["kernel"] ** 3 - 1, weights, matrix_free=way, max_iter=2).x
            for way in (False, True)
        ]
        return oj.minimize(loss, first.x, args=(x,), **settings).x, tuple(fit), free.x, roots

    weights = optax.tree.cast(sharded_weights(mesh), float)
    sharded = solved(shard(rows, mesh, "data"), weights)
    assert_sharded_alike(sharded[0], weights)
    assert_close(sharded, solved(rows, optax.tree.cast(WEIGHTS, float)), 1e-6)


@both_kinds
@pytest.mark.slow
def test_a_model_and_its_metrics_on_sharded_rows(kind):
    forward, params, _ = as_function(MLP([8, 4, 4], dropout=0.5, rngs=nnx.Rngs(0)))
    metrics = {name: getattr(oj.metrics, name) for name in ("accuracy", "confusion_matrix")}
    metrics["top"] = oj.metrics.top_k_accuracy(2)

    def criterion(logits, labels):
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, 4))

    def train(place):
        batches = [place((x, x[:, :4].argmax(1), x[:, 0] > -1)) for x in BATCHES]
        engine = oj.Engine(forward, oj.adam(0.1), criterion=criterion, metrics=metrics)
        [record] = engine.train(place(params), batches, valid=batches).history
        return {name: x for name, x in record.items() if "second" not in name}

    mesh = mesh_of(kind, data=4)
    assert_close(train(lambda tree: shard(tree, mesh, "data")), train(lambda tree: tree), 1e-5)


@both_kinds
@pytest.mark.slow
def test_the_text_cnn_with_a_sharded_table(kind):
    model = TextCNN(12, 4, embedding=4, projection=4, filters=8, hidden=8, rngs=nnx.Rngs(0))
    forward, params, _ = as_function(model)
    step = oj.make_train_step(lambda p, x: -forward(p, x)[:, 0].mean(), oj.sgd(0.5))
    batch, weights = pack([[0, 5, 7, 1], [0, 9, 1]]), shard(params, mesh_of(kind), "data")
    whole, sharded = (step(step.init(w), batch)[0].params for w in (params, weights))
    assert_sharded_alike(sharded, weights)
    assert_close(sharded, whole, 1e-6)


@both_kinds
@pytest.mark.slow
def test_lazy_rows_of_a_sharded_table(kind):
    lazy = {"table": lambda ids: (ids, jnp.arange(len(ids)))}
    step = oj.make_train_step(lambda p, ids: p["table"][ids].sum(), oj.adam(1.0), lazy=lazy)
    table = shard(np.zeros((8, 2), "f4"), mesh_of(kind), "data", "model")
    state, _ = step(step.init({"table": table}), np.array([1, 6]))
    assert_sharded_alike((state.params, state.opt_state.mean), (table, table))
    assert_close(np.asarray(state.params["table"])[:, 0], -1.0 * np.isin(range(8), [1, 6]), 1e-5)


@both_kinds
@pytest.mark.parametrize("name", ["AdamW", "LBFGS"])
@pytest.mark.slow
def test_the_converter_keeps_the_sharding(kind, name):
    weights = {"fc": {x: sharded_weights(mesh_of(kind))[x] for x in ("kernel", "bias")}}
    tx = getattr(oj.pytorch, name)(0.1)
    step = oj.make_train_step(lambda p, x: loss(p["fc"] | {"gain": 1}, x), tx)
    state, _ = step(step.init(weights), BATCHES[0])
    model = {"fc.weight": np.zeros((4, 8), "f4"), "fc.bias": np.zeros(4, "f4")}
    settings = {"history_size": 100} if name == "LBFGS" else {"betas": (0.9, 0.999), "amsgrad": 0}
    group = {"params": [0, 1], "param_names": list(model), "lr": 0.1, **settings}
    optimizer = {"state": {}, "param_groups": [group]}
    there = oj.pytorch.to_torch(
        model, optimizer, params=state.params, tx=tx, opt_state=state.opt_state
    )
    here = oj.pytorch.from_torch(there.model, there.optimizer, params=weights, tx=tx, step=1)
    assert_sharded_alike(here.params, weights)
    assert_divided(here.opt_state, weights["fc"])
    resumed = step.init(here.params)._replace(opt_state=here.opt_state)
    assert_close(*(step(x, BATCHES[1])[0].params for x in (resumed, state)), 1e-3)
