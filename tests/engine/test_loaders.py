"""Loaders and other sources: their batches, their errors, and their order after a resume."""

import json
import random
import signal
import subprocess
import sys
import threading
import traceback
import zlib
from collections import UserDict
from functools import partial

import jax
import numpy as np
import pytest

import optim_jax as oj
from optim_jax._json import encode
from optim_jax.loaders import positions
from tests.engine import sources
from tests.engine.sources import NOISY, ROWS, Recorder, Rows, batched, data_loader
from tests.helpers import assert_close

torch_case = partial(pytest.param, marks=pytest.mark.torch)
framework_case = partial(pytest.param, marks=pytest.mark.frameworks)
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")
RECORDER = Recorder()
# In mid-epoch, after an epoch's last batch, between epochs, and each time after the one before.
STOPS = [("update", 2), ("update", 4), ("update", 2), ("end_epoch", 1), ("update", 1)]


def check_resume(make, stops=STOPS, **options):
    make()  # its library is then there to be seeded
    whole, _ = RECORDER.train(make, epochs=4, **options)
    assert RECORDER.in_pieces(make, stops, epochs=4, **options) == whole
    assert len(whole) >= 12


def resumed(first, second, stop=("update", 2), **options):
    """The batches after a stop, if the source is another then."""
    _, saved = RECORDER.train(first, stop=stop, epochs=2, **options)
    return RECORDER.train(second, 1, saved, epochs=2, **options)[0]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        *(pytest.param(make, {}, id=name) for name, make in sources.PLAIN.items()),
        pytest.param(sources.endless, {"batches_per_epoch": 3}, id="endless"),
        *(torch_case(make, {}, id=name) for name, make in sources.TORCH.items()),
        *(framework_case(make, {}, id=name) for name, make in sources.FRAMEWORKS.items()),
        torch_case(NOISY, {"valid": NOISY, "valid_every": 2}, id="validated in mid-epoch"),
        torch_case(NOISY, {"valid": NOISY, "batches_per_epoch": 3}, id="endless loader"),
        torch_case(NOISY, {"valid": NOISY, "draws": True, "prefetch": 0}, id="hooks that draw"),
        framework_case(partial(NOISY, stateful=True), {"valid": NOISY}, id="stateful, validated"),
        framework_case(sources.endless_grain, {"batches_per_epoch": 5}, id="repeated"),
    ],
)
def test_a_resumed_run_sees_the_very_same_batches(make, options):
    check_resume(make, **options)


@pytest.mark.parametrize(
    "options",
    [
        torch_case({}, id="fresh"),
        torch_case({"persistent_workers": True}, id="persistent"),
        framework_case({"stateful": True}, id="stateful"),
    ],
)
def test_so_it_does_with_noise_from_worker_processes(options):
    check_resume(partial(NOISY, num_workers=1, **options), [("update", 6), ("end_epoch", 1)])


@pytest.mark.parametrize("name", ["reshuffled", "own generator", "counts passes"])
def test_so_it_does_when_the_earlier_passes_are_too_long_to_repeat_unasked(monkeypatch, name):
    monkeypatch.setattr(positions, "_FEW_BATCHES", 0)
    check_resume(sources.PLAIN[name], [("update", 10)])


@pytest.mark.frameworks
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("is_told_the_epoch", [False, True])
def test_hugging_faces_streams(shuffled, is_told_the_epoch):
    datasets = pytest.importorskip("datasets")
    from torchdata.stateful_dataloader import StatefulDataLoader

    rows = datasets.Dataset.from_dict({"x": ROWS})

    def stream():
        own = rows.to_iterable_dataset(num_shards=2)
        own = own.shuffle(0, buffer_size=4) if shuffled else own
        if not is_told_the_epoch:
            own.set_epoch = lambda epoch: None
        return own

    recorder = Recorder()
    recorder.engine.on("sample", lambda run: setattr(run, "batch", run.batch["x"]), order=-1)
    for make in (
        lambda: stream().batch(3).with_format("numpy"),
        lambda: StatefulDataLoader(stream().with_format("numpy"), 3),
    ):
        whole, _ = recorder.train(make, epochs=4)
        assert recorder.in_pieces(make, [("update", 3), *STOPS], epochs=4) == whole
        assert len(whole) == 16


@pytest.mark.torch
def test_the_batches_are_those_of_pytorchs_own_loop():
    import torch

    seen, _ = RECORDER.train(data_loader, valid=data_loader, epochs=2)
    torch.manual_seed(0)
    passes = [[x.tolist() for x in data_loader()] for _ in range(3)]
    assert seen == passes[0] + passes[2] != passes[0] * 2


@pytest.mark.frameworks
@pytest.mark.parametrize("sampler", [None, "distributed", "subset"])
def test_a_loader_with_a_state_reads_no_row_twice(sampler):
    make = partial(data_loader, stateful=True, sampler=sampler)
    first, saved = RECORDER.train(make, stop=("update", 3))
    RECORDER.train(make, 1, saved)
    assert sorted([*np.ravel(first), *RECORDER.source.dataset.read]) == list(range(12))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_the_position_is_that_of_the_step_however_far_the_source_is_ahead(prefetch):
    _, saved = RECORDER.train(sources.Counting, stop=("update", 1), prefetch=prefetch)
    seen, _ = RECORDER.train(sources.Counting, 0, saved, prefetch=prefetch)
    assert (seen, RECORDER.source.made) == (ROWS[3:].reshape(3, 3).tolist(), 3)
    assert not any(thread.name.startswith("prefetch") for thread in threading.enumerate())


def test_a_save_says_why_it_cannot_hold_a_state_and_the_order_is_kept_without():
    with pytest.warns(UserWarning, match="state is not saved, as a checkpoint cannot hold a range"):
        check_resume(partial(sources.Stateful, range(3)), [("update", 6)])


def unseeded():
    return lambda epoch: batched(np.random.default_rng().permutation(1200)[:12])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (partial(batched, ROWS), partial(batched, ROWS, 6), "batch size was 3 and is now 6"),
        (partial(batched, ROWS), partial(batched, ROWS[::-1]), "order of the batches"),
        (unseeded, unseeded, "order of the batches"),
        torch_case(NOISY, partial(NOISY, size=2), "batch size was 3 and is now 2"),
        framework_case(
            *(partial(data_loader, stateful=True, size=n) for n in (3, 2)), "batch size was 3"
        ),
    ],
)
def test_a_resume_that_would_lose_rows_is_refused_with_a_remedy(first, second, message):
    with pytest.raises(oj.CheckpointError, match=f"{message}.*restart_epoch"):
        resumed(first, second)


def test_the_remedy_takes_the_epoch_again(monkeypatch):
    _, saved = RECORDER.train(partial(batched, ROWS), stop=("update", 2))
    restore = oj.Run.restore
    monkeypatch.setattr(oj.Run, "restore", lambda run, *x: [restore(run, *x), run.restart_epoch()])
    seen, _ = RECORDER.train(partial(batched, ROWS[::-1]), 1, saved)
    assert (np.ravel(seen).tolist(), RECORDER.run.step) == (ROWS[::-1].tolist(), 6)


@pytest.mark.parametrize("stop", [("update", 4), ("end_epoch", 1)])
def test_where_no_row_is_lost_a_change_is_named_and_the_run_goes_on(stop):
    with pytest.warns(UserWarning, match="batch size was 3 and is now 2"):
        seen = resumed(partial(batched, ROWS), partial(batched, ROWS, 2), stop)
    assert seen == ROWS.reshape(6, 2).tolist()
    with pytest.warns(UserWarning, match="may get other batches"):
        assert len(resumed(unseeded, unseeded, stop)) == 4


def test_batches_that_differ_in_their_rounding_are_the_same():
    thirds = ROWS / 3 + 1
    assert len(resumed(partial(batched, thirds), partial(batched, np.nextafter(thirds, 9)))) == 6


@pytest.mark.torch
def test_a_dataset_with_unseeded_noise_keeps_its_rows_and_says_so(monkeypatch):
    monkeypatch.setattr(sources, "noise", lambda: np.random.default_rng().random() / 2)
    whole, _ = RECORDER.train(NOISY, epochs=2)
    with pytest.warns(UserWarning, match="dataset's own random numbers"):
        assert np.array_equal(np.floor(resumed(NOISY, NOISY)), np.floor(whole[2:]))


def test_a_hook_and_the_source_may_draw_from_the_same_generator():
    check_resume(sources.Reshuffled, [("sample", 4), ("update", 4), ("sample", 1)], draws=True)
    make, options = sources.Reshuffled, {"draws": True, "batches_per_epoch": 5}
    with pytest.warns(UserWarning, match="next batch is not as it was"):
        resumed(make, make, ("sample", 5), **options)  # the first of a pass


def test_but_if_the_hooks_draws_have_decided_the_rows_that_is_refused():
    def drawing(epoch):
        rows = list(range(120))
        while len(rows) > 96:
            yield np.float32([rows.pop(np.random.randint(len(rows))) for _ in range(3)])

    with pytest.raises(oj.CheckpointError, match="order of the batches"):
        resumed(lambda: drawing, lambda: drawing, ("update", 7), draws=True)


def test_a_state_that_cuts_every_pass_short_is_found_out():
    class Stubborn(sources.StickyWithEpochs):
        def state_dict(self):
            return {"at": self.at, "epoch": self.epoch}

    with pytest.raises(oj.CheckpointError, match="applies a loaded state to every pass"):
        resumed(Stubborn, Stubborn)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (sources.CountsPasses, {}),
        (sources.hidden_generator, {}),
        (lambda: iter(batched(np.arange(30))), {"prefetch": 2}),
        (partial(batched, ROWS), {"batches_per_epoch": 3}),
    ],
)
def test_the_next_call_goes_on_with_the_same_source(make, options):
    whole, _ = RECORDER.train(make, steps=9, **options)
    seen, (state, _) = RECORDER.train(make, steps=2, **options)
    draws = set()
    for steps in 6, 7, 9:
        draws.add(np.random.rand())
        state = RECORDER.engine.train(state, RECORDER.source, steps=steps, **options).state
    assert (seen, len(draws)) == (whole, 3)


def in_format_4(saved, at, passes):
    state, progress = saved
    position = encode({"at": at, "passes": passes})
    return state, progress | {"positions": json.loads(json.dumps([position]))}


def test_positions_of_earlier_formats_go_on():
    whole, _ = RECORDER.train(sources.CountsPasses, epochs=3)
    first, second = (zlib.crc32(np.float32(whole[i]).tobytes()) for i in (0, 4))
    for stop, at in (("update", 6), (2, second, None, None)), (("end_epoch", 2), (0, None)):
        seen, saved = RECORDER.train(sources.CountsPasses, stop=stop, epochs=3)
        saved = in_format_4(saved, at, (2, first, second))
        assert seen + RECORDER.train(sources.CountsPasses, 1, saved, epochs=3)[0] == whole

    options = {"epochs": 3, "batches_per_epoch": 3}
    whole, _ = RECORDER.train(sources.CountsPasses, **options)
    seen, (state, progress) = RECORDER.train(sources.CountsPasses, stop=("update", 5), **options)
    del progress["positions"]  # as in formats 1 to 3
    assert seen + RECORDER.train(sources.CountsPasses, 1, (state, progress), **options)[0] == whole


@pytest.mark.torch
def test_so_does_a_data_loaders():
    import torch

    make = partial(NOISY, seeded=True)
    whole, _ = RECORDER.train(make, epochs=2)
    seen, saved = RECORDER.train(make, stop=("update", 2), epochs=2)
    own = [torch.Generator().manual_seed(1).get_state()] * 3
    python, numpy = random.Random(0).getstate(), np.random.RandomState(0).get_state()
    at = (
        2,
        zlib.crc32(np.float32(whole[0]).tobytes()),
        (python, numpy, torch.Generator().manual_seed(0).get_state()),
        {"generators": own, "epochs": [], "has_workers": False},
    )
    assert seen + RECORDER.train(make, 1, in_format_4(saved, at, (1, 0, 0)), epochs=2)[0] == whole


class TensorFlowLike:
    """As ``tf.data``, it may not know its length, and its tensors are neither JAX's nor NumPy's."""

    def __init__(self, batch=None):
        self.numpy = lambda: batch

    def __len__(self):
        raise TypeError("The dataset length is unknown.")

    def __iter__(self):
        return map(TensorFlowLike, batched(ROWS))


def test_a_source_that_has_no_length_after_all():
    assert RECORDER.train(TensorFlowLike, valid=TensorFlowLike)[0] == ROWS.reshape(4, 3).tolist()


@pytest.mark.torch
def test_a_batch_sampler_without_a_length():
    import torch

    class Pairs:
        def __iter__(self):
            return iter(np.random.permutation(12).reshape(4, 3).tolist())

    check_resume(lambda: torch.utils.data.DataLoader(Rows(), batch_sampler=Pairs()))


@pytest.mark.parametrize("value", [np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32)])
def test_an_integer_that_jax_would_wrap_is_refused_by_name(value):
    engine = oj.Engine(lambda w, x: w * x, oj.sgd(0.1), criterion=lambda x, y: x - y)
    batch = {"ids": np.array([0, value], value.dtype), "y": np.zeros(2, "f4")}
    for call in engine.train, engine.evaluate, engine.predict:
        for prefetch in 0, 1:
            with pytest.raises(ValueError, match=rf"batch\['ids'\] holds {value}"):
                call(0.0, [batch], prefetch=prefetch)


def test_integers_that_fit_or_that_a_hook_mends_pass():
    engine = oj.Engine(lambda w, x: w * x, oj.sgd(0.1), criterion=lambda x, y: x - y)
    limits = np.int64([-(2**31), 2**31 - 1])
    assert engine.predict(1, [limits]).tolist() == limits.tolist()
    engine.on("sample", lambda run: setattr(run, "batch", run.batch % 7))
    assert engine.predict(1, [limits + 1], prefetch=1).tolist() == ((limits + 1) % 7).tolist()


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

kill_at, number, *folders = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
os.setsid()
torch.manual_seed(0)
x = torch.randn(60, 4)
data = torch.utils.data.TensorDataset(x, x.argmax(-1))
train = torch.utils.data.DataLoader(data, 10, shuffle=True, num_workers=1)
rngs = nnx.Rngs(0)
layers = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
forward, params, statistics = oj.models.as_function(nnx.Sequential(*layers))
valid = torch.utils.data.DataLoader(data, 30)
for folder in folders:
    hooks = [
        oj.hooks.Checkpoint(folder, resume=True, every_steps=10),
        oj.hooks.ReduceLROnPlateau("valid_f1", factor=0.5, patience=1, threshold=0.5),
        oj.hooks.KeepBest("valid_auc"),
    ]
    engine = oj.Engine(
        forward, oj.adam(0.1), criterion=optax.softmax_cross_entropy_with_integer_labels,
        metrics={"f1": oj.metrics.f1(), "auc": oj.metrics.roc_auc()}, average=oj.EMA(0.9),
        hooks=hooks, compute_dtype="float16", loss_scale=oj.LossScale(2.0**20, growth_interval=3),
    )
    engine.on("update", lambda run: run.step == kill_at and os.killpg(0, number))
    torch.manual_seed(1)
    run = engine.train(params, train, steps=38, valid=valid, valid_every=4, model_state=statistics)
    assert run.state.skipped and run.history[-1]["learning_rate"] < 0.05
    names = "step", "auc", "f1", "valid_auc"
    records = [list(map(x.get, names)) for x in run.history if x["examples"]]
    print([np.asarray(x).tolist() for x in jax.tree.leaves((run.state, run.best_params))], records)
"""


@pytest.mark.torch
def test_a_killed_run_with_everything_on_ends_bit_identical(tmp_path):
    def launch(kill_at, number, *folders):
        command = [sys.executable, "-c", EVERYTHING, str(kill_at), str(number), *folders]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    assert launch(21, signal.SIGKILL.value, "broken").returncode == -signal.SIGKILL
    assert "SIGTERM stopped the training after step 27" in launch(27, 15, "broken").stderr
    both = launch(0, 0, "broken", "whole")
    assert both.returncode == 0, both.stderr
    broken, whole = both.stdout.splitlines()
    assert broken == whole
