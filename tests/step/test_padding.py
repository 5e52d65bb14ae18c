"""``pad=`` gives batches of many lengths a few shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from tests.meshes import compilations


@given(st.integers(1, 5000), st.none() | st.integers(1, 5000))
def test_rows_grow_by_at_most_half_and_never_past_the_limit(length, longest):
    x = np.ones((2, length), int)
    padded = (padding := oj.Padding(7, longest))(x)
    assert length <= padded.shape[1] <= max(min(1.5 * length + 16, longest or np.inf), length)
    assert (padded[:, :length] == 1).all()
    assert (padded[:, length:] == 7).all()
    assert padding(padded) is padded


def test_the_lengths_are_few():
    lengths = {oj.Padding(0)(np.ones((1, n))).shape[1] for n in range(1, 513)}
    assert sorted(lengths) == [16, 32, 48, 64, 96, 128, 192, 256, 384, 512]


def test_values_follow_the_batch():
    x, padding = np.ones((2, 3)), oj.Padding(({"ids": 0, "lengths": 0}, -100))
    inputs = {"ids": x, "lengths": x[:, 0], "other": x}
    wide = {"ids": (2, 16), "lengths": (2,), "other": (2, 3)}
    assert jax.tree.map(np.shape, padding([inputs, x, x])) == [wide, (2, 16), (2, 3)]
    assert jax.tree.map(np.shape, padding(inputs)) == wide
    with pytest.raises(ValueError, match="values for ids, lengths, but the batch has tokens"):
        padding(({"tokens": x}, x))
    with pytest.raises(TypeError, match="pad must be a function"):
        oj.make_train_step(jnp.dot, oj.sgd(0.1), pad=(0, -100))


def test_the_engine_compiles_for_each_padded_length_and_trains_alike():
    rng = np.random.default_rng(0)
    batches = [tuple(rng.integers(5, size=(2, 3, length))) for length in (3, 9, 20, 14, 31)]

    def train(**options):
        criterion = optax.softmax_cross_entropy_with_integer_labels
        engine = oj.Engine(
            lambda w, ids: w[ids], oj.adam(0.1), criterion=criterion, ignore_index=-100, **options
        )
        return engine.train(jnp.eye(5), batches, valid=batches[:2])

    with compilations() as names:
        padded = train(pad=oj.Padding((0, -100)))
    assert (names.count("jit(step)"), names.count("jit(_evaluation)")) == (2, 1)
    plain = train()
    np.testing.assert_allclose(padded.state.params, plain.state.params, atol=1e-6)
    assert padded.history[0]["valid_loss"] == pytest.approx(plain.history[0]["valid_loss"])
