"""``torch.optim.Rprop``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.errors import OptionError
from optim_jax.optimizers.arithmetic import as_rule, per_leaf, zero_count, zeros
from optim_jax.pytorch import rules
from optim_jax.pytorch.rules import torch_optimizer
from optim_jax.specs import TorchState


class RpropState(NamedTuple):
    """State of :func:`Rprop`. The first update sets ``step_size``."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    history_steps: jax.Array
    previous_grad: optax.Updates
    step_size: optax.Updates


@torch_optimizer(
    adaptive=True,
    defaults={"lr": 1e-2, "etas": (0.9, 1.1), "step_sizes": (1e-3, 3e-3)},
    torch=TorchState({"prev": "previous_grad", "step_size": "step_size"}, present={"etas"}),
)
def Rprop(
    lr: optax.ScalarOrSchedule = 1e-2,
    etas: tuple[Scalar, Scalar] = (0.5, 1.2),
    step_sizes: tuple[Scalar, Scalar] = (1e-6, 50),
    *,
    capturable: bool = False,
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.Rprop`` (Riedmiller and Braun, 1993), made for full batches.

    Each weight moves against its gradient's sign by a step size of its own. That size grows while
    the sign stays. When the sign turns, the size shrinks and the weight rests for a step.

    Args:
        lr: The first step size. As in PyTorch, a schedule's later values have no effect.
        etas: The factors by which a step size shrinks and grows.
        step_sizes: The smallest and the largest step size.
        capturable: Accepted as in PyTorch, and without effect.
        foreach: Accepted as in PyTorch, and without effect.
        maximize: Whether to climb the gradient in place of descending it.
        differentiable: Accepted as in PyTorch, and without effect.

    >>> tx = Rprop(lr=0.25)
    >>> float(tx.update(8.0, tx.init(0.0))[0])
    -0.25
    """
    _checks.rate(lr=lr)
    rules.check_numbers(2, etas=etas, step_sizes=step_sizes)
    _checks.non_negative(**{"etas[0]": etas[0], "etas[1]": etas[1], "step_sizes[0]": step_sizes[0]})
    _checks.positive(**{"step_sizes[1]": step_sizes[1]})
    shrink, grow = map(_checks.known, etas)
    if shrink is not None and grow is not None and not 0 < shrink < 1 < grow:
        raise OptionError(f"etas must be a factor between 0 and 1 and one above 1, got {etas!r}")
    bounds = dict(zip(["shrink", "grow", "least", "most"], [*etas, *step_sizes], strict=True))

    def rule(g: jax.Array, p: jax.Array, size: jax.Array, **x: jax.Array) -> tuple[jax.Array, ...]:
        agreement = g * p
        factor = jnp.where(agreement > 0, x["grow"], jnp.where(agreement < 0, x["shrink"], 1))
        size = jnp.clip(jnp.where(x["is_first"], x["lr"], size) * factor, x["least"], x["most"])
        g = jnp.where(agreement < 0, 0, g)
        return -jnp.sign(g) * size, g, size

    def step(grads: PyTree, state: RpropState, params: PyTree, lr: jax.Array) -> tuple[PyTree, ...]:
        history = (state.previous_grad, state.step_size)
        is_first = state.history_steps == 0
        updates, *slots = per_leaf(rule, grads, *history, lr=lr, is_first=is_first, **bounds)
        return updates, optax.safe_increment(state.history_steps), *slots

    rprop = as_rule(RpropState, lambda w: (zero_count(), zeros(w), zeros(w)), step, lr)
    return rules.with_shared_options(rprop, 0.0, maximize)
