import pytest

from optim_jax.pytorch.lr_scheduler import base


@pytest.fixture(autouse=True)
def short_tables(request, monkeypatch):
    """The comparisons with PyTorch take few steps, and a whole table takes seconds to fill."""
    if request.node.get_closest_marker("torch"):
        monkeypatch.setattr(base, "EPOCHS", 256)


@pytest.fixture(autouse=True)
def one_thread(request):
    """The tensors are tiny, and PyTorch's idle threads would spin beside the other tests."""
    if any(request.node.get_closest_marker(name) for name in ("torch", "frameworks")):
        import torch

        torch.set_num_threads(1)
