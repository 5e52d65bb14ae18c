"""The text CNN written the usual way in Flax and Optax."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.racing.harness import Work
from benchmarks.racing.workload import CLIP, L2, RATE, Workload


class TextCNN(nn.Module):
    vocabulary: int
    labels: int
    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        dense = partial(nn.Dense, dtype=self.dtype)
        embedded = nn.Embed(self.vocabulary, 100, name="embed")(tokens) * (tokens > 1)[..., None]
        features = jnp.tanh(dense(200, name="project")(embedded))
        scores = nn.Conv(1000, 2, padding="VALID", dtype=self.dtype, name="conv")(features)
        real = jnp.arange(scores.shape[1]) < lengths[:, None] - 1
        pooled = jnp.where(real[..., None], scores, -jnp.inf).max(1)
        hidden = jnp.tanh(dense(1000, name="hidden")(jnp.tanh(pooled)))
        return dense(self.labels, name="output")(hidden).astype(jnp.float32)


def train(load: Workload) -> Work:
    """Batches are sorted by length, and padded to a multiple of 8 to spare compilations."""
    dtype = jnp.bfloat16 if load.bfloat16 else jnp.float32
    model = TextCNN(load.vocabulary, int(load.labels.max()) + 1, dtype)
    tx = optax.chain(
        optax.add_decayed_weights(L2), optax.clip_by_global_norm(CLIP), optax.adam(RATE)
    )
    params = jax.tree.map(jnp.array, load.weights())
    carry, rng = (params, tx.init(params)), np.random.default_rng(0)
    multiple = 8 if len(set(map(len, load.rows))) > 1 else 1

    @partial(jax.jit, donate_argnums=0)
    def step(carry: Any, tokens: jax.Array, lengths: jax.Array, labels: jax.Array) -> Any:
        def loss(params: Any) -> jax.Array:
            logits = model.apply({"params": params}, tokens, lengths)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    def run(batches: Any) -> float:
        nonlocal carry
        for rows in batches:
            carry, loss = step(carry, *load.padded(rows, multiple))
        return float(loss)

    return Work(lambda: run(load.batches(rng, by_length=True)), lambda: run(load.probes()))
