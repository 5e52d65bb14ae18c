"""The step that one launch keeps for the next."""

import os
import subprocess
import sys
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optim_jax as oj
from optim_jax.runs import exports
from optim_jax.text import Classifier
from tests.helpers import assert_close


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Takes a step as a new launch would. Returns the weights, and whether it had to trace."""
    monkeypatch.setattr(exports, "_launched", None)
    monkeypatch.setattr(exports, "_folder", lambda: tmp_path / "steps")

    def launch(rate=0.25, size=2, target=lambda x: x, began=None):
        traces = []

        def loss(w, x):
            traces.append(None)
            return jnp.sum((w - target(x)) ** 2)

        exports.enable(began or time.time())
        step = oj.make_train_step(loss, oj.sgd(rate))
        state = step.init(jnp.zeros(size))
        new, metrics = exports.cached_step(step.jitted, rate)(state, np.full(size, 4, "f4"))
        assert metrics["loss"] == 16 * size
        assert state.params.is_deleted()
        return new.params.tolist(), bool(traces)

    launch(rate=0)  # the modules that an export needs are now loaded
    for entry in tmp_path.glob("steps/*"):
        entry.unlink()
    return launch


def test_a_step_is_traced_once_for_its_recipe_shapes_and_settings(launch):
    assert [launch(), launch()] == [([2, 2], True), ([2, 2], False)]
    assert launch(rate=0.125) == ([1, 1], True)
    assert launch(size=1) == ([2], True)
    with jax.default_matmul_precision("bfloat16"):
        assert launch() == ([2, 2], True)
    assert launch() == ([2, 2], False)


def test_an_edit_of_any_loaded_module_is_noticed(launch, tmp_path, monkeypatch):
    module, source = types.ModuleType("edited"), tmp_path / "edited.py"
    module.__file__ = str(source)
    monkeypatch.setitem(sys.modules, "edited", module)
    source.write_text("a = 1")
    assert [launch()[1], launch()[1]] == [True, False]

    before, began = source.stat(), time.time() - 1
    source.write_text("a = 2")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    # A launch that the edit overtakes may have loaded either version, so it keeps nothing.
    assert [launch(began=began)[1], launch()[1], launch()[1]] == [True, True, False]


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:99] + x[99::-1]])
def test_a_damaged_entry_is_replaced(launch, tmp_path, damage):
    launch()
    (entry,) = tmp_path.glob("steps/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [launch(), launch()] == [([2, 2], True), ([2, 2], False)]


def test_the_oldest_entries_go_and_an_unwritable_cache_does_no_harm(launch, tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "MAX_ENTRIES", 1)
    assert [launch(rate)[1] for rate in (0.5, 0.25, 0.25, 0.5)] == [True, True, False, True]
    (tmp_path / "steps").rename(tmp_path / "moved")
    (tmp_path / "steps").touch()
    assert launch() == ([2, 2], True)


def test_a_step_that_cannot_be_exported_runs_and_a_faulty_one_says_why(launch):
    def on_host(x):
        return jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    assert [launch(target=on_host), launch(target=on_host)] == [([2, 2], True)] * 2
    with pytest.raises(ValueError, match="could not convert"):
        launch(target=lambda x: float("four"))


@pytest.mark.slow
def test_the_command_trains_alike_with_a_kept_step(cli, tiny, tmp_path, monkeypatch):
    arguments = [*map(str, tiny), "--epochs=1", "--out"]
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cli(*arguments, tmp_path / "traced").status == 0
    entries = []
    for name in ("first", "second"):
        command = [sys.executable, "-m", "optim_jax", *arguments, tmp_path / name]
        subprocess.run(command, check=True)
        entries.append({x: x.stat().st_mtime_ns for x in tmp_path.glob("optim-jax/steps/*")})
    assert entries[0] == entries[1] != {}
    kept, traced = (Classifier.load(tmp_path / name).params for name in ("second", "traced"))
    assert_close(kept, traced)
