import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from tests.helpers import assert_close

HOST = ["start", "start_epoch", "sample", "update", "end_epoch", "end"]
TRACED = ["forward", "forward_criterion", "backward_criterion", "backward"]
BATCH = np.array([1.0, 2.0], "f4"), np.array([3.0, 6.0], "f4")


def regression(rate=0.1, **options):
    return oj.Engine(lambda w, x: w * x, oj.sgd(rate), criterion=optax.l2_loss, **options)


def summing(**options):
    """Each step takes its batch off the weight."""
    return oj.Engine(lambda w, x: w * x, oj.sgd(1.0), **options)


def test_all_ten_hooks_fire_in_torchnets_order():
    engine, seen = regression(), []
    for event in HOST:
        engine.on(event, lambda run, event=event: seen.append((event, run.training)))
    for event in TRACED:
        engine.trace(event, lambda trace, event=event: seen.append((event, trace.training)))
    with jax.disable_jit():  # so that the traced hooks' Python runs at every step
        engine.train(0.0, [BATCH] * 2, epochs=2, valid=[BATCH])
    step = [(event, True) for event in ["sample", *TRACED, "update"]]
    evaluation = [(event, False) for event in ["start", "sample", *TRACED[:2], "end"]]
    epoch = [("start_epoch", True), *step, *step, *evaluation, ("end_epoch", True)]
    assert seen == [("start", True), *epoch, *epoch, ("end", True)]


def test_traced_hooks_see_the_inner_values_and_are_traced_once():
    engine, traces = regression(0.0), []
    engine.trace("forward", lambda t: traces.append(1) or {"output": t.output, "at": t.step})
    engine.trace("forward_criterion", lambda t: {"twice": 2 * t.loss})
    engine.trace("backward_criterion", lambda t: {"output_grad": t.output_grad})
    engine.trace("backward", lambda t: {"grad": t.grads})
    record = engine.train(1.0, [BATCH] * 3).history[0]
    assert len(traces) == 1
    expected = {"output": [1, 2], "at": 2, "twice": 10, "output_grad": [-1, -2], "grad": -5}
    assert {name: record[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("event", "hook", "gradient"),
    [
        ("forward", lambda t: oj.Replace(2 * t.output), -5),
        ("forward_criterion", lambda t: oj.Replace(t.loss + 3 * t.params), -2),
        ("backward_criterion", lambda t: oj.Replace(jnp.sign(t.output_grad)), -3),
        ("backward", lambda t: oj.Replace(t.grads / 5, {"note": 1.0}), -1),
    ],
)
def test_traced_hooks_can_replace_their_value(event, hook, gradient):
    engine = regression(1.0, traced_hooks={event: [hook]})
    assert engine.train(1.0, [BATCH]).state.params == 1 - gradient


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda e: e.on("end_epok"), "did you mean 'end_epoch'"),
        (lambda e: e.on("backward"), r"engine.trace\('backward'\)"),
        (lambda e: e.trace("update"), r"engine.on\('update'\)"),
        (lambda e: e.on("update", every=0), "every"),
        (lambda e: e.on("end", every=2), "happens once"),
        (lambda e: e.trace("backward", lambda t: t.grads), "Replace"),
        (lambda e: e.trace("backward", lambda t: oj.Replace(jnp.ones(3))), "shape"),
        (lambda e: e.train(0.0, iter([BATCH]), epochs=2), "epoch 2 has no batches"),
        (lambda e: e.train(0.0, iter([BATCH]), batches_per_epoch=2), "ran out"),
        (lambda e: e.train(e.train(0.0, [BATCH]).state, [BATCH]), "finished 1 already"),
        (lambda e: e.evaluate(0.0, []), "nothing to evaluate"),
        (lambda e: oj.hooks.KeepBest("score"), "mode"),
        (lambda e: oj.hooks.EarlyStopping().attach(e), "no metric 'valid_loss'"),
    ],
)
def test_mistakes_are_named(register, message):
    engine = regression()
    with pytest.raises((ValueError, TypeError), match=message):  # noqa: PT012
        register(engine)
        engine.train(0.0, [BATCH])


def test_every_order_and_training_choose_when_hooks_run():
    engine, seen = summing(), []
    engine.on("update", lambda run: seen.append(run.step), every=4)
    engine.on("update", lambda run: seen.append("first"), every=8, order=-1)
    engine.on("end_epoch", lambda run: seen.append(f"epoch {run.epoch}"), every=2)
    engine.on("start", lambda run: seen.append("valid"), training=False)
    engine.train(0.0, [1.0] * 3, epochs=3, valid=[1.0])
    assert seen == ["valid", 4, "valid", "epoch 2", "first", 8, "valid"]


@pytest.mark.parametrize(
    ("source", "per_epoch", "total"),
    [
        (lambda: [1.0, 2.0], None, 9),
        (lambda: lambda epoch: (float(epoch) for _ in range(2)), None, 12),
        (lambda: itertools.count(1.0), 2, 21),
        (lambda: [1.0, 10.0, 100.0, 1000.0], 2, 1122),
        (lambda: lambda epoch: itertools.repeat(float(epoch)), 4, 24),
    ],
)
def test_sources_of_batches(source, per_epoch, total):
    run = summing().train(0.0, source(), epochs=3, batches_per_epoch=per_epoch)
    assert run.state.params == -total


def test_a_stopped_run_carries_on_from_its_state_and_a_hook_can_swap_the_batch():
    engine = summing()
    engine.on("update", lambda run: run.step == 4 and run.stop("enough"))
    engine.on("sample", lambda run: setattr(run, "batch", 2 * run.batch))
    batches = [1.0, 10.0, 100.0]
    first = engine.train(0.0, batches, epochs=2)
    assert (first.stopped, first.epoch, len(first.history)) == ("enough", 2, 1)
    assert engine.train(first.state, batches, epochs=2).state.params == -444
    assert first.state.params == -224


def test_a_nan_in_the_last_batch_is_raised_and_a_skipped_one_spoils_no_mean():
    with pytest.raises(oj.NonFiniteError, match="step 2"):
        summing().train(1.0, [1.0, np.nan])
    record = summing(nonfinite="skip").train(2.0, [1.0, np.nan, 1.0]).history[0]
    assert (record["loss"], record["skipped"], record["examples"]) == (1.5, 1, 2)


def test_evaluation_uses_the_weights_without_look_ahead():
    engine = oj.Engine(lambda w, _: w**2, oj.msgd(0.25, momentum=0.5))
    assert engine.train(1.0, [None], valid=[None]).history[0]["valid_loss"] == 0.25


CLASSIFY = oj.Engine(
    lambda _, logits: logits,
    oj.sgd(0.0),
    criterion=optax.softmax_cross_entropy_with_integer_labels,
    metrics={
        "accuracy": oj.metrics.accuracy,
        "top2": oj.metrics.top_k_accuracy(2),
        "any": lambda x, y: oj.metrics.accuracy_any(x, jnp.stack([y, 0 * y, 0 * y - 1], -1)),
        "confusion": oj.metrics.confusion_matrix,
    },
)


@given(st.integers(0, 10_000), st.integers(1, 8))
def test_metrics_over_uneven_and_padded_batches_match_numpy(seed, real):
    rng = np.random.default_rng(seed)
    logits, labels = rng.normal(size=(16, 4)).astype("f4"), rng.integers(0, 4, 16)
    logits[8 + real :] = np.nan
    batches = [(logits[:3], labels[:3]), (logits[3:8], labels[3:8])]
    result = CLASSIFY.evaluate(0.0, [*batches, (logits[8:], labels[8:], np.arange(8) < real)])

    logits, labels = logits[: 8 + real], labels[: 8 + real]
    own, guess = logits[np.arange(len(labels)), labels], logits.argmax(1)
    confusion = np.zeros((4, 4), int)
    np.add.at(confusion, (labels, guess), 1)
    expected = {
        "loss": np.mean(np.log(np.exp(logits).sum(1)) - own),
        "accuracy": np.mean(guess == labels),
        "top2": np.mean((logits > own[:, None]).sum(1) < 2),
        "any": np.mean((guess == labels) | (guess == 0)),
        "confusion": confusion.tolist(),
        "examples": len(labels),
    }
    assert_close(result, expected, 1e-5)


def test_counts_stay_exact_past_float32s_range():
    batch = np.zeros(1, "f4"), np.zeros(1, "f4"), np.array([8191.0], "f4")
    assert regression().evaluate(0.0, [batch] * 3001)["examples"] == 8191 * 3001


def test_early_stopping_and_keep_best():
    hooks = [oj.hooks.EarlyStopping(patience=2), oj.hooks.KeepBest()]
    engine = oj.Engine(lambda w, x, training: w if training else abs(w - x), oj.sgd(1), hooks=hooks)
    run = engine.train(0.0, [0.0], epochs=20, valid=[-3.0])
    assert (run.epoch, run.best_params, run.state.params) == (5, -3, -5)
    assert "not improved for 2 epochs" in run.stopped


def test_json_lines_follow_the_run_and_are_not_overwritten(tmp_path):
    path = tmp_path / "logs" / "metrics.jsonl"
    engine = summing(hooks=[oj.hooks.JsonLines(path)])
    state = engine.train(0.0, [1.0], epochs=2, valid=[np.nan]).state
    for _ in range(2):
        engine.train(state, [1.0], epochs=3)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(r["epoch"], r["loss"]) for r in records] == [(1, 0), (2, -1), (3, -2)]
    assert records[0]["valid_loss"] is None
    with pytest.raises(FileExistsError):
        engine.train(0.0, [1.0])


@pytest.mark.slow
def test_tensorboard_logs(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    summing(hooks=[oj.hooks.TensorBoard(tmp_path)]).train(0.0, [1.0], epochs=2)
    data, losses = next(tmp_path.glob("events.*")).read_bytes(), []
    while data:  # a record is its length, a checksum, the event and another checksum
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        losses += [(event.step, v.simple_value) for v in event.summary.value if v.tag == "loss"]
    assert losses == [(1, 0.0), (2, -1.0)]


def test_progress_prints_results_and_draws_its_bar_on_standard_error(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    regression(0.0, hooks=[oj.hooks.Progress()]).train(1.0, [BATCH] * 3, epochs=2, valid=[BATCH])
    out, err = capsys.readouterr()
    assert out.splitlines()[1].startswith("epoch 2/2  loss 5.000  valid_loss 5.000  ")
    assert "3/3" in err


def test_several_steps_per_call_give_the_same_run():
    rng = np.random.default_rng(0)
    batches = [tuple(rng.normal(size=(2, size)).astype("f4")) for size in [4] * 9 + [3] * 3]
    batches[1][0][0] = np.nan
    engine, seen = regression(noise=0.1, nonfinite="skip"), []
    one = engine.train(0.0, batches)
    engine.on("update", lambda run: seen.append(run.step), every=3)
    several = engine.train(0.0, batches, steps_per_call=4)
    assert seen == [4, 8, 9, 12]
    assert_close(several.state, one.state, 1e-6)
    for name in ("loss", "examples", "skipped", "grad_norm"):
        assert several.history[0][name] == pytest.approx(one.history[0][name])
