"""``torch.optim``'s ``NAdam``, ``RAdam`` and ``SparseAdam``."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.optimizers.adam import AdamState, adam_rule
from optim_jax.optimizers.arithmetic import (
    as_rule,
    average,
    bias_correction,
    never_zero,
    per_leaf,
    zero_count,
    zeros,
)
from optim_jax.pytorch import rules
from optim_jax.pytorch.rules import torch_optimizer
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

    >>> tx = NAdam(lr=0.1, betas=(0.0, 0.999))
    >>> round(float(tx.update(8.0, tx.init(0.0))[0]), 6)
    -0.1
    """
    _checks.rate(lr=lr)
    _checks.non_negative(eps=eps, momentum_decay=momentum_decay)
    rules.check_betas(betas)
    _checks.flags(decoupled_weight_decay=decoupled_weight_decay)
    b1, b2 = betas

    def momentum(k: jax.Array) -> jax.Array:
        fading = 0.96 ** (k * jnp.asarray(momentum_decay, float))
        return jnp.asarray(b1, float) * (1 - fading / 2)

    def rule(g: jax.Array, m: jax.Array, v: jax.Array, **x: jax.Array) -> tuple[jax.Array, ...]:
        m = average(m, g, x["gain1"])
        v = average(v, g, x["gain2"], times=g)
        return -(x["now"] * g + x["ahead"] * m) / (jnp.sqrt(v) + x["eps"]), m, v

    def step(grads: PyTree, state: NAdamState, params: PyTree, lr: jax.Array) -> tuple[PyTree, ...]:
        k = optax.safe_increment(state.history_steps)
        mu = momentum(k.astype(float))
        next_mu = momentum(k.astype(float) + 1)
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
    return rules.with_shared_options(nadam, weight_decay, maximize, decoupled_rate)


@torch_optimizer(
    adaptive=True,
    defaults={"lr": 1.6e-2},
    examples=[{"weight_decay": 0.1}],
    torch=TorchState(
        {"exp_avg": "mean", "exp_avg_sq": "mean_square"},
        present={"betas", "decoupled_weight_decay"},
        absent={"amsgrad", "momentum_decay"},
    ),
)
def RAdam(
    lr: optax.ScalarOrSchedule = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    decoupled_weight_decay: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.RAdam``: Adam with a rectified variance (Liu et al., 2020).

    On step ``k``, with Adam's ``m`` and ``v``, and ``N = 2 / (1 - b2) - 1``::

        n  = N - 2 * k * b2**k / (1 - b2**k)
        r  = sqrt((n - 4) * (n - 2) * N / ((N - 4) * (N - 2) * n))
        w -= lr * m / (1 - b1**k) * (r * sqrt(1 - b2**k) / (sqrt(v) + eps) if n > 5 else 1)

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        betas: The decays of the gradients' running mean and of their running scale.
        eps: A small number that keeps the denominator above zero.
        weight_decay: The multiple of the weights that is added to the gradient.
        decoupled_weight_decay: Whether the decay shrinks the weights directly.
        foreach: Accepted as in PyTorch, and without effect.
        maximize: Whether to climb the gradient in place of descending it.
        capturable: Accepted as in PyTorch, and without effect.
        differentiable: Accepted as in PyTorch, and without effect.

    >>> tx = RAdam(lr=0.25)
    >>> round(float(tx.update(8.0, tx.init(0.0))[0]), 5)
    -2.0
    """
    _checks.rate(lr=lr)
    _checks.non_negative(eps=eps)
    rules.check_betas(betas)
    _checks.flags(decoupled_weight_decay=decoupled_weight_decay)
    b1, b2 = betas

    def rule(g: jax.Array, m: jax.Array, v: jax.Array, **x: jax.Array) -> tuple[jax.Array, ...]:
        m = average(m, g, x["gain1"])
        v = average(v, g, x["gain2"], times=g)
        return -x["size"] * m / jnp.where(x["adapts"], jnp.sqrt(v) + x["eps"], 1), m, v

    def step(grads: PyTree, state: AdamState, params: PyTree, lr: jax.Array) -> tuple[PyTree, ...]:
        k = optax.safe_increment(state.history_steps)
        n, limit = _window(b2, k)
        adapts = n > 5
        share = (n - 4) / (limit - 4) * (n - 2) / (limit - 2) * limit / n * bias_correction(b2, k)
        size = lr * jnp.sqrt(jnp.where(adapts, share, 1)) / bias_correction(b1, k)
        scalars = {"size": size, "adapts": adapts, "eps": never_zero(eps)}
        history = state.mean, state.mean_square
        updates, *slots = per_leaf(rule, grads, *history, gain1=1 - b1, gain2=1 - b2, **scalars)
        return updates, k, *slots

    radam = as_rule(AdamState, lambda w: (zero_count(), zeros(w), zeros(w)), step, lr)
    decoupled_rate = lr if decoupled_weight_decay else None
    return rules.with_shared_options(radam, weight_decay, maximize, decoupled_rate)


def _window(decay: Scalar, steps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How many gradients a running average in effect holds after ``steps``, and in the limit.

    In the first steps the usual form is a small difference of large numbers, which float32 can put
    on the wrong side of 5. There it is rewritten with the series of ``coth(y) - 1 / y``.
    """
    gain = jnp.asarray(1 - decay, float)
    k = steps.astype(float)
    limit = 2 / gain - 1
    half = -jnp.log1p(-gain) / 2

    def series(y: jax.Array) -> jax.Array:
        return y / 3 - y**3 / 45 + 2 * y**5 / 945 - y**7 / 4725

    early = k + series(half) - k * series(k * half)
    usual = limit - 2 * k * jnp.exp(-2 * k * half) / bias_correction(decay, steps)
    return jnp.where(k * half < 0.05, early, usual), limit


@torch_optimizer(
    adaptive=True,
    defaults={"lr": 4e-3},
    torch=TorchState(
        {"exp_avg": "mean", "exp_avg_sq": "mean_square"},
        present={"betas", "eps"},
        absent={"weight_decay"},
        step_is_tensor=False,
        is_elementwise=False,
    ),
)
def SparseAdam(
    lr: optax.ScalarOrSchedule = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    maximize: bool = False,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.SparseAdam``, from dense gradients.

    A row whose gradient is all zeros counts as absent: it keeps its weights and its averages. The
    others, with Adam's ``m`` and ``v``, move on step ``k`` by::

        w -= lr * sqrt(1 - b2**k) / (1 - b1**k) * m / (sqrt(v) + eps)

    Rows lie along PyTorch's first axis, which is the last of a leaf named ``kernel``.

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        betas: The decays of the gradients' running mean and of their running scale.
        eps: A small number that keeps the denominator above zero.
        maximize: Whether to climb the gradient in place of descending it.

    >>> tx, g = SparseAdam(), jnp.array([[1.0, 1.0], [1.0, 1.0]])
    >>> state = tx.update(g, tx.init(g))[1]
    >>> (tx.update(jnp.array([[1.0, 0.0], [0.0, 0.0]]), state)[0] < 0).tolist()
    [[True, True], [False, False]]
    """
    _checks.rate(lr=lr)
    _checks.non_negative(eps=eps)
    rules.check_betas(betas)
    b1, b2 = betas

    def rule(axes: tuple[int, ...], g: jax.Array, *old: Any, **x: jax.Array) -> tuple[Any, ...]:
        present = jnp.any(g != 0, axes[1:], keepdims=True)
        pairs = zip(adam_rule(g, *old, **x), (0, *old), strict=True)
        return tuple(jnp.where(present, new, kept) for new, kept in pairs)

    def step(grads: PyTree, state: AdamState, params: PyTree, lr: jax.Array) -> tuple[PyTree, ...]:
        k = optax.safe_increment(state.history_steps)
        size = lr * jnp.sqrt(bias_correction(b2, k)) / bias_correction(b1, k)
        scalars = {"size": size, "gain1": 1 - b1, "gain2": 1 - b2, "eps": never_zero(eps)}
        updates, *slots = rules.per_tensor(rule, grads, state.mean, state.mean_square, **scalars)
        return updates, k, *slots

    adam = as_rule(AdamState, lambda w: (zero_count(), zeros(w), zeros(w)), step, lr)
    return rules.restricted("SparseAdam", rules.with_shared_options(adam, 0.0, maximize))
