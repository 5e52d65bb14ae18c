"""Time per L-BFGS iteration against PyTorch and Optax. Run ``python -m benchmarks.lbfgs``.

All three take fixed steps on the same float32 quadratic, with one evaluation per iteration, no
tolerance that could end a call early, and a history that is full before timing starts. The loss is
cheap, so the time is mostly the optimizer's. All three get the gradient in closed form. PyTorch
runs without autograd, with one thread and with all of them, and the faster counts. Optax runs a
whole call in one compiled loop with a donated state, as we do.
"""

import argparse
import importlib.util
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optim_jax as oj

CASES = ((1_000, 100), (100_000, 100), (1_000_000, 10))
ITERATIONS = 20  # in one call: Torch's default
SECONDS = 0.1  # a timing repeats calls for at least this long


class Runner(NamedTuple):
    """``restart`` returns to the point where the history filled; ``call`` iterates from there."""

    restart: Callable[[], None]
    call: Callable[[], None]
    loss: Callable[[], float]
    peak_bytes: int | None = None


def curvatures(n: int) -> np.ndarray:
    """Spread widely enough that no run converges, so that every iteration stores a pair."""
    return np.geomspace(1e-6, 1, n, dtype=np.float32)


def start(n: int) -> np.ndarray:
    return 100 / np.sqrt(curvatures(n))


def calls_to_fill(history: int) -> int:
    return history // ITERATIONS + 1


@jax.custom_vjp
def quadratic(w: jax.Array, h: jax.Array) -> jax.Array:
    return w @ (h * w) / 2


quadratic.defvjp(lambda w, h: (w @ (h * w) / 2, h * w), lambda grad, scale: (scale * grad, None))


def jax_runner(
    init: Callable[..., Any], step: Callable[..., Any], n: int, history: int
) -> tuple[Runner, Callable[[], Any]]:
    h, w = jnp.array(curvatures(n)), jnp.array(start(n))
    carry = w, jax.tree.map(jnp.copy, init(w))  # Optax shares buffers, which cannot be donated
    compiled = jax.jit(step, donate_argnums=0).lower(carry, h).compile()
    for _ in range(calls_to_fill(history)):
        carry = compiled(carry, h)
    filled = jax.tree.map(jnp.copy, carry)

    def restart() -> None:
        nonlocal carry
        carry = jax.block_until_ready(jax.tree.map(jnp.copy, filled))

    def call() -> None:
        nonlocal carry
        carry = compiled(carry, h)
        carry[0].block_until_ready()

    memory = compiled.memory_analysis()
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    # Less the problem itself: the parameters and the curvatures.
    peak = held + memory.temp_size_in_bytes - 2 * h.nbytes
    return Runner(restart, call, lambda: float(quadratic(carry[0], h)), peak), lambda: carry[1]


def ours(n: int, history: int) -> Runner:
    tx = oj.lbfgs(1.0, ITERATIONS, 2 * ITERATIONS, 0.0, 0.0, history)

    def step(carry: Any, h: jax.Array) -> Any:
        w, state = carry
        value, grad = jax.value_and_grad(quadratic)(w, h)
        updates, state = tx.update(grad, state, w, value=value, grad=grad, value_fn=quadratic, h=h)
        return optax.apply_updates(w, updates), state

    runner, state = jax_runner(tx.init, step, n, history)

    def loss() -> float:
        assert state().n_iter == ITERATIONS * state().count, "a call ended early"
        assert state().history.pairs == history, "the history is not full"
        return runner.loss()

    return runner._replace(loss=loss)


def with_optax(n: int, history: int) -> Runner:
    tx = optax.lbfgs(1.0, memory_size=history, linesearch=None)

    def step(carry: Any, h: jax.Array) -> Any:
        def iteration(_: Any, carry: Any) -> Any:
            w, state = carry
            updates, state = tx.update(jax.grad(quadratic)(w, h), state, w)
            return optax.apply_updates(w, updates), state

        return jax.lax.fori_loop(0, ITERATIONS, iteration, carry)

    return jax_runner(tx.init, step, n, history)[0]


def with_pytorch(n: int, history: int, threads: int) -> Runner:
    import copy

    import torch

    h, w = torch.tensor(curvatures(n)), torch.tensor(start(n))
    w.grad = gradient = torch.empty_like(w)
    optimizer = torch.optim.LBFGS([w], 1.0, ITERATIONS, 2 * ITERATIONS, 0.0, 0.0, history)

    def closure() -> Any:
        return torch.dot(w, torch.mul(h, w, out=gradient)) / 2

    def call() -> None:
        torch.set_num_threads(threads)
        before = optimizer.state[w].get("n_iter", 0)
        optimizer.step(closure)
        assert optimizer.state[w]["n_iter"] == before + ITERATIONS, "a call ended early"

    for _ in range(calls_to_fill(history)):
        call()
    filled = w.clone(), copy.deepcopy(optimizer.state[w])

    def restart() -> None:
        w.copy_(filled[0])
        optimizer.state[w] = copy.deepcopy(filled[1])

    return Runner(restart, call, lambda: float(closure()))


def milliseconds(runner: Runner) -> float:
    """Time per iteration. Restarts keep every run far from convergence and from denormals."""
    spent, calls = 0.0, 0
    while spent < SECONDS:
        if calls % 5 == 0:
            runner.restart()
            runner.call()  # untimed, to warm the caches
        began = time.perf_counter()
        runner.call()
        spent += time.perf_counter() - began
        calls += 1
    assert np.isfinite(runner.loss()), "the run diverged"
    return 1e3 * spent / (calls * ITERATIONS)


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def row(n: int, history: int, rounds: int) -> str:
    runners = {"ours": ours(n, history), "optax": with_optax(n, history)}
    if importlib.util.find_spec("torch"):
        for threads in {1, os.cpu_count() or 1}:
            runners[f"torch {threads}"] = with_pytorch(n, history, threads)
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            times[name].append(milliseconds(runner))

    def fastest(names: list[str]) -> list[float]:
        return min((times[name] for name in names), key=statistics.median)

    torches = [name for name in times if name.startswith("torch")]
    ratios = [a / b for a, b in zip(fastest(["optax", *torches]), times["ours"], strict=True)]
    peaks = [(runners[name].peak_bytes or 0) / (2 * history * n * 4) for name in ("ours", "optax")]
    cells = [f"{n:,}", str(history), spread(times["ours"])]
    cells += [spread(fastest(torches)) if torches else "not installed", spread(times["optax"])]
    cells += [spread(ratios), *(f"{peak:.2f}" for peak in peaks)]
    return f"| {' | '.join(cells)} |"


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--case", type=int, nargs=2, action="append", metavar=("N", "HISTORY"))
    arguments = parser.parse_args(argv)
    jax.config.update("jax_platforms", "cpu")  # where PyTorch's side runs
    print("Milliseconds per iteration: median (range) of interleaved rounds. Peak memory is that")
    print("of the compiled step, as a multiple of `2 * history * n` numbers.\n")
    print("| n | History | optim-jax | PyTorch | Optax | Speed-up | Peak memory | Optax's peak |")
    print("|---|---|---|---|---|---|---|---|")
    for n, history in arguments.case or CASES:
        print(row(n, history, arguments.rounds), flush=True)


if __name__ == "__main__":
    import sys

    main(sys.argv[1:])
