"""The layers on a GPU: attention goes to cuDNN, and no form of the CPU's reaches the program."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import optim_jax as oj
from optim_jax import layers
from optim_jax.layers import cudnn
from optim_jax.models import GPT, as_function
from tests.accelerators.h100 import compile_for_h100
from tests.layers.cases import CASES, bound

IDS = np.zeros((8, 512), "i4")


@pytest.fixture
def with_cudnn():
    """JAX asks the installed cuDNN and the card what they can do. This answers for an H100."""
    answers = {
        "check_cudnn_version": lambda: 91_000,
        "check_compute_capability": lambda least: float(least) <= 9,
        "is_cuda_compute_capability_equal": lambda own: own == "9.0",
    }
    with mock.patch.multiple("jax._src.cudnn.fused_attention_stablehlo", **answers):
        jax.clear_caches()
        yield
    jax.clear_caches()


def gpt_step(inputs, **options):
    forward, params, _ = as_function(
        nnx.eval_shape(lambda: GPT(64, context=512, layers=1, rngs=nnx.Rngs(0)))
    )
    criterion = partial(layers.cross_entropy, channels_last=True)
    step = oj.make_train_step(forward, oj.pytorch.AdamW(), criterion=criterion, **options)
    batch = jax.tree.map(lambda x: x[:, None] if "workers" in options else x, (inputs, IDS))
    return step.jitted, jax.eval_shape(step.init, params), batch


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("inputs", "options", "kernel"),
    [
        (IDS, {"compute_dtype": jnp.bfloat16}, "Softmax"),
        (
            {"tokens": IDS, "attention_mask": IDS},
            {"compute_dtype": jnp.float16, "workers": 8},
            "ScaleBiasSoftmax",
        ),
        (IDS, {}, None),
    ],
)
def test_in_16_bits_each_attention_is_one_kernel_each_way(with_cudnn, inputs, options, kernel):
    program = compile_for_h100(*gpt_step(inputs, **options))
    found = re.findall(r'custom_call_target="__cudnn\$fmha(\w+)', program.text)
    assert found == ([kernel, f"{kernel}Backward"] if kernel else [])
    assert bool(re.search(r"[\[,]4,512,512\]", program.text)) == (kernel is None)  # the scores


@pytest.mark.gpu_compiler
def test_so_is_flaxs_unless_its_heads_do_not_suit_cudnn(with_cudnn):
    for heads, is_fused in (2, True), (16, False):
        x = np.ones((2, 16, 64), "f4")
        forward, params, _ = as_function(linen.MultiHeadAttention(heads, dtype=jnp.bfloat16), x)
        assert ("__cudnn$fmha" in compile_for_h100(jax.jit(forward), params, x).text) == is_fused


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention-bias", "attention-groups", "attention-padding"])
def test_around_cudnn_values_and_derivatives_are_the_plain_forms(name):
    """In its place stands JAX's own attention, which like it has only one reverse derivative."""
    own = jax.nn.dot_product_attention

    def stand_in(q, k, v, bias, implementation, **options):
        fn = jax.custom_vjp(lambda *x: own(*x, **options))
        fn.defvjp(
            lambda *x: (opaque(partial(own, **options), *x), x),
            lambda x, g: (
                *opaque(lambda x, g: jax.vjp(partial(own, **options), *x)[1](g)[:3], x, g),
                None,
            ),
        )
        return fn(q, k, v, bias)

    def opaque(fn, *arguments):
        return jax.lax.stop_gradient(fn(*arguments))

    fn, weights = bound(layers, CASES[name])
    weights = [w.astype("f4") for w in weights]

    def derivatives(*weights):
        gradient = jax.grad(lambda *w: jnp.sin(fn(*w)).sum(), range(len(weights)))
        directions = tuple(jnp.ones_like(w).cumsum(-1) for w in weights)
        return fn(*weights), jax.jvp(gradient, weights, directions)

    expected = jax.jit(derivatives)(*weights)
    with (
        mock.patch("jax.nn.dot_product_attention", side_effect=stand_in) as called,
        mock.patch("jax.lax.platform_dependent", lambda *x, cuda, **_: cuda(*x)),
        cudnn.compute_dtype(jnp.dtype("bfloat16")),
    ):
        found = jax.jit(jax.vmap(derivatives))(*(np.stack([w, w]) for w in weights))
    jax.clear_caches()
    assert called.called
    for x, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.linalg.norm(x[1] - wanted) < 0.03 * np.linalg.norm(wanted)


class Network(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.Conv(64, (3, 3))(linen.Conv(64, (3, 3), 2)(x)))
        return linen.Dense(10)(linen.gelu(linen.Dense(1024)(x)))


@pytest.mark.slow
def test_a_gpu_is_given_flaxs_own_operations():
    x = np.ones((8, 32, 32, 3), "f4")
    forward, params, _ = as_function(Network(), x)

    def operations(forward):
        traced = jax.jit(jax.grad(lambda params: jnp.sum(forward(params, x) ** 2))).trace(params)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        kinds = "convolution|dot_general|concatenate|pad|slice|transpose|optimization_barrier"
        return set(re.findall(rf"stablehlo\.({kinds}).* : (.*)", text))

    assert operations(forward) == operations(
        lambda params, x: Network().apply({"params": params}, x)
    )


@pytest.mark.gpu_compiler
def test_and_needs_no_more_memory_for_them():
    x, labels = np.ones((64, 16, 64), "f4"), np.zeros((64, 16), "i4")
    model = linen.Sequential([linen.Dense(256), linen.MultiHeadAttention(4), linen.Dense(10)])
    forward, params, _ = as_function(model, x)

    def compiled(forward):
        def loss(params, x):
            return optax.softmax_cross_entropy_with_integer_labels(
                forward(params, x), labels
            ).mean()

        return compile_for_h100(jax.jit(jax.grad(loss)), params, x)

    ours, flaxs = compiled(forward), compiled(lambda params, x: model.apply({"params": params}, x))
    assert ours.branches == flaxs.branches
    assert ours.scratch <= 1.05 * flaxs.scratch
