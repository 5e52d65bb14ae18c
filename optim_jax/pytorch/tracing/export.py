"""From a snapshot of a module to its graphs, through ``torch.export``."""

import contextlib
import dataclasses
import io
import logging
import operator
import pickle
import random
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from optim_jax._patterns import listing
from optim_jax._trees import PyTree
from optim_jax.pytorch.modules.graph import Graph, Operation, Results, Scores, Value
from optim_jax.pytorch.modules.output import Output
from optim_jax.pytorch.modules.pruning import pruned
from optim_jax.pytorch.operations.registry import Lowering, lowering_for
from optim_jax.pytorch.tensors import to_numpy
from optim_jax.pytorch.tracing.arguments import Arguments, Signature
from optim_jax.pytorch.tracing.exportable import exportable
from optim_jax.pytorch.tracing.snapshot import Snapshot

_aten = torch.ops.aten
_ASSERTIONS = ("aten._assert_async.", "aten._assert_scalar.")
_CASTS = ("aten._to_copy.default", "aten.clone.default", "aten.alias.default")
# What the graph does with the numbers that it takes out of tensors, beside Python's operators.
_ON_NUMBERS = {torch.sym_float: jnp.asarray, torch.sym_not: jnp.logical_not}
_ON_NUMBERS |= {torch.sym_max: jnp.maximum, torch.sym_min: jnp.minimum}
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_WITHOUT_DATA = "Compiled code has fixed shapes and branches: use torch.where or a mask"


class Graphs:
    """A model's graph for each mode and signature. Each is exported when it is first needed."""

    def __init__(self, snapshot: Snapshot, arguments: Arguments) -> None:
        self._snapshot = snapshot
        self._arguments = arguments
        self._graphs: dict[tuple[Signature, bool], Graph] = {}

    def __call__(self, inputs: Any, training: bool) -> tuple[Graph, list[Any]]:
        """The graph for ``inputs``, and their arrays in its order."""
        signature, arrays = self._arguments.signature(inputs)
        if (signature, training) not in self._graphs:
            self._graphs[signature, training] = self._export(signature, training)
        return self._graphs[signature, training], arrays

    def _export(self, signature: Signature, training: bool) -> Graph:
        model = self._snapshot.model
        structures = []

        def flat(*tensors: torch.Tensor) -> list[torch.Tensor]:
            args, kwargs = self._arguments.filled(signature, tensors)
            with exportable(model), _without_python_draws():
                leaves, structure = jax.tree.flatten(as_pytree(model(*args, **kwargs)))
                leaves = [x.clone() for x in leaves]  # one may be a buffer that changes on leaving
            structures.append(structure)
            return leaves

        with self._snapshot.installed(training, None) as tensors, _quietly():
            root = _Root(model, flat)
            firsts = {id(x): name for name, x in tensors.items()}
            every = root.named_parameters(remove_duplicate=False)
            every = [*every, *root.named_buffers(remove_duplicate=False)]
            names = {name: firsts[id(x)] for name, x in every}
            inputs = tuple(torch.empty(x.shape, dtype=x.dtype) for x in signature.types())
            try:
                program = torch.export.export(root, inputs, strict=False)
                _detach_under_no_grad(program.graph_module)
                program = program.run_decompositions(_decompositions())
            except Exception as error:
                raise _refusal(error, training) from error
        return _graph_of(program, names, structures[-1])


class _Root(torch.nn.Module):
    """A function from tensors to tensors that calls ``model``, as the export takes it."""

    def __init__(self, model: torch.nn.Module, function: Callable[..., list[torch.Tensor]]) -> None:
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self.function(*tensors)


def as_pytree(output: Any) -> PyTree:
    """A model's output in containers that JAX knows, with a tensor at each leaf."""
    if output is None or isinstance(output, torch.Tensor):
        return output
    if isinstance(output, bool | int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        return torch.tensor(output)
    if dataclasses.is_dataclass(output):
        fields = {x.name: getattr(output, x.name) for x in dataclasses.fields(output)}
        return Output(as_pytree(fields | dict(output if isinstance(output, Mapping) else {})))
    if isinstance(output, Mapping):
        return {key: as_pytree(x) for key, x in output.items()}
    if isinstance(output, tuple | list) and not isinstance(
        output, torch.nn.utils.rnn.PackedSequence
    ):
        parts = map(as_pytree, output)
        if hasattr(output, "_fields"):
            return type(output)(*parts)
        return list(parts) if isinstance(output, list) else tuple(parts)
    if any(kind.__module__ == "transformers.cache_utils" for kind in type(output).__mro__):
        return None  # the keys and values that it keeps for generation
    raise NotImplementedError(
        f"the model returns a {type(output).__name__}, but only tensors and numbers can come out "
        "of it, in tuples, lists, dicts and dataclasses"
    )


@contextlib.contextmanager
def _without_python_draws() -> Iterator[None]:
    """A graph would have one such draw for all its steps."""
    before = random.getstate(), np.random.get_state()
    try:
        yield
        if pickle.dumps(before) != pickle.dumps((random.getstate(), np.random.get_state())):
            raise NotImplementedError(
                "the model draws from Python's or NumPy's random numbers, which compiled code "
                "cannot. Draw with torch.rand, or move that part into the loader"
            )
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The export warns of its own inner workings, and prints its graph when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _refusal(error: Exception, training: bool) -> ValueError:
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if not x.filename.startswith((*_LIBRARIES, "<", contextlib.__file__))]
    place = f" at {own[-1].filename}:{own[-1].lineno}, `{own[-1].line}`" if own else ""
    mode = "training" if training else "evaluation"
    if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
        return ValueError(
            f"in {mode}, the model's control flow depends on the data{place}. {_WITHOUT_DATA}"
        )
    return ValueError(f"in {mode}, the model cannot be exported{place}: {error}")


def _detach_under_no_grad(module: torch.fx.GraphModule) -> None:
    """The decomposition forgets which parts ran under ``torch.no_grad``."""
    for parent in [x for x in module.modules() if isinstance(x, torch.fx.GraphModule)]:
        wraps = torch.ops.higher_order.wrap_with_set_grad_enabled
        for node in parent.graph.find_nodes(op="call_function", target=wraps):
            if node.args[0]:
                continue
            body = getattr(parent, node.args[1].target)
            with body.graph.inserting_before(end := body.graph.output_node()):
                for result in end.all_input_nodes:
                    if isinstance(result.meta.get("val"), torch.Tensor):
                        detached = body.graph.call_function(_aten.detach.default, (result,))
                        detached.meta = dict(result.meta)
                        end.replace_input_with(result, detached)
            body.recompile()


def _decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions().materialize()
    return {op: function for op, function in table.items() if lowering_for(str(op)) is None}


def _graph_of(program: Any, names: Mapping[str, str], structure: Any) -> Graph:
    """``names`` has the first name of each of the exported module's parameters and buffers."""
    nodes = {node.name: node for node in program.graph.nodes}
    end = program.graph.output_node()
    assertions = [x for x in nodes.values() if str(x.target).startswith(_ASSERTIONS)]
    needed = {end, *assertions}
    for node in reversed(nodes.values()):
        if node in needed:
            needed.update(node.all_input_nodes)
    calls = [x for x in nodes.values() if x in needed and x.op == "call_function"]
    calls = [x for x in calls if x.target is not operator.getitem and _results(x)]
    _require_rules(calls)

    inputs = []
    weights = {}
    constants = {}
    for spec in program.graph_signature.input_specs:
        node = nodes[spec.arg.name]
        if spec.kind is InputKind.USER_INPUT:
            inputs.append(_value(node))
        elif node in needed and spec.target in names:
            weights[_value(node)] = names[spec.target]
        elif node in needed:
            constants[_value(node)] = to_numpy(program.constants[spec.target])

    leaves = []
    buffers = {}
    for spec, node in zip(program.graph_signature.output_specs, end.args[0], strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            leaves.append(node)
        elif spec.kind is OutputKind.BUFFER_MUTATION and spec.target in names:
            buffers[names[spec.target]] = node
        elif spec.kind is not OutputKind.USER_INPUT_MUTATION:
            raise ValueError(
                f"the model changes {spec.target.removeprefix('model.')} in its forward pass, "
                "where only a buffer may change. An embedding's max_norm does that too"
            )
    output = jax.tree.unflatten(structure, leaves)
    conditions = {}
    for node in assertions:
        condition, message = (*node.args, "")[:2]
        conditions[f"{message} ({node.name} in {_module(node)})"] = condition
    loss = _own_loss(output)
    results = _with_values(Results(output, buffers, conditions, loss, _scores(loss)))
    return Graph(inputs, weights, constants, pruned(list(map(_operation, calls)), results), results)


def _own_loss(output: PyTree) -> Node | None:
    """The entry named ``loss``, or else the only floating-point number at the top."""
    if isinstance(output, Mapping) or hasattr(output, "_fields"):
        entries = [getattr(output, "_asdict", lambda: output)().get("loss")]
    else:
        entries = list(output) if isinstance(output, tuple | list) else [output]
    values = {x: _value(x) for x in entries if isinstance(x, Node)}
    losses = [x for x, v in values.items() if not v.shape and jnp.issubdtype(v.dtype, jnp.floating)]
    return losses[0] if len(losses) == 1 else None


def _scores(loss: Node | None) -> Scores | None:
    while loss is not None and str(loss.target) in _CASTS:
        loss = loss.args[0]
    if loss is None or loss.target is not _aten.cross_entropy_loss.default:
        return None
    logits, targets, weight, reduction, ignore_index, _ = bound(
        loss.target, loss.args, loss.kwargs
    )[0]
    is_mean_over_classes = reduction == 1 and not targets.meta["val"].is_floating_point()
    return Scores(logits, targets, weight, ignore_index) if is_mean_over_classes else None


def _lowering(node: Node) -> Lowering | None:
    if node.target in _ON_NUMBERS or getattr(node.target, "__module__", None) == "_operator":
        return Lowering(_ON_NUMBERS.get(node.target, node.target))
    return lowering_for(str(node.target))


def _require_rules(calls: list[Node]) -> None:
    unknown: dict[str, dict[str, None]] = defaultdict(dict)
    for node in calls:
        if not all(isinstance(n, int) for value in _results(node) for n in value.shape):
            source = node.meta.get("stack_trace", "").split("\n", 2)[-1]  # less the root's frame
            raise ValueError(
                f"the shape that {node.target} gives in {_module(node)} depends on the data. "
                f"{_WITHOUT_DATA}, or a loss's ignore_index\n{source}"
            )
        if _lowering(node) is None:
            unknown[str(node.target)][_module(node)] = None
    if unknown:
        lines = [f"{name}, in {listing(modules)}" for name, modules in unknown.items()]
        advice = "give each a JAX function with optim_jax.pytorch.register_op"
        raise ValueError("\n  ".join(["the model has unknown operations:", *lines, advice]))


def _module(node: Node) -> str:
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    name = path.removeprefix("model").lstrip(".") or "the model itself"
    return f"{name} ({kind.rpartition('.')[2]})" if path else name


def bound(operation: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Every argument in an operation's schema, by position unless it can only be named."""
    positional = list(args)
    named = {}
    for argument in operation._schema.arguments[len(args) :]:  # noqa: SLF001
        value = kwargs.get(argument.name, argument.default_value)
        if argument.kwarg_only:
            named[argument.name] = value
        else:
            positional.append(value)
    return tuple(positional), named


def _operation(node: Node) -> Operation:
    args = node.args
    kwargs = dict(node.kwargs)
    if hasattr(node.target, "overloadpacket"):
        args, kwargs = bound(node.target, args, kwargs)
    if node.target is _aten.as_strided.default:
        source = args[0].meta["val"]
        kwargs["storage"] = source.stride(), source.storage_offset()
    lowering = _lowering(node)
    assert lowering is not None
    args, kwargs = torch.fx.node.map_aggregate((args, kwargs), _argument)
    args = _with_tuples(args)
    kwargs = {name: _with_tuples(x) for name, x in kwargs.items()}
    return Operation(str(node.target), lowering, args, kwargs, _results(node), _module(node))


def _argument(x: Any) -> Any:
    if isinstance(x, Node):
        return _value(x)
    return dtype_of(x) if isinstance(x, torch.dtype) else x


def _with_tuples(x: Any) -> Any:
    return tuple(map(_with_tuples, x)) if isinstance(x, tuple | list) else x


def _with_values(tree: PyTree) -> PyTree:
    return jax.tree.map(_argument, tree)


def dtype_of(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def _value(node: Node) -> Value:
    if node.target is operator.getitem:
        return _results(node.args[0])[node.args[1]]
    return _results(node)[0]


def _results(node: Node) -> list[Value]:
    def value(index: int, x: Any) -> Value:
        if isinstance(x, torch.Tensor):
            return Value(node.name, index, tuple(x.shape), dtype_of(x.dtype))
        kinds = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
        return Value(node.name, index, (), np.dtype(kinds.get(type(x), type(x))))

    result = node.meta.get("val")
    if result is None:
        return []
    return list(map(value, range(2**31), result if isinstance(result, tuple | list) else [result]))
