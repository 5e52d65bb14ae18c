"""A PyTorch model as the pure function that the step and the engine take."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._patterns import listing
from optim_jax._trees import PyTree
from optim_jax.pytorch.modules.graph import Graph, Results


class Weights(NamedTuple):
    """What becomes of each of a model's parameters and buffers, by its name.

    Attributes:
        parameters: Those in ``params``.
        frozen: Those of them to which PyTorch gives no gradient.
        unused: Those of the frozen ones that would be trained, if the example had used them.
        buffers: Those in ``model_state``.
        constants: The value of every other buffer.
    """

    parameters: Collection[str]
    frozen: tuple[str, ...]
    unused: Collection[str]
    buffers: Collection[str]
    constants: Mapping[str, np.ndarray]


class Forward:
    """``forward(params, inputs, *, key=None, training=False)`` gives a PyTorch model's output.

    ``inputs`` has the form of the example. If ``run.model_state`` is not None, it also takes
    ``model_state=`` and returns ``(output, model_state)``. Where PyTorch would fail an assertion
    about the data, the output is NaN.

    Attributes:
        parameters: The names in ``params``.
        frozen: The parameters that do not require a gradient, or that the model does not use. The
            step freezes them if it is given this function itself.
        padding: For a model of Hugging Face's whose results padding does not change, a function
            for the step's ``pad=``. Otherwise None.
    """

    def __init__(
        self,
        graphs: Callable[[Any, bool], tuple[Graph, list[Any]]],
        weights: Weights,
        padding: Any,
    ) -> None:
        self._graphs = graphs
        self._weights = weights
        self.parameters = weights.parameters
        self.frozen = weights.frozen
        self.padding = padding

    def __call__(
        self, params: PyTree, inputs: Any, *, key: jax.Array | None = None, training: bool = False
    ) -> Any:
        return self.results(params, inputs, None, key, training).output

    def results(
        self, params: PyTree, inputs: Any, model_state: PyTree, key: Any, training: bool
    ) -> Results:
        """All that a call gives, with the whole of the new model state as its ``buffers``."""
        own = self._weights
        _require_names("params", params, own.parameters)
        _require_names("model_state", model_state, own.buffers)
        graph, arrays = self._graphs(inputs, bool(training))
        woken = [name for name in graph.weights.values() if training and name in own.unused]
        woken += [name for name in graph.results.buffers if name not in own.buffers]
        if woken:
            raise ValueError(
                f"on these inputs the model trains {listing(woken)}, which on the example it did "
                "not. Give from_torch an example like them"
            )
        frozen = jax.lax.stop_gradient({name: params[name] for name in own.frozen})
        results = graph(arrays, {**own.constants, **params, **frozen, **(model_state or {})}, key)
        if results.conditions:
            holds = jnp.all(jnp.array(list(results.conditions.values()), bool))
            output, loss = jax.tree.map(lambda x: _or_nan(holds, x), (results.output, results.loss))
            results = results._replace(output=output, loss=loss)
        changed = jax.lax.stop_gradient(results.buffers)
        return results._replace(buffers=model_state and {**model_state, **changed})


class StatefulForward(Forward):
    """The :class:`Forward` of a model that has buffers."""

    def __call__(  # type: ignore[override]
        self,
        params: PyTree,
        inputs: Any,
        *,
        model_state: PyTree,
        key: jax.Array | None = None,
        training: bool = False,
    ) -> tuple[Any, PyTree]:
        results = self.results(params, inputs, model_state, key, training)
        return results.output, results.buffers


def _require_names(argument: str, given: Any, names: Collection[str]) -> None:
    if missing := [x for x in names if not isinstance(given, Mapping) or given.get(x) is None]:
        raise ValueError(f"{argument} must be like run.{argument}, but lacks {listing(missing)}")


def _or_nan(holds: jax.Array, x: jax.Array) -> jax.Array:
    is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    return x * jnp.where(holds, 1, jnp.nan).astype(x.dtype) if is_inexact else x
