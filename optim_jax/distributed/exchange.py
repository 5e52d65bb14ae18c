"""A method as a transformation: workers and server meet through collectives on the worker axis.

Worker ``j`` also serves range ``j`` of every parameter. On a sync it receives that range of each
worker's push, serves them in turn, and sends each worker its answer. It so handles one model's
worth of numbers each way, however many workers there are.
"""

import dataclasses
import math
import warnings
from functools import cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from optim_jax._branches import when
from optim_jax._patterns import with_frozen
from optim_jax._sharding import automatically, divided, like, like_weights, specs_of
from optim_jax._trees import PyTree, find, is_masked, widen
from optim_jax.distributed import axis
from optim_jax.distributed.compression import packed_bytes, serve_compressed
from optim_jax.distributed.elementwise import is_elementwise
from optim_jax.distributed.equations import Method, ServerState, WorkerState
from optim_jax.distributed.fragments import Fragments
from optim_jax.distributed.workers import common
from optim_jax.errors import OptionError
from optim_jax.optimizers.states import eval_params
from optim_jax.transforms.noise import share_noise

# A worker's update, and after that its own state, the server's, and the centre as received.
Outcome: TypeAlias = tuple[optax.Updates, WorkerState, ServerState, optax.Params | None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExchangeState:
    """One worker's state. ``server`` holds its range of the centre if ``split``, or else all.

    ``received`` is the centre as messages of that many ``bits`` have told it, or else None.
    """

    count: jax.Array
    syncs: jax.Array
    worker: WorkerState
    server: ServerState
    received: optax.Params | None
    axis_name: str = dataclasses.field(metadata={"static": True})
    split: bool = dataclasses.field(metadata={"static": True})
    synchronous: bool = dataclasses.field(metadata={"static": True})
    bits: int | None = dataclasses.field(metadata={"static": True})
    fragments: Fragments = dataclasses.field(metadata={"static": True})

    def eval_params(self, params: optax.Params) -> optax.Params:
        """The centre. Parameters that the optimizer was not given keep their values."""
        center = eval_params(self.server.inner, self.server.center)
        name = self.axis_name
        axis.size(name)

        def leaf(c: Any, w: jax.Array) -> jax.Array:
            if is_masked(c):
                return w
            if self.split:
                c = axis.join(automatically(partial(jax.lax.all_gather, axis_name=name), c), w)
            return c.astype(jnp.result_type(w))

        return jax.tree.map(leaf, center, params, is_leaf=is_masked)


class Exchange(optax.GradientTransformationExtraArgs):
    """A transformation that shows its method, so that the server on Ray can run the same one."""

    method: Method
    synchronous: bool
    bits: int | None
    fragments: int


def exchanges(state: optax.OptState) -> list[ExchangeState]:
    """Find the states of the methods for many workers inside an optimizer's state."""
    return find(state, lambda node: isinstance(node, ExchangeState))


def bytes_sent(state: ExchangeState, workers: int) -> int:
    """Count the bytes that all workers have sent so far, as a ring or an all-to-all sends them."""

    @cache
    def of_one_sync(shape: tuple[int, ...], dtype: Any) -> int:
        own = jax.ShapeDtypeStruct((math.prod(shape) // workers,), dtype)
        if state.bits is not None:
            return (1 + state.split) * workers * (workers - 1) * packed_bytes(own, state.bits)
        # A synchronous server that is whole on each worker gets one mean, and not every push.
        copies = 1 if state.synchronous and not state.split else workers
        return 2 * (workers - 1) * copies * own.size * own.dtype.itemsize

    syncs = common(state.syncs)
    arrays = zip(jax.tree.leaves(state.server.center), state.fragments.numbers, strict=True)
    return sum(of_one_sync(c.shape, c.dtype) * state.fragments.syncs(n, syncs) for c, n in arrays)


def exchange(
    method: Method, synchronous: bool, axis_name: str, bits: int | None = None, fragments: int = 1
) -> Exchange:
    """The transformation that runs ``method`` under the axis. The last two are for DiLoCo."""

    def init(params: optax.Params) -> ExchangeState:
        workers = axis.size(axis_name)
        me = jax.lax.axis_index(axis_name)
        method.check(workers, synchronous)
        center = jax.tree.map(widen, params)
        if bits is not None and any(map(jnp.iscomplexobj, jax.tree.leaves(center))):
            raise OptionError("complex weights cannot be sent in fewer bits: omit bits")
        ranges = divided(partial(_ranges, workers), center, me)
        split = is_elementwise(method.outer, center, ranges)
        if not split and not synchronous and workers > 1:
            warnings.warn(
                "the server's optimizer is not elementwise, so each worker runs all of it, and a "
                "round-robin sync sends each one every push. synchronous=True avoids that",
                stacklevel=2,
            )
        served = ranges if split else center
        parts = Fragments.of(params, fragments)
        server = parts.new_server(method, served)
        state = ExchangeState(
            count=jnp.zeros([], jnp.int32),
            syncs=jnp.zeros([], jnp.int32),
            worker=method.new_worker(params),
            server=share_noise(like_weights(server, served), axis_name),
            received=None if bits is None else jax.tree.map(jnp.copy, center),
            axis_name=axis_name,
            split=split,
            synchronous=synchronous,
            bits=bits,
            fragments=parts,
        )
        return axis.own(state, axis_name)

    def update(
        grads: optax.Updates, state: ExchangeState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, ExchangeState]:
        if params is None:
            raise ValueError("workers need the parameters: call update(grads, state, params)")
        axis.size(axis_name)
        step, worker = method.work(axis.finite_or_zero(grads), state.worker, params, **extra)
        how = method.at_rate(extra.get("adjust_rate")), axis_name, state.split

        def serve(server: ServerState, received: PyTree, push: PyTree) -> tuple[Any, ...]:
            if bits is not None:
                return serve_compressed(*how, bits, server, received, push)
            server, answer = (_together if synchronous else _in_turn)(*how, server, push)
            return server, received, answer

        def sync(number: int, usual: Outcome) -> Outcome:
            step, worker, whole, known = usual
            part = partial(state.fragments.part, number)
            push = method.push(state.worker, worker, params, step)
            old = state.fragments.server_of(number, whole), part(known), part(push)
            server, received, answer = automatically(serve, *old, specs=specs_of(old))
            # The answer tells the worker of an overflow. The centre keeps its last finite value.
            center = jax.tree.map(_if_finite, server.center, old[0].center, part(params))
            if received is not None:
                received = jax.tree.map(_if_finite, received, old[1], part(params))
            updates, worker = method.pull(worker, params, step, with_frozen(push, answer))
            new = (
                with_frozen(step, part(updates)),
                worker,
                state.fragments.with_server(number, whole, server._replace(center=center)),
                with_frozen(known, received),
            )
            return axis.own(like(new, usual), axis_name)

        def sync_those_due(outcome: Outcome) -> Outcome:
            for number, is_due in enumerate(each):
                outcome = when(is_due if fragments > 1 else True, partial(sync, number), outcome)
            return outcome

        count = axis.agreed(state.count, axis_name)
        each = [state.fragments.is_due(number, method, count) for number in range(fragments)]
        due = jnp.array(each).any()
        usual = axis.own((step, worker, state.server, state.received), axis_name)
        updates, new_worker, server, received = when(due, sync_those_due, usual)
        return optax.tree.cast_like(updates, grads), dataclasses.replace(
            state,
            count=state.count + 1,
            syncs=state.syncs + due,
            worker=new_worker,
            server=server,
            received=received,
        )

    tx = Exchange(init, update)
    tx.method = method
    tx.synchronous = synchronous
    tx.bits = bits
    tx.fragments = fragments
    return tx


def _ranges(workers: int, center: optax.Params, me: jax.Array) -> optax.Params:
    return jax.tree.map(lambda w: axis.split(w, workers)[me], center)


def _if_finite(new: jax.Array, old: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(new.astype(jnp.result_type(weights))), new, old)


def _in_turn(
    method: Method, name: str, split: bool, server: ServerState, push: PyTree
) -> tuple[ServerState, PyTree]:
    workers = axis.size(name)
    me = jax.lax.axis_index(name)
    if split:
        swap = partial(jax.lax.all_to_all, axis_name=name, split_axis=0, concat_axis=0)
        pushes = jax.tree.map(lambda x: swap(axis.split(x, workers)), push)
        server, answers = jax.lax.scan(
            lambda server, push: axis.own(method.serve(server, push), name), server, pushes
        )
        return server, jax.tree.map(lambda x, own: axis.join(swap(x), own), answers, push)

    def turn(worker: jax.Array, carry: tuple[ServerState, PyTree]) -> tuple[ServerState, PyTree]:
        server, kept = carry
        one = jax.tree.map(lambda x: jax.lax.psum(jnp.where(worker == me, x, 0), name), push)
        server, answer = method.serve(server, one)
        return axis.own((server, optax.tree.where(worker == me, answer, kept)), name)

    return jax.lax.fori_loop(0, workers, turn, axis.own((server, push), name))


def _together(
    method: Method, name: str, split: bool, server: ServerState, push: PyTree
) -> tuple[ServerState, PyTree]:
    workers = axis.size(name)

    def mean(x: jax.Array) -> jax.Array:
        if not split:
            return jax.lax.pmean(x, name)
        return jax.lax.psum_scatter(axis.split(x, workers), name) / workers

    server, answer = method.serve_mean(server, jax.tree.map(mean, push), workers)
    if split:
        answer = jax.tree.map(
            lambda x, own: axis.join(jax.lax.all_gather(x, name), own), answer, push
        )
    return server, method.own_answer(answer, push)
