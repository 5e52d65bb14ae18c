"""The scratch memory that XLA plans for a gradient on a CPU. Nothing runs."""

import jax
import numpy as np
import pytest
from flax import nnx

from optim_jax import layers
from optim_jax.models import GPT, as_function

pytestmark = pytest.mark.slow


def scratch(vocabulary=64, context=64, rows=4, **options):
    model = nnx.eval_shape(
        lambda: GPT(vocabulary, context=context, width=32, rngs=nnx.Rngs(0), **options)
    )
    forward, params, _ = as_function(model)

    def loss(params, ids):
        return layers.cross_entropy(forward(params, ids), ids, channels_last=True)

    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(jax.value_and_grad(loss)).lower(params, np.zeros((rows, context), "i4"))
        return program.compile().memory_analysis().temp_size_in_bytes


def test_the_loss_holds_the_logits_once():
    logits = 4 * 16 * 64 * 8192
    assert scratch(8192, rows=16, layers=1) < 1.25 * logits


def test_four_layers_at_a_long_context_hold_less_than_the_scores_of_one():
    scores = 4 * 4 * 4 * 1024**2
    assert scratch(context=1024, layers=4) < scores


def test_remat_keeps_little_more_than_one_block():
    assert scratch(layers=6, remat=True) < 0.4 * scratch(layers=6)


def test_the_scores_are_not_kept_for_one_row_and_one_head_either():
    scores = 4 * 2048**2
    assert scratch(context=2048, rows=1, heads=1, layers=8) < 4 * scores
