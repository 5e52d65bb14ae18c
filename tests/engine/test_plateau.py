"""Lowering the rate on a plateau: PyTorch's decisions, for any optimizer."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_jax as oj
from optim_jax import pytorch
from optim_jax.hooks import ReduceLROnPlateau
from tests.helpers import assert_close

START = {"a": np.float32([1, -2]), "b": np.float32([3])}
BATCHES = [np.ones(2, "f4")] * 4
slow = partial(pytest.param, marks=pytest.mark.slow)


def bowl(w, x):
    return x.mean() * (jnp.sum(w["a"] ** 2) + jnp.sum(w["b"] ** 2))


def engine(tx, *hooks, scores=(1.0,) * 9, **options):
    made = oj.Engine(bowl, tx, hooks=hooks, **options)
    made.on("end_epoch", lambda run: run.history[-1].update(score=scores[run.epoch - 1]))
    return made


def halving(**options):
    return ReduceLROnPlateau("score", factor=0.5, patience=0, **options)


def without_extra_arguments(tx):
    return optax.GradientTransformation(tx.init, lambda g, state, w=None: tx.update(g, state, w))


def groups(rate):
    return pytorch.param_groups({"a": pytorch.AdamW(rate(0.2))}, pytorch.SGD(rate(0.08), 0.9))


@pytest.mark.parametrize(
    ("build", "floor", "options"),
    [
        (lambda rate: optax.chain(optax.clip(9.0), oj.msgd(rate(0.2), 0.9)), 0.0, {}),
        (lambda rate: optax.adamw(rate(0.2)), 0, {}),
        (lambda rate: without_extra_arguments(oj.sgd(rate(0.2))), 0.07, {}),
        (groups, 0.07, {}),
        slow(lambda rate: optax.inject_hyperparams(optax.sgd)(rate(0.2), 0.9), 0.07, {}),
        slow(
            lambda rate: pytorch.param_groups({"a": oj.adam(rate(0.2))}, optax.sgd(rate(0.1))),
            0,
            {},
        ),
        slow(lambda rate: oj.rmsprop(rate(0.02)), 0.0, {}),
        slow(lambda rate: oj.diloco(oj.adam(rate(0.2)), oj.sgd(0.7), 2), 0.0, {"workers": 2}),
        slow(lambda rate: oj.on_server(oj.adam(rate(0.2)), 1, synchronous=True), 0, {"workers": 2}),
    ],
)
def test_it_acts_as_a_lower_rate_would(build, floor, options):
    def stepped(rate):
        return lambda t: jnp.maximum(rate * 0.5 ** jnp.maximum(t // 4 - 1, 0), floor)

    lowered = engine(build(float), halving(min_lr=floor), **options).train(START, BATCHES, epochs=4)
    planned = engine(build(stepped), **options).train(START, BATCHES, epochs=4)
    assert_close(lowered.state.params, planned.state.params, 1e-5)
    for ours, theirs, rate in zip(
        lowered.history, planned.history, [0.2, 0.2, 0.1, 0.05], strict=True
    ):
        own = ours.get("learning_rate") or 0.2 * ours["learning_rate_factor"]
        assert own == pytest.approx(theirs.get("learning_rate", max(rate, floor)))


@pytest.mark.parametrize("sgd", [oj.sgd, optax.inject_hyperparams(optax.sgd)])
def test_on_top_of_a_schedule_with_accumulation(sgd):
    tx = sgd(lambda updates: jnp.where(updates < 100, 0.2, 0.0))
    run = engine(tx, halving(), accumulate=4).train(START, BATCHES, epochs=4)
    assert_close([x["learning_rate"] for x in run.history], [0.2, 0.2, 0.1, 0.05], rtol=1e-6)


def test_its_counters_survive_a_resume_and_it_can_join_a_run(tmp_path):
    def train(epochs, *hooks):
        saver = oj.hooks.Checkpoint(tmp_path, resume=True)
        return engine(oj.sgd(0.2), saver, *hooks).train(START, BATCHES, epochs=epochs)

    train(1)
    plateau = ReduceLROnPlateau("score", factor=0.5, patience=1)
    train(3, plateau)
    rates = [record["learning_rate"] for record in train(5, plateau).history]
    assert_close(rates, [0.2, 0.2, 0.2, 0.2, 0.1], rtol=1e-6)


@pytest.mark.parametrize(("shift", "last"), [(0, 0.1), (1, 0.2)])
def test_a_second_call_goes_on_counting_from_a_copy_but_not_from_other_weights(shift, last):
    trainer = engine(oj.sgd(0.2), ReduceLROnPlateau("score", factor=0.5, patience=1))
    state = jax.device_get(trainer.train(START, BATCHES, epochs=2).state)
    state = state._replace(params=jax.tree.map(lambda w: w + shift, state.params))
    run = trainer.train(state, BATCHES, epochs=4)
    assert_close([x["learning_rate"] for x in run.history], [0.2, last], rtol=1e-6)


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="inject_hyperparams"):
        engine(optax.adafactor(0.1), halving(min_lr=0.01)).train(START, BATCHES)
    with pytest.raises(ValueError, match="ScheduleFreeState"):
        engine(optax.contrib.schedule_free_sgd(0.1), halving()).train(START, BATCHES)
    half = pytorch.param_groups({"a": pytorch.AdamW()}, without_extra_arguments(oj.sgd(0.1)))
    with pytest.raises(ValueError, match="pass on the extra arguments"):
        engine(half, halving()).train(START, BATCHES)
    with pytest.raises(ValueError, match="factor"):
        ReduceLROnPlateau(factor=1.0)


@pytest.mark.torch
@pytest.mark.parametrize("seed", range(8))
def test_pytorchs_decisions_from_the_middle_of_its_run(seed):
    import torch

    rng = np.random.default_rng(seed)
    settings = {"mode": ["min", "max"][seed % 2], "threshold_mode": ["rel", "abs"][seed // 2 % 2]}
    settings |= {"factor": 0.5, "patience": seed % 3, "cooldown": seed // 3, "threshold": 0.1}
    settings |= {"min_lr": 0.01} if seed % 4 else {"eps": 0.01}
    scores = np.cumsum(rng.normal(size=45)).tolist()
    scores[20] = float("nan")
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.4)
    scheduler, rates = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **settings), []
    for epoch, score in enumerate(scores):
        if epoch == 5:
            hook = ReduceLROnPlateau.from_torch(scheduler, "score")
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step(score)
    run = engine(oj.sgd(rates[5]), hook, scores=scores[5:]).train(START, BATCHES[:1], epochs=40)
    assert len(set(rates[5:])) > 1
    assert_close([record["learning_rate"] for record in run.history], rates[5:], rtol=1e-6)
