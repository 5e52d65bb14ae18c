"""Calling ``minimize`` again compiles only when it must, and never solves an earlier problem."""

import gc
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import optim_jax as oj
from tests import meshes
from tests.helpers import assert_close

SETTINGS = types.SimpleNamespace(target=0.0)
TARGET = 0.0


def distance(w, target):
    return jnp.sum((w - target) ** 2)


def solve(fun, *args, **settings):
    """A tolerance of our own leaves less to compile."""
    return oj.minimize(fun, np.zeros(2, "f4"), args=args, tolerance_grad=1e-4, **settings)


def test_whatever_a_function_reads_is_read_again_and_needs_no_compilation(tmp_path, monkeypatch):
    array, parameter = np.zeros(()), nnx.Param(jnp.zeros(()))

    def imported():
        from tests.quasi_newton.test_repeated_calls import SETTINGS

        return SETTINGS.target

    readers = [
        imported,
        lambda: (lambda module: module.target)(SETTINGS),
        lambda: globals()["TARGET"],
        lambda: float((tmp_path / "target").read_text()),
        lambda: array,
        lambda: parameter[...],
    ]
    for target in 1.0, 2.0, 5.0:
        monkeypatch.setattr(SETTINGS, "target", target)
        monkeypatch.setitem(globals(), "TARGET", target)
        (tmp_path / "target").write_text(str(target))
        array[...] = target
        parameter[...] = jnp.float32(target)
        with meshes.compilations() as compiled:
            result = solve(lambda w: distance(w, sum(read() for read in readers)))
        assert_close(result.x, np.full(2, 6 * target), 1e-4)
    assert not compiled


def step(total, w):
    return total + (w - SETTINGS.target) ** 2, None


@jax.custom_vjp
def pulled(w):
    return w @ w


pulled.defvjp(lambda w: (w @ w, w), lambda w, g: (g * 2 * w * SETTINGS.target,))


@pytest.mark.slow
def test_nested_programs_and_rules_are_never_stale_and_compile_once(monkeypatch):
    rows = np.zeros((2000, 2))  # float64, which JAX converts, and changed in place

    def nested(w):
        return jax.jit(lambda w: distance(w, rows) / len(rows))(w)

    def looped(w):
        return jax.lax.scan(step, 0.0, w)[0]

    for target in 1.0, 3.0:
        rows[:] = target
        monkeypatch.setattr(SETTINGS, "target", target)
        for fun in nested, looped:
            assert_close(solve(fun).x, np.full(2, target), 1e-4)
            with meshes.compilations() as compiled:
                assert solve(fun).success
            assert not compiled
        slope = solve(lambda w: pulled(w - 1), record=1, max_eval=1).record.grad_norm
        assert slope == 2 * target


@pytest.mark.slow
def test_a_new_callback_is_the_one_that_is_called():
    for seen in [], []:

        def counted(w, seen=seen):
            jax.debug.callback(seen.append, w)
            return distance(w, 1.0)

        result = solve(counted)
        jax.effects_barrier()
        assert len(seen) == result.nfev


@pytest.mark.slow
def test_aux_and_derivatives_compile_once_and_follow_a_changed_rule(monkeypatch):
    @jax.custom_jvp
    def slope(w):
        return w

    @jax.custom_jvp
    def bowl(w):
        return w @ w / 2

    bowl.defjvp(lambda at, by: (bowl(*at), slope(*at) @ by[0]))
    slope.defjvp(lambda at, by: (slope(*at), SETTINGS.target * by[0]))  # only the Hessian has it

    def loss(w, pull):
        return bowl(w) - pull * w.sum(), {"twice": 2 * w}

    for target, is_repeat in (1.0, False), (1.0, True), (4.0, False):
        monkeypatch.setattr(SETTINGS, "target", target)
        with meshes.compilations() as compiled:
            aux = solve(loss, 3.0, has_aux=True).aux
            change = jax.grad(lambda pull: solve(loss, pull, has_aux=True).aux["twice"][0])(3.0)
        assert_close((aux, change), ({"twice": np.full(2, 6)}, 2 / target), 1e-4)
        assert is_repeat == (not compiled)


@pytest.mark.slow
def test_a_loop_of_closures_over_numbers_keeps_no_more_programs():
    def programs_after(calls):
        for target in range(calls):
            result = solve(lambda w, target=target: distance(w, float(target)))
            assert abs(result.x - target).max() < 1e-4
        for target in 1.0, 2.0:
            assert jax.grad(lambda a: solve(lambda w: distance(w, a)).x[0])(target) == 1
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    first = programs_after(3)
    assert programs_after(40) <= first
