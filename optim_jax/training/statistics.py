"""Measuring batch statistics afresh, as ``torch.optim.swa_utils.update_bn`` does."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax._trees import PyTree, leaf_names, variable_name, widen

_NAMES = ("mean", "var", "running_mean", "running_var")
_LARGE = 2.0**12  # a power of two, so that multiplying by it rounds nothing
_TOLERANCE = 1e-3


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
        values, fits = {}, {}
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
