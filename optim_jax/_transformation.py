"""The one way in which our rules and transforms become Optax transformations."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import optax

# An update of up to 1e4 times this rate is still far too small to overflow a float32 weight.
HIGHEST_RATE = 1e14

# Takes an optimizer's state, and the norms of the gradient and of the weights.
Bound: TypeAlias = Callable[[Any, jax.Array, jax.Array], jax.Array]
# The extra argument with which the step changes the rate: a function from the planned to the real.
AdjustRate: TypeAlias = Callable[[jax.Array], jax.Array] | None


class Transformation(optax.GradientTransformationExtraArgs):
    """One of our own.

    Attributes:
        next_rate: A function from the state to the next update's rate. It is set only if no finite
            gradient can make an update over 1e4 times that rate. The step then watches the rate in
            place of the new weights, which saves it several passes over them.
        largest_update: A number that no element of the next update exceeds in size. While that is
            far from overflow, the step on a CPU updates in place and does not check the result.
    """

    next_rate: Callable[[Any], jax.Array] | None = None
    largest_update: Bound | None = None


def largest_update_of(tx: optax.GradientTransformation) -> Bound | None:
    """The ``largest_update`` of any transformation, if it has one."""
    return getattr(tx, "largest_update", None)


def as_transformation(
    init: optax.TransformInitFn,
    update: Callable[..., tuple[optax.Updates, Any]],
    next_rate: Callable[[Any], jax.Array] | None = None,
    largest_update: Bound | None = None,
) -> Transformation:
    """A transformation of ``update(grads, state, params, adjust_rate)``.

    Like Optax's optimizers, it ignores the extra arguments that are meant for others.
    """

    def lenient(
        grads: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, Any]:
        return update(grads, state, params, extra_args.get("adjust_rate"))

    tx = Transformation(init, lenient)
    tx.next_rate = next_rate
    tx.largest_update = largest_update
    return tx
