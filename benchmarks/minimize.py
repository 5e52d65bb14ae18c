"""``minimize`` with bounds against SciPy's and JAXopt's L-BFGS-B, in float64.

Run ``python -m benchmarks.minimize``, after ``pip install jaxopt`` if it is to take part. All have
a history of 10, the same jitted loss, and stop at a projected gradient of 1e-5.
"""

import importlib.util
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optim_jax as oj
from benchmarks.racing import report
from benchmarks.racing.harness import Work, race
from benchmarks.racing.suites import Race

LARGE, SMALL, PROBLEMS = 100_000, 10, 1000


def denoising(x: jax.Array, signal: jax.Array) -> jax.Array:
    """A smooth curve near a noisy signal. Between 0 and 1, about half of it lies on a bound."""
    return jnp.sum((x - signal) ** 2) / 2 + 10 * jnp.sum(jnp.diff(x) ** 2)


def least_squares(x: jax.Array, table: jax.Array) -> jax.Array:
    return jnp.mean((table[:, 1:] @ x - table[:, 0]) ** 2)


def problem(is_large: bool) -> tuple:
    """A loss, a start, and the data of each problem."""
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    if is_large:
        signal = 0.5 + 0.7 * np.sin(np.arange(LARGE) / 300) + rng.normal(size=LARGE) / 2
        return denoising, np.full(LARGE, 0.5), jnp.array([signal])
    tables = rng.normal(size=(PROBLEMS, 30, SMALL + 1))
    return least_squares, np.full(SMALL, 0.5), jnp.array(tables)


def compiled(is_large: bool, with_jaxopt: bool = False) -> Work:
    loss, start, data = problem(is_large)

    def solve(own: jax.Array) -> jax.Array:
        if not with_jaxopt:
            return oj.minimize(loss, start, args=(own,), bounds=(0, 1), tolerance_grad=1e-5).fun
        import jaxopt

        solver = jaxopt.LBFGSB(loss, tol=1e-5, maxiter=1000, history_size=10)
        return solver.run(start, (0 * start, 0 * start + 1), own).state.value

    every = jax.jit(lambda data: solve(data[0]) if is_large else jax.vmap(solve)(data).sum())
    return Work(lambda: float(every(data)), lambda: float(every(data)))


def with_scipy(is_large: bool) -> Work:
    loss, start, data = problem(is_large)
    function, data = jax.jit(jax.value_and_grad(loss)), list(data)
    settings = {"jac": True, "method": "L-BFGS-B", "bounds": scipy.optimize.Bounds(0, 1)}
    solve = partial(scipy.optimize.minimize, options={"gtol": 1e-5, "ftol": 0}, **settings)

    def run() -> float:
        return sum(solve(function, start, (own,)).fun for own in data)

    return Work(run, run)


def main() -> None:
    print(*report.HEADER, sep="\n")
    titles = f"{LARGE:,} variables", f"{PROBLEMS:,} least-squares problems of {SMALL} variables"
    for is_large, title in zip((True, False), titles, strict=True):
        contenders = {
            "optim-jax": partial(compiled, is_large),
            "SciPy": partial(with_scipy, is_large),
        }
        if importlib.util.find_spec("jaxopt"):
            contenders["JAXopt"] = partial(compiled, is_large, with_jaxopt=True)
        print(*report.rows(Race(title, race(contenders, 5, 1e-7), 1, "run")), sep="\n", flush=True)


if __name__ == "__main__":
    main()
