"""One small model, written for both libraries.

Every layer is square, so that a tensor in the wrong layout or place still has the right shape.
"""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

WORDS = WIDTH = 3
_rng = np.random.default_rng(0)
TOKENS, TARGETS = _rng.integers(WORDS, size=(7, 8, 5)), _rng.normal(size=(7, 8, WIDTH)) / 2
RECORDED = Path(__file__).with_name("recorded.json")


def recorded():
    def restore(node):
        if "array" in node:
            return np.array(node["array"])
        return {int(key) if key.isdigit() else key: value for key, value in node.items()}

    return json.loads(RECORDED.read_text(), object_hook=restore)


def template(dtype=float):
    def layer(*window):
        return {"kernel": np.zeros((*window, WIDTH, WIDTH), dtype), "bias": np.zeros(WIDTH, dtype)}

    return {
        "embed": {"embedding": np.zeros((WORDS, WIDTH), dtype)},
        "conv": layer(WIDTH),
        "fc": {0: layer(), 1: layer()},
    }


def loss(params, batch, sign=1, steady=False):
    batch = 0 if steady else batch % 7
    x = params["embed"]["embedding"][jnp.asarray(TOKENS)[batch]]
    windows = jnp.stack([x[:, i : i + WIDTH] for i in range(x.shape[1] - WIDTH + 1)], axis=1)
    x = jnp.einsum("btki,kio->bto", windows, params["conv"]["kernel"]) + params["conv"]["bias"]
    x = x.mean(axis=1)
    for layer in params["fc"].values():
        x = jnp.tanh(x) @ layer["kernel"] + layer["bias"]
    penalty = sum(jnp.sum(w**2) / 2 for w in jax.tree.leaves(params)) if steady else 0
    return sign * jnp.mean((x - jnp.asarray(TARGETS)[batch]) ** 2) + penalty


def loss_options(name, settings):
    """The loss that suits an optimizer.

    L-BFGS gets one batch and an L2 penalty. On the plain loss it is chaotic: PyTorch's own runs
    from starts that differ by 1e-15 end more than 1e-7 apart.
    """
    return {"sign": -1 if settings.get("maximize") else 1, "steady": name == "LBFGS"}


@functools.cache
def loss_with(**options):
    return functools.partial(loss, **options)


@functools.cache
def _gradient(objective):
    """Compiled once for all optimizers, as it takes longer to compile than they do."""
    return jax.jit(jax.value_and_grad(objective))


def trainer(tx, objective=loss, frozen=lambda tree: tree):
    """A function from (params, state, first step, last step) to (params, state)."""
    tx = optax.with_extra_args_support(tx)

    @jax.jit
    def step(t, params, state, value, grad):
        def merge(part, rule):
            return jax.tree.map(lambda w, x: w if x is None else rule(w, x), params, part)

        def value_fn(part):
            return objective(merge(part, lambda _, x: x), t)

        part, grad = frozen(params), frozen(grad)
        updates, state = tx.update(grad, state, part, value=value, grad=grad, value_fn=value_fn)
        return merge(updates, jnp.add), state

    def train(params, state, first, last):
        for t in range(first, last):
            params, state = step(t, params, state, *_gradient(objective)(params, t))
        return params, state

    return train


def torch_model(seed=0):
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(WORDS, WIDTH)
            self.conv = nn.Conv1d(WIDTH, WIDTH, WIDTH)
            self.fc = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

        def forward(self, tokens):
            x = self.conv(self.embed(tokens).transpose(1, 2)).mean(dim=2)
            for layer in self.fc:
                x = layer(torch.tanh(x))
            return x

    torch.manual_seed(seed)
    return Model().double()


def torch_train(
    model, optimizer, start, stop, *, rate=None, scheduler=None, clip=None, sign=1, steady=False
):
    """Take steps ``start`` to ``stop``. Afterwards the optimizer has the next step's rate."""
    import torch

    for t in range(start, stop):

        def closure(batch=0 if steady else t % 7):
            optimizer.zero_grad()
            error = model(torch.tensor(TOKENS[batch])) - torch.tensor(TARGETS[batch])
            value = sign * (error**2).mean()
            if steady:
                value = value + sum((w**2).sum() / 2 for w in model.parameters())
            value.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), *clip)
            return value.detach()

        optimizer.step(closure)
        if scheduler:
            scheduler.step()
        for group in optimizer.param_groups if rate else ():
            group["lr"] = rate(t + 1)


def halving(lr):
    """A stepped schedule that both libraries can evaluate."""
    return lambda t: lr * 0.5 ** (t // 25)


def arrays_of(run):
    return run.params, run.opt_state, run.model_state, run.step
