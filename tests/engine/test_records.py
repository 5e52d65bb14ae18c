"""Runs that are counted in steps, records within an epoch, and what hooks keep."""

import itertools
import json

import numpy as np
import pytest

import optim_jax as oj
from optim_jax._json import decode, encode

BATCHES = list(np.arange(1, 11, dtype="f4"))


def engine(*hooks):
    """The loss of a batch is its value plus the weight, which falls by 1 with each step."""
    return oj.Engine(lambda w, x: w + x, oj.sgd(1.0), hooks=hooks)


PLAIN = engine()


def places(run):
    return [(x["step"], "valid_loss" in x) for x in run.history]


def test_validation_and_logging_follow_the_steps(tmp_path, capsys):
    trainer, ends = engine(oj.hooks.JsonLines(tmp_path / "log"), oj.hooks.Progress()), []
    trainer.on("end_epoch", lambda run: ends.append(run.step))
    run = trainer.train(0.0, BATCHES, epochs=2, valid=BATCHES[:1], valid_every=8, log_every=5)
    assert places(run) == [(5, False), (8, True), (10, False), (15, False), (16, True), (20, True)]
    assert [x["loss"] for x in run.history] == [1, 1, 1, -9, -9, -9]
    assert [x["examples"] for x in run.history] == [5, 3, 2, 5, 1, 4]
    assert ends == [10, 20]
    assert list(map(json.loads, (tmp_path / "log").read_text().splitlines())) == run.history
    assert "epoch 1/2  step 8  loss 1.000  valid_loss -7.000" in capsys.readouterr().out


@pytest.mark.parametrize("loops", [None, 3])
def test_a_small_models_loops_end_at_each_record(loops):
    run = PLAIN.train(0.0, BATCHES * 10, steps=90, log_every=40, steps_per_call=loops)
    assert [(x["step"], x["examples"]) for x in run.history] == [(40, 40), (80, 40), (90, 10)]


def test_steps_need_no_epochs():
    run = PLAIN.train(0.0, BATCHES, steps=25, valid=BATCHES)
    assert places(run) == [(10, True), (20, True), (25, True)]
    assert (run.state.params, run.stopped) == (-25, None)
    assert places(PLAIN.train(0.0, BATCHES, steps=25, epochs=1)) == [(10, False)]
    with pytest.raises(ValueError, match="steps=25, but the state has finished 25"):
        PLAIN.train(run.state, BATCHES, steps=25)


def test_an_endless_iterator_loses_no_batch_between_calls():
    stream = map(np.float32, itertools.count(1))
    first = PLAIN.train(0.0, stream, steps=4)
    assert PLAIN.train(first.state, stream, steps=7).history[0]["loss"] == 1
    assert next(stream) == 8


def test_an_epoch_of_unknown_length_that_ends_at_a_record_is_validated():
    run = PLAIN.train(0.0, iter(BATCHES), valid=BATCHES, log_every=5)
    assert places(run) == [(5, False), (10, False), (10, True)]


def test_hooks_watch_the_validations_and_a_resume_changes_nothing(tmp_path):
    def train(folder, steps, stop_at=None):
        hooks = [
            oj.hooks.Checkpoint(tmp_path / folder, resume=True),
            oj.hooks.KeepBest(mode="max"),
            oj.hooks.EarlyStopping(mode="max", patience=4),
            oj.hooks.ReduceLROnPlateau(mode="max", factor=0.5, patience=1),
        ]
        trainer = engine(*hooks)
        trainer.on("update", lambda run: run.step == stop_at and run.stop())
        return trainer.train(0.0, BATCHES, steps=steps, valid=BATCHES, valid_every=3)

    train("broken", 50, stop_at=6)  # before that step's validation
    train("broken", 8)  # whose last validation must not count
    run = train("broken", 50)
    assert [step for step, validated in places(run) if validated] == [3, 6, 8, 9, 12, 15]
    assert (run.best_step, run.best_params, run.state.params) == (3, -3, -12)
    assert run.stopped == "valid_loss has not improved for 4 records"


def test_a_misspelt_metric_is_named_without_any_epochs_end():
    with pytest.raises(ValueError, match="no metric 'valid_los'"):
        engine(oj.hooks.KeepBest("valid_los", mode="min")).train(
            0.0, BATCHES, steps=5, valid=BATCHES, valid_every=2
        )


def test_hook_state_comes_back_as_it_was():
    kept = {"a": (1, [2.5, None]), 3: b"\xff", "best": -np.inf, "array": np.eye(2, dtype="f2")}
    again = decode(json.loads(json.dumps(encode(kept))))
    np.testing.assert_equal(again, kept)
    assert (type(again["a"]), again["array"].dtype) == (tuple, np.float16)
    run = PLAIN.train(0.0, BATCHES)
    run.hook_state["mine"] = object()
    with pytest.raises(oj.CheckpointError, match="hook_state cannot be saved"):
        run.progress()
