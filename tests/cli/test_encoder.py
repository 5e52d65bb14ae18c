"""``--encoder`` with the rest of the command."""

import json
import shutil
import signal
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from optim_jax.checkpoint.store import Store
from optim_jax.text import Classifier
from optim_jax.text.encoder import Encoder
from tests.commands import at_batch
from tests.encoders import tiny_bert
from tests.helpers import assert_close

TEXTS = ["my secret agent", "the salt is new", "a pear"]
LABELS = ["007", "NA", "[red]fruit"]
QUICK = "--epochs 8 --learning-rate 0.02 --members 2 --valid-fraction 0.1".split()


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.fixture(scope="module")
def run(cli, tiny, data, tmp_path_factory):
    """A run whose encoder has since been deleted, and how many texts each encoding had."""
    folder, sizes, usual = tmp_path_factory.mktemp("encoded"), [], Encoder.vectors

    def counted(encoder, corpus):
        sizes.append(len(corpus.starts) - 1)
        return usual(encoder, corpus)

    options = ["--encoder", tiny_bert(folder / "bert"), "--test", data, "--out", folder / "run"]
    with mock.patch.object(Encoder, "vectors", counted):
        status, _, err = cli(*tiny, *QUICK, *options)
    assert status == 0, err
    shutil.rmtree(folder / "bert")
    return folder / "run", sizes


def test_a_run_learns_and_its_folder_is_all_that_predict_needs(cli, run, data):
    assert summary_of(run[0])["test_accuracy"] > 0.95
    out = cli("predict", run[0], stdin="\n".join(TEXTS).encode()).out
    assert [line.split("\t")[0] for line in out.splitlines()] == LABELS
    report = json.loads(cli("evaluate", run[0], "--test", data, "--json").out)
    assert report["accuracy"] == summary_of(run[0])["test_accuracy"]


def test_texts_are_not_encoded_again_in_each_epoch(run):
    sample, training, validation, test, shown = run[1]
    assert (training, validation, test, shown) == (108, 12, 120, 5)
    assert sample <= 128


def test_a_prediction_does_not_depend_on_its_batch(run):
    classifier = Classifier.load(run[0])
    among = classifier.probabilities(["the new " * 30, "", *TEXTS])[2:]
    np.testing.assert_allclose(among, classifier.probabilities(TEXTS), atol=1e-3)


def test_checkpoints_do_not_repeat_a_frozen_encoder(run):
    paths = Store(run[0] / "checkpoints").load().arrays
    assert "state/params/conv/0/kernel" in paths
    assert not [path for path in paths if "blocks" in path or "table" in path]


@pytest.mark.frameworks
def test_neither_pytorch_nor_transformers_is_loaded(tiny, bert, tmp_path):
    code = "import sys; from optim_jax.cli import main; assert not main(sys.argv[1:]); "
    code += "assert not {'torch', 'transformers'} & set(sys.modules)"
    options = [*tiny, "--encoder", bert, "--epochs", "1", "--out", tmp_path]
    subprocess.run([sys.executable, "-c", code, *options], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "--fine-tune --multi-label --class-weight balanced"])
def test_a_stopped_run_goes_on_without_the_encoders_source(cli, tiny, run, tmp_path, more):
    options = [*tiny, *QUICK, *more.split(), "--encoder", tiny_bert(tmp_path / "bert"), "--out"]
    unbroken = tmp_path / "whole" if more else run[0]
    assert not more or cli(*options, unbroken).status == 0
    with at_batch(20, lambda _: signal.raise_signal(signal.SIGTERM)):
        assert cli(*options, tmp_path / "cut").status == 143
    shutil.rmtree(tmp_path / "bert")
    status, _, err = cli("predict", tmp_path / "cut", stdin=b"a spy\n")
    assert (status, "is unfinished" in err, "threshold is 0.5" in err) == (0, True, bool(more))
    assert cli("train", "--out", tmp_path / "cut", "--resume").status == 0
    whole, resumed = map(Classifier.load, (unbroken, tmp_path / "cut"))
    assert_close(resumed.params, whole.params, 0)
    assert resumed.thresholds == whole.thresholds


@pytest.mark.slow
def test_a_lost_encoder_is_loaded_again_only_if_it_is_the_same(cli, run, tmp_path):
    folder, source = shutil.copytree(run[0], tmp_path / "run"), run[0].parent / "bert"
    shutil.rmtree(next(folder.glob("model/encoder-*")))
    assert f"--out {folder} --resume" in cli("predict", folder).err
    tiny_bert(source, seed=1)
    assert "no longer the encoder" in cli("train", "--out", folder, "--resume").err
    tiny_bert(source)
    assert cli("train", "--out", folder, "--resume").status == 0
    shutil.rmtree(source)
    assert Classifier.load(folder).predict(TEXTS) == LABELS


@pytest.mark.slow
def test_fine_tuning_moves_the_encoder_and_a_later_run_starts_from_that(cli, tiny, run, tmp_path):
    options = ["--init-from", run[0], "--fine-tune", "--encoder-rate", 0.5, "--epochs", 2]
    assert cli(*tiny, *options, "--out", tmp_path).status == 0
    before, tuned = Classifier.load(run[0]), Classifier.load(tmp_path)
    assert_close(tuned.params["pretrained"], before.encoder.params, 0)
    assert_close(tuned.params["standardize"], before.params["standardize"], 0)
    moved = jax.tree.map(np.subtract, tuned.trained_encoder().params, before.encoder.params)
    assert np.abs(moved["blocks"][0]["query"]["kernel"]).max() > 1e-3

    # Frozen and at rate 0, the next run computes what the fine-tuned one does, in another way.
    options = ["--init-from", tmp_path, "--learning-rate", 0, "--epochs", 1, "--overwrite"]
    options.append("--no-fine-tune")
    assert cli(*tiny, *options, "--out", tmp_path).status == 0
    frozen = Classifier.load(tmp_path)
    assert "changes" not in frozen.params
    np.testing.assert_allclose(frozen.probabilities(TEXTS), tuned.probabilities(TEXTS), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--optimizer diloco --workers 2 --period 2 --bfloat16 --freeze project",
        "--fine-tune --workers 2 --period 2 --accumulate 2 --keep-best --members 1",
        "--fine-tune --bfloat16 --optimizer adamsingle --workers 2 --width 3 --members 1",
        "--preset best --optimizer lbfgs --learning-rate 1 --dropout 0",
    ],
)
def test_it_trains_with_the_other_options(cli, tiny, bert, data, tmp_path, options):
    more = [*options.split(), "--epochs", 25, "--test", data, "--encoder", bert, "--out", tmp_path]
    status, _, err = cli(*tiny, *QUICK, *more)
    assert status == 0, err
    assert summary_of(tmp_path)["test_accuracy"] > 0.8


@pytest.mark.slow
def test_compare_takes_an_encoder_and_several_labels(cli, tiny, bert, data, tmp_path):
    options = ["--encoder", bert, "--multi-label", "--seeds", 1, "--optimizers", "adam"]
    status, out, err = cli("compare", *tiny[1:], *options, "--test", data, "--out", tmp_path)
    assert status == 0, err
    assert "Test f1 of the first" in out
    assert json.loads((tmp_path / "comparison.json").read_text())["metric"] == "valid_f1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--fine-tune", "--fine-tune needs --encoder"),
        ("--encoder {} --encoder-rate 0.1", "--encoder-rate needs --fine-tune"),
        ("--encoder {} --lazy-embeddings", "--lazy-embeddings is for the model's own word vectors"),
        ("--encoder {} --subwords 10", "--subwords is for"),
        ("--encoder ./nowhere", "./nowhere is not a folder with a config.json"),
    ],
)
def test_a_mistake_gives_a_message_and_leaves_no_folder(refused, tiny, bert, options, message):
    assert message in refused(*tiny, *options.format(bert).split())


@pytest.mark.frameworks
def test_a_pretrained_encoder_knows_words_that_training_never_had(cli, data, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert cli("train", "--train", data, "--encoder", name, "--out", tmp_path).status == 0
    unseen = ["espionage and undercover intelligence", "potassium chloride", "peaches and cherries"]
    assert Classifier.load(tmp_path).predict(unseen) == LABELS
