"""State in 8 bits, and weights in 16."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from optim_jax.optimizers.quantization import MEAN, MEAN_SQUARE, block_peaks
from tests import meshes
from tests.helpers import assert_close
from tests.optimizers.test_matrix_rules import follow, problem

SHAPES = [(), (0, 3), (5,), (3, 200), (8, 30, 3, 3)]


def test_adamw_takes_the_steps_of_optaxs_with_decay_by_module(x64):
    params, gradients = problem({"a/kernel": (3, 4), "a/bias": (4,)})
    peer = optax.adamw(0.02, weight_decay=0.1, mask={"a/kernel": True, "a/bias": False})
    tx = oj.adamw(0.02, weight_decay={"*/kernel": 0.1})
    assert_close(follow(tx, params, gradients), follow(peer, params, gradients), 1e-12)


@pytest.mark.parametrize("shape", [(768, 3072), (50257, 64), (768, 50257), (64, 64, 3, 3), (768,)])
def test_the_bytes_for_each_weight(shape):
    w = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    state = jax.eval_shape(oj.adamw(quantize=True).init, w)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < 2.15 * w.size


@jax.jit
def round_trips(x):
    scales = block_peaks(x)
    pairs = (MEAN.code, x), (MEAN_SQUARE.code, abs(x))
    return [code.decode(code.encode(y, scales), scales) for code, y in pairs]


@given(st.sampled_from(SHAPES), st.integers(0, 99), st.integers(-20, 30))
def test_codes_are_close_and_a_mean_square_never_becomes_zero(shape, seed, exponent):
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=shape) * 10.0 ** (exponent - rng.integers(12, size=shape)))
    signed, square = round_trips(x)
    peak = np.abs(x).max(initial=0).astype(float)
    assert (abs(signed - x) <= (peak * abs(x)) ** 0.5 / 126 + peak * 2e-5).all()
    assert (abs(square - abs(x)) <= peak**0.25 * abs(x) ** 0.75 / 60 + peak * 1e-9).all()
    assert (square > 0).all()


def test_a_slow_average_follows_changes_far_below_a_codes_step():
    """The block's largest stays put, so only the rounding can move the others."""
    tx, w = oj.adamw(quantize=True), jnp.ones((64, 64))
    falling = jnp.full((64, 64), 0.1).at[:, 0].set(1)

    def step(state, i):
        return tx.update(jnp.where(i < 2000, w, falling), state, w)[1], None

    state = jax.lax.scan(step, tx.init(w), jnp.arange(4000))[0]
    kept = 0.999**2000
    expected = (1 - kept) * kept + 0.01 * (1 - kept)
    assert_close(MEAN_SQUARE.values(state.mean_square)[:, 1:].mean(), expected, rtol=0.02)
    assert_close(MEAN.values(state.mean)[:, 1:].mean(), 0.1, rtol=0.02)


@pytest.mark.parametrize("build", [oj.adamw, oj.muon])
def test_eight_bits_stay_near_the_exact_path_with_gradients_of_very_different_sizes(build):
    params, gradients = problem({"kernel": (16, 128)})
    gradients["kernel"] *= np.geomspace(1, 1e-3, 128)
    params, gradients = optax.tree.cast((params, gradients), "f4")
    exact, rough = (follow(build(0.01, quantize=x), params, gradients) for x in (False, True))
    norm = lambda a, b: np.linalg.norm(a["kernel"] - b["kernel"])  # noqa: E731
    assert 0 < norm(rough, exact) < 0.1 * norm(exact, params)


def test_complex_weights_keep_their_exact_state():
    w = jnp.array([1 - 2j, 3j])
    gradients = jnp.stack([w, w * 1j, -w / 3])
    assert_close(follow(oj.adamw(quantize=True), w, gradients), follow(oj.adamw(), w, gradients))


def test_narrow_weights_can_compute_in_float32():
    step = oj.make_train_step(lambda w, x: jnp.sum(w * w), oj.adamw(), compute_dtype="float32")
    state, metrics = step(step.init(jnp.full(1, 1 + 2**-7, jnp.bfloat16)), np.ones(1))
    assert metrics["loss"] == (1 + 2**-7) ** 2
    assert state.params.dtype == jnp.bfloat16


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "build",
    [
        partial(oj.adamw, weight_decay=0),
        lambda x: optax.chain(oj.sgd(x), oj.round_stochastically()),
    ],
)
def test_updates_far_below_a_weights_precision_add_up(build, dtype):
    w = jnp.linspace(1, 1.9, 4096).astype(dtype)
    gradients = -jnp.ones((200, 4096), dtype)
    assert (follow(oj.sgd(1e-4), w, gradients) == w).all()
    assert_close((follow(build(1e-4), w, gradients) - w).mean(dtype="f4"), 0.02, rtol=0.03)


def test_rounding_keeps_zero_nan_and_wide_weights():
    tx = oj.round_stochastically()
    w = {"narrow": jnp.array([1.5, -3.0, 2.0], jnp.bfloat16), "wide": jnp.ones(2)}
    given = {"narrow": jnp.array([0, 0, jnp.nan], jnp.bfloat16), "wide": jnp.full(2, 1e-9)}
    updates, _ = tx.update(given, tx.init(w), w)
    assert jax.tree.all(jax.tree.map(partial(jnp.array_equal, equal_nan=True), updates, given))


@pytest.mark.slow
@meshes.both_kinds
def test_codes_and_scales_are_sharded_and_the_same_on_any_mesh(kind):
    tx, whole = oj.adamw(quantize=True), np.random.default_rng(0).normal(size=(8, 256)).astype("f4")
    sharded = meshes.shard(whole, meshes.mesh_of(kind), "data", "model")
    step = oj.make_train_step(lambda w, x: jnp.sum(w * w * x), tx)
    expected, found = (step(step.init(w), np.float32(1))[0].opt_state for w in (whole, sharded))
    assert meshes.share_of_one_device((found.mean, found.mean_square)) == 0.25
    assert_close(found, expected, rtol=1e-6)


def test_lazy_updates_touch_only_the_used_rows_of_codes_and_scales():
    lazy = {"table": lambda ids: (ids, jnp.arange(len(ids)))}
    tx = oj.adamw(0.1, quantize=True)
    step = oj.make_train_step(lambda w, ids: w["table"][ids].sum(), tx, lazy=lazy)
    state, _ = step(step.init({"table": jnp.ones((9, 64))}), np.array([2, 5]))
    assert np.flatnonzero(state.opt_state.mean.scales["table"]).tolist() == [2, 5]
    assert np.flatnonzero(state.params["table"][:, 0] != 1).tolist() == [2, 5]
    with pytest.raises(ValueError, match="fewer than 64 numbers"):
        step(step.init({"table": jnp.ones((90, 8))}), np.array([2, 5]))
