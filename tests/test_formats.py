"""What earlier releases stored still opens, whole. Never regenerate a fixture: add the next."""

import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import optim_jax as oj
from optim_jax.checkpoint.store import Store
from optim_jax.cli import main
from optim_jax.text import Classifier
from tests.helpers import assert_close

FIXTURES = Path(__file__).parent / "fixtures"


def expected(run):
    name = "expected.json" if run.name == "run" else f"{run.name}.json"
    return json.loads((run.parent / name).read_text("utf-8"))


def assert_predicts_as(original, folder, tolerance):
    classifier, recorded = Classifier.load(folder), expected(original)
    assert classifier.labels == recorded["labels"]
    probabilities = classifier.probabilities(recorded["texts"])
    np.testing.assert_allclose(probabilities, recorded["probabilities"], atol=tolerance)


# format-4/encoder is fine-tuned, with several labels.
RUNS = ["format-1/run", "format-2/ensemble", "format-4/encoder", "format-5/run", "format-6/run"]
# These were saved in the middle of an accumulation, with updates that straddled the epochs.
# format-2/workers had a name with [brackets], and the server's defaults of that release.
STRADDLING = ["format-2/workers", "format-3/run", "format-4/run"]


@pytest.mark.parametrize("name", [*RUNS, *STRADDLING, "format-2/ray"])
def test_a_stored_model_predicts_as_it_did(name):
    assert_predicts_as(FIXTURES / name, FIXTURES / name, 1e-5)


def test_a_stored_model_declines_as_it_did():
    run = FIXTURES / "format-6/run"
    percentiles = Classifier.load(run).percentiles(expected(run)["texts"])
    assert percentiles.tolist() == expected(run)["percentiles"]


def resume(run, tmp_path, *options):
    folder = shutil.copytree(run, tmp_path / "run")
    for save in folder.glob("model/[0-9]*"):  # an encoder beside them stays
        shutil.rmtree(save)
    assert (
        main(["train", "--out", str(folder), "--train", str(run.parent / "train.tsv"), *options])
        == 0
    )
    return folder


@pytest.mark.parametrize(
    "name", [RUNS[0], *(pytest.param(x, marks=pytest.mark.slow) for x in RUNS[1:])]
)
def test_a_stored_run_resumes_in_mid_epoch_to_the_same_end(name, tmp_path):
    folder = resume(FIXTURES / name, tmp_path, "--from-checkpoint", "1")
    assert_predicts_as(FIXTURES / name, folder, 1e-4)
    ours, theirs = (Store(run / "checkpoints").load().arrays for run in (folder, FIXTURES / name))
    assert_close(ours, theirs, 1e-4)
    assert len(records(folder)) == 4


def records(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("name", STRADDLING)
def test_a_run_whose_updates_straddled_epochs_goes_on_with_every_batch(name, tmp_path, capsys):
    """It stood at the first of epoch 3's three batches, and takes two to an update."""
    folder = resume(FIXTURES / name, tmp_path, "--from-checkpoint", "1")
    assert "step 7 is step 3 now" in capsys.readouterr().err
    ours, theirs = records(folder), records(FIXTURES / name)
    assert [(x["step"], x["examples"]) for x in ours] == [(1, 12), (3, 12), (5, 12), (7, 12)]
    assert [x["loss"] for x in ours[:2]] == [x["loss"] for x in theirs[:2]]
    # Only the last batch of that epoch follows an update, whose schedule is two steps longer now.
    for figure in ("loss", "grad_norm"):
        assert ours[2][figure] == pytest.approx(theirs[2][figure], abs=2e-3)
    assert Classifier.load(folder).labels == expected(FIXTURES / name)["labels"]


@pytest.mark.ray
def test_a_stored_run_on_ray_resumes_in_mid_epoch_to_the_same_end(address, tmp_path):
    """It has one worker, and so only one order of events."""
    run = FIXTURES / "format-2/ray"
    folder = resume(run, tmp_path, "--from-checkpoint", "1", "--ray-address", address)
    assert_close(*(Store(x / "checkpoints").load().arrays for x in (folder, run)), 1e-4)


def train_with_every_option(folder, stop_at=None):
    """What wrote the fixtures named engine, with ``stop_at=5``."""
    hooks = [
        oj.hooks.Checkpoint(folder, resume=True),
        oj.hooks.ReduceLROnPlateau("loss", "max", factor=0.5, patience=1),
    ]
    engine = oj.Engine(
        lambda w, x: w * x,
        oj.sgd(0.1),
        criterion=lambda output, y: (output - y) ** 2,
        metrics={"f1": oj.metrics.f1(), "auc": oj.metrics.roc_auc()},
        average=oj.EMA(0.5),
        loss_scale=oj.LossScale(growth_interval=3),
        hooks=hooks,
    )
    engine.on("update", lambda run: run.step == stop_at and run.stop())
    batches = [(np.float32([1, -1, x]), np.int32([1, 0, 0])) for x in (0.5, 2)]
    return engine.train(0.0, batches, epochs=4)


@pytest.mark.parametrize("format", [4, 6])
def test_an_engines_checkpoint_with_every_option_resumes_to_the_same_end(format, tmp_path):
    resumed = train_with_every_option(
        shutil.copytree(FIXTURES / f"format-{format}/engine", tmp_path / "old")
    )
    unbroken = train_with_every_option(tmp_path / "new")
    assert_close(resumed.state, unbroken.state, 1e-6)
    assert_close(*([[x["f1"], x["auc"]] for x in run.history] for run in (resumed, unbroken)), 1e-6)
    assert resumed.history[-1]["learning_rate"] == pytest.approx(0.05)


def train_accumulating(folder, stop_at=None):
    """What wrote the fixtures named accumulating, with ``stop_at=9``: two batches wait there."""

    def loss(w, x, key):
        return (w * jax.random.uniform(key) - x) ** 2

    hooks = [oj.hooks.Checkpoint(folder, resume=True)]
    engine = oj.Engine(loss, oj.adam(0.1), accumulate=3, noise=0.1, hooks=hooks)
    count = itertools.count(1)
    engine.on("sample", lambda run: next(count) == stop_at and run.stop())
    return engine.train(0.0, list(np.arange(6, dtype="f4")), epochs=3)


@pytest.mark.parametrize("format", [4, 5])
def test_a_checkpoint_from_mid_accumulation_resumes_to_the_same_end(format, tmp_path):
    stored = shutil.copytree(FIXTURES / f"format-{format}/accumulating", tmp_path / "old")
    resumed, unbroken = train_accumulating(stored), train_accumulating(tmp_path / "new")
    assert_close(resumed.state, unbroken.state, 1e-6)
    assert [x["step"] for x in resumed.history] == [2, 4, 6]
