"""Attention in 16 bits with cuDNN's fused kernel, which JAX uses only when it is asked to."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from optim_jax._sharding import mesh_of

# Takes the query, key, value and bias, each with an axis of rows and one of heads first.
Attend: TypeAlias = Callable[..., jax.Array]

# Mixed precision narrows only products, and says here to which type, since this kernel has none.
compute_dtype = jax.make_user_context(None)

_HIDDEN = {"bfloat16": -(2.0**41), "float16": -(2.0**14)}  # a bias that hides a key
_LEAST_CAPABILITY = 8.0


def kernel_for(plain: Attend, *operands: Any, is_causal: bool, scale: float) -> Attend | None:
    """What ``plain`` computes, by cuDNN, or None if that cannot take these operands here."""
    query, key, _, _ = operands
    dtype = jnp.dtype(compute_dtype.value or query.dtype)
    if dtype.name not in _HIDDEN or query.dtype == jnp.float64 or mesh_of(operands) is not None:
        return None
    cards = (x for x in jax.local_devices() if hasattr(x, "compute_capability"))
    if any(float(card.compute_capability) < _LEAST_CAPABILITY for card in cards):
        return None
    if is_causal and query.shape[2] != key.shape[2]:
        return None
    fused = partial(_fused, dtype=dtype, is_causal=is_causal, scale=scale)
    try:  # JAX knows whether cuDNN is installed, and which sizes it takes on this card
        jax.eval_shape(partial(_gradients, fused), query, *operands)
    except (NotImplementedError, RuntimeError, TypeError, ValueError):
        return None
    return _differentiable(fused, plain)


def _fused(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    *,
    dtype: jnp.dtype,
    is_causal: bool,
    scale: float,
) -> jax.Array:
    sees_any = None
    if bias is not None:
        bias = jnp.broadcast_to(bias, (*bias.shape[:2], query.shape[2], key.shape[2]))
        seen = bias > -jnp.inf
        sees_any = (jnp.tril(seen) if is_causal else seen).any(-1, keepdims=True)
        bias = jnp.maximum(jax.lax.stop_gradient(bias), _HIDDEN[dtype.name]).astype(dtype)
    q, k, v = (x.swapaxes(1, 2).astype(dtype) for x in (query, key, value))
    y = jax.nn.dot_product_attention(
        q, k, v, bias, scale=scale, is_causal=is_causal, implementation="cudnn"
    )
    y = y.swapaxes(1, 2).astype(query.dtype)
    return y if sees_any is None else jnp.where(sees_any, y, 0)


def _gradients(fn: Attend, gradient: jax.Array, *operands: Any) -> tuple[Any, ...]:
    return jax.vjp(fn, *operands)[1](gradient)


def _differentiable(fused: Attend, plain: Attend) -> Attend:
    """cuDNN has no second derivatives, nor always one for the bias. ``plain`` supplies these.

    The backward pass names the forward pass again, and XLA merges the two.
    """

    forward = _with_derivative_of(plain, _by_rows(lambda *operands: jax.vjp(fused, *operands)[0]))
    backward = _with_derivative_of(
        lambda *arguments: _gradients(plain, *arguments)[:3],
        _by_rows(lambda *arguments: _gradients(fused, *arguments)[:3]),
    )

    def gradients(operands: tuple[Any, ...], gradient: jax.Array) -> tuple[Any, ...]:
        return *backward(gradient, *operands), _gradients(plain, gradient, *operands)[3]

    attend = jax.custom_vjp(lambda *operands: _by_rows(fused)(*operands))
    attend.defvjp(lambda *operands: (forward(*operands), operands), gradients)
    return attend


def _by_rows(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Have ``vmap`` merge its axis with the rows. JAX's own rule fails on a broadcast bias."""
    mapped = jax.custom_batching.custom_vmap(lambda *arrays: fn(*arrays))

    @mapped.def_vmap
    def rule(size: int, is_mapped: Any, *arrays: Any) -> tuple[Any, Any]:
        rows = arrays[0].shape[-4]

        def merged(x: jax.Array) -> jax.Array:
            return jnp.broadcast_to(x, (size, rows, *x.shape[-3:])).reshape(-1, *x.shape[-3:])

        results = mapped(*jax.tree.map(merged, arrays))
        results = jax.tree.map(lambda x: x.reshape(size, rows, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return lambda *arrays: mapped(*arrays)


def _with_derivative_of(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    fn = jax.custom_jvp(fast)
    fn.defjvp(lambda primals, tangents: (fn(*primals), jax.jvp(plain, primals, tangents)[1]))
    return fn
