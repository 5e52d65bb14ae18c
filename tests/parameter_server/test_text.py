"""The command on Ray. These runs share warm actors, so the address is only checked."""

import json

import pytest

from optim_jax.text import on_ray

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("warm_actors")]
ADAPTIVE = ["rmsprop", "adam", "adamax", "adagrad", "adadelta"]


@pytest.fixture
def ray_options(address, monkeypatch):
    train = on_ray.train_on_ray
    monkeypatch.setattr(
        on_ray, "train_on_ray", lambda *args, **kwargs: train(*args, **kwargs | {"address": None})
    )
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
