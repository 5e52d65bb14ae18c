"""Unmodified models follow PyTorch, in the loss, the weights and the buffers."""

import copy

import jax
import numpy as np
import pytest
import torch

from tests.pytorch.modules import architectures
from tests.pytorch.modules.training import imported, largest_error, our_steps, torch_steps

pytestmark = pytest.mark.frameworks
UNCHECKED = ["outputs", "gradients"]  # the comparison on the example, which float32's tests make


def start(build, steps):
    torch.manual_seed(0)
    case = build()
    case.model.train()
    return case, [case.batch() for _ in range(steps)]


@pytest.fixture
def all_in_float64(x64, monkeypatch):
    """GPT-2, Llama and T5 compute their loss or their norms in float32, whatever their weights."""
    torch.set_default_dtype(torch.float64)
    to = torch.Tensor.to

    def wide(x, *args, **kwargs):
        kwargs |= {"dtype": torch.float64} if kwargs.get("dtype") is torch.float32 else {}
        return to(x, *(torch.float64 if y is torch.float32 else y for y in args), **kwargs)

    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    monkeypatch.setattr(torch.Tensor, "to", wide)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("build", architectures.TWELVE)
def test_twenty_steps_in_float64(build, all_in_float64):
    case, batches = start(build, 20)
    optimizer = torch.optim.AdamW(case.model.parameters())
    state, losses = our_steps(
        case, imported(case, optimizer, batches[0], may_differ=UNCHECKED), batches
    )
    np.testing.assert_allclose(losses, torch_steps(case, optimizer, batches), rtol=0, atol=1e-8)
    assert largest_error(case.model, state) < 1e-8


@pytest.mark.parametrize(
    "build", [x for x in architectures.TWELVE if x is not architectures.resnet18]
)
def test_twenty_steps_in_float32(build):
    case, batches = start(build, 20)
    # The gradient of attention's key bias is nothing but rounding, which a tiny eps would magnify.
    optimizer = torch.optim.AdamW(case.model.parameters(), eps=1e-6)
    state, losses = our_steps(case, imported(case, optimizer, batches[0]), batches)
    np.testing.assert_allclose(losses, torch_steps(case, optimizer, batches), rtol=0, atol=1e-4)
    assert largest_error(case.model, state) < 1e-4


def test_a_resnet_in_float32_is_as_near_to_float64_as_pytorch_is():
    """Its run is chaotic: rounding alone takes PyTorch's own far beyond 1e-4."""
    case, batches = start(architectures.resnet18, 5)
    exact = case._replace(model=copy.deepcopy(case.model).double())
    optimizer, other = (torch.optim.AdamW(x.model.parameters(), 1e-4) for x in (case, exact))
    state, losses = our_steps(case, imported(case, optimizer, batches[0]), batches)
    theirs = torch_steps(case, optimizer, batches)
    torch_steps(exact, other, [(x.double(), y) for x, y in batches])
    assert abs(losses[0] - theirs[0]) < 1e-5

    def distance(weights):
        pairs = ((weights[name], x.detach().numpy()) for name, x in exact.model.named_parameters())
        return sum(np.abs(a - b).sum() for a, b in pairs)

    own = {name: x.detach().numpy() for name, x in case.model.named_parameters()}
    assert distance(jax.device_get(state.params)) < 3 * distance(own)
