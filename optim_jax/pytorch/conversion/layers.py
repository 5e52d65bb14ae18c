"""The layers on both sides: how their weights are arranged, and whether their settings agree.

A conversion is given only ``params``, which are plain dicts of arrays. ``as_function`` therefore
notes here, for as long as each array lives, the settings of the layer that it came from.
"""

import math
import re
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from optim_jax._patterns import listing
from optim_jax.pytorch.conversion.mapping import TensorMapping, usual_layout
from optim_jax.pytorch.conversion.naming import RECURRENT, Parts, Paths, loosely, parts
from optim_jax.pytorch.layout import Rearrange, is_kernel

_settings: dict[int, Mapping[str, Any]] = {}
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
SETTINGS = ("heads", "epsilon", "num_groups", "strides", "kernel_dilation", "padding", "activation")
_IN_CONFIG = {
    "heads": re.compile(r"(^|_)(n|num|attention|value|kv)_heads?$"),
    "epsilon": re.compile(r"norm_eps(ilon)?$"),
}
_NAMED = {"n_head": "heads", "layer_norm_epsilon": "epsilon", "activation_function": "activation"}
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_ACTIVATIONS = {
    "ReLU": "relu",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "SiLU": "silu",
    "GELU": "gelu",
    "ELU": "elu",
    "LeakyReLU": "leaky_relu",
    "Softplus": "softplus",
}
# The arguments with which PyTorch's activations are JAX's functions of their names.
_AS_IN_JAX = {"approximate": "tanh", "alpha": 1, "negative_slope": 0.01, "beta": 1}


def note(leaf: Any, settings: Mapping[str, Any]) -> None:
    """Remember the settings of an array's layer. They must not refer to the array."""
    if not settings:
        return
    if id(leaf) not in _settings:
        weakref.finalize(leaf, _settings.pop, id(leaf))
    _settings[id(leaf)] = settings


def settings_of(leaf: Any) -> Mapping[str, Any]:
    """The settings of an array's layer, under Flax's names, or none if they were not noted."""
    return _settings.get(id(leaf), {})


class Renaming(dict[str, str]):
    """A model's own ``rename``.

    Attributes:
        config: For entries of Hugging Face's ``config.json``, the values that this model follows.
    """

    def __init__(self, names: Mapping[str, str], config: Mapping[str, tuple[Any, ...]]) -> None:
        super().__init__(names)
        self.config = config


def layout_of(path: str, shape: tuple[int, ...], leaf: Any) -> Rearrange:
    """The layout of one tensor in one leaf, where Flax's attention gives its heads an axis."""
    usual = usual_layout(path)
    target = np.shape(leaf)
    layer = parts(f"/{path}")[-2]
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
    settings = settings_of(leaf)
    if "padding" in settings:
        return "transpose_kernel" in settings
    has_its_bias = shapes.get(name.removesuffix("weight") + "bias") == shape[1:2] != shape[:1]
    return has_its_bias or bool(re.search("conv_?transpose|deconv", f"{name} {path}".lower()))


def transpose_kernel(shape: tuple[int, ...], leaf: Any) -> bool | None:
    """That argument of the ``ConvTranspose`` that has ``leaf``, or None if nothing tells it."""
    known = settings_of(leaf).get("transpose_kernel")
    if known is not None:
        return known
    return None if shape[0] == shape[1] else np.shape(leaf)[-2:] != shape[:2]


def _in_attention(name: Parts, paths: Paths) -> list[str | None]:
    for end, leaves in _ATTENTION.items():
        if name[-len(end) :] == end:
            return [paths.find(*name[: -len(end)], *parts(leaf)) for leaf in leaves]
    return []


def _in_cell(name: Parts, paths: Paths, leaves: Mapping[str, Any]) -> list[str | None]:
    tensor = RECURRENT.fullmatch(name[-1])
    if not tensor:
        return []
    kind = tensor[1]
    side = "ih".index(tensor[2])
    place = (int(tensor[3] or 0), bool(tensor[4]))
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


class _Difference(NamedTuple):
    setting: str
    theirs: str
    ours: str


def check(
    modules: Mapping[str, Any],
    config: Mapping[str, Any],
    mappings: Mapping[str, TensorMapping],
    leaves: Mapping[str, Any],
    rename: Mapping[str, str],
    may_differ: Collection[str],
) -> None:
    """Raise if a layer here is known to differ from what live ``modules`` or a ``config`` state."""
    stated = {setting: set(_values(config, keys)) for setting, keys in _IN_CONFIG.items()}
    places: dict[_Difference, dict[str, None]] = defaultdict(dict)
    for name, mapping in mappings.items():
        owner = name.rpartition(".")[0]
        ours = _ours(mapping.paths[0], leaves[mapping.paths[0]])
        for difference in _differences(owner, modules, stated, ours):
            places[difference][owner or name] = None
    if isinstance(rename, Renaming):
        knows_heads = "n_head" in rename.config or any(map(settings_of, leaves.values()))
        if stated["heads"] and not knows_heads and "heads" not in may_differ:
            raise ValueError(
                "params do not show the number of heads, and nor does the rename of a class. Pass "
                "that of the model itself, as in rename=gpt.FROM_GPT2"
            )
        for key, allowed in rename.config.items():
            if key in config and config[key] not in allowed:
                setting = _NAMED.get(key, key)
                places[_Difference(setting, repr(config[key]), repr(allowed[0]))][key] = None
    problems = [
        f"{setting} is {theirs} in PyTorch and {ours} here, for {listing(owners)}"
        for (setting, theirs, ours), owners in places.items()
        if setting not in may_differ
    ]
    if problems:
        advice = "build the model with PyTorch's values, or name those you change in may_differ="
        raise ValueError("\n  ".join(["the models would give other outputs:", *problems, advice]))


def _values(config: Mapping[str, Any], keys: re.Pattern[str]) -> Iterator[float]:
    """A model may have several towers or stages, each with a value of its own."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _values(value, keys)
        elif keys.search(str(key)):
            many = value if isinstance(value, list | tuple) else [value]
            yield from (x for x in many if isinstance(x, int | float))


def _ours(path: str, leaf: Any) -> dict[str, Any]:
    settings = dict(settings_of(leaf))
    if parts(path)[-2:] == ("query", "kernel") and np.ndim(leaf) == 3:
        settings["heads"] = np.shape(leaf)[1]
    return settings


def _differences(
    owner: str,
    modules: Mapping[str, Any],
    stated: Mapping[str, Collection[float]],
    ours: Mapping[str, Any],
) -> Iterator[_Difference]:
    module = modules.get(owner)
    numbers = {
        "heads": _heads(owner, modules),
        "epsilon": getattr(module, "eps", getattr(module, "variance_epsilon", None)),
        "num_groups": getattr(module, "num_groups", None),
    }
    for setting, number in numbers.items():
        options = stated.get(setting, ()) if number is None else [number]
        if setting not in ours or not options:
            continue
        if not any(math.isclose(x, ours[setting], rel_tol=1e-6) for x in options):
            yield _Difference(setting, " or ".join(map(repr, sorted(options))), repr(ours[setting]))
    activation = _activation(owner, modules) if "activation" in ours else None
    if activation and activation != ours["activation"]:
        yield _Difference("activation", activation, ours["activation"])
    is_convolution = hasattr(module, "transposed") and "padding" in ours
    if is_convolution and is_transposed(module) == ("transpose_kernel" in ours):
        yield from _convolution(module, ours)


def _heads(owner: str, modules: Mapping[str, Any]) -> int | None:
    """The heads of the nearest module above a tensor that has any."""
    names = owner.split(".")
    above = (modules.get(".".join(names[:n])) for n in range(len(names), -1, -1))
    counts = (getattr(module, name, None) for module in above for name in _HEADS)
    return next((count for count in counts if isinstance(count, int)), None)


def _activation(owner: str, modules: Mapping[str, Any]) -> str | None:
    """The activation that follows a layer in a ``Sequential``."""
    parent = modules.get(owner.rpartition(".")[0])
    if type(parent).__name__ != "Sequential" or not owner:
        return None
    members: list[Any] = [x for x in parent or () if type(x).__name__ != "Dropout"]
    for layer, after in zip(members, members[1:], strict=False):  # noqa: RUF007
        if layer is modules[owner] and (name := _ACTIVATIONS.get(type(after).__name__)):
            odd = [key for key, x in _AS_IN_JAX.items() if getattr(after, key, x) != x]
            if odd and name == "gelu":
                return "gelu(approximate=False)"
            return f"{name}({odd[0]}={getattr(after, odd[0])})" if odd else name
    return None


def _convolution(module: Any, ours: Mapping[str, Any]) -> Iterator[_Difference]:
    rank = len(module.kernel_size)
    for setting, theirs in ("strides", module.stride), ("kernel_dilation", module.dilation):
        own = tuple(np.broadcast_to(ours.get(setting, 1), rank).tolist())
        if own != tuple(theirs):
            yield _Difference(setting, repr(tuple(theirs)), repr(own))
    padding = ours["padding"]
    spans = [d * (k - 1) for k, d in zip(module.kernel_size, module.dilation, strict=True)]
    wanted = _torch_padding(module, spans)
    if module.padding_mode != "zeros" and np.any(wanted):
        mode = module.padding_mode.upper()
        if padding not in ("VALID", mode):  # without any, the model may pad by itself
            yield _Difference("padding", repr(mode), repr(padding))
    elif _flax_padding(padding, spans, module.stride, module.transposed) != wanted:
        yield _Difference("padding", f"Flax's {wanted}", repr(padding))


def _torch_padding(module: Any, spans: Sequence[int]) -> list[tuple[int, int]]:
    """The zeros before and after each axis, as Flax counts them. A span is a window less one."""
    if isinstance(module.padding, str):
        return [(n // 2, n - n // 2) if module.padding == "same" else (0, 0) for n in spans]
    if not module.transposed:
        return [(p, p) for p in module.padding]
    axes = zip(spans, module.padding, module.output_padding, strict=True)
    return [(span - p, span - p + more) for span, p, more in axes]


def _flax_padding(
    padding: Any, spans: Sequence[int], strides: Sequence[int], is_transposed: bool
) -> list[tuple[int, int]] | None:
    """As :func:`_torch_padding`, or None where it is not zeros or depends on the input's size."""
    if not isinstance(padding, str):
        axes = [padding] * len(spans) if isinstance(padding, int) else padding
        return [(p, p) if isinstance(p, int) else tuple(p) for p in axes]
    result = []
    for span, stride in zip(spans, strides, strict=True):
        if is_transposed and padding == "VALID":
            result.append((span, max(span, stride - 1)))
        elif is_transposed and padding == "SAME":
            before = span if stride > span else math.ceil((span + stride - 1) / 2)
            result.append((before, span + stride - 1 - before))
        elif padding == "CAUSAL":
            result.append((span, 0))
        elif padding == "VALID" or not span or (padding == "SAME" and span < stride):
            result.append((0, 0))  # patches get none, or else the output has another shape
        elif padding == "SAME" and stride == 1:
            result.append((span // 2, span - span // 2))
        else:
            return None
    return result
