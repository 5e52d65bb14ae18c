"""Which weights of real models the matrix optimizers take, and how they read their axes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import optim_jax as oj
from optim_jax.models import GPT, MLP, TextCNN
from optim_jax.optimizers.matrix.layouts import layouts


def matrices_of(params, overrides=None):
    """The number of matrices in each weight, with their inputs and outputs."""
    found = layouts(params, overrides).items()
    return {name: tuple(map(x.size, ("stack", "in", "out"))) for name, x in found if x.is_matrix}


def shapes(named):
    return {name: jax.ShapeDtypeStruct(shape, "f4") for name, shape in named.items()}


def of_nnx(build):
    return nnx.state(nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0))), nnx.Param)


def test_our_own_models():
    assert matrices_of(of_nnx(partial(GPT, 50, layers=1, width=8))) == {
        "blocks/0/query_key_value/kernel": (1, 8, 24),
        "blocks/0/attention_output/kernel": (1, 8, 8),
        "blocks/0/mlp_hidden/kernel": (1, 8, 32),
        "blocks/0/mlp_output/kernel": (1, 32, 8),
    }
    assert {*matrices_of(of_nnx(partial(TextCNN, 50, 3)))} == {
        f"{name}/kernel" for name in ("project", "conv", "hidden")
    }
    assert [*matrices_of(of_nnx(partial(MLP, [4, 5, 6, 3]))).values()] == [(1, 4, 5), (1, 5, 6)]


class Block(linen.Module):
    bias: bool
    norm: bool

    @linen.compact
    def __call__(self, x, _=None):
        y = linen.RMSNorm()(x) if self.norm else x
        x += linen.MultiHeadDotProductAttention(2, qkv_features=12, use_bias=self.bias)(y)
        return x + linen.Dense(8, self.bias)(linen.Dense(20, self.bias)(x)), None


class Transformer(linen.Module):
    bias: bool
    norm: bool
    scanned: bool

    @linen.compact
    def __call__(self, ids):
        x = linen.Embed(30, 8)(ids) + self.param("pos_embedding", jax.random.normal, (1, 5, 8))
        stack = linen.scan(
            Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        x, _ = (stack if self.scanned else Block)(self.bias, self.norm)(x, None)
        return linen.Dense(30, self.bias)(x)


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize(("bias", "norm"), [(True, True), (False, True), (False, False)])
def test_heads_and_stacks_in_flax(bias, norm, scanned):
    init = Transformer(bias, norm, scanned).init
    found = matrices_of(jax.eval_shape(init, jax.random.key(0), np.zeros((1, 5), int)))
    sizes = {"query": (8, 12), "key": (8, 12), "value": (8, 12), "out": (12, 8)}
    sizes |= {"Dense_1": (8, 20), "Dense_0": (20, 8)}
    assert len(found) == 6
    assert {name.split("/")[-2]: x for name, x in found.items()} == {
        name: (3 if scanned else 1, *size) for name, size in sizes.items()
    }


@pytest.mark.parametrize("bias", [False, True])
def test_convolutions_in_flax(bias):
    conv = partial(linen.Conv, use_bias=bias)
    model = linen.Sequential([conv(4, (3, 3)), conv(6, (1, 7)), linen.Dense(5), linen.Dense(2)])
    params = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 9, 9, 2)))
    assert [*matrices_of(params).values()] == [(1, 18, 4), (1, 28, 6), (1, 6, 5)]
    assert matrices_of(shapes({"conv1/kernel": (3, 4, 5), "head/kernel": (5, 2)})) == {
        "conv1/kernel": (1, 12, 5)
    }


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("name", "head", "hidden"),
    [
        ("GPT2", "LMHeadModel", "transformer.h."),
        ("Llama", "ForCausalLM", "model.layers."),
        ("Qwen2", "ForCausalLM", "model.layers."),
        ("Bert", "ForSequenceClassification", "bert."),
        ("DistilBert", "ForTokenClassification", "distilbert."),
        ("T5", "ForConditionalGeneration", ("encoder.block", "decoder.block")),
        ("ViT", "ForImageClassification", ("vit.encoder", "vit.layers")),
        ("Whisper", "ForConditionalGeneration", "model."),
    ],
)
def test_hugging_faces_models_by_the_classes_of_their_layers(name, head, hidden):
    import torch
    import transformers

    config = getattr(transformers, f"{name}Config")(tie_word_embeddings=False)
    with torch.device("meta"):
        model = getattr(transformers, name + head)(config)
    expected = {}
    for path, layer in model.named_modules():
        if path.startswith(hidden) and isinstance(layer, torch.nn.Linear | torch.nn.Conv1d):
            expected[f"{path}.weight"] = 1, layer.weight[0].numel(), len(layer.weight)
        elif isinstance(layer, transformers.pytorch_utils.Conv1D):
            expected[f"{path}.weight"] = 1, layer.nx, layer.nf
    assert len(expected) > 20
    assert matrices_of(shapes({k: w.shape for k, w in model.named_parameters()})) == expected


def test_plain_pytorch_names():
    language_model = {
        "encoder.weight": (50, 8),
        "rnn.weight_ih_l0": (32, 8),
        "rnn.bias_ih_l0": (32,),
    }
    language_model |= {"decoder.weight": (50, 8), "decoder.bias": (50,)}
    assert matrices_of(shapes(language_model)) == {"rnn.weight_ih_l0": (1, 8, 32)}
    network = {"conv1.weight": (4, 3, 5, 5), "up.weight": (4, 6, 2, 2), "up.bias": (6,)}
    network |= {"fc1.weight": (7, 6), "fc1.bias": (7,), "fc2.weight": (2, 7), "fc2.bias": (2,)}
    network |= {"layers.0.experts.up_proj": (5, 9, 6), "layers.0.norm.weight": (3, 3)}
    assert matrices_of(shapes(network)) == {
        "conv1.weight": (1, 75, 4),
        "up.weight": (1, 16, 6),
        "fc1.weight": (1, 6, 7),
        "layers.0.experts.up_proj": (5, 6, 9),
    }


def test_a_b_is_a_bias_only_beside_a_w():
    params = shapes({"w_in": (2, 3, 4), "b_in": (2, 4), "q/lora_a": (6, 2), "q/lora_b": (2, 6)})
    assert {*matrices_of(params)} == {"w_in", "q/lora_a", "q/lora_b"}


def test_a_frozen_output_layer_leaves_the_one_before_it_hidden():
    params = shapes({"fc1/kernel": (3, 4), "fc2/kernel": (4, 4)}) | {"fc3/kernel": None}
    assert [*matrices_of(params, {"fc3": False})] == ["fc1/kernel", "fc2/kernel"]


def test_the_first_pattern_that_matches_counts_and_a_module_keeps_its_vectors():
    params = shapes(
        {"a/kernel": (3, 4), "b/w": (2, 3, 4), "head/kernel": (4, 2), "head/bias": (2,)}
    )
    assert matrices_of(params, {"a": False, "b": "out in in", "*": True}) == {
        "b/w": (1, 12, 2),
        "head/kernel": (1, 4, 2),
    }
    assert "AdamW (as asked)" in oj.describe_matrices(params, {"a": False})


@pytest.mark.parametrize(
    ("matrices", "message"),
    [
        (["a"], "must be a dict"),
        ({"a": "rows columns"}, "a word for each axis"),
        ({"a": 1}, "True, False"),
        ({"b": True}, "matches none of a"),
        ({"a": "stack in out"}, r"float32 of shape \(2, 3\)"),
    ],
)
def test_mistakes_are_named(matrices, message):
    with pytest.raises(ValueError, match=message):
        oj.muon(matrices=matrices).init({"a": jnp.ones((2, 3))})
