"""From a Flax linen module to the function that the step takes."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
from flax import core, linen

from optim_jax._trees import PyTree
from optim_jax.models.calling import call, modes
from optim_jax.training.batches import on_host


def split(
    model: linen.Module, example: Any, seed: int
) -> tuple[Callable[..., Any], PyTree, PyTree]:
    """The function with a model state, the weights and that state. See ``as_function``."""
    if example is None:
        raise TypeError(
            "a linen module has no weights of its own: pass an example of its input, or the "
            "variables from model.init"
        )
    signature = inspect.signature(model.__call__)
    fields = [field.name for field in dataclasses.fields(model)]

    def run(method: str, first: Any, inputs: Any, training: bool, **options: Any) -> Any:
        given = modes(signature.parameters, training)
        own = model.clone(**modes((x for x in fields if x not in given), training))
        return call(partial(getattr(own, method), first, **options), signature, inputs, **given)

    def stateful(
        params: PyTree,
        inputs: Any,
        *,
        model_state: PyTree,
        key: jax.Array | None = None,
        training: bool = False,
    ) -> tuple[Any, PyTree]:
        state, key = model_state or {}, jax.random.key(seed) if key is None else key
        # Any other stream that the model asks for is drawn from that of the parameters.
        rngs = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
        variables = {"params": params, **state}
        output, new = run("apply", variables, inputs, training, rngs=rngs, mutable=list(state))
        return output, core.unfreeze(new) if training else state

    if not (isinstance(example, Mapping) and "params" in example):
        example = run("init", jax.random.key(seed), on_host(example), False)
    variables = core.unfreeze(dict(example))
    return stateful, variables.pop("params", {}), variables or None
