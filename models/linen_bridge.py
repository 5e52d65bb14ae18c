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
from optim_jax.models.tuning import tune_linen
from optim_jax.training.batches import on_host

# Flax's layers that have a mode, with the name of the flag that is true in evaluation.
_FLAGS = {
    linen.Dropout: "deterministic",
    linen.MultiHeadDotProductAttention: "deterministic",
    linen.BatchNorm: "use_running_average",
}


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
    names = (field.name for field in dataclasses.fields(model) if field.init)
    fields = [name for name in names if isinstance(getattr(model, name), bool | None)]
    has_mode = bool(modes([*signature.parameters, *fields], True))
    switches = [name for name, x in signature.parameters.items() if isinstance(x.default, bool)]

    def run(method: str, first: Any, inputs: Any, training: bool, **options: Any) -> Any:
        given = modes(signature.parameters, training)
        own = model.clone(**modes((x for x in fields if x not in given), training))
        fn = partial(getattr(own, method), first, **options)
        if has_mode:
            return call(fn, signature, inputs, **given)
        unset = [x for x in switches if not (isinstance(inputs, Mapping) and x in inputs)]
        with linen.intercept_methods(partial(_in_mode, training, unset)):
            return call(fn, signature, inputs)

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
        with linen.intercept_methods(tune_linen):
            output, new = run("apply", variables, inputs, training, rngs=rngs, mutable=list(state))
        return output, core.unfreeze(new) if training else state

    if not (isinstance(example, Mapping) and "params" in example):
        example = run("init", jax.random.key(seed), on_host(example), False)
    variables = core.unfreeze(dict(example))
    return stateful, variables.pop("params", {}), variables or None


def _in_mode(
    training: bool,
    switches: list[str],
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: Any,
) -> Any:
    """Call a layer of a model that cannot be told its mode, and has these other ``switches``."""
    layer = context.module
    flag = next((name for kind, name in _FLAGS.items() if isinstance(layer, kind)), None)
    if flag is None or context.method_name != "__call__":
        return method(*args, **kwargs)
    bound = inspect.signature(context.orig_method).bind(*args, **kwargs)
    if training:
        is_off = getattr(layer, flag) or bound.arguments.get(flag) is True
        has_effect = getattr(layer, "rate", getattr(layer, "dropout_rate", 1))
        if is_off and has_effect and switches:
            raise TypeError(
                f"the model's {type(layer).__name__} is in evaluation mode during training. If "
                f"{' or '.join(switches)} sets the mode, name it train or deterministic; if the "
                "layer is frozen, give the model an argument train that it ignores"
            )
        return method(*args, **kwargs)
    # The flag is a field or an argument, never both. This layer lasts only for the one call.
    object.__setattr__(layer, flag, True)
    if flag in bound.arguments:
        bound.arguments[flag] = None
    return method(*bound.args, **bound.kwargs)
