"""The layers under JAX's transformations, in 16 bits and on meshes, and what they refuse."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

from optim_jax import layers
from tests.helpers import assert_close
from tests.layers.cases import CASES, bound, normal
from tests.meshes import both_kinds, mesh_of, shard

# The first case of each layer, whose first axis has 4 rows.
FIRST = [*{case.function: name for name, case in reversed(CASES.items())}.values()]
FIRST[FIRST.index("max_pool-ties")] = "max_pool-ceil"
each_layer = pytest.mark.parametrize("name", FIRST)


def first_result(name):
    fn, weights = bound(layers, CASES[name])
    return lambda *weights: jax.tree.leaves(fn(*weights))[0], weights


def with_gradient(fn):
    def loss(*weights):
        y = fn(*weights)
        return jnp.sin(y.astype(float)).sum(), y

    return lambda *weights: jax.grad(loss, range(len(weights)), has_aux=True)(*weights)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=pytest.mark.slow)
        for x in (*FIRST, "attention-long", "attention-bias", "conv-depthwise", "gru-large")
    ],
)
def test_first_and_second_derivatives_in_both_modes_are_finite_differences(name, x64):
    fn, weights = first_result(name)
    check_grads(jax.jit(fn), weights, 2, eps=1e-6, atol=1e-5, rtol=1e-5)


@each_layer
def test_mapped_in_bfloat16_it_is_the_layer_in_float32(name):
    fn, weights = first_result(name)
    weights = [w - w.mean().round() for w in weights]  # 16 bits cannot hold an offset as well
    stacks = [np.stack([w, w / 2]).astype(jnp.bfloat16) for w in weights]
    grads, y = jax.jit(jax.vmap(with_gradient(fn)))(*stacks)
    assert y.dtype == (jnp.float32 if "cross_entropy" in name else jnp.bfloat16)
    expected = jax.jit(with_gradient(fn))(*(x[1].astype("f4") for x in stacks))
    for x, wanted in zip(*map(jax.tree.leaves, ((grads, y), expected)), strict=True):
        assert np.linalg.norm(np.float32(x[1]) - wanted) <= 0.03 * np.linalg.norm(wanted)


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize("name", [*FIRST, "attention-long"])
def test_on_a_mesh_the_rows_stay_divided(name, kind, x64):
    (fn, weights), mesh = first_result(name), mesh_of(kind)

    def divided(i, w):
        has_rows = "attention" in name or (i == 0 and "embed" not in name)
        return shard(w, mesh, *["data" if has_rows else "model"] * (len(w) % 2 == 0))

    found = jax.jit(with_gradient(fn))(*map(divided, range(len(weights)), weights))
    assert_close(found, jax.jit(with_gradient(fn))(*weights), 1e-11)
    if found[1].ndim and "embed" not in name:
        assert found[1].sharding.spec[0] == "data"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["linear-rows", "conv-3 by 3", "lstm-usual", "gru-usual", "attention-causal"]
)
def test_under_shard_map(name, x64):
    fn, weights = first_result(name)
    specs = [P("data") if not i or "attention" in name else P() for i in range(len(weights))]
    mapped = jax.shard_map(fn, mesh=mesh_of(data=2), in_specs=tuple(specs), out_specs=P("data"))
    assert_close(*(jax.jit(with_gradient(f))(*weights) for f in (mapped, fn)), 1e-11)


@pytest.mark.parametrize(
    "name", ["conv-3 by 3", "max_pool-ceil", "batch_norm-training", "cross_entropy-each"]
)
def test_channels_may_come_last(name):
    case = CASES[name]
    fn, (x, *rest) = bound(layers, case)
    last = type(case)(**vars(case) | {"options": case.options | {"channels_last": True}})
    found = jax.tree.leaves(bound(layers, last)[0](np.moveaxis(x, 1, -1), *rest))[0]
    found = found if "cross_entropy" in name else np.moveaxis(found, -1, 1)
    assert_close(found, jax.tree.leaves(fn(x, *rest))[0], 1e-5)


@pytest.mark.parametrize("keys", [130, pytest.param(260, marks=pytest.mark.slow)])
def test_dropout_drops_its_share_of_the_weights_and_the_gradient_sees_the_same(keys):
    """With the identity as values, the result is the weights."""
    x, eye = normal(2, 2, keys, 2).astype("f4"), np.tile(np.eye(keys, dtype="f4"), (2, 2, 1, 1))
    attend = partial(layers.attention, x, x, is_causal=True, dropout_key=jax.random.key(0))
    whole = np.asarray(attend(eye))
    dropped, backward = jax.vjp(partial(attend, dropout_p=0.25), eye)
    is_kept = np.asarray(dropped) > 0
    assert is_kept[whole > 0].mean() == pytest.approx(0.75, abs=0.01)
    assert len({own.tobytes() for own in is_kept.reshape(4, -1)}) == 4
    assert_close(dropped, is_kept * whole / 0.75, 1e-6)
    assert_close(backward(eye)[0], dropped.mT, 1e-6)
    with jax.set_mesh(mesh_of(data=1)):
        assert_close(attend(eye, dropout_p=0.25, dropout_key=jax.random.key(0)), dropped, 1e-6)


def test_an_id_or_a_class_that_does_not_exist_gives_nan():
    ids = np.array([-1, 1, 3])
    assert np.isnan(layers.embedding(ids, np.eye(3))).all(1).tolist() == [True, False, True]
    losses = layers.cross_entropy(np.eye(3), ids, reduction="none")
    assert np.isnan(losses).tolist() == [True, False, True]


def test_cross_entropy_is_optaxs_and_has_no_gradient_where_nothing_counts():
    logits, labels = normal(3, 300).astype("f4"), np.array([156, 0, 255], "u1")
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, labels.astype(int)).mean()
    assert_close(layers.cross_entropy(logits, labels), expected, 1e-5)
    value, grads = jax.value_and_grad(layers.cross_entropy)(logits, np.full(3, -100))
    assert np.isnan(value)
    assert not grads.any()


X = np.ones((2, 3, 4), "f4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(layers.linear, X, X[0].T), "outputs by inputs"),
        (partial(layers.layer_norm, X, 3), r"does not end in \(3,\)"),
        (partial(layers.layer_norm, X, 4, np.ones(1)), r"parameters of shape \(4,\)"),
        (partial(layers.batch_norm, X, None, None), "unless it is training"),
        (partial(layers.batch_norm, X[0, :1], None, None, training=True), "more than one value"),
        (partial(layers.cross_entropy, X, np.ones((2, 3), int)), "classes on axis 1"),
        (partial(layers.cross_entropy, X, X, reduction="max"), "reduction must be"),
        (partial(layers.conv, X, np.ones((5, 2, 1))), "input of 3 channels"),
        (partial(layers.conv, X, np.ones((5, 3, 5))), "does not fit into"),
        (partial(layers.conv, X, X, stride=2, padding="same"), "stride of 1"),
        (partial(layers.conv, X, X, padding="full"), "padding must be"),
        (partial(layers.max_pool, X, 2, padding=2), "at most half"),
        (partial(layers.avg_pool, X, (2, 2)), "kernel_size must be"),
        (partial(layers.attention, X, X, X[:, :2]), "that fit"),
        (partial(layers.attention, X, X, X, X > 0), "the scores have"),
        (partial(layers.attention, X, X, X, np.ones((3, 3), int)), "whole numbers"),
        (partial(layers.attention, X, X, X, dropout_p=0.1), "needs a dropout_key"),
        (
            partial(layers.lstm, X, np.ones((6, 4)), np.ones((6, 2))),
            r"weight_ih must have shape \(8, 4\)",
        ),
        (partial(layers.embedding, np.array(0), X[0], 3), "has 3 rows"),
        (partial(layers.gelu, X, True), "'none' or 'tanh'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("name", ["linear-128 to 9", "attention-causal", "gru-large"])
def test_a_precision_that_is_set_for_the_call_holds_for_the_gradient(name):
    fn, weights = first_result(name)

    def loss(*weights):
        with jax.default_matmul_precision("highest"):
            return fn(*weights).sum()

    with jax.default_matmul_precision("default"):
        text = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*weights).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) >= 3
    assert all("HIGHEST" in line for line in products)
