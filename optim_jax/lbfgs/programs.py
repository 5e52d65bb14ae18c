"""Comparing traced programs by what they compute, and keeping the latest ones compiled."""

import hashlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optim_jax._sharding import under_mesh

RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
_KEPT = 16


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
