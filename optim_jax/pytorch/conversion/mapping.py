"""Where a PyTorch tensor's elements lie among the leaves of a pytree."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optim_jax.pytorch.layout import Rearrange, is_kernel, to_kernel


def unchanged(x: np.ndarray) -> np.ndarray:
    return x


def usual_layout(path: str) -> Rearrange:
    """The layout that a leaf's name stands for."""
    return to_kernel if is_kernel(path) else unchanged


class TensorMapping(NamedTuple):
    """A tensor and its leaves.

    Attributes:
        shape: The tensor's shape.
        layouts: For the path of each leaf, the function that takes its piece from the tensor.
        is_complex: Whether the leaves are complex.
        sums: The leaves that are the sum of this tensor's piece and another's.
        is_addend: Whether this is the second of those two tensors.
    """

    shape: tuple[int, ...]
    layouts: Mapping[str, Rearrange]
    is_complex: bool = False
    sums: frozenset[str] = frozenset()
    is_addend: bool = False

    @property
    def paths(self) -> list[str]:
        return list(self.layouts)

    def to_jax(self, array: np.ndarray) -> dict[str, np.ndarray]:
        """The piece for each path."""
        return {path: np.asarray(layout(array)) for path, layout in self.layouts.items()}

    def to_torch(self, pieces: Mapping[str, Any]) -> np.ndarray:
        """Undo :meth:`to_jax`. Other entries of ``pieces`` do not matter."""
        arrays = [np.asarray(pieces[path]) for path in self.layouts]
        if list(self.layouts.values()) == [unchanged]:
            return arrays[0]
        flat = np.empty(math.prod(self.shape), np.result_type(*arrays))
        for array, positions in zip(arrays, self.positions().values(), strict=True):
            flat[positions.ravel()] = array.ravel()
        return flat.reshape(self.shape)

    def terms(self, leaves: Mapping[str, Any], addends: Mapping[str, Any]) -> dict[str, Any]:
        """This tensor's piece of each of its leaves, given the second term of each sum."""
        pieces = {path: leaves[path] for path in self.layouts}
        for path in self.sums:
            pieces[path] = addends[path] if self.is_addend else pieces[path] - addends[path]
        return pieces

    def positions(self) -> dict[str, np.ndarray]:
        """For each element of each leaf, its flat position in the tensor."""
        return self.to_jax(np.arange(math.prod(self.shape)).reshape(self.shape))

    def as_usual(self) -> "TensorMapping":
        """The mapping to the first leaf that its name stands for."""
        return self._replace(layouts={self.paths[0]: usual_layout(self.paths[0])})

    def is_usual(self) -> bool:
        """Whether an optimizer can tell the tensor's axes from its one leaf and its name."""
        if len(self.paths) > 1:
            return False
        usual = self.as_usual()
        (path,) = self.paths
        return self == usual or np.array_equal(self.positions()[path], usual.positions()[path])
