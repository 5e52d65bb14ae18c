"""Each layer beside PyTorch's kernel, forward and backward: ``python -m benchmarks.kernels``."""

import statistics
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.racing.harness import Work, race

CALLS = 10
RNG = np.random.default_rng(0)


class Call(NamedTuple):
    """A layer's name here and in PyTorch, the shapes of its float arrays, and its other arguments.

    ``arguments`` has ``...`` in the place of each of those arrays.
    """

    ours: str
    theirs: str
    shapes: list[tuple[int, ...]]
    arguments: tuple[Any, ...] = ()

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [0.1 * rng.standard_normal(shape, np.float32) for shape in self.shapes]

    def filled(self, arrays: Any) -> list[Any]:
        given = iter(arrays)
        return [*(next(given) if x is ... else x for x in self.arguments), *given]


IMAGES, ATTENTION = (32, 32, 32, 32), "scaled_dot_product_attention"
CAUSAL = ..., ..., ..., None, 0.0, True
LAYERS = {
    "linear, 1,024 by 128 to 512": Call("linear", "linear", [(8, 128, 128), (512, 128), (512,)]),
    "gelu, 1,024 by 512": Call("gelu", "gelu", [(1024, 512)]),
    "layer_norm, 4,096 by 256": Call(
        "layer_norm", "layer_norm", [(4096, 256), (256,), (256,)], (..., (256,))
    ),
    "rms_norm, 4,096 by 256": Call("rms_norm", "rms_norm", [(4096, 256), (256,)], (..., (256,))),
    "attention, 48 heads of 128 by 64": Call("attention", ATTENTION, [(8, 6, 128, 64)] * 3),
    "causal, 32 heads of 128 by 32": Call("attention", ATTENTION, [(8, 4, 128, 32)] * 3, CAUSAL),
    "causal, 8 heads of 1,024 by 32": Call("attention", ATTENTION, [(2, 4, 1024, 32)] * 3, CAUSAL),
    "cross_entropy, 1,024 by 8,192": Call(
        "cross_entropy", "cross_entropy", [(1024, 8192)], (..., RNG.integers(8192, size=1024))
    ),
    "embedding, 4,096 of 8,192 by 128": Call(
        "embedding", "embedding", [(8192, 128)], (RNG.integers(8192, size=4096),)
    ),
    "conv, 3 by 3, 32 channels": Call(
        "conv", "conv2d", [IMAGES, (32, 32, 3, 3)], (..., ..., None, 1, 1)
    ),
    "conv, depthwise": Call(
        "conv", "conv2d", [IMAGES, (32, 1, 3, 3)], (..., ..., None, 1, 1, 1, 32)
    ),
    "batch_norm": Call(
        "batch_norm", "batch_norm", [IMAGES, (32,), (32,)], (..., None, None, ..., ..., True)
    ),
    "max_pool, 3 by 3": Call("max_pool", "max_pool2d", [IMAGES], (..., 3, 2, 1)),
    "avg_pool, 2 by 2": Call("avg_pool", "avg_pool2d", [IMAGES], (..., 2)),
    "lstm, 256 units": Call(
        "lstm", "LSTM", [(50, 32, 128), (1024, 128), (1024, 256), (1024,), (1024,)]
    ),
    "gru, 256 units": Call("gru", "GRU", [(50, 32, 128), (768, 128), (768, 256), (768,), (768,)]),
}


def ours(call: Call, backward: bool) -> Work:
    import jax

    import optim_jax as oj

    oj.tune_for_cpu()

    def forward(*arrays: Any) -> Any:
        return jax.tree.leaves(getattr(oj.layers, call.ours)(*call.filled(arrays), **options))[0]

    def both(*arrays: Any) -> Any:
        y, pull = jax.vjp(forward, *arrays)
        return pull(y)

    first, *rest = call.arrays()
    options = {"channels_last": True} if first.shape == IMAGES else {}
    arrays = jax.device_put([np.moveaxis(first, 1, -1) if options else first, *rest])
    fn = jax.jit(both if backward else forward)
    return _work(lambda: jax.block_until_ready(fn(*arrays)))


def in_torch(call: Call, backward: bool) -> Work:
    import torch

    import optim_jax as oj

    oj.tune_for_cpu()
    torch.set_flush_denormal(True)
    arrays = [torch.tensor(x, requires_grad=backward) for x in call.arrays()]
    arguments = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in call.filled(arrays)]
    if call.theirs in ("LSTM", "GRU"):
        module = getattr(torch.nn, call.theirs)(*(shape[1] for shape in call.shapes[1:3]))
        module.load_state_dict(dict(zip(module.state_dict(), arrays[1:], strict=True)))
        arrays[1:] = module.requires_grad_(backward).parameters()

    def once() -> Any:
        if call.theirs in ("LSTM", "GRU"):
            y = module(arrays[0])[0]
        else:
            y = getattr(torch.nn.functional, call.theirs)(*arguments)
        return torch.autograd.grad(y, arrays, y.detach()) if backward else y

    return _work(once)


def _work(once: Any) -> Work:
    def run() -> None:
        for _ in range(CALLS):
            once()

    def check() -> float:
        result = once()
        return np.linalg.norm(np.asarray(result[0] if isinstance(result, tuple) else result))

    return Work(run, check)


def main() -> None:
    print("| Layer | Forward, ms | PyTorch over ours | With gradients, ms | PyTorch over ours |")
    print("|---|--:|--:|--:|--:|")
    for title, call in LAYERS.items():
        cells = [title]
        for backward in False, True:
            builds = {
                "ours": partial(ours, call, backward),
                "PyTorch": partial(in_torch, call, backward),
            }
            own, theirs = race(builds, 7, 1e-2).values()
            ratio = statistics.median(np.divide(theirs.seconds, own.seconds))
            cells += [f"{1000 * own.median / CALLS:#.3g}", f"{ratio:.2f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
