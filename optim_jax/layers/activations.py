"""Activation functions whose form in ``jax.nn`` is slow or keeps more than their input."""

import math
from functools import partial

import jax
import jax.numpy as jnp

from optim_jax._trees import widen

_SLOPE = math.sqrt(2 / math.pi)
_CUBIC = 0.044715


def gelu(x: jax.Array, approximate: str = "none") -> jax.Array:
    """Weigh ``x`` by the normal distribution function, as ``torch.nn.functional.gelu`` does.

    Args:
        x: Any array.
        approximate: ``"tanh"`` for GPT-2's approximation, which is the default of ``jax.nn.gelu``.

    Returns:
        An array like ``x``.

    >>> round(float(gelu(jnp.array(1.0))), 4)
    0.8413
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return _gelu(widen(x), approximate == "tanh").astype(jnp.result_type(x, float))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _gelu(x: jax.Array, is_tanh: bool) -> jax.Array:
    return 0.5 * x * (1 + _odd_part(x, is_tanh))


@_gelu.defjvp
def _gelu_jvp(
    is_tanh: bool, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x,) = primals
    (dx,) = tangents
    # XLA would store a value that it recognizes from the forward pass, which costs more than this.
    odd = -_odd_part(-x, is_tanh)
    if is_tanh:
        density = 0.5 * _SLOPE * (1 - odd * odd) * (1 + 3 * _CUBIC * x * x)
    else:
        density = jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return _gelu(x, is_tanh), dx * (0.5 * (1 + odd) + x * density)


def _odd_part(x: jax.Array, is_tanh: bool) -> jax.Array:
    """Twice the distribution function, less one."""
    return jnp.tanh(_SLOPE * x * (1 + _CUBIC * x * x)) if is_tanh else jax.lax.erf(x * 0.5**0.5)
