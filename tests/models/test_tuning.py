"""Behind ``as_function``, Flax's layers give their own values and gradients from the tuned ones."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from optim_jax.layers import recurrent
from optim_jax.models import as_function, tuning
from tests.helpers import assert_close

RNG = np.random.default_rng(0)
IMAGES, ROWS = RNG.normal(size=(2, 6, 7, 4)), RNG.normal(size=(3, 5, 4))
LENGTHS = np.array([5, 2, 4])
IS_TOKEN = np.arange(5) < LENGTHS[:, None]
PADDING = IS_TOKEN[:, None, :, None] & IS_TOKEN[:, None, None]  # padding's queries see nothing
CARRY = RNG.normal(size=(3, 6)), RNG.normal(size=(3, 6))
WIDE = {"param_dtype": jnp.float64}
slow = partial(pytest.param, marks=pytest.mark.slow)


class Linen(linen.Module):
    make: object

    @linen.compact
    def __call__(self, x, options, train):
        return self.make()(x, **options)


class NNX(nnx.Module):
    def __init__(self, make):
        self.layer = make(nnx.Rngs(0))

    def __call__(self, x, options):
        return self.layer(x, **options)


def assert_the_same_from_other_code(model, x, options, is_tuned=True):
    inputs = x, options
    example = model.init(jax.random.key(0), x, options, False) if isinstance(model, Linen) else None

    def program():
        forward, params, _ = as_function(model, example)
        params = jax.tree.map(lambda w: w + np.cos(np.arange(w.size)).reshape(w.shape) / 9, params)

        def loss(params, x):
            y = forward(params, (x, inputs[1]), key=jax.random.key(1), training=True)
            return sum(jnp.sin(own).sum() for own in jax.tree.leaves(y)), y

        traced = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).trace(params, x)
        return traced.lower().compile()(params, x), bool(
            re.search("platform_index|barrier", str(traced.jaxpr))
        )

    found, has_our_forms = program()
    with (
        mock.patch.object(tuning, "_replace_function"),
        mock.patch.object(tuning.tuned_rnn, "_weights", return_value=None),
    ):
        expected, also_untuned = program()
    assert (has_our_forms, also_untuned) == (is_tuned, False)
    # JAX's own attention, which NNX calls, takes its softmax in float32.
    assert_close(
        found,
        expected,
        1e-5 if isinstance(getattr(model, "layer", 0), nnx.MultiHeadAttention) else 1e-11,
    )


def rnn(cell, **options):
    return lambda: linen.RNN(cell(6, **WIDE), **options)


ATTENTION = partial(linen.MultiHeadAttention, 2, deterministic=False, **WIDE)
LINEN = {
    "dense": (partial(linen.DenseGeneral, (2, 3), (-2, -1), **WIDE), IMAGES, {}),
    "conv": (partial(linen.Conv, 3, (3, 2), (1, 2), **WIDE), IMAGES, {}),
    "causal conv": (
        partial(linen.Conv, 3, 3, padding="CAUSAL", kernel_dilation=2, **WIDE),
        ROWS,
        {},
    ),
    "cropping conv": (
        partial(linen.Conv, 3, (3, 3), padding=((-1, 2), (0, -1)), **WIDE),
        IMAGES,
        {},
    ),
    "attention": (partial(ATTENTION, dropout_rate=0.3), ROWS, {"mask": PADDING.astype(float)}),
    "attention on images": (ATTENTION, IMAGES, {"mask": np.tri(7, dtype=bool)}),
    "lstm": (rnn(linen.OptimizedLSTMCell, return_carry=True), ROWS, {"seq_lengths": LENGTHS}),
    "reversed lstm": (rnn(linen.LSTMCell, reverse=True), ROWS, {"initial_carry": CARRY}),
    "gru": (rnn(linen.GRUCell, time_major=True), ROWS, {"return_carry": True}),
    "both ways": (
        lambda: linen.Bidirectional(rnn(linen.GRUCell)(), rnn(linen.LSTMCell)()),
        ROWS,
        {"seq_lengths": LENGTHS, "return_carry": True},
    ),
}


@pytest.mark.parametrize(
    "name", [x if x in ("conv", "attention", "lstm") else slow(x) for x in LINEN]
)
def test_linen(name, x64):
    make, x, options = LINEN[name]
    assert_the_same_from_other_code(Linen(make), x, options)


def nnx_rnn(cell, **options):
    return lambda rngs: nnx.RNN(cell(4, 6, rngs=rngs, **WIDE), **options)


def nnx_attention(**options):
    return lambda rngs: nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs, **options, **WIDE)


NNXS = {
    "linear": (lambda rngs: nnx.Linear(4, 3, rngs=rngs, **WIDE), ROWS, {}),
    "conv": (
        lambda rngs: nnx.Conv(4, 3, (3, 3), padding="CIRCULAR", rngs=rngs, **WIDE),
        IMAGES,
        {},
    ),
    "causal attention": (nnx_attention(), ROWS, {"is_causal": True, "mask": PADDING}),
    "grouped attention": (nnx_attention(num_kv_heads=1, dropout_rate=0.2), ROWS, {}),
    "lstm": (nnx_rnn(nnx.LSTMCell, return_carry=True), ROWS, {"initial_carry": CARRY}),
    "optimized lstm": (
        nnx_rnn(nnx.OptimizedLSTMCell, reverse=True),
        ROWS,
        {"seq_lengths": LENGTHS},
    ),
    "gru": (nnx_rnn(nnx.GRUCell, return_carry=True), ROWS, {}),
}


@pytest.mark.parametrize("name", [x if x in ("linear", "gru") else slow(x) for x in NNXS])
def test_nnx(name, x64):
    make, x, options = NNXS[name]
    assert_the_same_from_other_code(NNX(make), x, options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        partial(linen.Dense, 3, precision="highest", **WIDE),
        partial(linen.Dense, 3, dot_general=lambda *x, **_: 2 * jax.lax.dot_general(*x), **WIDE),
        partial(linen.Conv, 3, 3, padding=1, input_dilation=2, **WIDE),
        rnn(partial(linen.LSTMCell, activation_fn=jnp.sin, kernel_init=linen.initializers.ones)),
    ],
)
def test_what_the_user_has_chosen_stays(make, x64):
    is_cell = not isinstance(make, partial)  # its own linear layers are still tuned
    with mock.patch.object(recurrent, "_states", side_effect=AssertionError):
        assert_the_same_from_other_code(Linen(make), ROWS, {}, is_tuned=is_cell)


def test_the_users_own_modules_are_left_as_they_were(x64):
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx_rnn(nnx.GRUCell)(nnx.Rngs(0)))
    dense = linen.Dense(4)
    for forward, params, _ in as_function(model), as_function(linen.Sequential([dense]), ROWS):
        jax.eval_shape(forward, params, ROWS)
    assert model.layers[0].dot_general is jax.lax.dot_general
    assert (type(model.layers[1]), dense.dot_general) == (nnx.RNN, None)
