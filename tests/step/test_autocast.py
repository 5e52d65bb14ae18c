"""``compute_dtype`` narrows products and convolutions, wherever they are, and nothing else."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec

import optim_jax as oj
from optim_jax.models import GPT, as_function
from tests import meshes
from tests.helpers import assert_close

RNG = np.random.default_rng(0)
W, X = (RNG.normal(size=(4, 4)).astype("f4") / 2 for _ in range(2))


def gradient(fn, params, batch, compute_dtype=jnp.bfloat16, **options):
    """The loss and the gradient of one step."""
    hooks = {"backward": [lambda trace: {"grads": trace.grads}]}
    step = oj.make_train_step(
        fn, oj.sgd(0.0), compute_dtype=compute_dtype, traced_hooks=hooks, **options
    )
    state = step.init(params)
    # XLA would leave out some of the rounding.
    program = step.jitted.lower(state, batch).compile({"xla_allow_excess_precision": False})
    _, metrics = program(state, batch)
    return metrics["loss"], metrics["grads"]


def products(fn, params, batch, **options):
    """The types of the operands of each product in the step."""
    step = oj.make_train_step(fn, oj.sgd(0.1), compute_dtype=jnp.bfloat16, **options)
    text = step.jitted.lower(jax.eval_shape(step.init, params), batch).as_text()
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).* : \((.*)\) ->", text)
    return [kind for line in lines for kind in re.findall(r"(b?f\d+)>", line)]


def test_a_frequent_rows_gradient_and_a_large_target_are_exact():
    embed = linen.Embed(2, 1, dtype=jnp.bfloat16)  # this one casts its table by itself

    def loss(p, batch):
        own = embed.apply({"params": {"embedding": p["own"]}}, batch["ids"]).astype("f4")
        return p["e"][batch["ids"]].mean() + own.mean() + (p["w"] - batch["target"]) ** 2

    params = {"e": np.zeros(2, "f4"), "own": np.zeros((2, 1), "f4"), "w": 1000.0}
    value, grads = gradient(loss, params, {"ids": np.zeros(4096, int), "target": 1001.0})
    assert (value, grads["e"][0], grads["own"][0, 0], grads["w"]) == (1, 1, 1, -2)


@jax.custom_vjp
def doubled_back(x, w):
    return x @ w


doubled_back.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, 2 * saved[0].T @ g)
)


@jax.custom_jvp
def doubled_forth(x, w):
    return x @ w


doubled_forth.defjvp(lambda at, by: (doubled_forth(*at), by[0] @ at[1] + 2 * at[0] @ by[1]))


def in_shard_map(x, w):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:1], "rows")
    rows = PartitionSpec("rows")
    return jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)(
        x, w
    )


def in_while(x, w):
    constant = jax.lax.stop_gradient(w)
    return (
        w * jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] @ constant), (0, x))[1]
    )


FORMS = {
    "jit": jax.jit(jnp.matmul),
    "scan": lambda x, w: jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=2)[0],
    "while": in_while,
    "cond": lambda x, w: jax.lax.cond(x.sum() > 0, jnp.matmul, lambda x, w: w @ x, x, w),
    "remat": jax.checkpoint(lambda x, w: jax.nn.relu(x @ w)),
    "custom_vjp": jax.jit(doubled_back),
    "custom_jvp": doubled_forth,
    "vmap": lambda x, w: jax.vmap(doubled_back, (0, None))(x[None], w)[0],
    "shard_map": in_shard_map,
    "convolution": lambda x, w: jax.lax.conv(x[None], w[..., None], (1,), "SAME")[0],
    "second derivative": lambda x, w: jax.grad(lambda x: jnp.tanh(doubled_back(x, w)).sum())(x),
}


def in_every_form(w, x):
    return sum(jnp.sin(form(x, w[name])).sum() for name, form in FORMS.items())


def test_every_product_is_narrowed_in_both_passes():
    assert set(products(in_every_form, dict.fromkeys(FORMS, W), X)) == {"bf16"}


@pytest.mark.slow
def test_each_form_keeps_its_gradient_and_its_rule():
    weights = dict.fromkeys(FORMS, W)
    _, grads = gradient(in_every_form, weights, X)
    exact = jax.jit(jax.grad(in_every_form))(weights, X)
    assert_close(grads, exact, 0.03)
    assert not [name for name in FORMS if np.allclose(grads[name], exact[name], 0, 1e-5)]


def test_a_product_keeps_its_stated_precision_and_float64(x64):
    def loss(w, x):
        return jnp.matmul(x, w, precision="highest").sum() + (x.astype("f8") @ w.astype("f8")).sum()

    assert set(products(loss, W, X)) == {"f32", "f64"}


@pytest.mark.parametrize("named", [["time"], {"time": True}])
def test_full_precision_spares_only_the_products_that_depend_on_it(named):
    @jax.jit
    def loss(w, batch):
        return (jnp.sin(batch["time"] @ w[0]) @ w[0]).sum() + (batch["x"] @ w[1]).sum()

    kinds = products(loss, (W, W), {"time": X, "x": X + 1}, full_precision=named)
    assert (kinds.count("f32"), kinds.count("bf16")) == (10, 4)


def test_a_misspelt_part_of_the_batch_is_named():
    with pytest.raises(ValueError, match="full_precision names 'traget'; the batch has target"):
        products(lambda w, batch: w, 0.0, {"target": 1.0}, full_precision="traget")


def test_results_need_not_be_arrays():
    def loss(w, x):
        labels = jnp.arange(4)
        return (x @ w).mean(), {"f1": oj.metrics.f1()(x @ w, labels), "examples": 7}

    engine = oj.Engine(loss, oj.sgd(0.1), compute_dtype=jnp.float16)
    result = engine.evaluate(np.eye(4, dtype="f4"), [np.eye(4, dtype="f4")])
    assert (result["loss"], result["f1"], result["examples"]) == (0.25, 1, 7)


@meshes.both_kinds
@pytest.mark.slow
def test_sharded_weights(kind):
    mesh = meshes.mesh_of(kind)
    weights, batch = meshes.sharded_weights(mesh), meshes.shard(meshes.BATCHES[0], mesh, "data")
    whole = gradient(meshes.loss, meshes.WEIGHTS, meshes.BATCHES[0])
    assert_close(gradient(meshes.loss, weights, batch), whole, 0.02)


@pytest.mark.slow
def test_the_gpt_with_padding_on_explicit_axes():
    mesh = meshes.mesh_of("Explicit")
    forward, params, _ = as_function(GPT(8, layers=1, heads=2, width=8, rngs=nnx.Rngs(0)))
    ids = RNG.integers(8, size=(4, 3))
    inputs = meshes.shard({"input_ids": ids, "attention_mask": ids > 1}, mesh, "data")
    kinds = products(lambda p, x: forward(p, x).var(), meshes.shard(params, mesh, "model"), inputs)
    assert set(kinds) == {"bf16"}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 8])
def test_workers(workers):
    def loss(w, x):
        return jnp.sin(doubled_back(FORMS["scan"](x, w), w)).mean()

    step = oj.make_train_step(loss, oj.sgd(1.0), compute_dtype=jnp.bfloat16, workers=workers)
    rows = np.tile(X, (2, 1))
    moved = W - step.eval_params(step(step.init(W), rows)[0])
    assert_close(moved, jax.grad(loss)(W, rows), 0.005)


@pytest.mark.torch
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_against_autocast(dtype):
    import torch
    from torch.nn import functional

    shapes = {"table": (5, 16), "kernel": (16, 16, 3), "gain": (16,), "head": (16, 7)}
    params = {name: RNG.normal(size=shape).astype("f4") / 4 for name, shape in shapes.items()}
    ids, labels = RNG.zipf(2, (64, 64)) % 5, RNG.integers(7, size=(64, 64))

    def model(p, ids):
        x = p["table"][ids]
        x += jax.lax.conv(x.mT, p["kernel"], (1,), "SAME").mT
        return (jax.nn.standardize(x, epsilon=1e-5) * p["gain"]) @ p["head"]

    own = {name: torch.tensor(w, requires_grad=True) for name, w in params.items()}
    with torch.autocast("cpu", getattr(torch, dtype)):
        x = functional.embedding(torch.tensor(ids), own["table"])
        x = x + functional.conv1d(x.mT, own["kernel"], padding=1).mT
        logits = functional.layer_norm(x, (16,), own["gain"]) @ own["head"]
        loss = functional.cross_entropy(logits.mT, torch.tensor(labels))
    (1024 * loss).backward()

    options = {"criterion": optax.softmax_cross_entropy_with_integer_labels}
    options["loss_scale"] = oj.LossScale(1024.0)
    value, grads = gradient(model, params, (ids, labels), dtype, **options)
    _, wide = gradient(model, params, (ids, labels), None, **options)
    assert value == pytest.approx(loss.item(), 1e-5)
    for name, w in own.items():
        theirs = w.grad.numpy() / 1024
        distance = np.linalg.norm(grads[name] - theirs)
        assert distance < 2 * jnp.finfo(dtype).eps * np.linalg.norm(theirs)
        # Without oneDNN's bfloat16, PyTorch rounds the partial sums of a convolution's gradients.
        rounds_alike = name in ("gain", "head") or torch.ops.mkldnn._is_mkldnn_bf16_supported()
        if dtype == "bfloat16" and rounds_alike:  # so they are far closer than float32 is
            assert distance < np.linalg.norm(wide[name] - theirs) / 3
