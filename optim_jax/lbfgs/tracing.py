"""Tracing a user's function as seldom as is safe, and compiling for its form alone."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optim_jax._sharding import under_mesh
from optim_jax.lbfgs import surroundings
from optim_jax.lbfgs.implicit import differentiable

T = TypeVar("T")
_KEPT = 16  # traces, and compiled programs
_RULES = ("custom_jvp_call", "custom_vjp_call")


class _Recent(Generic[T]):
    """The values of the keys that were used last."""

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def take(self, key: Hashable) -> T | None:
        with self._lock:
            return self._values.pop(key, None)

    def put(self, key: Hashable, value: T) -> None:
        with self._lock:
            self._values[key] = value
            if len(self._values) > _KEPT:
                self._values.popitem(last=False)


class Traced:
    """A function of some arguments and a vector. Its data are what it closed over, and those."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], x: Any) -> None:
        closed, shapes = jax.make_jaxpr(under_mesh(function), return_shape=True)(arguments, x)
        # JAX would reuse its conversion of a NumPy array, stale, for as long as we held that.
        with jax.ensure_compile_time_eval():
            self.constants = [
                x if isinstance(x, jax.Array) else jnp.array(x) for x in closed.consts
            ]
        inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        self.program = closed.jaxpr.replace(constvars=[], invars=inputs)
        self._structure = jax.tree.structure(shapes)
        self._call = partial(_call, self.program, self._structure)

    @cached_property
    def at(self) -> Callable[..., Any]:
        """The compiled function of the data and a vector."""
        return jax.jit(under_mesh(self._call))

    @cached_property
    def attach(self) -> Callable[..., tuple[jax.Array, jax.Array]]:
        """See ``implicit.differentiable``."""
        return differentiable(self._call)

    @cached_property
    def _form(self) -> tuple[Hashable, list[Any]]:
        numbers: list[Any] = []
        return _form_of(self.program, numbers), numbers

    def run(self, use: Callable[..., T], static: Hashable, data: Sequence[Any], *rest: Any) -> T:
        """Compile and call ``use(function of the vector, *rest, static)``.

        Closures that differ only in their numbers share the program. A number stays a constant of
        it until a closure comes that has another, and is an argument from then on.
        """
        form, numbers = self._form
        known = _COMPILED.take(key := (use, static, form))
        pairs = enumerate(zip(known.numbers, numbers, strict=True)) if known else ()
        varying = {i for i, (a, b) in pairs if _content(a) != _content(b)}
        if known is None or not varying <= set(known.varying):
            varying = varying.union(known.varying if known else ())
            call = partial(_call, _lifted(self.program, sorted(varying)), self._structure)
            run = jax.jit(under_mesh(lambda data, *rest: use(partial(call, data), *rest, static)))
            known = _Compiled(run, numbers, sorted(varying))
        _COMPILED.put(key, known)
        return known.run([*(numbers[i] for i in known.varying), *data], *rest)


class _Compiled(NamedTuple):
    run: Callable[..., Any]
    numbers: list[Any]
    varying: list[int]


class _Known(NamedTuple):
    """A trace, what its function could read, and where that function itself changed something."""

    traced: Traced
    snapshot: surroundings.Snapshot
    written: set[tuple[Any, ...]]


_TRACES, _COMPILED = _Recent[_Known](), _Recent[_Compiled]()


def traced(source: Any, key: Hashable, trace: Callable[[], Traced]) -> Traced:
    """``trace()``, or its last result for ``key`` if all that ``source`` can read is as it was."""
    known, before = _TRACES.take(key), surroundings.snapshot(source)
    if before is None:
        return trace()
    if known is not None:
        changed = surroundings.differences(known.snapshot, before)
        if any(all(path[: len(x)] != x for x in known.written) for path in changed):
            known = None
    if known is None:
        result, after = trace(), surroundings.snapshot(source)
        if after is None or any(isinstance(x, jax.core.Tracer) for x in result.constants):
            return result
        known = _Known(result, after, surroundings.differences(before, after))
    _TRACES.put(key, known)
    return known.traced


def _call(program: core.Jaxpr, structure: Any, data: Sequence[Any], x: jax.Array) -> Any:
    return structure.unflatten(jax.core.eval_jaxpr(program, [], *data, x))


def _is_number(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def _lifted(program: core.Jaxpr, places: Sequence[int]) -> core.Jaxpr:
    """The same program, with its numbers at these places as its first inputs."""
    new: list[core.Var] = []
    count, wanted = -1, set(places)

    def atom(old: Any) -> Any:
        nonlocal count
        if not _is_number(old) or (count := count + 1) not in wanted:
            return old
        new.append(core.Var(old.aval))
        return new[-1]

    if not places:
        return program
    equations = [eqn.replace(invars=list(map(atom, eqn.invars))) for eqn in program.eqns]
    return program.replace(invars=[*new, *program.invars], eqns=equations)


def _form_of(program: core.Jaxpr, numbers: list[Any] | None = None) -> Hashable:
    """Equal for programs that compute the same. Their own ``numbers`` go there, if it is given."""
    places = {var: i for i, var in enumerate([*program.constvars, *program.invars])}
    form: list[Any] = [len(program.constvars), *(var.aval for var in places)]

    def atom(x: Any, numbers: list[Any] | None = None) -> Hashable:
        if not _is_number(x):
            return places[x]
        if numbers is None:
            return x.aval, _content(x.val)
        numbers.append(x.val)
        return (x.aval,)

    for eqn in program.eqns:
        # The solver differentiates nothing, so rules for that do not matter.
        settings = eqn.params.items()
        kept = (x for x in settings if eqn.primitive.name not in _RULES or x[0] == "call_jaxpr")
        inputs = tuple(atom(x, numbers) for x in eqn.invars)
        form.append((eqn.primitive, inputs, *((name, _setting(x)) for name, x in kept)))
        places |= {var: (len(form), i) for i, var in enumerate(eqn.outvars)}  # type: ignore[misc]
    return (*form, *map(atom, program.outvars))


def _setting(value: Any) -> Hashable:
    if hasattr(value, "eqns"):
        constants = tuple(map(_content, getattr(value, "consts", ())))
        return _form_of(getattr(value, "jaxpr", value)), constants
    if isinstance(value, tuple | list):
        return tuple(map(_setting, value))
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing
    return value


def _content(array: Any) -> Hashable:
    if isinstance(array, jax.core.Tracer) or np.size(array) > 1024 or _is_key(array):
        return object()
    return np.asarray(array).dtype, np.shape(array), np.asarray(array).tobytes()


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
