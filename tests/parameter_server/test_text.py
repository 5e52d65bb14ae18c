"""The command on Ray. These runs share warm actors, whose cluster is joined already."""

import contextlib
import json

import pytest

from benchmarks.asynchronous import RECIPES
from optim_jax.text import fit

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
    options = "--epochs 30 --dropout 0 --word-dropout 0 --embedding-scale 1 --optimizer".split()
    status, out, err = cli(*tiny, *options, *case.split(), *ray_options, "--out", tmp_path)
    assert status == 0, err
    records = read(tmp_path, "metrics.jsonl")
    assert records[-1]["loss"] < records[0]["loss"]
    summary = read(tmp_path, "summary.json")
    assert sum(x["examples"] for x in records) == 30 * (120 - summary["valid_examples"])
    assert "mean staleness" in out
    assert (tmp_path / "curves.png").exists()


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.split()[0])
def test_real_text_ends_within_two_points_of_the_mesh(cli, ray_options, tmp_path, recipe):
    """On the built-in docstrings, with 2 workers, 2 shards and the tester."""
    options = "train --workers 2 --keep-best --valid-fraction 0.25 --epochs 12 --embedding 32"
    options += f" --projection 32 --filters 96 --hidden 96 --optimizer {recipe}"
    scores = []
    for name, more in (("mesh", []), ("ray", ray_options)):
        status, _, err = cli(*options.split(), *more, "--out", tmp_path / name)
        assert status == 0, err
        scores.append(read(tmp_path / name, "summary.json")["valid_accuracy"])
    print(scores)
    assert scores[1] > max(scores[0] - 0.02, 0.6)
