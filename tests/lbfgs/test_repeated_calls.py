"""Calling ``minimize`` again traces and compiles only when it must, and never uses stale data."""

import gc
import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optim_jax as oj
from optim_jax.lbfgs import surroundings
from tests import meshes
from tests.helpers import assert_close

SETTINGS = types.SimpleNamespace(shift=0.0)


def distance(w, target):
    return jnp.sum((w - target) ** 2)


def test_new_arguments_need_no_trace_and_new_closures_no_compilation():
    traces, data = [], np.zeros(2)

    def loss(w, target):
        traces.append(1)
        return distance(w, target + data)

    def solve(fun, *args):
        return oj.minimize(fun, np.zeros(2, "f4"), args=args).x

    solve(loss, np.ones(2))
    with meshes.compilations() as compiled:
        traces.clear()
        assert_close(solve(loss, np.full(2, 2.0)), np.array([2, 2]), 1e-5)
        assert not traces
        data[0] = 1  # in place, which jax.jit would not notice
        assert_close(solve(loss, np.full(2, 2.0)), np.array([3, 2]), 1e-5)
        assert_close(solve(lambda *x: loss(*x), np.zeros(2)), np.array([1, 0]), 1e-5)
    assert not compiled


class Model:
    scale = 1.0

    def __init__(self):
        self.options = {"power": 2}

    def __call__(self, w):
        return self.scale * w ** self.options["power"] + SETTINGS.shift


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.__call__, partial, lambda m: lambda: m])
def test_whatever_a_function_can_read_is_watched(wrap, monkeypatch):
    fun = wrap(model := Model())
    changes = (
        lambda: model.options.update(power=4),
        lambda: monkeypatch.setattr(Model, "scale", 2.0),
        lambda: monkeypatch.setattr(SETTINGS, "shift", -0.0),
    )
    for change in changes:
        before = surroundings.snapshot(fun)
        assert not surroundings.differences(before, surroundings.snapshot(fun))
        change()
        assert surroundings.differences(before, surroundings.snapshot(fun))


def test_hidden_state_is_never_trusted():
    rng, rows = np.random.default_rng(0), iter([1.0])
    draw = rng.normal
    for fun in lambda: rng.normal(), lambda: next(rows), lambda: draw(), lambda: np.random.rand():
        assert surroundings.snapshot(fun) is None


@pytest.mark.slow
def test_a_loop_of_closures_over_numbers_keeps_no_more_programs():
    def programs_after(calls):
        for target in range(calls):
            result = oj.minimize(lambda w, target=target: distance(w, float(target)), 0.5)
            assert abs(result.x - target) < 1e-4
        for target in 1.0, 2.0:
            assert jax.grad(lambda a: oj.minimize(lambda w: distance(w, a), 0.5).x)(target) == 1
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    first = programs_after(3)
    assert programs_after(300) <= first
