import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optim_jax as oj
from tests.helpers import assert_close

RNG = np.random.default_rng(0)
TABLE, BATCHES = RNG.normal(size=(9, 2)), RNG.integers(0, 8, (20, 4))


def select(ids):
    rows, places = jnp.unique(ids, size=ids.size, fill_value=-1, return_inverse=True)
    return rows, places


def train(tx, **options):
    def loss(p, ids):
        return jnp.sum(jnp.sin(p["table"][ids]))

    engine = oj.Engine(loss, tx, lazy={"table": select}, **options)
    return engine.train({"table": TABLE}, list(BATCHES))


def test_lazy_adam_follows_the_rule_of_sparse_adam(x64):
    w, m, v = TABLE.copy(), 0 * TABLE, 0 * TABLE
    for k, ids in enumerate(BATCHES, 1):
        for row, uses in zip(*np.unique(ids, return_counts=True), strict=True):
            g = uses * np.cos(w[row])
            m[row], v[row] = 0.9 * m[row] + 0.1 * g, 0.999 * v[row] + 0.001 * g**2
            w[row] -= 0.1 * np.sqrt(1 - 0.999**k) / (1 - 0.9**k) * m[row] / (v[row] ** 0.5 + 1e-8)
    assert_close(train(oj.adam(0.1)).state.params["table"], w, 1e-12)


@pytest.mark.torch
def test_lazy_adam_is_pytorchs_sparse_adam(x64):
    import torch

    embed = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(embed.parameters(), 0.1, eps=1e-3)
    for ids in BATCHES:
        optimizer.zero_grad()
        embed(torch.tensor(ids)).sin().sum().backward()
        optimizer.step()
    ours = train(oj.adam(0.1, eps=1e-3)).state.params["table"]
    assert_close(ours, embed.weight.detach().numpy(), 1e-12)


def test_an_unused_row_gets_no_penalty_or_noise_and_spare_places_do_not_count(x64):
    table = train(oj.msgd(0.1, 0.9), l2=0.1, noise=0.1).state.params["table"]
    assert (table == TABLE).all(1).tolist() == [False] * 8 + [True]

    step = oj.make_train_step(lambda p, ids: 0.0, oj.sgd(1.0), noise=1.0, lazy={"t": select})
    state, metrics = step(step.init({"t": jnp.zeros((9, 2))}), jnp.array([3, 3, 3, 3]))
    assert metrics["grad_norm"] == pytest.approx(float(jnp.linalg.norm(state.params["t"])))


def test_a_step_needs_no_scratch_memory_of_the_tables_size():
    step = oj.make_train_step(lambda p, i: p["t"][i].sum(), oj.adam(), l2=0.1, lazy={"t": select})
    state = jax.eval_shape(step.init, {"t": jax.ShapeDtypeStruct((100_000, 10), "f4")})
    memory = step.jitted.lower(state, BATCHES[0]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 100_000


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="neither accumulate nor workers"):
        train(oj.adam(), accumulate=2)
    step = oj.make_train_step(lambda p, _: p["w"], oj.adam(), lazy={"table": select})
    with pytest.raises(ValueError, match="lazy names 'table'; the parameters have w"):
        step(step.init({"w": 1.0}), BATCHES[0])
