"""Every configuration in PyTorch's own table of test cases, on weights of every rank."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optim_jax import pytorch
from optim_jax.registry import SPECS
from tests.helpers import assert_close

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("x64")]
NAMES = [name.removeprefix("pytorch.") for name in SPECS if name.startswith("pytorch.")]
# PyTorch's shape of each weight, and its axes here.
WEIGHTS = {
    "tall.weight": ((7, 3), "kernel", (1, 0)),
    "wide.weight": ((3, 7), "kernel", (1, 0)),
    "embed.weight": ((6, 4), "embedding", (0, 1)),
    "line.weight": ((4, 3, 2), "kernel", (2, 1, 0)),
    "image.weight": ((5, 4, 3, 2), "kernel", (2, 3, 1, 0)),
    "tall.bias": ((7,), "bias", (0,)),
}


def here(tensors):
    tree = {}
    for name, tensor in tensors.items():
        _, leaf, axes = WEIGHTS[name]
        tree.setdefault(name.split(".")[0], {})[leaf] = tensor.numpy().transpose(axes).copy()
    return tree


def configurations(name):
    from torch.testing._internal.common_optimizers import optim_db

    assert sorted(info.optim_cls.__name__ for info in optim_db) == sorted(NAMES)
    (info,) = (info for info in optim_db if info.optim_cls.__name__ == name)
    return [case.kwargs for case in info.optim_inputs_func(device="cpu")]


def runs(name, settings):
    """Both libraries' weights after 40 steps, and the first ones. Some rows have no gradient."""
    import torch

    rng = np.random.default_rng(0)
    shapes = {k: shape for k, (shape, *_) in WEIGHTS.items() if name != "Muon" or len(shape) == 2}
    tensors = {k: torch.tensor(rng.normal(size=shape)) for k, shape in shapes.items()}
    optimizer = getattr(torch.optim, name)(tensors.values(), **settings)
    tx, start = getattr(pytorch, name)(**settings), here(tensors)
    sign = -1 if settings.get("maximize") else 1

    def loss(params, targets, masks):
        terms = jax.tree.map(lambda w, t, m: jnp.sum(m * (w - t) ** 2), params, targets, masks)
        return sign * sum(jax.tree.leaves(terms)) / 2

    @jax.jit
    def step(params, state, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        extra = {"value": value, "grad": grads, "value_fn": lambda w: loss(w, *batch)}
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params, state = start, tx.init(start)
    for _ in range(40):
        rng = np.random.default_rng(1) if name == "LBFGS" else rng  # it needs one loss throughout
        targets = {k: torch.tensor(rng.normal(size=shape)) for k, shape in shapes.items()}
        masks = {
            k: torch.tensor(rng.choice([0.0, 1.0, 2.0], (shape[0], *[1] * (len(shape) - 1))))
            for k, shape in shapes.items()
        }

        def closure(targets=targets, masks=masks):
            for k, w in tensors.items():
                grad = sign * masks[k] * (w - targets[k])
                w.grad = grad.to_sparse(1) if name == "SparseAdam" else grad
            return (
                sign * sum((masks[k] * (w - targets[k]) ** 2).sum() for k, w in tensors.items()) / 2
            )

        optimizer.step(closure)
        params, state = step(params, state, here(targets), here(masks))
    return params, here(tensors), start


@pytest.mark.parametrize("name", NAMES)
def test_all_of_pytorchs_configurations(name):
    import torch

    for settings in configurations(name):
        ours, theirs, start = runs(name, settings)
        moved = max(np.abs(x).max() for x in jax.tree.leaves(optax.tree.sub(theirs, start)))
        assert moved > 1e-4
        if name == "Muon":  # PyTorch computes in bfloat16
            assert_close(ours, theirs, 2**-8 * moved)
        elif name in ("NAdam", "ASGD") or torch.is_tensor(settings.get("lr")):  # or in float32
            assert_close(ours, theirs, 1e-6 * moved)
        else:
            assert_close(ours, theirs, 1e-9)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("NAdam", {"weight_decay": 0.1, "momentum_decay": 0.1}),
        ("ASGD", {"t0": 10, "lambd": 0.1, "lr": 0.1}),
        ("RAdam", {"betas": (0.9, 0.9)}),
        ("RAdam", {"betas": (0.0, 0.0)}),
        ("Rprop", {"step_sizes": (5e-3, 2e-2)}),
        ("Adafactor", {"lr": 0.5, "eps": (2.0, 3.0)}),
    ],
)
def test_other_settings_with_pytorchs_scalars_in_float64(name, settings):
    import torch

    torch.set_default_dtype(torch.float64)
    try:
        assert_close(*runs(name, settings)[:2], 1e-10)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("adjust", ["original", "match_rms_adamw"])
def test_muons_scales_without_nesterovs_momentum(adjust):
    ours, theirs, start = runs("Muon", {"adjust_lr_fn": adjust, "nesterov": False, "lr": 0.01})
    assert_close(ours, theirs, 2**-8 * optax.tree.max(optax.tree.sub(theirs, start)))
