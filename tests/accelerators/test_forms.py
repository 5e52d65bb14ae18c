"""The forms that an accelerator gets, run here: they must give what a CPU's give."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_jax as oj
from tests.helpers import assert_close


def as_on_an_accelerator():
    return mock.patch("jax.lax.platform_dependent", lambda *x, default, **_: default(*x))


def loss(p, x, model_state):
    slope = (p["w"] - jax.lax.stop_gradient(p["w"])) * x.mean()
    return jnp.sum((p["v"] - 1) ** 2 * jnp.arange(1, 4)) + slope, model_state + 1


CASES = {
    "adam": (oj.adam(0.1), {"clip_norm": 1.0}),
    "overflow": (oj.sgd(2.0, momentum=0.5), {"frozen": "f"}),
    "accumulation": (optax.sgd(8.0, momentum=0.5), {"accumulate": 2}),
    "bounded": (oj.pytorch.SGD(2.0, momentum=0.5, weight_decay=0.1), {}),
    "lbfgs": (oj.lbfgs(0.1, max_iter=2, history_size=2), {}),
    "workers": (oj.downpour(2.0, period=2), {"workers": 6}),
}


def states_of(case, nonfinite):
    tx, options = CASES[case]
    step = oj.make_train_step(loss, tx, nonfinite=nonfinite, donate=False, **options)
    states = [step.init({"f": 1.0, "v": jnp.zeros(3), "w": 0.0}, model_state=0)]
    for slope in (1, 1e-30, 1, 3e38, np.nan, 1, 1):
        batch = np.full((6, 1) if "workers" in options else 1, slope)
        states.append(step.jitted(states[-1], batch)[0])
    return states


@pytest.mark.slow
def test_good_tiny_huge_and_nan_steps_end_alike():
    """One test for all cases, since JAX must forget what it has traced between the two forms."""
    cases = list(itertools.product(CASES, ["skip", "raise"]))
    usual = {case: states_of(*case) for case in cases}
    with as_on_an_accelerator():
        jax.clear_caches()
        other = {case: states_of(*case) for case in cases}
    jax.clear_caches()
    for case in cases:
        assert np.all(usual[case][-1].skipped > 0), case
        assert_close(other[case], usual[case], 1e-6, 1e-5)


@pytest.mark.slow
def test_a_step_that_branches_can_be_differentiated():
    step = oj.make_train_step(lambda w, x: (w - x) ** 2, oj.sgd(0.25), accumulate=2, donate=False)

    def trained(x):
        return step(step(step.init(0.0), x)[0], x)[0].params

    assert jax.grad(trained)(3.0) == 0.5


@pytest.mark.parametrize(("chosen", "expected"), [(None, "HIGHEST"), ("bfloat16", "DEFAULT")])
def test_minimize_multiplies_at_the_highest_precision_unless_told_otherwise(chosen, expected):
    seen = []

    def fun(w):
        seen.append(str(jax.make_jaxpr(jnp.matmul)(w, w)))
        return w @ w

    with jax.default_matmul_precision(chosen):
        jax.eval_shape(lambda w: oj.minimize(fun, w), jnp.ones(2))
    assert seen
    assert all(("HIGHEST" in program) == (expected == "HIGHEST") for program in seen)
