"""What differs between the kinds of iterable: their length, their state and their workers."""

import contextlib
import copy
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from optim_jax._trees import PyTree
from optim_jax.loaders.positions import (
    Randomness,
    borrowed_randomness,
    fingerprint,
    parts_of,
    randomness_of,
    set_randomness,
)

# The order that these packages' samplers give follows from their generators and their epoch.
_KNOWN_SAMPLERS = ("torch", "torchdata", "accelerate")
_READINGS = 8  # of one row, to see whether a dataset is random


def reader_of(source: Iterable[PyTree], makers: dict[str, Any]) -> "Reader":
    """The reader that suits ``source``. ``makers`` are the parts of a function that gave it."""
    return (DataLoaderReader if _is_torch(source, "DataLoader") else Reader)(source, makers)


class Reader:
    """Reads any iterable.

    Attributes:
        parts: The source and what is inside it, by their paths.
        is_list: Whether its batches exist already.
        is_indexed: Whether any batch can be had without those before it.
        is_loader: Whether it is made to be read ahead of the step, in another thread.
        is_plain: Whether its order is known to follow from its randomness alone.
        can_wait: Whether a pass may be left open, as no workers are busy with it.
        has_state: Whether its ``state_dict`` may lead to a batch.
    """

    def __init__(self, source: Any, makers: dict[str, Any]) -> None:
        self.source = source
        self.parts = makers | parts_of(source, "source")
        self.is_list = isinstance(source, list | tuple)
        is_grain = not self.is_list and "grain" in _packages(source)
        self.has_state = _has_state(source)
        self.is_loader = self.has_state or is_grain
        self.is_indexed = isinstance(source, Sequence) and not self.is_loader
        self.is_plain = False
        self.can_wait = not is_grain
        self._stateful = {"source": source} if self.has_state else {}

    def length(self) -> int | None:
        """The number of batches in a pass, if that is certain."""
        if _is_torch(getattr(self.source, "dataset", None), "IterableDataset"):
            return None
        try:
            return len(self.source)
        except (TypeError, NotImplementedError):  # a loader may learn only now that it has none
            return None

    def randomness(self) -> Randomness:
        return randomness_of(self.parts)

    def set_randomness(self, saved: Randomness) -> None:
        if saved:
            set_randomness(self.parts, saved)

    def origin(self) -> Randomness:
        """The randomness with which a pass begins."""
        return {} if self.is_list else self.randomness()

    def open(self, state: Any = None) -> Iterator[PyTree]:
        """Begin a pass, or go on from a ``state`` of :meth:`state_of`."""
        if state is not None and self.has_state:
            self.source.load_state_dict(copy.deepcopy(state))
        iterator: Any = iter(self.source)
        if state is not None and not self.has_state:
            iterator.set_state(copy.deepcopy(state))
        return iterator

    def saves(self, iterator: Any) -> bool:
        """Whether the source has a state, or its iterator has one as Grain's do."""
        return self.has_state or (hasattr(iterator, "get_state") and hasattr(iterator, "set_state"))

    def state_of(self, iterator: Any) -> Any:
        return copy.deepcopy(self.source.state_dict() if self.has_state else iterator.get_state())

    def states(self) -> dict[str, Any]:
        """The states for :meth:`rewind`, of the parts that know no other way back."""
        states = {}
        for path, part in self._stateful.items():
            if not _can_forget(part):
                with contextlib.suppress(Exception):  # some have no state before they are read
                    states[path] = copy.deepcopy(part.state_dict())
        return states

    def rewind(self, states: dict[str, Any] | None) -> None:
        """Undo the loading of a state."""
        for path, part in self._stateful.items():
            if _can_forget(part):
                part.load_state_dict({})
            elif states and path in states:
                part.load_state_dict(copy.deepcopy(states[path]))

    def settle(self) -> None:
        """Keep Hugging Face's datasets from applying a loaded state to every later pass too."""
        for part in self._stateful.values():
            if "datasets" in _packages(part):
                part.load_state_dict({})

    def differs_in_noise(self) -> bool:
        """Whether a batch that came out differently still has the same rows."""
        return False


class DataLoaderReader(Reader):
    """Reads PyTorch's ``DataLoader``, torchdata's stateful one, and Accelerate's around either."""

    def __init__(self, source: Any, makers: dict[str, Any]) -> None:
        super().__init__(source, makers)
        self._loader = loader = vars(source).get("base_dataloader", source)
        self._is_persistent = loader.persistent_workers
        samplers = [x for path, x in self.parts.items() if path.endswith("sampler")]
        others = [x for x in samplers if _packages(x)[0] not in _KNOWN_SAMPLERS]
        is_stream = _is_torch(loader.dataset, "IterableDataset")
        self._knows_rows = not others and not is_stream and getattr(loader, "in_order", True)
        self.is_loader = True
        self.is_plain = self._knows_rows and not self._is_persistent
        self.can_wait = not loader.num_workers
        # Lasting workers would keep a stream's loaded state, out of our reach.
        is_in_reach = all(map(_has_state, others)) and not (is_stream and self._is_persistent)
        self.has_state = _has_state(loader) and is_in_reach
        self._stateful = {}
        if self.has_state:
            inner = {path: x for path, x in self.parts.items() if path.startswith("source")}
            self._stateful = {path: x for path, x in inner.items() if _has_state(x)}

    def origin(self) -> Randomness:
        is_begun = vars(self._loader).get("_initial_iter_for_state_dict", False)
        return super().origin() | {"workers": self._has_workers(), "begun": is_begun}

    def set_randomness(self, saved: Randomness) -> None:
        # A loader draws one more seed when it starts its workers, and persistent ones start once.
        if self._is_persistent and saved.get("workers", self._has_workers()) != self._has_workers():
            vars(self._loader)["_iterator"] = iter(self._loader) if saved["workers"] else None
        if saved.get("begun"):  # to ask for its state makes it draw its seed, as Accelerate does
            self._loader.state_dict()
        listed: Any = saved.get("format 4")
        super().set_randomness(saved if listed is None else saved | self._by_path(*listed))

    def differs_in_noise(self) -> bool:
        if not self._knows_rows:
            return False
        with borrowed_randomness(self.parts):
            try:
                readings = [fingerprint(self._first_row()) for _ in range(_READINGS)]
            except Exception:  # the dataset needs the workers' set-up, so it cannot be told
                return bool(self._loader.num_workers)
        return not all(map(readings[0].matches, readings))

    def _first_row(self) -> PyTree:
        loader = self._loader
        row = loader.dataset[0]
        return loader.collate_fn(row if loader.batch_sampler is None else [row])

    def _has_workers(self) -> bool:
        return self._is_persistent and vars(self._loader).get("_iterator") is not None

    def _by_path(self, generators: tuple[bytes, ...], epochs: tuple[Any, ...]) -> Randomness:
        """Format 4 listed the generators and the epochs of these parts, in this order."""
        inner = "source.batch_sampler"
        inner += ".sampler" if f"{inner}.sampler" in self.parts else ""
        paths = "source", "source.sampler", inner, "source.sampler.sampler"
        parts = {path: self.parts[path] for path in paths if path in self.parts}
        drawing = [f"{x}.generator" for x in parts if getattr(parts[x], "generator", None)]
        counting = [f"{x}.set_epoch" for x in list(parts)[1:] if hasattr(parts[x], "set_epoch")]
        pairs = *zip(drawing, generators, strict=False), *zip(counting, epochs, strict=False)
        return {path: state for path, state in pairs if state is not None}


def _is_torch(x: Any, kind: str) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.utils.data"), kind, ()))


def _packages(x: Any) -> list[str]:
    """Those of the class of ``x``, and then of its bases."""
    return [kind.__module__.partition(".")[0] for kind in type(x).__mro__]


def _has_state(x: Any) -> bool:
    return hasattr(x, "state_dict") and hasattr(x, "load_state_dict")


def _can_forget(x: Any) -> bool:
    """Whether an empty state takes ``x`` back to its beginning."""
    packages = _packages(x)
    is_loader = _is_torch(x, "DataLoader") and bool({"torchdata", "accelerate"} & set(packages))
    return is_loader or "datasets" in packages
