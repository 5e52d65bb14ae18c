"""Nonlinear least squares in one call, with bounds and robust losses."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optim_jax import _checks
from optim_jax._sharding import automatically, like
from optim_jax._trees import PyTree, Scalar
from optim_jax.errors import OptionError
from optim_jax.quasi_newton.domains import Domain
from optim_jax.quasi_newton.fitting.models import (
    Factored,
    MatrixFree,
    Residuals,
    Values,
    columns_at,
)
from optim_jax.quasi_newton.fitting.trust_region import solve
from optim_jax.quasi_newton.problem import MinimizeResult, Problem, split_aux
from optim_jax.quasi_newton.progress import Limits, Solved
from optim_jax.quasi_newton.tracing import Function
from optim_jax.quasi_newton.vectors import Flattener, full_precision, require_memory

_MOST_VARIABLES = 1000  # for which the Jacobian is formed by default
_MOST_ENTRIES = 2**22  # of that Jacobian
_COPIES = 4  # of the Jacobian, while it is factored
_LOSSES: dict[str, Callable[[jax.Array], jax.Array] | None] = {
    "linear": None,
    "soft_l1": lambda z: 2 * z / (jnp.sqrt(1 + z) + 1),
    "huber": lambda z: jnp.where(z <= 1, z, 2 * jnp.sqrt(jnp.maximum(z, 1)) - 1),
    "cauchy": jnp.log1p,
    "arctan": jnp.arctan,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LeastSquaresResult(MinimizeResult):
    """The result of :func:`least_squares`. ``fun`` is the loss and ``jac`` its gradient.

    Attributes:
        residuals: What the function returns at ``x``.
        jacobian: Their derivatives, with a row for each residual and a column for each variable,
            or None if the solve was matrix-free. A fixed variable's column is zero. Under a robust
            loss the rows are weighted, as SciPy's are, by the root of the loss's curvature.
    """

    residuals: PyTree
    jacobian: jax.Array | None

    @property
    def cost(self) -> jax.Array:
        """SciPy's name for ``fun``."""
        return self.fun


def least_squares(
    residuals: Callable[..., Any],
    x0: PyTree,
    *,
    args: tuple[Any, ...] = (),
    bounds: Any = None,
    loss: str | Callable[[jax.Array], jax.Array] = "linear",
    f_scale: Scalar = 1.0,
    matrix_free: bool | None = None,
    max_iter: int = 2_000,
    max_eval: int = 2_000,
    tolerance_grad: Scalar | None = None,
    has_aux: bool = False,
    record: bool | int = False,
    callback: Callable[..., Any] | None = None,
) -> LeastSquaresResult:
    """Minimize half the sum of squared residuals, by a trust-region Gauss-Newton method.

    The loss is ``sum(f_scale**2 * rho((r / f_scale)**2)) / 2`` over the residuals ``r``, as in
    SciPy. No unit of a variable or of the residuals affects the steps. Variables that the
    residuals cannot tell apart share the shortest step, and one that has no effect stays put.

    Without a ``tolerance_grad``, ``success`` means that the next step would change no variable by
    more than 1e-7 of its size, or is lost in rounding. As :func:`minimize` does, the call works
    under ``jit``, ``vmap`` and ``grad``, and traces the function anew each time.

    Args:
        residuals: A function from the parameters, and then ``args``, to an array or a pytree of
            arrays. A complex number counts as two residuals.
        x0: The parameters to start from. They are first moved into the bounds.
        args: Further arguments for ``residuals``, as in :func:`minimize`.
        bounds: As in :func:`minimize`.
        loss: The function ``rho``, or its name: ``"linear"`` for plain least squares, or, from the
            mildest on outliers to the most severe, ``"soft_l1"``, ``"huber"``, ``"cauchy"`` or
            ``"arctan"``.
        f_scale: The size from which a robust loss treats a residual as an outlier.
        matrix_free: Whether to do without the Jacobian, and take only products with it. By default
            that is done beyond 1,000 variables, or 4 million entries of the Jacobian.
        max_iter: The most steps.
        max_eval: The most evaluations, each with its derivatives.
        tolerance_grad: The bound on the projected gradient's largest magnitude at a solution.
        has_aux: Whether the function returns ``(residuals, aux)``.
        record: As in :func:`minimize`.
        callback: As in :func:`minimize`.

    Returns:
        The result of :func:`minimize`, in which ``fun`` is the loss and ``jac`` its gradient. It
        also has the ``residuals``, their ``jacobian``, and ``cost`` as another name for the loss.

    >>> t = jnp.array([0.0, 1.0, 2.0])
    >>> result = least_squares(lambda p: p[0] * jnp.exp(-p[1] * t) - 4 / 2**t, jnp.ones(2))
    >>> bool(result.success), [round(float(p), 3) for p in result.x]
    (True, [4.0, 0.693])
    """
    if not callable(residuals):
        raise TypeError(f"residuals must be a function of the parameters, got {residuals!r}")
    if not callable(loss) and loss not in list(_LOSSES):
        raise OptionError(f"loss must be a function or one of {', '.join(_LOSSES)}; got {loss!r}")
    rho = loss if callable(loss) else _LOSSES[loss]
    _checks.finite(f_scale=f_scale)
    _checks.positive(f_scale=f_scale)
    problem = Problem(x0, bounds, max_iter, max_eval, tolerance_grad, record, callback, is_fit=True)
    dtype = problem.start.dtype

    def values(x: PyTree, *args: Any) -> tuple[jax.Array, PyTree]:
        given, aux = split_aux(residuals(x, *args), has_aux, "residuals")
        flat = Flattener(given, "residual").flatten(given).astype(dtype)
        own = _values(flat, rho, f_scale)
        return own.loss, (own, given, aux)

    function = problem.trace(values, args, differentiates_aux=True)
    own, given, _ = function.aux_shapes
    (m, n) = own.residuals.size, problem.start.size
    if matrix_free is None:
        matrix_free = n > _MOST_VARIABLES or m * n > _MOST_ENTRIES
    if not matrix_free:
        job = f"the Jacobian of {m:,} residuals for {n:,} variables"
        advice = "Use least_squares with matrix_free=True"
        require_memory(_COPIES * (m + n) * n * dtype.itemsize, job, advice)
    loss_eps = max(float(jnp.finfo(x.dtype).eps) for x in (problem.start, *jax.tree.leaves(given)))
    result, x = problem.solve(
        function,
        _solve,
        matrix_free=bool(matrix_free),
        loss_eps=loss_eps,
        is_robust=rho is not None,
    )
    (_, given, aux), jacobian = function.aux(x), None
    if not matrix_free:
        jacobian = function.differentiably(_jacobian, x, problem.domain)
    return LeastSquaresResult(**vars(result) | {"aux": aux}, residuals=given, jacobian=jacobian)


def _values(r: jax.Array, rho: Callable[[jax.Array], jax.Array] | None, f_scale: Scalar) -> Values:
    ones = jnp.ones_like(r)
    if rho is None:
        return Values(r, jnp.sum(r**2) / 2, ones, ones)
    f_scale = jnp.asarray(f_scale, r.dtype)
    z = (r / f_scale) ** 2
    (each, slopes), (_, bends) = jax.jvp(lambda z: jax.jvp(rho, (z,), (ones,)), (z,), (ones,))
    if jnp.shape(each) != z.shape:
        raise TypeError(
            f"loss must return rho(z), shaped like z, and no derivatives; got {jnp.shape(each)}"
        )
    return Values(r, f_scale**2 * jnp.sum(each) / 2, slopes, slopes + 2 * z * bends)


def _residuals(function: Function, data: list[Any], start: jax.Array) -> Residuals:
    def values(x: jax.Array) -> Values:
        return Values(*function.aux(data, like(x, start))[: len(Values._fields)])

    return Residuals(values, function.is_forward)


def _solve(
    function: Function,
    data: list[Any],
    x: jax.Array,
    domain: Domain,
    limits: Limits,
    *,
    matrix_free: bool,
    **fixed: Any,
) -> Solved:
    residuals = _residuals(function, data, x)
    with full_precision():
        if matrix_free:
            return solve(MatrixFree(residuals, domain), x, limits, **fixed)
        solved = solve(Factored(residuals, _replicated(domain)), _replicated(x), limits, **fixed)
    place = solved.place._replace(x=like(solved.place.x, x), grad=like(solved.place.grad, x))
    return solved._replace(place=place, units=like(solved.units, x))


def _replicated(tree: PyTree) -> PyTree:
    """On a mesh, the few variables of a factored problem are whole on each device."""
    return automatically(lambda tree: tree, tree)


def _jacobian(function: Function, data: list[Any], x: jax.Array, domain: Domain) -> jax.Array:
    with full_precision():
        values, columns = columns_at(_residuals(function, data, x), *_replicated((domain, x)))
    return (columns * jnp.sqrt(jnp.maximum(values.curvatures, jnp.finfo(x.dtype).eps))).T
