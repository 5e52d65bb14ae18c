"""The run folder as a state machine: it keeps its promises through commands, faults and crashes."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from optim_jax.checkpoint.store import Store
from optim_jax.text import Classifier
from tests.commands import at_batch, contents, run_command

NAMES = ["plain", "Project [2026]/br[1]", "back\\slash", "a**b ü", "logs:/~"]
KEEP_BEST = st.sampled_from(["--keep-best", "--no-keep-best"])
# What happens to a command, and at which batch or which change to the folder. An epoch has 15.
FAULTS = st.one_of(
    st.just(("none", 0)),
    st.tuples(st.sampled_from(["interrupt", "diverge", "crash"]), st.sampled_from([2, 9, 14])),
    st.tuples(st.just("crash among files"), st.integers(1, 16)),
)


def digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()


def saved_models(folder):
    """The weights of every sound save below ``folder``."""
    found = set()
    for store in (Store(x) for name in ("model", "checkpoints") for x in folder.rglob(name)):
        for saved in map(store.load, store.numbers()):
            for tree in ("params/", "state/params/", "best/0/"):
                found.add(digest(x for path, x in saved.arrays.items() if path.startswith(tree)))
    return found


class RunFolder(RuleBasedStateMachine):
    def __init__(self, train, valid, parent):
        super().__init__()
        self.train, self.valid, self.root = train, valid, Path(tempfile.mkdtemp(dir=parent))
        self.model, self.seen, self.seed = None, set(), 0

    @initialize(name=st.sampled_from(NAMES), keep_best=KEEP_BEST)
    def choose(self, name, keep_best):
        self.folder = self.root / "work" / name
        self.folder.mkdir(parents=True)
        (self.folder / "notes.txt").write_text("mine")
        self.start(keep_best, ("none", 0), overwrite=False, init_from=False)

    @rule(keep_best=KEEP_BEST, fault=FAULTS, overwrite=st.booleans(), init_from=st.booleans())
    def start(self, keep_best, fault, overwrite, init_from):
        self.seed += 1
        options = ["--overwrite"] * overwrite + ["--init-from", self.folder] * init_from
        self.run(fault, *self.train, "--epochs", 1, "--seed", self.seed, keep_best, *options)

    @rule(keep_best=KEEP_BEST, fault=FAULTS, init_from=st.booleans())
    def overwrite(self, keep_best, fault, init_from):
        self.start(keep_best, fault, True, init_from)

    @precondition(lambda self: (self.folder / "run.json").exists())
    @rule(keep_best=KEEP_BEST, fault=FAULTS, more=st.integers(0, 1))
    def resume_or_extend(self, keep_best, fault, more):
        epochs = json.loads((self.folder / "run.json").read_text())["settings"]["epochs"] + more
        status = self.run(fault, "train", "--resume", "--epochs", epochs, keep_best)
        assert status == 0 or fault[0] != "none"

    @rule(
        mistake=st.sampled_from(["--overwrite --b1 2", "--resume --l2 1", "--overwrite --valid x"])
    )
    def make_a_mistake(self, mistake):
        assert self.run(("none", 0), *self.train, *mistake.split()) in (1, 2)

    def run(self, fault, *arguments):
        before, crashed = contents(self.folder), self.root / "crashed"
        with self.injected(*fault, crashed):
            status, _, err = run_command(*arguments, "--out", self.folder)
        if crashed.exists():
            shutil.rmtree(self.folder)
            crashed.rename(self.folder)
        elif status in (1, 2) and "Run folder" not in err:
            assert contents(self.folder) == before, "a refusal changed the folder"
        elif status == 0:
            assert (self.folder / "summary.json").exists()
        self.check()
        return status

    def injected(self, kind, when, crashed):
        """A crash is a copy of the folder as it stood, which later takes the folder's place."""

        def crash(_=None):
            """A save may be under way, so copy until the folder has stood still for it."""
            while True:
                with contextlib.suppress(OSError):
                    shutil.copytree(self.folder, crashed)
                    if contents(crashed) == contents(self.folder):
                        return
                shutil.rmtree(crashed)

        if kind == "crash among files":
            return before_change(when, crash)
        actions = {
            "none": lambda batch: None,
            "interrupt": lambda batch: signal.raise_signal(signal.SIGINT),
            "diverge": lambda batch: batch[2].fill(np.nan),
            "crash": crash,
        }
        return at_batch(when, actions[kind])

    def check(self):
        assert (self.folder / "notes.txt").read_text() == "mine"
        assert len(list((self.root / "work").iterdir())) == 1
        status, out, err = run_command("evaluate", self.folder, "--test", self.valid, "--json")
        assert status == 0, f"no model loads: {err}"

        model = digest(jax.tree.leaves(Classifier.load(self.folder).params))
        if model != self.model and model in self.seen:
            assert self.model in saved_models(self.folder) or self.finished, "an older one is back"
        self.model = model
        self.seen.add(model)

        if self.finished and "unfinished" not in err:
            summary = json.loads((self.folder / "summary.json").read_text())
            assert summary["valid_accuracy"] == pytest.approx(json.loads(out)["accuracy"])
            assert model in saved_models(self.folder)
        else:
            assert "is unfinished" in err or "has saved nothing" in err or not self.has_record

    @property
    def finished(self):
        return (self.folder / "summary.json").exists()

    @property
    def has_record(self):
        return (self.folder / "run.json").exists()


@contextlib.contextmanager
def before_change(count, action):
    """Call ``action`` before the command renames, replaces or removes its ``count``-th file."""
    changes = []

    def counted(usual):
        def change(path, *arguments, **options):
            if os.path.lexists(path) and changes.append(path) is None and len(changes) == count:
                action()
            return usual(path, *arguments, **options)

        return change

    patches = {name: counted(getattr(os, name)) for name in ("rename", "replace", "unlink")}
    with mock.patch.multiple(os, **patches):
        yield


@pytest.mark.slow
def test_no_order_of_commands_loses_a_model_or_misreports_one(tiny, data, tmp_path):
    train = [*tiny, "--valid", data, "--schedule", "constant", "--checkpoint-every", 6]
    run_state_machine_as_test(
        lambda: RunFolder(train, data, tmp_path),
        settings=settings(max_examples=6, stateful_step_count=8, phases=[Phase.generate]),
    )
