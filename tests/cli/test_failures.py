"""The user's mistakes get a message and a status. Bugs and a device's errors show as they are."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

from tests.commands import at_batch

ROOT = Path(__file__).parents[2]


def fail_with(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    "options",
    [
        "--set eps=1,2",
        "--set learning_rate=[[1],2]",
        "--set b1={1}",
        "--optimizer pytorch.Adam --set betas=0.9",
        "--optimizer pytorch.Adam --set betas=(0.9,(1,2))",
        "--optimizer lbfgs --set line_search=wolfe",
        "--optimizer lbfgs --noise 1",
        "--optimizer optim.sgd --set nesterov=true",
        "--dropout 1",
        "--word-dropout -1",
        "--clip-norm 0",
        "--patience 0",
        "--workers 100000",
        "--lazy-embeddings --accumulate 2",
        "--freeze embed project conv hidden output",
        "--shards 2",
        "--coordinator nowhere --out x",
    ],
)
def test_a_mistake_in_the_options_has_status_2(cli, tiny, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(*tiny, *options.split())
    assert (status, out, list(tmp_path.iterdir())) == (2, "", []), err


@pytest.mark.slow
@pytest.mark.parametrize(
    "error",
    [
        ValueError("a bug"),
        OSError("a bug"),
        FloatingPointError("a bug"),
        ModuleNotFoundError("a bug"),
        jax.errors.JaxRuntimeError("INTERNAL: CUDA: an illegal memory access was encountered"),
    ],
)
def test_a_bug_or_a_devices_error_is_raised_as_it_is(cli, tiny, tmp_path, error):
    with at_batch(0, fail_with(error)), pytest.raises(type(error), match=str(error)):
        cli(*tiny, "--out", tmp_path)


@pytest.mark.slow
def test_a_device_that_is_out_of_memory_keeps_its_own_text(cli, tiny, tmp_path):
    text = "Out of memory allocating"
    with at_batch(0, lambda *_: jax.numpy.ones((2**30, 2**20)).block_until_ready()):
        status, _, err = cli(*tiny, "--out", tmp_path)
    assert (status, text in err, "--batch-size" in err) == (1, True, True)


def test_with_several_processes_the_devices_text_shows(cli, tiny, monkeypatch):
    text = "Connection reset by peer"
    monkeypatch.setattr("optim_jax.cli.cluster.connect", lambda *_, **__: None)
    monkeypatch.setattr("optim_jax.text.runs.fit.fit", fail_with(jax.errors.JaxRuntimeError(text)))
    monkeypatch.setattr(os, "_exit", sys.exit)
    status, _, err = cli(*tiny, "--detect-cluster", "--out", "unused")
    assert (status, text in err, "another process has died" in err) == (1, True, True)


def test_running_out_of_memory_while_reading_names_the_file(refused, tiny, data, monkeypatch):
    monkeypatch.setattr("csv.reader", fail_with(MemoryError()))
    err = refused(*tiny)
    assert f"out of memory. It ran out while reading {data}" in err
    assert "--batch-size" not in err


@pytest.mark.slow
@pytest.mark.parametrize("batch", [0, 3], ids=["while it starts", "while it trains"])
def test_a_ctrl_c_within_the_garbage_collector_still_stops_the_run(tiny, tmp_path, batch):
    """Python would swallow a ``KeyboardInterrupt`` there."""
    code = f"""if True:
        import gc, signal, sys
        from optim_jax.cli import main
        from tests.commands import at_batch
        def interrupt(*_):
            gc.callbacks.remove(interrupt)
            signal.raise_signal(signal.SIGINT)
        def collect(_):
            gc.callbacks.append(interrupt)
            gc.collect()
        with at_batch({batch}, collect):
            sys.exit(main())
    """
    command = [sys.executable, "-c", code, *map(str, tiny), "--epochs=5", f"--out={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, "Traceback" in done.stderr) == (130, False), done.stderr


def test_ray_is_not_left_to_detect_uv(cli, tiny, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "")
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV")
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "needs an extra" in cli(*tiny, "--ray-address", "127.0.0.1:1").err
    assert os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"


@pytest.mark.slow
def test_a_damaged_entry_of_the_compilation_cache_is_replaced(trained, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")

    def predict():
        variables = {"JAX_ENABLE_COMPILATION_CACHE": "true", "XDG_CACHE_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "optim_jax", "predict", trained[0]]
        done = subprocess.run(
            command, input=b"a spy", env=os.environ | variables, capture_output=True
        )
        assert done.stdout.startswith(b"007")
        return done.stderr.decode()

    predict()
    entries = list(tmp_path.glob("optim-jax/*-cache"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    assert "removed a damaged entry" in predict()
    assert predict() == ""
    assert max(entry.stat().st_size for entry in entries if entry.exists()) > 100


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0.3, 0.5, 0.8, 1.5])
def test_ctrl_c_while_the_command_starts_ends_it_quietly(tiny, tmp_path, delay):
    command = [sys.executable, ROOT / "train.py", *map(str, tiny[1:]), "--epochs=9999"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        time.sleep(delay)
        process.send_signal(signal.SIGINT)
        try:
            _, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in err) == (130, False), err


@pytest.mark.slow
def test_ctrl_c_during_the_final_save_loses_no_run(cli, tiny, tmp_path):
    code = """if True:
        import signal, sys, orbax.checkpoint as ocp
        from optim_jax.cli import main
        save = ocp.AsyncCheckpointer.save
        def interrupted(writer, path, **options):
            save(writer, path, **options)
            if "model" in path.parts:
                signal.raise_signal(signal.SIGINT)
        ocp.AsyncCheckpointer.save = interrupted
        sys.exit(main())
    """
    command = [sys.executable, "-c", code, *map(str, tiny), "--epochs=1", f"--out={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (130, False), done.stderr
    assert cli("train", "--out", tmp_path, "--resume").status == 0
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == 14
