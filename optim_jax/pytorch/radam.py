"""``torch.optim.RAdam``."""

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.optimizers.adam import AdamState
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

    Returns:
        An Optax gradient transformation.

    >>> tx = RAdam(lr=0.25)
    >>> round(float(tx.update(8.0, tx.init(0.0))[0]), 5)
    -2.0
    """
    _checks.rate(lr=lr)
    _checks.non_negative(eps=eps)
    _rules.check_betas(betas)
    _rules.check_flags(decoupled_weight_decay=decoupled_weight_decay)
    b1, b2 = betas

    def rule(g: jax.Array, m: jax.Array, v: jax.Array, **x: jax.Array) -> tuple[jax.Array, ...]:
        m, v = average(m, g, x["gain1"]), average(v, g, x["gain2"], times=g)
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
    return _rules.with_shared_options(radam, weight_decay, maximize, decoupled_rate)


def _window(decay: Scalar, steps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How many gradients a running average in effect holds after ``steps``, and in the limit.

    In the first steps the usual form is a small difference of large numbers, which float32 can put
    on the wrong side of 5. There it is rewritten with the series of ``coth(y) - 1 / y``.
    """
    gain, k = jnp.asarray(1 - decay, float), steps.astype(float)
    limit, half = 2 / gain - 1, -jnp.log1p(-gain) / 2

    def series(y: jax.Array) -> jax.Array:
        return y / 3 - y**3 / 45 + 2 * y**5 / 945 - y**7 / 4725

    early = k + series(half) - k * series(k * half)
    usual = limit - 2 * k * jnp.exp(-2 * k * half) / bias_correction(decay, steps)
    return jnp.where(k * half < 0.05, early, usual), limit
