import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy import stats

import optim_jax as oj
from optim_jax.layers.random import bernoulli, threefry
from optim_jax.transforms.penalties import penalty
from tests.helpers import assert_close, descend

PARAMS = {"a": {"w": jnp.array([2.0, 0.0, -4.0]), "b": jnp.array(1.0)}, "z": [jnp.array(-8.0)]}


def apply(tx, grads, params=None, **extra):
    return tx.update(grads, tx.init(grads), params, **extra)[0]


@pytest.mark.parametrize(
    ("c", "expected"),
    [
        (0.5, [0.5, 1, 0, -2, -4]),
        ({"a": 0.5, "z": 0.25}, [0.5, 1, 0, -2, -2]),
        ({"a": {"w": 1.0}}, [0, 2, 0, -4, 0]),
        ({"a": None, "z": [1]}, [0, 0, 0, 0, -8]),
    ],
)
def test_l2_per_module(c, expected):
    updates = apply(oj.add_l2(c), optax.tree.zeros_like(PARAMS), PARAMS)
    assert np.concatenate([u.ravel() for u in jax.tree.leaves(updates)]).tolist() == expected


def test_the_transforms_add_the_gradient_of_the_reported_penalty():
    l1, l2 = {"a": 0.5}, 0.25
    value, grads = jax.value_and_grad(lambda w: penalty(l1, l2, w))(PARAMS)
    tx = optax.chain(oj.add_l1(l1), oj.add_l2(l2))
    assert value == 0.5 * 7 + 0.25 * 85 / 2
    assert grads["a"]["w"].tolist() == [1.0, 0.0, -1.5]
    assert_close(apply(tx, optax.tree.zeros_like(PARAMS), PARAMS), grads)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: oj.add_l1(-1), "l1 coefficient"),
        (lambda: oj.add_l2({"a": -1}), "l2 coefficient"),
        (lambda: oj.add_l2({"a": {"x": 1}}).init(PARAMS), "'a/x'; the parameters have a/b, a/w"),
        (lambda: oj.add_l2([1.0]).init([1.0, 2.0]), "1 entries for 2"),
        (lambda: apply(oj.add_l2(1), PARAMS), "needs the parameters"),
        (lambda: oj.clip_by_global_norm(-1), "max_norm"),
        (lambda: oj.add_gradient_noise(-1), "scale"),
        (lambda: oj.add_gradient_noise(1, steps_per_epoch=0), "steps_per_epoch"),
        (lambda: apply(oj.add_gradient_noise(1), PARAMS, epoch=0), "epoch"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("f2", 100), ("f4", 1e19), ("f4", 8e37), ("bfloat16", 2.0**100), ("f8", 1e300)],
)
def test_clipping_survives_overflow(dtype, size, x64):
    grads = [jnp.array(3 * size, dtype), jnp.array(4 * size, dtype)]
    clipped = jax.jit(lambda g: apply(oj.clip_by_global_norm(1.0), g))(grads)
    assert clipped[0].dtype == grads[0].dtype
    assert_close(clipped, [0.6, 0.8], atol=2 * float(jnp.finfo(dtype).eps))


clipped_to = jax.jit(lambda grads, bound: apply(oj.clip_by_global_norm(bound), grads))


@given(st.integers(0, 1000), st.integers(-28, 36), st.integers(-3, 3))
def test_clipping_agrees_with_float64_at_any_magnitude(seed, exponent, margin):
    grads = (np.random.default_rng(seed).normal(size=6) * 10.0**exponent).astype("f4")
    norm = np.linalg.norm(grads.astype("f8"))
    bound = min(norm * 3.0**margin, 1e38)
    assert_close(clipped_to(grads, bound), grads.astype("f8") * min(1, bound / norm), rtol=1e-5)


def test_clipping_leaves_small_and_zero_gradients_alone_and_hides_no_nan():
    for grads in (jnp.zeros(3), jnp.array([0.1, 0.2, 0.3])):
        assert_close(clipped_to(grads, 1.0), grads)
    assert_close(jax.grad(lambda g: clipped_to(g, 1.0).sum())(jnp.zeros(3)), np.ones(3))
    for bad in (jnp.nan, jnp.inf):
        assert not jnp.isfinite(clipped_to(jnp.array([bad, 1.0, 1.0]), 1.0)).all()


def test_noise_is_gaussian_fresh_and_annealed_by_epoch():
    tx, zeros = oj.add_gradient_noise(2.0, steps_per_epoch=2), [jnp.zeros(20_000)] * 2
    state, draws = tx.init(zeros), []
    for epoch in (1, 1, 2, 2, 3):
        noise, state = jax.jit(tx.update)(zeros, state)
        draws += noise
        assert stats.kstest(np.array(noise[0]) * np.sqrt(epoch) / 2, "norm").pvalue > 1e-3
    assert np.abs(np.corrcoef(draws) - np.eye(10)).max() < 0.03


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_dropout_has_jaxs_own_draws(kind):
    key = jax.random.key(3, impl=kind)
    assert (bernoulli(key, 0.9, (7, 300)) == jax.random.bernoulli(key, 0.9, (7, 300))).all()


def test_the_generators_bits_are_jaxs_threefry():
    key, counters = jnp.array([0xDEADBEEF, 7], "u4"), jnp.arange(200, dtype="u4") * 21_474_836
    ours = jnp.concatenate(jax.jit(threefry)(key, counters[:100], counters[100:]))
    assert (ours == threefry_2x32(key, counters)).all()


@pytest.mark.parametrize("seed", [int, jax.random.key, jax.random.PRNGKey])
def test_noise_follows_its_seed(seed):
    a, b, c = (apply(oj.add_gradient_noise(1, seed=seed(n)), jnp.zeros(3)) for n in (1, 1, 2))
    assert (a == b).all()
    assert (a != c).all()


def test_half_the_learning_rate_halves_the_movement_from_noise():
    def moved(rate):
        tx = optax.chain(oj.add_gradient_noise(1.0), oj.sgd(rate))
        return descend(tx, lambda w: 0 * w.sum(), jnp.zeros(5), 3)[0]

    assert (moved(0.5) != 0).all()
    assert_close(2 * moved(0.25), moved(0.5))


def test_the_whole_chain_under_vmap_and_inject_hyperparams():
    def pipeline(l2, noise, bound):
        return optax.chain(
            oj.add_l2(l2), oj.add_gradient_noise(noise), oj.clip_by_global_norm(bound), oj.sgd(0.1)
        )

    def run(tx):
        return descend(tx, lambda w: jnp.sum(w**2), jnp.array([1.0, -2.0]), 3)[0]

    swept = jax.vmap(lambda x: run(optax.inject_hyperparams(pipeline)(x, x, x)))
    assert_close(swept(jnp.array([0.1, 0.5]))[1], run(pipeline(0.5, 0.5, 0.5)), 1e-6)
