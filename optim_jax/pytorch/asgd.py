"""``torch.optim.ASGD``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.optimizers.arithmetic import as_rule, per_leaf, zero_count, zeros
from optim_jax.pytorch import rules
from optim_jax.pytorch.rules import torch_optimizer
from optim_jax.specs import TorchState


class ASGDState(NamedTuple):
    """State of :func:`ASGD`. The rate and the average's gain are set a step ahead."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    history_steps: jax.Array
    next_rate: jax.Array
    next_gain: jax.Array
    average: optax.Params


@torch_optimizer(
    defaults={"lr": 1.0},
    examples=[{"weight_decay": 0.1, "t0": 1}],
    torch=TorchState(
        {"ax": "average"}, present={"lambd"}, scalars={"eta": "next_rate", "mu": "next_gain"}
    ),
)
def ASGD(
    lr: optax.ScalarOrSchedule = 1e-2,
    lambd: Scalar = 1e-4,
    alpha: Scalar = 0.75,
    t0: Scalar = 1e6,
    weight_decay: Scalar = 0.0,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.ASGD``: SGD that also averages the weights that it visits.

    On step ``k``, with ``eta = lr`` and ``mu = 1`` at first::

        g  += weight_decay * w
        w  -= eta * (g + lambd * w)
        a  += mu * (w - a)
        eta = lr / (1 + lambd * lr * k)**alpha
        mu  = 1 / max(1, k - t0)

    So a schedule acts one step late. As in PyTorch, the average ``a`` never takes the place of the
    weights: it is the state's ``average``.

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        lambd: A decay of the weights, which also sets how soon the rate falls.
        alpha: The power with which the rate falls.
        t0: The step after which the averaging starts.
        weight_decay: The multiple of the weights that is added to the gradient.
        foreach: Accepted as in PyTorch, and without effect.
        maximize: Whether to climb the gradient in place of descending it.
        differentiable: Accepted as in PyTorch, and without effect.
        capturable: Accepted as in PyTorch, and without effect.

    >>> tx = ASGD(lr=0.5, lambd=0.25)
    >>> float(tx.update(1.0, tx.init(4.0), 4.0)[0])
    -1.0
    """
    _checks.rate(lr=lr)
    _checks.non_negative(lambd=lambd, alpha=alpha, t0=t0)

    def rule(g: jax.Array, a: jax.Array, w: jax.Array, **x: jax.Array) -> tuple[jax.Array, ...]:
        update = -x["eta"] * (g + x["lambd"] * w)
        moved = w + update
        return update, jnp.where(x["mu"] == 1, moved, a + x["mu"] * (moved - a)), w

    def step(grads: PyTree, state: ASGDState, params: PyTree, lr: jax.Array) -> tuple[PyTree, ...]:
        rules.require_params("ASGD", params)
        k = optax.safe_increment(state.history_steps)
        eta = jnp.where(k == 1, lr, state.next_rate)
        mu = jnp.where(k == 1, 1, state.next_gain)
        updates, mean, _ = per_leaf(rule, grads, state.average, params, eta=eta, mu=mu, lambd=lambd)
        steps, decay, power, start = (jnp.asarray(x, float) for x in (k, lambd, alpha, t0))
        rate = lr / (1 + decay * lr * steps) ** power
        gain = 1 / jnp.maximum(steps - start, 1)
        return updates, k, rate, gain, mean

    def first(params: PyTree) -> tuple[PyTree, ...]:
        return zero_count(), jnp.zeros([], float), jnp.zeros([], float), zeros(params)

    return rules.with_shared_options(as_rule(ASGDState, first, step, lr), weight_decay, maximize)
