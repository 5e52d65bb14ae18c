"""The command on Ray. These runs share warm actors, whose cluster is joined already."""

import contextlib
import json

import numpy as np
import pytest

from benchmarks.asynchronous import RECIPES
from optim_jax.text.runs import fit

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("warm_actors")]
ADAPTIVE = ["rmsprop", "adam", "adamax", "adagrad", "adadelta"]


@pytest.fixture
def ray_options(address, monkeypatch):
    monkeypatch.setattr(fit, "joined", contextlib.nullcontext)
    return ["--ray-address", address, "--shards", 2]


def read(folder, name):
    text = (folder / name).read_text()
    return json.loads(text) if name.endswith("json") else list(map(json.loads, text.splitlines()))


@pytest.mark.parametrize(
    "case",
    [
        *(f"{name} --workers 2 --mode {mode}" for name in ADAPTIVE for mode in ("global", "local")),
        *(f"{name} --workers 2 --period 2" for name in ("downpour", "eamsgd", "diloco")),
        "adam",
        "adam --workers 2 --preset best --members 2 --freeze embed --bfloat16",
    ],
)
def test_every_optimizer_with_a_server_trains(cli, tiny, ray_options, tmp_path, case):
    options = "--epochs 12 --dropout 0 --word-dropout 0 --embedding-scale 1 --optimizer".split()
    status, out, err = cli(*tiny, *options, *case.split(), *ray_options, "--out", tmp_path)
    assert status == 0, err
    records = read(tmp_path, "metrics.jsonl")
    assert records[-1]["loss"] < records[0]["loss"]
    summary = read(tmp_path, "summary.json")
    assert sum(x["examples"] for x in records) == 12 * (120 - summary["valid_examples"])
    assert "mean staleness" in out
    assert (tmp_path / "curves.png").exists()


def test_real_text_ends_within_two_points_of_the_mesh(cli, ray_options, tmp_path):
    """With 2 workers, 2 shards and the tester.

    Each rule trains until its accuracy levels off. While that still climbs, the order in which
    pushes happen to arrive moves it by up to 4 points; at the end, by about one.
    """
    options = "train --workers 2 --keep-best --valid-fraction 0.25 --embedding 32 --projection 32"
    options += " --filters 96 --hidden 96 --no-calibrate --overwrite --optimizer"

    def score(recipe, *more):
        more = *more, "--epochs", 12 if recipe.startswith("adam") else 30
        status, _, err = cli(*options.split(), *recipe.split(), *more, "--out", tmp_path)
        assert status == 0, err
        return read(tmp_path, "summary.json")["valid_accuracy"]

    mesh, ray = (np.array([score(x, *more) for x in RECIPES]) for more in ([], ray_options))
    print(mesh, ray)
    assert ray.min() > 0.65
    assert ray.mean() > mesh.mean() - 0.02


def test_an_encoder_and_thresholds_are_saved_with_the_best_centre(
    cli, tiny, bert, data, ray_options, tmp_path
):
    options = "--multi-label --class-weight balanced --members 1 --workers 2 --learning-rate 0.02"
    more = [*options.split(), "--encoder", bert, "--test", data, *ray_options, "--out", tmp_path]
    for again in ["--epochs", 15], ["--epochs", 16, "--resume"]:
        status, _, err = cli(*tiny, *more, *again)
        assert status == 0, err
        report = json.loads(cli("evaluate", tmp_path, "--test", data, "--json").out)
        assert report["micro_f1"] == read(tmp_path, "summary.json")["test_micro_f1"] > 0.8
        assert {x["threshold"] for x in report["labels"].values()} != {0.5}
