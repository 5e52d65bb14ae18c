"""Test problems of Moré, Garbow and Hillstrom (1981): residuals and the standard start."""

import jax.numpy as jnp
import numpy as np

PROBLEMS = {}
RESIDUALS = {}


def problem(start):
    def register(residuals):
        def loss(x):
            return sum(jnp.sum(r**2) for r in residuals(x))

        PROBLEMS[residuals.__name__] = loss, np.array(start, float)
        RESIDUALS[residuals.__name__] = lambda x: jnp.hstack([r.ravel() for r in residuals(x)])

    return register


def upto(n):
    return np.arange(1.0, n + 1)


@problem([-1.2, 1])
def rosenbrock(x):
    return 10 * (x[1] - x[0] ** 2), 1 - x[0]


@problem([0.5, -2])
def freudenstein_roth(x):
    a, b = x
    return -13 + a + ((5 - b) * b - 2) * b, -29 + a + ((b + 1) * b - 14) * b


@problem([0, 1])
def powell_badly_scaled(x):
    return 1e4 * x[0] * x[1] - 1, jnp.sum(jnp.exp(-x)) - 1.0001


@problem([1, 1])
def brown_badly_scaled(x):
    return x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2


@problem([1, 1])
def beale(x):
    return [y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1)]


@problem([0.3, 0.4])
def jennrich_sampson(x):
    i = upto(10)
    return [2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])]


@problem([-1, 0, 0])
def helical_valley(x):
    turn = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return 10 * (x[2] - 10 * turn), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]


@problem([1, 1, 1])
def bard(x):
    y = np.array([14, 18, 22, 25, 29, 32, 35, 39, 37, 58, 73, 96, 134, 210, 439]) / 100
    u = upto(15)
    return [y - x[0] - u / ((16 - u) * x[1] + np.minimum(u, 16 - u) * x[2])]


@problem([0.4, 1, 0])
def gaussian(x):
    half = [9, 44, 175, 540, 1295, 2420, 3521]
    y, t = np.array([*half, 3989, *half[::-1]]) / 1e4, (8 - upto(15)) / 2
    return [x[0] * jnp.exp(-x[1] * (t - x[2]) ** 2 / 2) - y]


@problem([5, 2.5, 0.15])
def gulf(x):
    t = upto(99) / 100
    y = 25 + (-50 * np.log(t)) ** (2 / 3)
    return [jnp.exp(-(jnp.abs(y - x[1]) ** x[2]) / x[0]) - t]


@problem([0, 10, 20])
def box(x):
    t = upto(10) / 10
    return [jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))]


@problem([3, -1, 0, 1] * 3)
def extended_powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2


@problem([-3, -1, -3, -1])
def wood(x):
    a, b, c, d = x
    valleys = 10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c
    return *valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5


@problem([0.25, 0.39, 0.415, 0.39])
def kowalik_osborne(x):
    y = np.array([1957, 1947, 1735, 1600, 844, 627, 456, 342, 323, 235, 246]) / 1e4
    u = np.array([4, 2, 1, 0.5, 0.25, 0.167, 0.125, 0.1, 0.0833, 0.0714, 0.0625])
    return [y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])]


@problem([25, 5, -5, -1])
def brown_dennis(x):
    t = upto(20) / 5
    return [(x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2]


@problem([1, 2, 1, 1, 1, 1])
def biggs_exp6(x):
    t = upto(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return [x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4]) - y]


@problem([0] * 6)
def watson(x):
    powers = (upto(29) / 29)[:, None] ** np.arange(6)
    return powers[:, :-1] @ (upto(5) * x[1:]) - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1


@problem([-1.2, 1] * 10)
def extended_rosenbrock(x):
    return 10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]


@problem(upto(10))
def penalty_1(x):
    return 1e-5**0.5 * (x - 1), x @ x - 0.25


@problem([0.5] * 10)
def penalty_2(x):
    e, y, root = jnp.exp(x / 10), np.exp(upto(10) / 10), 1e-5**0.5
    pairs = root * (e[1:] + e[:-1] - y[1:] - y[:-1])
    return x[0] - 0.2, pairs, root * (e[1:] - np.exp(-0.1)), upto(10)[::-1] @ x**2 - 1


@problem(1 - upto(10) / 10)
def variably_dimensioned(x):
    weighted = upto(10) @ (x - 1)
    return x - 1, weighted, weighted**2


@problem([0.1] * 10)
def trigonometric(x):
    return [10 - jnp.sum(jnp.cos(x)) + upto(10) * (1 - jnp.cos(x)) - jnp.sin(x)]


@problem([0.5] * 10)
def brown_almost_linear(x):
    return x[:-1] + jnp.sum(x) - 11, jnp.prod(x) - 1


@problem(upto(10) / 11 * (upto(10) / 11 - 1))
def discrete_boundary_value(x):
    padded = jnp.pad(x, 1)
    return [2 * x - padded[:-2] - padded[2:] + (x + upto(10) / 11 + 1) ** 3 / (2 * 11**2)]


@problem([-1] * 10)
def broyden_tridiagonal(x):
    padded = jnp.pad(x, 1)
    return [(3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1]
