import json
import signal
from pathlib import Path

import pytest

from optim_jax import text
from optim_jax.text.runs.presets import optimizer_of
from optim_jax.text.runs.settings import Settings
from tests.commands import at_batch


@pytest.fixture
def command(tiny):
    return ["compare", *tiny[1:]]


@pytest.mark.slow
def test_the_command_ranks_marks_draws_and_agrees_with_train(cli, command, tiny, data, tmp_path):
    grid = "--optimizers adam,sgd --learning-rates 0.03, 1e38 --seeds 2 --seed 5".split()
    status, out, err = cli(*command, *grid, "--test", data, "--out", tmp_path / "c")
    assert status == 0, err
    lines = out.splitlines()
    assert lines[1].split()[:3] == ["1", "adam", "0.03"]
    assert [line.split()[0] for line in lines[1:5]] == ["1", "2", "-", "-"]
    assert out.count("diverged in 2 of 2") == 2
    assert "Test accuracy of the first, adam 0.03" in out
    assert (tmp_path / "c/comparison.png").read_bytes().startswith(b"\x89PNG")
    assert "add --overwrite" in cli(*command, "--out", tmp_path / "c").err

    same = "--learning-rate 0.03 --seed 5 --epochs 3".split()
    assert cli(*tiny, *same, "--out", tmp_path / "t").status == 0
    trained = map(json.loads, (tmp_path / "t/metrics.jsonl").read_text().splitlines())
    first, second = json.loads((tmp_path / "c/comparison.json").read_text())["rows"][0]["trials"]
    losses = [[x["valid_loss"] for x in run] for run in (first["history"], trained)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert first["history"][0]["loss"] != second["history"][0]["loss"]


@pytest.mark.slow
def test_from_python_with_multiples_of_the_default_rate_and_the_best_preset(data):
    sizes = {"filters": 8, "hidden": 8, "members": 2, "preset": "best", "epochs": 1}
    found = text.compare("Adam", rate_factors=[1, 2], seeds=1, train=data, **sizes)
    assert sorted(row.learning_rate for row in found.rows) == [0.004, 0.008]
    assert found.rows[0].trials[0].history[0]["valid_examples"] == 12


@pytest.mark.slow
def test_an_interrupted_comparison_keeps_its_finished_runs(cli, command, tmp_path):
    options = "--optimizers adam sgd --seeds 1 --epochs 2 --out".split()
    with at_batch(14 + 28 + 5, lambda batch: signal.raise_signal(signal.SIGINT)):
        status, out, err = cli(*command, *options, tmp_path)
    assert (status, "unfinished" in err, "adam" in out) == (130, True, True)
    saved = json.loads((tmp_path / "comparison.json").read_text())
    assert (saved["finished"], [row["optimizer"] for row in saved["rows"]]) == (False, ["adam"])


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="even root cannot write in /proc")
@pytest.mark.parametrize("options", [["--out", "/proc"], []])
def test_a_folder_that_cannot_be_written_is_refused_first(cli, command, monkeypatch, options):
    monkeypatch.chdir("/proc")
    status, out, err = cli(*command, "--seeds", 1, "--epochs", 1, *options)
    assert (status, out, len(err.splitlines())) == (1, "", 1)


def test_an_option_goes_to_the_optimizers_that_have_it():
    settings = Settings().changed(momentum=0.5, set=["b1=0.8"])
    adam, sgd = (x.options for x in optimizer_of(settings).each_of(["adam", "sgd"]).values())
    assert (adam.momentum, adam.set, sgd.momentum, sgd.set) == (None, ("b1=0.8",), 0.5, ())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--optimizers adma", "'adma' is unknown"),
        ("--optimizers downpour", "needs many workers"),
        ("--optimizers adam adagrad --momentum 0.9", "none of adam, adagrad has momentum"),
        ("--learning-rates fast", "takes numbers"),
        ("--learning-rates 0,001", "takes a decimal point"),
        ("--learning-rates 0.1 --rate-factors 2", "not both"),
        ("--rate-factors -1", "rate_factors must be"),
        ("--seeds 0", "seeds must be"),
        ("--valid-fraction 0", "no validation rows"),
        ("--patience 2", "--patience"),
    ],
)
def test_a_mistake_gives_a_message_and_leaves_no_folder(refused, command, options, message):
    assert message in refused(*command, *options.split())
