"""From a batch's gradient to new weights: penalties, noise, clipping, optimizer."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar, find, spread
from optim_jax.training.lazy import Select
from optim_jax.transforms.clipping import Norm, clip
from optim_jax.transforms.noise import GradientNoiseState, add_noise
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
        frozen = spread("frozen", _as_prefix(self.frozen), params, False)
        frozen = jax.tree.map(
            lambda fixed, w: bool(fixed) or not jnp.issubdtype(jnp.result_type(w), jnp.inexact),
            frozen,
            params,
        )
        if all(jax.tree.leaves(frozen)):
            raise ValueError("nothing is left to train: every parameter is frozen or an integer")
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

    def penalty(self, params: optax.Params) -> jax.Array:
        return penalty(self.l1, self.l2, params)

    def perturb(
        self, grads: optax.Updates, params: optax.Params, key: jax.Array, epoch: jax.Array
    ) -> optax.Updates:
        """Add the penalties' gradients, then the noise."""
        for tx in (add_l1(self.l1), add_l2(self.l2)):
            grads, _ = tx.update(grads, optax.EmptyState(), params)
        return add_noise(grads, key, self.noise, epoch)

    def descend(
        self,
        grads: optax.Updates,
        norm: Norm,
        opt_state: optax.OptState,
        params: optax.Params,
        *,
        value: jax.Array,
        value_fn: Callable[[optax.Params], jax.Array],
        epoch: jax.Array,
    ) -> tuple[optax.Params, optax.OptState]:
        """Clip, then take the optimizer's step."""
        if self.clip_norm is not None:
            grads = clip(grads, norm, self.clip_norm)
        # Optax's line searches refuse arguments that they do not know.
        anneals = find(opt_state, lambda node: isinstance(node, GradientNoiseState))
        extra = {"epoch": epoch} if anneals else {}
        updates, new_state = optax.with_extra_args_support(self.optimizer).update(
            grads, opt_state, params, value=value, grad=grads, value_fn=value_fn, **extra
        )
        return optax.apply_updates(params, updates), new_state


def _as_prefix(frozen: PyTree) -> PyTree:
    """Turn paths such as ``["embed", "conv/bias"]`` into a pytree prefix of flags."""
    paths = [frozen] if isinstance(frozen, str) else frozen
    if not isinstance(paths, list | tuple | set) or not all(isinstance(p, str) for p in paths):
        return frozen
    prefix: dict[str, PyTree] = {}
    for path in sorted(paths, key=len, reverse=True):  # a module outranks its own parts
        *modules, last = path.split("/")
        node = prefix
        for module in modules:
            node = node.setdefault(module, {})
        node[last] = True
    return prefix
