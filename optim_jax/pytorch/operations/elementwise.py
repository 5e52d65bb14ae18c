"""Arithmetic and activations, with PyTorch's choice of gradient at each kink."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import special

from optim_jax import layers
from optim_jax.pytorch.operations.registry import lowering
from optim_jax.pytorch.operations.shapes import scalar

Array = jax.Array

_AS_IN_NUMPY = """
    acos acosh asin asinh atan atanh ceil cos cosh exp exp2 expm1 floor fmod log log10 log1p
    log2 logaddexp logaddexp2 maximum minimum reciprocal remainder sin sinc sinh sqrt square tan
    tanh trunc bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift
    floor_divide gcd lcm
"""
_PROMOTING: dict[str, Callable[..., Any]] = {
    name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()
}
_PROMOTING |= {
    "__and__": jnp.bitwise_and,
    "__or__": jnp.bitwise_or,
    "__xor__": jnp.bitwise_xor,
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
    "max.other": jnp.maximum,
    "min.other": jnp.minimum,
    "mul": jnp.multiply,
    "neg": jnp.negative,
    "rsqrt": lambda x: jax.lax.rsqrt(x),
    "sigmoid": jax.nn.sigmoid,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "lgamma": special.gammaln,
    "special_i0e": special.i0e,
    "special_i1": special.i1,
    "special_i1e": special.i1e,
    "special_ndtr": special.ndtr,
    "special_ndtri": special.ndtri,
    "special_log_ndtr": special.log_ndtr,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "log_sigmoid": jax.nn.log_sigmoid,
    "gelu": layers.gelu,
}
for _name, _function in _PROMOTING.items():
    lowering(_name, promotes=True)(_function)

for _name in "isinf isnan isfinite signbit logical_and logical_or logical_xor logical_not".split():
    lowering(_name)(getattr(jnp, _name))
lowering("real")(jnp.real)
lowering("imag")(jnp.imag)
lowering("angle")(lambda x: jnp.angle(x) if jnp.iscomplexobj(x) else jnp.pi * (x < 0))
lowering("_conj", "_conj_physical")(jnp.conj)
lowering("complex")(lambda real, imaginary: jax.lax.complex(*jnp.broadcast_arrays(real, imaginary)))
lowering("detach", "item", "_local_scalar_dense")(jax.lax.stop_gradient)


def _comparison(compare: Callable[[Any, Any], Array]) -> Callable[[Array, Any], Array]:
    def of_tensors(x: Array, other: Any) -> Array:
        # A number beyond the 32 bits that JAX has for int64, such as the largest of those.
        is_beyond = isinstance(other, int) and not -(2**31) <= other < 2**31
        return compare(x, scalar(other, x.dtype) if is_beyond else other)

    return of_tensors


for _name in "eq ne lt le gt ge".split():
    lowering(_name)(_comparison(getattr(operator, _name)))


def _times(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int) and factor == 1 else x * factor


@lowering("add", promotes=True)
def add(x: Array, other: Any, alpha: Any = 1) -> Array:
    return x + _times(other, alpha)


@lowering("sub", promotes=True)
def sub(x: Array, other: Any, alpha: Any = 1) -> Array:
    return x - _times(other, alpha)


@lowering("div", promotes=True)
def div(x: Array, other: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jax.lax.stop_gradient(x // other)
    if rounding_mode is None:
        return x / other
    if jnp.issubdtype(x.dtype, jnp.integer):
        return jax.lax.div(*jnp.broadcast_arrays(x, jnp.asarray(other, x.dtype)))
    return jnp.trunc(x / other)


@lowering("pow", promotes=True)
def power(x: Any, exponent: Any) -> Array:
    if isinstance(exponent, jax.Array):  # the slope of x ** 0 is zero, also at zero
        x = jnp.where((x == 0) & (exponent == 0), 1, x)
    is_whole = isinstance(exponent, float) and exponent.is_integer() and abs(exponent) <= 64
    return jnp.power(x, int(exponent) if is_whole else exponent)


@lowering("abs")
def absolute(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return jnp.abs(x)
    return x * jax.lax.stop_gradient(jnp.sign(x))  # JAX's own has the slope 1 at zero


@lowering("i0")
def i0(x: Array) -> Array:
    return special.i0(absolute(x))


@lowering("sign")
def sign(x: Array) -> Array:
    return (x > 0).astype(int) - (x < 0)


@lowering("round", promotes=True)
def round_to(x: Array, decimals: int = 0) -> Array:
    return jnp.round(x, decimals)


@lowering("hypot", promotes=True)
def hypot(x: Array, y: Array) -> Array:
    return jnp.hypot(x, y)


@lowering("copysign", promotes=True)
def copysign(x: Array, other: Any) -> Array:
    return jnp.where(jnp.signbit(other), -absolute(x), absolute(x))


@lowering("fmax", promotes=True)
def fmax(x: Array, y: Array) -> Array:
    return jnp.where((x >= y) | jnp.isnan(y), x, y)


@lowering("fmin", promotes=True)
def fmin(x: Array, y: Array) -> Array:
    return jnp.where((x <= y) | jnp.isnan(y), x, y)


@lowering("polar")
def polar(radius: Array, angle: Array) -> Array:
    return jax.lax.complex(*jnp.broadcast_arrays(radius * jnp.cos(angle), radius * jnp.sin(angle)))


@lowering("digamma", promotes=True)
def digamma(x: Array) -> Array:
    """Below zero, JAX's own has an inexact gradient."""
    is_reflected = (x < 0) & (x != jnp.floor(x))
    below = jnp.where(is_reflected, x, -0.5)
    reflected = special.digamma(1 - below) - jnp.pi / jnp.tan(jnp.pi * below)
    return jnp.where(is_reflected, reflected, jnp.where(x == 0, -1 / x, special.digamma(x)))


@lowering("atan2", promotes=True)
def atan2(y: Array, x: Array) -> Array:
    is_origin = (x == 0) & (y == 0)
    at_origin = jax.lax.stop_gradient(jnp.atan2(y, x))
    return jnp.where(is_origin, at_origin, jnp.atan2(y, jnp.where(is_origin, 1, x)))


@lowering("ldexp", promotes=True)
def ldexp(x: Array, exponent: Array) -> Array:
    return x * 2**exponent


@lowering("where.self", takes_result=True)
def where(condition: Array, x: Any, y: Any, *, result: Any) -> Array:
    return jnp.where(condition, scalar(x, result.dtype), scalar(y, result.dtype))


@lowering("masked_fill")
def masked_fill(x: Array, mask: Array, value: Any) -> Array:
    return jnp.where(mask, scalar(value, x.dtype), x)


@lowering("clamp", "clamp_min", promotes=True)
def clamp(x: Array, low: Any = None, high: Any = None) -> Array:
    for bound, is_beyond in (low, jnp.less), (high, jnp.greater):
        if bound is not None:
            bound = scalar(bound, x.dtype)
            x = jnp.where(is_beyond(x, bound) | jnp.isnan(bound), bound, x)
    return x


@lowering("clamp_max", promotes=True)
def clamp_max(x: Array, high: Any) -> Array:
    return clamp(x, None, high)


@lowering("hardtanh", promotes=True)
def hardtanh(x: Array, low: float, high: float) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@lowering("relu6", promotes=True)
def relu6(x: Array) -> Array:
    return hardtanh(x, 0, 6)


@lowering("hardsigmoid", promotes=True)
@jax.custom_jvp
def hardsigmoid(x: Array) -> Array:
    return relu6(x + 3) / 6


# PyTorch rounds the slope to float32, also in float64.
hardsigmoid.defjvps(lambda dx, _, x: jnp.where(jnp.abs(x) < 3, dx * jnp.float32(1 / 6), 0))


@lowering("hardswish", promotes=True)
def hardswish(x: Array) -> Array:
    return x * relu6(x + 3) / 6


@lowering("leaky_relu", promotes=True)
def leaky_relu(x: Array, slope: float) -> Array:
    return jnp.where(x > 0, x, x * slope)


@lowering("elu", promotes=True)
def elu(x: Array, alpha: float, scale: float = 1, input_scale: float = 1) -> Array:
    below = alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x))
    return scale * jnp.where(x > 0, x, below)


@lowering("celu", promotes=True)
def celu(x: Array, alpha: float) -> Array:
    return elu(x, alpha, 1, 1 / alpha)


@lowering("softplus", promotes=True)
def softplus(x: Array, beta: float, threshold: float) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@lowering("softshrink", promotes=True)
def softshrink(x: Array, width: float) -> Array:
    return jnp.where(x > width, x - width, jnp.where(x < -width, x + width, x * 0))


@lowering("xlogy", promotes=True)
def xlogy(x: Any, y: Any) -> Array:
    return jnp.where(jnp.isnan(y), jnp.nan, x * jnp.log(jnp.where((x == 0) & (y <= 0), 1, y)))
