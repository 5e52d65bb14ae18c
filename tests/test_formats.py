"""What earlier releases stored still opens, whole. Never regenerate a fixture: add the next."""

import json
import shutil
from pathlib import Path

import numpy as np

from optim_jax.cli import main
from optim_jax.text import Classifier
from optim_jax.training.store import Store
from tests.helpers import assert_close

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text("utf-8"))


def test_a_model_of_format_1_predicts_as_it_did():
    classifier = Classifier.load(FIXTURE / "run")
    assert classifier.labels == EXPECTED["labels"]
    probabilities = classifier.probabilities(EXPECTED["texts"])
    np.testing.assert_allclose(probabilities, EXPECTED["probabilities"], atol=1e-5)


def test_a_run_of_format_1_resumes_in_mid_epoch_to_the_same_end(tmp_path):
    folder = shutil.copytree(
        FIXTURE / "run", tmp_path / "run", ignore=shutil.ignore_patterns("model")
    )
    options = ["--from-checkpoint", "1", "--train", str(FIXTURE / "train.tsv")]
    assert main(["train", "--out", str(folder), *options]) == 0
    probabilities = Classifier.load(folder).probabilities(EXPECTED["texts"])
    np.testing.assert_allclose(probabilities, EXPECTED["probabilities"], atol=1e-4)
    ours, theirs = (Store(run / "checkpoints").load().arrays for run in (folder, FIXTURE / "run"))
    assert_close(ours, theirs, 1e-4)
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 4
