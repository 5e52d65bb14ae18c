"""The actors against mpiT's recorded runs and against the mesh. They share warm actors."""

import json
import shutil
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_jax as oj
from optim_jax.checkpoint.store import Store
from optim_jax.parameter_server.cluster import import_ray
from optim_jax.registry import OPTIMIZERS
from tests.engine.test_signals import handled
from tests.helpers import assert_close, reference, reference_loss
from tests.parameter_server.test_failures import counting, killer

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("warm_actors", "x64")]
RECORDED = reference("distributed")


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["source"])
def test_recorded_runs_of_mpit(case, shards, tmp_path):
    inner, loss = case.get("inner"), reference_loss(RECORDED["problem"])
    wrapped = [getattr(oj, inner["optimizer"])(**inner["args"])] if inner else []
    run = oj.train_on_ray(
        lambda w, k: (loss(w, k), {"center": w}),
        getattr(oj, case["optimizer"])(*wrapped, **case["args"]),
        np.array(RECORDED["problem"]["w0"]),
        lambda epoch: range(3 * epoch - 3, 3 * epoch),  # an epoch is a round
        epochs=len(case["center"]),
        workers=3,
        shards=shards,
        in_turn=True,
        test=[0],
        directory=tmp_path,
    )
    centers = np.array([record["test_center"] for record in run.history])
    assert_close(centers, np.array(case["center"]), 1e-10)
    saved = Store(tmp_path / "checkpoints").load().arrays
    assert sum(path.endswith("/center") for path in saved) == shards
    workers = [
        saved[f"worker{i}/params"] - saved.get(f"worker{i}/opt_state/worker/inner/lookahead", 0)
        for i in range(3)
    ]
    assert_close(np.array(workers), np.array(case["final_workers"]), 1e-10)


def problem(batches=24):
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(3, 2)), "b": rng.normal(size=2), "gain": np.array(1.0)}
    data = [(x, np.sin(x[:, :2])) for x in rng.normal(size=(batches, 4, 3))]
    return (lambda p, x: p["gain"] * jnp.tanh(x @ p["w"]) + p["b"]), params, data


SCHEDULE = optax.cosine_decay_schedule(0.1, 16)
LIKE_THE_MESH = {
    "diloco": (oj.diloco(oj.pytorch.AdamW(0.05), oj.sgd(0.7, 0.9, nesterov=True), 4), {}),
    "synchronous elastic": (oj.eamsgd(0.1, 0.2, 0.5, period=3, synchronous=True), {}),
    "synchronous server": (oj.on_server(oj.adam(0.05), 2, synchronous=True), {}),
    "Optax on the workers": (oj.on_workers(optax.adam(SCHEDULE), 2), {"accumulate": 2}),
    "the step's options": (
        oj.on_server(oj.msgd(SCHEDULE, 0.5)),
        {"l2": 0.1, "clip_norm": 0.3, "frozen": ["b"]},
    ),
    "chained noise": (oj.on_workers(optax.chain(oj.add_gradient_noise(0.1), oj.sgd(0.1))), {}),
}


@pytest.mark.parametrize("name", LIKE_THE_MESH)
def test_in_turn_it_equals_the_mesh(name):
    (tx, options), (model, params, data) = LIKE_THE_MESH[name], problem()
    options = options | {"criterion": optax.l2_loss}
    engine = oj.Engine(model, tx, workers=3, **options)
    rounds = [jax.tree.map(lambda *x: np.concatenate(x), *data[i : i + 3]) for i in range(0, 24, 3)]
    expected = engine.step.eval_params(engine.train(params, rounds, epochs=2).state)
    run = oj.train_on_ray(
        model, tx, params, data, epochs=2, workers=3, shards=3, in_turn=True, **options
    )
    assert_close(run.params, expected, 1e-8 if "noise" in name else 1e-10)  # drawn in float32
    assert not np.allclose(run.params["w"], params["w"], atol=1e-2)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_can_be_sent_to_an_actor(name):
    ray = import_ray()
    tx = OPTIMIZERS[name](0.1)
    sent = ray.get(ray.put(tx))
    assert_close(sent.init(np.ones((1, 2))), tx.init(np.ones((1, 2))))


def train(tx, batches=24, **options):
    model, params, data = problem(batches)
    return oj.train_on_ray(model, tx, params, data, criterion=optax.l2_loss, **options)


def test_a_server_optimizer_that_mixes_weights_gets_one_shard_and_stays_exact():
    tx = oj.on_server(optax.chain(oj.clip_by_global_norm(0.1), oj.sgd(0.5)))
    with pytest.warns(UserWarning, match="not elementwise"):
        asked = train(tx, shards=3, in_turn=True)
    assert_close(asked.params, train(tx, in_turn=True).params)


@pytest.mark.parametrize("synchronous", [False, True])
def test_every_batch_is_used_once_and_each_worker_reports(synchronous):
    """With a rate of 1 and a constant gradient, the centre counts the batches that reached it."""
    tx = oj.downpour(1.0, synchronous=synchronous)
    run = oj.train_on_ray(
        lambda w, x: -w @ x, tx, np.zeros(20), list(np.eye(20)), epochs=3, workers=3, shards=2
    )
    if synchronous:  # a round's pushes are averaged
        assert_close(run.params.sum(), np.float64(20), 1e-12)
    else:
        assert_close(run.params, np.full(20, 3.0))
    assert sum(worker["batches"] for worker in run.workers) == run.step == 60
    for worker in run.workers:
        assert worker["syncs"] == worker["batches"] > 0
        assert min(worker["compute_seconds"], worker["sync_seconds"]) > 0
    assert (max(worker["max_staleness"] for worker in run.workers) == 0) == synchronous


def test_steps_are_updates_and_an_epochs_last_one_takes_the_batches_that_are_left(tmp_path, caplog):
    """The centre has the share that each batch had in its update, times the rate."""

    def go(rate, accumulate, epochs, **more):
        tx = oj.on_server(optax.inject_hyperparams(optax.sgd)(rate))
        options = {"epochs": epochs, "accumulate": accumulate, "directory": tmp_path, **more}
        return oj.train_on_ray(
            lambda w, x: -w @ x, tx, np.zeros(7), list(np.eye(7)), in_turn=True, **options
        )

    def wait_for_the_disk(run):
        """A checkpoint that has to wait for it would give way to the next."""
        while not Store(tmp_path / "model").numbers():
            time.sleep(0.01)

    run = go(1.0, 2, 2, checkpoint_steps=5, on_record=wait_for_the_disk)
    assert (run.step, sum(worker["batches"] for worker in run.workers)) == (8, 14)
    assert_close(run.params, np.array([1, 1, 1, 1, 1, 2, 1]), 1e-12)
    run = go(10.0, 1, 2, resume=1)  # it was saved after the first of a round's two updates
    assert_close(run.params, np.array([1, 5.5, 1, 5.5, 10.5, 11, 10.5]), 1e-12)
    assert "learning_rate was 1 and is 10" in caplog.text


def test_another_rule_is_refused_unless_the_user_allows_it(tmp_path):
    train(oj.on_server(optax.adamw(0.1)), batches=2, directory=tmp_path)
    options = {"batches": 2, "directory": tmp_path, "resume": True, "epochs": 2}
    with pytest.raises(oj.CheckpointError, match="another rule"):
        train(oj.on_server(optax.adam(0.1)), **options)
    assert train(oj.on_server(optax.adam(0.1)), **options, allow_changes=True).step == 4


def test_sigterm_saves_and_ends_the_program(tmp_path):
    def terminate(run):
        signal.raise_signal(signal.SIGTERM)

    with handled(signal.SIGTERM, signal.SIG_DFL), pytest.raises(SystemExit, match="143"):
        train(oj.downpour(0.1), 2, epochs=9, in_turn=True, directory=tmp_path, on_record=terminate)
    assert Store(tmp_path / "checkpoints").load().data["step"] == 2


def test_in_turn_the_staleness_is_the_number_of_other_workers():
    workers = train(oj.downpour(0.1), workers=3, shards=2, in_turn=True).workers
    assert [worker["max_staleness"] for worker in workers] == [2, 2, 2]
    assert [worker["mean_staleness"] for worker in workers] == pytest.approx([14 / 8, 15 / 8, 2])


def test_a_schedule_follows_the_run_whoever_takes_the_batch():
    tx = oj.downpour(lambda count: count + 1.0)
    run = oj.train_on_ray(lambda w, x: -w @ x, tx, np.zeros(30), list(np.eye(30)), workers=3)
    assert_close(run.params, np.arange(30) // 3 + 1.0)


def test_workers_draw_their_own_dropout_and_the_tester_has_their_mean_model_state():
    def loss(w, x, key, model_state):
        return w @ (x * jax.random.uniform(key)), {"seen": model_state["seen"] + x.argmax()}

    start = {"seen": np.zeros(())}
    run = oj.train_on_ray(
        loss, oj.downpour(1.0), np.zeros(2), list(np.eye(2)), in_turn=True, model_state=start
    )
    assert run.params[0] != run.params[1]
    assert run.model_state["seen"] == run.best_model_state["seen"] == 0.5


def test_the_tester_keeps_the_best_and_stops_on_a_plateau(tmp_path):
    """Training takes the weight from 0 to 10 in steps of 1, and validation wants it at 3."""
    run = oj.train_on_ray(
        lambda w, x, training: -w if training else (w - x) ** 2,
        oj.downpour(0.5),
        0.0,
        [0.0, 0.0],
        epochs=10,
        in_turn=True,
        valid=[3.0],
        test=[5.0],
        patience=2,
        directory=tmp_path,
    )
    assert (run.params, run.best_params, run.best_record["epoch"]) == (5, 3, 3)
    assert run.stopped == "valid_loss has not improved for 2 epochs"
    records = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert [record["test_loss"] for record in records] == [16, 9, 4, 1, 0]
    assert np.all(np.diff([record["seconds"] for record in records]) > 0)
    assert Store(tmp_path / "model").load().arrays["params"] == 3


@pytest.mark.parametrize("synchronous", [False, True])
def test_a_run_resumes_in_mid_epoch_to_the_same_end(tmp_path, synchronous):
    tx = oj.on_workers(oj.adam(0.05), 3, synchronous=synchronous)
    options = {"epochs": 2, "workers": 3, "shards": 2, "in_turn": True, "noise": 0.1}
    options |= {"directory": tmp_path, "checkpoint_steps": 30, "valid": problem()[2][:2]}
    whole = train(tx, **options)
    with pytest.raises(oj.CheckpointError, match="has a run: pass resume=True"):
        train(tx, **options)
    with pytest.raises(oj.CheckpointError, match=r"3 worker\(s\) and 2 shard"):
        train(tx, **options | {"workers": 2}, resume=True)
    with pytest.raises(ValueError, match="has reached epoch 2"):
        train(tx, **options | {"epochs": 1}, resume=True)
    assert 24 < Store(tmp_path / "checkpoints").load(1).data["step"] < 48
    resumed = train(tx, **options, resume=1)
    assert_close(resumed.params, whole.params)
    assert_close(oj.hooks.load_params(tmp_path / "checkpoints", whole.params), whole.params)
    for name in ("loss", "valid_loss", "step"):
        assert [x[name] for x in resumed.history] == pytest.approx([x[name] for x in whole.history])
    assert train(tx, **options, resume=True).history == resumed.history  # nothing is left to do
    shutil.rmtree(tmp_path / "model")
    assert_close(train(tx, **options, resume=True).best_params, whole.params)


def test_tests_and_checkpoints_go_on_however_often_the_other_is_asked_for(tmp_path):
    often = {"test_seconds": 1e-9, "checkpoint_steps": 1, "directory": tmp_path}
    run = train(oj.downpour(0.1), batches=300, valid=problem()[2], **often)
    assert len(run.history) > 2
    assert Store(tmp_path / "checkpoints").numbers()[-1] > 1


def test_a_step_that_is_not_finite_is_named_or_skipped():
    def go(**options):
        batches = [1.0, np.nan, 1.0]
        return oj.train_on_ray(lambda w, x: w * x, oj.downpour(1.0), 0.0, batches, **options)

    with pytest.raises(FloatingPointError, match=r"is not finite on worker 1$"):
        go(in_turn=True)
    run = go(nonfinite="skip")
    assert (run.params, sum(record["skipped"] for record in run.history)) == (-2, 1)


def test_mistakes_in_the_users_function_and_data_arrive_as_they_were_raised():
    with pytest.raises(KeyError, match="missing"):
        oj.train_on_ray(lambda w, x: w * x["missing"], oj.downpour(1.0), 0.0, [{}])
    with pytest.raises(ValueError, match="no metric 'valid_accuracy'"):
        train(oj.downpour(0.1), valid=problem()[2], metric="valid_accuracy")
    with pytest.raises(ValueError, match="epoch 2 has no batches"):
        oj.train_on_ray(lambda w, x: w * x, oj.downpour(1.0), 0.0, iter([1.0]), epochs=2)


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


def test_a_synchronous_run_does_not_wait_for_the_dead():
    kill = killer(lambda run: [run.workers[1]["pid"]])
    run = counting(oj.diloco(oj.sgd(1.0), oj.sgd(1.0), 4), epochs=20, on_record=kill)
    assert (run.step, run.workers[1]["alive"]) == (1000, False)
    assert run.params.min() > 10
