"""Adding up the gradients of several batches, each by its number of examples."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax._trees import widen
from optim_jax.optimizers.arithmetic import zeros


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Accumulated:
    """The batches since the last update. It unpacks as ``batches, grads``.

    Attributes:
        batches: Their number.
        grads: Their gradients' sum, weighted by examples with weights whose mean is 1.
        examples: Their examples' total weight. It is -1 in a state from before format 3.
        loss: Their mean loss.
    """

    batches: jax.Array
    grads: optax.Updates
    examples: jax.Array
    loss: jax.Array

    @classmethod
    def empty(cls, params: optax.Params) -> "Accumulated":
        """No batch yet."""
        return cls(jnp.int32(0), zeros(params), jnp.float32(0), jnp.zeros([], float))

    def add(self, grads: optax.Updates, loss: jax.Array, examples: jax.Array) -> "Accumulated":
        """Add one more batch, given its mean gradient, its mean loss and its examples' weight."""
        batches, unknown = self.batches + 1, self.examples < 0
        earlier = jnp.where(unknown, self.batches * examples, self.examples)
        total = earlier + examples

        def over_total(x: jax.Array, times: Any = 1) -> jax.Array:
            return x / jnp.where(times * total == 0, 1, times * total)

        old, new = over_total(batches * earlier, self.batches), over_total(batches * examples)
        summed = jax.tree.map(
            lambda sum_, g: old.astype(sum_.dtype) * sum_ + new.astype(sum_.dtype) * widen(g),
            self.grads,
            grads,
        )
        share = jnp.where(unknown, 1, over_total(examples))
        mean_loss = (1 - share) * self.loss + share * loss.astype(float)
        return Accumulated(batches, summed, total, mean_loss)

    def mean(self) -> optax.Updates:
        """The gradient of all the batches taken as one."""
        return optax.tree.scale(1 / (self.batches + 0.0), self.grads)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.batches, self.grads))
