"""Sharded runs are saved in shards, and go on with other devices and processes."""

import json
import socket
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import optim_jax as oj
from optim_jax.checkpoint import arrays
from optim_jax.checkpoint.store import Store
from optim_jax.text import Classifier
from tests.accelerators import gpt_run
from tests.commands import require_loopback_host
from tests.helpers import assert_close
from tests.meshes import (
    BATCHES,
    WEIGHTS,
    assert_divided,
    assert_sharded_alike,
    both_kinds,
    loss,
    mesh_of,
    shard,
    sharded_weights,
    share_of_one_device,
)
from tests.test_formats import FIXTURES


@pytest.fixture(scope="module")
def unbroken():
    return gpt_run.train(None)


def assert_same_end(run, expected):
    assert_close((run.state, run.best_params), (expected.state, expected.best_params), 2e-5)
    losses = ([record["loss"] for record in x.history] for x in (run, expected))
    assert_close(*losses, rtol=1e-5)


@both_kinds
@pytest.mark.slow
def test_the_sharded_gpt_equals_the_whole_one_and_goes_on_with_fewer_devices(
    kind, unbroken, tmp_path, caplog
):
    state = gpt_run.train(mesh_of(kind), tmp_path, stop_at=13).state
    for part in (state.params, state.opt_state, state.accumulated):
        assert 0.25 < share_of_one_device(part) < 0.28
    state = gpt_run.train(mesh_of(kind, data=1, model=2), tmp_path, stop_at=19).state
    assert 0.5 < share_of_one_device(state) < 0.53
    assert_same_end(gpt_run.train(None, tmp_path), unbroken)
    assert not caplog.messages  # no setting has changed


def in_two_processes(directory, stop_at, **sizes):
    require_loopback_host()
    with socket.create_server(("127.0.0.1", 0)) as free:
        start = [sys.executable, gpt_run.__file__, f"127.0.0.1:{free.getsockname()[1]}"]
    commands = ([*start, str(i), directory, str(stop_at), json.dumps(sizes)] for i in range(2))
    processes = [subprocess.Popen(x, stderr=subprocess.PIPE, text=True) for x in commands]
    try:
        errors = [process.communicate(timeout=400)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], errors


@pytest.mark.slow
def test_two_processes_do_the_same_and_each_writes_its_half(unbroken, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    statuses, errors = in_two_processes(tmp_path, 13, data=2, model=2)
    assert statuses == [0, 0], errors
    last = tmp_path / str(Store(tmp_path).numbers()[-1])
    files = [list(last.glob(f"arrays/ocdbt.process_{i}/d/*")) for i in range(2)]
    written = [sum(path.stat().st_size for path in own) for own in files]
    assert 0.5 < written[1] / written[0] < 1.1

    victim = max(files[1], key=lambda path: path.stat().st_size)
    victim.write_bytes(bytes(len(sound := victim.read_bytes())))
    statuses, errors = in_two_processes(tmp_path, 19, data=2, model=2)
    assert all(statuses)
    assert "is damaged" in errors[1]
    victim.write_bytes(sound)

    statuses, errors = in_two_processes(tmp_path, 19, data=1, model=2)
    assert statuses == [0, 0], errors
    assert_same_end(gpt_run.train(None, tmp_path), unbroken)


@pytest.mark.slow
def test_diloco_with_a_process_for_each_group_goes_on_with_a_device_each(tmp_path, monkeypatch):
    """SIGTERM to one process stops both."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    statuses, errors = in_two_processes(tmp_path, 13, workers=2, model=2)
    assert statuses == [143, 143], errors
    assert Store(tmp_path).peek()["step"] == 8
    options = {"workers": 2, "tx": gpt_run.diloco()}
    assert_same_end(gpt_run.train(None, tmp_path, **options), gpt_run.train(None, **options))


def train(directory, weights, epochs, tx=None, **options):
    hooks = [oj.hooks.Checkpoint(directory, resume=True), oj.hooks.KeepBest("loss")]
    engine = oj.Engine(loss, tx or oj.adam(0.1), hooks=hooks, **options)
    return engine.train(weights, BATCHES, epochs=epochs)


def test_a_whole_state_is_resumed_and_loaded_in_shards(tmp_path):
    weights, whole = sharded_weights(mesh_of()), train(tmp_path, WEIGHTS, 1).state
    shapes = jax.tree.map(
        lambda w: jax.ShapeDtypeStruct(w.shape, "f4", sharding=w.sharding), weights
    )
    for loaded in (oj.hooks.load_params(tmp_path, x) for x in (weights, shapes)):
        assert_sharded_alike(loaded, weights)
        assert_close(loaded, whole.params)
    run = train(tmp_path, weights, 1)
    assert_divided((run.state, run.best_params), weights)
    assert_close(run.state, whole)
    step = oj.make_train_step(loss, oj.adam(0.1))
    assert_sharded_alike(step.place(jax.device_get(whole), like=run.state), run.state)


@pytest.mark.parametrize("name", ["format-1/run", "format-2/ensemble", "format-3/run"])
@pytest.mark.slow
def test_earlier_formats_load_in_shards(name):
    folder, mesh = FIXTURES / name / "model", mesh_of(data=2)
    whole = Classifier.load(FIXTURES / name).params
    like = whole | {"embed": shard(whole["embed"], mesh, None, "data")}
    loaded = oj.hooks.load_params(folder, like)
    assert share_of_one_device(loaded["embed"]) == 0.5
    assert_close(loaded, whole)


@pytest.mark.slow
def test_a_data_parallel_run_goes_on_with_any_number_of_workers(tmp_path):
    def counting(params, x, model_state):
        return loss(params, x), model_state + x.mean()

    def run(directory, epochs, workers, weights=WEIGHTS):
        hooks = [oj.hooks.Checkpoint(directory, resume=True)]
        engine = oj.Engine(counting, oj.adam(0.1), workers=workers, accumulate=4, hooks=hooks)
        state = engine.train(weights, BATCHES, epochs=epochs, model_state=0.0).state
        return engine.step.eval_model(state)

    run(tmp_path / "broken", 1, 4)
    run(tmp_path / "broken", 2, 2, sharded_weights(mesh_of(workers=2, model=2)))
    run(tmp_path / "broken", 3, None)
    assert_close(run(tmp_path / "broken", 4, 8), run(tmp_path / "whole", 4, None), 1e-5)


@pytest.mark.slow
def test_workers_with_weights_of_their_own_must_keep_their_number(tmp_path):
    train(tmp_path, WEIGHTS, 1, oj.downpour(0.1), workers=4)
    with pytest.raises(oj.CheckpointError, match=r"of 4 worker\(s\), and this run has 2"):
        train(tmp_path, WEIGHTS, 2, oj.downpour(0.1), workers=2)


@pytest.mark.parametrize("fails", [False, True])
def test_training_goes_on_during_a_write_and_changes_nothing_in_it(tmp_path, monkeypatch, fails):
    begin, later = arrays.begin_write, threading.Event()

    def slow(*arguments):
        writing = begin(*arguments)
        writing.callback(later.wait, 60)
        return writing

    monkeypatch.setattr("optim_jax.checkpoint.store.begin_write", slow)
    engine = oj.Engine(lambda w, _: w.sum(), oj.sgd(1.0))
    (hook := oj.hooks.Checkpoint(tmp_path)).attach(engine)

    @engine.on("update")
    def watch(run):
        if run.step == 2:
            hook.save(run)
        if run.step == 6:
            assert (run.state.params[0], Store(tmp_path).numbers()) == (-6, [])
            later.set()
            if fails:
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) if fails else monkeypatch.context():
        hook.save(engine.train(np.zeros(100_000, "f4"), [None] * 8))  # after a run, it waits
    assert Store(tmp_path).numbers() == ([1] if fails else [1, 2, 3])
    assert (Store(tmp_path).load(1).arrays["state/params"] == -2).all()
