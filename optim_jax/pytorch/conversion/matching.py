"""Pairing the entries of a model's ``state_dict`` with the leaves of a pytree."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from optim_jax._patterns import Patterns, listing, select
from optim_jax.pytorch.conversion import tensors

Layout: TypeAlias = Callable[[np.ndarray], np.ndarray]

_FLAX_NAMES = {
    "weight": ("kernel", "embedding", "scale"),
    "running_mean": ("mean",),
    "running_var": ("var",),
}


class Link(NamedTuple):
    """Where a PyTorch tensor of some ``shape`` lives here, and how its elements are rearranged."""

    path: str
    shape: tuple[int, ...]
    layout: Layout
    is_complex: bool

    def to_jax(self, array: np.ndarray) -> np.ndarray:
        return np.asarray(self.layout(array))

    def to_torch(self, array: Any) -> np.ndarray:
        array = np.asarray(array)
        if self.layout is _unchanged:
            return array
        flat = np.empty(array.size, array.dtype)
        flat[self.positions().ravel()] = array.ravel()
        return flat.reshape(self.shape)

    def positions(self) -> np.ndarray:
        """For each element here, its flat position in the PyTorch tensor."""
        return self.to_jax(np.arange(math.prod(self.shape)).reshape(self.shape))


class Matching(NamedTuple):
    """The link of each PyTorch name, and the names on both sides that the caller left out."""

    links: dict[str, Link]
    ignored_names: set[str]
    ignored_paths: set[str]


def match(
    weights: Mapping[str, Any],
    leaves: Mapping[str, Any],
    rename: Mapping[str, str],
    layouts: Mapping[str, Layout],
    ignore: Patterns,
) -> Matching:
    """Link ``weights`` to ``leaves``, or raise one error that lists everything that is amiss."""
    ignored = select("ignore", ignore, [*weights, *leaves])
    custom = {
        name: layout
        for pattern, layout in reversed(list(layouts.items()))
        for name in select("layouts", pattern, weights)
    }
    paths = _find_paths(list(weights), list(leaves), rename)
    # To ignore one side of a pair is to ignore both.
    ignored_paths = {p for p in leaves if p in ignored} | {paths[n] for n in paths if n in ignored}
    ignored_names = {n for n in weights if n in ignored or paths.get(n) in ignored_paths}

    links, problems = {}, []
    for name, path in paths.items():
        if name not in ignored_names:
            transposed = _parts(path)[-1] == "kernel" and _parts(name)[-1] != "kernel"
            layout = custom.get(name, _kernel if transposed else _unchanged)
            is_complex = jnp.result_type(leaves[path]).kind == "c"
            links[name] = Link(path, tuple(np.shape(weights[name])), layout, is_complex)
            if problem := _misfit(name, links[name], leaves[path], name in custom):
                problems.append(problem)

    tied = {tensors.identity(weights[name]): link for name, link in links.items()}
    left_over = []
    for name, value in weights.items():
        if name in links or name in ignored_names or _parts(name)[-1] == "num_batches_tracked":
            continue
        if link := tied.get(tensors.identity(value)):
            links[name] = link
        else:
            left_over.append(name)

    taken = ignored_paths | {link.path for link in links.values()}
    if missing := [path for path in leaves if path not in taken]:
        problems.append(f"missing from PyTorch's weights: {listing(missing)}")
    if left_over:
        problems.append(f"left over in PyTorch's weights: {listing(left_over)}")
    if any(name.endswith("running_mean") for name in left_over):
        problems.append("running statistics belong in model_state=")
    if missing or left_over:
        problems.append("pair names with rename=, or leave them out with ignore=")
    if problems:
        raise ValueError("\n  ".join(["the weights do not match:", *problems]))
    return Matching(links, ignored_names, ignored_paths)


def _unchanged(x: np.ndarray) -> np.ndarray:
    return x


def _kernel(x: np.ndarray) -> np.ndarray:
    """From ``(out, in, *window)`` to ``(*window, in, out)``."""
    return x.transpose(*range(2, x.ndim), 1, 0) if x.ndim >= 2 else x


def _misfit(name: str, link: Link, leaf: Any, custom: bool) -> str | None:
    if custom:
        try:
            positions = link.positions()
        except (ValueError, IndexError, TypeError) as error:
            return f"the layout of {name} fails on its shape {link.shape}: {error}"
        if not np.array_equal(np.sort(positions, axis=None), np.arange(math.prod(link.shape))):
            return f"the layout of {name} must only rearrange its elements"
    shape = link.to_jax(np.broadcast_to(0, link.shape)).shape
    if shape != jnp.shape(leaf):
        return (
            f"{name} has shape {link.shape}, which becomes {shape}, "
            f"but {link.path} has shape {jnp.shape(leaf)}"
        )
    return None


def _parts(name: str) -> tuple[str, ...]:
    return tuple(re.split("[./]", name))


def _loosely(parts: tuple[str, ...]) -> tuple[str, ...]:
    """One spelling for ``blocks/0``, linen's ``blocks_0``, and Sequential's ``blocks/layers/0``."""
    text = re.sub(r"_(\d+)(?=_\d+|/|$)", r"/\1", "/".join(parts))
    text = re.sub(r"(?:(?<=/)|^)layers/(?=\d+(?:/|$))", "", text)
    return _parts(re.sub("^(params|batch_stats)/", "", text))


def _renamed(names: list[str], rename: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Each name in parts, with its longest prefix in ``rename`` replaced."""
    if not all(isinstance(text, str) for pair in rename.items() for text in pair):
        raise ValueError(f"rename must map PyTorch's names to paths here, got {rename!r}")
    prefixes = {tuple(filter(None, _parts(old))): old for old in rename}
    result, used = {}, set()
    for name in names:
        parts = _parts(name)
        heads = [parts[:n] for n in range(len(parts) + 1) if parts[:n] in prefixes]
        used.update(heads)
        if heads:
            parts = (*filter(None, _parts(rename[prefixes[heads[-1]]])), *parts[len(heads[-1]) :])
        result[name] = parts or ("",)
    if unused := [repr(old) for prefix, old in prefixes.items() if prefix not in used]:
        raise ValueError(f"rename has {listing(unused)}, but PyTorch has only {listing(names)}")
    return result


def _find_paths(names: list[str], paths: list[str], rename: Mapping[str, str]) -> dict[str, str]:
    """The path of each name that has one. Exact spellings pair first, loose ones among the rest."""
    wanted = _renamed(names, rename)
    found: dict[str, str] = {}
    spellings: tuple[Callable[[tuple[str, ...]], tuple[str, ...]], ...] = (tuple, _loosely)
    for spell in spellings:
        taken, free = set(found.values()), defaultdict(list)
        for path in paths:
            if path not in taken:
                free[spell(_parts(path))].append(path)
        for name, (*module, last) in wanted.items():
            if name in found:
                continue
            options = free[spell((*module, last))] or [
                path for leaf in _FLAX_NAMES.get(last, ()) for path in free[spell((*module, leaf))]
            ]
            if len(options) > 1:
                raise ValueError(f"{name} could be any of {listing(options)}; choose with rename=")
            if options:
                found[name] = options[0]
    return found
