"""Which weights are the matrices of hidden layers, and what each of their axes means.

An optimizer sees only paths and shapes, so this follows the conventions of Flax, PyTorch and
Hugging Face. Where a layer has a bias, that tells which axes are its outputs.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from optim_jax._patterns import matches, select
from optim_jax._trees import PyTree, is_masked, variable_name
from optim_jax.errors import OptionError

Overrides: TypeAlias = Mapping[str, bool | str] | None
_Shape: TypeAlias = tuple[int, ...]
_ROLES = ("stack", "in", "out")
# Each of these is matched against a whole part of a path, in lower case and with underscores.
_VECTOR = re.compile(r"(.*_)?(bias|scale|gain|offset|gamma|beta)(_.*)?")
_NORM = re.compile(r"(.*norm|ln|bn|gn)(_?\d+|_f)?")
_EMBEDDING = re.compile(
    r"(.*_)?(emb|embed\w*|pos|positions?|position_\w*|table)(_.*|\d+)?"
    r"|wte|wpe|shared|tokens|\w*_token|relative_attention_bias"
)
_OUTPUT = re.compile(
    r"(\w*_)?(head|heads|classifier|logits|score|readout|unembed\w*|outputs?|outc?)(_\w*)?"
    r"|final\w*"
)
_ONLY_OUTPUT = re.compile(r"fc|decoder")  # as the name of the layer itself
_BLOCK = re.compile(r".*(attention|attn|mlp|ffn|block).*")
_QUERY = re.compile(r"query|key|value|w?(q|k|v|kv|qkv)(_proj|_einsum)?")
_MERGE = re.compile(r"out|output|w?o|(o|out)_proj")
_SHORT_BIAS = re.compile(r"(?<![a-z])b(?![a-z])")
_LEAST_VOCABULARY = 10_000


class Layout(NamedTuple):
    """How an array of ``shape`` is read as matrices.

    Each axis has one of the ``roles``: it counts the layer's inputs, its outputs, or the layers of
    a stack. ``kind`` says what sort of weight it is.
    """

    shape: _Shape
    roles: tuple[str, ...]
    kind: str

    @property
    def is_matrix(self) -> bool:
        return bool(self.roles)

    def axes(self, role: str) -> tuple[int, ...]:
        return tuple(i for i, own in enumerate(self.roles) if own == role)

    def size(self, role: str) -> int:
        return math.prod(self.shape[i] for i in self.axes(role))


def describe_matrices(params: optax.Params, matrices: Overrides = None) -> str:
    """List which weights :func:`muon`, :func:`normuon` and :func:`soap` treat as matrices.

    Args:
        params: The model's weights, or their shapes.
        matrices: That argument of the optimizer.

    Returns:
        A line for each weight, with its shape and what becomes of it.

    >>> params = {"attention/query/kernel": jnp.ones((32, 4, 8)), "head/kernel": jnp.ones((32, 9))}
    >>> print(describe_matrices(params))
    attention/query/kernel  (32, 4, 8)  matrix of 32 inputs and 32 outputs (in out out)
    head/kernel             (32, 9)     AdamW (output layer)
    """

    def verdict(layout: Layout) -> str:
        if not layout.is_matrix:
            return f"AdamW ({layout.kind})"
        count, inputs, outputs = map(layout.size, _ROLES)
        what = "matrix" if count == 1 else f"{count} matrices"
        return f"{what} of {inputs} inputs and {outputs} outputs ({' '.join(layout.roles)})"

    rows = [(name, str(x.shape), verdict(x)) for name, x in layouts(params, matrices).items()]
    widths = [max((len(row[i]) for row in rows), default=0) for i in range(2)]
    return "\n".join(f"{a:{widths[0]}}  {b:{widths[1]}}  {c}" for a, b, c in rows)


def check_overrides(matrices: Any) -> None:
    """Require a mapping from patterns to flags or to the roles of the axes."""
    if not isinstance(matrices, Mapping | None):
        raise OptionError(f"matrices must be a dict such as {{'head': False}}, got {matrices!r}")
    for pattern, value in (matrices or {}).items():
        roles = set(value.split()) if isinstance(value, str) else set()
        if not isinstance(value, bool) and roles - {"stack"} != {"in", "out"}:
            raise OptionError(
                f"matrices[{pattern!r}] must be True, False, or a word for each axis as in "
                f"'stack in out', got {value!r}"
            )


def layouts(params: optax.Params, matrices: Overrides) -> dict[str, Layout]:
    """The layout of each leaf, in their order. That of a weight for AdamW has no roles."""
    check_overrides(matrices)
    nodes = jax.tree.leaves_with_path(params, is_leaf=is_masked)
    # Frozen weights are None, and a pattern may still name them.
    select("matrices", list(matrices or ()), (variable_name(path) for path, _ in nodes))
    weights = {variable_name(path): w for path, w in jax.tree.leaves_with_path(params)}
    if len(weights) != len(jax.tree.leaves(params)):
        raise ValueError("two weights have the same path, so patterns cannot tell them apart")
    model = _Model(weights, [variable_name(path) for path, _ in nodes])

    def layout(name: str, w: PyTree) -> Layout:
        shape = jnp.shape(w)
        kind = model.kind(name)
        wish = next((x for key, x in (matrices or {}).items() if matches(name, key)), None)
        if wish is False:
            return Layout(shape, (), "as asked")
        if kind in ("vector", "complex") and not (
            isinstance(wish, str) and name in (matrices or ())
        ):
            return Layout(shape, (), kind)
        if not isinstance(wish, str):
            return Layout(shape, model.roles(name) if wish or kind == "hidden" else (), kind)
        if kind == "complex" or len(wish.split()) != len(shape):
            found = f"{jnp.result_type(w)} of shape {shape}"
            raise OptionError(f"matrices gives {name} the axes {wish!r}, but it is {found}")
        return Layout(shape, tuple(wish.split()), kind)

    return {name: layout(name, w) for name, w in weights.items()}


def _parts(name: str) -> tuple[str, ...]:
    """The modules of a path and then the leaf, as in ``("blocks", "0", "layer_norm", "scale")``."""
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return tuple(part for part in re.split(r"[/.]", snake) if part not in ("params", "~"))


def _words(parts: tuple[str, ...]) -> list[str]:
    """The module's name and the leaf's, less the numbers of lists."""
    return ["", "", *(part for part in parts if not part.isdigit())][-2:]


def _series(part: str) -> tuple[str, int] | None:
    """The stem and the number of ``dense_2``, ``fc2`` or ``2``."""
    found = re.fullmatch(r"(.*?)(\d+)", part)
    return (found[1], int(found[2])) if found else None


class _Model:
    """What the paths and shapes of all ``weights`` tell. ``names`` includes the frozen ones."""

    def __init__(self, weights: Mapping[str, Any], names: list[str]) -> None:
        self._weights = weights
        self._shapes = {_parts(name): jnp.shape(w) for name, w in weights.items()}
        self._below: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        for parts in self._shapes:
            for i in range(len(parts)):
                self._below.setdefault(parts[:i], []).append(parts)
        self._has_biases = any(len(x) == 2 and self._bias(p) for p, x in self._shapes.items())
        # Hugging Face's GPT-2 stores (in, out), and only its oblong layers show that.
        self._turned = {_words(p)[0] for p in self._shapes if self._is_turned(p)}
        frozen = {_parts(name) for name in names if name not in weights}
        layers = [p for p in self._shapes if not self._is_vector(p) and not self._is_embedding(p)]
        self._outputs = self._output_layers(layers, frozen)

    def kind(self, name: str) -> str:
        parts = _parts(name)
        if jnp.iscomplexobj(self._weights[name]):
            return "complex"
        if self._is_vector(parts):
            return "vector"
        if self._is_embedding(parts):
            return "embedding"
        if parts in self._outputs:
            return "output layer"
        layout = Layout(self._shapes[parts], self._roles(parts), "")
        return "hidden" if min(layout.size("in"), layout.size("out")) > 1 else "one row"

    def roles(self, name: str) -> tuple[str, ...]:
        return self._roles(_parts(name))

    def _is_vector(self, parts: tuple[str, ...]) -> bool:
        """Biases and gains have more axes than one in a stack, or with a heads axis."""
        module, leaf = _words(parts)
        is_gain = leaf != "kernel" and _NORM.fullmatch(module)
        shape = self._shapes[parts]
        if len(shape) < 2 or 0 in shape or is_gain or _VECTOR.fullmatch(leaf):
            return True
        # A "b1" beside a "w1" is a bias, and a "lora_b" beside a "lora_a" is not.
        weight = _SHORT_BIAS.sub("w", leaf)
        return weight != leaf and (*parts[:-1], weight) in self._shapes

    def _is_embedding(self, parts: tuple[str, ...]) -> bool:
        module, leaf = _words(parts)
        shape = self._shapes[parts]
        is_patches = any(part.startswith("patch_embed") for part in parts)
        if is_patches or _EMBEDDING.fullmatch(leaf) or _EMBEDDING.fullmatch(module):
            return True
        if leaf == "kernel" or len(shape) != 2 or self._bias(parts) or _OUTPUT.fullmatch(module):
            return False
        is_table = shape[0] >= max(_LEAST_VOCABULARY, 8 * shape[1])
        return is_table or (leaf == "weight" and len(parts) == 2 and self._has_biases)

    def _output_layers(
        self, layers: list[tuple[str, ...]], frozen: set[tuple[str, ...]]
    ) -> set[tuple[str, ...]]:
        """Outside all blocks, those that are named as one, or else the last of a series."""

        def module(parts: tuple[str, ...]) -> tuple[str, ...]:
            return parts[:-1] if parts[-1] in ("kernel", "weight", "w") and parts[1:] else parts

        def is_named(path: tuple[str, ...]) -> bool:
            return any(map(_OUTPUT.fullmatch, path)) or bool(_ONLY_OUTPUT.fullmatch(path[-1]))

        def is_inside(path: tuple[str, ...]) -> bool:
            return any(map(_series, path[:-1])) or any(map(_BLOCK.fullmatch, path[:-1]))

        def is_last(path: tuple[str, ...]) -> bool:
            own = _series(path[-1])
            return own is None or own[1] == last[path[:-1], own[0]]

        outside = {p: module(p) for p in layers if not is_inside(module(p))}
        outside = {p: path for p, path in outside.items() if "stack" not in self._roles(p)}
        last: dict[Any, int] = {}
        for path in (*outside.values(), *map(module, frozen)):
            if own := _series(path[-1]):
                last[path[:-1], own[0]] = max(own[1], last.get((path[:-1], own[0]), 0))
        named = {p: path for p, path in outside.items() if is_named(path)}
        if named or any(is_named(path) and not is_inside(path) for path in map(module, frozen)):
            # In a list that has the name itself, each of the same shape is an ensemble's member.
            shapes = {self._shapes[p] for p, path in named.items() if is_last(path)}
            return {p for p in named if self._shapes[p] in shapes}
        numbered = {p for p, path in outside.items() if _series(path[-1]) and is_last(path)}
        is_dense = any(len(self._shapes[p]) == 2 for p in outside)
        return {p for p in numbered if len(self._shapes[p]) == 2 or not is_dense}

    def _roles(self, parts: tuple[str, ...]) -> tuple[str, ...]:
        shape = self._shapes[parts]
        module, leaf = _words(parts)
        if "weight" not in leaf and not (
            len(shape) == 3 and "experts" in parts and leaf != "kernel"
        ):
            stack, outputs = self._kernel_axes(parts)
            return (
                ("stack",) * stack + ("in",) * (len(shape) - stack - outputs) + ("out",) * outputs
            )
        if len(shape) == 3 and ("experts" in parts or self._bias(parts) == shape[:2]):
            return "stack", "out", "in"
        is_turned = self._is_turned(parts) or (module == "c_proj" and module in self._turned)
        return (("in", "out") if is_turned else ("out", "in")) + ("in",) * (len(shape) - 2)

    def _is_turned(self, parts: tuple[str, ...]) -> bool:
        """Whether a PyTorch weight has its outputs second, as a transposed convolution does."""
        shape = self._shapes[parts]
        return parts[-1:] == ("weight",) and shape[:1] != self._bias(parts) == shape[1:2]

    def _kernel_axes(self, parts: tuple[str, ...]) -> tuple[int, int]:
        """For Flax's order, ``(*stack, *inputs, *outputs)``, the numbers of the outer two."""
        shape = self._shapes[parts]
        module, leaf = _words(parts)
        name = module if leaf in ("kernel", "w") else leaf
        bias = self._bias(parts) or ()
        fits = [(n, len(bias) - n) for n in range(len(bias)) if len(bias) < len(shape)]
        fits = [(n, outputs) for n, outputs in fits if bias == shape[:n] + shape[-outputs:]]
        if fits:
            return fits[0] if _QUERY.fullmatch(name) else fits[-1]
        if len(shape) == 2:
            return 0, 1
        is_attention = bool(_QUERY.fullmatch(name) or _MERGE.fullmatch(name))
        is_window = "conv" in "/".join(parts[-2:]) or (len(shape) > 3 and shape[0] == shape[1])
        is_lone = len(shape) == 3 and not is_window and not is_attention
        stack = int(is_lone or self._is_in_stack(parts, is_attention and not is_window))
        has_heads = _QUERY.fullmatch(name) and not is_window and len(shape) - stack > 2
        return stack, 2 if has_heads else 1

    def _is_in_stack(self, parts: tuple[str, ...], is_attention: bool) -> bool:
        """Whether a module above has one first axis throughout, even where a lone one would not."""
        for depth in reversed(range(len(parts))):
            below = self._below[parts[:depth]]
            shapes = [self._shapes[p] for p in below]
            if any(len(x) < 2 or x[0] != shapes[0][0] for x in shapes):
                return False
            names = {word for p in below for word in _words(p)}
            has_both = any(map(_QUERY.fullmatch, names)) and any(map(_MERGE.fullmatch, names))
            if "scale" in names or (is_attention and has_both):
                return True
        return False

    def _bias(self, parts: tuple[str, ...]) -> _Shape | None:
        own = {"kernel": "bias", "weight": "bias", "w": "b"}.get(parts[-1] if parts else "")
        return self._shapes.get((*parts[:-1], own)) if own else None
