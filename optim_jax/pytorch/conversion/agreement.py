"""Comparing the settings that no shape shows: heads, epsilons, paddings and activations."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optim_jax._patterns import listing
from optim_jax.pytorch.conversion import layers, ports
from optim_jax.pytorch.conversion.links import Link
from optim_jax.pytorch.conversion.naming import parts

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


class _Difference(NamedTuple):
    setting: str
    theirs: str
    ours: str


def check(
    modules: Mapping[str, Any],
    config: Mapping[str, Any],
    links: Mapping[str, Link],
    leaves: Mapping[str, Any],
    rename: Mapping[str, str],
    may_differ: Collection[str],
) -> None:
    """Raise if a layer here is known to differ from what live ``modules`` or a ``config`` state."""
    stated = {setting: set(_values(config, keys)) for setting, keys in _IN_CONFIG.items()}
    places: dict[_Difference, dict[str, None]] = defaultdict(dict)
    for name, link in links.items():
        owner = name.rpartition(".")[0]
        ours = _ours(link.paths[0], leaves[link.paths[0]])
        for difference in _differences(owner, modules, stated, ours):
            places[difference][owner or name] = None
    if isinstance(rename, ports.Renaming):
        knows_heads = "n_head" in rename.config or any(map(ports.settings_of, leaves.values()))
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
    settings = dict(ports.settings_of(leaf))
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
    if is_convolution and layers.is_transposed(module) == ("transpose_kernel" in ours):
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
        if (own := tuple(np.broadcast_to(ours.get(setting, 1), rank).tolist())) != tuple(theirs):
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
