"""DiLoCo's sync in 8 or 4 bits each way, with error feedback.

Workers and server agree on the centre as the workers have *received* it. A worker sends how far it
has moved from there, and the server how far the centre has. What rounding leaves out of a message
is still part of that distance at the next sync, so neither side needs a store for its errors.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax._trees import PyTree
from optim_jax.distributed import axis
from optim_jax.distributed.equations import Method, ServerState
from optim_jax.optimizers.quantization import Code, block_peaks

CODES = {8: Code(-127, 127), 4: Code(-7, 7)}


class Message(NamedTuple):
    """Rows of numbers as they travel. In 4 bits, a byte has one from each half of the row."""

    codes: jax.Array
    scales: jax.Array


def pack(rows: jax.Array, bits: int) -> Message:
    rows = rows.reshape(len(rows), -1)
    scales = jax.vmap(block_peaks)(rows)
    codes = jax.vmap(CODES[bits].encode)(rows, scales)
    if bits == 4:
        low, high = jnp.split(jnp.pad(codes, [(0, 0), (0, codes.shape[1] % 2)]), 2, axis=1)
        codes = (low & 15) | (high << 4)
    return Message(codes, scales)


def unpack(message: Message, like: jax.Array, bits: int) -> jax.Array:
    """Undo :func:`pack`, for any number of rows that are each ``like`` this one."""
    codes = message.codes
    if bits == 4:
        codes = jnp.concatenate([codes << 4 >> 4, codes >> 4], axis=1)[:, : like.size]
    return jax.vmap(CODES[bits].decode)(codes, message.scales).reshape(len(codes), *like.shape)


def packed_bytes(row: jax.ShapeDtypeStruct, bits: int) -> int:
    """The size of the message for one row."""
    message = jax.eval_shape(lambda x: pack(x[None], bits), row)
    return sum(x.size * x.dtype.itemsize for x in message)


def serve_compressed(
    method: Method,
    name: str,
    split: bool,
    bits: int,
    server: ServerState,
    received: optax.Params,
    push: PyTree,
) -> tuple[ServerState, optax.Params, PyTree]:
    """Return the server, the centre as received, and the weights with which this worker goes on.

    Those are that centre, plus the part of the worker's own progress that it has not sent. A server
    that is not ``split`` runs whole on each worker, and so gets every push and sends nothing.
    """
    workers = axis.size(name)
    swap = partial(jax.lax.all_to_all, axis_name=name, split_axis=0, concat_axis=0)
    gather = partial(jax.lax.all_gather, axis_name=name, tiled=True)

    def send(start: jax.Array, end: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean of the workers' distances, and what is missing from this one's."""
        rows = axis.split(start - end, workers) if split else (start - end)[None]
        message = pack(rows, bits)
        arrived = unpack(jax.tree.map(swap if split else gather, message), rows[0], bits)
        missing = rows - unpack(message, rows[0], bits)
        return arrived.mean(0), axis.join(missing, start)

    def answer(center: jax.Array, start: jax.Array) -> jax.Array:
        if not split:
            return center
        own = center - axis.split(start, workers)[jax.lax.axis_index(name)]
        arrived = unpack(jax.tree.map(gather, pack(own[None], bits)), own, bits)
        return start + axis.join(arrived, start)

    pairs = jax.tree.map(send, received, push)
    mean, missing = (jax.tree.map(lambda _, x, i=i: x[i], push, pairs) for i in range(2))
    server, center = method.serve_mean(server, optax.tree.sub(server.center, mean), workers)
    received = jax.tree.map(answer, center, received)
    return server, received, optax.tree.sub(received, missing)
