"""``torch.optim``'s constructors, less ``params``.

In all of them ``lr`` may be a schedule, ``maximize`` negates the gradient, and coupled
``weight_decay`` then adds ``weight_decay * w`` to it. ``foreach``, ``fused``, ``capturable`` and
``differentiable`` choose among PyTorch's kernels: they are accepted and have no effect.
"""

import optax

from optim_jax import _checks
from optim_jax._trees import Scalar
from optim_jax.optimizers.adadelta import adadelta
from optim_jax.optimizers.adagrad import adagrad_from
from optim_jax.optimizers.adamax import adamax
from optim_jax.optimizers.sgd import sgd
from optim_jax.pytorch import rules
from optim_jax.pytorch.rules import torch_optimizer
from optim_jax.specs import TorchState


@torch_optimizer(
    defaults={"lr": 1.0},
    examples=[{"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}],
    torch=TorchState(
        {"momentum_buffer": "velocity"},
        present={"dampening", "nesterov"},
        switches={"momentum_buffer": "momentum"},
        has_step=False,
    ),
)
def SGD(
    lr: optax.ScalarOrSchedule = 1e-3,
    momentum: Scalar = 0.0,
    dampening: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    fused: bool | None = None,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.SGD``.

    ::

        g += weight_decay * w
        b  = g on the first step, later momentum * b + (1 - dampening) * g
        w -= lr * (g + momentum * b if nesterov else b)

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        momentum: The share of the velocity that is kept from step to step.
        dampening: The share of each gradient, after the first, that the velocity leaves out.
        weight_decay: The multiple of the weights that is added to the gradient.
        nesterov: Whether to use Nesterov's momentum.
        maximize: Whether to climb the gradient in place of descending it.
        foreach: Accepted as in PyTorch, and without effect.
        differentiable: Accepted as in PyTorch, and without effect.
        fused: Accepted as in PyTorch, and without effect.

    >>> tx = SGD(lr=0.5, weight_decay=0.25)
    >>> float(tx.update(1.0, tx.init(4.0), 4.0)[0])
    -1.0
    """
    _checks.rate(lr=lr)
    _checks.flags(nesterov=nesterov)
    rule = sgd(lr, momentum, dampening, nesterov)
    return rules.with_shared_options(rule, weight_decay, maximize)


@torch_optimizer(
    adaptive=True,
    defaults={"lr": 2e-3},
    examples=[{"amsgrad": True, "weight_decay": 0.1}],
    torch=TorchState(
        {"exp_avg": "mean", "exp_avg_sq": "mean_square", "max_exp_avg_sq": "max_mean_square"},
        present={"betas", "amsgrad"},
        switches={"max_exp_avg_sq": "amsgrad"},
    ),
)
def Adam(
    lr: optax.ScalarOrSchedule = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    amsgrad: bool = False,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    decoupled_weight_decay: bool = False,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.Adam``.

    On step ``k``, counted from 1, with ``b1, b2 = betas``::

        g += weight_decay * w
        m  = b1 * m + (1 - b1) * g
        v  = b2 * v + (1 - b2) * g**2
        w -= lr * m / (1 - b1**k) / (sqrt(v / (1 - b2**k)) + eps)

    With ``amsgrad`` the last line takes the largest ``v`` so far. With ``decoupled_weight_decay``
    this is :func:`AdamW`.

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        betas: The decays of the gradients' running mean and of their running scale.
        eps: A small number that keeps the denominator above zero.
        weight_decay: The multiple of the weights that is added to the gradient.
        amsgrad: Whether to divide by the largest ``v`` so far.
        foreach: Accepted as in PyTorch, and without effect.
        maximize: Whether to climb the gradient in place of descending it.
        capturable: Accepted as in PyTorch, and without effect.
        differentiable: Accepted as in PyTorch, and without effect.
        fused: Accepted as in PyTorch, and without effect.
        decoupled_weight_decay: Whether the decay shrinks the weights directly.

    >>> tx = Adam(lr=0.1, eps=8.0)
    >>> round(float(tx.update(8.0, tx.init(0.0))[0]), 6)
    -0.05
    """
    _checks.flags(decoupled_weight_decay=decoupled_weight_decay)
    rule = rules.adam(lr, betas, eps, amsgrad)
    decoupled_rate = lr if decoupled_weight_decay else None
    return rules.with_shared_options(rule, weight_decay, maximize, decoupled_rate)


@torch_optimizer(adaptive=True, defaults={"lr": 2e-3})  # it converts as the Adam that it builds
def AdamW(
    lr: optax.ScalarOrSchedule = 1e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 1e-2,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.AdamW``, whose decay does not join the gradient.

    ::

        w -= lr * weight_decay * w
        m  = b1 * m + (1 - b1) * g
        v  = b2 * v + (1 - b2) * g**2
        w -= lr * m / (1 - b1**k) / (sqrt(v / (1 - b2**k)) + eps)

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        betas: The decays of the gradients' running mean and of their running scale.
        eps: A small number that keeps the denominator above zero.
        weight_decay: The share of the weights, times the rate, that each step takes off.
        amsgrad: Whether to divide by the largest ``v`` so far.
        maximize: Whether to climb the gradient in place of descending it.
        foreach: Accepted as in PyTorch, and without effect.
        capturable: Accepted as in PyTorch, and without effect.
        differentiable: Accepted as in PyTorch, and without effect.
        fused: Accepted as in PyTorch, and without effect.

    >>> tx = AdamW(lr=0.5, weight_decay=0.25)
    >>> float(tx.update(0.0, tx.init(4.0), 4.0)[0])
    -0.5
    """
    return Adam(
        lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True
    )


@torch_optimizer(
    adaptive=True,
    defaults={"lr": 1.5e-2},
    examples=[{"weight_decay": 0.1}],
    torch=TorchState(
        {"exp_avg": "mean", "exp_inf": "peak"},
        present={"betas", "weight_decay"},
        absent={"amsgrad", "decoupled_weight_decay", "momentum_decay"},
    ),
)
def Adamax(
    lr: optax.ScalarOrSchedule = 2e-3,
    betas: tuple[Scalar, Scalar] = (0.9, 0.999),
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    foreach: bool | None = None,
    *,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.Adamax``.

    ::

        g += weight_decay * w
        m  = b1 * m + (1 - b1) * g
        u  = max(b2 * u, abs(g) + eps)
        w -= lr / (1 - b1**k) * m / u

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        betas: The decays of the gradients' running mean and of their running scale.
        eps: A small number that keeps the denominator above zero.
        weight_decay: The multiple of the weights that is added to the gradient.
        foreach: Accepted as in PyTorch, and without effect.
        maximize: Whether to climb the gradient in place of descending it.
        differentiable: Accepted as in PyTorch, and without effect.
        capturable: Accepted as in PyTorch, and without effect.

    >>> tx = Adamax(maximize=True)
    >>> round(float(tx.update(8.0, tx.init(0.0))[0]), 6)
    0.002
    """
    _checks.rate(lr=lr)
    rules.check_betas(betas)
    return rules.with_shared_options(adamax(lr, *betas, eps), weight_decay, maximize)


@torch_optimizer(
    adaptive=True,
    defaults={"lr": 2e-2},
    examples=[{"lr_decay": 0.1, "initial_accumulator_value": 0.5}],
    torch=TorchState({"sum": "sum_of_squares"}, present={"lr_decay"}),
)
def Adagrad(
    lr: optax.ScalarOrSchedule = 1e-2,
    lr_decay: Scalar = 0.0,
    weight_decay: Scalar = 0.0,
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-10,
    foreach: bool | None = None,
    *,
    maximize: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.Adagrad``.

    After ``t`` steps::

        g += weight_decay * w
        s += g**2
        w -= lr / (1 + t * lr_decay) * g / (sqrt(initial_accumulator_value + s) + eps)

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        lr_decay: How fast the rate falls: it is divided by ``1 + steps * lr_decay``.
        weight_decay: The multiple of the weights that is added to the gradient.
        initial_accumulator_value: The value at which the sums of squares start.
        eps: A small number that keeps the denominator above zero.
        foreach: Accepted as in PyTorch, and without effect.
        maximize: Whether to climb the gradient in place of descending it.
        differentiable: Accepted as in PyTorch, and without effect.
        fused: Accepted as in PyTorch, and without effect.

    >>> tx = Adagrad(lr=1.0, initial_accumulator_value=16.0)
    >>> round(float(tx.update(3.0, tx.init(0.0))[0]), 6)
    -0.6
    """
    _checks.rate(lr=lr)
    _checks.non_negative(initial_accumulator_value=initial_accumulator_value)
    rule = adagrad_from(initial_accumulator_value, lr, lr_decay, eps)
    return rules.with_shared_options(rule, weight_decay, maximize)


@torch_optimizer(
    adaptive=True,
    examples=[{"eps": 1e-3, "weight_decay": 0.1}],
    torch=TorchState({"square_avg": "mean_square", "acc_delta": "mean_square_step"}, {"rho"}),
)
def Adadelta(
    lr: optax.ScalarOrSchedule = 1.0,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: Scalar = 0.0,
    foreach: bool | None = None,
    *,
    capturable: bool = False,
    maximize: bool = False,
    differentiable: bool = False,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.Adadelta``.

    ::

        g += weight_decay * w
        s  = rho * s + (1 - rho) * g**2
        d  = sqrt(a + eps) / sqrt(s + eps) * g
        w -= lr * d
        a  = rho * a + (1 - rho) * d**2

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        rho: The decay of both running averages.
        eps: A small number that keeps the denominator above zero.
        weight_decay: The multiple of the weights that is added to the gradient.
        foreach: Accepted as in PyTorch, and without effect.
        capturable: Accepted as in PyTorch, and without effect.
        maximize: Whether to climb the gradient in place of descending it.
        differentiable: Accepted as in PyTorch, and without effect.

    >>> tx = Adadelta(rho=0.75)
    >>> round(float(tx.update(8.0, tx.init(0.0))[0]), 6)
    -0.002
    """
    _checks.rate(lr=lr)
    return rules.with_shared_options(adadelta(lr, rho, eps), weight_decay, maximize)


@torch_optimizer(
    adaptive=True,
    defaults={"lr": 1e-3},
    examples=[{"momentum": 0.5, "centered": True, "weight_decay": 0.1}],
    torch=TorchState(
        {"square_avg": "mean_square", "grad_avg": "mean", "momentum_buffer": "velocity"},
        present={"alpha", "centered"},
        switches={"grad_avg": "centered", "momentum_buffer": "momentum"},
    ),
)
def RMSprop(
    lr: optax.ScalarOrSchedule = 1e-2,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    momentum: Scalar = 0.0,
    centered: bool = False,
    capturable: bool = False,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.RMSprop``.

    ::

        g += weight_decay * w
        s  = alpha * s + (1 - alpha) * g**2
        m  = alpha * m + (1 - alpha) * g if centered else 0
        b  = momentum * b + g / (sqrt(s - m**2) + eps)
        w -= lr * b

    Where rounding takes ``s - m**2`` below zero, it counts as zero; PyTorch gives NaN.

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        alpha: The decay of the running averages.
        eps: A small number that keeps the denominator above zero.
        weight_decay: The multiple of the weights that is added to the gradient.
        momentum: The share of the velocity that is kept from step to step.
        centered: Whether to divide by the standard deviation, and not by the root mean square.
        capturable: Accepted as in PyTorch, and without effect.
        foreach: Accepted as in PyTorch, and without effect.
        maximize: Whether to climb the gradient in place of descending it.
        differentiable: Accepted as in PyTorch, and without effect.

    >>> tx = RMSprop(lr=0.1, alpha=0.75)
    >>> round(float(tx.update(8.0, tx.init(0.0))[0]), 6)
    -0.2
    """
    rule = rules.rmsprop(lr, alpha, eps, momentum, centered)
    return rules.with_shared_options(rule, weight_decay, maximize)
