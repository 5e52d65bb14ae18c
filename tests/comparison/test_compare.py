import io
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_jax as oj
from tests.helpers import assert_close

X = np.random.default_rng(0).normal(size=(40, 8, 3)).astype("f4")
BATCHES = [(x, (x.sum(1) > 0).astype(int)) for x in X]
OPTIONS = {
    "criterion": optax.softmax_cross_entropy_with_integer_labels,
    "metrics": {"accuracy": oj.metrics.accuracy},
    "l2": 1e-3,
}
OPTIMIZERS = {"msgd": lambda rate: oj.msgd(rate, 0.9), "$Optax": optax.adam}


def model(w, x, key, training):
    return (x * jax.random.bernoulli(key, 0.8, x.shape) if training else x) @ w


def init(seed):
    return np.random.default_rng(seed).normal(size=(3, 2)).astype("f4")


def compared(vectorize):
    return oj.compare(
        model,
        OPTIMIZERS,
        init,
        BATCHES[:35],
        learning_rates={"msgd": [1e-3, 1e38, 0.1], "$Optax": [0.03]},
        seeds=[4, 7],
        epochs=2,
        valid=BATCHES[35:],
        test=BATCHES[:1],
        vectorize=vectorize,
        **OPTIONS,
    )


@pytest.fixture(scope="module", params=[True, pytest.param(False, marks=pytest.mark.slow)])
def found(request):
    return compared(request.param)


def test_each_run_is_the_one_that_the_engine_makes_alone(found):
    row = next(row for row in found.rows if (row.optimizer, row.learning_rate) == ("msgd", 0.1))
    engine = oj.Engine(model, oj.msgd(0.1, 0.9), **OPTIONS)
    for trial, seed in zip(row.trials, [4, 7], strict=True):
        run = engine.train(init(seed), BATCHES[:35], epochs=2, valid=BATCHES[35:], seed=seed)
        for name in ("step", "examples", "loss", "accuracy", "valid_loss", "valid_accuracy"):
            assert_close(*([x[name] for x in each.history] for each in (trial, run)), 1e-5)
        expected = engine.evaluate(run.state, BATCHES[:1])["loss"]
        assert trial.test["test_loss"] == pytest.approx(expected, rel=1e-4)


def test_the_table_ranks_by_validation_and_marks_what_diverged(found):
    *sound, broken = found.rows
    assert found.metric == "valid_accuracy"
    assert sound[0].mean >= sound[1].mean > sound[2].mean
    scores = [trial.history[-1]["valid_accuracy"] for trial in sound[2].trials]
    assert (sound[2].mean, sound[2].std) == (statistics.fmean(scores), statistics.stdev(scores))
    assert (broken.learning_rate, broken.diverged, np.isnan(broken.mean)) == (1e38, 2, True)
    lines = str(found).splitlines()
    assert lines[3].split()[:5] == [
        "3",
        "msgd",
        "0.001",
        f"{sound[2].mean:.2%}",
        f"{sound[2].std:.2%}",
    ]
    assert "diverged in 2 of 2: step" in lines[4]


def test_the_picture_has_loss_and_accuracy_against_steps_and_time(found):
    figure = found.plot()
    figure.savefig(io.BytesIO())
    assert [len(axes.lines) for axes in figure.axes] == [3] * 4
    steps, seconds = (axes.lines[0] for axes in figure.axes[2:])
    assert steps.get_xdata().tolist() == [35, 70]
    assert 0 < seconds.get_xdata()[0] < seconds.get_xdata()[1]
    assert seconds.get_ydata()[-1] == pytest.approx(found.rows[0].mean)
    assert figure.legends[0].get_texts()[-1].get_text() == "msgd 1e+38 (2 diverged)"


def bowl(w, x):
    return jnp.sum((w - x) ** 2) / 2


def test_descent_on_a_parabola_is_marked_from_its_stability_bound_on():
    """A step multiplies the distance by 1 - rate, so the loss grows, finite, past a rate of 2."""
    found = oj.compare(
        bowl, {"sgd": oj.sgd}, 1.0, [0.0] * 20, learning_rates=np.array([2.1, 1.9, 0.5]), seeds=1
    )
    assert [(row.learning_rate, row.diverged) for row in found.rows] == [
        (0.5, 0),
        (1.9, 0),
        (2.1, 1),
    ]
    assert found.rows[1].mean == pytest.approx(np.mean(0.81 ** np.arange(20)) / 2, rel=1e-5)
    assert "the loss rose from 0.5" in str(found)


@pytest.mark.parametrize("vectorize", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_steps_are_updates_and_no_batch_is_dropped(vectorize):
    options = {"learning_rates": [1, 2], "seeds": 1, "epochs": 2, "vectorize": vectorize}
    options |= {"accumulate": 2, "valid": [1.0]}
    found = oj.compare(lambda w, x: w * x, {"sgd": oj.sgd}, 0.0, [1.0, 3.0, 5.0], **options)
    history = found.rows[0].trials[0].history
    assert [(x["step"], x["valid_loss"]) for x in history] == [(2, -14), (4, -28)]


@pytest.mark.slow
@pytest.mark.parametrize("vectorize", [True, False])
def test_every_named_optimizer_takes_a_traced_rate(vectorize):
    rates, optimizers = [0.1, 0.2], oj.registry.OPTIMIZERS
    found = oj.compare(
        bowl,
        optimizers,
        np.ones((1, 2)),
        [0.0] * 3,
        learning_rates=rates,
        seeds=1,
        vectorize=vectorize,
    )
    assert len(found.rows) == 2 * len(optimizers)
    for row in found.rows:
        if row.learning_rate == 0.2:
            run = oj.Engine(bowl, optimizers[row.optimizer](0.2)).train(np.ones((1, 2)), [0.0] * 3)
            assert row.mean == pytest.approx(run.history[-1]["loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizers": {"adam": oj.adam()}}, "functions of the rate"),
        ({"optimizers": {}}, "no optimizer"),
        ({"learning_rates": []}, "needs a list of rates"),
        ({"learning_rates": 0.1}, "needs a list of rates"),
        ({"learning_rates": [-1]}, "learning_rates must be"),
        ({"learning_rates": {"adam": [1]}}, "only one of"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": 10**9}, "the limit is"),
        ({"batches": iter([0.0])}, "used up by one run"),
        ({"metric": "valid_loss"}, "no metric 'valid_loss'"),
        ({"workers": 2}, "one worker"),
    ],
)
def test_bad_arguments_are_named(change, message):
    usual = {"optimizers": {"sgd": oj.sgd}, "init": 1.0, "batches": [0.0], "learning_rates": [1]}
    with pytest.raises((TypeError, ValueError), match=message):
        oj.compare(bowl, **usual | change)


def test_an_interruption_carries_the_runs_that_had_finished():
    epochs = []

    def batches(epoch):
        epochs.append(epoch)
        if len(epochs) == 3:  # after the trial and the first run
            raise KeyboardInterrupt
        return [1.0]

    options = {"learning_rates": [0.1, 0.2], "seeds": 1, "vectorize": False}
    with pytest.raises(KeyboardInterrupt) as caught:
        oj.compare(lambda w, x: (w - x) ** 2, {"sgd": oj.sgd}, 0.0, batches, **options)
    assert [row.learning_rate for row in caught.value.comparison.rows] == [0.1]


def test_all_runs_see_the_same_batches_of_a_source_that_shuffles():
    def batches(epoch):
        return list(np.random.permutation(9).astype("f4"))

    options = {"learning_rates": [0.5], "seeds": 3, "epochs": 2, "vectorize": False}
    [row] = oj.compare(bowl, {"sgd": oj.sgd}, 0.0, batches, **options).rows
    assert len({trial.history[-1]["loss"] for trial in row.trials}) == 1
