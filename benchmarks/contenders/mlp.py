"""A small MLP with Adam, where the cost of the loop itself shows."""

import itertools

import numpy as np

from benchmarks.racing.harness import Work

SIZES, STEPS, BATCH = (32, 64, 64, 10), 1024, 32


def _problem() -> tuple[list[np.ndarray], list[tuple[np.ndarray, np.ndarray]]]:
    rng = np.random.default_rng(0)
    kernels = [rng.standard_normal(shape, np.float32) / 8 for shape in itertools.pairwise(SIZES)]
    x = rng.standard_normal((STEPS, BATCH, SIZES[0]), np.float32)
    return kernels, list(zip(x, x[..., : SIZES[-1]].argmax(-1), strict=True))


def ours(watched: bool) -> Work:
    import optax
    from flax import nnx

    import optim_jax as oj
    from optim_jax.models import MLP, as_function

    kernels, batches = _problem()
    forward, _, _ = as_function(MLP(SIZES, rngs=nnx.Rngs(0)))
    params = {"layers": {i: {"kernel": k, "bias": 0 * k[0]} for i, k in enumerate(kernels)}}
    engine = oj.Engine(
        forward, oj.adam(), criterion=optax.softmax_cross_entropy_with_integer_labels
    )
    if watched:
        engine.on("update", lambda run: None)

    def run() -> float:
        return engine.train(params, batches).history[0]["loss"]

    return Work(run, run)


def in_torch() -> Work:
    import torch
    from torch import nn

    from benchmarks.contenders.torch_device import DEVICE

    torch.set_num_threads(1)  # faster than several at this size
    kernels, arrays = _problem()
    batches = [[torch.from_numpy(x) for x in batch] for batch in arrays]

    def run() -> float:
        layers = [nn.Linear(*k.shape) for k in kernels]
        for layer, k in zip(layers, kernels, strict=True):
            layer.load_state_dict({"weight": torch.tensor(k.T), "bias": torch.tensor(0 * k[0])})
        model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2]).to(DEVICE)
        optimizer, total = (
            torch.optim.Adam(model.parameters(), fused=True),
            torch.zeros([], device=DEVICE),
        )
        for x, y in batches:
            loss = nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        return total.item() / STEPS

    return Work(run, run)
