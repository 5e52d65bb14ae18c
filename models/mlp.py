"""A multilayer perceptron."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from optim_jax import _checks
from optim_jax.models.layers import linear, on_any_axes


class MLP(nnx.Module):
    """A multilayer perceptron has linear layers with an activation between them.

    The last layer has no activation.

    Args:
        sizes: The widths of the layers, from input to output.
        activation: The function between layers.
        dropout: The share of the hidden units that training drops.
        rngs: The source of the initial weights and of dropout.

    >>> MLP([4, 16, 3], rngs=nnx.Rngs(0))(jnp.ones((8, 4))).shape
    (8, 3)
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        activation: Callable[[jax.Array], jax.Array] = jnp.tanh,
        dropout: float = 0.0,
        rngs: nnx.Rngs,
    ) -> None:
        _checks.counting(sizes=sizes)
        _checks.below_one(dropout=dropout)
        if len(sizes) < 2:
            raise ValueError(f"sizes needs at least an input and an output width, got {sizes!r}")
        self.layers = nnx.List(linear(a, b, rngs) for a, b in itertools.pairwise(sizes))
        self.activation = activation
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)

    @on_any_axes
    def __call__(self, x: jax.Array) -> jax.Array:
        *hidden, last = self.layers
        for layer in hidden:
            x = self.dropout(self.activation(layer(x)))
        return last(x)
