from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax


def rosenbrock(w):
    return jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)


def step(tx, loss, params, state, **extra_args):
    value, grad = jax.value_and_grad(loss)(params)
    updates, state = tx.update(
        grad, state, params, value=value, grad=grad, value_fn=loss, **extra_args
    )
    return optax.apply_updates(params, updates), state


def run(tx, loss, params, calls=1):
    """The parameters and the state after some updates."""
    one, state = jax.jit(partial(step, tx, loss)), tx.init(params)
    for _ in range(calls):
        params, state = one(params, state)
    return params, state


def two_loop(steps, grad_changes, grad):
    """The textbook direction, in the precision of its NumPy arguments."""
    q, weights = -grad, []
    for s, y in zip(steps[::-1], grad_changes[::-1], strict=True):
        weights.append(s @ q / (s @ y))
        q = q - weights[-1] * y
    if len(steps):
        q = q * (steps[-1] @ grad_changes[-1] / np.sum(grad_changes[-1] ** 2))
    for s, y, weight in zip(steps, grad_changes, weights[::-1], strict=True):
        q = q + (weight - y @ q / (s @ y)) * s
    return q
