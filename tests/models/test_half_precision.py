"""A word that occurs thousands of times gets its whole gradient in 16 bits."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from optim_jax.models import GPT, TextCNN, as_function, pack
from optim_jax.models.bert import Bert, BertConfig
from optim_jax.models.ensemble import Spelled, TextEnsemble
from optim_jax.models.pooling import convolve_and_pool
from optim_jax.step.mixed_precision import autocast

pytestmark = pytest.mark.slow
ROWS = 2048
SIZES = {"embedding": 4, "projection": 4, "filters": 4, "width": 2, "hidden": 4}


def gpt():
    model = GPT(5, context=2, layers=1, heads=1, width=8, rngs=nnx.Rngs(0))
    return model, np.tile([3, 1], (ROWS, 1)), ["tokens", "positions"]


def cnn():
    return TextCNN(5, 2, **SIZES, rngs=nnx.Rngs(0)), pack([[3, 4]] * ROWS), ["embed"]


def ensemble():
    options = {"members": 1, "embedding_scale": 1.0, "dropout": 0.0, "word_dropout": 0.0}
    packed = pack(3 + np.arange(2 * ROWS).reshape(ROWS, 2))  # distinct words with the same pieces
    batch = Spelled(packed, np.tile([3, 4], (len(packed.words), 1)))
    return TextEnsemble(5, 2, **SIZES, **options, rngs=nnx.Rngs(0)), batch, ["embed"]


class Encoder(nnx.Module):
    def __init__(self):
        self.bert = Bert(BertConfig(2, 0, 1, 8, 8), rngs=nnx.Rngs(0))

    def __call__(self, places):
        return self.bert(jnp.zeros((len(places), 8), jnp.bfloat16), places, ROWS, 2)


def bert():
    return Encoder(), np.tile([0, 1], ROWS), ["bert"]


def error(found, exact):
    difference = optax.tree.sub(optax.tree.cast(found, jnp.float32), exact)
    return optax.tree.norm(difference) / optax.tree.norm(exact)


@pytest.mark.parametrize("make", [gpt, cnn, ensemble, bert])
def test_the_tables_of_our_models(make):
    model, batch, tables = make()
    forward, params, _ = as_function(model)

    def loss(params, batch):
        return forward(params, batch)[..., 0].astype(jnp.float32).mean()

    @jax.jit
    def gradients(params, batch):
        mixed = jax.grad(autocast(loss, jnp.bfloat16))(params, batch)
        half = jax.grad(loss)(optax.tree.cast(params, jnp.bfloat16), batch)
        return jax.grad(loss)(params, batch), mixed, half

    exact, *others = gradients(params, batch)
    assert max(error(x[name], exact[name]) for x in others for name in tables) < 0.05


@pytest.mark.parametrize(("platform", "words"), [("cpu", 9 * ROWS), ("cpu", 8), ("tpu", 8)])
def test_each_form_of_the_pooling(platform, words):
    features, kernel = jnp.ones((words, 1), jnp.bfloat16), jnp.ones((2, 1, 1), jnp.bfloat16)

    def total(features, kernel, packed):
        return convolve_and_pool(features, kernel, packed).sum()

    def on_platform(*arguments, default, **forms):
        return forms.get(platform, default)(*arguments)

    with mock.patch("jax.lax.platform_dependent", on_platform):
        gradients = jax.jit(jax.grad(total, (0, 1)))
        for_features, for_kernel = gradients(features, kernel, pack([[3, 4]] * ROWS))
    assert for_features.max() == for_kernel.max() == ROWS
