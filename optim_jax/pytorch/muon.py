"""``torch.optim.Muon``."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._sharding import automatically, specs_of
from optim_jax._trees import PyTree, Scalar
from optim_jax.errors import OptionError
from optim_jax.optimizers.arithmetic import as_rule, average, never_zero, zeros
from optim_jax.pytorch import rules
from optim_jax.pytorch.rules import torch_optimizer
from optim_jax.specs import TorchState


class MuonState(NamedTuple):
    """State of :func:`Muon`."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    mean: optax.Updates


@torch_optimizer(
    adaptive=True,
    needs_matrices=True,
    defaults={"lr": 2e-3, "adjust_lr_fn": "match_rms_adamw"},
    torch=TorchState(
        {"momentum_buffer": "mean"}, present={"ns_steps"}, has_step=False, is_elementwise=False
    ),
)
def Muon(
    lr: optax.ScalarOrSchedule = 1e-3,
    weight_decay: Scalar = 0.1,
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Scalar, Scalar, Scalar] = (3.4445, -4.775, 2.0315),
    eps: Scalar = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
) -> optax.GradientTransformation:
    """Take the steps of ``torch.optim.Muon``, which makes each matrix's step nearly orthogonal.

    ::

        m  = momentum * m + (1 - momentum) * g
        u  = momentum * m + (1 - momentum) * g if nesterov else m
        w -= lr * (weight_decay * w + scale * orthogonalize(u))

    As in PyTorch, ``orthogonalize`` is a Newton-Schulz iteration in bfloat16, and every weight must
    be a matrix: give the others another optimizer with :func:`param_groups`. A leaf named
    ``kernel`` is read as Flax's ``(in, out)``, and any other as PyTorch's ``(out, in)``.

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        weight_decay: The share of the weights, times the rate, that each step takes off.
        momentum: The decay of the gradients' running mean.
        nesterov: Whether to use Nesterov's momentum.
        ns_coefficients: The coefficients of the iteration's odd polynomial, lowest power first.
        eps: The least norm by which ``u`` is divided before the iteration.
        ns_steps: The number of iterations, below 100.
        adjust_lr_fn: None or ``"original"`` for the scale ``sqrt(max(1, out / in))``, or
            ``"match_rms_adamw"`` for ``0.2 * sqrt(max(out, in))``, which suits AdamW's rates.

    >>> tx, w = Muon(lr=0.5, weight_decay=0.0, ns_steps=0), jnp.ones((1, 4))
    >>> tx.update(w, tx.init(w), w)[0].tolist()
    [[-0.25, -0.25, -0.25, -0.25]]
    """
    _checks.rate(lr=lr)
    _checks.non_negative(momentum=momentum, eps=eps, ns_steps=ns_steps)
    _checks.flags(nesterov=nesterov)
    rules.check_numbers(3, ns_coefficients=ns_coefficients)
    _checks.finite(**{f"ns_coefficients[{i}]": x for i, x in enumerate(ns_coefficients)})
    steps = _checks.known(ns_steps)
    if steps is not None and (steps >= 100 or steps.dtype.kind == "f"):
        raise OptionError(f"ns_steps must be a whole number below 100, got {ns_steps!r}")
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise OptionError(
            f"adjust_lr_fn must be None, 'original' or 'match_rms_adamw', got {adjust_lr_fn!r}"
        )

    def scale(rows: int, columns: int) -> float:
        if adjust_lr_fn == "match_rms_adamw":
            return 0.2 * math.sqrt(max(rows, columns))
        return math.sqrt(max(1, rows / columns))

    def rule(axes: tuple[int, ...], g: jax.Array, m: jax.Array, **x: jax.Array) -> tuple[Any, ...]:
        m = average(m, g, x["gain"])
        u = (average(m, g, x["gain"]) if nesterov else m).transpose(axes)
        u = automatically(
            lambda u, eps: _orthogonalize(u, ns_coefficients, ns_steps, eps),
            u,
            x["eps"],
            specs=specs_of(u),
        )
        return -x["lr"] * scale(*u.shape) * u.astype(g.dtype).transpose(axes), m

    def step(grads: PyTree, state: MuonState, params: PyTree, lr: jax.Array) -> tuple[PyTree, ...]:
        scalars = {"lr": lr, "gain": 1 - momentum, "eps": never_zero(eps)}
        return rules.per_tensor(rule, grads, state.mean, **scalars)

    muon = as_rule(MuonState, lambda params: (zeros(params),), step, lr)
    tx = rules.with_shared_options(muon, weight_decay, False, lr)
    return rules.restricted("Muon", tx, to_matrices=True)


def _orthogonalize(
    matrix: jax.Array, coefficients: tuple[Scalar, ...], steps: int, eps: jax.Array
) -> jax.Array:
    """Drive all singular values towards 1. Results are rounded to bfloat16 where PyTorch's are."""
    a, b, c = (jnp.asarray(x, jnp.float32) for x in coefficients)

    def rounded(x: jax.Array) -> jax.Array:
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)

    def product(x: jax.Array, y: jax.Array) -> jax.Array:
        halves = x.astype(jnp.bfloat16), y.astype(jnp.bfloat16)
        return jnp.matmul(*halves, preferred_element_type=jnp.float32)

    def iterate(_: jax.Array, x: jax.Array) -> jax.Array:
        gram = rounded(product(x, x.T))
        return rounded(a * x + product(b * gram + c * product(gram, gram), x))

    is_tall = matrix.shape[0] > matrix.shape[1]
    x = rounded((matrix.T if is_tall else matrix).astype(jnp.float32))
    x = rounded(x / rounded(jnp.maximum(jnp.sqrt(jnp.sum(x**2)), eps.astype(jnp.float32))))
    x = jax.lax.fori_loop(0, steps, iterate, x)
    return x.T if is_tall else x
