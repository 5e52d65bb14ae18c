"""The schedulers by themselves, and beside PyTorch's."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from optim_jax.pytorch import SGD, Adagrad, Adam, lr_scheduler
from tests.helpers import assert_close
from tests.pytorch.schedulers import COMBINED, SINGLE, warm_up_and_cosine

BUILDERS = SINGLE | COMBINED


def pytorchs(build, steps=81):
    """The rate and the momentum before each step."""
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.5)
    scheduler, (group,) = build(torch.optim.lr_scheduler, optimizer), optimizer.param_groups
    values = [(group["lr"], group["momentum"])]
    for _ in range(steps - 1):
        optimizer.step()
        scheduler.step()
        values.append((group["lr"], group["momentum"]))
    return np.array(values).T


@pytest.mark.torch
@pytest.mark.parametrize("name", BUILDERS)
def test_rates_and_momenta_are_pytorchs(name, x64):
    rates, momenta = pytorchs(BUILDERS[name])
    schedule, counts = BUILDERS[name](lr_scheduler, 0.1), jnp.arange(len(rates), dtype=jnp.int32)
    assert_close(jax.jit(jax.vmap(schedule))(counts), rates, 1e-13)
    assert_close(schedule(33), rates[33], 1e-13)
    momentum = schedule.momentum or (lambda count: 0.5)
    assert_close(jax.jit(jax.vmap(momentum))(counts), momenta, 1e-13)
    with jax.enable_x64(False):
        assert_close(jax.jit(jax.vmap(schedule))(counts), rates, 1e-7)


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fractions_of_an_epoch_are_pytorchs(x64):
    import torch

    epochs = np.array([1.5, 7.25, 9.0, 30.75])
    for name in SINGLE.keys() - {"listed lambda", "multiplicative", "constant for ever"}:
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.5)
        scheduler = SINGLE[name](torch.optim.lr_scheduler, optimizer)
        rates = [scheduler.step(x) or scheduler.get_last_lr()[0] for x in epochs.tolist()]
        assert_close(SINGLE[name](lr_scheduler, 0.1)(epochs), np.array(rates), 1e-13)


@pytest.mark.torch
def test_all_but_the_plateau_are_there_with_pytorchs_arguments():
    import torch

    names = set(torch.optim.lr_scheduler.__all__) - {"LRScheduler", "ReduceLROnPlateau"}
    assert names == set(lr_scheduler.__all__) - {"per_epoch"}
    for name in names:
        ours, theirs = (
            inspect.signature(getattr(module, name)).parameters
            for module in (lr_scheduler, torch.optim.lr_scheduler)
        )
        assert list(ours) == [{"optimizer": "lr"}.get(key, key) for key in theirs]
        optional = [key for key in ours if key != "lr" and theirs[key].default != inspect._empty]
        assert [ours[key].default for key in optional] == [theirs[key].default for key in optional]


def test_a_slow_decay_keeps_float32s_precision():
    rate = jax.jit(lr_scheduler.ExponentialLR(1.0, 0.99999))(300_000)
    assert_close(rate, 0.99999**300_000, rtol=2e-6)


@pytest.mark.slow
@given(st.integers(1, 50), st.integers(2, 10), st.integers(1, 5))
def test_a_restart_falls_on_its_very_epoch(first, times, restarts):
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(1.0, first, times)
    epoch = sum(first * times**i for i in range(restarts))
    since, length = schedule.period(jnp.array([epoch - 1, epoch]))
    assert since.tolist() == [first * times ** (restarts - 1) - 1, 0]
    assert length[1] == first * times**restarts


def test_a_table_ends_in_nan_and_a_traced_function_has_no_end():
    tabled = jax.jit(lr_scheduler.LambdaLR(2.0, warm_up_and_cosine))
    assert_close([tabled(3), tabled(2**21 - 1)], [8 / 7, 0.2], 1e-6)
    assert jnp.isnan(tabled(2**21))
    assert jnp.isnan(tabled(1.5))
    assert_close(jax.jit(lr_scheduler.LambdaLR(1.0, lambda t: 1e7 / (t + 1)))(10**7), 1.0, 1e-6)


def test_functions_written_with_jax_are_taken_too():
    factors = jnp.array([1.0, 0.5, 0.25])
    assert jax.jit(lr_scheduler.LambdaLR(2.0, lambda epoch: factors[epoch]))(2) == 0.5
    assert jax.jit(lr_scheduler.MultiplicativeLR(2.0, lambda epoch: factors[epoch % 3]))(4) == 0.125


def test_last_epoch_resumes_and_one_cycle_keeps_its_last_rate():
    assert lr_scheduler.ExponentialLR(1.0, 0.5, last_epoch=1)(1) == pytest.approx(0.125)
    cycle = lr_scheduler.OneCycleLR(1.0, total_steps=10, anneal_strategy="linear")
    assert cycle(1000) == pytest.approx(1 / 25e4)


def test_base_rates_can_be_traced():
    def rate(lr):
        parts = [lr_scheduler.LinearLR(lr, 0.5, 1, 2), lr_scheduler.CosineAnnealingLR(lr, 2)]
        return lr_scheduler.SequentialLR(lr, parts, [2])(3)

    assert_close(jax.jit(jax.vmap(rate))(jnp.array([1.0, 4.0])), np.array([0.5, 2.0]), 1e-6)


def test_an_optimizer_follows_the_cycled_momentum_once_an_epoch_in_the_engine():
    cycle = lr_scheduler.CyclicLR(0.0, 1.0, 3.0, 1, base_momentum=0.25, max_momentum=0.5)
    engine = oj.Engine(lambda w, _: w, SGD(lr_scheduler.per_epoch(cycle, 2), momentum=0.9))
    run = engine.train(jnp.array(0.0), [None, None], epochs=2)
    velocities = [1, 1.5, 1.375, 1.34375]
    assert_close(run.state.params, -np.dot(velocities, [1, 1, 3, 3]), 1e-6)
    assert [epoch["learning_rate"] for epoch in run.history] == [1, 3]


def test_the_momentum_can_have_a_schedule_of_its_own():
    tx = Adam(1.0, betas=(optax.linear_schedule(0.0, 0.5, 1), 0.0), eps=0.0)
    state = tx.update(4.0, tx.init(0.0))[1]
    assert_close(jax.jit(tx.update)(2.0, state)[0], -3 / 0.75 / 2, 1e-6)


STEP = lr_scheduler.StepLR(0.1, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lr_scheduler.StepLR(SGD(), 2), "base rate.* in place of the optimizer"),
        (lambda: lr_scheduler.StepLR(0.1, 0), "step_size"),
        (lambda: lr_scheduler.StepLR(0.1, 2, last_epoch=-2), "last_epoch"),
        (lambda: lr_scheduler.MultiStepLR(0.1, 30), "milestones must list"),
        (lambda: lr_scheduler.MultiStepLR(0.1, [7.5]), "whole numbers"),
        (lambda: lr_scheduler.LinearLR(0.1, start_factor=0), "start_factor"),
        (lambda: lr_scheduler.LambdaLR(0.1, [abs, abs]), "lr_lambda must be a function"),
        (lambda: lr_scheduler.LambdaLR(0.1, lambda epoch: None), "must give one number"),
        (lambda: lr_scheduler.OneCycleLR(0.1, 100), "needs total_steps"),
        (lambda: lr_scheduler.CyclicLR(0.1, 0.1, 1.0, mode="sine"), "mode must be one of"),
        (lambda: lr_scheduler.SequentialLR(0.1, [STEP, STEP], []), "must list 1 epochs"),
        (lambda: lr_scheduler.SequentialLR(0.1, [STEP] * 3, [5, 2]), "rising"),
        (lambda: lr_scheduler.ChainedScheduler(0.1, [STEP]), "must be a list"),
        (lambda: lr_scheduler.ChainedScheduler([STEP, abs]), "must be from lr_scheduler"),
        (lambda: lr_scheduler.ChainedScheduler([lr_scheduler.per_epoch(STEP, 2)]), "the whole"),
        (lambda: lr_scheduler.per_epoch(STEP, 0), "steps_per_epoch"),
        (lambda: Adagrad(lr_scheduler.OneCycleLR(0.1, 1.0, 9)), "cycle_momentum=False"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
