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
from optim_jax.parameter_server import cluster
from optim_jax.text import Classifier
from optim_jax.training.store import Store
from tests.cli.test_kills import launch, wait_until
from tests.helpers import assert_close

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
def test_a_dead_workers_batches_go_to_the_others_and_it_is_back_after_a_resume(tmp_path, caplog):
    kill = killer(lambda run: [run.workers[0]["pid"]])
    options = {"shards": 2, "directory": tmp_path, "in_turn": True}
    run = counting(oj.downpour(1.0, period=7), epochs=4, on_record=kill, **options)
    assert [worker["alive"] for worker in run.workers] == [False, True]
    assert "worker 0 died" in caplog.text
    # It died with 3 batches that it had not pushed. The survivor's last few are still its own.
    assert sum(worker["batches"] for worker in run.workers) == 203
    unsent = -Store(tmp_path / "checkpoints").load().arrays["worker1/opt_state/worker/pending"]
    assert_close(run.params - unsent, np.full(50, 4.0))
    again = counting(oj.downpour(1.0, period=7), epochs=5, resume=True, **options)
    assert again.workers[0]["batches"] == run.workers[0]["batches"] + 25


@pytest.mark.usefixtures("joined")
def test_a_synchronous_run_does_not_wait_for_the_dead():
    kill = killer(lambda run: [run.workers[1]["pid"]])
    run = counting(oj.diloco(oj.sgd(1.0), oj.sgd(1.0), 4), epochs=20, on_record=kill)
    assert (run.step, run.workers[1]["alive"]) == (1000, False)
    assert run.params.min() > 10


@pytest.mark.usefixtures("joined")
@pytest.mark.parametrize(
    ("kind", "message"), [("Worker", "every worker has died"), ("Tester", "the tester died")]
)
def test_a_run_that_cannot_go_on_says_why_and_leaves_no_actor(kind, message):
    pids = []
    kill = killer(lambda run: pids.extend(living_actors()) or living_actors(kind))
    with pytest.raises(ConnectionError, match=message):
        counting(oj.downpour(1.0), epochs=1000, on_record=kill)
    assert_all_end(pids)


@pytest.fixture
def command(tiny, address, data, tmp_path):
    """Starts ``train`` on Ray as a process, and returns once it has saved anew."""
    started, store = [], Store(tmp_path / "checkpoints")
    options = [*tiny, "--test", data, "--out", tmp_path, "--ray-address", address, "--resume"]
    options += "--workers 2 --shards 2 --learning-rate 0.01 --checkpoint-every 100".split()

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

    epochs = Store(tmp_path / "checkpoints").load().data["epoch"] + 100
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
    process = command("--epochs", 1000)
    pids = living_actors()
    process.kill()
    assert_all_end(pids)
