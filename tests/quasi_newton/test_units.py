"""The default test of convergence, whatever the units of the variables and of the loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optim_jax as oj
from tests.helpers import assert_close
from tests.quasi_newton.support import rosenbrock

pytestmark = pytest.mark.slow


def decay(p, end=5, rate=0.7):
    times = np.linspace(0, end, 50)
    return jnp.sum((p[0] * jnp.exp(-p[1] * times) + p[2] - 3 * np.exp(-rate * times) - 0.05) ** 2)


def trend(p):
    years = np.arange(2000.0, 2021)
    return jnp.mean((p[0] * years + p[1] - (years - 2000) / 2) ** 2) + (p[2] - 1) ** 2


# A loss, a start, and the minimum.
SMOOTH = [
    (decay, [1, 1, 0.1], [3, 0.7, 0.05]),
    (rosenbrock, [-1.2, 1, 0], [1, 1, 1]),
    (lambda p: 1 + jnp.sum((p - np.array([1, 0, -2])) ** 2), [0, 1, 0], [1, 0, -2]),
    (lambda p: jnp.sum(jnp.cumsum(p) ** 2), [1, 2, 3], [0, 0, 0]),
    (lambda p: jnp.sum((p - np.array([0, 1, 2])) ** 4), [1.3, 2.7, 0], [0, 1, 2]),
    (trend, [0, 0, 0], [0.5, -1000, 1]),
]


def test_a_rate_of_millions_is_fitted():
    result = oj.minimize(lambda p: decay(p, 5e-6, 7e5), jnp.array([1, 1e6, 0.1]))
    assert result.success
    assert_close(result.x, np.array([3, 7e5, 0.05]), rtol=1e-3)


@pytest.mark.parametrize(
    ("method", "dtype", "is_bounded", "error"),
    [
        ("lbfgs", "f4", True, 1e-2),
        ("lbfgs", "f8", False, 1e-4),
        ("bfgs", "f4", True, 1e-2),
        ("ssbroyden", "f8", False, 1e-4),
    ],
)
def test_any_units_give_the_minimum(method, dtype, is_bounded, error):
    losses, starts, minima = zip(*SMOOTH, strict=True)

    def solve(i, start, units, scale):
        def loss(z):
            return scale * jax.lax.switch(i, losses, z / units)

        bounds = (np.array([-2, -2000, -3]) * units, None) if is_bounded else None
        return oj.minimize(loss, start * units, method=method, bounds=bounds, max_eval=3000)

    rng = np.random.default_rng(0)
    which = np.arange(72) % len(SMOOTH)
    units, scales = 10 ** rng.uniform(-9, 9, (72, 3)), 10 ** rng.uniform(-8, 8, 72)
    with jax.enable_x64(dtype == "f8"):
        results = jax.lax.map(
            lambda case: solve(*case), (which, np.array(starts)[which], units, scales), batch_size=4
        )
    assert np.all(results.success)
    assert_close(np.asarray(results.x) / units, np.array(minima)[which], error, error)
    assert np.median(results.nfev) < 150
