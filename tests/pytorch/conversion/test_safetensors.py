"""Safetensors files, whole and sharded. None of this needs PyTorch."""

import json
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from optim_jax import pytorch
from tests.helpers import assert_close

WEIGHTS = {"fc.weight": np.arange(6.0, dtype="f4").reshape(2, 3), "fc.bias": np.ones(2, "f4")}
PARAMS = {"fc": {"kernel": WEIGHTS["fc.weight"].T, "bias": WEIGHTS["fc.bias"]}}
BLANK = {"fc": {"kernel": np.zeros((3, 2), "f4"), "bias": np.zeros(2, "f4")}}


@pytest.fixture(autouse=True)
def without_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


def shard(folder, **changes):
    places = {name: f"model-0000{i}-of-00002.safetensors" for i, name in enumerate(WEIGHTS, 1)}
    for name, file in places.items():
        save_file({name: WEIGHTS[name]}, folder / file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places | changes}))
    return index


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_a_file_or_its_folder(tmp_path, dtype):
    save_file({k: x.astype(dtype) for k, x in WEIGHTS.items()}, tmp_path / "Net.safetensors")
    for path in tmp_path, str(tmp_path / "Net.safetensors"):
        assert_close(pytorch.from_torch(path, params=BLANK).params, PARAMS)


def test_shards_by_their_index_or_their_folder(tmp_path):
    for path in shard(tmp_path), tmp_path:
        assert_close(pytorch.from_torch(path, params=BLANK).params, PARAMS)


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("gone.safetensors", "gone.safetensors, which is missing"),
        ("../other.safetensors", "not a shard in its folder"),
        ("model-00001-of-00002.safetensors", "its shards lack: fc.bias"),
    ],
)
def test_a_wrong_index_is_explained(tmp_path, place, cause):
    with pytest.raises(ValueError, match=cause):
        pytorch.load(shard(tmp_path, **{"fc.bias": place}))


@pytest.mark.parametrize("length", [0, 20, -4])
def test_a_truncated_file_is_named(tmp_path, length):
    save_file(WEIGHTS, path := tmp_path / "model.safetensors")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        pytorch.load(path)


def test_a_square_matrix_beside_ones_that_are_stored_as_kernels_is_refused():
    weights = {"up.weight": np.zeros((2, 4)), "mix.weight": np.arange(4.0).reshape(2, 2)}
    params = {name.split(".")[0]: {"kernel": x} for name, x in weights.items()}
    with pytest.raises(ValueError, match=r"square mix\.weight"):
        pytorch.from_torch(weights, params=params, layouts={"up.weight": np.asarray})
    assert_close(
        pytorch.from_torch(weights, params=params, layouts={"*": np.asarray}).params, params
    )
