"""What a traced function computes, in a few figures that can be stored and compared."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_ACTIVATIONS = frozenset(["erf", "erfc", "expm1", "logistic", "tanh"])
# The other primitives only move values, and may come and go with a mesh or a dtype.
_ARITHMETIC = _ACTIVATIONS | frozenset(
    "abs add clamp conv_general_dilated cos div dot_general exp integer_pow log log1p max min mul "
    "neg pow reduce_max reduce_min reduce_sum rsqrt sign sin sort sqrt square sub".split()
)
_PER_DEVICE = ("pallas_call", "shard_map")
_LARGEST_CONSTANT = 2**20

Sources = frozenset[str]


class Computation:
    """The arithmetic that leads to the results of ``traced``.

    ``sources`` has a name, or None, for each of its arguments.

    Attributes:
        operations: How often each operation is applied to values from each set of named sources.
        constants: How often each floating-point number occurs.
        integers: The same for whole numbers.
        products: The sizes of each matrix product: its batch, its sum, and its two other sides.
        convolutions: The strides, padding and dilations of each convolution.
        activations: The smooth activation functions whose results reach a later layer.
        is_per_device: Whether a part is written for one device, so that its sizes follow the mesh.
    """

    def __init__(self, traced: core.ClosedJaxpr, sources: Sequence[str | None]) -> None:
        self.operations: Counter[str] = Counter()
        self.constants: Counter[str] = Counter()
        self.integers: Counter[str] = Counter()
        self.products: list[list[int]] = []
        self.convolutions: set[str] = set()
        self.activations: set[str] = set()
        self.is_per_device = False
        self._applied: set[str] = set()
        self._digest = hashlib.sha256()
        self._walk(traced, [frozenset([name] if name else []) for name in sources])

    @property
    def digest(self) -> str:
        """A hash of the floating-point constants in their order, arrays included."""
        return self._digest.hexdigest()

    def _walk(self, traced: Any, arguments: list[Sources]) -> list[Sources]:
        """Count a program's equations, and return the sources of each of its results."""
        program = getattr(traced, "jaxpr", traced)
        constants = dict(zip(program.constvars, getattr(traced, "consts", ()), strict=False))
        known = dict(zip(program.invars, arguments, strict=True))

        def read(atom: Any) -> Sources:
            if isinstance(atom, core.Literal):
                self._note_constant(atom.val)
                return frozenset()
            if atom in constants:
                self._note_constant(constants.pop(atom))
            return known.get(atom, frozenset())

        for equation in _needed(program):
            results = self._apply(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, program.outvars))

    def _apply(self, equation: core.JaxprEqn, arguments: list[Sources]) -> list[Sources]:
        name = equation.primitive.name
        joint = frozenset().union(*arguments)
        self.is_per_device |= name in _PER_DEVICE
        if joint and name in _ARITHMETIC:
            self.operations[f"{name} of {' and '.join(sorted(joint))}"] += 1
            self._note_layer(equation)
        results = [joint] * len(equation.outvars)
        # Calls, loops and branches hand on their operands in order, but for those of the condition.
        operands = arguments[1 if name == "cond" else equation.params.get("cond_nconsts", 0) :]
        followed = []
        for inner in _programs(equation):
            count = len(getattr(inner, "jaxpr", inner).invars)
            is_condition = inner is equation.params.get("cond_jaxpr")
            is_in_order = count == len(operands) and not is_condition
            found = self._walk(inner, operands if is_in_order else [joint] * count)
            if is_in_order and len(found) == len(results):
                followed.append(found)
        return [frozenset().union(*each) for each in zip(*followed, strict=True)] or results

    def _note_layer(self, equation: core.JaxprEqn) -> None:
        name = equation.primitive.name
        if name in _ACTIVATIONS:
            self._applied.add(name)
        if name == "dot_general":
            (summed, _), (shared, _) = equation.params["dimension_numbers"]
            left, right = (x.aval.shape for x in equation.invars)  # type: ignore[attr-defined]
            batch, inner = (math.prod(left[i] for i in axes) for axes in (shared, summed))
            sides = (math.prod(shape) // max(batch * inner, 1) for shape in (left, right))
            self.products.append([batch, inner, *sorted(sides)])
        if name == "conv_general_dilated":
            settings = (equation.params[x] for x in ("window_strides", "padding", "rhs_dilation"))
            form = "strides {}, padding {}, dilation {}"
            self.convolutions.add(form.format(*(np.array(x).tolist() for x in settings)))
        if name in ("dot_general", "conv_general_dilated"):
            self.activations |= self._applied

    def _note_constant(self, value: Any) -> None:
        is_here = not isinstance(value, jax.Array) or value.is_fully_addressable
        dtype = jnp.result_type(value)
        if not is_here or np.size(value) > _LARGEST_CONSTANT:
            return
        if jnp.issubdtype(dtype, jnp.floating):
            array = np.asarray(value).astype(np.float64)
            self._digest.update(array.tobytes())
            if array.size == 1:
                self.constants[number_text(abs(array.item()))] += 1
        elif jnp.issubdtype(dtype, jnp.integer) and np.size(value) == 1:
            self.integers[str(np.asarray(value).item())] += 1


def number_text(value: float) -> str:
    """A number with the digits that float32 keeps."""
    return f"{value:.7g}"


def _needed(program: core.Jaxpr) -> list[core.JaxprEqn]:
    """The equations on which the results depend."""
    live = {x for x in program.outvars if not isinstance(x, core.Literal)}
    needed = []
    for equation in reversed(program.eqns):
        if live.intersection(equation.outvars):
            needed.append(equation)
            live.update(x for x in equation.invars if not isinstance(x, core.Literal))
    return needed[::-1]


def _programs(equation: core.JaxprEqn) -> Iterator[Any]:
    """The programs within. Of those for several platforms, the last stands for all."""
    if equation.params.get("branches_platforms"):
        yield equation.params["branches"][-1]
        return
    for value in equation.params.values():
        for part in value if isinstance(value, tuple) else [value]:
            if isinstance(part, core.Jaxpr | core.ClosedJaxpr):
                yield part
