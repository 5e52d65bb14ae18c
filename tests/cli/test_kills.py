"""Real processes, ended by real signals."""

import json
import random
import signal
import subprocess
import sys
import time

import pytest

from optim_jax.checkpoint.store import Store
from optim_jax.text import Classifier
from tests.helpers import assert_close


def launch(arguments, **options):
    command = [sys.executable, "-m", "optim_jax", *map(str, arguments)]
    return subprocess.Popen(command, text=True, stderr=subprocess.PIPE, **options)


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE])
def test_a_signal_or_a_closed_pipe_saves_and_says_how_to_go_on(tiny, tmp_path, number):
    options = {
        "stdout": subprocess.PIPE,
        "preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    }
    with launch([*tiny, "--epochs", 10_000, "--out", tmp_path], **options) as process:
        process.stdout.readline()
        process.stdout.close() if number == signal.SIGPIPE else process.send_signal(number)
        err = process.stderr.read()
    assert process.returncode == 128 + number
    assert err.endswith(f"--out {tmp_path} --resume\n")
    assert Store(tmp_path / "checkpoints").load().data["step"] >= 14


@pytest.mark.slow
def test_sigkills_change_no_bit_of_the_weights(cli, tiny, tmp_path, monkeypatch):
    options = [
        *tiny,
        *"--epochs 60 --noise 0.05 --dropout 0.3 --checkpoint-every 5".split(),
    ]
    assert cli(*options, "--checkpoint-every", 10**6, "--out", tmp_path / "whole").status == 0

    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")  # the kills also hit the command's own cache
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder, rng, during_a_save = tmp_path / "killed", random.Random(0), 0
    store = Store(folder / "checkpoints")

    def saving():
        return any(store.directory.glob("*.tmp"))

    for kill in range(8):
        before = store.numbers()[-1:]
        with launch([*options, "--out", folder, "--resume"], stdout=subprocess.DEVNULL) as process:
            if kill in (0, 4):  # while it starts
                time.sleep(rng.uniform(0, 6))
            else:
                wait_until(lambda before=before: store.numbers()[-1:] != before, process)
                time.sleep(rng.uniform(0, 0.3))
                if kill != 2:
                    wait_until(saving, process)
                    time.sleep(rng.uniform(0, 0.01))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        during_a_save += saving()
    assert during_a_save >= 3

    status, _, err = cli("train", "--out", folder, "--resume", "--checkpoint-every", 10**6)
    assert status == 0
    assert "resuming after step" in err
    assert_close(Classifier.load(folder).params, Classifier.load(tmp_path / "whole").params)
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["epoch"] for line in lines] == list(range(1, 61))
