import hashlib
import json
import re
import shutil

import jax
import numpy as np
import pytest
from scipy import stats

from optim_jax.checkpoint.store import locked
from optim_jax.models import as_function
from optim_jax.text import Classifier
from optim_jax.text.runs.fit import read_task
from optim_jax.text.runs.optimizer import RULES
from optim_jax.text.runs.presets import PRESETS, optimizer_of, preset
from optim_jax.text.runs.trainers import build_engine
from tests.commands import contents
from tests.helpers import assert_close


def test_a_run_learns_reports_and_fills_its_folder(trained):
    folder, (status, out, err) = trained
    assert status == 0, err
    assert "text from column 1 ('text'), labels from column 2 ('label')" in err
    assert "108 training and 12 validation rows" in err
    assert f"on {jax.default_backend().upper()}" in err
    assert out.count("examples/s") == 8
    assert out.count("    -> ") == 5

    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["train_examples"], summary["labels"]) == (120, ["007", "NA", "[red]fruit"])
    assert summary["test_accuracy"] > 0.95
    assert summary["wall_seconds"] > 108 / summary["examples_per_second"] > 0
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [(r["epoch"], r["examples"]) for r in records] == [(i + 1, 108) for i in range(8)]
    assert records[-1]["loss"] < np.log(2) < records[0]["loss"]
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_finished_run_is_protected_and_can_be_extended(cli, tiny, trained, data, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "run")
    other = tmp_path / "other.csv"
    other.write_text(data.read_text().replace("spy", "mole"))
    before = contents(folder)
    for arguments, message in [
        (tiny, "add --resume or --overwrite"),
        ([*tiny, "--overwrite", "--valid", tmp_path / "no.csv"], "no.csv: No such file"),
        (["train", "--resume", "--batch-size", 4], "--batch-size is 4, but the run"),
        (["train", "--resume", "--epochs", 2], "has reached epoch 8"),
        (["train", "--resume", "--train", other], "examples are not those of the run"),
    ]:
        status, _, err = cli(*arguments, "--out", folder)
        assert (status, message in err) == (1, True), err
    assert cli(*tiny, "--overwrite", "--b1", 2, "--out", folder).status == 2
    with locked(folder):
        assert "another run is using" in cli("train", "--out", folder, "--resume").err
    assert contents(folder) == before

    status, out, _ = cli("train", "--out", folder, "--resume", "--epochs", 9)
    assert (status, out.count("examples/s")) == (0, 1)
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 9


@pytest.mark.slow
def test_overwriting_with_frozen_vectors_and_early_stopping(cli, tiny, trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    (tmp_path / "vectors").write_text("spy 1 2 3\napple 4 5 6\n")
    options = "--overwrite --freeze embed --noise 0.01 --l2 0.01 --patience 1 --max-tokens 5"
    status, out, err = cli(
        *tiny, *options.split(), "--vectors", tmp_path / "vectors", "--out", folder
    )
    assert status == 0, err
    assert "Stopped early" in out
    assert "text(s) to 5 tokens" in err
    classifier = Classifier.load(folder)
    assert classifier.params["embed"]["embedding"][classifier.vocabulary.ids["spy"]].tolist() == [
        1,
        2,
        3,
    ]
    assert (folder / "notes.txt").read_text() == "mine"


def test_another_runs_weights_start_a_run_with_new_words_and_labels(trained, data, tmp_path):
    path = tmp_path / "more.csv"
    path.write_text(data.read_text() + "a brand new topic,00\n")
    task = read_task(preset("default").changed(train=path, init_from=trained[0]))
    old, params = Classifier.load(trained[0]), task.initial_params(0)
    assert task.classifier.labels == ["00", *old.labels]
    assert task.classifier.vocabulary.words == [*old.vocabulary.words, "brand", "topic"]
    params["embed"]["embedding"] = params["embed"]["embedding"][:-2]
    params["output"] = jax.tree.map(lambda w: w[..., 1:], params["output"])
    assert_close(params, old.params)


@pytest.mark.parametrize("members", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_command_draws_its_weights_as_the_model_does(data, members):
    task = read_task(
        preset("default").changed(train=data, filters=300, hidden=200, members=members)
    )
    _, drawn, _ = as_function(task.classifier.module(jax.random.key(0)))
    ours = task.initial_params(0)
    assert not ours["embed"]["embedding"][:2].any()
    if members > 1:  # a layer's weights, over all members, are one sample
        for params in (ours, drawn):
            for name in params.keys() - {"embed"}:
                params[name] = jax.tree.map(lambda *w: np.stack(w), *params[name].values())
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(drawn), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert stats.ks_2samp(a.ravel(), b.ravel()).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("model", [{}, {"members": 2, "subwords": 50}])
def test_lazy_embeddings_give_plain_sgds_weights(data, tmp_path, model):
    path = tmp_path / "more.csv"
    path.write_text(data.read_text() + "apples and agents,007\n")  # words that share pieces

    def weights(lazy):
        sizes = {"filters": 8, "hidden": 8, "optimizer": "optim.sgd", "lazy_embeddings": lazy}
        task = read_task(settings := preset("default").changed(train=path, **sizes, **model))
        engine = build_engine(
            task.classifier, optimizer_of(settings), settings.training, len(task.batches)
        )
        return engine.train(task.initial_params(0), task.batches.epoch, epochs=2).state.params

    assert_close(weights(True), weights(False), 1e-6)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_for_accelerators(data, platform):
    options = {"noise": 0.01, "l2": 1e-4, "clip_norm": 5.0, "bfloat16": platform == "tpu"}
    task = read_task(settings := preset("default").changed(train=data, batch_size=1, **options))
    step = build_engine(
        task.classifier, optimizer_of(settings), settings.training, len(task.batches)
    ).step
    state = jax.eval_shape(step.init, task.classifier.shapes)
    exported = jax.export.export(step.jitted, platforms=[platform])(state, task.batches.epoch(1)[0])
    assert exported.platforms == (platform,)
    assert "stablehlo.dot_general" in exported.mlir_module()
    assert "stablehlo.while" not in exported.mlir_module()  # the CPU's loops are left out


def test_the_fingerprint_is_that_which_stored_runs_have(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\tlabel\nsay "é" \\ 今\tü\nb\tc\n', "utf-8")
    task = read_task(preset("default").changed(train=path, valid_fraction=0.0))
    rows = json.dumps(['say "é" \\ 今', ["ü"]]) + json.dumps(["b", ["c"]])
    assert task.fingerprint == hashlib.sha256(f"{rows}\n\n".encode()).hexdigest()


def test_the_split_follows_the_seed_and_covers_every_label(data):
    a, b, c = (read_task(preset("default").changed(train=data, seed=seed)) for seed in (1, 1, 2))
    assert a.valid.examples == b.valid.examples != c.valid.examples
    assert np.bincount(a.valid.ids[:, 0]).tolist() == [4, 4, 4]
    assert not set(a.valid.examples) & set(a.train.examples)


@pytest.mark.parametrize("recipe", PRESETS)
def test_every_optimizer_name_has_working_defaults(recipe):
    for name in RULES:
        tx = optimizer_of(preset(recipe).changed(optimizer=name)).build(100)
        init = jax.vmap(tx.init, axis_name="workers")
        assert jax.tree.leaves(jax.eval_shape(init, np.ones((1, 3), "f4")))


def test_optimizer_options_reach_the_rule():
    options = {"learning_rate": 0.5, "momentum": 0.5, "lr_decay": 1.0, "set": ["nesterov=true"]}
    tx, g = optimizer_of(preset("original").changed(optimizer="optim.sgd", **options)).build(9), 1.0
    first, state = tx.update(g, tx.init(g))
    assert (first, tx.update(g, state)[0]) == (-0.75, -0.4375)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--optimizer adma", "--optimizer 'adma' is unknown; there are adadelta"),
        ("--momentum 0.9", "adam has no momentum"),
        ("--optimizer sgd --weight-decay 0.1", "optim.sgd has"),
        ("--set b1", "NAME=VALUE"),
        ("--learning-rate -1", "learning_rate must be"),
        ("--epochs 0", "epochs must be"),
        ("--members 1000", "members must be at most"),
        ("--subwords -1", "subwords must be"),
        ("--dropout 1", "dropout must be"),
        ("--hidden 2000000000", "the limit is"),
        ("--encoding klingon", "not a text encoding"),
        ("--label-column nope", "matches no column; it has 'text', 'label'"),
        ("--valid-fraction 0 --patience 2", "need validation rows"),
        ("--optimizer lbfgs --clip-norm 1", "clipping cannot be used with L-BFGS"),
        ("--resume", "needs --out"),
    ],
)
def test_a_mistake_gives_a_message_and_leaves_no_folder(refused, tiny, options, message):
    assert message in refused(*tiny, *options.split())


def test_a_folder_with_someone_elses_model_is_left_alone(cli, tiny, tmp_path):
    (tmp_path / "model").mkdir()
    assert "not a run folder but has model" in cli(*tiny, "--out", tmp_path, "--overwrite").err


@pytest.mark.slow
def test_a_diverging_run_names_the_step(cli, tiny, tmp_path):
    options = "--preset original --optimizer sgd --learning-rate 1e30"
    status, _, err = cli(*tiny, *options.split(), "--out", tmp_path)
    assert status == 1
    # Which overflows first depends on the processor's way of adding.
    assert re.search("error: step 2: the (value|gradient) of conv/bias is not finite", err)
