import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from optim_jax.models import GPT, as_function
from tests.helpers import assert_close

SIZES = {"context": 6, "layers": 2, "heads": 2, "width": 8}
TOKENS = np.random.default_rng(0).integers(11, size=(3, 6))


@pytest.fixture(scope="module")
def small():
    forward, params, _ = as_function(GPT(11, **SIZES, rngs=nnx.Rngs(0)))
    return jax.jit(forward), params


def test_a_position_sees_neither_later_tokens_nor_other_rows(small):
    forward, params = small
    assert_close(forward(params, TOKENS[1, :4]), forward(params, TOKENS)[1, :4], 1e-6)


def test_no_token_sees_padding_on_either_side(small):
    forward, params = small
    mask = np.array([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [0] * 6])
    ids = np.full((3, 6), -100)
    ids[mask > 0] = np.tile(TOKENS[1, :4], 2)
    places = np.maximum(mask.cumsum(1) - 1, 0)
    logits = forward(params, {"input_ids": ids, "attention_mask": mask, "position_ids": places})
    assert np.isfinite(logits).all()
    assert_close(logits[mask > 0], np.tile(forward(params, TOKENS[1, :4]), (2, 1)), 1e-6)
    with pytest.raises(TypeError, match="the inputs are input_ids, token_type_ids"):
        forward(params, {"input_ids": ids, "token_type_ids": ids})
    with pytest.raises(ValueError, match=r"attention_mask has shape \(3, 2\)"):
        forward(params, {"tokens": ids, "attention_mask": mask[:, :2]})


@pytest.mark.frameworks
def test_padded_rows_get_the_logits_of_hugging_faces_gpt_2(small):
    import torch
    import transformers

    from optim_jax import pytorch

    config = transformers.GPT2Config(
        vocab_size=11, n_positions=6, n_embd=8, n_layer=2, n_head=2, initializer_range=0.5
    )
    theirs = transformers.GPT2LMHeadModel(config).eval()
    params = pytorch.from_torch(theirs, params=small[1], rename=GPT.FROM_GPT2).params
    mask = np.array([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [1] * 6])
    inputs = {"input_ids": TOKENS, "attention_mask": mask}
    expected = theirs(**jax.tree.map(torch.tensor, inputs)).logits.detach().numpy()
    assert_close(small[0](params, inputs)[mask > 0], expected[mask > 0], 1e-4)


def test_mistakes_are_named_and_an_unknown_id_is_not_read_as_another(small):
    forward, params = small
    with pytest.raises(ValueError, match="1 to 6 tokens"):
        forward(params, np.zeros((1, 7), int))
    with pytest.raises(ValueError, match="multiple of heads"):
        GPT(11, heads=3, width=8, rngs=nnx.Rngs(0))
    unknown = np.isnan(forward(params, np.array([[1] * 6, [11] * 6, [-1] * 6]))).all((1, 2))
    assert unknown.tolist() == [False, True, True]


@pytest.mark.slow
def test_it_has_the_size_of_gpt_2_and_computes_in_its_weights_dtype(small):
    sizes = {"context": 1024, "layers": 12, "heads": 12, "width": 768}
    shapes = jax.eval_shape(lambda: as_function(GPT(50257, **sizes, rngs=nnx.Rngs(0)))[1])
    assert sum(x.size for x in jax.tree.leaves(shapes)) == 124_439_808
    text = small[0].lower(optax.tree.cast(small[1], jnp.bfloat16), TOKENS).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert not [line for line in products if "f32" in line]


@pytest.mark.torch
def test_it_equals_pytorchs_own_transformer_layers(small, x64):
    import torch
    from torch.nn import functional

    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda w: rng.normal(size=w.shape), small[1])
    own = jax.tree.map(torch.tensor, params)
    x = own["tokens"]["embedding"][TOKENS] + own["positions"]["embedding"]
    names = {
        "attention_norm": "norm1.",
        "query_key_value": "self_attn.in_proj_",
        "attention_output": "self_attn.out_proj.",
        "mlp_norm": "norm2.",
        "mlp_hidden": "linear1.",
        "mlp_output": "linear2.",
    }
    for block in own["blocks"].values():
        gelu = torch.nn.GELU("tanh").forward
        options = {"batch_first": True, "norm_first": True, "dtype": torch.float64}
        layer = torch.nn.TransformerEncoderLayer(8, 2, 32, 0.0, gelu, **options)
        layer.load_state_dict(
            {
                prefix + ("bias" if part == "bias" else "weight"): w.t()
                for name, prefix in names.items()
                for part, w in block[name].items()
            }
        )
        x = layer(x, torch.ones(6, 6, dtype=bool).triu(1))
    x = functional.layer_norm(x, (8,), own["norm"]["scale"], own["norm"]["bias"])
    expected = (x @ own["tokens"]["embedding"].T).detach().numpy()
    assert_close(small[0](params, TOKENS), expected, 1e-9)


@pytest.mark.slow
def test_remat_changes_neither_dropout_nor_the_gradient():
    def gradient(remat):
        model = GPT(11, layers=2, heads=2, width=8, dropout=0.3, remat=remat, rngs=nnx.Rngs(0))
        forward, params, _ = as_function(model)

        def loss(params):
            return (forward(params, TOKENS, key=jax.random.key(1), training=True) ** 2).sum()

        return jax.jit(jax.value_and_grad(loss))(params), model(TOKENS), model(TOKENS)

    assert_close(gradient(True), gradient(False), 1e-6)
