"""A converted model gives PyTorch's outputs, or the refusal's remedy makes it do so."""

import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import optim_jax as oj
from optim_jax import pytorch
from tests.helpers import assert_close

pytestmark = pytest.mark.torch
IMAGES = np.random.default_rng(0).normal(size=(2, 6, 4, 2)).astype("f4")


@pytest.fixture
def nn():
    import torch

    torch.manual_seed(0)
    return torch.nn


def outputs(model, x=IMAGES):
    """PyTorch's, with the channels last on both sides."""
    import torch

    y = model.eval()(torch.tensor(x).movedim(-1, 1))
    return y.movedim(1, -1).detach().numpy()


def flatten(x):
    return x.reshape(len(x), -1)


def shapes_of(net, x=IMAGES):
    """Weights of which nothing but the shapes is known."""
    return jax.eval_shape(net.init, jax.random.key(0), x)["params"]


def remedy(model, params, **options):
    """The layouts that the refusal gives first, as a user would paste them."""
    with pytest.raises(ValueError, match="layouts=") as error:
        pytorch.from_torch(model, params=params, **options)
    lines = [re.search(r"layouts=(\{.*?\})", x) for x in str(error.value).splitlines()]
    return {k: x for line in filter(None, lines) for k, x in eval(line[1]).items()}


def check(model, net, params, x=IMAGES, source=None, **options):
    source = model if source is None else source
    run = pytorch.from_torch(source, params=params, **options)
    assert_close(net.apply({"params": run.params}, x), outputs(model, x), 1e-5)
    back = pytorch.to_torch(source, params=run.params, **options)
    assert_close(dict(back.model), dict(model.state_dict()))


@pytest.mark.parametrize("form", ["live", "saved", "sorted"])
def test_an_autoencoder_is_refused_with_the_layouts_that_it_needs(nn, form):
    model = nn.Sequential(
        *[nn.Identity()] * 7,  # so that sorted names, as in safetensors, are out of order
        *[nn.Conv2d(2, 4, 3), nn.Flatten(), nn.LayerNorm(32), nn.Linear(32, 5)],
        *[nn.Linear(5, 36), nn.Unflatten(1, (6, 3, 2)), nn.ConvTranspose2d(6, 1, 2)],
    )
    if form == "sorted":
        model[9] = nn.Identity()
    else:
        nn.init.normal_(model[9].weight)
    net = linen.Sequential(
        [
            *[jnp.asarray] * 7,
            *[linen.Conv(4, (3, 3), padding="VALID"), flatten],
            jnp.asarray if form == "sorted" else linen.LayerNorm(1e-5),
            *[linen.Dense(5), linen.Dense(36), lambda x: x.reshape(-1, 3, 2, 6)],
            linen.ConvTranspose(1, (2, 2), padding="VALID"),
        ]
    )
    saved = model.state_dict()
    source = {"live": model, "saved": saved, "sorted": dict(sorted(saved.items()))}[form]
    params = shapes_of(net)
    layouts = remedy(source, params)
    check(model, net, params, source=source, layouts=layouts)
    with pytest.raises(ValueError, match=r"layouts=\{'11\.bias'"):
        pytorch.to_torch(
            source, params=params, layouts={k: layouts[k] for k in layouts if k != "11.bias"}
        )


def test_a_port_that_keeps_pytorchs_order_says_so(nn):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Flatten(), nn.Linear(8, 3))
    conv = linen.Conv(4, (3,), padding="VALID")
    net = linen.Sequential([conv, lambda x: flatten(x.mT), linen.Dense(3)])
    x = IMAGES[:, 0]
    check(model, net, shapes_of(net, x), x, layouts={"2.weight": np.transpose})


def test_two_heads_on_one_image_are_both_named_and_a_text_cnn_needs_no_layout(nn):
    def converted(model):
        def blank(w):
            return np.zeros((*w.shape[2:], *w.shape[1::-1]))

        return model, {name: {"kernel": blank(x.weight)} for name, x in model.items()}

    heads = {name: nn.Linear(16, 3, bias=False) for name in ("mean", "spread")}
    encoder = nn.ModuleDict({"conv": nn.Conv2d(1, 4, 3, bias=False)} | heads)
    assert list(remedy(*converted(encoder))) == ["mean.weight", "spread.weight"]
    convs = {f"width{n}": nn.Conv1d(5, 4, n, bias=False) for n in (2, 3)}
    model, params = converted(nn.ModuleDict(convs | {"out": nn.Linear(8, 3, bias=False)}))
    pytorch.from_torch(model, params=params)


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize("features", [2, 3])
def test_a_transposed_convolution(nn, features, transpose_kernel):
    model = nn.ConvTranspose2d(2, features, (3, 2), stride=2, padding=(1, 0), output_padding=(1, 0))
    options = {"padding": [(1, 2), (1, 1)], "transpose_kernel": transpose_kernel}
    net = linen.ConvTranspose(features, (3, 2), (2, 2), **options)
    twin = nnx.ConvTranspose(2, features, (3, 2), (2, 2), rngs=nnx.Rngs(0), **options)
    for params in oj.models.as_function(net, IMAGES)[1], oj.models.as_function(twin)[1]:
        for source in model, model.state_dict():
            run = pytorch.from_torch(source, params=params)
            assert_close(net.apply({"params": run.params}, IMAGES), outputs(model), 1e-5)
            assert_close(pytorch.to_torch(source, params=run.params).model, model.state_dict())
    if features == 3:
        check(model, net, shapes_of(net), source=model.state_dict())
    else:
        layouts = remedy(model, shapes_of(net))
        layouts = {"weight": pytorch.conv_transpose(True)} if transpose_kernel else layouts
        check(model, net, shapes_of(net), layouts=layouts)


@pytest.mark.parametrize(
    ("kind", "theirs", "ours", "setting"),
    [
        ("Conv", {"padding": 1}, {}, None),
        ("Conv", {"padding": "same", "dilation": 2}, {"kernel_dilation": 2}, None),
        ("Conv", {"padding": 1, "stride": 2}, {"strides": 2, "padding": 1}, None),
        ("Conv", {"padding": 1, "padding_mode": "circular"}, {"padding": "CIRCULAR"}, None),
        ("Conv", {}, {}, "padding"),
        ("Conv", {"padding": 1, "stride": 2}, {"strides": 2}, "padding"),
        ("Conv", {"padding": 1, "padding_mode": "reflect"}, {}, "padding"),
        ("Conv", {"padding": 1, "stride": 2}, {"padding": 1}, "strides"),
        ("Conv", {"padding": 1}, {"padding": 1, "kernel_dilation": 2}, "kernel_dilation"),
        ("ConvTranspose", {"padding": 1}, {}, None),
        ("ConvTranspose", {"stride": 2}, {"strides": (2, 2), "padding": "VALID"}, None),
        (
            "ConvTranspose",
            {"stride": 2, "padding": 1, "output_padding": 1},
            {"strides": (2, 2)},
            "padding",
        ),
        ("ConvTranspose", {}, {"padding": 0}, "padding"),
    ],
)
def test_a_convolution_is_refused_just_where_its_outputs_differ(nn, kind, theirs, ours, setting):
    model = getattr(nn, f"{kind}2d")(2, 2, 3, **theirs)
    forward, params, _ = oj.models.as_function(getattr(linen, kind)(2, (3, 3), **ours), IMAGES)
    run = pytorch.from_torch(model, params=params, may_differ=setting or ())
    here, there = forward(run.params, IMAGES), outputs(model)
    assert (here.shape == there.shape and np.allclose(here, there, atol=1e-5)) == (not setting)
    for convert in (pytorch.from_torch, pytorch.to_torch) if setting else ():
        with pytest.raises(ValueError, match=f"{setting} is .* in PyTorch"):
            convert(model, params=params)


def test_epsilons_groups_heads_and_activations(nn):
    rngs, x = nnx.Rngs(0), np.zeros((1, 3, 4), "f4")

    def after_linear(activation):
        return nn.Sequential(nn.Linear(4, 4), nn.Dropout(), activation, nn.Linear(4, 4))

    def dense(activation):
        return linen.Sequential([linen.Dense(4), activation, jnp.asarray, linen.Dense(4)])

    cases = [
        ("epsilon is 1e-05 .* 1e-06", nn.LayerNorm(4), nnx.LayerNorm(4, rngs=rngs), {}),
        ("num_groups is 1 .* 2", nn.GroupNorm(1, 4), linen.GroupNorm(2, epsilon=1e-5), {}),
        ("approximate=False", after_linear(nn.GELU()), dense(linen.gelu), {}),
        ("relu .* tanh", after_linear(nn.ReLU()), oj.models.MLP([4] * 3, rngs=rngs), {"3": "1"}),
    ]
    for message, model, net, rename in cases:
        with pytest.raises(ValueError, match=message):
            pytorch.from_torch(model, params=oj.models.as_function(net, x)[1], rename=rename)
    params = oj.models.as_function(dense(linen.gelu), x)[1]
    pytorch.from_torch(after_linear(nn.GELU("tanh")), params=params)
    params = shapes_of(linen.MultiHeadDotProductAttention(4), x)
    with pytest.raises(ValueError, match="heads is 2 in PyTorch and 4 here"):
        pytorch.from_torch(nn.MultiheadAttention(4, 2), params=params)


def test_the_notes_on_a_model_do_not_keep_its_weights_alive():
    kernel = weakref.ref(oj.models.as_function(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))[1]["kernel"])
    gc.collect()
    assert kernel() is None


def test_the_row_of_the_padding_gets_no_gradient(nn):
    import torch

    model = nn.Embedding(3, 2, padding_idx=1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    run = pytorch.from_torch(model, optimizer, params={"embedding": np.zeros((3, 2), "f4")})
    step = oj.make_train_step(lambda w, ids: w["embedding"][ids].sum(), run.tx)
    state, _ = step(step.init(run), np.arange(3))
    model(torch.arange(3)).sum().backward()
    optimizer.step()
    assert_close(state.params["embedding"], model.weight.detach().numpy(), 1e-6)
