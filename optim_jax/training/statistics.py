"""Measuring batch statistics afresh, as ``torch.optim.swa_utils.update_bn`` does."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import optax

from optim_jax._trees import PyTree, leaf_names, variable_name, widen

_LARGE = 2.0**12  # a power of two, so that multiplying by it rounds nothing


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
    leaves = [leaf for _, leaf in paths]
    names = (variable_name(path).rpartition("/")[2] for path, _ in paths)
    if not (places := [i for i, name in enumerate(names) if name in ("mean", "var")]):
        raise ValueError(f"the model state has no mean or var, but {leaf_names(model_state)}")

    def with_statistics(values: list[jax.Array]) -> PyTree:
        new = dict(zip(places, values, strict=True))
        return jax.tree.unflatten(
            structure,
            [jnp.asarray(new.get(i, x), jnp.result_type(x)) for i, x in enumerate(leaves)],
        )

    @jax.jit
    def of_batch(params: optax.Params, x: PyTree, number: int) -> list[jax.Array]:
        # A layer stores momentum * old + (1 - momentum) * new, so two calls reveal both unknowns.
        def stored(old: float) -> list[jax.Array]:
            start = with_statistics([jnp.full_like(leaves[i], old) for i in places])
            after = jax.tree.leaves(forward(params, x, start, number))
            return [widen(after[i]) for i in places]

        shares = stored(0.0)
        momenta = optax.tree.scale(1 / _LARGE, optax.tree.sub(stored(_LARGE), shares))
        pairs = zip(places, shares, momenta, strict=True)
        return [jnp.where(m == 1, leaves[i], share / (1 - m)) for i, share, m in pairs]

    total, count = None, 0
    for count, x in enumerate(inputs, 1):
        own = of_batch(params, x, count)
        total = own if total is None else optax.tree.add(total, own)
    if total is None:
        raise ValueError("there are no batches to measure the statistics on")
    return with_statistics(optax.tree.scale(1 / count, total))
