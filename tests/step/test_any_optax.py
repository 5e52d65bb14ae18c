"""Every transformation of ``optax`` and ``optax.contrib`` goes through the step."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optim_jax as oj
from tests import meshes
from tests.helpers import assert_close

X = np.random.default_rng(0).normal(size=(16, 3)).astype("f4")
BATCH = X, X @ np.array([[1.0, 0.5], [0.25, 2.0], [1.5, 1.0]], "f4")
START = {"kernel": np.full((3, 2), 0.5, "f4"), "bias": np.full((1, 2), 0.5, "f4")}

# A value for each argument without a default, by its name.
INNER = "inner tx optimizer base_optimizer fast_optimizer opt".split()
REQUIRED = dict.fromkeys(INNER, optax.sgd(0.05)) | {
    "learning_rate": 0.05,
    "adv_optimizer": optax.chain(optax.contrib.normalize(), optax.sgd(0.01)),
    "sync_period": 3,
    "slow_step_size": 0.5,
    "every_k_schedule": 2,
    **dict.fromkeys("clipping threshold max_delta max_norm l2_norm_clip step_size".split(), 1.0),
    **dict.fromkeys("eta gamma noise_multiplier".split(), 0.01),
    **dict.fromkeys(
        "max_consecutive_errors max_backtracking_steps max_linesearch_steps".split(), 5
    ),
    "decay": 0.5,
    "mask": lambda params: {"kernel": True, "bias": False},
    "should_transform_fn": lambda step, **_: step >= 0,
    "step_size_fn": lambda step: 1.0,
    "measure": lambda updates: updates,
    "measure_name": "norm",
    "transforms": {"all": optax.sgd(0.05)},
    "param_labels": lambda params: jax.tree.map(lambda _: "all", params),
    "f": lambda updates, params: updates,
}
MATRIX = optax.contrib.MuonDimensionNumbers()
SPECIAL = {
    "adadelta": {"learning_rate": 1.0},
    "adafactor": {"learning_rate": 0.05},
    "add_noise": {"key": 0},
    "mechanize": {"base_optimizer": optax.adam(1.0)},
    "scale_by_muon": {"weight_dimension_numbers": lambda w: jax.tree.map(lambda _: MATRIX, w)},
    "noisy_sgd": {"key": 0},
    "dpsgd": {"key": 0},
    "differentially_private_aggregate": {"key": 0},
    "schedule_free_sgd": {"learning_rate": 0.05},
    "freeze": {"mask": {"kernel": False, "bias": True}},
    "selective_transform": {"freeze_mask": {"kernel": False, "bias": True}},
    "inject_hyperparams": {"inner_factory": optax.sgd},
    "inject_stateful_hyperparams": {"inner_factory": optax.sgd},
}
REFUSED = ["dpsgd", "differentially_private_aggregate"]


def makers():
    for module in (optax, optax.contrib):
        for name, maker in inspect.getmembers(module, inspect.isfunction):
            signature = inspect.signature(maker)
            makes = "GradientTransformation" in str(signature.return_annotation)
            if not name.startswith("_") and (makes or "learning_rate" in signature.parameters):
                yield name, maker
    yield "MultiSteps", optax.MultiSteps


MAKERS = dict(makers())


def make(name):
    parameters = inspect.signature(MAKERS[name]).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_POSITIONAL]
    special = SPECIAL.get(name, {})
    parts = [optax.identity()] if name == "chain" else []
    tx = MAKERS[name](*parts, **{x: REQUIRED[x] for x in needed if x not in special} | special)
    return tx(0.05) if name.startswith("inject") else tx


def is_optimizer(name):
    """The others are parts, which need a rate after them to descend."""
    whole = {"learning_rate", "max_learning_rate", "transforms", "inner_factory", *INNER}
    takes = whole & inspect.signature(MAKERS[name]).parameters.keys()
    return bool(takes) and not name.startswith("scale_by") and name != "masked"


def engine(tx, **options):
    def model(p, x):
        return x @ p["kernel"] + p["bias"]

    return oj.Engine(model, tx, criterion=optax.l2_loss, **options)


def test_the_search_finds_them():
    assert {"adam", "lbfgs", "sam", "sophia", "lookahead", "dog", "muon"} <= {
        name for name in MAKERS if is_optimizer(name)
    }
    assert len(MAKERS) > 110


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", [name for name in MAKERS if name not in (*REFUSED, "reduce_on_plateau")]
)
@pytest.mark.slow
def test_it_trains_and_evaluates(name):
    tx = make(name)
    if name.endswith("linesearch"):
        tx = optax.chain(optax.sgd(1.0), tx)
    elif not is_optimizer(name):
        tx = optax.chain(tx, optax.sgd(1e-3))
    trainer = engine(tx)
    after = trainer.train(START, [BATCH] * 60, valid=[BATCH]).history[0]["valid_loss"]
    before = optax.l2_loss(X @ START["kernel"] + START["bias"], BATCH[1]).mean()
    assert after < before if is_optimizer(name) else np.isfinite(after)


@pytest.mark.slow
@meshes.both_kinds
@pytest.mark.parametrize(
    "name", "adamw adafactor lbfgs muon lookahead schedule_free MultiSteps".split()
)
def test_it_keeps_the_weights_sharding(name, kind):
    weights = meshes.sharded_weights(meshes.mesh_of(kind))
    trainer = oj.Engine(meshes.loss, make(name))
    whole, sharded = (trainer.train(w, meshes.BATCHES[:3]).state for w in (meshes.WEIGHTS, weights))
    meshes.assert_divided(sharded, weights)
    meshes.assert_sharded_alike(trainer.step.eval_params(sharded), weights)
    assert_close(sharded.params, whole.params, 1e-4)


@pytest.mark.parametrize(
    ("tx", "options", "reason"),
    [
        *((make(name), {}, "each example's own gradient") for name in REFUSED),
        (optax.chain(make("lookahead"), optax.scale(1.0)), {}, "the last in a chain"),
        (optax.chain(make("schedule_free_sgd"), optax.scale(0.1)), {}, "the last in the chain"),
        (optax.chain(oj.msgd(1.0, 0.9), optax.scale(0.01)), {}, "the last in the chain"),
        (optax.named_chain(("z", oj.msgd(1.0, 0.9)), ("a", optax.scale(0.01))), {}, "the last in"),
        (optax.chain(oj.sgd(0.1), make("reduce_on_plateau")), {}, r"oj.hooks.ReduceLROnPlateau"),
        (make("galore"), {"frozen": "bias"}, "cannot leave out frozen weights"),
        (make("sophia"), {"workers": 2}, "run on one worker"),
        (optax.contrib.sam(*[optax.sgd(0.1)] * 2, opaque_mode=True), {"accumulate": 2}, "opaque"),
    ],
)
def test_one_that_cannot_work_is_refused_with_the_reason(tx, options, reason):
    with pytest.raises(ValueError, match=reason):
        engine(tx, **options).train(START, [BATCH])


def loss(w, _=None):
    return jnp.sum((w - jnp.array([1.0, -2.0])) ** 4)


def by_hand(tx, steps, params=None, fast=lambda w: w, **extra):
    params = jnp.zeros(2) if params is None else params
    state = tx.init(params)
    for _ in range(steps):
        updates, state = tx.update(jax.grad(loss)(fast(params)), state, params, **extra)
        params = optax.apply_updates(params, updates)
    return state, params


def evaluated(tx, steps, **options):
    trainer = oj.Engine(loss, tx, **options)
    run = trainer.train(jnp.zeros(2), [None] * steps, valid=[None])
    weights = trainer.step.eval_params(run.state)
    assert run.history[0]["valid_loss"] == pytest.approx(float(loss(weights)), rel=1e-5)
    return weights


def test_schedule_free_is_validated_at_its_average_also_inside_a_chain():
    tx = optax.contrib.schedule_free_sgd(0.01)
    expected = optax.contrib.schedule_free_eval_params(*by_hand(tx, 5))
    assert_close(evaluated(optax.chain(optax.identity(), tx), 5), expected, 1e-6)


def test_lookahead_is_validated_at_its_slow_weights():
    tx, start = optax.lookahead(optax.sgd(0.01), 3, 0.5), optax.LookaheadParams(*[jnp.zeros(2)] * 2)
    state, params = by_hand(tx, 7, start, lambda both: both.fast)
    assert_close(evaluated(tx, 7), params.slow, 1e-6)
    assert_close(oj.eval_params(state, params), params.slow)


@pytest.mark.slow
def test_sam_is_validated_before_its_ascent_and_takes_its_own_gradients_in_opaque_mode():
    parts = optax.sgd(0.01), REQUIRED["adv_optimizer"]
    _, expected = by_hand(optax.contrib.sam(*parts), 4)
    assert_close(evaluated(optax.contrib.sam(*parts), 5), expected, 1e-6)
    assert_close(evaluated(optax.contrib.sam(*parts, opaque_mode=True), 2), expected, 1e-6)


def test_sophia_is_given_the_loss():
    tx = optax.contrib.sophia(0.1, gamma=1.0)
    assert_close(evaluated(tx, 3), by_hand(tx, 3, obj_fn=loss)[1], 1e-6)


def test_a_user_can_name_the_weights_to_evaluate():
    tx = optax.chain(optax.sgd(0.01), optax.ema(0.5))
    found = evaluated(tx, 3, eval_params=lambda state, w: w + state[1].ema)
    state, w = by_hand(tx, 3)
    assert_close(found, w + state[1].ema, 1e-6)


@pytest.mark.slow
def test_the_look_ahead_is_undone_through_flatten_also_beside_frozen_weights():
    tx = oj.msgd(0.05, momentum=0.5)
    plain, flat = (engine(x, frozen="bias") for x in (tx, optax.flatten(tx)))
    found = [x.step.eval_params(x.train(START, [BATCH] * 3).state) for x in (plain, flat)]
    assert_close(*found, 1e-6)


def test_the_look_ahead_is_undone_through_flaxs_optimizer():
    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, oj.msgd(0.25, momentum=0.5), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda m: (m.kernel[...] ** 2).sum())(model))
    weights = oj.eval_params(optimizer.opt_state, nnx.state(model, nnx.Param))
    assert (model.kernel[...].item(), weights["kernel"][...].item()) == (0.25, 0.5)


@pytest.mark.parametrize(
    "tx", [oj.adam(), oj.pytorch.RMSprop(), oj.add_l2(0.1), oj.clip_by_global_norm(1.0)]
)
def test_ours_ignore_arguments_that_are_meant_for_others(tx):
    w = jnp.ones(2)
    assert_close(tx.update(w, tx.init(w), w, value=1), tx.update(w, tx.init(w), w))
