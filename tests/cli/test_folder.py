"""A run folder loses no model, and its figures are those of the model that it holds."""

import json
import shutil
import signal

import pytest

from optim_jax.checkpoint.store import Store
from optim_jax.text import Classifier
from optim_jax.text.runs.folder import read_manifest
from tests.commands import AS_TRAINED, at_batch, contents
from tests.helpers import assert_close

DIVERGES = "--optimizer sgd --schedule constant --learning-rate 1e30".split()


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.slow
def test_paths_may_start_with_a_tilde_and_have_any_name(cli, tiny, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    shutil.copytree(data.parent, tmp_path / "home")
    name = "Project [2026]/back\\slash/br[1]"
    assert cli(*tiny, *AS_TRAINED, "--train=~/train.csv", f"--out=~/{name}").status == 0
    assert cli("evaluate", f"~/{name}", "--test=~/train.csv").status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert (tmp_path / "home" / name / "summary.json").exists()


@pytest.mark.parametrize("command", ["train", "compare"])
def test_a_bucket_is_refused(refused, tiny, command):
    assert "gs://bucket/run is a remote" in refused(command, *tiny[1:], "--out", "gs://bucket/run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [[], ["--nonfinite", "skip"], ["--checkpoint-every", 1], ["--valid-fraction", 0]]
)
def test_an_overwrite_that_diverges_fails_and_leaves_the_old_run(cli, data, folder, more):
    before = contents(folder)
    arguments = "--train", data, "--init-from", folder, "--out", folder, "--overwrite"
    status, _, err = cli("train", *arguments, "--batch-size", 8, "--l2", 1, *DIVERGES, *more)
    assert (status, "lower --learning-rate" in err) == (1, True), err
    kept = folder / "replaced-run" if (folder / "replaced-run").exists() else folder
    assert contents(kept).items() >= {k: v for k, v in before.items() if k != ".lock"}.items()
    assert cli("predict", folder, stdin=b"a spy").status == 0


@pytest.mark.slow
def test_a_run_that_diverges_under_skip_fails_and_leaves_no_model(cli, tiny, tmp_path):
    options = "--epochs 2 --l2 1 --nonfinite skip".split()
    status, _, err = cli(*tiny, *DIVERGES, *options, "--out", tmp_path)
    assert (status, "the run has diverged" in err) == (1, True), err
    assert "has no trained model" in cli("predict", tmp_path).err


@pytest.mark.slow
@pytest.mark.parametrize("first", ["--keep-best", "--no-keep-best"])
def test_the_reported_accuracy_is_the_saved_models(cli, tiny, data, tmp_path, first):
    """The validation rows have their labels swapped, so the first epochs score best."""
    swapped = tmp_path / "valid.csv"
    swapped.write_text(data.read_text().replace(",NA", ",007"))
    options = *tiny, "--learning-rate", 0.01, "--valid", swapped, "--out"
    assert cli(*options, tmp_path / "begun", "--epochs", 1, first).status == 0
    for then in ("--keep-best", "--no-keep-best"):
        run = shutil.copytree(tmp_path / "begun", tmp_path / then)
        status, out, _ = cli(*options, run, "--epochs", 6, then, "--resume")
        scored = json.loads(cli("evaluate", run, "--test", swapped, "--json").out)
        assert summary(run)["valid_accuracy"] == pytest.approx(scored["accuracy"])
        assert f"Validation accuracy: {scored['accuracy']:.2%}" in out
        history = Store(run / "checkpoints").load().data["history"]
        accuracies = [record["valid_accuracy"] for record in history]
        expected = max(accuracies) if then == "--keep-best" else accuracies[-1]
        assert (status, scored["accuracy"]) == (0, pytest.approx(expected))


@pytest.mark.slow
def test_an_interrupted_extension_is_used_with_a_warning(cli, folder):
    described = (folder / "summary.json").read_bytes()
    with at_batch(5, lambda batch: signal.raise_signal(signal.SIGTERM)):
        assert cli("train", "--out", folder, "--resume", "--epochs", 20).status == 143
    assert not (folder / "summary.json").exists()
    (folder / "summary.json").write_bytes(described)  # as formats 1 and 2 left it
    assert "is unfinished" in cli("predict", folder, stdin=b"a spy").err
    latest = Store(folder / "checkpoints").load().arrays["state/params/output/bias"]
    assert_close(Classifier.load(folder).params["output"]["bias"], latest)


@pytest.mark.slow
def test_sizes_that_another_model_sets_are_refused_or_else_recorded(cli, data, folder, tmp_path):
    arguments = "train", "--train", data, "--init-from", folder, "--out", tmp_path / "new"
    for size in (64, 1000):
        assert f"--filters is {size}, but the model in" in cli(*arguments, "--filters", size).err
    assert "--filters is 64, but" in cli("compare", *arguments[1:], "--filters", 64).err
    assert not (tmp_path / "new").exists()
    assert cli(*arguments, "--hidden", 16).status == 0
    assert json.loads((tmp_path / "new/run.json").read_text())["settings"]["filters"] == 16


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--overwrite", "--resume"])
def test_a_truncated_record_is_no_dead_end(cli, tiny, folder, option):
    whole, record = read_manifest(folder), (folder / "run.json").read_bytes()
    for kept in (0, 5, 100):
        (folder / "run.json").write_bytes(record[:kept])
        with pytest.warns(UserWarning, match="the last checkpoint has a copy"):
            assert read_manifest(folder) == whole
    status, _, err = cli(*tiny, *AS_TRAINED, "--out", folder, option)
    assert status == 0, err
    assert json.loads((folder / "run.json").read_text())["settings"]["epochs"] == 8


def test_someone_elses_record_is_never_overwritten(cli, tiny, tmp_path):
    (tmp_path / "run.json").write_text('{"mine": 1}')
    assert "not written by optim-jax" in cli(*tiny, "--out", tmp_path, "--overwrite").err


@pytest.mark.slow
def test_a_damaged_model_names_the_way_out_and_that_works(cli, folder):
    before = cli("predict", folder, stdin=b"a spy").out
    shutil.rmtree(folder / "model/1/arrays")
    assert f"--out {folder} --resume" in cli("predict", folder).err
    assert cli("train", "--out", folder, "--resume").status == 0
    assert cli("predict", folder, stdin=b"a spy").out == before
