"""Branches in traced code, in the forms that are cheap on each platform.

A GPU cannot branch by itself: for each ``cond``, and each turn of a loop of unknown length, the
host waits for the device and reads a flag. There XLA also copies what passes through a ``cond``.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import optax

from optim_jax import _checks

T = TypeVar("T")


def by_platform(cpu: Callable[[], T], accelerator: Callable[[], T]) -> T:
    """Compile ``cpu()`` for a CPU and ``accelerator()`` for anything else. Both are traced."""
    return jax.lax.platform_dependent(cpu=cpu, default=accelerator)


def rarely(needed: jax.Array, compute: Callable[[], T], usual: T) -> T:
    """Return the small result of ``compute()`` if it is ``needed``, and otherwise ``usual``.

    A CPU skips the work. An accelerator always does it, which costs less than a wait.
    """

    def always() -> T:
        return optax.tree.where(needed, compute(), usual)

    known = _checks.known(needed)
    if known is not None:
        return compute() if known else usual
    if jax.sharding.get_abstract_mesh().explicit_axes:  # there JAX cannot `vmap` a `cond`
        return always()
    return by_platform(lambda: jax.lax.cond(needed, compute, lambda: usual), always)


def stored(compute: Callable[[], jax.Array]) -> jax.Array:
    """Have ``compute()`` done once, and its result stored for all its uses.

    XLA otherwise repeats cheap arithmetic in each use, may round it differently each time, and
    stores all its inputs instead. On a CPU it ignores a barrier, but not a ``cond``.
    """
    if _is_eager():
        return compute()  # outside jit, everything is stored
    compute = jax.jit(compute)
    return by_platform(partial(apart, compute), lambda: jax.lax.optimization_barrier(compute()))


def sequentially(
    changes: Sequence[Callable[..., T]], states: list[T], inputs: list[Any]
) -> list[T]:
    """Have each ``change(state, x)`` done once and in place, with no derivative for ``x``.

    A CPU does one after the other, each in a loop of one turn. XLA would otherwise compute all the
    ``inputs`` first, and hold them at once.
    """
    inputs = jax.lax.stop_gradient(inputs)
    work = list(zip(map(jax.jit, changes), states, inputs, strict=True))

    def on_cpu() -> list[T]:
        is_next = jax.lax.optimization_barrier(True)
        results = []
        for change, state, x in work:
            first = is_next, state, optax.tree.where(is_next, x, optax.tree.zeros_like(x))
            is_due, state, _ = jax.lax.while_loop(lambda x: x[0], partial(_once, change), first)
            is_next = ~is_due
            results.append(state)
        return results

    def at_once() -> list[T]:
        return jax.lax.optimization_barrier([change(state, x) for change, state, x in work])

    return at_once() if _is_eager() else by_platform(on_cpu, at_once)


def _is_eager() -> bool:
    """Whether operations run at once, and are not being traced for ``jit``."""
    return _checks.known(jax.lax.optimization_barrier(True)) is not None


def _once(change: Callable[..., T], carry: tuple[Any, T, Any]) -> tuple[Any, T, Any]:
    is_due, state, x = carry
    # XLA would move work on an input that stays the same out of the loop, and store the results.
    return ~is_due, change(state, x), jax.lax.optimization_barrier(x)


def apart(fn: Callable[..., T], *args: Any) -> T:
    """Call ``fn`` in a branch that is always taken, so that XLA merges none of it with the rest."""
    result = jax.eval_shape(fn, *args)
    surely = jax.lax.optimization_barrier(True)
    return jax.lax.cond(surely, fn, lambda *_: optax.tree.zeros_like(result), *args)


def when(flag: Any, change: Callable[[T], T], tree: T, as_loop: bool = False) -> T:
    """Return ``change(tree)`` if ``flag`` holds and otherwise ``tree``, with no copy of it.

    On an accelerator this is a loop of one turn or none, because XLA updates a loop's arrays in
    place. ``change`` must therefore read them from its argument. ``as_loop`` does the same on a
    CPU, for a flag that may be under ``vmap``, where a ``cond`` would always do the work.
    """
    known = _checks.known(flag)
    if known is not None:
        return change(tree) if known else tree
    program, result = jax.make_jaxpr(change, return_shape=True)(tree)

    def changed(constants: list[Any], tree: T) -> T:
        leaves = jax.core.eval_jaxpr(program.jaxpr, constants, *jax.tree.leaves(tree))
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    def branch(flag: jax.Array, constants: list[Any], tree: T) -> T:
        return jax.lax.cond(flag, changed, lambda _, tree: tree, constants, tree)

    @jax.custom_jvp
    def loop(flag: jax.Array, constants: list[Any], tree: T) -> T:
        def turn(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
            return ~carry[0], changed(constants, carry[1])

        return jax.lax.while_loop(lambda carry: carry[0], turn, (flag, tree))[1]

    # A loop has no derivative in reverse mode.
    loop.defjvp(lambda at, by: jax.jvp(partial(branch, at[0]), at[1:], by[1:]))
    arguments = flag, list(program.consts), tree
    if as_loop:
        return loop(*arguments)
    return by_platform(partial(branch, *arguments), partial(loop, *arguments))
