"""``torch.optim.Adafactor``."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.errors import OptionError
from optim_jax.optimizers.arithmetic import as_rule, average, never_zero, zero_count, zeros
from optim_jax.pytorch import rules
from optim_jax.pytorch.rules import torch_optimizer
from optim_jax.specs import TorchState


class AdafactorState(NamedTuple):
    """State of :func:`Adafactor`. A matrix has the first two means, and a vector the last."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    history_steps: jax.Array
    row_mean_square: optax.Updates
    column_mean_square: optax.Updates
    mean_square: optax.Updates


@torch_optimizer(
    adaptive=True,
    defaults={"lr": 0.1},
    examples=[{"weight_decay": 0.1}],
    torch=TorchState(
        {"row_var": "row_mean_square", "col_var": "column_mean_square", "variance": "mean_square"},
        present={"beta2_decay"},
        reduced={"row_var": -1, "col_var": -2},
        is_elementwise=False,
    ),
)
def Adafactor(
    lr: optax.ScalarOrSchedule = 1e-2,
    beta2_decay: Scalar = -0.8,
    eps: tuple[Scalar | None, Scalar] = (None, 1e-3),
    d: Scalar = 1.0,
    weight_decay: Scalar = 0.0,
    *,
    foreach: bool | None = None,
    maximize: bool = False,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.Adafactor`` (Shazeer and Stern, 2018).

    On step ``k``, ``v`` moves by the share ``k**beta2_decay`` towards ``g**2``, and::

        u  = g / max(sqrt(v), eps[0])
        w -= min(lr, 1 / sqrt(k)) * max(eps[1], rms(w)) * u / max(1, rms(u) / d)

    For a matrix only the means of ``v``'s rows and columns are kept. They are those of PyTorch's
    last two axes, so a leaf named ``kernel`` is read as Flax's ``(*window, in, out)``.

    Args:
        lr: The largest step, relative to the weights' size, or a schedule that gives it.
        beta2_decay: The power of the step count that is the gain of the running averages.
        eps: The least scale of the gradients, where None is the precision of the weights' dtype,
            and the least size that the weights are taken to have.
        d: The bound on the root mean square of ``u``.
        weight_decay: The share of the weights, times the rate, that each step takes off.
        foreach: Accepted as in PyTorch, and without effect.
        maximize: Whether to climb the gradient in place of descending it.

    >>> tx = Adafactor(lr=0.25)
    >>> float(tx.update(8.0, tx.init(4.0), 4.0)[0])
    -1.0
    """
    _checks.rate(lr=lr)
    rules.check_numbers(2, eps=eps)
    _checks.non_negative(**{"eps[0]": _checks.optional(eps[0]), "eps[1]": eps[1]})
    _checks.finite(beta2_decay=beta2_decay)
    _checks.positive(d=d)
    power = _checks.known(beta2_decay)
    if power is not None and (power > 0).any():
        raise OptionError(f"beta2_decay must be at most 0, got {beta2_decay!r}")
    bound = _checks.known(d)
    if bound is not None and (bound < 1).any():
        raise OptionError(f"d must be at least 1, got {d!r}")

    def rule(axes: tuple[int, ...], g: jax.Array, *slots: Any, **x: jax.Array) -> tuple[Any, ...]:
        rows, columns, v, w, floor = slots
        if v is None:
            rows = average(rows, jnp.mean(g**2, axes[-1], keepdims=True), x["gain"])
            columns = average(columns, jnp.mean(g**2, axes[-2], keepdims=True), x["gain"])
            estimate = rows / jnp.maximum(jnp.mean(rows, axes[-2], keepdims=True), floor) * columns
            estimate = jnp.where(jnp.isnan(estimate), jnp.inf, estimate)  # the means overflowed
        else:
            estimate = v = average(v, g, x["gain"], times=g)
        u = g / jnp.maximum(jnp.sqrt(estimate), floor)
        size = x["rate"] * jnp.maximum(_rms(w), x["least"]) / jnp.maximum(_rms(u) / x["d"], 1)
        return -size * u, rows, columns, v, w, floor

    def floor(w: jax.Array) -> Scalar:
        return never_zero(float(jnp.finfo(jnp.result_type(w)).eps) if eps[0] is None else eps[0])

    def step(
        grads: PyTree, state: AdafactorState, params: PyTree, lr: jax.Array
    ) -> tuple[PyTree, ...]:
        rules.require_params("Adafactor", params)
        k = optax.safe_increment(state.history_steps)
        gain = k.astype(float) ** jnp.asarray(beta2_decay, float)
        rate = jnp.minimum(lr, k.astype(float) ** -0.5)
        means = state.row_mean_square, state.column_mean_square, state.mean_square
        slots = *means, params, jax.tree.map(floor, params)
        updates, *new = rules.per_tensor(
            rule, grads, *slots, gain=gain, rate=rate, least=eps[1], d=d
        )
        return updates, k, *new[: len(means)]

    def first(params: PyTree) -> tuple[PyTree, ...]:
        def means(axis: int) -> PyTree:
            return rules.map_tensors(
                lambda axes, x: x.mean(axes[axis], keepdims=True) if x.ndim > 1 else None, whole
            )

        whole = zeros(params)
        vectors = jax.tree.map(lambda x: None if x.ndim > 1 else x, whole)
        return zero_count(), means(-1), means(-2), vectors

    adafactor = as_rule(AdafactorState, first, step, lr)
    tx = rules.with_shared_options(adafactor, weight_decay, maximize, lr)
    return rules.restricted("Adafactor", tx)


def _rms(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(x**2))
