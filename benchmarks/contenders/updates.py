"""An optimizer's update alone, on 25 million parameters in 25 matrices."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.racing.harness import Work

SHAPES = [(1000, 1000)] * 25
STEPS = 3
RULES = ("sgd", "msgd", "rmsprop", "adam", "adamax", "adagrad", "adadelta")


def _arrays() -> tuple[list[np.ndarray], list[np.ndarray]]:
    rng = np.random.default_rng(0)
    weights, grads = ([rng.random(s, np.float32) + 0.5 for s in SHAPES] for _ in range(2))
    return weights, grads


def in_jax(rule: str, *, ours: bool) -> Work:
    """``rule`` may also be ``chain``: L2, noise, clipping and Adam."""
    import jax
    import optax

    import optim_jax as oj

    pairs = {
        "sgd": (oj.sgd(0.01, 0.9), optax.sgd(0.01, 0.9)),
        "msgd": (oj.msgd(0.01, 0.9), optax.sgd(0.01, 0.9, nesterov=True)),
        "rmsprop": (
            oj.rmsprop(0.01, eps=1e-8),
            optax.rmsprop(0.01, 0.95, centered=True, momentum=0.9),
        ),
        "adam": (oj.adam(0.01), optax.adam(0.01)),
        "adamax": (oj.adamax(0.01), optax.adamax(0.01)),
        "adagrad": (oj.adagrad(0.01), optax.adagrad(0.01, 0.0, 1e-10)),
        "adadelta": (oj.adadelta(eps=1e-6), optax.adadelta(1.0)),
        "chain": (
            optax.chain(
                oj.add_l2(1e-4),
                oj.add_gradient_noise(0.1),
                oj.clip_by_global_norm(1000.0),
                oj.adam(0.01),
            ),
            optax.chain(
                optax.add_decayed_weights(1e-4),
                optax.add_noise(0.01, 0.0, key=jax.random.key(0)),
                optax.clip_by_global_norm(1000.0),
                optax.adam(0.01),
            ),
        ),
    }
    tx = pairs[rule][0 if ours else 1]
    params, grads = jax.tree.map(jax.numpy.array, _arrays())
    carry = params, tx.init(params)

    @partial(jax.jit, donate_argnums=0)
    def step(carry: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    def run() -> Any:
        nonlocal carry
        for _ in range(STEPS):
            carry = step(carry, grads)
        return jax.block_until_ready(carry)[0][0]

    return Work(run, lambda: _moved(np.array(run())))


def in_torch(rule: str, form: str) -> Work:
    """``form`` is ``fused``, ``foreach`` or ``loop``."""
    import torch

    from benchmarks.contenders.torch_device import DEVICE

    weights, grads = _arrays()
    params = [torch.tensor(w, device=DEVICE, requires_grad=True) for w in weights]
    for w, g in zip(params, grads, strict=True):
        w.grad = torch.tensor(g, device=DEVICE)
    optim = torch.optim
    build = {
        "sgd": partial(optim.SGD, lr=0.01, momentum=0.9),
        "msgd": partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
        "rmsprop": partial(optim.RMSprop, lr=0.01, alpha=0.95, momentum=0.9, centered=True),
        "adam": partial(optim.Adam, lr=0.01),
        "adamax": partial(optim.Adamax, lr=0.01),
        "adagrad": partial(optim.Adagrad, lr=0.01),
        "adadelta": optim.Adadelta,
    }[rule]
    optimizer = build(params, **({"foreach": False} if form == "loop" else {form: True}))

    def run() -> Any:
        for _ in range(STEPS):
            optimizer.step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return params[0].detach()

    return Work(run, lambda: _moved(run().cpu().numpy()))


def torch_forms(rule: str) -> tuple[str, ...]:
    return ("fused",) if rule in ("sgd", "msgd", "adam", "adagrad") else ("foreach", "loop")


def _moved(first: np.ndarray) -> float:
    start = np.random.default_rng(0).random(SHAPES[0], np.float32) + 0.5
    return float((start - first).mean(dtype=np.float64))
