"""A signal saves the run, and then has its usual effect."""

import contextlib
import signal

import pytest

import optim_jax as oj
from optim_jax.checkpoint.store import Store


@contextlib.contextmanager
def handled(number, handler):
    usual = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) == handler
    finally:
        signal.signal(number, usual)


def train(folders, number, events, event="update"):
    """Train for 5 steps, with a signal after the third or at the end."""
    engine = oj.Engine(lambda w, x: w * x, oj.sgd(1.0), hooks=map(oj.hooks.Checkpoint, folders))
    engine.on("start", lambda run: run.cleanup.callback(events.append, "cleanup"))
    engine.on("end", lambda run: events.append("published"), order=-1000)
    engine.on(event, lambda run: signal.raise_signal(number), every=3 if event == "update" else 1)
    return engine.train(0.0, [1.0] * 5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_ends_the_program_without_its_end_hooks(tmp_path, number, caplog):
    is_ctrl_c, events = number == signal.SIGINT, []
    folders = [tmp_path / "a", tmp_path / "b"] if is_ctrl_c else [tmp_path]
    with (
        handled(number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL),
        pytest.raises(KeyboardInterrupt if is_ctrl_c else SystemExit) as caught,
    ):
        train(folders, number, events)
    assert is_ctrl_c or caught.value.code == 128 + number
    assert events == ["cleanup"]
    assert {Store(folder).load().data["step"] for folder in folders} == {3}
    assert f"{number.name} stopped the training after step 3" in caplog.text


def test_the_programs_own_handler_is_called_after_the_save(tmp_path):
    events = []
    with handled(signal.SIGTERM, lambda *_: events.append(Store(tmp_path).numbers())):
        assert train([tmp_path], signal.SIGTERM, events).stopped == "SIGTERM"
    assert events == ["cleanup", [1]]


@pytest.mark.slow
def test_a_signal_during_the_end_hooks_is_not_lost(tmp_path):
    with handled(signal.SIGTERM, signal.SIG_DFL), pytest.raises(SystemExit, match="143"):
        train([tmp_path], signal.SIGTERM, [], "end")
    assert Store(tmp_path).load().data["step"] == 5


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_the_program_ignores_stops_nothing(tmp_path, number):
    with handled(number, signal.SIG_IGN):
        assert train([tmp_path], number, []).step == 5


def test_sigterm_ends_a_comparison_with_its_status_and_its_finished_runs():
    epochs = []

    def batches(epoch):
        epochs.append(epoch)
        if len(epochs) == 3:  # after the trial and the first run
            signal.raise_signal(signal.SIGTERM)
        return [1.0]

    options = {"learning_rates": [0.1, 0.2], "seeds": 1, "vectorize": False}
    with handled(signal.SIGTERM, signal.SIG_DFL), pytest.raises(SystemExit, match="143") as caught:
        oj.compare(lambda w, x: (w - x) ** 2, {"sgd": oj.sgd}, 0.0, batches, **options)
    assert [row.learning_rate for row in caught.value.comparison.rows] == [0.1]
