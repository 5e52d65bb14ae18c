import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import optim_jax as oj
from optim_jax.models import MLP, TextCNN, as_function, pack
from optim_jax.models.packing import Capacity, pad
from optim_jax.models.pooling import convolve_and_pool
from tests.helpers import assert_close, reference

RECORDED = reference("text_cnn")


@functools.cache
def small(width=2, **options):
    sizes = {"embedding": 4, "projection": 5, "filters": 6, "hidden": 4, "width": width}
    return as_function(TextCNN(12, 3, **sizes, **options, rngs=nnx.Rngs(0)))[:2]


def from_torch(weights):
    w = {name: np.array(value) for name, value in weights.items()}
    names = {"project": "word", "conv": "conv", "hidden": "hidden", "output": "out"}
    params = {ours: {"kernel": w[f"{x}_w"].T, "bias": w[f"{x}_b"]} for ours, x in names.items()}
    params["conv"]["kernel"] = params["conv"]["kernel"].reshape(RECORDED["conv_width"], -1, 6)
    return params | {"embed": {"embedding": w["embedding"]}}


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "matrix"])
@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["optimizer"])
def test_recorded_runs_of_cnn_lua(case, packed, x64):
    forward, _ = small()
    tokens, labels = np.array(RECORDED["train_tokens"]), np.array(RECORDED["train_labels"])
    step = oj.make_train_step(
        forward,
        oj.make_optimizer({"name": case["optimizer"], **case["args"]}),
        criterion=lambda log_probs, y: -log_probs[jnp.arange(4), y],
        l1=case["l1"],
        l2=case["l2"],
    )
    state, objective = step.init(from_torch(case["initial"])), []
    valid, predict = pack(RECORDED["valid_tokens"]), jax.jit(forward)
    assert_close(predict(state.params, valid), np.array(case["initial_log_probs"]), 1e-10)
    for b in case["batch_order"]:
        rows = tokens[4 * b : 4 * b + 4]
        inputs = pad(pack(rows), Capacity(4, 12, 4)) if packed else rows
        state, metrics = step(state, (inputs, labels[4 * b : 4 * b + 4]))
        objective.append(metrics["loss"] + metrics["penalty"])
    assert_close(objective, case["objective"], 1e-10)
    assert_close(step.eval_params(state), from_torch(case["final"]), 1e-10)
    log_probs = predict(step.eval_params(state), valid)
    assert_close(log_probs, np.array(case["final_log_probs"]), 1e-10)
    right = jnp.array([[*ids, -1][:2] for ids in RECORDED["valid_labels"]])
    assert oj.metrics.accuracy_any(log_probs, right).mean() == case["valid_accuracy"]


def plain(params, tokens, lengths):
    """The model written the usual way, on padded rows. Of tied windows the first wins."""

    def dense(name, x):
        return x @ params[name]["kernel"] + params[name]["bias"]

    kernel = params["conv"]["kernel"]
    embedded = params["embed"]["embedding"][tokens] * (tokens > 1)[..., None]
    scores = params["conv"]["bias"] + jax.lax.conv_general_dilated(
        jnp.tanh(dense("project", embedded)),
        kernel,
        (1,),
        "VALID",
        None,
        None,
        ("NWC", "WIO", "NWC"),
    )
    real = jnp.arange(scores.shape[1]) < jnp.maximum(lengths - len(kernel) + 1, 1)[:, None]
    winner = jnp.where(real[..., None], scores, -jnp.inf).argmax(1, keepdims=True)
    pooled = jnp.take_along_axis(scores, winner, 1)[:, 0]
    return jax.nn.log_softmax(dense("output", jnp.tanh(dense("hidden", jnp.tanh(pooled)))))


@functools.partial(jax.jit, static_argnums=0)
def values_and_gradients(model, params, cotangent, *inputs):
    values, backward = jax.vjp(lambda p: model(p, *inputs)[: len(cotangent)], params)
    return values, backward(cotangent)


@pytest.mark.parametrize(("width", "words"), [(1, 12), (2, 12), (2, 48), (5, 48)])
@settings(max_examples=40)
@given(
    rows=st.lists(st.lists(st.integers(0, 11), max_size=30), min_size=3, max_size=3),
    seed=st.integers(0, 1000),
    ties=st.booleans(),
)
def test_the_packed_path_equals_the_plain_one(x64, width, words, rows, seed, ties):
    """With room for many words to a row, the backward pass takes its other form."""
    forward, params = small(width)
    rng = np.random.default_rng(seed)
    params = jax.tree.map(lambda w: rng.normal(size=w.shape) / 2, params)
    if ties:  # different windows with one score: all of them, or all that start with one word
        params["conv"]["kernel"][..., 0] = 0
        params["conv"]["kernel"][1:, :, 1] = 0
    cotangent = rng.normal(size=(3, 3))
    padded = np.array([row + [1] * (30 - len(row)) for row in rows])
    lengths = np.array([len(row) for row in rows])
    assert_close(
        values_and_gradients(
            forward, params, cotangent, pad(pack(rows, width), Capacity(5, words, 16))
        ),
        values_and_gradients(plain, params, cotangent, padded, lengths),
        1e-12,
    )


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 3])
@given(seed=st.integers(0, 1000), dtype=st.sampled_from(["float32", "bfloat16"]))
@settings(max_examples=6)
def test_each_row_and_filter_has_one_winner_and_a_tpus_form_agrees(width, seed, dtype):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(12, size=rng.integers(30)) for _ in range(3)]
    packed = pad(pack(rows, width), Capacity(4, 12, 16))
    features, kernel = (jnp.asarray(rng.normal(size=s), dtype) for s in ((12, 5), (width, 5, 7)))
    features = features.at[:, 0].set(1)  # so that the kernel's gradient there counts the winners

    def gradients(features, kernel, packed):
        return jax.grad(lambda *x: convolve_and_pool(*x, packed).sum(), (0, 1))(features, kernel)

    def on_a_tpu(*arguments, default, tpu=None, cpu=None):
        return (tpu or default)(*arguments)

    usual = jax.jit(gradients)(features, kernel, packed)
    assert (usual[1][:, 0] == 3).all()
    with mock.patch("jax.lax.platform_dependent", on_a_tpu):
        dense = gradients(features, kernel, packed)
    assert_close(dense, usual, 1e-5 if dtype == "float32" else 0.2)


def test_a_prediction_does_not_depend_on_the_rest_of_the_batch():
    forward, params = small()
    predict = jax.jit(forward)
    alone = predict(params, pack([[0, 5, 1]]))
    assert_close(predict(params, pack([[0, *range(3, 12), 1] * 3, [0, 5, 1]]))[1:], alone, 1e-6)


def test_an_id_outside_the_vocabulary_is_an_error_or_under_jit_the_unknown_word():
    forward, params = small()
    with pytest.raises(ValueError, match="token id 12 is outside the vocabulary of 12"):
        forward(params, [[0, 12, 1]])
    with pytest.raises(ValueError, match="from -1"):
        pack([[0, -1]])
    with pytest.raises(ValueError, match="packed for width 3"):
        forward(params, pack([[0, 1]], width=3))
    scores = jax.jit(forward)(params, jnp.array([[0, 12, 1], [0, -4, 1], [0, 2, 1]]))
    assert_close(scores[:2], jnp.stack([scores[2]] * 2), 1e-6)


@pytest.mark.parametrize("option", ["dropout", "word_dropout"])
@pytest.mark.slow
def test_dropout_follows_the_key_and_is_off_in_evaluation(option):
    forward, params = small(**{option: 0.5})
    batch = pack([[0, *range(3, 12), 1]])
    train = jax.jit(lambda seed: forward(params, batch, key=jax.random.key(seed), training=True))
    assert_close(train(0), train(0))
    assert not np.allclose(train(0), train(1))
    assert_close(jax.jit(forward)(params, batch), jax.jit(small()[0])(params, batch))


def test_initial_weights_are_torchs():
    _, params, _ = as_function(TextCNN(500, 50, filters=300, hidden=100, rngs=nnx.Rngs(0)))
    for name, fan_in in {"project": 100, "conv": 400, "hidden": 300, "output": 100}.items():
        for w in params[name].values():
            assert 0.85 < np.abs(w).max() * fan_in**0.5 <= 1
    table = np.array(params["embed"]["embedding"])
    assert not table[:2].any()
    assert table[2:].std() == pytest.approx(1, abs=0.02)


def test_the_mlp_learns_xor():
    forward, params, _ = as_function(MLP([2, 8, 1], rngs=nnx.Rngs(0)))
    x, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], "f4"), np.array([[0], [1], [1], [0]], "f4")
    engine = oj.Engine(forward, oj.adam(0.05), criterion=lambda out, y: (out - y) ** 2)
    assert_close(forward(engine.train(params, [(x, y)] * 300).state.params, x), y, 0.01)
