"""Computing a function again in the backward pass, in place of keeping what it computed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from optim_jax._branches import apart
from optim_jax.layers.forms import by_device

F = TypeVar("F", bound=Callable[..., Any])


def remat(fn: F) -> F:
    """As ``jax.checkpoint``, which on a CPU saves no memory unless it stands in a loop.

    Args:
        fn: A function of arrays and trees of them, such as one block of a network.

    Returns:
        The same function. Its backward pass keeps only the arguments, and computes the rest again.

    >>> float(jax.grad(remat(lambda x: x**3))(2.0))
    12.0
    """

    @functools.wraps(fn)
    def again(*args: Any) -> Any:
        once = jax.checkpoint(lambda *args: fn(*args))  # JAX traces a function that it knows once
        return by_device(once, *args, cpu=lambda *args: apart(once, *args))

    return again  # type: ignore[return-value]
