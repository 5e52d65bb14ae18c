"""Whether a server's optimizer treats each weight alone, so that the server can be split."""

from typing import Any

import jax
import numpy as np
import optax
from jax.extend import core

from optim_jax._trees import PyTree

_PER_ELEMENT = frozenset(
    "abs add add_any and atan2 cbrt ceil clamp conj cos div eq erf exp exp2 expm1 floor ge gt imag "
    "integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow real rem round "
    "rsqrt select_n sign sin sqrt square sub tanh xor".split()
)
_TRANSPARENT = frozenset("convert_element_type copy pvary reshard stop_gradient".split())
_CALLS = frozenset("jit pjit closed_call custom_jvp_call".split())


class _Mixes(Exception):
    """The program combines different elements, or depends on their places."""


def is_elementwise(tx: optax.GradientTransformation, whole: PyTree, ranges: PyTree) -> bool:
    """Trace a step on both sets of shapes, and require the same elementwise formulas of both.

    Comparing the two also catches what Python decides from a shape, such as a mask by size.
    """

    def step(grads: optax.Updates, params: optax.Params) -> Any:
        first = tx.init(params)
        return tx.update(grads, first, params), first

    names: dict[Any, int] = {}
    try:
        formulas = []
        for params in (ranges, whole):
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
            program = jax.make_jaxpr(step)(shapes, shapes)
            inputs = [names.setdefault(i, len(names)) for i in range(len(program.in_avals))]
            formulas.append(_formulas(program, inputs, names))
    except (_Mixes, TypeError, ValueError, IndexError):  # the last three: the shapes do matter
        return False
    return formulas[0] == formulas[1]


def _formulas(program: core.ClosedJaxpr, inputs: list[int], names: dict[Any, int]) -> list[int]:
    """A number for each output's formula. Equal formulas get equal numbers, whatever the shapes."""

    def name(*formula: Any) -> int:
        return names.setdefault(formula, len(names))

    def constant(value: Any) -> int:
        if np.ndim(value):
            raise _Mixes
        return name("traced", id(value)) if isinstance(value, jax.core.Tracer) else name(str(value))

    jaxpr = program.jaxpr
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known |= zip(jaxpr.constvars, map(constant, program.consts), strict=True)

    def read(var: Any) -> int:
        return constant(var.val) if isinstance(var, core.Literal) else known[var]

    for eqn in jaxpr.eqns:
        kind = eqn.primitive.name
        arguments = [read(var) for var in eqn.invars]
        scalars_in = not any(getattr(var.aval, "ndim", 0) for var in eqn.invars)
        scalars_out = not any(getattr(var.aval, "ndim", 0) for var in eqn.outvars)
        if kind in _TRANSPARENT or (kind == "broadcast_in_dim" and scalars_in):
            results = arguments[:1]
        elif kind in _CALLS:
            results = _formulas(
                eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], arguments, names
            )
        elif kind == "cond":
            sides = [_formulas(branch, arguments[1:], names) for branch in eqn.params["branches"]]
            results = [name(kind, arguments[0], *outputs) for outputs in zip(*sides, strict=True)]
        elif kind in _PER_ELEMENT or (scalars_in and scalars_out):
            power = eqn.params.get("y")
            results = [name(kind, power, i, *arguments) for i in range(len(eqn.outvars))]
        else:
            raise _Mixes
        known |= zip(eqn.outvars, results, strict=True)
    return [read(var) for var in jaxpr.outvars]
