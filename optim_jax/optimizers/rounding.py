"""Stochastic rounding, with which a change that is too small to store still counts on average."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax._trees import widen
from optim_jax.optimizers.arithmetic import zero_count
from optim_jax.specs import AdjustRate, as_transformation


class RoundingState(NamedTuple):
    """State of :func:`round_stochastically`. The noise is drawn from the number of ``steps``."""

    steps: jax.Array


def round_stochastically() -> optax.GradientTransformation:
    """Keep small updates of weights in bfloat16 or float16 from being rounded away.

    In bfloat16, adding 0.001 to 1 gives 1. After this transformation it gives the next larger
    number about one time in eight, which is right on average. Put it last in a chain, after the
    optimizer. :func:`adamw`, :func:`muon`, :func:`normuon` and :func:`soap` have it built in.
    The updates of wider weights pass unchanged.

    >>> tx, w = round_stochastically(), jnp.ones(10_000, jnp.bfloat16)
    >>> updates, _ = tx.update(w / 1000, tx.init(w), w)
    >>> round(float(optax.apply_updates(w, updates).mean(dtype="f4")), 3)
    1.001
    """

    def update(
        updates: optax.Updates, state: RoundingState, params: optax.Params, _: AdjustRate
    ) -> tuple[optax.Updates, RoundingState]:
        if params is None:
            raise ValueError("rounding needs the parameters: call update(updates, state, params)")
        return round_updates(updates, params, state.steps), RoundingState(state.steps + 1)

    return as_transformation(lambda _: RoundingState(zero_count()), update)


def round_updates(updates: optax.Updates, params: optax.Params, step: jax.Array) -> optax.Updates:
    """Lead each weight of 16 bits to one of the two numbers that lie around its exact new value."""

    def leaf(number: int, u: jax.Array, w: jax.Array) -> jax.Array:
        dtype = jnp.result_type(w)
        if dtype not in (jnp.bfloat16, jnp.float16):
            return u
        old = widen(w)
        exact = old + jnp.asarray(u).astype(old.dtype)
        dropped = jnp.uint32(2 ** (jnp.finfo(old.dtype).nmant - jnp.finfo(dtype).nmant) - 1)
        noise = random_bits(old.shape, step, number, stream=0) & dropped
        new = ((exact.view(jnp.uint32) + noise) & ~dropped).view(old.dtype)
        return (jnp.where(jnp.isfinite(exact), new, exact) - old).astype(jnp.result_type(u))

    return jax.tree.map(leaf, _numbered(updates), updates, params)


def _numbered(tree: optax.Params) -> optax.Params:
    """A tree in which each leaf is its own position."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, range(len(leaves)))


def random_bits(shape: tuple[int, ...], step: jax.Array, leaf: int, stream: int) -> jax.Array:
    """32 bits for each element: a hash of its place, its ``leaf``, the ``step`` and the ``stream``.

    It costs a few operations where JAX's generator costs a hundred, needs no key in the state, and
    is the same under any sharding.
    """
    seed = _mix(_mix(step.astype(jnp.uint32)) + jnp.uint32(leaf * 4 + stream))
    index = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape):
        index = index * jnp.uint32(length) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return _mix(index + seed)


def _mix(x: jax.Array) -> jax.Array:
    """The last stage of MurmurHash3, in which each bit of the input changes half of the output."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
