"""``torch.optim.NAdam``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.optimizers.arithmetic import (
    as_rule,
    average,
    bias_correction,
    never_zero,
    per_leaf,
    zero_count,
    zeros,
)
from optim_jax.pytorch import _rules
from optim_jax.pytorch.settings import torch_optimizer
from optim_jax.specs import TorchState


class NAdamState(NamedTuple):
    """State of :func:`NAdam`. ``momentum_product`` is that of all steps so far."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    history_steps: jax.Array
    momentum_product: jax.Array
    mean: optax.Updates
    mean_square: optax.Updates


@torch_optimizer(
    adaptive=True,
    defaults={"lr": 4e-3},
    examples=[{"weight_decay": 0.1, "decoupled_weight_decay": True}],
    torch=TorchState(
        {"exp_avg": "mean", "exp_avg_sq": "mean_square"},
        present={"momentum_decay"},
        scalars={"mu_product": "momentum_product"},
    ),
)
def NAdam(
    lr: optax.ScalarOrSchedule = 2e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    momentum_decay: Scalar = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.NAdam``: Adam with Nesterov's momentum (Dozat, 2016).

    On step ``k``, with Adam's ``m`` and ``v``, and ``p(k)`` the product of ``mu(1)`` to ``mu(k)``::

        mu(k) = b1 * (1 - 0.96**(k * momentum_decay) / 2)
        d     = (1 - mu(k)) / (1 - p(k)) * g + mu(k + 1) / (1 - p(k + 1)) * m
        w    -= lr * d / (sqrt(v / (1 - b2**k)) + eps)

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        betas: The decays of the gradients' running mean and of their running scale.
        eps: A small number that keeps the denominator above zero.
        weight_decay: The multiple of the weights that is added to the gradient.
        momentum_decay: How fast the momentum rises from half of ``betas[0]`` to all of it.
        decoupled_weight_decay: Whether the decay shrinks the weights directly.
        foreach: Accepted as in PyTorch, and without effect.
        maximize: Whether to climb the gradient in place of descending it.
        capturable: Accepted as in PyTorch, and without effect.
        differentiable: Accepted as in PyTorch, and without effect.

    Returns:
        An Optax gradient transformation.

    >>> tx = NAdam(lr=0.1, betas=(0.0, 0.999))
    >>> round(float(tx.update(8.0, tx.init(0.0))[0]), 6)
    -0.1
    """
    _checks.rate(lr=lr)
    _checks.non_negative(eps=eps, momentum_decay=momentum_decay)
    _rules.check_betas(betas)
    _rules.check_flags(decoupled_weight_decay=decoupled_weight_decay)
    b1, b2 = betas

    def momentum(k: jax.Array) -> jax.Array:
        fading = 0.96 ** (k * jnp.asarray(momentum_decay, float))
        return jnp.asarray(b1, float) * (1 - fading / 2)

    def rule(g: jax.Array, m: jax.Array, v: jax.Array, **x: jax.Array) -> tuple[jax.Array, ...]:
        m, v = average(m, g, x["gain1"]), average(v, g, x["gain2"], times=g)
        return -(x["now"] * g + x["ahead"] * m) / (jnp.sqrt(v) + x["eps"]), m, v

    def step(grads: PyTree, state: NAdamState, params: PyTree, lr: jax.Array) -> tuple[PyTree, ...]:
        k = optax.safe_increment(state.history_steps)
        mu, next_mu = momentum(k.astype(float)), momentum(k.astype(float) + 1)
        product = mu * jnp.where(k == 1, 1, state.momentum_product)
        root = jnp.sqrt(bias_correction(b2, k))
        scalars = {
            "now": lr * root * (1 - mu) / (1 - product),
            "ahead": lr * root * next_mu / (1 - product * next_mu),
            "eps": never_zero(root * jnp.asarray(eps, float)),
        }
        history = state.mean, state.mean_square
        updates, *slots = per_leaf(rule, grads, *history, gain1=1 - b1, gain2=1 - b2, **scalars)
        return updates, k, product, *slots

    def first(params: PyTree) -> tuple[PyTree, ...]:
        return zero_count(), jnp.ones([], float), zeros(params), zeros(params)

    nadam = as_rule(NAdamState, first, step, lr)
    decoupled_rate = lr if decoupled_weight_decay else None
    return _rules.with_shared_options(nadam, weight_decay, maximize, decoupled_rate)
