"""Sources of batches of every kind, and a run over them that can be broken off and resumed.

Each has 12 rows, which are their own numbers, in batches of 3 unless it is told otherwise.
"""

import itertools
import json
import random
import shutil
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

import optim_jax as oj

ROWS = np.arange(12, dtype="f4")


def batched(rows, size=3):
    return [np.float32(rows[i : i + size]) for i in range(0, len(rows), size)]


def noise():
    """From every global generator."""
    torch = sys.modules.get("torch")
    return (random.random() + np.random.rand() + (float(torch.rand(())) if torch else 0)) / 4


def seeded_by_epoch(epoch):
    return batched(np.random.default_rng(epoch).permutation(ROWS))


def noisy_epoch(epoch):
    return (batch + np.float32(noise()) for batch in batched(np.random.permutation(ROWS)))


def hidden_generator():
    rng = np.random.default_rng(0)
    return lambda epoch: batched(rng.permutation(ROWS))


class Reshuffled:
    def __iter__(self):
        return noisy_epoch(0)


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(np.random.randint(2**30))

    def __iter__(self):
        return iter(batched(self.rng.permutation(ROWS)))


class InPlace:
    """Shuffles its list once more after each pass, as Keras's sequences do."""

    def __init__(self):
        self.rows = ROWS.tolist()

    def __len__(self):
        return 4

    def __iter__(self):
        yield from batched(self.rows)
        random.shuffle(self.rows)


class CountsPasses:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(seeded_by_epoch(self.passes))


class Computed(Sequence):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        return batched(ROWS)[i] + np.float32(noise())


class Stateful:
    """Its state has its place, its seed and whatever ``extra`` is."""

    def __init__(self, extra=Path("shards")):
        self.state = {"at": 0, "seed": 0, "extra": extra}

    def __iter__(self):
        for batch in seeded_by_epoch(self.state["seed"])[self.state["at"] :]:
            self.state["at"] += 1
            yield batch
        self.state |= {"at": 0, "seed": self.state["seed"] + 1}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        assert state["extra"] == self.state["extra"]
        self.state = state


class Sticky:
    """Applies a loaded state to every pass, as Hugging Face's ``IterableDataset`` does."""

    start = at = 0

    def batches(self):
        return batched(ROWS)

    def __iter__(self):
        self.at = self.start
        for batch in self.batches()[self.at :]:
            self.at += 1
            yield batch

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class StickyWithEpochs(Sticky):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def batches(self):
        return seeded_by_epoch(self.epoch)


class Lossy(Sticky):
    """Its state is a batch ahead, as that of a source with a buffer is."""

    def state_dict(self):
        return {"at": self.at and self.at + 1}


class Counting:
    """An iterable whose iterator saves its position as Grain's do."""

    def __iter__(self):
        self.at = self.made = 0
        return self

    def __next__(self):
        if self.at == 4:
            raise StopIteration
        self.at += 1
        self.made += 1
        return batched(ROWS)[self.at - 1]

    def get_state(self):
        return {"at": self.at}

    def set_state(self, state):
        self.at = state["at"]


def endless():
    return itertools.chain.from_iterable(map(noisy_epoch, itertools.count()))


PLAIN = {
    "list": partial(batched, ROWS),
    "function": lambda: seeded_by_epoch,
    "unseeded function": lambda: lambda epoch: np.random.permutation(ROWS).reshape(4, 3),
    "noisy function": lambda: noisy_epoch,
    "hidden generator": hidden_generator,
    "reshuffled": Reshuffled,
    "own generator": OwnGenerator,
    "in place": InPlace,
    "counts passes": CountsPasses,
    "computed": Computed,
    "stateful": Stateful,
    "sticky": Sticky,
    "sticky with epochs": StickyWithEpochs,
    "lossy": Lossy,
    "stateful iterator": Counting,
}


class Rows:
    def __init__(self, noisy=False):
        self.noisy = noisy
        self.read = []

    def __len__(self):
        return 12

    def __getitem__(self, i):
        self.read.append(i)
        return np.float32(i + (noise() if self.noisy else 0))


class OwnShuffle:
    """A sampler without a length, whose generator cannot be seen."""

    def __init__(self, *_):
        self.order = hidden_generator()

    def __iter__(self):
        return iter(np.ravel(self.order(0)).astype(int).tolist())


SAMPLERS = {
    "distributed": lambda data, rows: data.DistributedSampler(rows, 1, 0),
    "subset": lambda data, rows: data.SubsetRandomSampler(range(12)),
    "weighted": lambda data, rows: data.WeightedRandomSampler(range(1, 13), 12),
    "own": OwnShuffle,
}


def data_loader(noisy=False, sampler=None, seeded=False, stateful=False, size=3, **options):
    import torch

    kind = torch.utils.data.DataLoader
    if stateful:
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    if seeded:
        options["generator"] = torch.Generator().manual_seed(1)
    rows = Rows(noisy)
    order = {"sampler": SAMPLERS[sampler](torch.utils.data, rows)} if sampler else {"shuffle": True}
    return kind(rows, size, **order, **options)


def accelerated(stateful=False):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(data_loader(), use_stateful_dataloader=stateful)


def grain_dataset(epoch=0):
    import grain

    return grain.MapDataset.source(Rows()).shuffle(epoch).batch(3)


def endless_grain():
    import grain

    return grain_dataset().repeat().to_iter_dataset(grain.ReadOptions(1, 4))


NOISY = partial(data_loader, noisy=True)
TORCH = {
    "noisy": NOISY,
    "loader's generator": partial(data_loader, seeded=True),
    "made for each epoch": lambda: lambda epoch: NOISY(),
} | {f"{name} sampler": partial(data_loader, sampler=name) for name in SAMPLERS}
FRAMEWORKS = {
    "stateful loader": partial(NOISY, stateful=True),
    "accelerate": accelerated,
    "stateful accelerate": partial(accelerated, stateful=True),
    "grain": lambda: grain_dataset,
} | {f"stateful, {name}": partial(data_loader, sampler=name, stateful=True) for name in SAMPLERS}


class Recorder:
    """Notes the batches of a run, which can be stopped and then restored from JSON or a folder.

    ``stop`` is an event and which of its occurrences in this launch stops the run. With ``draws``,
    hooks draw from the global generators, and add that to the batches.
    """

    def __init__(self, folder=None, **options):
        self.folder = folder
        hooks = [] if folder is None else [oj.hooks.Checkpoint(folder, resume=True)]
        self.engine = oj.Engine(self.loss, oj.adam(0.1), hooks=hooks, **options)
        self.engine.on("start", self.start, training=True)
        self.engine.on("start_epoch", self.start_epoch)
        self.engine.on("sample", self.sample, training=True)
        self.engine.on("update", partial(self.count, "update"))
        self.engine.on("end_epoch", partial(self.count, "end_epoch"))

    @staticmethod
    def loss(w, x):
        return (w * x[0] + x[1:].sum() / 20) ** 2

    def start(self, run):
        if self.folder is None and self.saved:
            run.restore(*self.saved)

    def start_epoch(self, run):
        for part in self.source, getattr(self.source, "sampler", None):
            if hasattr(part, "set_epoch"):
                part.set_epoch(run.epoch)
        if self.draws:
            noise()
        self.count("start_epoch", run)

    def sample(self, run):
        self.count("sample", run)
        if not run.stopped:
            if self.draws:
                run.batch = run.batch + np.float32(noise())
            self.seen.append(np.asarray(run.batch).tolist())

    def count(self, event, run):
        self.events.append(event)
        if self.stop == (event, self.events.count(event)):
            run.stop()

    def train(self, make, seed=0, saved=None, stop=None, valid=None, draws=False, **options):
        """Launch with a new source, as a new process would, and return its batches and its save."""
        random.seed(seed)
        np.random.seed(seed)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(seed)
        if self.folder is not None and saved is None:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.engine._ending = None  # or it would go on with a function's open pass
        vars(self).update(source=make(), saved=saved, stop=stop, draws=draws, seen=[], events=[])
        self.run = self.engine.train(np.float32(1), self.source, valid=valid and valid(), **options)
        return self.seen, (self.run.state, json.loads(json.dumps(self.run.progress())))

    def in_pieces(self, make, stops, **options):
        """All batches of a run that is launched again, with other seeds, after each stop."""
        seen = []
        saved = None
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*The resumed run")
            for seed, stop in enumerate([*stops, None]):
                own, saved = self.train(make, seed, saved, stop, **options)
                seen += own
        return seen
