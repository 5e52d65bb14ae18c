"""L-BFGS in the step and the engine."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_jax as oj
from tests.helpers import assert_close


def test_penalties_enter_the_closure():
    engine = oj.Engine(lambda w, _: jnp.sum((w - 1) ** 2) / 2, oj.lbfgs(), l2=1.0)
    assert_close(engine.train(jnp.zeros(1), [None] * 2).state.params, np.array([0.5]), 1e-6)


def test_the_batch_and_key_stay_fixed_within_a_step_and_frozen_weights_stay_put():
    def loss(p, x, key):
        target = x + jax.random.normal(key, (3,))
        return jnp.sum((p["w"] + p["b"] - target) ** 2), {"target": target}

    step = oj.make_train_step(loss, oj.lbfgs(line_search="strong_wolfe"), frozen="b")
    state, metrics = step(step.init({"w": jnp.zeros(3), "b": 1.0}), 5.0)
    assert_close(state.params, {"w": metrics["target"] - 1, "b": 1.0}, 1e-5)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"noise": 0.1}, "gradient noise"),
        ({"clip_norm": 1.0}, "clipping"),
        ({"accumulate": 2}, "gradient accumulation"),
        ({"traced_hooks": {"backward": [lambda t: oj.Replace(-t.grads)]}}, "replaces gradients"),
    ],
)
def test_what_changes_the_gradient_is_refused(options, reason):
    with pytest.raises(ValueError, match=f"{reason} cannot be used with L-BFGS"):
        oj.Engine(lambda w, _: w**2, oj.lbfgs(), **options).train(1.0, [None])


def test_a_fixed_step_into_nan_stops_the_run():
    engine = oj.Engine(lambda w, _: 10 * w - jnp.log(w), oj.lbfgs())
    with pytest.raises(oj.NonFiniteError, match="step 1: the loss where the optimizer tried to go"):
        engine.train(0.9, [None] * 3)


@pytest.mark.slow
def test_the_history_carries_over_through_a_checkpoint(tmp_path):
    def train(epochs, *hooks):
        engine = oj.Engine(lambda w, _: jnp.sum(jnp.cosh(w * jnp.arange(4))), tx, hooks=hooks)
        return engine.train(jnp.ones(4), [None], epochs=epochs).state

    tx, hook = oj.lbfgs(max_iter=2, history_size=3), oj.hooks.Checkpoint(tmp_path, resume=True)
    train(2, hook)
    assert_close(train(4, hook), train(4))


@pytest.mark.parametrize(
    ("tx", "is_highest"), [(oj.lbfgs(), True), (optax.lbfgs(), True), (oj.sgd(0.1), False)]
)
def test_a_line_search_gets_products_in_full_precision_by_default(tx, is_highest):
    seen = set()

    def loss(w, x):
        seen.add(jax.default_matmul_precision.value)
        return jnp.sum((x @ w - 1) ** 2)

    step = oj.make_train_step(loss, tx)
    with jax.default_matmul_precision(None):
        jax.eval_shape(step.jitted, jax.eval_shape(step.init, jnp.ones(2)), jnp.ones((3, 2)))
    assert seen == {"highest" if is_highest else None}
