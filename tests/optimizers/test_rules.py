"""Each rule's own numbers and edge cases."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from tests.helpers import assert_close, descend, reference, reference_loss

RECORDED = reference("rules")


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["source"])
def test_recorded_torch7_runs(case, x64):
    tx = oj.make_optimizer({"name": case["optimizer"], **case["args"]})
    loss, w0 = reference_loss(RECORDED["problem"]), jnp.array(RECORDED["problem"]["w0"])

    def step(carry, t):
        w, state = carry
        updates, state = tx.update(jax.grad(loss)(w, t), state, w)
        return (w + updates, state), oj.eval_params(state, w + updates)

    _, weights = jax.lax.scan(step, (w0, tx.init(w0)), jnp.arange(len(case["weights"])))
    assert_close(weights, np.array(case["weights"]), 1e-10)


def test_adadelta_solves_rosenbrock_as_bigdl_asks():
    def rosenbrock(w):
        return 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2

    w, _ = descend(oj.adadelta(), rosenbrock, jnp.zeros(2), 10_001)
    assert_close(w, np.ones(2), 0.02)


@jax.jit
def adam_and_optax(rate, b1, b2, w):
    rules = oj.adam(rate, b1, b2, eps=0.0), optax.adam(rate, b1, b2, eps=0.0)
    return [descend(tx, lambda w: jnp.sum(jnp.exp(w)), w, 10)[0] for tx in rules]


@given(st.floats(1e-4, 0.1), st.floats(0, 0.99), st.floats(0, 0.9999), st.floats(-3, 3))
def test_adam_without_eps_is_optaxs(x64, rate, b1, b2, start):
    assert_close(*adam_and_optax(rate, b1, b2, jnp.array([start, 1.0])), 1e-10)


def test_adams_step_divisor_slows_the_bias_correction(x64):
    tx, g = oj.adam(1.0, b1=0.5, b2=0.0, eps=0.0, step_divisor=3), jnp.array(1.0)
    state, steps = tx.init(g), []
    for _ in range(4):
        update, state = tx.update(g, state)
        steps.append(-float(update))
    assert steps == pytest.approx([0.5 / 0.5, 0.75 / 0.5, 0.875 / 0.75, 0.9375 / 0.75])


@pytest.mark.parametrize(
    ("name", "arguments", "culprit"),
    [
        ("adam", {"b1": 1}, "b1"),
        ("adam", {"b2": -0.1}, "b2"),
        ("adam", {"step_divisor": 0}, "step_divisor"),
        ("adam", {"step_divisor": 1.5}, "step_divisor"),
        ("adamax", {"eps": -1e-8}, "eps"),
        ("adagrad", {"lr_decay": -1}, "lr_decay"),
        ("adadelta", {"rho": 1.1}, "rho"),
        ("rmsprop", {"decay": 1.0}, "decay"),
        ("msgd", {"momentum": -0.5}, "momentum"),
        ("sgd", {"nesterov": True}, "nesterov needs a momentum"),
        ("sgd", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "dampening"),
        ("sgd", {"weight_decay": jnp.array(-1.0)}, "weight_decay"),
    ],
)
def test_bad_arguments_are_named(name, arguments, culprit):
    with pytest.raises(ValueError, match=culprit):
        getattr(oj, name)(0.1, **arguments)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"name": "adma"}, "one of sgd"), ({}, "name must"), ({"name": "SGD"}, "learning_rate")],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        oj.make_optimizer(settings)


def test_weight_decay_asks_for_the_parameters():
    tx, w = oj.sgd(0.1, weight_decay=0.1), jnp.ones(2)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(w, tx.init(w))


def test_dampening_does_nothing_without_momentum_even_when_injected():
    tx = optax.inject_hyperparams(oj.sgd)(0.1, momentum=0.0, dampening=0.5)
    assert_close(descend(tx, jnp.sum, jnp.zeros(1), 3)[0], np.array([-0.3]), 1e-6)


def test_rmsprop_survives_a_variance_that_rounds_below_zero():
    slopes = jnp.linspace(100.0, 5000.0, 1000)
    w, state = descend(oj.rmsprop(decay=0.5), lambda w: slopes @ w, jnp.zeros(1000), 60)
    assert (state.mean_square - state.mean**2 < -1e-4).any()
    assert jnp.isfinite(w).all()


def test_averages_of_bfloat16_gradients_do_not_stall():
    _, state = descend(oj.adam(0.0), jnp.sum, jnp.ones(1, jnp.bfloat16), 3000)
    assert_close(state.mean_square, np.array([1 - 0.999**3000]), 1e-4)


def test_float16_with_a_tiny_eps_moves_and_stays_finite():
    start = jnp.array([1e-3, 0.0], jnp.float16)
    w, _ = descend(oj.adadelta(eps=1e-10), lambda w: jnp.sum(w**2), start, 10)
    assert w.dtype == jnp.float16
    assert 0 < w[0] < start[0]
    assert w[1] == 0


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(optax.identity(), optax.chain(tx)),
        lambda tx: optax.apply_if_finite(tx, 3),
        lambda tx: optax.MultiSteps(tx, 1).gradient_transformation(),
        lambda tx: optax.partition({"a": tx, "b": tx}, {"a": "a", "b": "b"}),
    ],
)
def test_eval_params_looks_through_wrappers(wrap):
    tx, start = wrap(oj.msgd(0.25, momentum=0.5)), {"a": jnp.array(1.0), "b": jnp.array(2.0)}
    params, state = descend(tx, lambda w: w["a"] ** 2 + w["b"] ** 2, start, 1)
    assert_close(params, {"a": 0.25, "b": 0.5})
    assert_close(oj.eval_params(state, params), {"a": 0.5, "b": 1.0})


def test_eval_params_refuses_a_chain_that_goes_on_after_the_look_ahead():
    tx = optax.chain(optax.apply_if_finite(oj.msgd(1.0, momentum=0.9), 3), optax.scale(0.01))
    with pytest.raises(ValueError, match="Make it the last in the chain"):
        oj.eval_params(tx.init(1.0), 1.0)
    assert oj.eval_params(optax.chain(oj.msgd(1.0), optax.scale(0.01)).init(1.0), 1.0) == 1


def test_optaxs_schedules_keep_float64s_precision(x64):
    w, _ = descend(oj.sgd(optax.linear_schedule(0.1, 0.0, 3)), jnp.sum, jnp.zeros(1), 3)
    assert_close(w, np.array([-0.2]), 1e-15)
