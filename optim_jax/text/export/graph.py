"""Writing an ONNX graph as ordinary expressions, with its matrices in float32 or in 8 bits."""

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from optim_jax.errors import MissingExtraError

_OPSETS = {"": 20, "ai.onnx.ml": 2}
_IR_VERSION = 9
_MIDDLE = np.uint8(128)  # both factors are unsigned, as other products can overflow without VNNI
_REACH = 127


def libraries() -> tuple[ModuleType, ModuleType]:
    """ONNX and its runtime."""
    try:
        import onnx
        import onnxruntime
        import tokenizers  # noqa: F401
    except ImportError:
        raise MissingExtraError.naming("Exporting", "export") from None
    return onnx, onnxruntime


class Value:
    """A tensor of a graph. Arithmetic, comparisons and indexing along the first axis add nodes."""

    def __init__(self, graph: "Graph", name: str) -> None:
        self.graph = graph
        self.name = name

    def __add__(self, other: Any) -> "Value":
        return self.graph("Add", self, other)

    def __sub__(self, other: Any) -> "Value":
        return self.graph("Sub", self, other)

    def __mul__(self, other: Any) -> "Value":
        return self.graph("Mul", self, other)

    def __truediv__(self, other: Any) -> "Value":
        """Between integers, this rounds towards zero."""
        return self.graph("Div", self, other)

    def __matmul__(self, other: Any) -> "Value":
        return self.graph("MatMul", self, other)

    def __lt__(self, other: Any) -> "Value":
        return self.graph("Less", self, other)

    def __gt__(self, other: Any) -> "Value":
        return self.graph("Greater", self, other)

    def __ge__(self, other: Any) -> "Value":
        return self.graph("GreaterOrEqual", self, other)

    def __getitem__(self, index: Any) -> "Value":
        return self.graph("Gather", self, index)

    def astype(self, dtype: Any) -> "Value":
        return self.graph("Cast", self, to=self.graph.type_of(dtype))

    def reshape(self, *shape: int) -> "Value":
        """A 0 keeps that axis."""
        return self.graph("Reshape", self, shape)

    def expand(self, *axes: int) -> "Value":
        return self.graph("Unsqueeze", self, axes)

    def sum(self, axis: int) -> "Value":
        return self.graph("ReduceSum", self, [axis], keepdims=0)

    def max(self, axis: int = 0) -> "Value":
        return self.graph("ReduceMax", self, [axis], keepdims=0)

    def cumsum(self, axis: int = 0, exclusive: bool = False) -> "Value":
        return self.graph("CumSum", self, axis, exclusive=int(exclusive))

    def compress(self, flags: "Value") -> "Value":
        """The entries that are flagged, in one axis."""
        return self.graph("Compress", self, flags.reshape(-1))


class Graph:
    """Collects nodes and constants. Python's integers become int64, and its floats float32."""

    def __init__(self, int8: bool) -> None:
        self._onnx = libraries()[0]
        self._int8 = int8
        self._names = map("v{}".format, itertools.count())
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []

    def __call__(self, operation: str, *inputs: Any, **attributes: Any) -> Value:
        """Add a node. An input that is not a :class:`Value` is a constant."""
        names = [(x if isinstance(x, Value) else self.constant(x)).name for x in inputs]
        name = next(self._names)
        self._nodes.append(self._onnx.helper.make_node(operation, names, [name], **attributes))
        return Value(self, name)

    def type_of(self, dtype: Any) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def constant(self, values: Any) -> Value:
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        name = next(self._names)
        self._constants.append(self._onnx.numpy_helper.from_array(array, name))
        return Value(self, name)

    def input(self, name: str, *shape: str) -> Value:
        """Add an input of integers, whose axes have these names and any size."""
        self._inputs.append(self._described(name, np.int64, shape))
        return Value(self, name)

    def range(self, stop: Value) -> Value:
        return self("Range", 0, stop, 1)

    def where(self, flags: Value, this: Any, that: Any) -> Value:
        return self("Where", flags, this, that)

    def lookup(self, table: np.ndarray, rows: Value) -> Value:
        """Rows of a table of embeddings."""
        if not self._int8:
            return self("Gather", table, rows)
        codes, steps = _in_8_bits(table, axis=1)
        return (self("Gather", codes, rows).astype("f4") - 128.0) * self("Gather", steps, rows)

    def linear(self, x: Value, kernel: np.ndarray, bias: np.ndarray) -> Value:
        """A layer on the rows of a matrix. In 8 bits each row has its own scale, so none affects
        another's result."""
        if not self._int8:
            return self("Gemm", x, kernel, bias)
        codes, steps = _in_8_bits(kernel, axis=0)
        step = self("Max", self("Abs", x).max(1), 1e-20).expand(1) / float(_REACH)
        rounded = self("QuantizeLinear", x / step, 1.0, _MIDDLE)
        product = self("MatMulInteger", rounded, codes, _MIDDLE, _MIDDLE)
        return product.astype("f4") * step * steps + bias

    def serialized(self, outputs: dict[str, tuple[Value, Sequence[str | int]]]) -> bytes:
        """The model's file, with these outputs of float32 by name, each with its shape."""
        helper = self._onnx.helper
        ends = [helper.make_node("Identity", [x.name], [name]) for name, (x, _) in outputs.items()]
        described = [self._described(name, "f4", shape) for name, (_, shape) in outputs.items()]
        graph = helper.make_graph(
            self._nodes + ends, "classifier", self._inputs, described, self._constants
        )
        opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
        about = {"producer_name": "optim-jax", "ir_version": _IR_VERSION}
        return helper.make_model(graph, opset_imports=opsets, **about).SerializeToString()

    @property
    def size(self) -> int:
        """The bytes of its constants."""
        return sum(constant.ByteSize() for constant in self._constants)

    def _described(self, name: str, dtype: Any, shape: Sequence[str | int]) -> Any:
        return self._onnx.helper.make_tensor_value_info(name, self.type_of(dtype), shape)


def _in_8_bits(matrix: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    steps = np.maximum(np.abs(matrix).max(axis, keepdims=True), 1e-20) / _REACH
    return (np.rint(matrix / steps) + _MIDDLE).astype(np.uint8), steps
