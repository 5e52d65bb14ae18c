"""Computing only the one position that a model reads of its last layers.

A classifier such as BERT's or ViT's takes the first token's vector. From the last attention on,
each token is computed by itself, so the others need not be.
"""

import dataclasses
from typing import Any, NamedTuple

import jax

from optim_jax._trees import PyTree
from optim_jax.pytorch.modules.graph import Operation, Value
from optim_jax.pytorch.operations.registry import Lowering

_ELEMENTWISE = "add sub mul div pow gelu relu silu tanh sigmoid native_dropout clone alias _to_copy"
_BY_VECTOR = "linear layer_norm rms_norm"  # along the last axis of their first argument


class _Position(NamedTuple):
    """One index along an axis, which is counted from the end and is not the last."""

    axis: int
    number: int


def pruned(operations: list[Operation], results: PyTree) -> list[Operation]:
    """The same computation, in which a ``select`` takes effect as early as it can."""
    read: dict[Value, _Position | None] = dict.fromkeys(_values(results))
    narrowed: dict[int, _Position] = {}
    for i, operation in reversed(list(enumerate(operations))):
        positions = {read[value] for value in operation.results if value in read}
        position = positions.pop() if len(positions) == 1 else None
        if position is not None and _is_by_position(operation):
            narrowed[i] = position
        else:
            position = _selected(operation)
        for value in _values((operation.args, operation.kwargs)):
            own = position if _spans(operation, value, position) else None
            read[value] = own if read.get(value, own) == own else None

    result: list[Operation] = []
    cut: dict[tuple[Value, _Position], Value] = {}

    def at(value: Value, position: _Position) -> Value:
        shape = list(value.shape)
        shape[position.axis] = 1
        name = f"{value.name} at {position}"
        cut[value, position] = dataclasses.replace(value, name=name, shape=tuple(shape))
        return cut[value, position]

    for i, operation in enumerate(operations):
        position = narrowed.get(i)
        if position is not None:
            args = list(operation.args)
            for j, x in enumerate(args):
                if _spans(operation, x, position):
                    if (x, position) not in cut:
                        result.append(_taking(x, position, at(x, position)))
                    args[j] = cut[x, position]
            values = [at(value, position) for value in operation.results]
            operation = operation._replace(args=tuple(args), results=values)
        elif (position := _selected(operation)) and (operation.args[0], position) in cut:
            operation = operation._replace(
                args=(cut[operation.args[0], position], position.axis, 0)
            )
        result.append(operation)
    return result


def _values(tree: PyTree) -> list[Value]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, Value)]


def _is_among(operation: Operation, names: str) -> bool:
    return operation.name.rpartition(".")[0] in [f"aten.{name}" for name in names.split()]


def _is_by_position(operation: Operation) -> bool:
    if _is_among(operation, "layer_norm rms_norm"):
        return len(operation.args[1]) == 1
    if _is_among(operation, "linear"):
        return len(operation.args[1].shape) == 2 and all(
            len(bias.shape) == 1 for bias in _values(operation.args[2:])
        )
    return _is_among(operation, _ELEMENTWISE)


def _selected(operation: Operation) -> _Position | None:
    if not _is_among(operation, "select") or isinstance(operation.args[2], Value):
        return None
    x, dim, index = operation.args
    axis = dim % len(x.shape) - len(x.shape)
    return _Position(axis, index % x.shape[axis]) if axis < -1 and x.shape[axis] > 1 else None


def _spans(operation: Operation, x: Any, position: _Position | None) -> bool:
    """Whether the argument ``x`` has the axis of ``position``, and is not broadcast along it."""
    if position is None or not isinstance(x, Value) or len(x.shape) < -position.axis:
        return False
    is_weight = _is_among(operation, _BY_VECTOR) and x is not operation.args[0]
    return x.shape[position.axis] > 1 and not is_weight


def _taking(x: Value, position: _Position, result: Value) -> Operation:
    arguments = x, position.number, position.axis
    return Operation("take", Lowering(jax.lax.index_in_dim), arguments, {}, [result], "")
