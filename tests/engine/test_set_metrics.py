"""Metrics of the whole set, against scikit-learn, over batches of unequal size."""

import json

import numpy as np
import optax
import pytest
from scipy import special
from sklearn import metrics as sklearn

import optim_jax as oj
from optim_jax import metrics
from tests.helpers import assert_close

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(46, 5)).round(1).astype("f4") - [0, 0, 0, 0, np.float32(20)]
LOGITS, LABELS = LOGITS.astype("f4"), RNG.integers(4, size=46)  # label 4 never occurs
WEIGHTS = RNG.choice([0, 1, 2.5], 46).astype("f4")
SCORES = {
    metrics.precision: sklearn.precision_score,
    metrics.recall: sklearn.recall_score,
    metrics.f1: sklearn.f1_score,
}


def engine(chosen, **options):
    def criterion(output, targets):
        return (0 * output).reshape(*targets.shape, -1).sum(-1)

    return oj.Engine(
        lambda w, x: x + w, oj.sgd(0.0), criterion=criterion, metrics=chosen, **options
    )


def cut(*arrays, size=32):
    return [tuple(x[i : i + size] for x in arrays) for i in range(0, len(arrays[0]), size)]


def check(cases, *arrays, **options):
    """``cases`` pairs our metrics with their right values."""
    chosen = {str(i): metric for i, (metric, _) in enumerate(cases)}
    result = engine(chosen, **options).evaluate(0.0, cut(*arrays))
    for name, (_, expected) in zip(chosen, cases, strict=True):
        assert_close(np.array(result[name]), np.array(expected), 1e-6)


def counted(true, said, averages, **options):
    return [
        (ours(average), theirs(true, said, average=average, zero_division=0, **options))
        for ours, theirs in SCORES.items()
        for average in averages
    ]


def test_one_label_for_each_example_with_weights():
    said, weighted = LOGITS.argmax(-1), {"sample_weight": WEIGHTS}
    cases = counted(LABELS, said, ["macro", "micro", "weighted"], **weighted)
    cases += counted(LABELS, said, [None], labels=range(5), **weighted)
    chances = special.softmax(LOGITS[:, :4].astype("f8"), -1)
    for average in "macro", "weighted", "micro":
        area = sklearn.roc_auc_score(
            LABELS, chances, multi_class="ovr", average=average, **weighted
        )
        measure = metrics.roc_auc(average)
        cases.append((lambda output, y, measure=measure: measure(output[:, :4], y), area))
    cases.append((metrics.roc_auc(), cases[-3][1]))
    check(cases, LOGITS, LABELS, WEIGHTS)


@pytest.mark.parametrize("shape", [(46,), pytest.param((46, 1), marks=pytest.mark.slow)])
def test_one_score_for_two_labels_with_ties(shape):
    scores, labels = 30 * LOGITS[:, 0], LABELS % 2
    cases = counted(labels, scores > 0, ["binary", "macro"])
    cases.append((metrics.roc_auc(), sklearn.roc_auc_score(labels, scores)))
    check(cases, scores.reshape(shape), labels)


@pytest.mark.slow
def test_several_labels_for_each_example():
    flags = np.random.default_rng(1).integers(2, size=LOGITS.shape)
    cases = counted(flags, LOGITS > 0, ["macro", "micro", None])
    cases += [
        (metrics.roc_auc(average), sklearn.roc_auc_score(flags, LOGITS, average=average))
        for average in ("macro", "micro", None)
    ]
    check(cases, LOGITS, flags)


def test_the_area_tells_apart_probabilities_that_round_to_one():
    for scale in 1, 50:
        logits = scale * np.array([[18, 0, 0], [19, 0, 0], [21, 0, 0], [22, 0, 0]], "f4")
        measure = metrics.roc_auc(None)
        values = measure(logits, np.array([1, 2, 0, 0])).values
        assert measure.finish(**values, weights=np.ones(4))[0] == 1


@pytest.mark.parametrize("way", ["ignore_index", pytest.param("weights", marks=pytest.mark.slow)])
def test_flags_that_do_not_count(way):
    rng = np.random.default_rng(1)
    flags = rng.integers(2, size=LOGITS.shape)
    weights = rng.choice([0, 1, 2.5 if way == "weights" else 1], LOGITS.shape).astype("f4")
    weights[:, 4] = 0
    columns = list(zip(flags.T, LOGITS.T, weights.T, strict=True))[:4]
    areas = [sklearn.roc_auc_score(y, x, sample_weight=w) for y, x, w in columns]
    scores = [sklearn.f1_score(y, x > 0, sample_weight=w) for y, x, w in columns]
    micro = sklearn.roc_auc_score(flags.ravel(), LOGITS.ravel(), sample_weight=weights.ravel())
    cases = [(metrics.roc_auc(), np.mean(areas)), (metrics.roc_auc("micro"), micro)]
    cases.append((metrics.f1(), np.mean(scores)))
    if way == "weights":
        check(cases, LOGITS, flags, weights)
    else:
        check(cases, LOGITS, np.where(weights > 0, flags, -100), ignore_index=-100)


@pytest.mark.parametrize("way", ["step", pytest.param("metric", marks=pytest.mark.slow)])
def test_an_ignored_class_is_left_out_of_a_macro_average(way):
    true, said = LABELS[LABELS > 0], LOGITS.argmax(-1)[LABELS > 0]
    own, options = ({"ignore_index": 0} if way == x else {} for x in ("metric", "step"))
    cases = [
        (ours(**own), theirs(true, said, labels=[1, 2, 3], average="macro"))
        for ours, theirs in SCORES.items()
    ]
    check(cases, LOGITS, LABELS, **options)


@pytest.mark.parametrize(
    "way", ["metric", *(pytest.param(x, marks=pytest.mark.slow) for x in ("step", "mask"))]
)
def test_tokens_that_do_not_count(way):
    kept = WEIGHTS > 0
    logits, labels = LOGITS[kept, :4].astype("f8"), LABELS[kept]
    own = {"ignore_index": -100} if way == "metric" else {}
    chances = special.softmax(logits, -1)
    cases = [
        (metrics.perplexity(**own), np.exp(sklearn.log_loss(labels, chances))),
        (metrics.f1(**own), sklearn.f1_score(labels, logits.argmax(-1), average="macro")),
        (metrics.roc_auc(**own), sklearn.roc_auc_score(labels, chances, multi_class="ovr")),
    ]
    if way != "metric":
        cases.append((metrics.accuracy, np.mean(labels == logits.argmax(-1))))
    arrays = LOGITS[:, :4], np.where(kept, LABELS, -100), *[kept] * (way == "mask")
    options = {"ignore_index": -100} if way == "step" else {}
    check(cases, *(x.reshape(23, 2, *x.shape[1:]) for x in arrays), **options)


@pytest.mark.parametrize(
    ("options", "loops"),
    [({}, {"steps_per_call": 4}), pytest.param({"workers": 2}, {}, marks=pytest.mark.slow)],
)
def test_in_training_with_a_skipped_step_and_a_resume_at_the_last_batch(options, loops):
    median = metrics.SetMetric(
        lambda output, y: {"score": output[:, 0]}, lambda score, weights: np.median(score), True
    )
    trainer = engine({"f1": metrics.f1(), "median": median}, nonfinite="skip", **options)
    batches, saved = cut(LOGITS, LABELS, size=2), []
    batches[1] = np.full((2, 5), np.nan, "f4"), LABELS[:2]
    trainer.on("start", lambda run: saved and run.restore(*saved))
    trainer.on("update", lambda run: run.step == 23 and run.stop())
    run = trainer.train(0.0, batches, **loops)
    saved += [run.state, json.loads(json.dumps(run.progress()))]
    (record,) = trainer.train(0.0, batches).history
    logits, labels = (np.delete(x, [2, 3], 0) for x in (LOGITS, LABELS))
    assert record["f1"] == pytest.approx(
        sklearn.f1_score(labels, logits.argmax(-1), average="macro")
    )
    assert record["median"] == pytest.approx(np.median(logits[:, 0]))


def test_a_loss_function_reports_one_and_hooks_watch_it():
    def loss(w, batch):
        logits, labels = batch["x"] * w, batch["y"]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), {"perplexity": metrics.perplexity()(logits, labels, labels > 0)}

    batches = [{"x": x, "y": y} for x, y in cut(LOGITS, LABELS)]
    hooks = [oj.hooks.KeepBest("valid_perplexity")]
    run = oj.Engine(loss, oj.sgd(0.1), hooks=hooks).train(2.0, batches, epochs=2, valid=batches)
    scores = special.log_softmax(LOGITS * float(run.best_params), -1)[np.arange(46), LABELS]
    assert run.best_epoch == 2
    assert run.history[1]["valid_perplexity"] == pytest.approx(np.exp(-scores[LABELS > 0].mean()))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="average must be one of"):
        metrics.f1("mean")
    with pytest.raises(ValueError, match="'binary' needs two labels, but there are 5"):
        engine({"f1": metrics.f1("binary")}).evaluate(0.0, [(LOGITS, LABELS)])
    with pytest.raises(ValueError, match="f1 is a list"):
        engine({"f1": metrics.f1(None)}, hooks=[oj.hooks.KeepBest("f1")]).train(
            0.0, [(LOGITS, LABELS)]
        )
