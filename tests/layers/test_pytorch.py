"""Each layer gives PyTorch's values and gradients in float64, in the CPU's form and the plain."""

import contextlib
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optim_jax import layers
from tests.helpers import assert_close
from tests.layers.cases import CASES, bound
from tests.meshes import mesh_of

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Using padding='same'")]


def reference():
    """``torch.nn`` under our names."""
    import torch
    from torch.nn import functional

    def by_rank(name):
        def call(x, other, *rest, **options):
            rank = (other if name == "conv" else x).ndim - 2
            return getattr(functional, f"{name}{rank}d")(x, other, *rest, **options)

        return call

    def batch_norm(x, mean, variance, *rest, **options):
        return functional.batch_norm(x, mean, variance, *rest, **options), mean, variance

    def attention(query, key, value, mask, is_causal=False, **options):
        if is_causal and mask is not None:
            seen = torch.ones(query.shape[-2], key.shape[-2], dtype=bool).tril()
            mask, is_causal = torch.where(seen, mask, mask.is_floating_point() and -np.inf), False
        options |= {"is_causal": is_causal, "enable_gqa": query.ndim == 4}
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return functional.scaled_dot_product_attention(query, key, value, mask, **options)

    def recurrent(kind):
        def call(x, *weights, state=None, lengths=None, reverse=False, batch_first=False):
            sizes = x.shape[-1], weights[1].shape[1]
            module = kind(
                *sizes, bias=len(weights) > 2, batch_first=batch_first, bidirectional=True
            )
            params = dict(zip(dict(module.named_parameters()), weights * 2, strict=True))
            state = jax.tree.map(lambda own: torch.stack([own, own]), state)
            steps, rnn = len(x), torch.nn.utils.rnn
            x = x if lengths is None else rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
            y, last = torch.func.functional_call(module, params, (x, state))
            y = y if lengths is None else rnn.pad_packed_sequence(y, total_length=steps)[0]
            return y.chunk(2, -1)[reverse], jax.tree.map(lambda own: own[int(reverse)], last)

        return call

    own = {name: by_rank(name) for name in ("conv", "max_pool", "avg_pool", "adaptive_avg_pool")}
    own |= {"lstm": recurrent(torch.nn.LSTM), "gru": recurrent(torch.nn.GRU)}
    return SimpleNamespace(
        **vars(functional) | own | {"attention": attention, "batch_norm": batch_norm}
    )


def check(case):
    import torch

    def tensors(tree):
        return jax.tree.map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, tree)

    fn, weights = bound(reference(), case, tensors)
    leaves = [torch.tensor(w, requires_grad=True) for w in weights]
    results = jax.tree.leaves(fn(*leaves))
    directions = [np.random.default_rng(0).normal(size=tuple(y.shape)) for y in results]
    sum((y * torch.tensor(d)).sum() for y, d in zip(results, directions, strict=True)).backward()
    expected = [y.detach().numpy() for y in results], tuple(w.grad.numpy() for w in leaves)

    def both(*weights):
        results, backward = jax.vjp(
            lambda *w: jax.tree.leaves(bound(layers, case)[0](*w)), *weights
        )
        return results, backward(directions)

    for place in contextlib.nullcontext, lambda: jax.set_mesh(mesh_of(data=1)):
        with jax.enable_x64(), place():
            assert_close(jax.jit(both)(*weights), expected, 1e-11, 1e-11)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    check(CASES[name])


@given(data=st.data(), function=st.sampled_from(["conv", "max_pool", "avg_pool"]))
def test_any_windows(data, function):
    def pair(least, most):
        return data.draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    size, dilation, (inputs, outputs) = pair(1, 4), pair(1, 2), pair(1, 5)
    options = {
        "stride": pair(1, 3),
        "padding": tuple(np.minimum(pair(0, 2), np.array(size) // 2).tolist()),
    }
    options |= {} if function == "avg_pool" else {"dilation": dilation}
    options |= {} if function == "conv" else {"ceil_mode": data.draw(st.booleans())}
    rng = np.random.default_rng(0)
    second = rng.normal(size=(outputs, inputs, *size)) if function == "conv" else size
    values = rng.normal(size=(2, inputs, *pair(7, 10))), second
    check(SimpleNamespace(function=function, values=values, options=options))
