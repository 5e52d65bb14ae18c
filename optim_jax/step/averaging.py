"""Averages of the weights and their batch statistics, as in ``torch.optim.swa_utils``."""

import abc
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._sharding import zeros_like
from optim_jax._trees import PyTree, leaf_names, variable_name, widen
from optim_jax.errors import OptionError
from optim_jax.optimizers.arithmetic import zero_count, zeros
from optim_jax.optimizers.states import map_weights

_NAMES = ("mean", "var", "running_mean", "running_var")
_LARGE = 2.0**12  # a power of two, so that multiplying by it rounds nothing
_TOLERANCE = 1e-3


class Averaged(NamedTuple):
    """The average of so many ``models``: its weights, and the model state that goes with them."""

    models: jax.Array
    weights: optax.Params
    statistics: PyTree

    @classmethod
    def empty(cls, params: optax.Params, model_state: PyTree) -> "Averaged":
        return cls(zero_count(), zeros(params), jax.tree.map(zeros_like, model_state))

    def eval_params(self, params: optax.Params) -> optax.Params:
        """The average, or ``params`` until it has begun."""
        return map_weights(lambda w, x: jnp.where(self.models > 0, x, w), params, self.weights)

    def eval_model_state(self, model_state: PyTree) -> PyTree:
        """The same for the model state."""
        return optax.tree.where(self.models > 0, self.statistics, model_state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Average(abc.ABC):
    """When the weights are taken into an average. A subclass says with what share."""

    start: int = 0
    every: int | None = None
    use_buffers: bool = False

    def __post_init__(self) -> None:
        _checks.counting(every=_checks.optional(self.every))
        if not isinstance(self.start, int) or self.start < 0:
            raise OptionError(f"start must be a whole number of steps, got {self.start!r}")

    @abc.abstractmethod
    def gain(self, models: jax.Array) -> Any:
        """The share of a model that joins ``models`` others."""

    def is_due(self, step: jax.Array, has_updated: jax.Array) -> jax.Array:
        """Whether to take the weights after this ``step``, counted from 1."""
        on_turn = has_updated if self.every is None else (step - self.start) % self.every == 0
        return on_turn & (step > self.start)

    def add(self, old: Averaged, params: optax.Params, model_state: PyTree, due: Any) -> Averaged:
        """Take one more model into the average, if that is ``due``."""
        gain = jnp.where(old.models == 0, 1, self.gain(old.models))

        def mix(mean: jax.Array, x: jax.Array) -> jax.Array:
            if not jnp.issubdtype(mean.dtype, jnp.inexact):
                return x
            wide = widen(mean)
            return (wide + gain.astype(wide.dtype) * (widen(x) - wide)).astype(mean.dtype)

        if self.use_buffers:
            model_state = jax.tree.map(mix, old.statistics, model_state)
        new = Averaged(old.models + 1, jax.tree.map(mix, old.weights, params), model_state)
        return optax.tree.where(due, new, old)


@dataclasses.dataclass(frozen=True)
class EMA(Average):
    """An exponential moving average of the weights, for ``make_train_step(average=...)``.

    It starts as a copy of the weights, and then follows ``a = decay * a + (1 - decay) * w``.

    Attributes:
        decay: The share of the average that is kept each time.
        start: The number of steps before the averaging begins.
        every: The steps between two of the weights that are averaged. None takes every update's.
        use_buffers: Whether to average the model state too, and not only to copy it.
    """

    decay: float = 0.999

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.up_to_one(decay=self.decay)

    def gain(self, models: jax.Array) -> Any:
        """The share of a model that joins ``models`` others: ``1 - decay``."""
        return jnp.asarray(1 - self.decay, float)


@dataclasses.dataclass(frozen=True)
class SWA(Average):
    """The plain mean of the weights (Izmailov et al., 2018), for ``make_train_step(average=...)``.

    To average the ends of the epochs after the fifth, with ``n`` updates in each, give
    ``SWA(start=5 * n, every=n)``.

    Attributes:
        start: The number of steps before the averaging begins.
        every: The steps between two of the weights that are averaged. None takes every update's.
        use_buffers: Whether to average the model state too, and not only to copy it.
    """

    def gain(self, models: jax.Array) -> Any:
        """The share of a model that joins ``models`` others: ``1 / (models + 1)``."""
        return 1 / (models.astype(float) + 1)


def batch_statistics(
    forward: Callable[..., PyTree],
    params: optax.Params,
    model_state: PyTree,
    inputs: Iterable[PyTree],
) -> PyTree:
    """``model_state`` with each ``mean`` and ``var`` set to its mean over the batches.

    ``forward(params, inputs, model_state, number)`` gives the model state after a training pass.
    """
    paths, structure = jax.tree.flatten_with_path(model_state)
    leaves = [jnp.asarray(leaf) for _, leaf in paths]
    names = [variable_name(path) for path, _ in paths]
    places = [i for i, name in enumerate(names) if re.split("[./]", name)[-1] in _NAMES]
    if not places:
        raise ValueError(f"the model state has no mean or var, but {leaf_names(model_state)}")

    def with_statistics(new: Mapping[int, jax.Array]) -> PyTree:
        return jax.tree.unflatten(structure, [new.get(i, x) for i, x in enumerate(leaves)])

    def stored(params: optax.Params, x: PyTree, number: int, old: Any) -> dict[int, jax.Array]:
        """What a pass makes of these ``old`` statistics."""
        start = {i: jnp.full_like(widen(leaves[i]), value) for i, value in old.items()}
        after = jax.tree.leaves(forward(params, x, with_statistics(start), number))
        return {i: after[i] for i in old}

    @jax.jit
    def moves(params: optax.Params, x: PyTree) -> dict[int, jax.Array]:
        after = stored(params, x, 1, dict.fromkeys(places, _LARGE))
        return {i: (value != _LARGE).any() for i, value in after.items()}

    @jax.jit
    def of_batch(params: optax.Params, x: PyTree, number: int) -> tuple[Any, Any]:
        # A layer stores momentum * old + (1 - momentum) * new, so two calls reveal both unknowns.
        # The third shows whether it does.
        shares, high, middle = (
            stored(params, x, number, dict.fromkeys(moving, old)) for old in (0, _LARGE, 1)
        )
        values = {}
        fits = {}
        for i, share in shares.items():
            momentum = (high[i] - share) / _LARGE
            values[i] = jnp.where(momentum == 1, leaves[i], share / (1 - momentum))
            error = jnp.abs(middle[i] - share - momentum)
            fits[i] = ~(error > _TOLERANCE * (1 + jnp.abs(share))).any()
        return values, fits

    batches = iter(inputs)
    first = list(itertools.islice(batches, 1))
    if not first:
        raise ValueError("there are no batches to measure the statistics on")
    # A frozen layer normalizes by its statistics, so the layers after it need the real ones.
    moving = [i for i, flag in moves(params, first[0]).items() if flag]
    total, fits = of_batch(params, first[0], 1)
    if others := [names[i] for i, flag in fits.items() if not flag]:
        raise ValueError(f"{others[0]} is no moving average of each batch's own statistic")
    count = 1
    for count, x in enumerate(batches, 2):
        total = optax.tree.add(total, of_batch(params, x, count)[0])
    return with_statistics({i: (x / count).astype(leaves[i].dtype) for i, x in total.items()})
