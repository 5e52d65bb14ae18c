"""Converting optimizer state: names, settings, counters and groups."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from optim_jax.pytorch import SGD, Adagrad, Adam, AdamW, from_torch, param_groups, to_torch
from tests.helpers import assert_close

NAMES = ["a.weight", "b.weight", "c.weight"]
WEIGHTS = {name: np.arange(4.0).reshape(2, 2) + 10 * i for i, name in enumerate(NAMES)}
PARAMS = {name[0]: {"kernel": np.zeros((2, 2))} for name in NAMES}
ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "amsgrad": False}
MOMENTUM = {"lr": 0.1, "momentum": 0.9, "dampening": 0, "weight_decay": 0, "nesterov": False}


def saved(steps=(50, 50, 50), order=(0, 1, 2), **settings):
    """Adam's state_dict, in which each mean is its weight."""
    names = [NAMES[i] for i in order]
    state = {
        i: {"step": np.array(float(n)), "exp_avg": WEIGHTS[name], "exp_avg_sq": WEIGHTS[name] ** 2}
        for i, (name, n) in enumerate(zip(names, steps, strict=True))
        if n
    }
    group = ADAM | {"params": list(range(len(names))), "param_names": names} | settings
    return {"state": state, "param_groups": [group]}


def convert(optimizer, tx, **options):
    return from_torch(WEIGHTS, optimizer, params=PARAMS, tx=tx, **options)


def counts(state, name="count"):
    return [int(value) for _, value in optax.tree.get_all_with_path(state, name)]


@given(st.permutations(range(3)), st.integers(1, 10**6))
def test_state_follows_names_in_any_order_there_and_back(order, step):
    optimizer = saved([step] * 3, order)
    here = convert(optimizer, Adam())
    assert_close(here.opt_state.mean, here.params)
    assert here.step == here.opt_state.history_steps == step
    empty = optimizer | {"state": {}}
    there = to_torch(WEIGHTS, empty, params=here.params, tx=Adam(), opt_state=here.opt_state)
    assert_close(there.optimizer["state"], optimizer["state"])


def test_numbered_parameters_are_never_guessed():
    optimizer = saved(order=(2, 0, 1))
    names = optimizer["param_groups"][0].pop("param_names")
    with pytest.raises(ValueError, match="names="):
        convert(optimizer, Adam())
    here = convert(optimizer, Adam(), names=names)
    assert_close(here.opt_state.mean, here.params)


def falling(t):
    return 0.05 / jnp.maximum(t, 1)  # 1e-3 at step 50


@pytest.mark.parametrize(
    ("tx", "counters"),
    [
        (Adam(falling), 1),
        (optax.inject_hyperparams(Adam)(falling), 3),
        (optax.inject_hyperparams(lambda rate: optax.chain(Adam(rate)))(falling), 3),
        (optax.chain(oj.add_gradient_noise(0.1), optax.scale_by_schedule(falling), Adam()), 3),
        (optax.apply_if_finite(param_groups({"a": Adam(falling)}, Adam()), 3), 2),
        (optax.MultiSteps(Adam(falling), 4), 1),
    ],
)
def test_every_step_counter_is_set_and_the_state_keeps_its_structure(tx, counters):
    here = convert(saved(), tx)
    assert counts(here.opt_state) == [50] * counters
    assert set(counts(here.opt_state, "gradient_step")) <= {50}
    assert jax.tree.map(jnp.result_type, here.opt_state) == jax.tree.map(
        jnp.result_type, tx.init(here.params)
    )
    there = to_torch(WEIGHTS, saved(lr=9.0), params=here.params, tx=tx, opt_state=here.opt_state)
    assert_close(there.optimizer["state"], saved()["state"])
    assert there.optimizer["param_groups"][0]["lr"] == pytest.approx(1e-3)


def test_an_average_that_pytorch_lacks_starts_afresh():
    assert counts(convert(saved(), optax.chain(Adam(), optax.ema(0.9))).opt_state) == [50, 0]


def test_the_rate_may_be_saved_before_or_after_the_scheduler_steps():
    assert convert(saved(lr=0.05 / 49), Adam(falling)).step == 50
    with pytest.raises(ValueError, match=r"lr is 0\.00104"):
        convert(saved(lr=0.05 / 48), Adam(falling))


@pytest.mark.parametrize(
    "tx", [SGD(lambda t: 0.1, 0.9), optax.inject_hyperparams(SGD)(lambda t: 0.1, 0.9)]
)
def test_sgd_with_a_schedule_asks_for_the_step(tx):
    state = {i: {"momentum_buffer": WEIGHTS[name]} for i, name in enumerate(NAMES)}
    group = MOMENTUM | {"params": [0, 1, 2], "param_names": NAMES}
    optimizer = {"state": state, "param_groups": [group]}
    with pytest.raises(ValueError, match="pass step="):
        convert(optimizer, tx)
    assert set(counts(convert(optimizer, tx, step=50).opt_state)) == {50}
    here = convert(optimizer, optax.inject_hyperparams(SGD)(0.1, 0.9))
    assert (here.step, counts(here.opt_state, "history_steps")) == (None, [1])


@pytest.mark.parametrize(
    ("theirs", "tx", "name"),
    [
        ({}, Adam(2e-3), "lr"),
        ({"betas": (0.9, 0.99999)}, Adam(betas=(0.9, 0.999999)), "betas"),
        ({}, Adam(eps=1e-9), "eps"),
        ({}, Adam(amsgrad=True), "amsgrad"),
        ({}, Adam(maximize=True), "maximize"),
        ({}, AdamW(), "weight_decay"),
        (
            {"weight_decay": 0.01, "decoupled_weight_decay": False},
            AdamW(),
            "decoupled_weight_decay",
        ),
        ({}, optax.inject_hyperparams(Adam)(eps=1e-6), "eps"),
        ({}, param_groups({"b": Adam(0.1)}, Adam()), "lr"),
    ],
)
def test_a_setting_that_differs_must_be_declared(theirs, tx, name):
    with pytest.raises(ValueError, match=f" {name} is .* in PyTorch and .* here, for .*b.weight"):
        convert(saved(**theirs), tx)
    assert convert(saved(**theirs), tx, may_differ=name).step == 50


def test_parameters_without_state_are_frozen_or_start_afresh_in_a_group():
    optimizer = saved((0, 50, 50))
    with pytest.raises(ValueError, match=r"no state for a/kernel.*frozen="):
        convert(optimizer, Adam())
    assert convert(optimizer, Adam(), frozen="a").opt_state.mean["a"] == {"kernel": None}
    with pytest.warns(UserWarning, match=r"no state for a\.weight"):
        state = convert(optimizer, param_groups({"a": Adam()}, Adam())).opt_state
    assert (counts(state), counts(state, "history_steps")) == ([50, 50], [50, 0])


def test_state_that_is_left_over_is_named():
    with pytest.warns(UserWarning, match=r"a\.weight is left over"):
        convert(saved(), Adam(), frozen="a")


def test_parameters_that_joined_late_keep_their_own_bias_correction():
    optimizer, tx = saved((20, 50, 50)), param_groups({"a": Adam()}, Adam())
    with pytest.raises(ValueError, match="20 for a/kernel; 50 for b/kernel, c/kernel"):
        convert(optimizer, Adam())
    here = convert(optimizer, tx)
    there = to_torch(WEIGHTS, optimizer, params=here.params, tx=tx, opt_state=here.opt_state)
    assert_close(there.optimizer["state"], optimizer["state"])


def test_adagrads_decay_keeps_each_groups_own_step():
    state = {i: {"step": n, "sum": np.ones((2, 2))} for i, n in enumerate([20, 50, 50])}
    group = {"lr": 0.01, "lr_decay": 0.1, "params": [0, 1, 2], "param_names": NAMES}
    optimizer, rest = {"state": state, "param_groups": [group]}, Adagrad(lr_decay=0.1)
    assert counts(convert(optimizer, param_groups({"a": rest}, rest)).opt_state) == [50, 20]
    with pytest.raises(ValueError, match="lr_decay is at step 20"):
        convert(optimizer, param_groups({"a": Adagrad(lambda t: 0.01, 0.1)}, rest))


def test_an_ignored_module_leaves_its_state_behind():
    tx = param_groups({"c": Adam(0.5)}, Adam())
    assert counts(convert(saved(), tx, ignore="c").opt_state, "history_steps") == [50, 0]


def test_an_imported_state_drops_into_the_train_step():
    tx = AdamW(weight_decay=0.0)
    step = oj.make_train_step(lambda w, _: w["b"]["kernel"].sum(), tx, frozen=["a"])
    here = convert(saved((0, 50, 50)), tx, frozen=["a"])
    state, _ = step(step.init(here), None)
    there = to_torch(
        WEIGHTS, saved(), params=state.params, tx=tx, opt_state=state.opt_state, frozen=["a"]
    )
    assert {key: entry["step"] for key, entry in there.optimizer["state"].items()} == {1: 51, 2: 51}
    assert_close(there.optimizer["state"][1]["exp_avg"], 0.9 * WEIGHTS["b.weight"] + 0.1, 1e-5)


def test_the_tx_of_a_run_starts_from_its_state():
    here = convert(saved(), optax.MultiSteps(Adam(), 1))
    assert_close(jax.jit(here.tx.init)(here.params), here.opt_state)
    assert not here.tx.has_updated(here.tx.inner.init(here.params))
    here = convert(saved(), None)
    state = optax.chain(optax.identity(), here.tx).init(here.params | {"a": {"kernel": None}})[1]
    assert_close(state.mean, here.params | {"a": {"kernel": None}})
    state.mean["b"]["kernel"].delete()  # as donation does
    assert_close(here.tx.init(here.params).mean, here.params)
    assert convert(saved((0, 0, 0)), here.tx).opt_state.history_steps == 0
    with pytest.raises(ValueError, match=r"mean/a/kernel.*frozen="):
        convert(saved((0, 50, 50)), None, frozen="a").tx.init(here.params)


def broken(**entry):
    optimizer = saved()
    optimizer["state"][1] |= entry
    return optimizer


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (broken(exp_avg=np.zeros(2)), {}, r"exp_avg of parameter 1 has shape \(2,\)"),
        (broken(exp_avg_sq=None), {}, r"b\.weight lacks exp_avg_sq"),
        (broken(mu_product=1.0), {}, r"b\.weight has mu_product"),
        (saved((50, 50), (0, 1)), {}, "tx trains c/kernel, missing"),
        (saved(params=[0, 1, 3]), {}, "state for 2 in no group"),
        (saved(), {"names": NAMES[:2]}, "optimizer's 3 parameters"),
        (saved(), {"names": ["a.weight", "a.weight", "c.weight"]}, "a/kernel more than once"),
        (saved(), {"names": ["x", "b.weight", "c.weight"]}, "has x, which the model"),
        (saved(), {"frozen": "x"}, "frozen has 'x'"),
        (saved(), {"frozen": {"a": False}}, "frozen takes strings"),
        (saved(), {"step": -1}, "step must be"),
        (saved(), {"step": 1.5}, "step must be"),
        (saved(), {"may_differ": "rate"}, "may_differ has 'rate'"),
        (saved(), {"tx": oj.adam()}, r"no optimizer from optim_jax\.pytorch"),
        (saved(), {"tx": SGD()}, "with Adam, tx with SGD"),
        (saved(), {"tx": optax.chain(Adam(), Adam())}, "several optimizers"),
        ({"optimizer": saved()}, {}, "must have state and param_groups"),
    ],
)
def test_a_bad_import_is_named(optimizer, options, message):
    with pytest.raises(ValueError, match=message):
        convert(optimizer, **{"tx": Adam()} | options)


@pytest.mark.parametrize(
    ("tx", "options", "message"),
    [
        (param_groups({"a": Adam(0.1)}, Adam()), {}, "share a group in PyTorch.* in lr"),
        (AdamW(), {}, "coupled decay"),
        (Adam(), {"frozen": "a"}, "opt_state does not fit.*mean/a/kernel"),
    ],
)
def test_a_bad_export_is_named(tx, options, message):
    optimizer = saved(decoupled_weight_decay=False)
    with pytest.raises(ValueError, match=message):
        to_torch(WEIGHTS, optimizer, params=PARAMS, tx=tx, opt_state=tx.init(PARAMS), **options)
