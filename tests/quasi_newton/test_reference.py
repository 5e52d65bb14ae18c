"""The recorded runs of Torch7 and PyTorch."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import optim_jax as oj
from optim_jax.pytorch.lbfgs import LBFGS
from tests.helpers import assert_close, reference
from tests.quasi_newton.support import rosenbrock, step

RECORDED = reference("lbfgs")


def logistic(w):
    x = jnp.array(RECORDED["problem"]["x"]).reshape(-1, w.size)
    signs = jnp.where(jnp.array(RECORDED["problem"]["y"]).ravel() > 0, 1, -1)
    return jnp.mean(jnp.log1p(jnp.exp(-signs * (x @ w)))) + 0.005 * w @ w


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["optimizer"])
def test_weights_and_counts_after_each_call(case, x64):
    tx = {"lbfgs": oj.lbfgs, "pytorch.LBFGS": LBFGS}[case["optimizer"]](**case["args"])
    loss = {"logistic": logistic, "rosenbrock": rosenbrock}[case["objective"]]
    one, w = jax.jit(partial(step, tx, loss)), jnp.array(case["w0"])
    state = tx.init(w)
    for weights, *counts in zip(case["weights"], case["func_evals"], case["n_iter"], strict=True):
        w, state = one(w, state)
        assert_close(w, jnp.array(weights), 1e-7)
        assert [state.func_evals, state.n_iter] == counts
