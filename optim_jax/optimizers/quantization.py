"""Arrays in 8 or 4 bits: whole numbers, with a scale for each block of about 64 of them."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from optim_jax._branches import sequentially
from optim_jax._sharding import automatically, like, specs_of, zeros_like
from optim_jax._trees import PyTree, widen
from optim_jax.errors import OptionError
from optim_jax.optimizers.arithmetic import average, zeros
from optim_jax.optimizers.rounding import random_bits

_BLOCK = 64


class Code(NamedTuple):
    """The number ``k``, from ``lowest`` to ``highest``, stands for ``(k / highest)**power``.

    That is a share of the block's scale, which no magnitude in it exceeds. ``power`` is 1, 2 or 4:
    the higher it is, the finer are the steps near zero.
    """

    lowest: int
    highest: int
    power: int = 1

    @property
    def dtype(self) -> Any:
        return jnp.int8 if self.lowest < 0 else jnp.uint8

    def encode(self, x: jax.Array, scales: jax.Array, noise: Any = 0.5) -> jax.Array:
        """The codes of ``x``. A ``noise`` that is uniform in [0, 1) rounds stochastically."""
        size = abs(x)
        for _ in range(self.power // 2):
            size = jnp.sqrt(size)
            scales = jnp.sqrt(scales)
        size *= _for_each_element(self.highest / jnp.where(scales == 0, 1, scales), x.shape)
        size = jnp.where(size < self.highest, size, self.highest) + noise  # also if it is NaN
        if self.lowest < 0:
            return jnp.where(x < 0, -size, size).astype(jnp.int8)
        return jnp.where(size > self.lowest, size, self.lowest).astype(jnp.uint8)

    def decode(self, codes: jax.Array, scales: jax.Array) -> jax.Array:
        return self.share(codes.astype(scales.dtype)) * _for_each_element(scales, codes.shape)

    def share(self, codes: jax.Array) -> jax.Array:
        root = codes * (1 / self.highest)
        return root * abs(root) ** (self.power - 1)


class Quantized(NamedTuple):
    """A running average in 8 bits. Complex arrays stay as they are, and have no scales."""

    codes: PyTree
    scales: PyTree


class Moment(NamedTuple):
    """A running average of the gradients, at ``order`` 1, or of their squares, at 2.

    Its state is a tree like the weights, or :class:`Quantized` in that ``code``.
    """

    order: int
    code: Code

    def init(self, params: optax.Params, quantize: bool) -> PyTree:
        if not quantize:
            return zeros(params)

        def codes(w: jax.Array) -> jax.Array:
            return zeros(w) if jnp.iscomplexobj(w) else zeros_like(w, self.code.dtype)

        def scales(w: jax.Array) -> jax.Array | None:
            if jnp.iscomplexobj(w):
                return None
            w = widen(w)
            model = automatically(jax.jit(block_peaks), w, specs=_scales_spec(w))
            return like(jnp.zeros_like(model), model)

        return Quantized(jax.tree.map(codes, params), jax.tree.map(scales, params))

    def values(self, state: PyTree) -> optax.Updates:
        if not isinstance(state, Quantized):
            return state
        return jax.tree.map(lambda x, y: x if y is None else self.code.decode(x, y), *state)

    def update(self, state: optax.Updates, grads: optax.Updates, gain: jax.Array) -> optax.Updates:
        """Move a plain average by the share ``gain`` of the way to these gradients."""
        return jax.tree.map(partial(self._moved, gain), state, grads)

    def update_leaf(
        self, old: Quantized, g: jax.Array, gain: jax.Array, step: jax.Array, number: int
    ) -> Quantized:
        """As :meth:`update`, for the codes and scales of the leaf with that ``number``."""
        codes, scales = old
        if scales is None:
            return Quantized(self._moved(gain, codes, g), None)
        # Unless it is rounded stochastically, a slow average never leaves its code.
        bits = random_bits(g.shape, step, number, stream=self.order)
        noise = (bits >> 16).astype(jnp.int32).astype(scales.dtype) * 2.0**-16
        new_scales = self._next_scales(gain, codes, scales, g)
        new = self._moved(gain, self.code.decode(codes, scales), g)
        return Quantized(self.code.encode(new, new_scales, noise), new_scales)

    def _moved(self, gain: jax.Array, old: jax.Array, g: jax.Array) -> jax.Array:
        g = widen(g)
        times = jnp.conj(g) if self.order == 2 else 1
        return average(old.astype(g.dtype), g, gain.astype(g.dtype), times).astype(old.dtype)

    def _next_scales(
        self, gain: jax.Array, codes: jax.Array, scales: jax.Array, g: jax.Array
    ) -> jax.Array:
        """A bound on each block's new values, so that they are never held in 32 bits.

        It is a power of two, because each change of a scale adds the noise of another rounding.
        """
        largest = block_peaks(codes)
        if largest.shape != scales.shape:
            raise OptionError(
                f"quantize cannot update some rows alone if they have fewer than {_BLOCK} numbers, "
                "because a scale then serves several: omit quantize, or the lazy updates"
            )
        old = self.code.share(largest.astype(scales.dtype)) * scales
        bound = self._moved(gain, old, block_peaks(g))
        return jnp.exp2(jnp.ceil(jnp.log2(bound)))


MEAN = Moment(1, Code(-127, 127, power=2))
# A linear code would round a small mean square to zero, and Adam would then divide by it. This one
# reaches down to 2e-10 of the block's scale, and rounds up below that.
MEAN_SQUARE = Moment(2, Code(1, 255, power=4))


def update_moments(
    grads: optax.Updates, step: jax.Array, *moments: tuple[Moment, PyTree, jax.Array]
) -> list[PyTree]:
    """The new states of some moments, each of which comes with its state and its gain."""
    kinds, states, gains = zip(*moments, strict=True)
    if not isinstance(states[0], Quantized):
        return [kind.update(state, grads, gain) for kind, state, gain in moments]

    def change(number: int, old: list[Quantized], given: tuple[Any, Any]) -> list[Quantized]:
        g, step = given
        each = zip(kinds, old, gains, strict=True)
        return [kind.update_leaf(own, g, gain, step, number) for kind, own, gain in each]

    shape: Any
    leaves, shape = jax.tree.flatten(grads)
    pairs = (map(Quantized, *map(shape.flatten_up_to, state)) for state in states)
    old = list(map(list, zip(*pairs, strict=True)))
    # XLA would otherwise encode again wherever the codes are read, and keep the parts in 32 bits.
    changes = [partial(change, number) for number in range(len(leaves))]
    new = sequentially(changes, old, [(g, step) for g in leaves])
    return [
        Quantized(*(shape.unflatten(leaf[i][part] for leaf in new) for part in range(2)))
        for i in range(len(states))
    ]


def block_peaks(x: jax.Array) -> jax.Array:
    """The largest magnitude in each block."""
    rows, blocks, size = _blocks(x.shape)
    flat = abs(x).reshape(*rows, math.prod(x.shape[len(rows) :]))
    flat = jnp.pad(flat, [(0, 0)] * len(rows) + [(0, blocks * size - flat.shape[-1])])
    return flat.reshape(*rows, blocks, size).max(-1, initial=0)


def _for_each_element(scales: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    rows, blocks, size = _blocks(shape)
    flat = jnp.broadcast_to(scales[..., None], (*rows, blocks, size)).reshape(*rows, blocks * size)
    return flat[..., : math.prod(shape[len(rows) :])].reshape(shape)


def _blocks(shape: tuple[int, ...]) -> tuple[tuple[int, ...], int, int]:
    """The axes that count rows, the blocks in a row, and their size.

    A row is as few of the last axes as fill a block, so blocks follow the sharding of the others.
    """
    first = next((i for i in reversed(range(len(shape))) if math.prod(shape[i:]) >= _BLOCK), 0)
    length = math.prod(shape[first:])
    blocks = max(length // _BLOCK, 1)
    return shape[:first], blocks, -(-length // blocks)


def _scales_spec(w: jax.Array) -> PartitionSpec:
    """On Explicit axes the scales lie as the weight does, if its shards have whole blocks."""
    rows, blocks, _ = _blocks(w.shape)
    spec = (*specs_of(w), None)[: len(rows) + 1]
    shards = math.prod(jax.typeof(w).sharding.mesh.shape[x] for x in jax.tree.leaves(spec[-1]))
    return PartitionSpec(*spec[:-1], None if blocks % shards else spec[-1])
