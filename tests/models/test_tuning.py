"""Behind ``as_function``, Flax's layers give their own values and gradients from the tuned ones."""

import contextlib
import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import optim_jax as oj
from optim_jax.layers import recurrent
from optim_jax.models import GPT, as_function, tuning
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
        mock.patch.object(tuning, "_weights", return_value=None),
    ):
        expected, also_untuned = program()
    assert (has_our_forms, also_untuned) == (is_tuned, False)
    # JAX's own attention, which NNX calls, takes its softmax in float32.
    assert_close(
        found,
        expected,
        1e-5 if isinstance(getattr(model, "layer", 0), nnx.MultiHeadAttention) else 1e-11,
    )


@contextlib.contextmanager
def counting_loops(expected):
    with mock.patch.object(recurrent, "_states", wraps=recurrent._states) as loop:
        yield
    assert loop.call_count == expected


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
    with counting_loops(2 if name == "both ways" else name.endswith(("lstm", "gru"))):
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
    with counting_loops(name.endswith(("lstm", "gru"))):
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
    with counting_loops(0):
        assert_the_same_from_other_code(Linen(make), ROWS, {}, is_tuned=False)


def test_the_users_own_modules_are_left_as_they_were(x64):
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx_rnn(nnx.GRUCell)(nnx.Rngs(0)))
    dense = linen.Dense(4)
    for forward, params, _ in as_function(model), as_function(linen.Sequential([dense]), ROWS):
        jax.eval_shape(forward, params, ROWS)
    assert model.layers[0].dot_general is jax.lax.dot_general
    assert (type(model.layers[1]), dense.dot_general) == (nnx.RNN, None)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        x += linen.MultiHeadAttention(2)(
            linen.Conv(4, 3)(x), mask=linen.make_causal_mask(x[..., 0])
        )
        return linen.Dense(4)(linen.RNN(linen.GRUCell(3))(x)), None


class Stack(linen.Module):
    def setup(self):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        self.blocks = linen.scan(linen.remat(Block), length=2, **axes)()
        self.last = linen.RNN(linen.LSTMCell(4))

    def __call__(self, x):
        return self.last(self.blocks(x, None)[0])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"compute_dtype": jnp.bfloat16}, {"workers": 3}])
def test_scanned_and_rematerialized_blocks_train_as_they_do_untuned(options):
    x, model = ROWS.astype("f4"), Stack()
    forward, params, _ = as_function(model, x)

    def change(forward):
        step = oj.make_train_step(forward, oj.sgd(1.0), criterion=optax.l2_loss, **options)
        new = step.eval_params(step(step.init(params), (x, x))[0])
        return np.concatenate(jax.tree.leaves(optax.tree.sub(new, params)), axis=None)

    with mock.patch.object(recurrent, "_states", wraps=recurrent._states) as loop:
        found = change(forward)
    assert {call.args[1].shape[-1] for call in loop.call_args_list} == {4 * 3, 4 * 4}
    expected = change(lambda params, x: model.apply({"params": params}, x))
    tolerance = 0.03 if "compute_dtype" in options else 1e-5
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.slow
def test_a_model_can_be_exported_for_any_number_of_rows():
    gpt = GPT(7, layers=1, heads=2, width=8, rngs=nnx.Rngs(0))
    for model, x in (Stack(), ROWS.astype("f4")), (gpt, np.ones((3, 5), "i4")):
        forward, params, _ = as_function(model, x)
        rows = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("rows"), *x.shape[1:]), x.dtype)
        exported = jax.export.export(jax.jit(partial(forward, params)))(rows)
        assert_close(exported.call(x), jax.jit(forward)(params, x), 1e-5)


def test_a_product_that_depends_on_a_full_precision_input_has_it_on_a_tpu():
    x = ROWS.astype("f4")
    forward, params, _ = as_function(linen.Dense(4), x)
    options = {"compute_dtype": jnp.bfloat16, "full_precision": True, "criterion": optax.l2_loss}
    step = oj.make_train_step(forward, oj.sgd(1.0), **options)
    state = jax.eval_shape(step.init, params)
    text = jax.export.export(step.jitted, platforms=["tpu"])(state, (x, x)).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert [("HIGHEST" in line, "bf16" in line) for line in products] == [(True, False)] * 2
