"""Models as people write them, and their predictions."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import optim_jax as oj
from optim_jax.models import as_function
from tests.helpers import assert_close

X = np.random.default_rng(0).normal(size=(10, 3)).astype("f4")


class Two(nnx.Module):
    def __call__(self, a, b):
        return a - b


class Masked(nnx.Module):
    def __call__(self, ids, mask=None):
        return ids * (2 if mask is None else mask)


class Whole(nnx.Module):
    def __call__(self, x, scale=3):
        return scale * sum(jax.tree.leaves(x if isinstance(x, tuple) else {**x}))


@pytest.mark.parametrize(
    ("model", "inputs", "expected"),
    [
        (Two, {"b": 1, "a": 5}, 4),
        (Two, [5, 1], 4),
        (Masked, {"ids": 5, "mask": 0}, 0),
        (Masked, {"ids": 5}, 10),
        (Whole, {"x": 1, "y": 1}, 6),
        (Whole, {"x": (1, 1), "scale": 2}, 4),
        (Whole, (1, 1), 6),
    ],
)
def test_inputs_are_spread_only_where_the_model_asks_for_that(model, inputs, expected):
    assert as_function(model())[0]({}, inputs) == expected


def test_a_model_is_called_once_and_its_error_is_its_own():
    calls = []

    class Failing(nnx.Module):
        def __call__(self, x, mask=None):
            calls.append(x)
            raise ValueError("its own")

    with pytest.raises(ValueError, match="its own"):
        as_function(Failing())[0]({}, {"x": 1, "mask": 2})
    assert calls == [1]


def test_an_nnx_model_is_told_its_mode_whatever_its_default():
    class Told(nnx.Module):
        def __call__(self, x, train=False):
            return train

    assert as_function(Told())[0]({}, 0, training=True) is True


def test_a_missing_input_is_named():
    with pytest.raises(TypeError, match="'b'"):
        as_function(Two())[0]({}, {"a": 1})


class ByArgument(linen.Module):
    @linen.compact
    def __call__(self, x, shift, train=True):
        x = linen.BatchNorm(not train, momentum=0.5)(x) + shift
        return linen.Dropout(0.5)(x, deterministic=not train)


class ByField(linen.Module):
    deterministic: bool = False

    @linen.compact
    def __call__(self, x, shift):
        return ByArgument()(x, shift, not self.deterministic)


@pytest.mark.parametrize("model", [ByArgument, pytest.param(ByField, marks=pytest.mark.slow)])
def test_a_linen_model_trains_on_dicts_and_predicts_all_rows_in_evaluation_mode(model):
    forward, params, statistics = as_function(model(), {"x": X, "shift": X})
    engine = oj.Engine(forward, oj.sgd(0.0), criterion=optax.l2_loss, target="goal")
    run = engine.train(params, [{"x": X, "shift": X, "goal": X}], model_state=statistics)
    expected = (X - X.mean(0) / 2) / np.sqrt((1 + X.var(0)) / 2 + 1e-5) + X
    outputs = engine.predict(run.state, [{"x": x, "shift": x} for x in (X[:7], X[7:])])
    assert type(outputs) is np.ndarray
    assert_close(outputs, expected, 1e-5)
    assert run.history[0]["loss"] > 2 * np.mean((expected - X) ** 2 / 2)  # dropout was on


class Untold(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False, epsilon=0)(x)
        return linen.Dropout(0.5)(x, False)


class Misnamed(linen.Module):
    @linen.compact
    def __call__(self, x, learning=False):
        return linen.Dropout(0.5)(x, deterministic=not learning)


def test_a_linen_model_that_cannot_be_told_its_mode_is_never_in_the_wrong_one():
    forward, params, statistics = as_function(Untold(), X)
    assert_close(forward(params, X, model_state=statistics)[0], X)
    assert (forward(params, X, model_state=statistics, training=True)[0] == 0).any()
    with pytest.raises(TypeError, match="If learning sets the mode, name it train"):
        as_function(Misnamed(), X)[0]({}, X, training=True)


class Frozen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.BatchNorm(not train)(linen.BatchNorm(True, epsilon=0)(x))


def test_statistics_are_measured_behind_a_frozen_layer_and_refused_if_no_moving_average():
    forward, params, old = as_function(Frozen(), X)
    engine = oj.Engine(forward, oj.sgd(0.0), criterion=optax.l2_loss)
    new = engine.batch_statistics(params, [(X, X)], model_state=old)["batch_stats"]
    assert_close(new["BatchNorm_0"], {"mean": X.mean(0), "var": X.var(0)}, 1e-4)
    assert_close(new["BatchNorm_1"], old["batch_stats"]["BatchNorm_1"])

    def squaring(w, x, model_state):
        return w, {"mean": model_state["mean"] ** 2 + x.mean()}

    with pytest.raises(ValueError, match="mean is no moving average"):
        oj.Engine(squaring, oj.sgd(0.0)).batch_statistics(0.0, [X], model_state={"mean": 0.0})


def test_a_linen_model_needs_an_example_or_its_variables():
    variables = {"params": {"kernel": np.ones((3, 1), "f4")}}
    forward, params, statistics = as_function(linen.Dense(1, use_bias=False), variables)
    assert (forward(params, jnp.ones(3)), statistics) == (3, None)
    with pytest.raises(TypeError, match="example of its input"):
        as_function(linen.Dense(1))


def test_batches_with_and_without_targets_and_outputs_of_any_structure():
    engine = oj.Engine(lambda w, x: {"twice": w * x}, oj.sgd(0.1), criterion=optax.l2_loss)
    batches = [X[:2], [X[2:4]], (X[4:6], X[:2]), {"image": X[6:8], "label": X[:2]}, {"x": X[8:]}]
    assert_close(engine.predict(2.0, batches), {"twice": 2 * X})
    with pytest.raises(TypeError, match=r"pass \[x\]"):
        engine.predict(2.0, X)
    with pytest.raises(ValueError, match=r"twice has rows of shape \(2,\) and of shape \(3,\)"):
        engine.predict(2.0, [X[:2], X[:2, :2]])


def test_a_loss_function_cannot_predict_but_its_model_can():
    engine = oj.Engine(lambda w, x: (w * x).sum(), oj.sgd(0.1))
    with pytest.raises(ValueError, match="pass model="):
        engine.predict(2.0, [X])
    assert_close(engine.predict(2.0, [X], model=lambda w, x: w * x), 2 * X)


def test_many_shapes_bring_one_warning():
    step = oj.make_train_step(lambda w, x: (w * x).sum(), oj.sgd(0.1))
    state = step.init(0.0)
    with warnings.catch_warnings(record=True, action="always") as heard:
        for rows in range(1, 11):
            assert len(heard) == (rows > 8)
            step.jitted.trace(state, X[:rows])
    assert "each of the 8 needs a compilation" in str(heard[0].message)


def test_an_evaluator_scores_and_predicts_as_an_engine_does():
    x = np.random.default_rng(0).normal(size=(7, 3)).astype("f4")
    batches = [(rows, rows.argmax(-1)) for rows in (x[:5], x[5:])]
    weights = np.float32([[1, 0, 0], [0, 1, 0], [0, 0, -1]])
    criterion = optax.softmax_cross_entropy_with_integer_labels
    evaluator = oj.Evaluator(
        lambda w, x: x @ w, criterion=criterion, metrics={"accuracy": oj.metrics.accuracy}
    )
    logits = x @ weights
    expected = {"loss": float(criterion(logits, x.argmax(-1)).mean()), "examples": 7}
    expected["accuracy"] = np.mean(logits.argmax(-1) == x.argmax(-1))
    assert evaluator.evaluate(weights, batches) == pytest.approx(expected)
    assert_close(oj.Evaluator(lambda w, x: x @ w).predict(weights, batches), logits, 1e-6)
    with pytest.raises(TypeError, match="eval_model"):
        evaluator.evaluate(oj.make_train_step(np.dot, oj.sgd(1)).init(weights), batches)
