from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_jax as oj
from optim_jax import LBFGSStatus as Status
from optim_jax.pytorch.lbfgs import LBFGS
from tests.helpers import assert_close
from tests.quasi_newton.support import rosenbrock, run, step

SEARCHING = partial(oj.lbfgs, line_search="strong_wolfe")


def barrier(x):
    return 10 * x - jnp.log(x)


def bowl(params):
    leaves = [w.astype("f4").ravel() for w in jax.tree.leaves(params)]
    w = jnp.concatenate(leaves)
    return jnp.sum(jnp.arange(1, w.size + 1, dtype="f4") * (w - 1) ** 2) / 2


@pytest.mark.parametrize("tx", [SEARCHING(), LBFGS(line_search_fn="strong_wolfe")])
def test_the_line_search_backs_off_from_non_finite_values(tx, x64):
    assert_close(run(tx, barrier, jnp.array(0.9))[0], 0.1, 1e-5)


def test_each_reason_for_stopping_is_named(x64):
    @jax.jit
    def stop(w, **settings):
        tx = oj.lbfgs(**settings)
        w, state = step(tx, barrier, w, tx.init(w))
        return w, state.status, state.n_iter, state.func_evals

    usual = {"learning_rate": 0.01, "max_iter": 9, "max_eval": 9, "tolerance_change": 0.0}
    for w, settings, expected in [
        (0.1, {}, (0.1, Status.CONVERGED, 0, 1)),
        (-1.0, {}, (-1, Status.NON_FINITE, 0, 1)),
        (0.9, {"learning_rate": 1.0}, (0.9, Status.NON_FINITE, 1, 2)),  # the step is taken back
        (0.9, {"max_iter": 1}, (0.89, Status.MAX_ITER, 1, 1)),
        (0.9, {"max_eval": 2}, (0.89, Status.MAX_EVAL, 1, 2)),
        (0.9, {"tolerance_change": 100.0}, (0.9, Status.SMALL_SLOPE, 1, 1)),
        (0.9, {"tolerance_change": 0.02}, (0.89, Status.SMALL_STEP, 1, 2)),
        (0.11, {"tolerance_change": 0.005}, (0.11 - 0.1 / 11, Status.SMALL_CHANGE, 1, 2)),
    ]:
        assert_close(stop(w, **usual | settings), tuple(map(float, expected)), 1e-12)
    assert all(status.message for status in Status)


@pytest.mark.parametrize("size", [3, pytest.param(50_000, marks=pytest.mark.slow)])
def test_a_nan_start_stops_at_once_and_leaves_the_state_usable(size):
    tx, w = SEARCHING(max_iter=2, history_size=3), jnp.zeros(size)
    one = jax.jit(partial(step, tx, bowl))
    w, before = one(w, tx.init(w))
    _, after = one(w.at[1].set(jnp.nan), before)
    assert (after.status, after.func_evals - before.func_evals) == (Status.NON_FINITE, 1)
    assert_close(one(w, after)[0], one(w, before)[0])


@pytest.mark.slow
def test_a_finite_loss_with_a_nan_gradient_is_not_entered():
    def loss(w):
        return jnp.sum(jnp.where(w > 0, jnp.sqrt(w), 0))

    w, state = run(LBFGS(), loss, jnp.array([0.25, 4.0]))
    assert (w.tolist(), state.status) == ([0.25, 4.0], Status.NON_FINITE)


@pytest.mark.slow
def test_a_direction_that_overflows_is_dropped_with_the_history():
    tx, w = oj.lbfgs(max_iter=3), jnp.zeros(3)
    one = jax.jit(partial(step, tx, bowl))
    w, state = one(w, tx.init(w))
    state = state._replace(history=state.history._replace(inverse=state.history.inverse * jnp.inf))
    same, state = one(w, state)
    assert state.status == Status.NON_FINITE
    assert_close(same, w)
    assert_close(one(*one(*one(*one(w, state))))[0], jnp.ones(3), 1e-3)


@pytest.mark.slow
def test_the_line_search_keeps_to_max_eval_and_every_evaluation_is_counted():
    seen = []

    def counted(w):
        jax.debug.callback(seen.append, w)
        return rosenbrock(w)

    w = jnp.array([-1.2, 1.0])
    one = jax.jit(lambda most: step(SEARCHING(5.0, max_eval=most), counted, w, oj.lbfgs().init(w)))
    for most in range(2, 9):
        seen.clear()
        _, state = one(most)
        jax.effects_barrier()
        assert state.func_evals == len(seen) == most
        assert state.status == Status.MAX_EVAL


@pytest.mark.parametrize(("chosen", "count"), [(None, 2), ("float32", 1)])
def test_on_a_gpu_every_product_has_full_precision_and_so_has_the_first_loss(chosen, count):
    def update(w, state):
        return tx.update(w, state, w, value=1.0, grad=w, value_fn=lambda w: jnp.tanh(w @ w))

    tx, w = SEARCHING(history_size=2), jax.ShapeDtypeStruct((3,), "f4")
    with jax.default_matmul_precision(chosen):
        traced = jax.jit(update).trace(w, jax.eval_shape(tx.init, w))
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
    assert sum("stablehlo.tanh" in line for line in lines) == count


def test_a_penalty_in_value_fn_is_minimized():
    w, _ = run(oj.lbfgs(), lambda x: (x - 1) ** 2 / 2 + x**2 / 2, jnp.array(3.0))
    assert_close(w, 0.5, 1e-6)


@pytest.mark.parametrize(
    "before", [oj.add_l2(1.0), oj.clip_by_global_norm(0.1), oj.add_gradient_noise(0.01)]
)
def test_a_changed_gradient_is_refused_with_the_reason(before):
    tx, w = optax.chain(before, oj.lbfgs()), jnp.array([3.0, 2.0])
    with pytest.raises(ValueError, match="Add penalties to value_fn"):
        step(tx, bowl, w, tx.init(w))


@pytest.mark.slow
def test_under_jit_and_vmap_only_a_gradient_that_differs_is_refused():
    tx, w = oj.lbfgs(max_iter=3), jnp.array([3.0, 2.0])
    value, grad = jax.value_and_grad(bowl)(w)

    def update(g, grad):
        return tx.update(g, tx.init(w), w, value=value, grad=grad, value_fn=bowl)[0]

    alone, batched = jax.jit(update), jax.jit(jax.vmap(update, (0, None)))
    expected = alone(grad, grad)
    assert bowl(w + expected) < value / 10
    assert_close(batched(jnp.stack([grad, grad * (1 + 2e-7)]), grad)[1], expected, 1e-6)
    for refuses, g in [(alone, grad + 1e-4 * w), (batched, jnp.stack([grad, grad / 2]))]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="penalties to value_fn"):
            refuses(g, grad).block_until_ready()


@pytest.mark.slow
def test_a_pytree_under_scan_and_vmap_moves_like_its_flat_vector_in_a_loop(x64):
    def solve(rate, w):
        tx, params = SEARCHING(rate, max_iter=2), {"a": (w[:4].reshape(2, 2), None), "b": w[4]}

        def flat(p):
            return jnp.append(p["a"][0], p["b"])

        def body(carry, _):
            return step(tx, lambda p: rosenbrock(flat(p)), *carry), None

        params, state = jax.lax.scan(body, (params, tx.init(params)), length=3)[0]
        return flat(params), state.func_evals

    rates, starts = jnp.array([1.0, 0.1]), jnp.linspace(-1, 1, 10).reshape(2, 5)
    ends, evaluations = jax.jit(jax.vmap(solve))(rates, starts)
    w, state = run(SEARCHING(0.1, max_iter=2), rosenbrock, starts[1], 3)
    assert_close((ends[1], evaluations[1]), (w, state.func_evals), 1e-10)


@pytest.mark.parametrize(
    ("dtypes", "line_search"), [(("bfloat16", "f2"), "strong_wolfe"), (("f4", "f8"), None)]
)
@pytest.mark.slow
def test_mixed_dtypes_are_kept_and_every_buffer_can_be_donated(dtypes, line_search, x64):
    tx = oj.lbfgs(lambda count: 1.0, line_search=line_search)
    params = [jnp.full(2, 3, dtype) for dtype in dtypes]
    like = jax.eval_shape(lambda p: (p, tx.init(p)), params)
    chex.clear_trace_counter()

    @partial(jax.jit, donate_argnums=(0, 1))
    @chex.assert_max_traces(1)
    def one(params, state):
        return step(tx, bowl, params, state)

    with jax.numpy_dtype_promotion("strict"):
        params, state = one(*one(params, tx.init(params)))
        params, state = one(params, oj.clear_history(state))
    chex.assert_trees_all_equal_shapes_and_dtypes((params, state), like)
    assert_close(params, [jnp.ones(2)] * 2, 1e-2)


@pytest.mark.slow
def test_a_schedule_counts_updates_and_a_cleared_state_keeps_only_the_count():
    tx = oj.lbfgs(lambda count: 0.5 * count, max_iter=3)
    one, w = jax.jit(partial(step, tx, bowl)), jnp.zeros(4)
    still, state = one(w, tx.init(w))
    assert_close(still, w)
    w, state = one(w, state)
    assert (state.count, state.last_rate) == (2, 0.5)
    assert bowl(w) < bowl(still)
    fresh = optax.tree.set(tx.init(w), count=jnp.int32(2))
    assert_close(one(w, oj.clear_history(state)), one(w, fresh))


@pytest.mark.parametrize(("factory", "name"), [(oj.lbfgs, "learning_rate"), (LBFGS, "lr")])
@pytest.mark.slow
def test_inject_hyperparams_can_change_the_rate_and_the_limits(factory, name):
    tx, w = optax.inject_hyperparams(factory)(), jnp.zeros(1)
    state = tx.init(w)
    state.hyperparams.update({name: jnp.float32(0.5), "max_iter": jnp.int32(4)})
    w, state = jax.jit(partial(step, tx, bowl))(w, state)
    assert (w, state.inner_state.n_iter) == (1 - 0.5**4, 4)


@pytest.mark.slow
def test_value_fn_gets_the_extra_arguments_that_it_names():
    def loss(w, target=0.0):
        return jnp.sum((w - target) ** 2)

    tx, w = oj.lbfgs(), jnp.zeros(2)
    value, grad = jax.value_and_grad(loss)(w, 2.0)
    updates, _ = tx.update(
        grad, tx.init(w), w, value=value, grad=grad, value_fn=loss, target=2.0, epoch=1, w=None
    )
    assert_close(updates, jnp.full(2, 2.0), 1e-6)


@pytest.mark.slow
def test_a_saved_state_resumes_exactly(tmp_path):
    tx = SEARCHING(max_iter=4, history_size=3)
    one, w = jax.jit(partial(step, tx, rosenbrock)), jnp.zeros(4)
    w, state = one(*one(w, tx.init(w)))
    np.savez(tmp_path / "state.npz", *jax.tree.leaves(state))
    with np.load(tmp_path / "state.npz") as saved:
        restored = jax.tree.structure(tx.init(w)).unflatten(saved.values())
    assert_close(one(w, restored), one(w, state))


@pytest.mark.parametrize(
    "way", ["fixed", *(pytest.param(w, marks=pytest.mark.slow) for w in ("search", "minimize"))]
)
def test_the_history_is_never_copied(way):
    size, capacity = 20_000, 40
    w = jax.ShapeDtypeStruct((size,), "f4")
    if way == "minimize":
        program = jax.jit(partial(oj.minimize, bowl, history_size=capacity)).lower(w)
    else:
        tx = (SEARCHING if way == "search" else oj.lbfgs)(history_size=capacity)
        one = jax.jit(partial(step, tx, bowl), donate_argnums=1)
        program = one.lower(w, jax.eval_shape(tx.init, w))
    compiled = program.compile()
    memory = compiled.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    assert 1 < (peak - memory.alias_size_in_bytes) / (2 * capacity * size * 4) < 1.15
    made = [line for line in compiled.as_text().splitlines() if f"= f32[{capacity},{size}]" in line]
    assert made
    assert not [line for line in made if " copy(" in line]


@pytest.mark.parametrize(
    ("factory", "name", "value"),
    [
        (oj.lbfgs, "learning_rate", -1),
        (oj.lbfgs, "max_iter", 0),
        (oj.lbfgs, "max_eval", None),
        (oj.lbfgs, "history_size", 2.5),
        (oj.lbfgs, "tolerance_grad", float("nan")),
        (oj.lbfgs, "tolerance_change", -1),
        (oj.lbfgs, "line_search", "wolfe"),
        (LBFGS, "lr", -1),
        (LBFGS, "tolerance_grad", "0"),
        (LBFGS, "line_search_fn", True),
    ],
)
def test_a_bad_setting_is_named(factory, name, value):
    with pytest.raises(ValueError, match=name):
        factory(**{name: value})


def test_a_bad_call_is_explained():
    tx, w = oj.lbfgs(), jnp.ones(2)
    state, good = tx.init(w), {"value": 1.0, "grad": w, "value_fn": bowl}
    with pytest.raises(ValueError, match="needs value, grad, value_fn: call update"):
        tx.update(w, state, w)
    with pytest.raises(ValueError, match="grad must have the structure and shapes"):
        tx.update(w, state, w, **good | {"grad": w[:, None]})
    with pytest.raises(TypeError, match="value must be one real"):
        tx.update(w, state, w, **good | {"value": w})
    with pytest.raises(ValueError, match="made for 3 parameters"):
        tx.update(w, tx.init(jnp.ones(3)), w, **good)
    with pytest.raises(ValueError, match="history_size 5, not 100"):
        tx.update(w, oj.lbfgs(history_size=5).init(w), w, **good)
    with pytest.raises(ValueError, match="static_args='history_size'"):
        jax.jit(lambda size: oj.lbfgs(history_size=size).init(w))(5)
