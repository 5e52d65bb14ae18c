"""Problems with bounds: a loss, a start, and the lower and the upper bounds.

The first are numbered as by Hock and Schittkowski (1981). ``boxed`` puts bounds on the problems of
Moré, Garbow and Hillstrom by the recipe of Conn, Gould and Toint (1988).
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from tests.quasi_newton.problems import PROBLEMS, upto

INF = np.inf
BOUNDED = {}


def add(name, loss, start, lower, upper):
    start = np.array(start, float)
    BOUNDED[name] = (
        loss,
        start,
        *(np.broadcast_to(np.float64(x), start.shape) for x in (lower, upper)),
    )


def hs25(x):
    share = upto(99) / 100
    u = 25 + (-50 * np.log(share)) ** (2 / 3)
    return jnp.sum((jnp.exp(-((u - x[1]) ** x[2]) / x[0]) - share) ** 2)


def hs110(x):
    return jnp.sum(jnp.log(x - 2) ** 2 + jnp.log(10 - x) ** 2) - jnp.prod(x) ** 0.2


def mccormick(x):
    a, b = x[:-1], x[1:]
    return jnp.sum(jnp.sin(a + b) + (a - b) ** 2 - 1.5 * a + 2.5 * b + 1)


def chained_valley(x):
    """The example that comes with L-BFGS-B (Zhu, Byrd, Lu and Nocedal, 1997)."""
    return (x[0] - 1) ** 2 + 4 * jnp.sum((x[1:] - x[:-1] ** 2) ** 2)


def membrane(force, side):
    """The energy of a membrane over the unit square, under an even force."""

    def loss(x):
        v = jnp.pad(x.reshape(side, side), 1)
        stretch = jnp.sum(jnp.diff(v, axis=0) ** 2) + jnp.sum(jnp.diff(v, axis=1) ** 2)
        return (stretch / 2 - force * jnp.sum(x) / (side + 1) ** 2) * (side + 1)

    return loss


def least_squares(seed, rows, columns, spread=1.0, shift=0.0):
    rng = np.random.default_rng(seed)
    a = (rng.normal(size=(rows, columns)) + shift) * np.geomspace(1, spread, columns)
    b = a @ (rng.normal(size=columns) + shift) + rng.normal(size=rows)
    return lambda x: jnp.mean((a @ x - b) ** 2) / 2


def svm_dual(seed=0, rows=150):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 4))
    y = np.sign(x[:, 0] * x[:, 1] + 0.3 * rng.normal(size=rows))
    kernel = np.exp(-((x[:, None] - x) ** 2).sum(-1) / 2) * np.outer(y, y)
    return lambda a: a @ kernel @ a / 2 - a.sum()


add("hs1", PROBLEMS["rosenbrock"][0], [-2, 1], [-INF, -1.5], INF)
add("hs2", PROBLEMS["rosenbrock"][0], [-2, 1], [-INF, 1.5], INF)
add("hs3", lambda x: x[1] + 1e-5 * (x[1] - x[0]) ** 2, [10, 1], [-INF, 0], INF)
add("hs4", lambda x: (x[0] + 1) ** 3 / 3 + x[1], [1.125, 0.125], [1, 0], INF)
add("hs5", mccormick, [0, 0], [-1.5, -3], [4, 3])
add("hs25", hs25, [40, 20, 1], [0.1, 0, 0], [100, 25.6, 5])
add("hs38", PROBLEMS["wood"][0], [-3, -1, -3, -1], -10, 10)
add("hs45", lambda x: 2 - jnp.prod(x) / 120, [2] * 5, 0, upto(5))
add("hs110", hs110, [9] * 10, 2.001, 9.999)
add("mccormick", mccormick, [0] * 100, -1.5, 3)
add("chained_valley", chained_valley, [3] * 25, np.where(upto(25) % 2, 1, -100), 100)

_ticks = upto(30) / 31
_edge = np.minimum(_ticks, 1 - _ticks)
_distance = np.minimum.outer(_edge, _edge).ravel()
_bumps = np.outer(np.sin(9.2 * _ticks), np.sin(9.3 * _ticks)).ravel()
add("torsion", membrane(5, 30), _distance, -_distance, _distance)  # Moré and Toraldo (1991)
add("obstacle", membrane(1, 30), _bumps**3, _bumps**3, _bumps**2 + 0.02)  # Dembo and Tulowitzki
# Non-negative least squares (Lawson and Hanson, 1974).
add("nnls", least_squares(0, 200, 50), [0] * 50, 0, INF)
add("nnls_scaled", least_squares(1, 200, 60, spread=20), [1] * 60, 0, INF)
add("nnls_correlated", least_squares(2, 100, 80, shift=1), [0] * 80, 0, INF)
add("svm_dual", svm_dual(), [0] * 150, 0, 5)


def with_scipy(loss, start, lower=-INF, upper=INF, tolerance=1e-5, history_size=10):
    return scipy.optimize.minimize(
        jax.jit(jax.value_and_grad(loss)),
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(lower, upper),
        options={"maxcor": history_size, "gtol": tolerance, "ftol": 0},
    )


def boxed():
    """Every other variable must lie 0.1 to 1.1 above its free optimum. This needs float64."""
    for name, (loss, start) in PROBLEMS.items():
        best, is_odd = with_scipy(loss, start).x, upto(len(start)) % 2 == 1
        lower, upper = np.where(is_odd, best + 0.1, -100), np.where(is_odd, best + 1.1, 100)
        yield f"boxed_{name}", (loss, start, lower, upper)
