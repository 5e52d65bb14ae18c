"""A run from an earlier model keeps its labels and settings, and validates on unseen texts."""

import json
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from optim_jax.checkpoint.store import Store
from optim_jax.cli.train import read_options
from optim_jax.data.examples import Example
from optim_jax.data.splits import BLANK, ROWS_PER_LABEL, Memory, divide
from optim_jax.errors import InputError
from optim_jax.text import Classifier, TextClassifier
from optim_jax.text.runs.fit import read_task
from optim_jax.text.runs.origin import resolve
from optim_jax.text.runs.presets import preset, with_defaults
from optim_jax.text.runs.settings import Settings
from tests.commands import FILLERS, TOPICS, at_batch, contents
from tests.helpers import assert_close

FIXTURES = Path(__file__).parents[1] / "fixtures"
RNG = np.random.default_rng(1)
PETS = [" ".join(RNG.permutation([*RNG.choice(FILLERS, 1 + i % 8), "dog"])) for i in range(24)]
PROBES = ["my secret agent", "the salt is new", "a pear", "my new dog"]


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    path = tmp_path_factory.mktemp("pets") / "pets.csv"
    path.write_text("text,label\n" + "".join(f"{text},pet\n" for text in PETS))
    return path


def texts_of(split):
    return {row.text for row in split.examples}


def rows_of(label, count, name="row"):
    return [Example(f"{label} {name} {i}", (label,)) for i in range(count)]


def divided(rows, earlier=BLANK, fraction=0.1, seed=0):
    labels = sorted({*earlier.labels, *(row.labels[0] for row in rows)})
    return divide("rows", rows, labels, fraction, seed, False, earlier)


def test_a_file_of_one_new_label_costs_no_old_one(cli, trained, data, pets, tmp_path):
    status, _, err = cli("train", "--train", pets, "--init-from", trained[0], "--out", tmp_path)
    assert status == 0, err
    assert Classifier.load(tmp_path).predict(PROBES) == [*TOPICS, "pet"]
    assert json.loads(cli("evaluate", tmp_path, "--test", data, "--json").out)["accuracy"] > 0.95
    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert [settings[x] for x in ("learning_rate", "batch_size", "epochs")] == [0.03, 8, 8]
    longest = [max(x, key=len).split(",")[0] for x in (PETS, data.read_text().splitlines())]
    assert not any(text.encode() in x for text in longest for x in contents(tmp_path).values())
    (other := tmp_path / "more.csv").write_text("text,label\na tall oak,tree\n")
    third = read_task(Settings().changed(train=other, init_from=tmp_path))
    assert not third.splits.earlier.invented  # the rows are those of both earlier files
    assert third.splits.rehearsed > 108 + len(PETS) / 2
    assert json.loads((tmp_path / "summary.json").read_text())["valid_examples"] > len(PETS) / 4


def test_labels_go_only_when_that_is_asked_for(trained, pets, tmp_path):
    (path := tmp_path / "two.csv").write_text(pets.read_text() + "a mole,007\n")
    settings = Settings().changed(train=path, init_from=trained[0], drop_labels=True)
    task = read_task(settings)
    assert task.classifier.labels == ["007", "pet"]
    assert (task.train.ids >= 0).all()


@pytest.mark.parametrize("lost", [[], ["trained-rows.json"]])
def test_validation_has_no_text_that_the_earlier_model_trained_on(trained, data, tmp_path, lost):
    """Without the record, the run's own file is read again."""
    folder = shutil.copytree(trained[0], tmp_path / "run", ignore=shutil.ignore_patterns(*lost))
    before = read_task(Settings().changed(train=data))
    after = read_task(Settings().changed(train=data, init_from=folder, seed=1, valid_fraction=0.5))
    assert texts_of(after.valid) == texts_of(before.valid) - texts_of(before.train) != set()


def test_what_was_seen_is_remembered_over_generations():
    old = rows_of("a", 30) + rows_of("b", 30)
    first = divided(old)
    second = divided(rows_of("c", 30), Memory.from_data(first.memory().as_data(), old))
    shouted = [row._replace(text=row.text.upper()) for x in "abc" for row in rows_of(x, 30)]
    third = divided(shouted, second.memory(), seed=1)
    assert (second.rehearsed, third.rehearsed) == (54, 0)
    assert texts_of(first.valid) < texts_of(second.valid)
    assert {text.lower() for text in texts_of(third.valid)} == texts_of(second.valid)


def test_a_score_that_would_speak_only_for_the_new_label_is_not_given():
    old = rows_of("a", 30) + rows_of("b", 30)
    earlier = divided(old, fraction=0).memory()
    for rows in (old, rows_of("c", 30), old + rows_of("c", 30)):
        assert divided(rows, earlier).valid.examples == []


def test_the_file_overrules_earlier_rows_and_does_not_drown_them():
    earlier = divided(rows_of("a", 1000) + rows_of("b", 10), fraction=0).memory()
    assert len(earlier.train) == ROWS_PER_LABEL + 10
    moved = rows_of("b", 1)[0]._replace(labels=("c",))
    train = divided([*rows_of("c", 599), moved], earlier, fraction=0).train.examples
    totals = [sum(row.weight for row in train if row.labels == (x,)) for x in "abc"]
    assert totals == pytest.approx([600, 9, 600])
    lopsided = divided(rows_of("a", 1, "new") + rows_of("b", 100, "new"), earlier)
    assert lopsided.rehearsed == len(earlier.train)


@pytest.mark.parametrize(
    ("before", "options", "expected"),
    [
        ({"encoder": "bert"}, "", {"learning_rate": 0.0015, "batch_size": None}),
        ({"encoder": "bert"}, "--fine-tune", {"batch_size": 32, "valid_fraction": 0}),
        ({"encoder": "bert"}, "--patience 2", {"valid_fraction": 0.1}),
        ({"preset": "best", "l2": 0.5}, "", {"learning_rate": 0.004, "epochs": 16, "l2": 0.5}),
        ({"preset": "best", "l2": 0.5}, "--preset default", {"learning_rate": 0.002, "l2": 0}),
        ({"multi_label": True, "max_tokens": 7}, "", {"multi_label": True, "max_tokens": 7}),
        ({"b1": 0.5, "dropout": 0.0}, "--optimizer sgd", {"b1": None, "dropout": 0}),
        ({"b1": 0.5, "dropout": 0.0}, "--dropout 0.3", {"b1": 0.5, "dropout": 0.3}),
        ({"workers": 8, "period": 16}, "--workers 1 --period 1", {"clip_norm": None}),
    ],
)
def test_the_earlier_settings_are_the_defaults(monkeypatch, before, options, expected):
    stored = with_defaults(preset(**before), before)
    data = {"settings": stored.flat(), "max_tokens": stored.data.max_tokens}
    monkeypatch.setattr("optim_jax.text.saves.stored_description", lambda run: data)
    arguments = ["--init-from", "run", *options.split()]
    flat = resolve(read_options(arguments)[0]).settings.flat()
    assert {name: flat[name] for name in expected} == expected


@pytest.mark.slow
def test_a_run_that_replaces_its_source_resumes_to_the_same_end(cli, trained, pets, tmp_path):
    whole, cut = (shutil.copytree(trained[0], tmp_path / name) for name in ("whole", "cut"))
    start = ["train", "--train", pets, "--overwrite", "--init-from"]
    assert cli(*start, whole, "--out", whole).status == 0
    with at_batch(20, lambda _: signal.raise_signal(signal.SIGTERM)):
        assert cli(*start, cut, "--out", cut).status == 143
    shutil.rmtree(cut / "replaced-run")
    (cut / "trained-rows.json").rename(tmp_path / "aside")
    assert "trained-rows.json is missing" in cli("train", "--out", cut, "--resume").err
    (tmp_path / "aside").rename(cut / "trained-rows.json")
    assert cli("train", "--out", cut, "--resume").status == 0
    assert_close(Classifier.load(cut).params, Classifier.load(whole).params, 0)


@pytest.mark.slow
def test_a_model_whose_rows_are_lost_keeps_its_labels_too(cli, trained, pets, tmp_path):
    saved = Store(trained[0] / "model").read()
    old = Classifier.load(trained[0])
    data = saved.data | {"data": "of other examples"}
    Store(tmp_path / "old/model").save({"params": old.params}, data)
    options = "--train", pets, "--init-from", tmp_path / "old", "--out", tmp_path / "new"
    status, out, err = cli("train", *options)
    assert (status, "Validation" in out) == (0, False), err
    new = Classifier.load(tmp_path / "new")
    assert (new.labels, new.predict(PROBES[:3])) == ([*TOPICS, "pet"], [*TOPICS])
    assert_close(new.params["conv"], old.params["conv"], 0)


@pytest.mark.slow
def test_a_fine_tuned_model_of_an_earlier_format_starts_a_run():
    run = FIXTURES / "format-4/encoder"
    estimator = TextClassifier(init_from=run, epochs=1).fit(PETS, [["pet"]] * len(PETS))
    old, new = Classifier.load(run), estimator.classifier_
    assert (new.labels, new.model) == (sorted([*old.labels, "pet"]), old.model)
    assert (
        new.thresholds
        == np.insert(old.thresholds, new.labels.index("pet"), np.median(old.thresholds)).tolist()
    )


@pytest.mark.slow
def test_an_estimator_goes_on_from_a_saved_one_or_from_a_run(trained, data, tmp_path):
    texts, labels = zip(*(x.split(",") for x in data.read_text().splitlines()[1:]), strict=True)
    with pytest.raises(InputError, match="the earlier model has '007'"):
        TextClassifier(init_from=trained[0]).fit(PETS, [7] * len(PETS))
    first = TextClassifier.load(trained[0])
    first.fit(texts, [10 * list(TOPICS).index(label) for label in labels])
    first.set_params(learning_rate=9).save(tmp_path / "first")
    TextClassifier.load(tmp_path / "first").save(tmp_path / "copy")
    second = TextClassifier(init_from=tmp_path / "copy").fit(PETS, [5.0] * len(PETS))
    assert second.classes_.tolist() == [0, 5, 10, 20]
    assert second.predict(PROBES[:3]).tolist() == [0, 10, 20]
    assert second.score(PETS, [5] * len(PETS)) > 0.5
    stored = [pickle.dumps(first), *contents(tmp_path / "first").values()]
    assert not any(max(texts, key=len).encode() in x for x in stored)
    assert len(second.history_) == 8
