"""Taking several steps in one compiled loop, where a call into JAX costs more than a step."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._sharding import mesh_of
from optim_jax._trees import PyTree
from optim_jax.training.run import Run
from optim_jax.training.state import TrainState
from optim_jax.training.step import TrainStep

# Up to this much memory traffic in a step, a CPU spends more on the call than on the work.
SMALL_BYTES = 2.5e7
LOOP_STEPS = 64
_STACKED_BYTES = 2**24


class Stack(NamedTuple):
    """Batches along a new first axis. The first ``steps`` of them are real."""

    batches: PyTree
    steps: int


def memory_traffic(lowered: jax.stages.Lowered) -> float:
    """The bytes that a program reads and writes, by XLA's estimate."""
    cost = lowered.cost_analysis() or lowered.compile().cost_analysis() or {}
    return cost.get("bytes accessed", math.inf)


def grouped(
    batches: Iterable[PyTree], size: int, room: Callable[[], int]
) -> Iterator[Stack | PyTree]:
    """A stack wherever ``size`` batches have one shape and ``room()``, and else each by itself."""
    batches = iter(batches)
    while group := list(itertools.islice(batches, min(size, room()))):
        stacked = None
        if len(group) == size > 1:
            with contextlib.suppress(ValueError, TypeError):  # their shapes differ
                stacked = jax.tree.map(_stack, *group)
        yield from group if stacked is None else [Stack(stacked, size)]


class SmallSteps:
    """Groups the steps of a small model. One compiled loop takes any number of them.

    XLA may round differently in a loop. Such a step therefore runs in one even when it runs alone,
    so that hooks and resumes, which cut the groups, change no bit.
    """

    def __init__(self, step: TrainStep) -> None:
        self._step = step
        self._is_small: dict[Any, dict[Any, bool]] = {}

    def grouped(
        self, run: Run, batches: Iterable[PyTree], room: Callable[[], int] | None
    ) -> Iterator[Stack | PyTree]:
        """Stack batches with the first one's shapes, up to ``room()`` of them, or else singly."""
        is_small = self._is_small.setdefault(tuple(map(_kind, jax.tree.leaves(run.state))), {})
        group: list[list[Any]] = []
        usual: Any = None
        for batch in batches:
            leaves, structure = jax.tree.flatten(batch)
            if (form := (structure, tuple(map(_kind, leaves)))) not in is_small:
                is_small[form] = None not in form[1] and self._pays(run.state, batch)
            usual = usual or form
            if is_small[form] and form == usual and room is not None:
                # A source may fill the same arrays again for its next batch.
                group.append(list(map(_kept, leaves)))
                if len(group) == min(room(), LOOP_STEPS):
                    yield _stacked(usual[0], group)
                continue
            if group:
                yield _stacked(usual[0], group)
            alone = (x[None] for x in leaves)
            yield Stack(jax.tree.unflatten(structure, alone), 1) if is_small[form] else batch
        if group:
            yield _stacked(usual[0], group)

    def _pays(self, state: TrainState, batch: PyTree) -> bool:
        """No clock decides, so runs repeat."""
        if state.step.ndim or mesh_of((state, batch)) is not None:
            return False
        if _bytes(state) > SMALL_BYTES / 4 or LOOP_STEPS * _bytes(batch) > _STACKED_BYTES:
            return False
        return memory_traffic(self._step.jitted.lower(state, batch)) < SMALL_BYTES


def _bytes(tree: PyTree) -> int:
    return sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(tree))


def _kept(x: Any) -> Any:
    return x.copy() if isinstance(x, np.ndarray) else x


def _kind(x: Any) -> Any:
    """None for a value such as a Python number, whose weak type a stack would lose."""
    is_array = isinstance(x, np.ndarray | np.generic) or (
        isinstance(x, jax.Array) and not x.weak_type
    )
    return (x.shape, x.dtype) if is_array else None


def _stacked(structure: Any, group: list[list[Any]]) -> Stack:
    """Empty ``group`` into a stack, which its last batch fills up."""
    columns = zip(*group, *group[-1:] * (LOOP_STEPS - len(group)), strict=True)
    stack = Stack(structure.unflatten([_stack(*column) for column in columns]), len(group))
    group.clear()
    return stack


def _stack(*arrays: Any) -> Any:
    return _stack_on_device(arrays) if isinstance(arrays[0], jax.Array) else np.array(arrays)


_stack_on_device = jax.jit(jnp.stack)
