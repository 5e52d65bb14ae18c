"""From a batch's gradient to new weights: penalties, noise, clipping, optimizer."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar, as_prefix, spread
from optim_jax.errors import OptionError
from optim_jax.training.lazy import Select
from optim_jax.transforms.clipping import Norm, clip
from optim_jax.transforms.noise import add_noise
from optim_jax.transforms.penalties import add_l1, add_l2, penalty


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """``make_train_step`` documents the fields. Frozen weights are None in its trees."""

    optimizer: optax.GradientTransformation
    l1: PyTree
    l2: PyTree
    noise: Scalar
    clip_norm: Scalar | None
    frozen: PyTree
    lazy: Mapping[str, Select]
    eval_params: Callable[[optax.OptState, optax.Params], optax.Params]

    def __post_init__(self) -> None:
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(
                f"optimizer must have init and update, as adam() has: {self.optimizer!r}"
            )
        for name in ("l1", "l2"):
            for c in jax.tree.leaves(getattr(self, name)):
                _checks.non_negative(**{name: c})
        _checks.non_negative(noise=self.noise)
        if self.clip_norm is not None:
            _checks.positive(clip_norm=self.clip_norm)

    def bind(self, params: optax.Params) -> "Pipeline":
        """The same settings, spelled out for each leaf of ``params``."""
        frozen = spread("frozen", as_prefix(self.frozen), params, False)
        frozen = jax.tree.map(
            lambda fixed, w: bool(fixed) or not jnp.issubdtype(jnp.result_type(w), jnp.inexact),
            frozen,
            params,
        )
        if all(jax.tree.leaves(frozen)):
            raise OptionError("nothing is left to train: every parameter is frozen or an integer")
        bound = dataclasses.replace(self, frozen=frozen)
        l1, l2 = (bound.trainable(spread(n, getattr(self, n), params, 0)) for n in ("l1", "l2"))
        return dataclasses.replace(bound, l1=l1, l2=l2)

    def trainable(self, params: optax.Params) -> optax.Params:
        """``params`` with None in the place of each frozen leaf."""
        return jax.tree.map(lambda fixed, w: None if fixed else w, self.frozen, params)

    def with_frozen(self, params: optax.Params, trainable: optax.Params) -> optax.Params:
        """``trainable`` with its holes filled from ``params``."""
        return jax.tree.map(
            lambda fixed, old, new: old if fixed else new, self.frozen, params, trainable
        )

    def weights_to_evaluate(self, opt_state: optax.OptState, params: optax.Params) -> optax.Params:
        bound = self.bind(params)
        return bound.with_frozen(params, self.eval_params(opt_state, bound.trainable(params)))

    def penalty(self, params: optax.Params) -> jax.Array:
        return penalty(self.l1, self.l2, params)

    def perturb(
        self, grads: optax.Updates, params: optax.Params, key: jax.Array, epoch: jax.Array
    ) -> optax.Updates:
        """Add the penalties' gradients, then the noise."""
        for tx in (add_l1(self.l1), add_l2(self.l2)):
            grads, _ = tx.update(grads, optax.EmptyState(), params)
        return add_noise(grads, key, self.noise, epoch)

    def clipped(self, grads: optax.Updates, norm: Norm) -> optax.Updates:
        return grads if self.clip_norm is None else clip(grads, norm, self.clip_norm)
