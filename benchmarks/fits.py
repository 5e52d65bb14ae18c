"""Many small curve fits under ``vmap``, against SciPy's loop and Optimistix, in float64.

Run ``python -m benchmarks.fits``, after ``pip install optimistix`` if it is to take part. SciPy
gets a NumPy model and its exact Jacobian. It and we stop by our defaults, and Optimistix at 1e-6.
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

FITS = 1000
T = np.linspace(0, 5, 50)


def decay(p, np=np):
    return p[0] * np.exp(-p[1] * T) + p[2]


def decay_slopes(p):
    fall = np.exp(-p[1] * T)
    return np.stack([fall, -p[0] * T * fall, np.ones_like(T)], 1)


def peak(p, np=np):
    return p[0] * np.exp(-(((T - p[1]) / p[2]) ** 2) / 2) + p[3]


def peak_slopes(p):
    z = (T - p[1]) / p[2]
    bell = np.exp(-(z**2) / 2)
    return np.stack([bell, p[0] * bell * z / p[2], p[0] * bell * z**2 / p[2], np.ones_like(T)], 1)


# The model, its Jacobian, the range of the true values, the start, and the bounds.
MODELS = {
    "decays": (decay, decay_slopes, ([1, 0.3, -0.1], [5, 3, 0.6]), [1, 1, 0.1], (0, [10, 10, 0.5])),
    "peaks": (
        peak,
        peak_slopes,
        ([1, 2, 0.3, -0.1], [5, 3, 1, 0.5]),
        [1, 2.5, 1, 0.1],
        ([0, 0, 0.01, 0], [10, 5, 5, 1]),
    ),
}


def curves(name: str) -> np.ndarray:
    model, _, truths, *_ = MODELS[name]
    rng = np.random.default_rng(0)
    return np.array([model(rng.uniform(*truths)) + rng.normal(0, 0.1, T.size) for _ in range(FITS)])


def compiled(name: str, is_bounded: bool, with_optimistix: bool = False) -> Work:
    jax.config.update("jax_enable_x64", True)
    model, _, _, start, bounds = MODELS[name]
    start, data = jnp.array(start), jnp.array(curves(name))

    def residuals(p: jax.Array, y: jax.Array) -> jax.Array:
        return model(p, jnp) - y

    def fit(y: jax.Array) -> jax.Array:
        if not with_optimistix:
            return oj.least_squares(
                residuals, start, args=(y,), bounds=bounds if is_bounded else None
            ).x
        import optimistix

        solver = optimistix.LevenbergMarquardt(rtol=1e-6, atol=1e-6)
        return optimistix.least_squares(residuals, solver, start, y, throw=False).value

    every = jax.jit(jax.vmap(fit))
    return Work(
        lambda: every(data).block_until_ready(),
        lambda: float(jnp.sum(jax.vmap(residuals)(every(data), data) ** 2) / 2),
    )


def with_scipy(name: str, is_bounded: bool) -> Work:
    model, slopes, _, start, bounds = MODELS[name]
    settings = {"bounds": bounds} if is_bounded else {"method": "lm"}
    solve = partial(scipy.optimize.least_squares, x0=start, jac=slopes, **settings)
    data = curves(name)

    def run() -> float:
        return sum(solve(lambda p, y=y: model(p) - y).cost for y in data)

    return Work(run, run)


def main() -> None:
    print(*report.HEADER, sep="\n")
    for name in MODELS:
        for is_bounded in True, False:
            contenders = {
                "optim-jax": partial(compiled, name, is_bounded),
                "SciPy": partial(with_scipy, name, is_bounded),
            }
            if not is_bounded and importlib.util.find_spec("optimistix"):
                contenders["Optimistix"] = partial(compiled, name, False, with_optimistix=True)
            title = f"{FITS:,} {name}{' with bounds' if is_bounded else ''}"
            rows = report.rows(Race(title, race(contenders, 5, 1e-6), 1, "run"))
            print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
