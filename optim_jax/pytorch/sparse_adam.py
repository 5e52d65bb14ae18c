"""``torch.optim.SparseAdam``."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.optimizers.adam import AdamState, adam_rule
from optim_jax.optimizers.arithmetic import as_rule, bias_correction, never_zero, zero_count, zeros
from optim_jax.pytorch import _rules
from optim_jax.pytorch.settings import torch_optimizer
from optim_jax.specs import TorchState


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

    Returns:
        An Optax gradient transformation.

    >>> tx, g = SparseAdam(), jnp.array([[1.0, 1.0], [1.0, 1.0]])
    >>> state = tx.update(g, tx.init(g))[1]
    >>> (tx.update(jnp.array([[1.0, 0.0], [0.0, 0.0]]), state)[0] < 0).tolist()
    [[True, True], [False, False]]
    """
    _checks.rate(lr=lr)
    _checks.non_negative(eps=eps)
    _rules.check_betas(betas)
    b1, b2 = betas

    def rule(axes: tuple[int, ...], g: jax.Array, *old: Any, **x: jax.Array) -> tuple[Any, ...]:
        present = jnp.any(g != 0, axes[1:], keepdims=True)
        pairs = zip(adam_rule(g, *old, **x), (0, *old), strict=True)
        return tuple(jnp.where(present, new, kept) for new, kept in pairs)

    def step(grads: PyTree, state: AdamState, params: PyTree, lr: jax.Array) -> tuple[PyTree, ...]:
        k = optax.safe_increment(state.history_steps)
        size = lr * jnp.sqrt(bias_correction(b2, k)) / bias_correction(b1, k)
        scalars = {"size": size, "gain1": 1 - b1, "gain2": 1 - b2, "eps": never_zero(eps)}
        updates, *slots = _rules.per_tensor(rule, grads, state.mean, state.mean_square, **scalars)
        return updates, k, *slots

    adam = as_rule(AdamState, lambda w: (zero_count(), zeros(w), zeros(w)), step, lr)
    return _rules.restricted("SparseAdam", _rules.with_shared_options(adam, 0.0, maximize))
