"""From a Flax module to a pure function of plain dicts, which cross ``jit`` far faster."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import core, linen, nnx

from optim_jax._trees import PyTree
from optim_jax.models import describing, tuning
from optim_jax.models.tuning import tune_linen
from optim_jax.step.batches import on_host

# Flax's layers that have a mode, with the name of the flag that is true in evaluation.
_FLAGS = {
    linen.Dropout: "deterministic",
    linen.MultiHeadDotProductAttention: "deterministic",
    linen.BatchNorm: "use_running_average",
}
# The usual names of a model's mode, with the value that each has in training.
_MODES = {"train": True, "training": True, "is_training": True, "is_train": True}
_MODES |= {"deterministic": False, "use_running_average": False}


def as_function(
    model: nnx.Module | linen.Module, example: Any = None, *, seed: int = 0
) -> tuple[Callable[..., Any], PyTree, PyTree]:
    """Split ``model`` into ``forward``, ``params`` and ``model_state``, as ``Engine`` takes them.

    ``forward(params, inputs, *, key=None, training=False)`` calls the model, with its dropout
    drawn from ``key``. ``model_state`` is None unless the model has more than weights, such as
    batch statistics; then ``forward`` also takes ``model_state=`` and returns
    ``(output, model_state)``. ``nnx.update(model, params)`` puts trained weights back.

    A dict of inputs goes by keyword if the model has arguments of those names, and a tuple by
    position if the model needs several. A linen module is told its mode through an argument or a
    field named ``train``, ``training``, ``is_training``, ``is_train``, ``deterministic`` or
    ``use_running_average``. If it has none, its dropout and batch norm layers are switched to
    evaluation directly. An NNX module is given such an argument too, unless its default is None.

    In ``forward``, Flax's linear, convolution, attention and recurrent layers compute as those of
    ``optim_jax.layers`` do, which is faster and gives the same results up to rounding.

    Args:
        model: Any NNX or linen module. It is not changed.
        example: For a linen module, an input from which to make its weights, or its variables.
        seed: The source of those weights.

    Returns:
        ``forward``, ``params`` and ``model_state``.

    >>> forward, params, _ = as_function(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    >>> sorted(params), forward(params, jnp.ones((5, 3))).shape
    (['bias', 'kernel'], (5, 2))
    """
    if isinstance(model, linen.Module):
        with describing.linen_modules() as modules:
            stateful, params, model_state = split(model, example, seed)
    else:
        stateful, params, model_state = _split(model)
        modules = describing.nnx_modules(model)
    describing.describe(params, modules)

    def stateless(
        params: PyTree, inputs: Any, *, key: jax.Array | None = None, training: bool = False
    ) -> Any:
        return stateful(params, inputs, model_state=None, key=key, training=training)[0]

    return stateless if model_state is None else stateful, params, model_state


def _split(model: nnx.Module) -> tuple[Callable[..., Any], PyTree, PyTree]:
    model = nnx.clone(model)
    tuning.tune_nnx(model)
    graph, *states = nnx.split(model, nnx.Param, nnx.RngState, ...)
    weights, _, rest = states

    def stateful(
        params: PyTree,
        inputs: Any,
        *,
        model_state: PyTree,
        key: jax.Array | None = None,
        training: bool = False,
    ) -> tuple[Any, PyTree]:
        module = nnx.merge(graph, *states, copy=True)
        nnx.update(module, params)
        if model_state is not None:
            nnx.update(module, model_state)
        (module.train if training else module.eval)()
        if key is not None:
            _reseed(module, key)
        signature = inspect.signature(module)
        parameters = signature.parameters.values()
        needed = (x.name for x in parameters if x.default is x.empty or isinstance(x.default, bool))
        output = call(module, signature, inputs, **modes(needed, training))
        return output, nnx.to_pure_dict(nnx.state(module, nnx.Not((nnx.Param, nnx.RngState))))

    return stateful, nnx.to_pure_dict(weights), nnx.to_pure_dict(rest) or None


def _reseed(module: nnx.Module, key: jax.Array) -> None:
    """Start each of the module's random streams afresh, from its own part of ``key``."""
    streams = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream))
    for i, stream in enumerate(streams):
        shape = stream.key.get_value().shape
        stream.key.set_value(jax.random.split(jax.random.fold_in(key, i), shape))
        stream.count.set_value(jnp.zeros(shape, jnp.uint32))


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
        state = model_state or {}
        key = jax.random.key(seed) if key is None else key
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


def modes(names: Iterable[str], training: bool) -> dict[str, Any]:
    """The value for each of ``names`` that stands for a model's mode."""
    return {name: _MODES[name] == training for name in names if name in _MODES}


def call(fn: Callable[..., Any], signature: inspect.Signature, inputs: Any, **more: Any) -> Any:
    """Give ``fn`` its ``inputs`` as one argument, unless the signature asks for their entries."""
    takes_one = _binds(signature, inputs, **more)
    if isinstance(inputs, tuple | list) and not takes_one:
        return fn(*inputs, **more)
    if not isinstance(inputs, Mapping) or not all(isinstance(key, str) for key in inputs):
        return fn(inputs, **more)
    keywords = more | dict(inputs)
    if not takes_one:
        return fn(**keywords)
    names = list(signature.parameters)
    is_named = names[0] in inputs or (inputs and set(inputs) <= set(names))
    return fn(**keywords) if is_named and _binds(signature, **keywords) else fn(inputs, **more)


def _binds(signature: inspect.Signature, /, *arguments: Any, **keywords: Any) -> bool:
    try:
        signature.bind(*arguments, **keywords)
    except TypeError:
        return False
    return True
