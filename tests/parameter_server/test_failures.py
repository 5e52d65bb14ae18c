"""Real actors, really killed. Each is ended by the process id that the run itself reports."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import optim_jax as oj
from optim_jax.checkpoint.store import Store
from optim_jax.parameter_server import cluster
from optim_jax.text import Classifier
from tests.cli.test_kills import launch, wait_until

pytestmark = pytest.mark.ray


def living_actors(kind=""):
    """The process ids of the actors on the tests' own cluster."""
    actors = cluster.import_ray()._private.state.actors().values()
    return [x["Pid"] for x in actors if x["State"] != "DEAD" and kind in x["ActorClassName"]]


def assert_all_end(pids):
    assert pids
    deadline = time.monotonic() + 30
    while living_actors() or any(Path(f"/proc/{pid}/cwd").exists() for pid in pids):
        assert time.monotonic() < deadline, "an actor was left behind"
        time.sleep(0.1)


@pytest.fixture
def joined(address):
    with cluster.joined(address):
        yield


def counting(tx, **options):
    """The centre counts how often each of 50 batches has reached it."""
    return oj.train_on_ray(lambda w, x: -w @ x, tx, np.zeros(50), list(np.eye(50)), **options)


def killer(choose):
    done = []

    def kill(run):
        if not done:
            done.extend(choose(run))
            for pid in done:
                os.kill(pid, signal.SIGKILL)

    return kill


@pytest.mark.usefixtures("joined")
@pytest.mark.parametrize(
    ("kind", "message"), [("Worker", "every worker has died"), ("Tester", "the tester died")]
)
def test_a_run_that_cannot_go_on_says_why_and_leaves_no_actor(kind, message):
    pids = []
    kill = killer(lambda run: pids.extend(living_actors()) or living_actors(kind))
    with pytest.raises(ConnectionError, match=message):
        counting(oj.downpour(1.0), epochs=1000, on_record=kill, workers=1 + (kind == "Worker"))
    assert_all_end(pids)


@pytest.fixture
def command(tiny, address, data, tmp_path):
    """Starts ``train`` on Ray as a process, and returns once it has saved anew."""
    started, store = [], Store(tmp_path / "checkpoints")
    options = [*tiny, "--test", data, "--out", tmp_path, "--ray-address", address, "--resume"]
    options += "--workers 2 --learning-rate 0.01 --checkpoint-every 100".split()

    def start(*more):
        before = store.numbers()[-1:]
        started.append(launch([*options, *more], stdout=subprocess.PIPE))
        wait_until(lambda: store.numbers()[-1:] != before, started[-1])
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.usefixtures("joined")
def test_the_command_through_a_killed_shard_ctrl_c_and_a_killed_worker(command, cli, tmp_path):
    process = command("--epochs", 1000)
    wait_until(Store(tmp_path / "model").numbers, process)
    snapshot, pids = Store(tmp_path / "model").load().data["record"], living_actors()
    os.kill(living_actors("Shard")[0], signal.SIGKILL)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "error: server shard" in err
    assert "--resume" in err
    assert "Traceback" not in err
    assert_all_end(pids)
    kept = Store(tmp_path / "model").load().data["record"]
    assert kept["valid_accuracy"] >= snapshot["valid_accuracy"]
    assert cli("predict", tmp_path, stdin=b"apple\n").status == 0
    assert "need --ray-address" in cli("train", "--out", tmp_path, "--resume").err

    process = command()
    pids = living_actors()
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 130, err
    assert "--resume --ray-address" in err
    assert_all_end(pids)

    epochs = Store(tmp_path / "checkpoints").load().data["epoch"] + 50
    process = command("--epochs", epochs)
    os.kill(living_actors("Worker")[0], signal.SIGKILL)
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    assert "(died)" in out
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["epochs"], summary["steps"]) == (epochs, 14 * epochs)
    assert summary["valid_accuracy"] >= kept["valid_accuracy"]
    assert summary["test_accuracy"] > 0.9
    assert Classifier.load(tmp_path).predict(["a plum"]) == ["[red]fruit"]


@pytest.mark.usefixtures("joined")
def test_a_killed_driver_leaves_no_actor(command):
    process = command("--epochs", 1000, "--workers", 1)
    pids = living_actors()
    process.kill()
    assert_all_end(pids)
