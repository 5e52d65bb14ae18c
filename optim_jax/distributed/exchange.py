"""A method as a transformation: workers and server meet through collectives on the worker axis.

Worker ``j`` also serves range ``j`` of every parameter. On a sync it receives that range of each
worker's push, serves them in turn, and sends each worker its answer. It so handles one model's
worth of numbers each way, however many workers there are.
"""

import dataclasses
import warnings
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from optim_jax._branches import when
from optim_jax._sharding import automatically, divided, like, like_weights, specs_of
from optim_jax._trees import PyTree, find, is_masked, widen
from optim_jax.distributed import axis
from optim_jax.distributed.equations import Method, ServerState, WorkerState
from optim_jax.distributed.workers import common
from optim_jax.optimizers.states import eval_params
from optim_jax.transforms.noise import share_noise

# A worker's update, and its own state and the server's after that.
Outcome: TypeAlias = tuple[optax.Updates, WorkerState, ServerState]
_PER_ELEMENT = frozenset(
    "abs add add_any and atan2 cbrt ceil clamp conj cos div eq erf exp exp2 expm1 floor ge gt imag "
    "integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow real rem round "
    "rsqrt select_n sign sin sqrt square sub tanh xor".split()
)
_TRANSPARENT = frozenset("convert_element_type copy pvary reshard stop_gradient".split())
_CALLS = frozenset("jit pjit closed_call custom_jvp_call".split())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExchangeState:
    """One worker's state. ``server`` holds its range of the centre if ``split``, or else all."""

    count: jax.Array
    syncs: jax.Array
    worker: WorkerState
    server: ServerState
    axis_name: str = dataclasses.field(metadata={"static": True})
    split: bool = dataclasses.field(metadata={"static": True})
    synchronous: bool = dataclasses.field(metadata={"static": True})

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


def exchanges(state: optax.OptState) -> list[ExchangeState]:
    """Find the states of the methods for many workers inside an optimizer's state."""
    return find(state, lambda node: isinstance(node, ExchangeState))


def bytes_sent(state: ExchangeState, workers: int) -> int:
    """Count the bytes that all workers have sent so far, as a ring or an all-to-all sends them."""
    size = sum(c.nbytes for c in jax.tree.leaves(state.server.center))
    if not state.split and state.synchronous:
        size //= workers  # whole on every worker, but averaged once and not once for each
    return 2 * (workers - 1) * size * common(state.syncs)


def exchange(method: Method, synchronous: bool, axis_name: str) -> Exchange:
    """The transformation that runs ``method`` under the axis."""

    def init(params: optax.Params) -> ExchangeState:
        workers = axis.size(axis_name)
        me = jax.lax.axis_index(axis_name)
        method.check(workers, synchronous)
        center = jax.tree.map(widen, params)
        ranges = divided(partial(_ranges, workers), center, me)
        split = is_elementwise(method.outer, center, ranges)
        if not split and not synchronous and workers > 1:
            warnings.warn(
                "the server's optimizer is not elementwise, so each worker runs all of it, and a "
                "round-robin sync sends each one every push. synchronous=True avoids that",
                stacklevel=2,
            )
        served = ranges if split else center
        server = method.new_server(served)
        server = share_noise(like_weights(server, served), axis_name)
        counts = jnp.zeros([], jnp.int32), jnp.zeros([], jnp.int32)
        state = ExchangeState(
            *counts, method.new_worker(params), server, axis_name, split, synchronous
        )
        return axis.own(state, axis_name)

    def update(
        grads: optax.Updates, state: ExchangeState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, ExchangeState]:
        if params is None:
            raise ValueError("workers need the parameters: call update(grads, state, params)")
        axis.size(axis_name)
        step, worker = method.work(axis.finite_or_zero(grads), state.worker, params, **extra)

        def sync(usual: Outcome) -> Outcome:
            step, worker, old = usual
            push = method.push(state.worker, worker, params, step)
            served = method.at_rate(extra.get("adjust_rate"))
            serve = partial(_together if synchronous else _in_turn, served, axis_name, state.split)
            server, answer = automatically(serve, old, push, specs=specs_of((old, push)))
            # The answer tells the worker of an overflow. The centre keeps its last finite value.
            center = jax.tree.map(_if_finite, server.center, old.center, params)
            new = *method.pull(worker, params, step, answer), server._replace(center=center)
            return axis.own(like(new, usual), axis_name)

        due = method.is_sync(axis.agreed(state.count, axis_name))
        usual = axis.own((step, worker, state.server), axis_name)
        updates, new_worker, server = when(due, sync, usual)
        return optax.tree.cast_like(updates, grads), dataclasses.replace(
            state, count=state.count + 1, syncs=state.syncs + due, worker=new_worker, server=server
        )

    tx = Exchange(init, update)
    tx.method = method
    tx.synchronous = synchronous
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


class _Mixes(Exception):
    """The program combines different elements, or depends on their places."""


def is_elementwise(tx: optax.GradientTransformation, whole: PyTree, ranges: PyTree) -> bool:
    """Trace a step on both sets of shapes, and require the same elementwise formulas of both.

    Comparing the two also catches what Python decides from a shape, such as a mask by size.
    """

    def step(grads: optax.Updates, params: optax.Params) -> Any:
        first = tx.init(params)
        return tx.update(grads, first, params), first

    names: dict[Any, int] = {}
    try:
        formulas = []
        for params in (ranges, whole):
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
            program = jax.make_jaxpr(step)(shapes, shapes)
            inputs = [names.setdefault(i, len(names)) for i in range(len(program.in_avals))]
            formulas.append(_formulas(program, inputs, names))
    except (_Mixes, TypeError, ValueError, IndexError):  # the last three: the shapes do matter
        return False
    return formulas[0] == formulas[1]


def _formulas(program: core.ClosedJaxpr, inputs: list[int], names: dict[Any, int]) -> list[int]:
    """A number for each output's formula. Equal formulas get equal numbers, whatever the shapes."""

    def name(*formula: Any) -> int:
        return names.setdefault(formula, len(names))

    def constant(value: Any) -> int:
        if np.ndim(value):
            raise _Mixes
        return name("traced", id(value)) if isinstance(value, jax.core.Tracer) else name(str(value))

    jaxpr = program.jaxpr
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known |= zip(jaxpr.constvars, map(constant, program.consts), strict=True)

    def read(var: Any) -> int:
        return constant(var.val) if isinstance(var, core.Literal) else known[var]

    for eqn in jaxpr.eqns:
        kind = eqn.primitive.name
        arguments = [read(var) for var in eqn.invars]
        scalars_in = not any(getattr(var.aval, "ndim", 0) for var in eqn.invars)
        scalars_out = not any(getattr(var.aval, "ndim", 0) for var in eqn.outvars)
        if kind in _TRANSPARENT or (kind == "broadcast_in_dim" and scalars_in):
            results = arguments[:1]
        elif kind in _CALLS:
            results = _formulas(
                eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], arguments, names
            )
        elif kind == "cond":
            sides = [_formulas(branch, arguments[1:], names) for branch in eqn.params["branches"]]
            results = [name(kind, arguments[0], *outputs) for outputs in zip(*sides, strict=True)]
        elif kind in _PER_ELEMENT or (scalars_in and scalars_out):
            power = eqn.params.get("y")
            results = [name(kind, power, i, *arguments) for i in range(len(eqn.outvars))]
        else:
            raise _Mixes
        known |= zip(eqn.outvars, results, strict=True)
    return [read(var) for var in jaxpr.outvars]
