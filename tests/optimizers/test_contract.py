"""What every rule promises, whatever its equation."""

import inspect
from functools import partial, wraps

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_jax as oj
from optim_jax.registry import SPECS
from tests import meshes
from tests.helpers import assert_close, descend


def on_matrices(build):
    """Let a rule that takes only matrices see each weight as one."""

    @wraps(build)
    def built(*arguments, **options):
        tx, lift = build(*arguments, **options), partial(jax.tree.map, jnp.atleast_2d)

        def update(grads, state, params=None, **_):
            updates, state = tx.update(lift(grads), state, lift(params))
            return jax.tree.map(
                lambda u, g: u if g.ndim == 2 else u[(0,) * (2 - g.ndim)], updates, grads
            ), state

        return optax.GradientTransformationExtraArgs(lambda params: tx.init(lift(params)), update)

    return built


# Each entry takes the learning rate as its first argument.
RULES = {
    "-".join([name, *options]): partial(
        on_matrices(spec.build) if spec.needs_matrices else spec.build, **options
    )
    for name, spec in SPECS.items()
    for options in spec.examples
    if not spec.needs_closure
}
PYTORCH_RULES = [name for name in RULES if name.startswith("pytorch.")]
# These depend on a whole row or matrix, and take no complex numbers.
BY_TENSOR = [x for x in RULES if (spec := SPECS[x.split("-")[0]].torch) and not spec.is_elementwise]

# These depend on a whole matrix or block too.
BY_BLOCK = [x for x in RULES if "-matrices" in x or "-quantize" in x]


def without(*names):
    kept = [x for x in RULES if x not in names and x.split("-")[0] not in names]
    return pytest.mark.parametrize("rule", kept, indirect=True)


@pytest.fixture(params=RULES)
def rule(request):
    return RULES[request.param]


def tree(dtype=jnp.float32):
    return {
        "layer": (jnp.array([[1.0, -2.0], [0.5, 3.0]], dtype), None),
        "scalar": [jnp.array(-1.5, dtype)],
    }


def bowl(params):
    return sum(jnp.sum(jnp.abs(w).astype(jnp.float32) ** 2) for w in jax.tree.leaves(params))


def test_the_defaults_descend(rule):
    factory = getattr(rule, "func", rule)
    rate = next(iter(inspect.signature(factory).parameters.values()))
    tx = factory(0.01) if rate.default is rate.empty else factory()
    w, state = descend(tx, jnp.square, jnp.array(1.0), 20)
    assert 0 < oj.eval_params(state, w) < 1


@without(*BY_TENSOR, *BY_BLOCK)
def test_a_pytree_under_scan_moves_like_its_flat_vector_in_an_eager_loop(rule):
    tx = rule(0.05)
    w = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree())])
    state = tx.init(w)
    for _ in range(3):
        updates, state = tx.update(2 * w, state, w)
        w = w + updates
    params, _ = descend(tx, bowl, tree(), 3)
    assert_close(jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)]), w, 1e-6)


@pytest.mark.slow
def test_vmap_over_rates_and_starts(rule):
    def run(rate, w):
        return descend(rule(rate), bowl, w, 4)[0]

    rates, starts = jnp.array([0.01, 0.1]), jnp.array([[1.0, 2.0], [-3.0, 0.5]])
    together = jax.jit(jax.vmap(run))(rates, starts)
    assert_close(together[1], run(0.1, starts[1]), 1e-6)
    assert_close(together[0], run(0.01, starts[0]), 1e-6)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
def test_dtypes_are_kept_and_zero_gradients_are_harmless(rule, dtype, x64):
    with jax.numpy_dtype_promotion("strict"):
        tx, params = rule(lambda count: 0.1), optax.tree.zeros_like(tree(dtype))
        state = tx.init(params)
        updates, new_state = jax.jit(tx.update)(params, state, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(new_state, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
    assert_close(updates, params)


@pytest.mark.slow
def test_inject_hyperparams_changes_nothing_and_can_change_the_rate(rule):
    name = next(iter(inspect.signature(rule).parameters))
    injected = optax.inject_hyperparams(rule)(0.05)
    params, state = descend(injected, bowl, tree(), 4)
    assert_close(params, descend(rule(0.05), bowl, tree(), 4)[0], 1e-5)

    state = injected.init(params)
    full, _ = jax.jit(injected.update)(params, state, params)
    state.hyperparams[name] = state.hyperparams[name] / 2
    half, _ = jax.jit(injected.update)(params, state, params)
    assert_close(jax.tree.map(lambda u: 2 * u, half), full, rtol=1e-6)


@without("pytorch.ASGD", "pytorch.Rprop")  # PyTorch's read their rate a step late, and only once
def test_a_schedule_starts_at_step_zero(rule):
    tx, w = rule(lambda count: jnp.where(count == 1, 0.1, 0.0)), jnp.ones(2)
    first, state = tx.update(w, tx.init(w), w)
    second, _ = tx.update(w, state, w)
    assert_close(first, jnp.zeros(2))
    assert (second < 0).all()


def test_chaining_with_optax_and_donating_every_buffer(rule):
    tx = optax.chain(optax.scale(0.5), rule(0.05), optax.identity())

    @partial(jax.jit, donate_argnums=(0, 1))
    @chex.assert_max_traces(1)
    def step(params, state):
        updates, state = tx.update(jax.grad(bowl)(params), state, params)
        return optax.apply_updates(params, updates), state

    chex.clear_trace_counter()
    params = tree()
    state = tx.init(params)
    for _ in range(3):
        params, state = step(params, state)
    alone, alone_state = descend(rule(0.05), lambda w: bowl(w) / 2, tree(), 3)
    assert_close(oj.eval_params(state[1], params), oj.eval_params(alone_state, alone), 1e-6)


def test_a_cleared_state_acts_like_a_new_one_with_the_old_count(rule):
    tx = optax.chain(optax.identity(), rule(0.05))
    params, state = descend(tx, bowl, tree(), 3)
    fresh = optax.tree.set(tx.init(params), count=jnp.int32(3))
    cleared = oj.clear_history(state)
    assert_close(tx.update(params, cleared, params), tx.update(params, fresh, params))


@without(*PYTORCH_RULES, *(x for x in RULES if "-quantize" in x))  # which rounds only real state
def test_complex_parameters_turn_with_their_phase(rule):
    tx, w, phase = rule(0.05), jnp.array([1.0, -2.0]), np.complex64(0.6 + 0.8j)
    real, _ = tx.update(w, tx.init(w), w)
    turned, _ = tx.update(phase * w, tx.init(phase * w), phase * w)
    assert_close(turned, phase * real, 1e-6)


@pytest.mark.parametrize("rule", BY_TENSOR, indirect=True)
def test_complex_parameters_are_refused_as_in_pytorch(rule):
    with pytest.raises(ValueError, match="takes no complex numbers"):
        rule(0.05).init(jnp.array([1j]))


@pytest.mark.parametrize("rule", [x for x in PYTORCH_RULES if x not in BY_TENSOR], indirect=True)
def test_complex_parameters_are_pairs_of_reals_as_in_pytorch(rule):
    tx, w, z = rule(0.05), jnp.array([1.0, -2.0]), jnp.array(1.0 - 2.0j)
    pair, _ = tx.update(w, tx.init(w), w)
    whole, _ = tx.update(z, tx.init(z), z)
    assert_close(whole, pair[0] + 1j * pair[1], 1e-6)


@pytest.mark.parametrize("rate", [-0.1, float("nan"), float("inf"), "0.1", None])
def test_a_bad_rate_is_named(rule, rate):
    with pytest.raises(ValueError, match=next(iter(inspect.signature(rule).parameters))):
        rule(rate)


def short_history(spec):
    return {"history_size": 4} if "history_size" in spec.parameters else {}


SEARCHES = {
    name: partial(spec.build, max_iter=2, max_eval=3, **short_history(spec))
    for name, spec in SPECS.items()
    if spec.needs_closure
}


@meshes.both_kinds
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "adam" else pytest.mark.slow)
        for name in RULES | SEARCHES
    ],
)
def test_sharded_weights_stay_sharded_and_move_alike(name, kind):
    tx, weights = (RULES | SEARCHES)[name](0.05), meshes.sharded_weights(meshes.mesh_of(kind))
    loss = partial(meshes.loss, x=meshes.BATCHES[0])

    @jax.jit
    def update(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": grads, "value_fn": loss}
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    # By itself, with and without jit.
    state = tx.init(weights)
    meshes.assert_divided(state, weights)
    meshes.assert_divided(jax.jit(tx.init)(weights), weights)
    moved, state = update(weights, state)
    meshes.assert_divided((moved, state, jax.jit(oj.clear_history)(state)), weights)
    assert_close(moved, update(meshes.WEIGHTS, tx.init(meshes.WEIGHTS))[0], 1e-5)

    # In the step, which holds every array to its sharding.
    step = oj.make_train_step(meshes.loss, tx, donate=False)
    first = step.init(weights)
    with meshes.compilations() as compiled:
        last, _ = step(step(first, meshes.BATCHES[0])[0], meshes.BATCHES[1])
    assert compiled.count("jit(step)") == 1
    meshes.assert_divided(first, weights)
    meshes.assert_sharded_alike((last, step.eval_params(last)), (first, weights))
