"""Each output meets its own target, and each batch has its right weight."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_jax as oj
from tests.helpers import assert_close

LOGITS, FLAGS = np.array([2, -2, 2, -1], "f4"), np.array([1, 0, 0, 0], "f4")
ERRORS = LOGITS - FLAGS


def evaluated(criterion, *batches, **options):
    engine = oj.Engine(lambda w, x: x, oj.sgd(0.1), criterion=criterion, **options)
    return engine.evaluate(0.0, batches)


@pytest.mark.parametrize("shapes", [((4, 1), (4,)), ((4,), (4, 1)), ((2, 2, 1), (2, 2))])
def test_a_column_and_a_vector_are_paired_row_by_row(shapes):
    metrics = {
        "squared": lambda x, y: jnp.mean((x - y) ** 2),
        "margin": lambda x, y: jnp.where(y > 0, x, -x),
        "accuracy": oj.metrics.accuracy,
        "own": oj.metrics.SetMetric(lambda x, y: {"error": abs(x - y)}, lambda error: error),
    }
    batch = LOGITS.reshape(shapes[0]), FLAGS.reshape(shapes[1])
    result = evaluated(optax.sigmoid_binary_cross_entropy, batch, metrics=metrics)
    expected = [0.6735, np.mean(ERRORS**2), 0.75, 0.75, 6]
    assert [result[name] for name in ("loss", *metrics)] == pytest.approx(expected, 1e-4)


def test_functions_that_mind_the_shapes_are_left_as_they_are():
    metrics = {
        "dropped": lambda x, y: (x[:, 0] - y) ** 2,
        "added": lambda x, y: (x - y[:, None]) ** 2,
        "ranking": lambda x, y: jnp.maximum(0, 1 - (x - x.T)) * (y[:, None] > y),
        "nearest": lambda x, y: abs(x - y[None]).min(1),
    }
    column = LOGITS[:, None]
    result = evaluated(metrics["ranking"], (column, FLAGS), metrics=metrics)
    for name, metric in metrics.items():
        assert result[name] == pytest.approx(np.mean(metric(column, FLAGS)))

    def mixed(x, y):
        return jnp.mean((x - y) ** 2) + metrics["ranking"](x, y).mean()

    with pytest.raises(ValueError, match=r"outputs of shape \(4, 1\) .* targets of shape \(4,\)"):
        evaluated(mixed, (column, FLAGS))


def test_pairing_within_dicts_and_with_ignored_targets():
    batch = {"mean": LOGITS[:, None]}, {"y": FLAGS, "scale": np.ones((4, 1), "f4")}
    result = evaluated(lambda x, t: t["scale"] * (x["mean"] - t["y"]) ** 2, batch)
    assert result["loss"] == np.mean(ERRORS**2)
    targets = np.array([[1], [0], [-100], [0]])
    result = evaluated(lambda x, y: (x - y) ** 2, (LOGITS, targets), ignore_index=-100)
    assert (result["loss"], result["examples"]) == (2, 3)


def over_tokens(values, mask):
    return (values * mask).sum() / mask.sum(), {"examples": mask.sum()}


SLOPES = np.array([[[8, 5, 5]], [[0, 0, 0]], [[5, 5, 5]]], "f4")
MASKS = np.array([[[1, 0, 0]], [[1, 1, 1]], [[0, 0, 0]]])
WAYS = {
    "loss": (lambda w, batch: over_tokens(w * batch[0], batch[1]), {}),
    "criterion": (lambda w, x: w * x, {"criterion": over_tokens}),
    "ignore_index": (lambda w, x: w * x, {"criterion": lambda x, y: x, "ignore_index": 0}),
}


@pytest.mark.parametrize(
    ("way", "workers"),
    [
        ("loss", None),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("criterion", None), ("ignore_index", None), ("loss", 3)]
        ),
    ],
)
def test_batches_of_one_three_and_no_tokens_weigh_so(way, workers):
    fn, options = WAYS[way]
    batches = list(zip(SLOPES, MASKS, strict=True))
    if workers:
        batches = [(SLOPES[:, 0], MASKS[:, 0])]
    engine = oj.Engine(fn, oj.sgd(1.0), accumulate=len(batches), workers=workers, **options)
    run = engine.train(1.0, batches, valid=batches)
    assert_close(engine.step.eval_params(run.state), 1 - 2, 1e-6)
    figures = [run.history[0][name] for name in ("loss", "examples", "valid_loss", "skipped")]
    assert figures == pytest.approx([2, 4, -2, 0])


def test_a_metric_of_each_row_is_not_weighed_by_the_criterions_count():
    batches = [(np.full(1, x, "f4"), np.full(1, weight)) for x, weight in [(8, 1), (0, 3)]]
    result = evaluated(over_tokens, *batches, metrics={"output": lambda x, y: x})
    assert result == {"loss": 2, "output": 4, "examples": 4}


def test_a_criterions_own_set_metric_leaves_out_what_the_loss_does():
    def criterion(x, y):
        return 0 * x, {"recall": oj.metrics.recall("micro")(x, y)}

    assert evaluated(criterion, (LOGITS, np.array([1, 0, -1, 0])), ignore_index=-1)["recall"] == 1


def test_a_count_that_cannot_be_one_is_refused():
    with pytest.raises(ValueError, match=r"'examples' is one number.*shape \(4,\)"):
        evaluated(lambda x, y: (x, {"examples": y}), (LOGITS, FLAGS))
    with pytest.raises(ValueError, match="count them already"):
        evaluated(lambda x, y: (x, {"examples": 1}), (LOGITS, FLAGS), ignore_index=0)
    step = oj.make_train_step(lambda w, x: (w, {"examples": x}), oj.sgd(1.0))
    assert np.isnan(step.evaluate(1.0, -1.0)["loss"])


def test_arrays_without_rows_are_not_counted():
    step = oj.make_train_step(lambda w, batch: w, oj.sgd(1.0))
    table, rows = np.ones(3), np.ones(5)
    assert step.evaluate(0.0, {"classes": table, "u": rows, "v": rows})["examples"] == 5
    assert step.evaluate(0.0, ({"edges": table, "nodes": np.ones(9)}, rows))["examples"] == 5
    assert step.evaluate(0.0, {"edges": table, "nodes": table, "y": rows})["examples"] == 5
    step.evaluate(0.0, {"classes": table, "x": rows})
    with pytest.raises(ValueError, match=r"\[3, 5\] and another of \[3, 2\].*'examples'"):
        step.evaluate(0.0, {"classes": table, "x": rows[:2]})
