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
from optim_jax.pytorch import _rules
from optim_jax.pytorch._probe import discoverable


@discoverable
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
    """``torch.optim.SGD``.

    ::

        g += weight_decay * w
        b  = g on the first step, later momentum * b + (1 - dampening) * g
        w -= lr * (g + momentum * b if nesterov else b)

    >>> tx = SGD(lr=0.5, weight_decay=0.25)
    >>> float(tx.update(1.0, tx.init(4.0), 4.0)[0])
    -1.0
    """
    _checks.rate(lr=lr)
    _rules.check_flags(nesterov=nesterov)
    rule = sgd(lr, momentum, dampening, nesterov)
    return _rules.with_shared_options(rule, weight_decay, maximize)


@discoverable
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
    """``torch.optim.Adam``.

    On step ``k``, counted from 1, with ``b1, b2 = betas``::

        g += weight_decay * w
        m  = b1 * m + (1 - b1) * g
        v  = b2 * v + (1 - b2) * g**2
        w -= lr * m / (1 - b1**k) / (sqrt(v / (1 - b2**k)) + eps)

    With ``amsgrad`` the last line takes the largest ``v`` so far. With ``decoupled_weight_decay``
    this is :func:`AdamW`.

    >>> tx = Adam(lr=0.1, eps=8.0)
    >>> round(float(tx.update(8.0, tx.init(0.0))[0]), 6)
    -0.05
    """
    _rules.check_flags(decoupled_weight_decay=decoupled_weight_decay)
    rule = _rules.adam(lr, betas, eps, amsgrad)
    decoupled_rate = lr if decoupled_weight_decay else None
    return _rules.with_shared_options(rule, weight_decay, maximize, decoupled_rate)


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
    """``torch.optim.AdamW``: :func:`Adam`, but the decay is ``w -= lr * weight_decay * w``.

    >>> tx = AdamW(lr=0.5, weight_decay=0.25)
    >>> float(tx.update(0.0, tx.init(4.0), 4.0)[0])
    -0.5
    """
    return Adam(
        lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True
    )


@discoverable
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
    """``torch.optim.Adamax``: :func:`optim_jax.adamax` after ``g += weight_decay * w``.

    >>> tx = Adamax(maximize=True)
    >>> round(float(tx.update(8.0, tx.init(0.0))[0]), 6)
    0.002
    """
    _checks.rate(lr=lr)
    _rules.check_betas(betas)
    return _rules.with_shared_options(adamax(lr, *betas, eps), weight_decay, maximize)


@discoverable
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
    """``torch.optim.Adagrad``.

    After ``t`` steps::

        g += weight_decay * w
        s += g**2
        w -= lr / (1 + t * lr_decay) * g / (sqrt(initial_accumulator_value + s) + eps)

    >>> tx = Adagrad(lr=1.0, initial_accumulator_value=16.0)
    >>> round(float(tx.update(3.0, tx.init(0.0))[0]), 6)
    -0.6
    """
    _checks.rate(lr=lr)
    _checks.non_negative(initial_accumulator_value=initial_accumulator_value)
    rule = adagrad_from(initial_accumulator_value, lr, lr_decay, eps)
    return _rules.with_shared_options(rule, weight_decay, maximize)


@discoverable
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
    """``torch.optim.Adadelta``: :func:`optim_jax.adadelta` after ``g += weight_decay * w``.

    >>> tx = Adadelta(rho=0.75)
    >>> round(float(tx.update(8.0, tx.init(0.0))[0]), 6)
    -0.002
    """
    _checks.rate(lr=lr)
    return _rules.with_shared_options(adadelta(lr, rho, eps), weight_decay, maximize)


@discoverable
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
    """``torch.optim.RMSprop``.

    ::

        g += weight_decay * w
        s  = alpha * s + (1 - alpha) * g**2
        m  = alpha * m + (1 - alpha) * g if centered else 0
        b  = momentum * b + g / (sqrt(s - m**2) + eps)
        w -= lr * b

    Where rounding takes ``s - m**2`` below zero, it counts as zero; PyTorch gives NaN.

    >>> tx = RMSprop(lr=0.1, alpha=0.75)
    >>> round(float(tx.update(8.0, tx.init(0.0))[0]), 6)
    -0.2
    """
    rule = _rules.rmsprop(lr, alpha, eps, momentum, centered)
    return _rules.with_shared_options(rule, weight_decay, maximize)
