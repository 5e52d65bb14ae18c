"""Streaming DiLoCo's fragments: parts of the model that take turns to sync."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax._patterns import with_frozen
from optim_jax._trees import PyTree
from optim_jax.distributed.equations import Method, ServerState
from optim_jax.errors import OptionError


class Fragments(NamedTuple):
    """For each array of weights, its fragment among ``total``.

    If there are several, the server's optimizer has a state for each, in a dict by their numbers.
    """

    numbers: tuple[int, ...]
    total: int

    @classmethod
    def of(cls, params: optax.Params, total: int) -> "Fragments":
        """Deal out whole arrays, the largest first, each to the fragment that has least."""
        sizes = [jnp.size(w) for w in jax.tree.leaves(params)]
        if total > max(len(sizes), 1):
            raise OptionError(f"fragments is {total}, but the model has only {len(sizes)} array(s)")
        loads = [0] * total
        numbers = [0] * len(sizes)
        for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
            numbers[i] = loads.index(min(loads))
            loads[numbers[i]] += sizes[i]
        return cls(tuple(numbers), total)

    def is_due(self, number: int, method: Method, count: jax.Array) -> jax.Array:
        """Whether a fragment syncs in this step. They go in order, and the last on the period."""
        return method.is_sync(count + method.period - (number + 1) * method.period // self.total)

    def syncs(self, number: int, of_all: int) -> int:
        """How many of all the fragments' syncs were this one's."""
        return (of_all + self.total - 1 - number) // self.total

    def part(self, number: int, tree: PyTree) -> PyTree:
        """A tree like the weights, or None, with None for the arrays of the other fragments."""
        leaves, structure = jax.tree.flatten(tree)
        own = (x if n == number else None for x, n in zip(leaves, self.numbers, strict=False))
        return jax.tree.unflatten(structure, own)

    def new_server(self, method: Method, center: optax.Params) -> ServerState:
        whole = method.new_server(center)
        if self.total == 1:
            return whole
        parts = {str(n): method.outer.init(self.part(n, whole.center)) for n in range(self.total)}
        return whole._replace(inner=parts)

    def server_of(self, number: int, server: ServerState) -> ServerState:
        """One fragment's part of the server."""
        inner = server.inner if self.total == 1 else server.inner[str(number)]
        return ServerState(self.part(number, server.center), inner)

    def with_server(self, number: int, server: ServerState, part: ServerState) -> ServerState:
        """Undo :meth:`server_of`."""
        inner = part.inner if self.total == 1 else server.inner | {str(number): part.inner}
        return ServerState(with_frozen(server.center, part.center), inner)
