import jax
import numpy as np
import pytest
from flax import nnx

from optim_jax.models import TextCNN, as_function
from optim_jax.models.ensemble import Spelled, TextEnsemble, _spelled, vote
from optim_jax.models.packing import pack
from optim_jax.text.objective import criterion, cross_entropy
from tests.helpers import assert_close

SIZES = {"embedding": 4, "projection": 5, "filters": 6, "width": 2, "hidden": 7}
RATES = {"embedding_scale": 1.0, "dropout": 0.0, "word_dropout": 0.0}
PACKED = pack([[0, 3, 4, 5, 1], [0, 5, 1], [0, 1]])
PIECES = {3: [6, 7, 0], 5: [7, 8, 9]}  # word 4 has none
BATCH = Spelled(PACKED, np.array([[w, *PIECES.get(w, [0, 0, 0])] for w in PACKED.words]))


def ensemble(**rates):
    return as_function(TextEnsemble(10, 3, members=2, **SIZES, **RATES | rates, rngs=nnx.Rngs(0)))


@pytest.mark.slow
def test_each_member_is_a_text_cnn_and_learns_as_if_it_were_alone(x64):
    forward, params, _ = ensemble()
    params = jax.tree.map(lambda w: np.asarray(w, float), params)
    single = as_function(nnx.eval_shape(lambda: TextCNN(10, 3, **SIZES, rngs=nnx.Rngs(0))))[0]
    labels = np.array([[0], [2], [1]])

    def alone(params, member):
        table = params["embed"]["embedding"][:, 4 * member : 4 * member + 4]
        table = table.at[3].add((table[6] + table[7]) / 2**0.5)
        table = table.at[5].add((table[7] + table[8] + table[9]) / 3**0.5)
        own = {name: layers[member] for name, layers in params.items() if name != "embed"}
        return cross_entropy(
            single(own | {"embed": {"embedding": table}}, PACKED), labels, 0.1
        ).mean()

    together = jax.value_and_grad(lambda p: criterion(forward(p, BATCH), labels, 0.1, False).mean())
    apart = jax.value_and_grad(lambda p: (alone(p, 0) + alone(p, 1)) / 2)
    assert_close(jax.jit(together)(params), jax.jit(apart)(params), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dropout", "word_dropout"])
def test_members_draw_their_own_dropout(kind):
    forward, params, _ = ensemble(**{kind: 0.5})
    table = np.tile(params["embed"]["embedding"][:, :4], 2)
    twins = {name: {0: x[0], 1: x[0]} for name, x in params.items() if name != "embed"}
    twins["embed"] = {"embedding": table}
    forward = jax.jit(forward, static_argnames="training")
    resting, training = (forward(twins, BATCH, key=jax.random.key(1), training=x) for x in (0, 1))
    assert_close(resting[:, 0], resting[:, 1])
    assert not np.allclose(training[:, 0], training[:, 1])


def test_the_vote_is_the_normalized_geometric_mean():
    members = np.log([[[0.9, 0.1], [0.5, 0.5]]])
    assert_close(np.exp(vote(members)), np.array([[0.75, 0.25]]), 1e-6)


def test_the_gradient_of_a_words_pieces_is_that_of_their_plain_sum(x64):
    rng = np.random.default_rng(0)
    table, rows, weights = (
        rng.normal(size=(9, 4)),
        rng.integers(9, size=(6, 5)),
        rng.normal(size=(6, 4)),
    )

    def plain(table, rows):
        used = rows > 1
        scale = np.maximum(used[:, 1:].sum(1, keepdims=True), 1) ** -0.5
        return (table[rows] * np.hstack([used[:, :1], used[:, 1:] * scale])[..., None]).sum(1)

    def both(fn):
        return jax.value_and_grad(lambda t: (fn(t, rows) * weights).sum())(jax.numpy.array(table))

    assert_close(both(_spelled), both(plain), 1e-12)
