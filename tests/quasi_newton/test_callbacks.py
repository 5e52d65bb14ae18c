"""Watching a solve, and stopping it, as SciPy's users do."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optim_jax as oj
from optim_jax import LBFGSStatus as Status
from tests import meshes
from tests.helpers import assert_close

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]
START = {"a": -1.2, "b": 1e-6}


def residuals(p):
    return jnp.array([10 * (1e6 * p["b"] - p["a"] ** 2), 1 - p["a"]])


def loss(p):
    return jnp.sum(residuals(p) ** 2) / 2


SOLVERS = {
    "lbfgs": partial(oj.minimize, loss),
    "ssbroyden": partial(oj.minimize, loss, method="ssbroyden"),
    "least_squares": partial(oj.least_squares, residuals),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_each_iteration_is_reported_in_the_users_units_until_it_is_stopped(name):
    seen, last = [], [None]

    def watch(intermediate_result):
        seen.append(intermediate_result)
        if intermediate_result.nit == last[0]:
            raise StopIteration

    result = SOLVERS[name](START, callback=watch)
    assert result.message == Status.CONVERGED.message
    assert [x.nit for x in seen] == list(range(1, result.nit + 1))
    assert_close((seen[-1].x, seen[-1].fun), (result.x, result.fun))

    last[0] = 3
    with meshes.compilations() as compiled:
        stopped = SOLVERS[name](START, callback=watch)
    assert not compiled
    assert (stopped.success, stopped.status, stopped.nit) == (False, Status.STOPPED, 3)
    assert_close(stopped.x, seen[2].x)
    assert_close(stopped.jac, jax.grad(loss)(stopped.x), 0, 1e-9)


def test_a_plain_function_gets_the_point_and_a_batch_reports_only_running_solves():
    seen = []
    solve = jax.vmap(lambda a: oj.minimize(loss, START | {"a": a}, callback=seen.append))
    results = jax.jit(solve)(np.array([-1.2, 1.0, 0.9]))
    assert len(set(results.nit.tolist())) == 3
    assert len(seen) == results.nit.sum()
    assert seen[0].keys() == START.keys()


def test_a_callback_may_use_jax_and_its_error_is_shown():
    losses = []
    result = oj.minimize(loss, START, max_iter=3, callback=lambda p: losses.append(float(loss(p))))
    assert_close(losses[-1], result.fun, 0, 1e-5)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        oj.minimize(loss, START, callback=lambda p: 1 / 0).x["a"].block_until_ready()
