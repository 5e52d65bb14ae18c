"""Dropout and other random draws.

The graph has no operation that works in place. Their names stand here for the import's check, in
which PyTorch takes its draws from these lowerings.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from optim_jax._trees import wide_dtype
from optim_jax.pytorch.operations.registry import Draws, lowering

Array = jax.Array
_random = partial(lowering, takes_draws=True, takes_result=True)


@lowering("native_dropout", takes_draws=True)
def dropout(x: Array, p: float, training: bool | None = True, *, draws: Draws) -> tuple[Any, Any]:
    if training is False or not p:
        return x, jnp.ones(x.shape, bool)
    is_kept = draws.bernoulli(1 - p, x.shape)
    return jnp.where(is_kept, x * (1 / (1 - p) if p < 1 else 0), 0), is_kept


@_random("bernoulli", "bernoulli_")
def bernoulli(x: Array, p: Any = None, *, draws: Draws, result: Any, **_: Any) -> Array:
    return draws.bernoulli(x if p is None else p, result.shape)


def _drawn(distribution: Callable[..., Array], draws: Draws, result: Any) -> Array:
    return distribution(draws.key, result.shape, wide_dtype(result.dtype))


@_random("rand", "rand_like")
def rand(*_: Any, draws: Draws, result: Any, **__: Any) -> Array:
    return jax.random.uniform(draws.key, result.shape, result.dtype)


@_random("uniform", "uniform_")
def uniform(_: Array, low: float, high: float, *, draws: Draws, result: Any, **__: Any) -> Array:
    return low + (high - low) * _drawn(jax.random.uniform, draws, result)


@_random("randn", "randn_like")
def randn(*_: Any, draws: Draws, result: Any, **__: Any) -> Array:
    return _drawn(jax.random.normal, draws, result)


@_random("normal")
def normal(mean: Any, deviation: Any, *_: Any, **options: Any) -> Array:
    return jax.lax.stop_gradient(mean + deviation * randn(**options))


@_random("normal_functional", "normal_")
def normal_like(_: Array, mean: float, deviation: float, **options: Any) -> Array:
    return normal(mean, deviation, **options)


@_random("exponential", "exponential_")
def exponential(_: Array, rate: float, *, draws: Draws, result: Any, **__: Any) -> Array:
    tiny = jnp.finfo(result.dtype).tiny  # Gumbel noise is its logarithm
    return jnp.maximum(_drawn(jax.random.exponential, draws, result) / rate, tiny)


@_random("randint", "randint_like")
def randint(*args: Any, draws: Draws, result: Any, **_: Any) -> Array:
    *low, high = (x for x in args if isinstance(x, int))
    return jax.random.randint(draws.key, result.shape, sum(low), high)


@_random("randperm")
def randperm(count: int, *, draws: Draws, **_: Any) -> Array:
    return jax.random.permutation(draws.key, count)


@_random("multinomial")
def multinomial(odds: Array, count: int, replaces: bool, *, draws: Draws, **_: Any) -> Array:
    shape = (count, *odds.shape[:-1])
    chosen = jax.random.categorical(draws.key, jnp.log(odds), shape=shape, replace=replaces)
    return jnp.moveaxis(chosen, 0, -1)


@lowering("rrelu_with_noise_functional", "rrelu_with_noise", takes_draws=True)
def rrelu(
    x: Array, _: Array, low: float, high: float, training: bool, *__: Any, draws: Draws
) -> tuple[Array, Array]:
    middle = (low + high) / 2
    slope = jax.random.uniform(draws.key, x.shape, x.dtype, low, high) if training else middle
    slopes = jnp.where(x > 0, 1, slope).astype(x.dtype)
    return x * slopes, slopes
