import itertools
import json
import os
import resource
import shutil
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optim_jax as oj
from optim_jax.checkpoint import arrays
from optim_jax.checkpoint.arrays import FORMAT
from optim_jax.checkpoint.store import Store
from tests.helpers import assert_close
from tests.test_formats import FIXTURES

PARAMS = {"w": jnp.ones(3), "half": jnp.ones(2, jnp.bfloat16), "empty": jnp.zeros(0)}


def loss(p, x, key):
    return jnp.sum((p["w"] * jax.random.uniform(key, (3,)) - x) ** 2) + p["half"].sum()


def shuffled(epoch):
    return list(np.random.default_rng(epoch).permutation(10).astype("f4"))


def engine_with(*hooks, stop_at=None):
    # Optax's noise puts a typed random key into the state.
    tx = optax.chain(optax.add_noise(0.1, 0.5, key=jax.random.key(0)), oj.msgd(0.01, momentum=0.5))
    engine = oj.Engine(loss, tx, noise=0.1, accumulate=2, hooks=[oj.hooks.KeepBest("loss"), *hooks])
    engine.on("update", lambda run: run.step == stop_at and run.stop())
    return engine


@pytest.mark.parametrize("endless", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_stopped_in_mid_epoch_ends_as_an_unbroken_one(tmp_path, monkeypatch, endless):
    def train(engine, epochs):
        source = map(np.float32, itertools.count()) if endless else shuffled
        return engine.train(PARAMS, source, epochs=epochs, batches_per_epoch=10)

    monkeypatch.chdir(tmp_path)
    whole, seen = train(engine_with(), 3), []
    engine = engine_with(oj.hooks.Checkpoint("relative", resume=True), stop_at=7)
    engine.on("sample", lambda run: seen.append(run.batch))
    engine.on("start_epoch", lambda run: seen.append("epoch"))
    assert train(engine, 2).step == 7
    assert train(engine, 2).step == 10
    assert train(engine, 2).step == 10  # saves the same step again
    run = train(engine, 3)

    assert_close((run.state.params, run.best_params), (whole.state.params, whole.best_params))
    assert_close(oj.hooks.load_params("relative", PARAMS), engine.step.eval_params(whole.state))
    assert_close([r["loss"] for r in run.history], [r["loss"] for r in whole.history], rtol=1e-6)
    epochs = [range(10 * e, 10 * e + 10) if endless else shuffled(e + 1) for e in range(3)]
    assert seen == [x for batches in epochs for x in ["epoch", *batches]]
    assert Store("relative").numbers() == [2, 3, 4]


def simple(directory, params=None, batches=(1.0,) * 4, epochs=1, **options):
    hook = oj.hooks.Checkpoint(directory, **options)
    engine = oj.Engine(lambda p, x: x * p["w"].sum(), oj.sgd(2.0), nonfinite="skip", hooks=[hook])
    return engine.train(params or {"w": jnp.zeros(3)}, list(batches), epochs=epochs)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    simple(folder := tmp_path_factory.mktemp("original"))
    return folder


@pytest.fixture
def saved(original, tmp_path):
    """A folder with one checkpoint of ``simple``, after which its weights are -8."""
    return shutil.copytree(original, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("part", ["arrays", "header"])
def test_a_flipped_bit_is_detected_and_the_previous_checkpoint_offered(tmp_path, part):
    params = {"w": jnp.array(np.random.default_rng(0).normal(size=20_000), "f4")}
    simple(tmp_path, params, every_steps=3)
    files = [path for path in (tmp_path / "2" / part).rglob("*") if path.is_file()]
    victim = max(files, key=lambda path: path.stat().st_size)
    data = bytearray(victim.read_bytes())
    data[len(data) // 2 if part == "arrays" else data.index(b'"step": 4') + 8] ^= 1
    victim.write_bytes(data)
    with pytest.raises(oj.CheckpointError, match=r"2 is damaged.*Checkpoint 1 is sound"):
        simple(tmp_path, params, resume=True)
    assert_close(simple(tmp_path, params, resume=1).state.params["w"], params["w"] - 8, 1e-5)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"w": np.zeros(4, "f4")}, r"params/w is float32\[3\] in the checkpoint, but float32\[4\]"),
        ({"w": np.zeros(3, "f2")}, r"params/w .* but float16"),
        ({"w": np.zeros(3, "f4"), "v": 1.0}, "has no .*params/v"),
    ],
)
def test_another_shape_or_dtype_is_named(saved, params, message):
    with pytest.raises(oj.CheckpointError, match=message):
        simple(saved, params, resume=True)
    with pytest.raises(oj.CheckpointError, match=message):
        oj.hooks.load_params(saved, params)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_full_disk_gives_a_short_error_and_spares_the_previous_checkpoint(tmp_path):
    params = {"w": jnp.array(np.random.default_rng(0).normal(size=500_000), "f4")}
    simple(tmp_path, params, keep=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(oj.CheckpointError, match=r"could not save.*File too large") as caught:
            simple(tmp_path, params, keep=1, resume=True, epochs=2)
        for array in (params["w"], np.asarray(params["w"])):
            with pytest.raises(oj.CheckpointError, match="File too large"):
                Store(tmp_path).save({"many": [array] * 12}, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(str(caught.value)) < 200 + len(str(tmp_path))
    assert Store(tmp_path).load().data["step"] == 4
    assert simple(tmp_path, params, keep=1, resume=True, epochs=2).step == 8


def test_weights_that_are_not_finite_never_push_out_a_good_checkpoint(tmp_path):
    engine = oj.Engine(lambda w, x: w * x, oj.sgd(2.0), nonfinite="skip")
    oj.hooks.Checkpoint(tmp_path, every_steps=1).attach(engine)

    @engine.on("update", every=2)
    def spoil(run):
        run.state = run.state._replace(params=run.state.params + np.inf)

    with pytest.raises(oj.CheckpointError, match="step 2: the value of the parameters is not"):
        engine.train(2.5, [1.0] * 4)
    assert oj.hooks.load_params(tmp_path, 0.0) == 0.5


@pytest.mark.parametrize("name", ["Project [2026]", "a\\b", "a**b", "logs:", "x.__lock", "\udcff"])
def test_any_folder_name_works(tmp_path, name):
    Store(tmp_path / name / "run").save({"params": {"w": jnp.full(3, -8.0)}}, {})
    assert oj.hooks.load_params(tmp_path / name / "run", {"w": jnp.zeros(3)})["w"][0] == -8
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.usefixtures("saved")
def test_a_save_that_cannot_be_read_back_fails_and_removes_no_older_one(tmp_path, monkeypatch):
    close = ocp.AsyncCheckpointer.close

    def lose_the_arrays(writer):
        close(writer)
        shutil.rmtree(tmp_path / "2/arrays")

    monkeypatch.setattr(ocp.AsyncCheckpointer, "close", lose_the_arrays)
    with pytest.raises(oj.CheckpointError, match="what was written cannot be read"):
        simple(tmp_path, keep=1, resume=True, epochs=2)
    assert (Store(tmp_path).numbers(), Store(tmp_path).load().data["step"]) == ([1], 4)


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["Checkpoint", "JsonLines", "TensorBoard"])
def test_the_home_folder_is_understood_and_a_bucket_refused(hook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    oj.Engine(lambda w, _: w, oj.sgd(1), hooks=[getattr(oj.hooks, hook)("~/x")]).train(0.0, [0])
    with pytest.raises(ValueError, match="gs://bucket/x is a remote address"):
        getattr(oj.hooks, hook)("gs://bucket/x")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.slow
def test_one_call_loads_weights_and_model_state_last_or_best(tmp_path, workers):
    def loss(w, x, model_state, training):
        return w if training else abs(w + 2), {"seen": model_state["seen"] + x.mean()}

    hooks, like = [oj.hooks.Checkpoint(tmp_path), oj.hooks.KeepBest()], {"seen": 0.0}
    engine, batch = oj.Engine(loss, oj.sgd(1.0), hooks=hooks, workers=workers), np.array([1.0, 3.0])
    engine.train(0.0, [batch], epochs=3, valid=[batch], model_state=like)
    assert oj.hooks.load_model(tmp_path, 0.0, like) == (-3, {"seen": 6})
    assert oj.hooks.load_model(tmp_path, 0.0, like, best=True) == (-2, {"seen": 4})
    assert oj.hooks.load_model(tmp_path, best=True) == (-2, {"seen": 4})
    with pytest.warns(UserWarning, match="also has model state"):
        oj.hooks.load_params(tmp_path, 0.0)
    with pytest.raises(oj.CheckpointError, match="model_state/seen"):
        oj.hooks.load_model(tmp_path, 0.0)


@pytest.mark.slow
def test_keep_best_chooses_among_the_weights_that_still_exist(tmp_path, caplog):
    losses = {-1: 5.0, -2: 1.0, -3: 3.0, -4: 4.0, -5: 2.0}

    def train(epochs, *hooks):
        engine = oj.Engine(lambda w, _: w, oj.sgd(1.0), hooks=hooks)
        oj.hooks.Checkpoint(tmp_path, resume=True).attach(engine)
        score = lambda run: run.history[-1].update(loss=losses[int(run.state.params)])  # noqa: E731
        engine.on("end_epoch", score, order=-1)
        return engine.train(0.0, [0], epochs=epochs)

    assert train(1, oj.hooks.KeepBest("loss")).best_params == -1
    train(3)
    assert train(4, oj.hooks.KeepBest("loss")).best_params == -3
    assert "epoch 2 was the best so far, but its weights were not kept" in caplog.text
    assert train(5, oj.hooks.KeepBest("loss")).best_params == -5


@pytest.mark.usefixtures("saved")
def test_a_folder_is_neither_overwritten_nor_shared(tmp_path):
    with pytest.raises(oj.CheckpointError, match="is one checkpoint"):
        simple(tmp_path / "1", resume=True)
    with pytest.raises(oj.CheckpointError, match="resume=True"):
        simple(tmp_path)
    with pytest.raises(oj.CheckpointError, match=r"no checkpoint 7; it holds \[1\]"):
        simple(tmp_path, resume=7)
    engine = engine_with(oj.hooks.Checkpoint(tmp_path / "busy"))
    engine.on("start", lambda run: simple(tmp_path / "busy", resume=True))
    with pytest.raises(oj.CheckpointError, match="another run is using"):
        engine.train(PARAMS, shuffled)


@pytest.mark.usefixtures("saved")
def test_a_later_format_asks_for_an_upgrade(tmp_path):
    path = tmp_path / "1" / "header" / "metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": FORMAT + 1}))
    with pytest.raises(oj.CheckpointError, match="upgrade optim-jax"):
        simple(tmp_path, resume=True)


def test_weights_alone_are_no_run_to_resume(tmp_path):
    Store(tmp_path).save({"params": {"w": np.zeros(3, "f4")}}, {})
    with pytest.raises(oj.CheckpointError, match="no run of the engine, but weights alone"):
        simple(tmp_path, resume=True)


def test_one_checkpoint_loads_under_any_name_and_without_a_template(tmp_path):
    params = {"a/b": [jnp.ones(2, jnp.bfloat16), (), None, (jnp.ones(1),)], "c": {7: jnp.ones(())}}
    hook = oj.hooks.Checkpoint(tmp_path / "run", every_steps=1)
    oj.Engine(lambda p, _: p["c"][7], oj.sgd(1.0), hooks=[hook]).train(params, [None] * 2)
    first = shutil.copytree(tmp_path / "run/1", tmp_path / "first")
    for folder, value in (tmp_path / "run", -1), (tmp_path / "run/1", 0), (first, 0):
        for like in (params, None):
            assert_close(oj.hooks.load_params(folder, like), params | {"c": {7: value}})
    assert oj.hooks.load_params(first)["a/b"][0].dtype == jnp.bfloat16


def test_an_earlier_format_loads_without_a_template():
    run = FIXTURES / "format-1/run"
    weights = oj.hooks.load_params(run / "model/1")
    assert_close(weights, oj.hooks.load_params(run / "model", weights))
    assert weights["embed"]["embedding"].ndim == 2
    with pytest.raises(oj.CheckpointError, match=r"is a whole run: give .*model"):
        oj.hooks.load_params(run)


@pytest.mark.parametrize("part", ["", "1", "1/header/metadata", "1/arrays/manifest.ocdbt"])
def test_files_that_may_not_be_read_are_not_called_damaged(original, part):
    """Root may read anything, so it acts as another user, in a folder that all can reach."""
    user = os.geteuid()
    oj.hooks.load_params(original)  # that user may not be able to import anything
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        folder = shutil.copytree(original, Path(name, "run"))
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755)
        (folder / part).chmod(0)
        os.seteuid(user or 65534)
        try:
            with pytest.raises(PermissionError, match=r"^cannot read \S+: Permission denied$"):
                Store(folder).load()
        finally:
            os.seteuid(user)
            (folder / part).chmod(0o755)


def test_no_folder_is_renamed_and_an_unfinished_save_never_counts(saved, monkeypatch):
    def only_files(usual):
        def rename(source, *arguments, **options):
            assert not os.path.isdir(source), source
            return usual(source, *arguments, **options)

        return rename

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, only_files(getattr(os, name)))
    shutil.copytree(saved / "1", saved / "2")  # as a kill leaves it, just before the save's end
    (saved / "2.tmp").touch()
    (saved / "3.tmp/arrays").mkdir(parents=True)  # as it did before format 5
    (saved / "3 notes.tmp").touch()
    assert Store(saved).numbers() == [1]
    with pytest.raises(oj.CheckpointError, match="not a finished save"):
        oj.hooks.load_params(saved / "2")
    assert simple(saved, resume=True, epochs=2, keep=1).step == 8
    assert {path.name for path in saved.iterdir()} - {".lock"} == {"2", "3 notes.tmp"}
    (saved / "2/header/metadata").unlink()
    with pytest.raises(oj.CheckpointError, match="is damaged"):
        simple(saved, resume=True)


def test_on_a_gpu_a_save_makes_no_copy_in_pinned_memory(tmp_path, monkeypatch):
    array, copies, put = jnp.ones(3), [], jax.device_put
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "device_put", lambda *x, **how: copies.append(x) or put(*x, **how))
    arrays.begin_write(tmp_path, [array], together=False).close()
    assert not copies
