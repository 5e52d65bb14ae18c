"""From a Flax module to a pure function of plain dicts, which cross ``jit`` far faster."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from optim_jax._trees import PyTree
from optim_jax.models import describing, linen_bridge, tuning
from optim_jax.models.calling import call, modes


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
            stateful, params, model_state = linen_bridge.split(model, example, seed)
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
