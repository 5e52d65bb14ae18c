"""Fixtures that run the command in this process, on a small file."""

import contextlib
import csv
import io
import ipaddress
import itertools
import socket
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from optim_jax.cli import main
from optim_jax.text.batches import Batcher

TOPICS = {"007": "spy agent secret", "NA": "sodium salt metal", "[red]fruit": "apple pear plum"}
FILLERS = ["the", "a", "of", "is", "my", "new"]
# The options of the run `trained`. A test that repeats them finds its programs compiled.
AS_TRAINED = "--epochs 8 --learning-rate 0.03 --width 5".split()


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run_command(*arguments, stdin=b""):
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin))),
    ):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:  # from the option parser
            status = exit.code
    return Result(status, out.getvalue(), err.getvalue())


def require_loopback_host():
    """Between processes, JAX's CPU collectives listen on the address that the host's name has."""
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("this host's name does not resolve to loopback")


def several_topics(rows, seed=0):
    """Texts with a word from each of any number of ``TOPICS``, and each one's labels."""
    rng, texts, labels = np.random.default_rng(seed), [], []
    for _ in range(rows):
        labels.append([label for label in TOPICS if rng.random() < 0.4])
        words = [rng.choice(TOPICS[label].split()) for label in labels[-1]]
        texts.append(" ".join(rng.permutation([*words, *rng.choice(FILLERS, rng.integers(2, 6))])))
    return texts, labels


def contents(folder):
    """Every file below ``folder``, by its relative path."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@contextlib.contextmanager
def at_batch(number, action):
    """Call ``action(batch)`` when the command makes that training batch. Number 0 is a trial."""
    usual, made = Batcher.batch, itertools.count()

    def batch(batcher, rows):
        result = usual(batcher, rows)
        if batcher.size == 8 and next(made) == number:
            action(result)
        return result

    with mock.patch.object(Batcher, "batch", batch):
        yield


@pytest.fixture(scope="session")
def cli():
    return run_command


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """Runs a command that must fail, print no result and leave no folder. Returns its message."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status, out, err = run_command(*arguments)
        assert status in (1, 2)
        assert (out, list(tmp_path.iterdir())) == ("", [])
        return err

    return run


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """120 texts, sorted by label, in each of which one word gives the label away."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("data") / "train.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for label, words in TOPICS.items():
            for _ in range(40):
                filler = rng.choice(FILLERS, rng.integers(1, 9))
                writer.writerow(
                    [" ".join(rng.permutation([*filler, rng.choice(words.split())])), label]
                )
    return path


@pytest.fixture(scope="session")
def tiny(data):
    """Options that train a small model on ``data`` in a moment."""
    sizes = "--embedding 8 --projection 8 --filters 16 --hidden 16 --batch-size 8"
    return ["train", "--train", data, *sizes.split()]


@pytest.fixture(scope="session")
def trained(tiny, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    return folder, run_command(*tiny, *AS_TRAINED, "--test", data, "--out", folder)
