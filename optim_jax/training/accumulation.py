"""Adding up the gradients of several batches, each by its number of examples."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax._sharding import zeros_like
from optim_jax._trees import widen
from optim_jax.optimizers.arithmetic import zeros


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Accumulated:
    """The batches since the last update.

    Attributes:
        batches: Their number.
        grads: Their gradients' sum, weighted by examples with weights whose mean is 1.
        examples: Their examples' total weight. It is -1 in a state from before format 3.
        loss: Their mean loss.
        run_batches: The number of batches in the whole run, skipped ones included.
    """

    batches: jax.Array
    grads: optax.Updates
    examples: jax.Array
    loss: jax.Array
    run_batches: jax.Array

    @classmethod
    def empty(cls, params: optax.Params, run_batches: jax.Array) -> "Accumulated":
        """No batch waits."""
        return cls(jnp.int32(0), zeros(params), jnp.float32(0), jnp.zeros([], float), run_batches)

    def cleared(self, flag: Any) -> "Accumulated":
        """The same, but if ``flag`` holds with no batch waiting."""
        empty = jax.tree.map(lambda x: jnp.where(flag, zeros_like(x), x), self)
        return dataclasses.replace(empty, run_batches=self.run_batches)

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
        return Accumulated(batches, summed, total, mean_loss, self.run_batches)

    def mean(self) -> optax.Updates:
        """The gradient of all the batches taken as one."""
        return optax.tree.scale(1 / (jnp.maximum(self.batches, 1) + 0.0), self.grads)
