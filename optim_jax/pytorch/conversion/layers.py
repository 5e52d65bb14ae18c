"""The layers whose weights PyTorch and Flax divide or arrange in different ways."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from optim_jax.pytorch.conversion import ports
from optim_jax.pytorch.conversion.links import usual_layout
from optim_jax.pytorch.conversion.naming import RECURRENT, Parts, Paths, loosely, parts
from optim_jax.pytorch.layout import Rearrange, is_kernel

_ATTENTION = {
    ("in_proj_weight",): ("query/kernel", "key/kernel", "value/kernel"),
    ("in_proj_bias",): ("query/bias", "key/bias", "value/bias"),
    ("q_proj_weight",): ("query/kernel",),
    ("k_proj_weight",): ("key/kernel",),
    ("v_proj_weight",): ("value/kernel",),
    ("out_proj", "weight"): ("out/kernel",),
    ("out_proj", "bias"): ("out/bias",),
}
# Flax's recurrent cells: the names of the input's and the hidden state's layer for each gate, in
# PyTorch's order of gates. The last two have one layer for all gates.
_CELLS = (
    (("ii", "hi"), ("if", "hf"), ("ig", "hg"), ("io", "ho")),
    (("ii", "hi"), ("if_", "hf"), ("ig", "hg"), ("io", "ho")),
    (("ir", "hr"), ("iz", "hz"), ("in", "hn")),
    (("dense_i", "dense_h"),),
    (("i", "h"),),
)


def layout_of(path: str, shape: tuple[int, ...], leaf: Any) -> Rearrange:
    """The layout of one tensor in one leaf, where Flax's attention gives its heads an axis."""
    usual, target, layer = usual_layout(path), np.shape(leaf), parts(f"/{path}")[-2]
    if layer not in ("query", "key", "value", "out") or not 1 < len(target) == len(shape) + 1:
        return usual
    at = 0 if layer == "out" else len(shape) - 1
    merged = (*target[:at], math.prod(target[at : at + 2]), *target[at + 2 :])
    return (lambda x: usual(x).reshape(target)) if merged == shape[::-1] else usual


def packed(
    name: Parts, shape: tuple[int, ...], paths: Paths, leaves: Mapping[str, Any]
) -> dict[str, Rearrange]:
    """The leaves of an attention's or a recurrent layer's tensor, if ``paths`` has them all."""
    found = _in_cell(name, paths, leaves) or _in_attention(name, paths)
    if not found or None in found or not shape or shape[0] % len(found):
        return {}
    piece = (shape[0] // len(found), *shape[1:])

    def take(index: int, layout: Rearrange, tensor: np.ndarray) -> np.ndarray:
        return layout(np.split(tensor, len(found))[index])

    return {
        path: partial(take, index, layout_of(path, piece, leaves[path]))
        for index, path in enumerate(filter(None, found))
    }


def is_recurrent_bias(name: str) -> bool:
    """Whether PyTorch adds this tensor to another, so that Flax may keep only their sum."""
    tensor = RECURRENT.fullmatch(parts(name)[-1])
    return tensor is not None and tensor[1] == "bias"


def twin(name: str) -> str:
    """The other bias of a recurrent layer."""
    return re.sub(r"bias_([ih])h(?=\w*$)", lambda x: "bias_hh" if x[1] == "i" else "bias_ih", name)


def stored_as_kernels(modules: Mapping[str, Any], weights: Mapping[str, Any]) -> set[str]:
    """The weights of Hugging Face's ``Conv1D``, a linear layer that is stored ``(in, out)``.

    A ``state_dict`` shows them by GPT-2's names, if attention's packed matrix is wide.
    """
    own = (name for name, module in modules.items() if type(module).__name__ == "Conv1D")
    found = {f"{name}.weight".lstrip(".") for name in own}
    packs = (np.shape(x) for name, x in weights.items() if parts(name)[-2:] == ("c_attn", "weight"))
    if any(len(shape) == 2 and shape[1] == 3 * shape[0] for shape in packs):
        found |= set(filter(re.compile(r"(^|\.)([cq]_attn|c_proj|c_fc)\.weight$").search, weights))
    return found


def is_transposed(module: Any) -> bool:
    """Whether a live module is a ``ConvTranspose1d``, ``2d`` or ``3d``."""
    return getattr(module, "transposed", None) is True


def is_transposed_weight(
    name: str, shapes: Mapping[str, tuple[int, ...]], module: Any, path: str, leaf: Any
) -> bool:
    """Whether a tensor goes from a transposed convolution to a kernel, as far as anything tells."""
    shape = shapes[name]
    if len(shape) < 3 or not is_kernel(path) or parts(name)[-1] != "weight":
        return False
    if module is not None:
        return is_transposed(module)
    if "padding" in (settings := ports.settings_of(leaf)):
        return "transpose_kernel" in settings
    has_its_bias = shapes.get(name.removesuffix("weight") + "bias") == shape[1:2] != shape[:1]
    return has_its_bias or bool(re.search("conv_?transpose|deconv", f"{name} {path}".lower()))


def transpose_kernel(shape: tuple[int, ...], leaf: Any) -> bool | None:
    """That argument of the ``ConvTranspose`` that has ``leaf``, or None if nothing tells it."""
    if (known := ports.settings_of(leaf).get("transpose_kernel")) is not None:
        return known
    return None if shape[0] == shape[1] else np.shape(leaf)[-2:] != shape[:2]


def _in_attention(name: Parts, paths: Paths) -> list[str | None]:
    for end, leaves in _ATTENTION.items():
        if name[-len(end) :] == end:
            return [paths.find(*name[: -len(end)], *parts(leaf)) for leaf in leaves]
    return []


def _in_cell(name: Parts, paths: Paths, leaves: Mapping[str, Any]) -> list[str | None]:
    if not (tensor := RECURRENT.fullmatch(name[-1])):
        return []
    kind, side, place = tensor[1], "ih".index(tensor[2]), (int(tensor[3] or 0), bool(tensor[4]))
    cells = [
        (cell, gates)
        for cell in dict.fromkeys(parts(path)[:-2] for path in paths.all)
        if _place(cell, name[:-1]) == place
        for gates in _CELLS
        if all(paths.find(*cell, layer, "kernel") for gate in gates for layer in gate)
    ]
    if len(cells) != 1:
        return []
    ((cell, gates),) = cells
    if kind == "weight":
        return [paths.find(*cell, gate[side], "kernel") for gate in gates]
    own, other = ([paths.find(*cell, gate[i], "bias") for gate in gates] for i in (side, 1 - side))
    rows, columns = np.shape(leaves[paths.find(*cell, gates[0][1], "kernel") or ""])
    if columns * len(gates) == 3 * rows:  # a GRU's reset gate scales one of its last two biases
        other[-1] = None
    return [mine or theirs for mine, theirs in zip(own, other, strict=True)]


def _place(cell: Parts, module: Parts) -> tuple[int, bool] | None:
    """The layer and direction that a cell's path shows, if it lies in ``module``."""
    path, above = (tuple(filter(None, loosely((*x, "")))) for x in (cell, module))
    if path[: len(above)] != above:
        return None
    rest = "/".join(path[len(above) :])
    layer = re.search(r"\d+", rest)
    return int(layer[0]) if layer else 0, "backward" in rest or "reverse" in rest
