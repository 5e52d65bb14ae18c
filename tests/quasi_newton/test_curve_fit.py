"""``curve_fit`` against NIST's certified values, SciPy and the scatter of repeated experiments."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import optim_jax as oj
from optim_jax.quasi_newton.bounds import read_bounds
from tests.helpers import assert_close
from tests.quasi_newton.nist import NIST, digits

pytestmark = pytest.mark.usefixtures("x64")
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
RNG = np.random.default_rng(0)
T = np.linspace(0, 5, 30)
Y = 3 * np.exp(-T / 2) + 0.5 + RNG.normal(0, 0.05, T.size)
SIGMA = RNG.uniform(0.02, 0.1, T.size)
CORRELATED = np.outer(SIGMA, SIGMA) * 0.6 ** np.abs(np.subtract.outer(*[np.arange(30)] * 2))


def decay(t, height, rate, floor):
    return height * jnp.exp(-rate * t) + floor


def with_scipy(model=decay, start=(1, 1, 0.1), y=Y, **settings):
    return scipy.optimize.curve_fit(
        model, T, y, start, method="trf", jac="3-point", **TIGHT, **settings
    )


@pytest.mark.parametrize("size", [9.1e-31, 6.6e-34, 1e-80])
def test_a_tiny_constant_is_found_from_a_start_of_one(size):
    fit = oj.curve_fit(decay, T, size * Y, [1, 1, 0])
    units = np.array([size, 1, size])
    x, covariance = with_scipy()
    assert fit.success
    assert_close(
        (fit.x / units, fit.standard_errors / units), (x, np.diag(covariance) ** 0.5), 0, 1e-5
    )


def test_data_that_float32_cannot_square_fails_and_says_so():
    def fit(size, height, sigma):
        y = size * jnp.asarray(Y)
        return oj.curve_fit(decay, T, y, jnp.array([height, 1, 0]), sigma=sigma)

    expected = with_scipy()[0]
    sizes = np.array([1e-19, 1e-19, 1e-25, 1e-12, 1e-19])
    heights = np.array([1e-19, 1, 1e-25, 1e-12, 1e-19])
    with jax.enable_x64(False):
        fits = jax.vmap(fit)(sizes, heights, np.array([1, 1, 1, 1, 1e-19]))
    assert fits.success.tolist() == [False, False, False, True, True]
    assert all("too small to be squared" in message for message in fits.message[:3])
    assert np.isnan(fits.standard_errors[:3]).all()
    assert_close(np.asarray(fits.x)[3:, 0] / sizes[3:], np.full(2, expected[0]), 0, 1e-4)


def test_it_unpacks_as_scipys_does_from_lists():
    x, covariance = fit = oj.curve_fit(decay, T.tolist(), Y.tolist(), [1, 1, 0])
    assert_close((x, covariance), with_scipy(), 0, 1e-6)
    assert_close(fit.standard_errors, np.sqrt(np.diag(covariance)), 0, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("sigma", [0.05, SIGMA, CORRELATED], ids=["number", "vector", "matrix"])
def test_uncertainties_follow_scipys_conventions(sigma):
    for is_absolute in False, True:
        settings = {"sigma": sigma, "absolute_sigma": is_absolute}
        fit = oj.curve_fit(decay, T, Y, (1, 1, 0), **settings)
        assert_close(tuple(fit), with_scipy(**settings), 0, 1e-5)


@pytest.mark.slow
def test_errors_are_shaped_like_the_parameters():
    x, covariance = with_scipy()
    named = oj.curve_fit(decay, T, Y, {"rate": 1, "height": 1, "floor": 0})
    assert_close(named.covariance["height"]["floor"], covariance[0, 2], 0, 1e-6)
    assert_close(named.standard_errors["rate"], covariance[1, 1] ** 0.5, 0, 1e-6)

    start = {"decay": np.ones((1, 2)), "floor": 0.0}
    nested = oj.curve_fit(
        lambda x, p: decay(x["t"], *p["decay"][0], p["floor"]), {"t": T}, Y, start
    )
    assert_close(nested.x, {"decay": x[None, :2], "floor": x[2]}, 1e-6)
    assert_close(nested.covariance["decay"]["decay"], covariance[None, :2, None, :2], 0, 1e-6)
    assert_close(nested.covariance["floor"]["decay"], covariance[2, None, :2], 0, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_what_the_data_do_not_determine_has_no_finite_error(dtype):
    def redundant(t, a, b, rate, floor, unused):
        return decay(t, a * jnp.exp(b), rate, floor)

    expected = np.sqrt(np.diag(with_scipy()[1]))
    with jax.enable_x64(dtype == "f8"):
        fit = oj.curve_fit(redundant, T, Y, [1, 0.5, 1, 0, 7])
    assert fit.success
    assert_close(fit.standard_errors, np.array([np.inf, np.inf, *expected[1:], np.inf]), 0, 1e-3)
    assert np.isinf(fit.covariance[0]).all()
    with jax.enable_x64(dtype == "f8"):
        for level in 0, 1:
            flat = oj.curve_fit(decay, T, 0 * T + level, [1, 1, 0.5])
            assert np.isinf(flat.standard_errors[1])
        exact = oj.curve_fit(decay, T, 2 * np.exp(-T), [1, 2, 1])
        assert np.all(exact.standard_errors < 1e-6)


@pytest.mark.slow
def test_many_parameters_with_one_to_spare():
    basis = np.cos(np.outer(T, np.arange(19)) * np.pi / 5)
    basis = np.column_stack([basis, basis[:, 1] - basis[:, 2]])
    fit = oj.curve_fit(jnp.dot, basis, Y, np.zeros(20))
    variance = np.linalg.lstsq(basis[:, :19], Y)[1] / (30 - 19)
    expected = np.sqrt(variance * np.diag(np.linalg.pinv(basis.T @ basis)))
    expected[[1, 2, 19]] = np.inf
    assert_close(fit.standard_errors, expected, 0, 1e-6)


@pytest.mark.slow
def test_no_spare_points_a_bound_a_constant_and_a_failure():
    few = partial(oj.curve_fit, decay, T[::10], Y[::10], [1, 1, 0], sigma=0.05)
    assert np.isinf(few().covariance).all()
    assert np.isfinite(few(absolute_sigma=True).covariance).all()

    held = oj.curve_fit(decay, T, Y, [1, 1, 0.1], bounds=(0, [9, 9, 0.2]))
    assert_close(held.covariance[:2, :2], with_scipy(bounds=(0, [9, 9, 0.2]))[1][:2, :2], 0, 1e-5)
    assert np.isnan([held.standard_errors[2], *held.covariance[2], *held.covariance[:, 2]]).all()

    fixed = oj.curve_fit(decay, T, Y, [1, 1, 0], bounds=[(0, 9), (0, 9), (0.5, 0.5)])
    without = with_scipy(lambda t, a, b: decay(t, a, b, 0.5), (1, 1))[1]
    assert_close(fixed.covariance, np.pad(without, (0, 1)), 0, 1e-6)

    with pytest.warns(RuntimeWarning, match="did not succeed: max_eval"):
        cut = oj.curve_fit(decay, T, Y, [1, 1, 0], bounds=(0, 9), max_eval=2)
    assert np.isnan(cut.covariance).all()


@pytest.mark.slow
def test_error_bars_of_a_batch_match_its_scatter_and_can_be_differentiated():
    def fit(y):
        return oj.curve_fit(decay, T, y, [1, 1, 0], sigma=SIGMA, bounds=(0, 9))

    ys = decay(T, 3, 0.5, 0.5) + SIGMA * np.random.default_rng(1).normal(size=(2000, 30))
    every = jax.jit(jax.vmap(fit))
    fits = every(ys)
    assert fits.success.all()
    assert_close(fits.covariance.mean(0), np.cov(fits.x.T), 0, 0.1)

    direction = np.sin(7 * T)
    ahead, behind = (every(ys + h * direction).standard_errors[0, 1] for h in (1e-4, -1e-4))
    slope = jax.jit(jax.grad(lambda y: fit(y).standard_errors[1]))(ys[0]) @ direction
    assert_close(slope, (ahead - behind) / 2e-4, 0, 1e-4)


@pytest.mark.parametrize(
    ("bounds", "lower"),
    [(((0, 0), (5, 10)), [0, 0]), ([[0, 0], [5, 10]], [0, 0]), ([(0, 5), (1, 10)], [0, 1])],
)
def test_two_pairs_are_read_as_the_start_shows(bounds, lower):
    start = np.array([2.0, 3.0])
    assert read_bounds(bounds, start, start)[0].tolist() == lower


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": np.where(T > 4.9, np.nan, Y)}, r"y is NaN or infinite at \[29\]"),
        ({"y": Y[:, None]}, r"shape \(30,\), but y has shape \(30, 1\)"),
        ({"y": np.ma.masked_greater(Y, 3)}, "masked entries"),
        ({"y": []}, "y must hold numbers"),
        ({"model": lambda t, a, b, c: np.exp(a * t)}, "use jax.numpy"),
        ({"start": {"rate": 1, "height": 1, "floor": 0}, "bounds": {"rat": (0, 1)}}, "'rat'"),
        ({"start": [1, 1]}, "missing a required argument: 'floor'"),
        ({"start": [1, 1, 1j]}, "real parameters"),
        ({"sigma": SIGMA * (T > 0)}, r"above 0, but is 0.0 at \[0\]"),
        ({"sigma": SIGMA[1:]}, r"sigma must .* got shape \(29,\)"),
        ({"sigma": -CORRELATED}, "positive definite"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oj.curve_fit(**{"model": decay, "x": T, "y": Y, "start": [1, 1, 0]} | changes)


def boxes(problem, start, rng):
    """Bounds that keep the signs, and two that each stop a parameter short of its optimum."""
    keeps = np.sign(start) == np.sign(problem.values)
    yield np.where(keeps & (start > 0), 0, -np.inf), np.where(keeps & (start < 0), 0, np.inf)
    for i in rng.permutation(len(start))[:2]:
        sides = np.full((2, len(start)), [[-np.inf], [np.inf]])
        sides[int(start[i] < problem.values[i]), i] = 0.8 * problem.values[i] + 0.2 * start[i]
        yield sides


@pytest.mark.slow
def test_nists_problems_in_any_units_and_in_boxes():
    """One test, so that each model is compiled once."""
    rng = np.random.default_rng(0)
    found, counts, misses = [], [], []
    for name, problem in NIST.items():

        def fit(start, units, bounds, problem=problem):
            def model(x, z):
                return problem.model(x, z / units)

            return oj.curve_fit(model, problem.x, problem.y, start * units, bounds=bounds)

        fit = jax.jit(fit)
        peer = partial(
            scipy.optimize.least_squares,
            jax.jit(problem.residuals),
            jac=jax.jit(jax.jacfwd(problem.residuals)),
        )
        ones = np.ones_like(problem.values)
        for start in problem.starts:
            for units in ones, *10 ** rng.uniform(-8, 8, (3, len(ones))):
                result = fit(start, units, (-np.inf * ones, np.inf * ones))
                values = digits(result.x / units, problem.values)
                errors = digits(result.standard_errors / units, problem.errors)
                assert result.success, name
                assert values >= 6, name
                # The residuals of Lanczos1 are 1e-13, and float64 leaves them 3 digits.
                assert errors >= (2 if name == "Lanczos1" else 4), name
                found.append((values, np.inf if name == "Lanczos1" else errors, int(result.nfev)))
            for bounds in map(tuple, boxes(problem, start, rng)):
                ours = fit(start, ones, bounds)
                with np.errstate(over="ignore"):
                    theirs = peer(start, bounds=bounds)
                counts.append((int(ours.nfev), theirs.nfev))
                if not ours.fun <= theirs.cost * (1 + 1e-6) + 1e-20:
                    misses.append((name, float(ours.fun), theirs.cost))
    ours, theirs = np.sum(counts, 0)
    print("digits", np.min(found, 0)[:2], "most evaluations", np.max(found, 0)[2])
    print(
        f"{len(counts)} boxes: {ours} evaluations to SciPy's {theirs}", np.median(counts, 0), misses
    )
    assert not misses
    assert ours <= 1.2 * theirs
