"""Fitting a model to data, with the covariance of its parameters."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optim_jax import _checks
from optim_jax._sharding import automatically
from optim_jax._trees import PyTree
from optim_jax.errors import InputError
from optim_jax.quasi_newton.domains import Box, Domain, Place
from optim_jax.quasi_newton.fitting.factors import damped, normalized
from optim_jax.quasi_newton.fitting.least_squares import LeastSquaresResult, least_squares
from optim_jax.quasi_newton.problem import read_domain, with_floats
from optim_jax.quasi_newton.vectors import Flattener, dot, is_traced

_UNRESOLVED = 1e-2  # the share of a variance that may rest on directions lost in rounding
_ROUNDINGS = 4  # within which a fit is exact


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FitResult(LeastSquaresResult):
    """The result of :func:`curve_fit`. As in SciPy, it unpacks as ``x`` and ``covariance``.

    Attributes:
        covariance: That of the parameters, shaped as ``jax.hessian`` would shape it: a matrix for
            a vector, and ``covariance["a"]["b"]`` for a dictionary.
        standard_errors: The roots of its diagonal, shaped like the parameters.
    """

    covariance: PyTree
    standard_errors: PyTree

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.covariance))


def curve_fit(
    model: Callable[..., Any],
    x: PyTree,
    y: ArrayLike,
    start: PyTree,
    *,
    sigma: ArrayLike | None = None,
    absolute_sigma: bool = False,
    bounds: Any = None,
    **options: Any,
) -> FitResult:
    """Fit ``model`` to the points ``x`` and ``y`` by :func:`least_squares`, and give error bars.

    The covariance is SciPy's: the inverse of ``J.T @ J``, for the Jacobian of the residuals over
    ``sigma``. Unless ``absolute_sigma``, it is scaled so that the reduced chi-square is 1. Where
    an error cannot be estimated, it is not a finite number:

    - It is infinite for a parameter that the data do not determine, and for all if the scale must
      be estimated and no points are left over for that.
    - It is NaN for a parameter that a bound holds, and for all if the fit did not succeed. Outside
      ``jit`` and ``vmap``, a fit that did not succeed also gives a warning.

    A parameter with equal bounds is a constant. Its error is 0, and it takes no degree of freedom.

    Args:
        model: A function from ``x`` and the parameters to the predicted ``y``. It takes them one by
            one, as in ``model(x, a, b)``, or all together, as in ``model(x, parameters)``.
        x: The independent variable, which may be any array or pytree.
        y: The measured values.
        start: The first guess: a sequence of numbers, an array, a dictionary or another pytree.
        sigma: The standard deviations of ``y``, or for a vector ``y`` its covariance matrix.
        absolute_sigma: Whether ``sigma`` holds the true uncertainties, and not just their ratios.
        bounds: As in :func:`minimize`.
        **options: Further arguments for :func:`least_squares`, such as ``loss`` or ``max_eval``.

    Returns:
        The result of :func:`least_squares`, with ``covariance`` and ``standard_errors``. It unpacks
        as the parameters and their covariance.

    >>> fit = curve_fit(lambda x, a, b: a * x + b, [0, 1, 2, 3], [0.9, 3.1, 5.1, 6.9], [1, 0])
    >>> [round(float(v), 3) for v in (*fit.x, *fit.standard_errors)]
    [2.0, 1.0, 0.063, 0.118]
    """
    if not callable(model):
        raise TypeError(f"model must be a function of x and the parameters, got {model!r}")
    _checks.flags(absolute_sigma=absolute_sigma)
    start = with_floats(start)
    if isinstance(start, list | tuple) and not hasattr(start, "_fields") and _are_numbers(start):
        start = _as_array("start", start)
    if any(map(jnp.iscomplexobj, jax.tree.leaves(start))):
        raise TypeError("curve_fit needs real parameters: fit a complex one as its two parts")
    y = _as_array("y", y)
    x = _as_array("x", x) if _is_table(x) else x
    _require_finite("x", x)
    _require_finite("y", y)
    predict = _with_parameters_together(model, start)
    weigh = _weighing(sigma, y)

    def residuals(parameters: PyTree, x: PyTree, y: jax.Array) -> jax.Array:
        predicted = jnp.asarray(predict(x, parameters))
        if predicted.shape not in (y.shape, ()):
            raise InputError(f"model gives shape {predicted.shape}, but y has shape {y.shape}")
        return weigh(predicted - y)

    fit = least_squares(residuals, start, args=(x, y), bounds=bounds, matrix_free=False, **options)
    if not is_traced(fit.success) and not fit.success:
        warnings.warn(f"the fit did not succeed: {fit.message}", RuntimeWarning, stacklevel=2)
    domain = read_domain(bounds, start, is_fit=True)
    covariance, errors = _errors(fit, start, domain, absolute_sigma)
    return FitResult(**vars(fit), covariance=covariance, standard_errors=errors)


def _are_numbers(values: Any) -> bool:
    return all(jax.tree_util.all_leaves([x]) and np.ndim(x) == 0 for x in values)


def _is_table(x: Any) -> bool:
    """Whether SciPy would make one array of ``x``: a column, or sequences of equal shape."""
    if isinstance(x, list | tuple) and not hasattr(x, "_fields"):
        return not any(isinstance(row, Mapping) for row in x) and len(set(map(np.shape, x))) == 1
    return isinstance(x, range) or hasattr(x, "__array__")


def _as_array(name: str, values: Any) -> Any:
    """With floats for whole numbers, whose powers would overflow."""
    array = jnp.asarray(values) if is_traced(values) else np.asarray(values)
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries: leave those points out")
    if array.size == 0 or array.dtype.kind in "OSUMm":
        raise InputError(f"{name} must hold numbers, got {array.dtype} of shape {array.shape}")
    return array * 1.0 if array.dtype.kind in "iub" else array


def _require_finite(name: str, values: PyTree) -> None:
    for leaf in map(_checks.known, jax.tree.leaves(values)):
        if leaf is not None and leaf.dtype.kind in "fc" and not np.isfinite(leaf).all():
            place = np.argwhere(~np.isfinite(leaf))[0].tolist()
            raise InputError(f"{name} is NaN or infinite at {place}: leave such points out")


def _with_parameters_together(model: Callable[..., Any], start: PyTree) -> Callable[..., Any]:
    """``model(x, parameters)``, also for one whose signature takes the parameters one by one."""

    def spread(function: Callable[..., Any], x: PyTree, parameters: PyTree) -> Any:
        if isinstance(parameters, Mapping):
            return function(x, **parameters)
        return function(x, *parameters)

    signature = inspect.signature(model)
    try:
        spread(signature.bind, None, start)
    except TypeError as error:
        try:
            signature.bind(None, start)
        except TypeError:
            raise InputError(f"start does not fit the model's {signature}: {error}") from None
        return model
    return lambda x, parameters: spread(model, x, parameters)


def _weighing(sigma: Any, y: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """From the differences to residuals that are independent, and have equal variances."""
    if sigma is None:
        return lambda differences: differences
    sigma = _as_array("sigma", sigma)
    if y.ndim == 1 and sigma.shape == 2 * y.shape:
        factor = jnp.linalg.cholesky(sigma)
        if not is_traced(factor) and not jnp.isfinite(factor).all():
            raise InputError("sigma, as the covariance matrix of y, must be positive definite")
        return lambda r: jax.scipy.linalg.solve_triangular(factor, r, lower=True)
    if sigma.shape not in ((), (1,), y.shape):
        raise InputError(
            f"sigma must be a number, have the shape {y.shape} of y, or be its covariance matrix; "
            f"got shape {sigma.shape}"
        )
    known = _checks.known(sigma)
    if known is not None and not np.all(known > 0):
        place = np.argwhere(~(known > 0))[0].tolist()
        raise InputError(f"sigma must be above 0, but is {known[tuple(place)]} at {place}")
    return lambda differences: differences / sigma


@jax.jit
def _errors(
    fit: LeastSquaresResult, start: PyTree, domain: Domain, is_absolute: Any
) -> tuple[PyTree, PyTree]:
    """The covariance and the standard errors, in the parameters' shapes."""
    flattener = Flattener(fit.x)
    place = Place(flattener.flatten(fit.x), fit.fun, flattener.flatten(fit.jac))
    covariance, errors = automatically(
        _flat_errors,
        fit.jacobian,
        place,
        flattener.flatten(start),
        fit.success,
        domain,
        is_absolute,
    )

    def split_last_axis(block: jax.Array) -> PyTree:
        parts = jax.vmap(flattener.unflatten)(block.reshape(-1, flattener.size))
        return jax.tree.map(lambda x: x.reshape(block.shape[:-1] + x.shape[1:]), parts)

    rows = jax.vmap(flattener.unflatten, out_axes=-1)(covariance)
    return jax.tree.map(split_last_axis, rows), flattener.unflatten(errors)


def _flat_errors(
    jacobian: jax.Array,
    place: Place,
    start: jax.Array,
    success: jax.Array,
    domain: Domain,
    is_absolute: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Invert ``J.T @ J`` with a trace of damping, and see which variances rest on that."""
    (m, n) = jacobian.shape
    eps = float(jnp.finfo(jacobian.dtype).eps)
    damping = eps**0.75
    units, lengths = normalized(jacobian.T)
    _, root = damped(units, jnp.zeros_like(units[0]), jnp.full_like(lengths, damping))
    inverse = dot(root.T, root)
    variances = jnp.diagonal(inverse)
    shares = damping**2 * inverse  # which project on the directions that the data do not see
    is_unresolved = jnp.sum(shares**2, 1) > _UNRESOLVED * jnp.diagonal(shares)
    spare = m - n + jnp.round(jnp.trace(shares))
    noise = jnp.where(is_absolute, 1, jnp.sqrt(2 * place.loss / jnp.maximum(spare, 1)))
    factor = noise / jnp.where(lengths > 0, lengths, 1)

    # An exact fit with a height of 0 would give its rate an error of rounding over rounding.
    underflow = (m * float(jnp.finfo(jacobian.dtype).tiny)) ** 0.5
    rounding = _ROUNDINGS * (eps * normalized(lengths * place.x)[1] + underflow)
    is_lost = rounding * jnp.sqrt(variances) > lengths * jnp.maximum(abs(place.x), abs(start))
    is_unresolved |= is_lost & (start != 0) & (jnp.sqrt(2 * place.loss) <= rounding)

    is_fixed = domain.lower == domain.upper if isinstance(domain, Box) else False
    is_held = ~domain.free(place) & (place.grad != 0)
    marks = jnp.where(is_unresolved | (~is_absolute & (spare < 1)), jnp.inf, jnp.zeros_like(factor))
    marks = jnp.where(is_held | ~success, jnp.nan, marks)
    covariance = factor[:, None] * inverse * factor + marks[:, None] + marks
    errors = factor * jnp.sqrt(variances) + marks
    is_zero = jnp.broadcast_to(is_fixed & success, errors.shape)
    return jnp.where(is_zero[:, None] | is_zero, 0, covariance), jnp.where(is_zero, 0, errors)
