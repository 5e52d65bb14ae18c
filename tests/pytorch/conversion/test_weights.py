"""Matching weights by name. NumPy arrays stand in for tensors."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optim_jax.pytorch import SGD, from_torch, load, to_torch
from tests.helpers import assert_close

W, B = np.arange(4.0).reshape(2, 2), np.array([5.0, 6.0])
LINEAR = {"fc.weight": W, "fc.bias": B}
DENSE = {"kernel": W.T, "bias": B}


def blank(tree):
    return jax.tree.map(np.zeros_like, tree)


def check_both_ways(weights, params, model_state=None, **options):
    here = from_torch(weights, params=blank(params), model_state=blank(model_state), **options)
    assert_close((here.params, here.model_state), (params, model_state))
    there = to_torch(blank(weights), params=params, model_state=model_state, **options)
    assert_close(there.model, weights)


@given(st.lists(st.integers(1, 3), min_size=2, max_size=5), st.data())
def test_a_kernel_of_any_rank_keeps_each_elements_meaning(shape, data):
    weight = np.arange(float(np.prod(shape))).reshape(shape)
    out, into, *window = (data.draw(st.integers(0, n - 1)) for n in shape)
    params = from_torch(
        {"weight": weight}, params={"kernel": np.zeros(shape[2:] + shape[1::-1])}
    ).params
    assert np.asarray(params["kernel"])[*window, into, out] == weight[out, into, *window]
    assert_close(to_torch({"weight": 0 * weight}, params=params).model, {"weight": weight})


@given(st.permutations(range(6)))
def test_any_layout_is_undone_on_the_way_back(order):
    weight = np.arange(6.0).reshape(2, 3)
    layouts = {"fc": lambda w: w.ravel()[order].reshape(3, 2)}
    params = {"fc": {"kernel": np.array(order, float).reshape(3, 2)}}
    check_both_ways({"fc.weight": weight}, params, layouts=layouts)


@pytest.mark.parametrize(
    ("module", "params"),
    [
        ("blocks.0", {"blocks": {0: DENSE}}),
        ("blocks.0", {"blocks": [DENSE]}),
        ("blocks.0", {"blocks_0": DENSE}),
        ("blocks.0.1", {"blocks_0_1": DENSE}),
        ("blocks.0", {"blocks": {"layers": {0: DENSE}}}),
        ("0", {"layers_0": DENSE}),
        ("fc", {"params": {"fc": DENSE}}),
    ],
)
def test_flaxs_spellings(module, params):
    check_both_ways({f"{module}.weight": W, f"{module}.bias": B}, params)


def test_exact_names_come_before_loose_ones():
    check_both_ways({"a.0.bias": B, "a_0.bias": -B}, {"a": [{"bias": B}], "a_0": {"bias": -B}})


@pytest.mark.parametrize("name", ["embedding", "scale", "weight"])
def test_only_kernels_are_transposed(name):
    check_both_ways({"m.weight": W}, {"m": {name: W}})


def test_running_statistics():
    weights = {"bn.weight": B, "bn.running_mean": 2 * B, "bn.running_var": 3 * B}
    weights["bn.num_batches_tracked"] = np.array(0)
    params, stats = {"bn": {"scale": B}}, {"bn": {"mean": 2 * B, "var": 3 * B}}
    check_both_ways(weights, params, stats)
    check_both_ways(weights, params, {"batch_stats": stats})
    with pytest.raises(ValueError, match=r"(?s)left over.*bn\.running_var.*model_state="):
        from_torch(weights, params=params)


def test_the_longest_renamed_prefix_wins_and_is_made_of_whole_parts():
    weights = {"module.fc.weight": W, "module.fc.bias": B, "module.fc2.in_proj_weight": -W}
    rename = {"module": "", "module.fc": "head/Dense_0", "module.fc2.in_proj_weight": "qkv/kernel"}
    check_both_ways(weights, {"head": {"Dense_0": DENSE}, "qkv": {"kernel": -W.T}}, rename=rename)


def test_ignored_names_keep_their_values_on_each_side():
    weights = LINEAR | {"head.weight": np.ones((3, 2)), "mask": np.ones(1)}
    params = {"fc": DENSE, "head": {"kernel": np.full((2, 5), 2.0)}, "new": B}
    ignore = ["head.weight", "mask", "new"]
    here = from_torch(weights, params=params | {"fc": blank(DENSE)}, ignore=ignore)
    assert_close(here.params, params)
    assert_close(to_torch(weights | blank(LINEAR), params=params, ignore=ignore).model, weights)


def test_tied_weights():
    tied, params = {"embed.weight": W, "head.weight": W}, {"embed": {"embedding": -W}}
    assert_close(from_torch(tied, params=params).params, {"embed": {"embedding": W}})
    assert_close(to_torch(tied, params=params).model, {"embed.weight": -W, "head.weight": -W})
    with pytest.raises(ValueError, match="are tied in PyTorch"):
        to_torch(tied, params=params | {"head": {"kernel": W}})

    copies = tied | {"head.weight": W.copy()}
    with pytest.raises(ValueError, match=r"left over.*head\.weight"):
        from_torch(copies, params=params)
    check_both_ways(copies, {"embed": {"embedding": W}}, rename={"head": "embed"})
    with pytest.raises(ValueError, match="their values differ"):
        from_torch(tied | {"head.weight": -W}, params=params, rename={"head": "embed"})


def test_the_result_has_the_templates_dtypes_and_shares_no_memory():
    weights = {"a": np.ones(64, "f4"), "b": B}
    params = {"a": jnp.zeros(64), "b": jax.ShapeDtypeStruct((2,), jnp.bfloat16)}
    params = from_torch(weights, params=params).params
    weights["a"][:] = 7
    assert_close(params, {"a": np.ones(64), "b": B})
    assert params["b"].dtype == jnp.bfloat16


def test_one_error_lists_everything():
    weights = {"fc.weight": np.zeros((1, 2)), "fc.bias": B, "old.bias": -B}
    with pytest.raises(ValueError, match="do not match") as error:
        from_torch(weights, params={"fc": DENSE, "new": DENSE})
    assert str(error.value).splitlines()[1:4] == [
        "  fc.weight has shape (1, 2), which becomes (2, 1), but fc/kernel has shape (2, 2)",
        "  missing from PyTorch's weights: new/bias, new/kernel",
        "  left over in PyTorch's weights: old.bias",
    ]


@pytest.mark.parametrize("convert", [from_torch, to_torch])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"f": "fc"}}, "rename has 'f'"),
        ({"rename": {"fc": None}}, "rename must map"),
        ({"ignore": "head"}, "ignore has 'head'"),
        ({"layouts": {"head": np.flip}}, "layouts has 'head'"),
        ({"layouts": {"fc.weight": lambda w: 2 * w}}, "only rearrange"),
        ({"layouts": {"fc.weight": lambda w: w.reshape(3)}}, r"layout of fc\.weight fails"),
        ({"params": {"fc": DENSE | {"scale": W}}}, "could be any of fc/kernel, fc/scale"),
        ({"model_state": {"fc": {"bias": B}}}, "fc/bias occurs twice"),
        ({"model": {"epoch": 3, "model": LINEAR}}, "whole checkpoint"),
        ({"model": [W, B]}, "model must be or have a state_dict"),
        ({"tx": SGD()}, "(need an|pass) optimizer"),
    ],
)
def test_bad_input_is_named(convert, options, message):
    with pytest.raises(ValueError, match=message):
        convert(**{"model": LINEAR, "params": {"fc": DENSE}} | options)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [(1e6, "f2", "too large for float16"), (1j, "f4", "is complex"), (0.5, "i4", "integers")],
)
def test_a_cast_that_destroys_a_value_is_refused(value, dtype, message):
    with pytest.raises(ValueError, match=message):
        from_torch({"w": np.array([value])}, params={"w": np.zeros(1, dtype)})


def test_reading_a_file_without_pytorch_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"\.\[torch\]"):
        load(tmp_path / "model.pt")
