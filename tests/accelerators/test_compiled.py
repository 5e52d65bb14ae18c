"""What the compilers make of the step: no copy of the state, little scratch memory, few waits."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optim_jax as oj
from optim_jax.models import GPT, TextCNN, as_function, pack
from tests.accelerators.h100 import compile_for_h100, described

criterion = optax.softmax_cross_entropy_with_integer_labels
NO_WAIT = {"conds": 0, "loops": 0}
RNG = np.random.default_rng(0)


@cache
def cnn():
    forward, params, _ = as_function(TextCNN(2000, 77, rngs=nnx.Rngs(0)))
    rows = 3 + RNG.zipf(1.3, (64, 14)) % 1997
    return forward, params, (pack(rows), RNG.integers(77, size=64))


@cache
def gpt():
    forward, params, _ = as_function(GPT(1000, context=96, layers=2, width=512, rngs=nnx.Rngs(0)))
    return forward, params, tuple(RNG.integers(1000, size=(2, 4, 96)))


def ours(problem, tx, **options):
    forward, params, batch = problem
    step = oj.make_train_step(forward, tx, criterion=criterion, **options)
    return step.jitted, jax.eval_shape(step.init, params), batch


def plain_optax(problem, tx, dtype=jnp.float32):
    forward, params, batch = problem

    @partial(jax.jit, donate_argnums=0)
    def step(carry, batch):
        def loss(params):
            return criterion(forward(optax.tree.cast(params, dtype), batch[0]), batch[1]).mean()

        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    return step, (params, jax.eval_shape(tx.init, params)), batch


def clipped(tx):
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


@pytest.mark.gpu_compiler
def test_the_measures_see_what_a_cond_costs():
    def halve(w):
        return jax.lax.cond(w.sum() > 0, lambda: w / 2, lambda: w)

    w = np.ones((256, 256), "f4")
    program = compile_for_h100(jax.jit(halve, donate_argnums=0), w)
    assert program.branches == {"conds": 1, "loops": 0}
    assert program.copies_of(w)


@pytest.fixture(scope="module")
def plain_cnn():
    decayed = optax.chain(optax.add_decayed_weights(1e-4), clipped(optax.adam(1e-3)))
    return compile_for_h100(*plain_optax(cnn(), decayed))


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("tx", [oj.adam(), oj.msgd(0.1, 0.9), oj.adadelta()])
def test_the_cnn_on_a_gpu(tx, plain_cnn):
    problem = cnn()
    program = compile_for_h100(*ours(problem, tx, l2=1e-4, noise=0.01, clip_norm=1.0))
    assert (program.copies_of(problem[1]), program.branches) == ([], NO_WAIT)
    assert program.scratch <= 1.1 * plain_cnn.scratch


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(("accumulate", "loops"), [(1, 0), (2, 1)])
def test_the_gpt_on_a_gpu(accumulate, loops):
    problem, options = gpt(), {"clip_norm": 1.0, "compute_dtype": jnp.bfloat16}
    program = compile_for_h100(*ours(problem, oj.pytorch.AdamW(), accumulate=accumulate, **options))
    tx = clipped(optax.adamw(1e-3))
    tx = optax.MultiSteps(tx, accumulate) if accumulate > 1 else tx
    plain = compile_for_h100(*plain_optax(problem, tx, jnp.bfloat16))
    assert (program.copies_of(problem[1]), program.branches) == ([], {"conds": 0, "loops": loops})
    # Optax adds a gradient to the sum at once. We hold it, in bfloat16, until we know it is finite.
    held = 2 * optax.tree.size(problem[1]) * (accumulate > 1)
    assert program.scratch <= 1.1 * plain.scratch + held


def bowl(w, x):
    return jnp.mean(jnp.tanh(x * w - 1) ** 2)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    "tx", [oj.adam(), oj.pytorch.AdamW(), optax.adamw(1e-3), oj.sgd(0.1), oj.adamw()]
)
def test_on_a_gpu_a_step_needs_scratch_memory_for_the_gradient_alone(tx):
    step, w = oj.make_train_step(bowl, tx), jax.ShapeDtypeStruct((2048, 2048), "f4")
    program = compile_for_h100(step.jitted, jax.eval_shape(step.init, w), np.ones(2048, "f4"))
    assert (program.copies_of(w), program.branches) == ([], NO_WAIT)
    assert program.scratch <= 1.01 * 4 * w.size


@pytest.mark.gpu_compiler
def test_on_a_gpu_state_in_8_bits_is_never_held_in_32():
    step = oj.make_train_step(bowl, oj.adamw(quantize=True))
    w = jax.ShapeDtypeStruct((2048, 2048), "f4")
    program = compile_for_h100(step.jitted, jax.eval_shape(step.init, w), np.ones(2048, "f4"))
    assert (program.copies_of(w), program.branches) == ([], NO_WAIT)
    assert program.scratch <= (4 + 2.5) * w.size  # the gradient, and the codes for the check


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(("tx", "loops", "copies"), [(oj.normuon(), 1, 0), (oj.soap(), 3, 4)])
def test_matrix_rules_on_a_gpu(tx, loops, copies, monkeypatch):
    """The loops are the guard's and SOAP's changes of basis, which the guard must be able to undo.

    cuSOLVER needs a card, so products stand in for its decompositions.
    """
    monkeypatch.setattr(jnp.linalg, "eigh", lambda x: (x, x @ x))
    monkeypatch.setattr(jnp.linalg, "qr", lambda x: (x @ x, x))
    step, w = oj.make_train_step(bowl, tx), jax.ShapeDtypeStruct((256, 512), "f4")
    state = jax.eval_shape(step.init, w)
    program = compile_for_h100(step.jitted, state, np.ones(512, "f4"))
    assert program.branches == {"conds": 0, "loops": loops}
    assert len(program.copies_of(state)) <= copies


@pytest.mark.slow
@pytest.mark.parametrize("tx", [oj.normuon(quantize=True), oj.soap()])
def test_matrix_rules_lower_for_accelerators(tx):
    w = jax.ShapeDtypeStruct((64, 128), jnp.bfloat16)
    export = jax.export.export(jax.jit(tx.update), platforms=["tpu"])
    assert "lapack" not in export(w, jax.eval_shape(tx.init, w), w).mlir_module()


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(("line_search", "loops"), [(None, 2), ("strong_wolfe", 3)])
def test_lbfgs_on_a_gpu(line_search, loops):
    """The loops are the guard's, the iterations' and the line search's. None runs over rows."""
    step, w = oj.make_train_step(bowl, oj.lbfgs(line_search=line_search)), np.ones(100_000, "f4")
    state = jax.eval_shape(step.init, w)
    program = compile_for_h100(step.jitted, state, w)
    assert (program.copies_of(state.opt_state.history[:2]), program.branches["loops"]) == (
        [],
        loops,
    )
    assert program.branches["conds"] <= (line_search is None)  # whether to evaluate a fixed step
    assert program.scratch <= 10 * w.nbytes  # the history has 200 such vectors


@pytest.mark.gpu_compiler
def test_minimize_on_a_gpu():
    w = np.ones(100_000, "f4")
    solve = partial(oj.minimize, tolerance_grad=1e-5)  # the default adds one loop at the very end
    program = compile_for_h100(jax.jit(lambda w, x: solve(partial(bowl, x=x), w)), w, w)
    history = jax.ShapeDtypeStruct((10, w.size), "f4")
    assert (program.copies_of(history), program.branches) == ([], {"conds": 0, "loops": 2})
    assert program.scratch <= 30 * w.nbytes  # 20 of them are the history


@pytest.mark.gpu_compiler
def test_a_dense_method_on_a_gpu_updates_its_matrix_in_place():
    w = np.ones(15_000, "f4")
    step = oj.make_train_step(bowl, oj.ssbroyden())
    program = compile_for_h100(jax.jit(step, donate_argnums=0), jax.eval_shape(step.init, w), w)
    assert program.copies_of(jax.ShapeDtypeStruct((w.size, w.size), "f4")) == []
    assert program.scratch <= 0.1 * w.size * w.nbytes


@pytest.mark.gpu_compiler
def test_a_batch_of_small_fits_compiles_for_a_gpu_without_a_solver_library():
    t = np.linspace(0, 1, 50, dtype="f4")

    def fit(y):
        return tuple(oj.curve_fit(lambda t, a, b: a * jnp.exp(b * t), t, y, [1, 1], bounds=(0, 9)))

    program = compile_for_h100(jax.jit(jax.vmap(fit)), np.ones((1000, 50), "f4"))
    assert program.branches["conds"] == 0


@pytest.mark.gpu_compiler
def test_workers_on_a_gpu_branch_once_and_copy_nothing_between_syncs():
    tx = oj.diloco(oj.adam(), oj.sgd(0.7, momentum=0.9), 8)
    step, w = oj.make_train_step(bowl, tx, workers=8), jax.ShapeDtypeStruct((512, 512), "f4")
    state = jax.eval_shape(step.init, w)
    program = compile_for_h100(step.jitted, state, np.ones((8, 512), "f4"))
    every_step = program._replace(text=program.text[program.text.index("ENTRY") :])
    assert (every_step.copies_of(state), program.branches) == ([], {"conds": 0, "loops": 1})


@pytest.mark.slow
def test_on_a_cpu_the_cnn_copies_no_weights():
    problem = cnn()
    step, *arguments = ours(problem, oj.adam(), l2=1e-4, clip_norm=1.0)
    with jax.default_device(jax.devices("cpu")[0]):
        program = described(step.lower(*arguments).compile())
    assert program.copies_of(problem[1]) == []


@pytest.mark.slow
@pytest.mark.parametrize("make", [cnn, gpt])
def test_for_a_tpu_there_is_no_branch_and_no_lookup_for_each_row_and_filter(make):
    step, *arguments = ours(make(), oj.pytorch.AdamW(), clip_norm=1.0, compute_dtype=jnp.bfloat16)
    text = jax.export.export(step, platforms=["tpu"])(*arguments).mlir_module()
    assert "stablehlo.while" not in text
    lookups = [x for x in text.splitlines() if "stablehlo.gather" in x or "}) : (" in x]
    assert lookups
    assert not [line for line in lookups if "64x1000x1xi32" in line or "64000x1xi32" in line]
