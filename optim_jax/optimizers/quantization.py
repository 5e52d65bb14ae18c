"""Arrays in 8 or 4 bits: whole numbers, with a scale for each block of about 64 of them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from optim_jax._sharding import automatically, like, specs_of, zeros_like
from optim_jax._trees import PyTree, widen
from optim_jax.errors import OptionError
from optim_jax.optimizers.arithmetic import zeros
from optim_jax.optimizers.rounding import numbered, random_bits

_BLOCK = 64


class Code(NamedTuple):
    """The number ``k``, from ``lowest`` to ``highest``, stands for ``(k / highest)**power``.

    That is a share of the block's scale, its largest magnitude. ``power`` is 1, 2 or 4: the higher
    it is, the finer are the steps near zero.
    """

    lowest: int
    highest: int
    power: int = 1

    @property
    def dtype(self) -> Any:
        return jnp.int8 if self.lowest < 0 else jnp.uint8

    def encode(self, x: jax.Array, noise: Any = 0.5) -> tuple[jax.Array, jax.Array]:
        """The codes and the scales. ``noise`` that is uniform in [0, 1) rounds stochastically."""
        scales = block_scales(x)
        size = abs(x) / _for_each_element(jnp.where(scales == 0, 1, scales), x.shape)
        size = jnp.where(size < 1, size, 1)  # in a block that is not finite too
        for _ in range(self.power // 2):
            size = jnp.sqrt(size)
        codes = jnp.copysign(jnp.floor(size * self.highest + noise), x)
        return jnp.clip(codes, self.lowest, self.highest).astype(self.dtype), scales

    def decode(self, codes: jax.Array, scales: jax.Array) -> jax.Array:
        share = codes.astype(scales.dtype) * (1 / self.highest)
        return share * abs(share) ** (self.power - 1) * _for_each_element(scales, codes.shape)


MEAN = Code(-127, 127, power=2)
# A linear code would round a small mean square to zero, and Adam would then divide by it. This one
# reaches down to 2e-10 of the block's largest, and rounds up below that.
MEAN_SQUARE = Code(1, 255, power=4)


class Quantized(NamedTuple):
    """A running average in 8 bits. Complex arrays stay as they are, and have no scales."""

    codes: optax.Updates
    scales: optax.Updates


def new_average(params: optax.Params, code: Code, quantize: bool) -> PyTree:
    """A running average of zero for each weight, which is :class:`Quantized` or a plain tree."""
    if not quantize:
        return zeros(params)

    def codes(w: jax.Array) -> jax.Array:
        return zeros(w) if jnp.iscomplexobj(w) else zeros_like(w, code.dtype)

    def scales(w: jax.Array) -> jax.Array | None:
        if jnp.iscomplexobj(w):
            return None
        w = widen(w)
        model = automatically(jax.jit(block_scales), w, specs=_scales_spec(w))
        return like(jnp.zeros_like(model), model)

    return Quantized(jax.tree.map(codes, params), jax.tree.map(scales, params))


def load(average: PyTree, code: Code) -> optax.Updates:
    """The values of a running average."""
    if not isinstance(average, Quantized):
        return average

    def leaf(x: jax.Array, scales: jax.Array | None) -> jax.Array:
        if scales is None:
            return x
        rows, blocks, _ = _blocks(x.shape)
        if scales.shape != (*rows, blocks):
            raise OptionError(
                f"quantize cannot update some rows alone if they have fewer than {_BLOCK} numbers, "
                "because a scale then serves several: omit quantize, or the lazy updates"
            )
        return code.decode(x, scales)

    return jax.tree.map(leaf, *average)


def store(values: optax.Updates, old: PyTree, code: Code, step: jax.Array) -> PyTree:
    """Bring ``values`` into the form of the average ``old``.

    The rounding is stochastic, or a slow average would never leave its code.
    """
    if not isinstance(old, Quantized):
        return values

    def leaf(number: int, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        if jnp.iscomplexobj(x):
            return x, None
        bits = random_bits(x.shape, step, number, stream=1 + (code == MEAN_SQUARE))
        return code.encode(x, (bits >> 8).astype(jnp.int32).astype(x.dtype) * 2.0**-24)

    pairs = jax.tree.map(leaf, numbered(values), values)
    return Quantized(*(jax.tree.map(lambda _, x, i=i: x[i], values, pairs) for i in range(2)))


def block_scales(x: jax.Array) -> jax.Array:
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
