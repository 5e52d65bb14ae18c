"""What a conversion returns, with the transformation whose ``init`` gives the converted state."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._patterns import listing, with_frozen
from optim_jax._sharding import like
from optim_jax._trees import PyTree, find, path_name
from optim_jax.pytorch.rules import is_listening
from optim_jax.specs import Transformation, largest_update_of


@dataclasses.dataclass(frozen=True, eq=False)
class Imported:
    """What :func:`from_torch` returns.

    Attributes:
        params: The weights.
        opt_state: The state of ``tx``, or None without an optimizer.
        model_state: The running statistics and other buffers.
        step: The number of updates so far, or None if neither side knows it.
        tx: The optimizer here, whether given or built, with an ``init`` that gives ``opt_state``.
    """

    params: optax.Params
    opt_state: optax.OptState
    model_state: PyTree
    step: int | None
    tx: Any


class Exported(NamedTuple):
    """What :func:`to_torch` returns, each for a ``load_state_dict``.

    Attributes:
        model: The model's ``state_dict``.
        optimizer: The optimizer's, or a list of them if a list was given.
        scheduler: The same for the scheduler.
    """

    model: dict[str, Any]
    optimizer: Any = None
    scheduler: Any = None


class Start(NamedTuple):
    """Where a converted run goes on.

    Attributes:
        opt_state: The optimizer's state.
        model_state: The running statistics and other buffers.
        step: The number of updates so far, if it is known.
    """

    opt_state: optax.OptState
    model_state: PyTree
    step: int | None


class Continued(optax.GradientTransformationExtraArgs):
    """An optimizer that goes on from ``imported``. It has the attributes of the one that it wraps.

    Attributes:
        imported: The converted state. Compiled code passes its ``opt_state`` to :meth:`init_from`
            as an argument, since ``init`` would make it a constant of the program.
        inner: The optimizer that it wraps, whose ``init`` starts afresh.
    """

    imported: Start
    inner: optax.GradientTransformation

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def init_from(self, opt_state: optax.OptState, params: optax.Params) -> optax.OptState:
        """A copy of ``opt_state``, placed as ``params`` are, less the weights that they lack."""
        fresh = self.inner.init(params)
        if is_listening():
            return fresh
        kept = {path_name(path): x for path, x in jax.tree.leaves_with_path(opt_state)}
        wanted = {path_name(path): x for path, x in jax.tree.leaves_with_path(fresh)}
        odd = [k for k, x in wanted.items() if k not in kept or jnp.shape(kept[k]) != jnp.shape(x)]
        if odd:
            raise ValueError(
                f"the converted run has no state that fits {listing(odd)}. Give run.tx the weights "
                "run.params, and freeze those that from_torch was given in frozen="
            )
        copies = [jnp.array(kept[name], jnp.result_type(x)) for name, x in wanted.items()]
        return like(jax.tree.unflatten(jax.tree.structure(fresh), copies), fresh)


def continued(tx: optax.GradientTransformation, start: Start) -> Continued:
    """``tx``, with an ``init`` that gives the state of ``start``."""

    def init(params: optax.Params) -> optax.OptState:
        return result.init_from(start.opt_state, params)

    result = Continued(init, optax.with_extra_args_support(tx).update)
    result.imported = start
    result.inner = tx
    return result


def leaving_out(
    tx: optax.GradientTransformation, frozen: Sequence[str]
) -> optax.GradientTransformation:
    """Keep the ``frozen`` keys of a flat dict from ``tx``, whether or not the step has done so."""
    inner = optax.with_extra_args_support(tx)

    def rest(tree: PyTree) -> PyTree:
        return tree and tree | dict.fromkeys(frozen)

    def update(grads: optax.Updates, state: Any, params: PyTree = None, **extra: Any) -> Any:
        value_fn = extra.get("value_fn")
        if value_fn is not None:
            extra["value_fn"] = lambda own, **more: value_fn(with_frozen(params, own), **more)
        if "grad" in extra:
            extra["grad"] = rest(extra["grad"])
        updates, state = inner.update(rest(grads), state, rest(params), **extra)
        return updates | optax.tree.zeros_like({name: grads[name] for name in frozen}), state

    result = Transformation(lambda params: tx.init(rest(params)), update)
    result.largest_update = largest_update_of(tx)
    return result if frozen else tx


def without_stored_zeros(state: optax.OptState) -> optax.OptState:
    """A new optimizer's zeros would take twice the model's memory, beside the step's own copy."""

    def leaf(x: jax.Array) -> Any:
        is_zero = x.ndim and not np.asarray(x).any()
        return np.broadcast_to(np.zeros([], x.dtype), x.shape) if is_zero else x

    return jax.tree.map(leaf, state)


def parts_like(state: optax.OptState, imported: optax.OptState) -> list[optax.OptState]:
    """The parts of ``state``, which may be a chain's, with the form of an ``imported`` one."""

    def form(tree: PyTree) -> Any:
        return jax.tree.structure(tree), list(map(jnp.shape, jax.tree.leaves(tree)))

    wanted = form(imported)
    return find(state, lambda node: form(node) == wanted)
