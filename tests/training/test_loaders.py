"""PyTorch's and Grain's loaders: their batches, their errors, and their order after a resume."""

import json
import random
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections import UserDict
from functools import partial

import jax
import numpy as np
import pytest

import optim_jax as oj
from tests.helpers import assert_close

torch_case = partial(pytest.param, marks=pytest.mark.torch)
framework_case = partial(pytest.param, marks=pytest.mark.frameworks)
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


class Rows:
    """Row numbers, with noise from every global generator if they are ``noisy``."""

    def __init__(self, noisy=False):
        self.noisy, self.read = noisy, []

    def __len__(self):
        return 12

    def __getitem__(self, i):
        self.read.append(i)
        if not self.noisy:
            return np.float32(i)
        return np.float32(i + random.random() + np.random.rand() + sys.modules["torch"].rand(()))


def data_loader(noisy=False, sampler=None, seeded=False, stateful=False, **options):
    import torch

    kind, rows = torch.utils.data.DataLoader, Rows(noisy)
    if stateful:
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    if seeded:
        options["generator"] = torch.Generator().manual_seed(1)
    order = {"sampler": sampler(torch.utils.data, rows)} if sampler else {"shuffle": True}
    return kind(rows, 3, **order, **options)


def grain_dataset(epoch=0):
    import grain

    return grain.MapDataset.source(Rows()).shuffle(epoch).batch(3)


class OwnShuffle:
    def __init__(self, *_):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(self.rng.permutation(12).tolist())


class Recorder:
    """Notes the batches of a run, which can be stopped and then restored from JSON."""

    def __init__(self):
        self.engine = oj.Engine(lambda w, x: w * x.sum(), oj.sgd(0.1))
        self.engine.on("start", self.start, training=True)
        self.engine.on("start_epoch", self.set_epoch)
        self.engine.on("update", self.update)

    def start(self, run):
        if self.saved:
            run.restore(*self.saved)

    def set_epoch(self, run):
        if hasattr(sampler := getattr(self.source, "sampler", None), "set_epoch"):
            sampler.set_epoch(run.epoch)

    def update(self, run):
        self.seen.append(np.asarray(run.batch).tolist())
        if run.step == self.stop_at:
            run.stop()

    def train(self, make, seed, saved=None, stop_at=None, valid=None, **options):
        random.seed(seed)
        np.random.seed(seed)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(seed)
        self.source, self.saved, self.stop_at, self.seen = make(), saved, stop_at, []
        run = self.engine.train(0.0, self.source, valid=valid and valid(), **options)
        return self.seen, (run.state, json.loads(json.dumps(run.progress())))


RECORDER = Recorder()


def check_resume(make, **options):
    """Stop in mid-epoch, after an epoch's last batch and between epochs, and go on reseeded."""
    make()
    whole, _ = RECORDER.train(make, 0, epochs=3, **options)
    for end in {"stop_at": 2}, {"stop_at": 6}, {"stop_at": 8}, {"epochs": 2}:
        first, saved = RECORDER.train(make, 0, **{"epochs": 3} | end, **options)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "the order")
            assert first + RECORDER.train(make, 1, saved, epochs=3, **options)[0] == whole, end
    return whole


NOISY = partial(data_loader, noisy=True)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        torch_case(NOISY, {"valid": NOISY}, id="shuffled"),
        torch_case(NOISY, {"valid": NOISY, "valid_every": 2}, id="validated in mid-epoch"),
        torch_case(NOISY, {"valid": NOISY, "batches_per_epoch": 3}, id="endless"),
        torch_case(partial(data_loader, seeded=True), {}, id="own generator"),
        torch_case(partial(NOISY, num_workers=2), {}, id="workers"),
        torch_case(partial(data_loader, num_workers=1, persistent_workers=True), {}, id="lasting"),
        torch_case(lambda: lambda epoch: NOISY(), {}, id="made for each epoch"),
        torch_case(
            partial(data_loader, sampler=lambda data, rows: data.DistributedSampler(rows, 1, 0)),
            {},
            id="set_epoch",
        ),
        framework_case(partial(NOISY, stateful=True), {"valid": NOISY}, id="stateful"),
        framework_case(partial(data_loader, stateful=True, num_workers=1), {}, id="with workers"),
        framework_case(lambda: grain_dataset, {}, id="grain"),
        framework_case(lambda: grain_dataset().repeat(), {"batches_per_epoch": 5}, id="repeated"),
    ],
)
def test_a_resumed_run_sees_the_very_same_batches(make, options):
    import torch  # noqa: F401  # to be seeded

    assert len(check_resume(make, **options)) >= 9


@pytest.mark.torch
def test_the_batches_are_those_of_pytorchs_own_loop():
    import torch

    seen, _ = RECORDER.train(data_loader, 0, valid=data_loader, epochs=2)
    torch.manual_seed(0)
    passes = [[x.tolist() for x in data_loader()] for _ in range(3)]
    assert seen == passes[0] + passes[2] != passes[0] * 2


@pytest.mark.frameworks
def test_a_loader_with_a_state_reads_no_row_twice():
    make = partial(data_loader, stateful=True)
    first, saved = RECORDER.train(make, 0, stop_at=3)
    RECORDER.train(make, 1, saved)
    assert sorted([*np.ravel(first), *RECORDER.source.dataset.read]) == list(range(12))


class Counting:
    """An iterable whose iterator saves its position as Grain's do."""

    def __iter__(self):
        self.at = self.made = 0
        return self

    def __next__(self):
        if self.at == 4:
            raise StopIteration
        self.at, self.made = self.at + 1, self.made + 1
        return np.float32([self.at])

    def get_state(self):
        return {"at": self.at}

    def set_state(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_the_position_is_that_of_the_step_however_far_the_source_is_ahead(prefetch):
    _, saved = RECORDER.train(Counting, 0, stop_at=1, prefetch=prefetch)
    assert RECORDER.train(Counting, 0, saved, prefetch=prefetch)[0] == [[2], [3], [4]]
    assert RECORDER.source.made == 3
    assert not any(thread.name.startswith("prefetch") for thread in threading.enumerate())


class Reshuffled:
    def __iter__(self):
        return iter(np.random.permutation(12).astype("f4").reshape(4, 3))


@pytest.mark.parametrize(
    ("make", "end"),
    [
        (Reshuffled, {"stop_at": 2}),
        (Reshuffled, {"epochs": 2}),
        (lambda: list(Reshuffled()), {"stop_at": 2}),
        torch_case(partial(data_loader, sampler=OwnShuffle), {"stop_at": 6}),
        torch_case(partial(data_loader, sampler=OwnShuffle), {"epochs": 1}),
    ],
)
def test_an_order_that_cannot_be_kept_brings_a_warning(make, end):
    _, saved = RECORDER.train(make, 0, **{"epochs": 3} | end)
    with pytest.warns(UserWarning, match="order of the batches could not be restored"):
        RECORDER.train(make, 1, saved, epochs=3)


def test_batches_are_on_the_device_ahead_of_the_step_and_an_error_keeps_its_place():
    third = threading.Event()

    def broken_source():
        yield from np.ones((2, 3), "f4")
        third.set()
        raise KeyError("row 7")

    engine, steps = oj.Engine(lambda w, x: w * x.sum(), oj.sgd(0.1)), []
    engine.on(
        "update", lambda run: steps.append((third.wait(30), isinstance(run.batch, jax.Array)))
    )
    with pytest.raises(KeyError, match="row 7") as caught:
        engine.train(0.0, broken_source(), prefetch=2)
    assert steps == [(True, True)] * 2
    assert "in broken_source" in "".join(traceback.format_exception(caught.value))


@pytest.mark.torch
@pytest.mark.parametrize("workers", [None, 2])
def test_dicts_of_tensors_in_any_mapping(workers):
    import torch

    def collate(rows):
        x = torch.tensor(rows)
        return UserDict(a=x.bfloat16(), b=2 * x, labels=x.long())

    loader = torch.utils.data.DataLoader(Rows(), 4, collate_fn=collate)
    engine = oj.Engine(
        lambda w, x: w * (x["a"] + x["b"]),
        oj.sgd(1e-3),
        criterion=lambda output, y: (output - y) ** 2,
        workers=workers,
    )
    run = engine.train(0.0, loader, epochs=20, valid=list(loader))
    assert_close(engine.predict(run.state, loader), np.arange(12), 1e-4)


EVERYTHING = """
import os, sys
import jax, numpy as np, optax, torch
from flax import nnx
import optim_jax as oj

folder, kill_at, number = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
os.setsid()
torch.manual_seed(0)
x = torch.randn(60, 4)
data = torch.utils.data.TensorDataset(x, x.argmax(-1))
train = torch.utils.data.DataLoader(data, 10, shuffle=True, num_workers=1)
rngs = nnx.Rngs(0)
layers = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
forward, params, statistics = oj.models.as_function(nnx.Sequential(*layers))
hooks = [
    oj.hooks.Checkpoint(folder, resume=True, every_steps=5),
    oj.hooks.ReduceLROnPlateau("valid_f1", factor=0.5, patience=1, threshold=0.5),
    oj.hooks.KeepBest("valid_auc"),
]
engine = oj.Engine(
    forward, oj.adam(0.1), criterion=optax.softmax_cross_entropy_with_integer_labels,
    metrics={"f1": oj.metrics.f1(), "auc": oj.metrics.roc_auc()}, average=oj.EMA(0.9), hooks=hooks,
    compute_dtype="float16", loss_scale=oj.LossScale(2.0**20, growth_interval=3),
)
engine.on("update", lambda run: run.step == kill_at and os.killpg(0, number))
valid = torch.utils.data.DataLoader(data, 30)
run = engine.train(params, train, steps=38, valid=valid, valid_every=4, model_state=statistics)
assert run.stopped or (run.state.skipped and run.history[-1]["learning_rate"] < 0.05)
print([np.asarray(x).tolist() for x in jax.tree.leaves((run.state, run.best_params))])
print([(x["step"], x["auc"], x["f1"], x.get("valid_auc")) for x in run.history if x["examples"]])
"""


@pytest.mark.torch
def test_a_killed_run_with_everything_on_ends_bit_identical(tmp_path):
    def launch(folder, kill_at=0, number=0):
        command = [sys.executable, "-c", EVERYTHING, tmp_path / folder, str(kill_at), str(number)]
        return subprocess.run(command, capture_output=True, text=True)

    whole = launch("whole")
    assert whole.returncode == 0, whole.stderr
    assert launch("broken", 21, signal.SIGKILL.value).returncode == -signal.SIGKILL
    assert "SIGTERM stopped the training after step 27" in launch("broken", 27, 15).stderr
    assert launch("broken").stdout == whole.stdout
