"""The user's function as it is at this call, whatever it reads: traced anew, but compiled once."""

import hashlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optim_jax._sharding import under_mesh
from optim_jax._trees import PyTree
from optim_jax.quasi_newton.vectors import is_traced

RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
_KEPT = 16
# JAX reuses its first trace of a function that is given to one of these, unless the context is new.
_CACHING = frozenset({"scan", "while", "cond", "checkpoint", "remat2"})
_CONTEXT = jax.make_user_context()


class _Compiled(NamedTuple):
    run: Callable[..., Any]
    literals: list[Hashable]
    varying: list[int]  # the literals that are arguments


_COMPILED: OrderedDict[Hashable, _Compiled] = OrderedDict()
_LOCK = threading.Lock()


def run_compiled(
    use: Callable[..., Any], key: Hashable, program: core.Jaxpr, *arguments: Any
) -> Any:
    """Call ``use(program as a function, *arguments)`` under ``jit``.

    What was compiled serves every later call with an equal ``key`` and a program that differs at
    most in its literals. A literal stays a constant until a program comes that has another, and is
    an argument from then on. ``key`` must stand for ``use``, and for any custom rules of
    differentiation that ``use`` applies.
    """
    values: list[Any] = []
    key = key, _form(program, values)
    literals = list(map(_content, values))
    with _LOCK:
        known = _COMPILED.pop(key, None)
    varying = set()
    if known is not None:
        varying = {i for i, x in enumerate(literals) if x != known.literals[i]}.union(known.varying)
    if known is None or len(varying) > len(known.varying):
        lifted = _lifted(_with_own_constants(program), varying)

        def run(values: list[Any], *arguments: Any) -> Any:
            return use(partial(jax.core.eval_jaxpr, lifted, [], *values), *arguments)

        known = _Compiled(jax.jit(under_mesh(run)), literals, sorted(varying))
    with _LOCK:
        _COMPILED[key] = known
        if len(_COMPILED) > _KEPT:
            _COMPILED.popitem(last=False)
    return known.run([values[i] for i in known.varying], *arguments)


def primitives(program: core.Jaxpr) -> Iterator[str]:
    """The names of the operations in a program, and in those that are nested in it."""
    for equation in program.eqns:
        yield equation.primitive.name
        for inner in core.jaxprs_in_params(equation.params):
            yield from primitives(inner)


def copied(constant: Any) -> Any:
    """A NumPy array as a new JAX array.

    Its owner may change it in place, and JAX would reuse its conversion of the old content for as
    long as we held that.
    """
    if not isinstance(constant, np.ndarray):
        return constant
    with jax.ensure_compile_time_eval():
        return jnp.array(constant)


def fingerprint(value: Any) -> Hashable:
    """Equal for programs, or settings of an operation, that compute the same."""
    if _is_program(value):
        constants = tuple(map(_content, getattr(value, "consts", ())))
        return _form(getattr(value, "jaxpr", value)), constants
    if isinstance(value, tuple | list):
        return tuple(map(fingerprint, value))
    if isinstance(value, float | complex | np.ndarray):
        return _content(value)
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing
    typed: tuple[Any, Any] = type(value), value  # 1 equals True
    return typed


def _form(program: core.Jaxpr, literals: list[Any] | None = None) -> Hashable:
    """A program without its variables' names. Its own ``literals`` go there, if that is given."""
    places = {var: i for i, var in enumerate([*program.constvars, *program.invars])}
    form: list[Any] = [len(program.constvars), *(var.aval for var in places)]

    def atom(x: Any, literals: list[Any] | None = None) -> Hashable:
        if not isinstance(x, core.Literal):
            return places[x]
        if literals is None:
            return x.aval, _content(x.val)
        literals.append(x.val)
        return (x.aval,)

    for equation in program.eqns:
        settings = equation.params
        if equation.primitive.name in RULES:
            settings = {"call_jaxpr": settings["call_jaxpr"]}
        inputs = tuple(atom(x, literals) for x in equation.invars)
        named = ((name, fingerprint(x)) for name, x in settings.items())
        form.append((equation.primitive, equation.ctx, inputs, *named))
        places |= {var: len(places) + i for i, var in enumerate(equation.outvars)}
    return (*form, *map(atom, program.outvars))


def _content(array: Any) -> Hashable:
    if isinstance(array, jax.core.Tracer | jax.Ref):
        return object()
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            return array.dtype, _content(jax.random.key_data(array))
    array = np.asarray(array)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def _is_program(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def _with_own_constants(value: Any) -> Any:
    """A program, or a setting of an operation, with all its constants ``copied``."""
    if isinstance(value, tuple) and any(map(_is_program, value)):
        return jax.tree.map(_with_own_constants, value)
    if not _is_program(value):
        return value
    program = getattr(value, "jaxpr", value)
    equations = [
        equation.replace(params={k: _with_own_constants(x) for k, x in equation.params.items()})
        for equation in program.eqns
    ]
    program = program.replace(eqns=equations)
    if isinstance(value, core.ClosedJaxpr):
        return core.ClosedJaxpr(program, list(map(copied, value.consts)))
    return program


def _lifted(program: core.Jaxpr, places: set[int]) -> core.Jaxpr:
    """The same program, with its literals at these places as its first inputs."""
    new: list[core.Var] = []
    count = itertools.count()

    def atom(old: Any) -> Any:
        if not isinstance(old, core.Literal) or next(count) not in places:
            return old
        new.append(core.Var(old.aval))
        return new[-1]

    equations = [eqn.replace(invars=list(map(atom, eqn.invars))) for eqn in program.eqns]
    return program.replace(invars=[*new, *program.invars], eqns=equations)


class Function(NamedTuple):
    """A traced program, as a function of its data and a vector.

    Attributes:
        has_gradient: Whether the program itself gives the gradient, after the loss.
        is_forward: Whether it has a derivative in forward mode.
    """

    program: Callable[..., Any]
    has_gradient: bool
    is_forward: bool

    def __call__(self, data: Sequence[Any], x: jax.Array) -> tuple[jax.Array, jax.Array, list[Any]]:
        """The loss, its gradient, and the leaves of ``aux``."""
        if not self.has_gradient:
            return _with_gradient(self.loss_and_aux)(data, x)
        loss, grad, *aux = self.program(*data, x)
        return loss, grad, aux

    def loss_and_aux(self, data: Sequence[Any], x: jax.Array) -> tuple[jax.Array, list[Any]]:
        results = self.program(*data, x)
        return results[0], results[1 + self.has_gradient :]

    def aux(self, data: Sequence[Any], x: jax.Array) -> list[Any]:
        return self.loss_and_aux(data, x)[1]


class Traced:
    """A trace of ``function(arguments, x)``, which returns the loss and ``aux``.

    A solver that ``differentiates_aux`` for ``x`` gets the function with its custom rules intact.

    Attributes:
        data: The arrays that the function closed over, and then the arguments.
        aux_shapes: ``aux``, with a shape and a dtype for each array.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        x: Any,
        differentiates_aux: bool = False,
    ) -> None:
        self._trace(function, arguments, x)
        self._is_forward = not self._uses(frozenset({"custom_vjp_call"}))
        # The program settles its gradient, which takes far longer to trace, unless it has rules.
        self._has_gradient = self._uses(RULES) and not differentiates_aux
        if self._has_gradient:
            function = _with_gradient(function)
            self._trace(function, arguments, x)
        if self._uses(_CACHING):
            with _CONTEXT(object()):
                self._trace(function, arguments, x)
        self._first_rules = None
        if differentiates_aux and self._uses(RULES):
            self._first_rules = fingerprint(jax.make_jaxpr(under_mesh(self._slope))(self.data, x))

    def run(self, use: Callable[..., Any], *rest: Any, rules: Hashable = None, **fixed: Any) -> Any:
        """Call ``use(function, *rest, **fixed)``, compiled, where ``function`` is a ``Function``.

        If ``use`` differentiates that function, it needs the result of :meth:`rules`.
        """
        kind = self._has_gradient, self._is_forward

        def call(program: Callable[..., Any], *rest: Any) -> Any:
            return use(Function(program, *kind), *rest, **fixed)

        key = use, kind, self._first_rules, rules, *fixed.items()
        return run_compiled(call, key, self._program, *rest)

    def rules(self, data: Sequence[Any], x: jax.Array, moving: Sequence[int]) -> Hashable:
        """Stand for the custom rules in the gradient's derivative for ``x`` and some data."""
        if not self._uses(RULES):
            return None
        if is_traced(data, x):
            return object()  # derivatives of any order may follow

        def derivative(data: Sequence[Any], x: jax.Array) -> Any:
            def gradient(moved: dict[int, Any], x: jax.Array) -> Any:
                return self._function()([moved.get(i, v) for i, v in enumerate(data)], x)[:2]

            at = {i: data[i] for i in moving}, x
            return jax.jvp(gradient, at, at)

        return fingerprint(jax.make_jaxpr(under_mesh(derivative))(data, x))

    def aux(self, x: jax.Array) -> PyTree:
        """The function's second result at ``x``."""
        leaves = self.differentiably(Function.aux, x)
        return jax.tree.unflatten(jax.tree.structure(self.aux_shapes), leaves)

    def differentiably(self, use: Callable[..., Any], *rest: Any) -> Any:
        """Call ``use(function, data, *rest)``. Derivatives of it follow this trace's own rules."""
        if is_traced(self.data, rest):
            return under_mesh(partial(use, self._function()))(self.data, *rest)
        return self.run(use, self.data, *rest)

    def _trace(self, function: Callable[..., Any], arguments: Sequence[Any], x: Any) -> None:
        closed, shapes = jax.make_jaxpr(under_mesh(function), return_shape=True)(arguments, x)
        self.data = [*map(copied, closed.consts), *arguments]
        inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        self._program = closed.jaxpr.replace(constvars=[], invars=inputs)
        self.aux_shapes = shapes[-1]

    def _uses(self, names: frozenset[str]) -> bool:
        return not names.isdisjoint(primitives(self._program))

    def _slope(self, data: Sequence[Any], x: jax.Array) -> Any:
        if not self._is_forward:
            return self._function()(data, x)
        return jax.jvp(partial(self._function().loss_and_aux, data), (x,), (x,))

    def _function(self) -> Function:
        program = partial(jax.core.eval_jaxpr, self._program, [])
        return Function(program, self._has_gradient, self._is_forward)


def _with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def with_gradient(data: Sequence[Any], x: jax.Array) -> Any:
        (loss, aux), grad = jax.value_and_grad(partial(function, data), has_aux=True)(x)
        return loss, grad, aux

    return with_gradient
