"""``pytorch.LBFGS`` against ``torch.optim.LBFGS``, call by call."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optim_jax.pytorch.lbfgs import LBFGS
from tests.helpers import assert_close
from tests.quasi_newton.support import step

pytestmark = pytest.mark.torch

# Each takes the array module, the weights, and a number that changes from call to call.
LOSSES = {
    "valley": lambda xp, w, k: (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum(),
    "ripples": lambda xp, w, k: (0.05 * w**2 + xp.sin(3 * w)).sum() + 0.1 * w[0] * w[1],
    "batches": lambda xp, w, k: xp.log(1 + (w - 0.1 * k) ** 2).sum() + 0.1 * w.sum() ** 2,
}


def torch_calls(loss, w0, settings, calls):
    import torch

    w = torch.tensor(w0, requires_grad=True)
    optimizer = torch.optim.LBFGS([w], **settings)
    for k in range(calls):

        def closure(k=k):
            optimizer.zero_grad()
            value = loss(torch, w, k)
            value.backward()
            return value

        optimizer.step(closure)
        state = optimizer.state[w]
        yield w.detach().numpy().copy(), state["n_iter"], state["func_evals"]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("line_search_fn", [None, "strong_wolfe"])
def test_random_settings(name, line_search_fn, x64):
    loss, rng = LOSSES[name], np.random.default_rng(0)
    fixed = {"history_size": 3, "line_search_fn": line_search_fn}

    @jax.jit
    def one(w, state, k, settings):
        return step(LBFGS(**settings, **fixed), lambda w: loss(jnp, w, k), w, state)

    for _ in range(60):
        settings = {
            "lr": 10 ** rng.uniform(-3, 2 if line_search_fn else -0.5),
            "max_iter": int(rng.integers(1, 6)),
            "max_eval": int(rng.integers(1, 14)),
            "tolerance_grad": float(rng.choice([-1, 1e-7, 0.3])),
            "tolerance_change": float(rng.choice([-1, 1e-9, 1e-2])),
        }
        w = rng.normal(size=5)
        state = LBFGS(**fixed).init(w)
        for k, expected in enumerate(torch_calls(loss, w, settings | fixed, 3)):
            w, state = one(w, state, k, settings)
            assert_close((w, state.n_iter, state.func_evals), expected, 1e-7, 1e-7)


def test_complex_weights(x64):
    def loss(xp, w, k):
        return (xp.abs(w**2 - (1 + 2j)) ** 2).sum()

    settings = {"max_iter": 5, "line_search_fn": "strong_wolfe"}
    tx, w = LBFGS(**settings), np.array([1 + 1j, 0.5 - 2j])
    value, grad = jax.value_and_grad(lambda w: loss(jnp, w, 0))(w)
    grad = grad.conj()
    updates, _ = tx.update(
        grad, tx.init(w), w, value=value, grad=grad, value_fn=lambda w: loss(jnp, w, 0)
    )
    assert_close(w + updates, next(torch_calls(loss, w, settings, 1))[0], 1e-9)


def test_the_arguments_and_defaults():
    import torch

    ours, theirs = (inspect.signature(f).parameters.values() for f in (LBFGS, torch.optim.LBFGS))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs][1:]
