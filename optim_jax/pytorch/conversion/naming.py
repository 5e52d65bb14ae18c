"""The ways in which PyTorch and Flax spell the name of one weight."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias

from optim_jax._patterns import Patterns, as_tuple, listing, matches, select

Parts: TypeAlias = tuple[str, ...]

# A recurrent layer's tensor: its kind, its side (input or hidden), its layer and its direction.
RECURRENT = re.compile(r"(weight|bias)_([ih])h(?:_l(\d+)(_reverse)?)?")
_WRAPPERS = ("_orig_mod", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_FLAX_NAMES = {
    "weight": ("kernel", "embedding", "scale"),
    "gamma": ("scale", "weight"),  # the names in older files of Hugging Face
    "beta": ("bias",),
    "running_mean": ("mean",),
    "running_var": ("var",),
}


def parts(name: str) -> Parts:
    return tuple(re.split("[./]", name))


def loosely(name: Parts) -> Parts:
    """One spelling for ``blocks/0``, linen's ``blocks_0``, and Sequential's ``blocks/layers/0``."""
    text = re.sub(r"_(\d+)(?=_\d+|/|$)", r"/\1", "/".join(name))
    text = re.sub(r"(?:(?<=/)|^)layers/(?=\d+(?:/|$))", "", text)
    return parts(re.sub("^(params|batch_stats)/", "", text))


def bare(name: str) -> str:
    """A name without what ``torch.compile``, DDP and their kin add to it."""
    return re.sub(r"^(module\.)+", "", ".".join(x for x in name.split(".") if x not in _WRAPPERS))


def select_names(argument: str, patterns: Patterns, names: Collection[str]) -> set[str]:
    """As ``select``, where a pattern may also be for the :func:`bare` names."""
    chosen: set[str] = set()
    for pattern in as_tuple(argument, patterns):
        found = {name for name in names if matches(name, pattern) or matches(bare(name), pattern)}
        chosen |= found or select(argument, pattern, names)
    return chosen


def spellings(names: Collection[str], rename: Mapping[str, str]) -> dict[str, list[Parts]]:
    """Each name in parts, with its longest prefix in ``rename`` replaced: whole, and then bare."""
    if not all(isinstance(text, str) for pair in rename.items() for text in pair):
        raise ValueError(f"rename must map PyTorch's names to paths here, got {rename!r}")
    prefixes = {old: tuple(filter(None, parts(old))) for old in rename}
    used: set[str] = set()

    def renamed(name: Parts, least: int = 0) -> list[Parts]:
        fitting = [old for old, x in prefixes.items() if len(x) >= least and _begins(name, x)]
        used.update(fitting)
        if not fitting:
            return []
        old = max(fitting, key=lambda old: (len(prefixes[old]), -prefixes[old].count("*")))
        stars = iter(part for part, x in zip(name, prefixes[old], strict=False) if x == "*")
        head = (next(stars, x) if x == "*" else x for x in parts(rename[old]) if x)
        return [(*head, *name[len(prefixes[old]) :]) or ("",)]

    result = {}
    for name in names:
        whole = parts(name)
        short = parts(bare(name))
        found = renamed(whole) + renamed(short)
        tensor = RECURRENT.fullmatch(short[-1])
        if tensor and tensor[3]:
            # One layer and direction of an LSTM can be renamed like a module, as in "lstm.l0".
            kind, _, layer = short[-1].partition("_l")
            found = renamed((*short[:-1], f"l{layer}", kind), len(short)) + found
        found = found or [whole]
        result[name] = list(dict.fromkeys([*found, *(parts(bare(".".join(x))) for x in found)]))
    if unused := [repr(old) for old in rename if old not in used]:
        raise ValueError(f"rename has {listing(unused)}, but PyTorch has only {listing(names)}")
    return result


def _begins(name: Parts, prefix: Parts) -> bool:
    return len(prefix) <= len(name) and all(x in (y, "*") for x, y in zip(prefix, name))  # noqa: B905


class Paths:
    """The paths of some leaves, to be looked up by any spelling."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.all = list(paths)
        self._spelled: dict[Callable[[Parts], Parts], dict[Parts, list[str]]] = {}
        for spell in tuple, loosely:
            self._spelled[spell] = defaultdict(list)
            for path in self.all:
                self._spelled[spell][spell(parts(path))].append(path)

    def spelled(self, name: Parts, spell: Callable[[Parts], Parts]) -> list[str]:
        """The paths that are ``name`` in one spelling, perhaps with Flax's word for the leaf."""
        known = self._spelled[spell]
        (*module, last) = name
        return known[spell(name)] or [
            path for leaf in _FLAX_NAMES.get(last, ()) for path in known[spell((*module, leaf))]
        ]

    def find(self, *name: str) -> str | None:
        """The one path that is ``name``, exactly or else loosely."""
        options = self.spelled(name, tuple) or self.spelled(name, loosely)
        return options[0] if len(options) == 1 else None


def find_paths(wanted: Mapping[str, list[Parts]], paths: Collection[str]) -> dict[str, str]:
    """The path of each name that has one. Exact spellings pair first, loose ones among the rest."""
    found: dict[str, str] = {}
    spellers: tuple[Callable[[Parts], Parts], ...] = (tuple, loosely)
    for turn in range(max(map(len, wanted.values()), default=0)):
        for spell in spellers:
            taken = set(found.values())
            free = Paths(path for path in paths if path not in taken)
            for name, own in wanted.items():
                options = (
                    [] if name in found or turn >= len(own) else free.spelled(own[turn], spell)
                )
                if len(options) > 1:
                    raise ValueError(
                        f"{name} could be any of {listing(options)}; choose with rename="
                    )
                if options:
                    found[name] = options[0]
    return found
