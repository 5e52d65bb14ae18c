"""Random draws as plain elementwise arithmetic, which XLA fuses into the code around them.

The bits are those of Threefry-2x32 (Salmon et al., 2011), JAX's default generator. ``jax.random``
runs it on the CPU as a loop over whole arrays, five times slower, and its faster Philox generator
does not compile under ``shard_map`` in JAX 0.10.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def threefry(key: jax.Array, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Encrypt the counters ``(x, y)`` with the two words of ``key``."""
    words = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    x = x + words[0]
    y = y + words[1]
    for i in range(20):
        shift = _ROTATIONS[i % 8]
        x = x + y
        y = ((y << shift) | (y >> (32 - shift))) ^ x
        if i % 4 == 3:
            n = i // 4 + 1
            x = x + words[n % 3]
            y = y + words[(n + 1) % 3] + np.uint32(n)
    return x, y


@partial(jax.jit, static_argnums=2)
def gaussian(key: jax.Array, stream: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Standard normal float32 draws. Each ``stream`` of a key is independent of the others."""
    bits, _ = threefry(key, stream, jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape))
    centred = (bits >> 8).astype(jnp.int32) * 2 - (2**24 - 1)  # odd, so never at either end
    return math.sqrt(2) * jax.lax.erf_inv(centred.astype(jnp.float32) * 2.0**-24)


def bernoulli(key: jax.Array, p: Any, shape: tuple[int, ...]) -> jax.Array:
    """The very draws of ``jax.random.bernoulli``, which serves itself for other generators."""
    is_usual = jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    if not is_usual or jnp.result_type(p) != jnp.float32 or math.prod(shape) >= 2**32:
        return jax.random.bernoulli(key, p, shape)
    return _bernoulli(jax.random.key_data(key), p, shape)


@partial(jax.jit, static_argnums=2)
def _bernoulli(key: jax.Array, p: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    counters = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    high, low = threefry(key, jnp.uint32(0), counters)
    return ((high ^ low) >> 9).astype(jnp.int32).astype(jnp.float32) * 2.0**-23 < p
