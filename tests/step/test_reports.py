"""Every figure that the step and the engine report is true."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_jax as oj
from tests.step.test_step import linear, run


@pytest.mark.parametrize("labels", [[1, 0, 0, 1], [[1.0], [0.0], [0.0], [1.0]]])
def test_one_logit_for_each_example_is_a_binary_prediction(labels):
    logits, labels = jnp.array([[2.0], [-1.0], [3.0], [0.5]]), jnp.array(labels)
    for metric in (oj.metrics.accuracy, oj.metrics.top_k_accuracy(1)):
        assert metric(logits, labels).tolist() == [True, True, False, True]
    tally = oj.metrics.confusion_matrix(logits, labels)
    assert (tally.shape, tally.cell[1].tolist()) == ((2, 2), [1, 0, 1, 1])


def test_nan_scores_are_never_right():
    logits, labels = jnp.array([[np.nan, np.nan], [np.nan, 0], [1, 0]]), jnp.zeros(3, int)
    metrics = {
        "accuracy": oj.metrics.accuracy,
        "top": oj.metrics.top_k_accuracy(2),
        "any": lambda x, y: oj.metrics.accuracy_any(x, y[:, None]),
        "confusion": oj.metrics.confusion_matrix,
    }
    engine = oj.Engine(lambda _, x: x, oj.sgd(0), criterion=lambda x, y: 0.0 * y, metrics=metrics)
    found = engine.evaluate(0.0, [(logits, labels)])
    assert [found[name] for name in ("accuracy", "top", "any")] == pytest.approx([1 / 3] * 3)
    assert found["confusion"] == [[1, 0], [0, 0]]


@pytest.mark.parametrize(
    ("tx", "accumulate"),
    [(oj.sgd(0.5), 3), (oj.pytorch.Adam(lambda t: 0.5), 3), (optax.MultiSteps(oj.adam(0.5), 3), 1)],
)
def test_the_rate_before_the_first_update_is_that_updates(tx, accumulate):
    _, reports = run(oj.make_train_step(linear, tx, accumulate=accumulate), 0.0, [1.0] * 3)
    assert [report["learning_rate"] for report in reports] == [0.5] * 3


@pytest.mark.parametrize(
    ("tx", "options", "batch", "reason"),
    [
        (oj.sgd(1.0), {"nonfinite": "skip"}, np.nan, "every step was skipped"),
        (oj.diloco(oj.sgd(1.0), oj.sgd(1.0), 4), {"workers": 2}, 1.0, "never exchanged"),
    ],
)
def test_a_run_that_ends_untrained_says_so(tx, options, batch, reason):
    engine = oj.Engine(lambda w, x: w * x.sum(), tx, **options)
    with pytest.warns(UserWarning, match=f"untrained.*{reason}"):
        engine.train(0.0, [np.full(2, batch)] * 3)


def test_the_watchers_find_a_metric_that_a_later_hook_adds():
    hooks = [oj.hooks.KeepBest("f1", mode="max"), oj.hooks.EarlyStopping("f1", mode="max")]
    engine = oj.Engine(linear, oj.sgd(1.0), hooks=hooks)
    engine.on("end_epoch", lambda run: run.history[-1].update(f1=-abs(run.epoch - 2)))
    done = engine.train(0.0, [1.0], epochs=9)
    assert (done.best_params, done.epoch) == (-2, 5)
