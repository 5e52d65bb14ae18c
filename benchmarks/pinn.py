"""The error that each method reaches on a physics-informed network in a given time, in float64.

Run ``python -m benchmarks.pinn [SECONDS] [EQUATION ...]``. All start from the same 500 steps of
Adam, and take turns. Compilation does not count. Both kinds of L-BFGS have a history of 100, and
PyTorch's is given our compiled loss and gradient, which are faster than its own.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import optim_jax as oj

Field = Callable[[jax.Array], jax.Array]


def along(u: Field, x: jax.Array, axis: int) -> tuple[jax.Array, ...]:
    """``u`` at the rows of ``x``, and its first two derivatives along an axis."""
    v = jnp.zeros_like(x).at[:, axis].set(1)
    (value, slope), (_, curvature) = jax.jvp(lambda x: jax.jvp(u, (x,), (v,)), (x,), (v,))
    return value, slope, curvature


def laplacian(u: Field, x: jax.Array) -> jax.Array:
    return along(u, x, 0)[2] + along(u, x, 1)[2]


def burgers(u: Field, x: jax.Array) -> jax.Array:
    value, slope, curvature = along(u, x, 0)
    return along(u, x, 1)[1] + value * slope - 0.05 * curvature


class Equation(NamedTuple):
    """On the unit square. The source and the boundary values are those of ``solution``."""

    operator: Callable[[Field, jax.Array], jax.Array]
    solution: Field
    is_zero_outside: bool  # which the network is then made to be; other boundaries are in the loss


def waves(x: jax.Array, first: int, second: int) -> jax.Array:
    return jnp.sin(first * jnp.pi * x[:, 0]) * jnp.sin(second * jnp.pi * x[:, 1])


EQUATIONS = {
    "Poisson": Equation(laplacian, partial(waves, first=1, second=1), True),
    "Helmholtz": Equation(
        lambda u, x: laplacian(u, x) + 9 * u(x), partial(waves, first=1, second=2), False
    ),
    "Burgers": Equation(
        burgers, lambda x: (1 - jnp.tanh(5 * (x[:, 0] - x[:, 1] / 2 - 0.25))) / 2, False
    ),
}


def problem(equation: Equation) -> tuple[Callable, jax.Array, Callable]:
    """The loss of a flat vector of 921 weights, that vector after Adam, and its relative error."""
    rng = np.random.default_rng(0)
    sizes = pairwise([2, 20, 20, 20, 1])
    layers = [(rng.normal(0, (2 / (m + n)) ** 0.5, (m, n)), np.zeros(n)) for m, n in sizes]
    start, unravel = ravel_pytree(layers)
    inside, unseen, edge = (jnp.array(rng.uniform(size=(n, 2))) for n in (1000, 5000, 200))
    edge = edge.at[np.arange(200), np.arange(200) % 2].set(np.arange(200) // 2 % 2)
    source = equation.operator(equation.solution, inside)

    def network(w: jax.Array, x: jax.Array) -> jax.Array:
        *hidden, last = unravel(w)
        y = 2 * x - 1
        for kernel, bias in hidden:
            y = jnp.tanh(y @ kernel + bias)
        y = (y @ last[0] + last[1])[:, 0]
        return y * jnp.prod(x * (1 - x), 1) if equation.is_zero_outside else y

    def loss(w: jax.Array) -> jax.Array:
        misfit = jnp.mean((equation.operator(partial(network, w), inside) - source) ** 2)
        if equation.is_zero_outside:
            return misfit
        return misfit + jnp.mean((network(w, edge) - equation.solution(edge)) ** 2)

    def error(w: jax.Array) -> float:
        exact = equation.solution(unseen)
        return float(jnp.linalg.norm(network(w, unseen) - exact) / jnp.linalg.norm(exact))

    warm = oj.Engine(lambda w, _: loss(w), oj.adam(3e-3)).train(start, [0.0] * 500)
    return loss, warm.state.params, error


def ours(method: str, loss: Callable, start: jax.Array, seconds: float) -> tuple[jax.Array, int]:
    times = []

    def watch(_: np.ndarray) -> None:
        times.append(time.perf_counter())
        if times[-1] - times[0] > seconds:
            raise StopIteration

    limits = {"max_iter": 10**6, "max_eval": 10**6, "history_size": 100}
    result = oj.minimize(loss, start, method=method, callback=watch, **limits)
    return result.x, int(result.nfev)


def pytorchs(loss: Callable, start: jax.Array, seconds: float) -> tuple[jax.Array, int]:
    import torch

    torch.set_num_threads(1)  # a second one would spin while the loss is computed
    function = jax.jit(jax.value_and_grad(loss)).lower(start).compile()
    w = torch.tensor(np.array(start))
    never = {"tolerance_grad": 0, "tolerance_change": 0}
    optimizer = torch.optim.LBFGS([w], max_iter=50, line_search_fn="strong_wolfe", **never)

    def closure() -> float:
        value, grad = function(w.numpy())
        w.grad = torch.tensor(np.array(grad))
        return float(value)

    began = time.perf_counter()
    while time.perf_counter() - began < seconds:
        optimizer.step(closure)
    return jnp.array(w.numpy()), optimizer.state[w]["func_evals"]


def main(seconds: str = "40", *names: str) -> None:
    jax.config.update("jax_enable_x64", True)
    contenders = {method: partial(ours, method) for method in ("ssbroyden", "bfgs", "lbfgs")}
    contenders["PyTorch's L-BFGS"] = pytorchs
    print("| Equation |", " | ".join(contenders), "|\n|---|" + "--:|" * len(contenders))
    for name in names or EQUATIONS:
        loss, start, error = problem(EQUATIONS[name])
        ends = (run(loss, start, float(seconds)) for run in contenders.values())
        cells = (f"{error(w):.1e} ({evaluations:,})" for w, evaluations in ends)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
