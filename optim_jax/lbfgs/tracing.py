"""The user's function as it is at this call, whatever it reads: traced anew, but compiled once."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax

from optim_jax._sharding import under_mesh
from optim_jax._trees import PyTree
from optim_jax.lbfgs.programs import RULES, copied, fingerprint, primitives, run_compiled
from optim_jax.lbfgs.vectors import is_traced

# From the data and a vector to the loss, its gradient, and the leaves of `aux`.
Function: TypeAlias = Callable[[Sequence[Any], jax.Array], tuple[jax.Array, jax.Array, list[Any]]]

# JAX reuses its first trace of a function that is given to one of these, unless the context is new.
_CACHING = frozenset({"scan", "while", "cond", "checkpoint", "remat2"})
_CONTEXT = jax.make_user_context()


class Traced:
    """A trace of ``function(arguments, x)``, which returns the loss and ``aux``.

    Attributes:
        data: The arrays that the function closed over, and then the arguments.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], x: Any) -> None:
        self._trace(function, arguments, x)
        # The program settles its gradient, which takes far longer to trace, unless it has rules.
        self._has_gradient = self._uses(RULES)
        if self._has_gradient:
            function = _with_gradient(function)
            self._trace(function, arguments, x)
        if self._uses(_CACHING):
            with _CONTEXT(object()):
                self._trace(function, arguments, x)

    def run(self, use: Callable[..., Any], *rest: Any, rules: Hashable = None, **fixed: Any) -> Any:
        """Call ``use(function, *rest, **fixed)``, compiled, where ``function`` is a ``Function``.

        If ``use`` differentiates that function, it needs the result of :meth:`rules`.
        """
        has_gradient = self._has_gradient

        def call(program: Callable[..., Any], *rest: Any) -> Any:
            return use(_as_function(program, has_gradient), *rest, **fixed)

        key = use, has_gradient, rules, *fixed.items()
        return run_compiled(call, key, self._program, *rest)

    def rules(self, data: Sequence[Any], x: jax.Array, moving: Sequence[int]) -> Hashable:
        """Stand for the custom rules in the gradient's derivative for ``x`` and some data."""
        if not self._uses(RULES):
            return None
        if is_traced(data, x):
            return object()  # derivatives of any order may follow

        def derivative(data: Sequence[Any], x: jax.Array) -> Any:
            def gradient(moved: dict[int, Any], x: jax.Array) -> Any:
                return self._call([moved.get(i, value) for i, value in enumerate(data)], x)[:2]

            at = {i: data[i] for i in moving}, x
            return jax.jvp(gradient, at, at)

        return fingerprint(jax.make_jaxpr(under_mesh(derivative))(data, x))

    def aux(self, x: jax.Array) -> PyTree:
        """The function's second result at ``x``."""
        if is_traced(self.data, x):  # it may be differentiated, by this trace's own rules
            leaves = under_mesh(partial(_aux, self._call))(self.data, x)
        else:
            leaves = self.run(_aux, self.data, x)
        return jax.tree.unflatten(self._aux_structure, leaves)

    def _trace(self, function: Callable[..., Any], arguments: Sequence[Any], x: Any) -> None:
        closed, shapes = jax.make_jaxpr(under_mesh(function), return_shape=True)(arguments, x)
        self.data = [*map(copied, closed.consts), *arguments]
        inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        self._program = closed.jaxpr.replace(constvars=[], invars=inputs)
        self._aux_structure = jax.tree.structure(shapes[-1])

    def _uses(self, names: frozenset[str]) -> bool:
        return not names.isdisjoint(primitives(self._program))

    def _call(self, data: Sequence[Any], x: jax.Array) -> Any:
        program = partial(jax.core.eval_jaxpr, self._program, [])
        return _as_function(program, self._has_gradient)(data, x)


def _as_function(program: Callable[..., Any], has_gradient: bool) -> Function:
    def function(data: Sequence[Any], x: jax.Array) -> Any:
        results = program(*data, x)
        return (*results[:2], results[2:]) if has_gradient else (results[0], results[1:])

    return function if has_gradient else _with_gradient(function)


def _with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def with_gradient(data: Sequence[Any], x: jax.Array) -> Any:
        (loss, aux), grad = jax.value_and_grad(partial(function, data), has_aux=True)(x)
        return loss, grad, aux

    return with_gradient


def _aux(function: Function, data: Sequence[Any], x: jax.Array) -> list[Any]:
    return function(data, x)[2]
