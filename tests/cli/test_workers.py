"""Many workers from the command line, in one process and in two."""

import json
import socket
import subprocess

import pytest

from optim_jax.checkpoint.store import Store
from optim_jax.cli.train import read_options
from optim_jax.text import Classifier, TextClassifier
from optim_jax.text.runs.optimizer import RULES
from optim_jax.text.runs.presets import preset, with_defaults
from tests.cli.test_kills import launch, wait_until
from tests.commands import TOPICS, require_loopback_host
from tests.helpers import assert_close

ADAPTIVE = ["rmsprop", "adam", "adamax", "adagrad", "adadelta"]
OPTIONS = "--epochs 12 --dropout 0 --word-dropout 0 --embedding-scale 1 --optimizer".split()
CASES = [
    *(f"{name} --workers 3 --period 2" for name in [*ADAPTIVE, "downpour", "eamsgd", "diloco"]),
    *(f"{name}single --workers 3" for name in ADAPTIVE),
    "adam --workers 6 --period 2 --mode local --synchronous",
    "downpour",
    *(name for name in RULES if name.startswith("pytorch.")),
    "optim.sgd --bfloat16",
]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_optimizer_trains(tiny, case):
    """Without a folder, and on texts of one length, only one program has to be compiled."""
    settings, _ = read_options([*map(str, tiny[3:]), *OPTIONS, *case.split()])
    rows = [(f"the {word}", label) for label, words in TOPICS.items() for word in words.split()]
    first, *_, last = TextClassifier(**settings).fit(*zip(*rows * 12, strict=True)).history_
    assert last["loss"] < first["loss"]
    assert last["examples"] == 108
    assert (last.get("bytes_exchanged", 0) > 0) == ("--workers" in case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "steps"),
    [
        ("sgd --workers 6 --accumulate 2", 2),
        ("lbfgs", 14),
        ("diloco --workers 2 --period 2 --members 2 --subwords 50", 7),
    ],
)
def test_the_summary_counts_updates_and_traffic(cli, tiny, tmp_path, case, steps):
    status, _, err = cli(*tiny, *OPTIONS, *case.split(), "--out", tmp_path)
    assert status == 0, err
    first, *_, last = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert last["loss"] < first["loss"]
    assert last["examples"] == 108
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["bytes_exchanged"] > 0) == ("--workers" in case)
    assert summary["steps"] == 12 * steps
    if "--accumulate" in case:  # the schedule has come to its end, and no sooner
        assert 0 < last["learning_rate"] < first["learning_rate"] / 10


def test_options_of_another_method_are_refused_and_an_unstable_rate_is_flagged(cli, tiny, tmp_path):
    assert "adamsingle has no --period" in cli(*tiny, "--optimizer=adamsingle", "--period=2").err
    options = "--optimizer eamsgd --workers 3 --synchronous --moving-rate 0.6 --out".split()
    (tmp_path / ".lock").mkdir()  # ends the run before it compiles a step
    assert "warning: moving_rate=0.6 is unstable" in cli(*tiny, *options, tmp_path).err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adam", "downpour"])
def test_the_defaults_train_with_stale_pushes(cli, tmp_path, name):
    """On the built-in texts, where one label in four is the commonest."""
    options = "--workers 4 --period 4 --filters 200 --hidden 200 --epochs 12 --max-tokens 30"
    options += " --no-calibrate"
    assert cli("train", *options.split(), "--optimizer", name, "--out", tmp_path).status == 0
    assert json.loads((tmp_path / "summary.json").read_text())["valid_accuracy"] > 0.6


def test_defaults_follow_the_workers_and_the_period_and_yield_to_options():
    def chosen(**given):
        return with_defaults(preset(given.get("preset", "default")).changed(**given), given).flat()

    few, many = chosen(workers=4, period=8), chosen(workers=8, period=16)
    assert (few["learning_rate"], few["b1"], few["batch_size"]) == (2e-3, 0, 64)
    assert (many["learning_rate"], many["batch_size"]) == (1e-3, 16)
    assert chosen(workers=4, period=4, optimizer="downpour")["batch_size"] == 32
    own = chosen(workers=8, period=16, b1=0.9, batch_size=64, clip_norm=5.0)
    assert (own["b1"], own["batch_size"], own["clip_norm"]) == (0.9, 64, 5)
    assert chosen(workers=4, period=8, preset="original")["clip_norm"] is None
    assert (chosen()["learning_rate"], chosen()["clip_norm"]) == (2e-3, None)


@pytest.fixture
def pair():
    """Starts a command as two processes that talk over loopback."""
    require_loopback_host()
    started = []

    def start(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            cluster = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2]
        for i in range(2):
            started.append(
                launch([*arguments, *cluster, "--process-id", i], stdout=subprocess.DEVNULL)
            )
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(processes):
    errors = [process.communicate(timeout=200)[1] for process in processes]
    return [process.returncode for process in processes], errors


@pytest.mark.slow
def test_two_processes_equal_one_and_survive_kills_and_sigterm(
    cli, tiny, tmp_path, pair, monkeypatch
):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    options = "--optimizer adam --workers 2 --period 3 --noise 0.01 --epochs 40 --keep-best"
    command = [*tiny, *options.split(), "--checkpoint-every", 30]
    assert cli(*command, "--out", tmp_path / "one").status == 0
    statuses, errors = finish(pair(*command, "--out", tmp_path / "two"))
    assert statuses == [0, 0], errors
    whole = Classifier.load(tmp_path / "two").params
    assert_close(whole, Classifier.load(tmp_path / "one").params, 1e-6)

    store = Store(tmp_path / "broken" / "checkpoints")

    def after_a_save():
        before = store.numbers()[-1:]
        processes = pair(*command, "--out", tmp_path / "broken", "--resume")
        wait_until(lambda: store.numbers()[-1:] != before, processes[0])
        return processes

    for victim in (1, 0):
        processes = after_a_save()
        processes[victim].kill()
        _, err = processes[1 - victim].communicate(timeout=15)
        assert processes[1 - victim].returncode != 0
        assert "another process has died" in err
        assert "Traceback" not in err

    processes = after_a_save()
    processes[1].terminate()
    assert finish(processes)[0] == [143, 143]

    assert finish(pair(*command, "--out", tmp_path / "broken", "--resume"))[0] == [0, 0]
    assert_close(Classifier.load(tmp_path / "broken").params, whole)
    final = [Store(tmp_path / name / "checkpoints").load().arrays for name in ("broken", "two")]
    assert_close(*final)
