"""Keeping each output with its own target where one has the shape ``(N, 1)`` and one ``(N,)``.

Broadcasting would combine every output with every target. Yet the shapes alone do not tell, since a
criterion may drop the axis itself, or compare all pairs on purpose. Its traced program does tell.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from optim_jax._trees import PyTree


class _Origin(NamedTuple):
    """The leaves that a value is computed from, and its size before any broadcasting."""

    outputs: frozenset[int] = frozenset()
    targets: frozenset[int] = frozenset()
    size: int = 1


class _Meeting(NamedTuple):
    """An elementwise operation on a value of the outputs alone and one of the targets alone."""

    outputs: frozenset[int]
    targets: frozenset[int]
    shape: tuple[int, ...]
    is_all_pairs: bool


def call_paired(fn: Callable[[Any, Any], Any], output: PyTree, targets: PyTree, name: str) -> Any:
    """Return ``fn(output, targets)``, with targets that it would broadcast in the output's shape.

    ``name`` stands for ``fn`` in an error.
    """
    shapes = [jnp.shape(x) for x in _arrays(output)]
    own = [jnp.shape(x) for x in _arrays(targets)]
    if not any(_differ_by_ones(one, other) for one in shapes for other in own):
        return fn(output, targets)

    before = _meetings(fn, output, targets)
    wanted = {
        j: shapes[i]
        for meeting in before
        for i in meeting.outputs
        for j in meeting.targets
        if meeting.is_all_pairs and _differ_by_ones(shapes[i], own[j])
    }
    if not wanted:
        return fn(output, targets)

    def by_example(meetings: list[_Meeting]) -> list[bool]:
        return [x.shape == wanted[j] for x in meetings for j in x.targets if j in wanted]

    arrays = [x.reshape(wanted.get(j, x.shape)) for j, x in enumerate(_arrays(targets))]
    reshaped = _with_arrays(targets, arrays)
    after = by_example(_meetings(fn, output, reshaped))
    if all(after):
        return fn(output, reshaped)
    if sum(after) <= sum(by_example(before)):  # it adds the axes for all pairs itself
        return fn(output, targets)
    j = min(wanted)
    raise ValueError(
        f"{name} broadcasts outputs of shape {wanted[j]} against targets of shape {own[j]}, which "
        "compares each output with every target: give both one shape"
    )


def _differ_by_ones(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return one != other and [n for n in one if n != 1] == [n for n in other if n != 1]


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def _arrays(tree: PyTree) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if _is_array(x)]


def _with_arrays(tree: PyTree, arrays: Sequence[Any]) -> PyTree:
    remaining = iter(arrays)
    return jax.tree.map(lambda x: next(remaining) if _is_array(x) else x, tree)


def _meetings(fn: Callable[[Any, Any], Any], output: PyTree, targets: PyTree) -> list[_Meeting]:
    def call(outputs: list[Any], own: list[Any]) -> None:
        fn(_with_arrays(output, outputs), _with_arrays(targets, own))

    outputs = _arrays(output)
    own = _arrays(targets)
    origins = [_Origin(outputs=frozenset([i]), size=x.size) for i, x in enumerate(outputs)]
    origins += [_Origin(targets=frozenset([j]), size=x.size) for j, x in enumerate(own)]
    found: list[_Meeting] = []
    _follow(jax.make_jaxpr(call)(outputs, own).jaxpr, origins, found)
    return found


def _follow(jaxpr: core.Jaxpr, inputs: list[_Origin], found: list[_Meeting]) -> list[_Origin]:
    """Return the origins of a program's results, and add its meetings to ``found``."""
    origins = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[_Origin]:
        return [origins.get(x, _Origin()) if isinstance(x, core.Var) else _Origin() for x in atoms]

    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        bodies = list(core.jaxprs_in_params(equation.params))
        ends = len(operands), len(equation.outvars)
        if len(bodies) == 1 and (len(bodies[0].invars), len(bodies[0].outvars)) == ends:
            results = _follow(bodies[0], operands, found)
        elif equation.primitive.name == "broadcast_in_dim":
            results = operands[:1]
        else:
            outputs = frozenset[int]().union(*(x.outputs for x in operands))
            targets = frozenset[int]().union(*(x.targets for x in operands))
            results = [_Origin(outputs, targets, math.prod(_shape(x))) for x in equation.outvars]
            if _is_elementwise(equation):
                found += _meetings_of(operands, _shape(equation.outvars[0]))
        origins.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _meetings_of(operands: list[_Origin], shape: tuple[int, ...]) -> list[_Meeting]:
    return [
        _Meeting(one.outputs, other.targets, shape, math.prod(shape) > max(one.size, other.size))
        for one in operands
        for other in operands
        if one.outputs and not one.targets and other.targets and not other.outputs
    ]


def _is_elementwise(equation: core.JaxprEqn) -> bool:
    if len(equation.outvars) != 1 or "dimension_numbers" in equation.params:  # products, lookups
        return False
    result = _shape(equation.outvars[0])
    shapes = [_shape(x) for x in equation.invars if _shape(x)]
    if any(len(shape) != len(result) for shape in shapes):
        return False
    return tuple(max(sizes) for sizes in zip(*shapes, strict=True)) == result


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())
