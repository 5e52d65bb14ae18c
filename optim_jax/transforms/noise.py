"""Gaussian gradient noise that fades with the epoch."""

import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax import _checks
from optim_jax._sharding import automatically
from optim_jax._trees import PyTree, Scalar, widen
from optim_jax.layers.random import gaussian

_GENERATOR = "threefry2x32"


class GradientNoiseState(NamedTuple):
    """State of :func:`add_gradient_noise`. ``key`` is raw key data, which any format can store."""

    count: jax.Array  # type: ignore[assignment]
    key: jax.Array


def add_gradient_noise(
    scale: Scalar,
    *,
    steps_per_epoch: int | None = None,
    seed: int | jax.Array = 0,
    axis_name: str = "workers",
) -> optax.GradientTransformationExtraArgs:
    """Add Gaussian noise with standard deviation ``scale / sqrt(epoch)``, epochs counted from 1.

    The epoch comes from ``steps_per_epoch`` if that is given, or else from
    ``update(..., epoch=)``, which ``make_train_step`` passes. With neither, it stays 1. Put the
    noise before the optimizer, so that the learning rate scales it. ``seed`` may be a JAX key.
    Under the axis ``axis_name``, each worker draws its own noise.

    Args:
        scale: The standard deviation in the first epoch.
        steps_per_epoch: The length of an epoch, if the transformation is to count epochs itself.
        seed: A number or a JAX key.
        axis_name: The name of the worker axis.

    >>> tx, g = add_gradient_noise(3.0), jnp.zeros(100_000)
    >>> noisy, _ = tx.update(g, tx.init(g), epoch=9)
    >>> round(float(noisy.std()), 1)
    1.0
    """
    _checks.non_negative(scale=scale)
    if steps_per_epoch is not None:
        _checks.counting(steps_per_epoch=steps_per_epoch)

    def init(params: optax.Params) -> GradientNoiseState:
        key = as_key(key_data(seed))
        with contextlib.suppress(NameError):  # there is no such axis
            key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
        return GradientNoiseState(jnp.zeros([], jnp.int32), jax.random.key_data(key))

    def update(
        grads: optax.Updates,
        state: GradientNoiseState,
        params: optax.Params | None = None,
        *,
        epoch: int | jax.Array = 1,
        **extra_args: Any,
    ) -> tuple[optax.Updates, GradientNoiseState]:
        if steps_per_epoch is not None:
            epoch = state.count // steps_per_epoch + 1
        _checks.positive(epoch=epoch)
        key = jax.random.fold_in(as_key(state.key), state.count)
        noisy = add_noise(grads, key, scale, epoch)
        return noisy, GradientNoiseState(optax.safe_increment(state.count), state.key)

    return optax.GradientTransformationExtraArgs(init, update)


def share_noise(tree: PyTree, axis_name: str) -> PyTree:
    """Give all workers the same draws, for a new state of which they must hold equal copies."""
    return _with_keys(tree, partial(automatically, partial(jax.lax.pmin, axis_name=axis_name)))


def own_noise(tree: PyTree, worker: int) -> PyTree:
    """Give a worker its own draws, for a new state that was made without the worker axis."""
    return _with_keys(tree, lambda x: jax.random.key_data(jax.random.fold_in(as_key(x), worker)))


def _with_keys(tree: PyTree, change: Callable[[jax.Array], jax.Array]) -> PyTree:
    def is_noise(node: Any) -> bool:
        return isinstance(node, GradientNoiseState)

    return jax.tree.map(
        lambda x: x._replace(key=change(x.key)) if is_noise(x) else x, tree, is_leaf=is_noise
    )


def key_data(seed: int | jax.Array) -> jax.Array:
    """Raw data for :func:`as_key`, from an integer or a JAX key of any kind."""
    is_key = isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    if is_key or jnp.ndim(seed) == 1:
        seed = jax.random.bits(seed, dtype=jnp.uint32)
    return jax.random.key_data(jax.random.key(seed, impl=_GENERATOR))


def as_key(data: jax.Array) -> jax.Array:
    """The typed key for the result of :func:`key_data`."""
    return jax.random.wrap_key_data(data, impl=_GENERATOR)


def add_noise(
    grads: optax.Updates, key: jax.Array, scale: Scalar, epoch: int | jax.Array
) -> optax.Updates:
    """``grads`` plus noise with standard deviation ``scale / sqrt(epoch)``."""
    if _checks.is_off(scale):
        return grads
    deviation = jnp.asarray(scale, float) / jnp.sqrt(jnp.asarray(epoch, float))

    streams = map(np.uint32, itertools.count())

    def leaf(g: jax.Array) -> jax.Array:
        wide = widen(g)
        noise = gaussian(jax.random.key_data(key), next(streams), wide.shape)
        if jnp.iscomplexobj(wide):
            other = gaussian(jax.random.key_data(key), next(streams), wide.shape)
            noise = jax.lax.complex(noise, other) * 0.5**0.5
        scaled = deviation.astype(wide.dtype) * noise.astype(wide.dtype)
        return (wide + scaled).astype(jnp.result_type(g))

    return jax.tree.map(leaf, grads)
