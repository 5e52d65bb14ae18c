"""L-BFGS run to convergence in one call."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.lbfgs.bounds import read_bounds
from optim_jax.lbfgs.domains import Box, Domain, Everywhere
from optim_jax.lbfgs.implicit import with_derivatives
from optim_jax.lbfgs.iterations import as_count
from optim_jax.lbfgs.solver import Limits, Record, Solved, solve
from optim_jax.lbfgs.status import LBFGSStatus
from optim_jax.lbfgs.tracing import Function, Traced
from optim_jax.lbfgs.vectors import Flattener, full_precision, is_traced, real_scalar

_LONGEST_RECORD = 10**7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MinimizeResult:
    """The result of :func:`minimize`, which describes the fields. It unpacks as the first six."""

    x: PyTree
    fun: jax.Array
    success: jax.Array
    status: jax.Array
    nit: jax.Array
    nfev: jax.Array
    aux: PyTree
    record: Record | None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.fun, self.success, self.status, self.nit, self.nfev))


def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    *,
    max_iter: int = 15_000,
    max_eval: int = 15_000,
    tolerance_grad: Scalar | None = None,
    history_size: int = 10,
    bounds: Any = None,
    args: tuple[Any, ...] = (),
    has_aux: bool = False,
    record: bool | int = False,
) -> MinimizeResult:
    """Minimize ``fun`` from the pytree ``x0``, by L-BFGS with a strong-Wolfe line search.

    With a ``tolerance_grad``, ``success`` means that no entry of the projected gradient exceeds it,
    and nothing else. Without one, it means that a few evaluations nearby have shown the gradient
    to be negligible, by a test that depends on no variable's unit, nor on that of the loss. If that
    test fails, the search goes on, in better units if need be. Without ``success``, ``status``, an
    ``LBFGSStatus``, says what stopped it.

    ``nit`` counts iterations and ``nfev`` evaluations, each with its gradient. Each call traces
    ``fun`` anew, so it may read values that change between calls.

    The matrix products in ``fun`` run at the highest precision, because a line search stalls on the
    rounding of TF32 or bfloat16. A product's own ``precision``, or ``jax.default_matmul_precision``
    around the call, overrules that.

    The call works under ``jit``, ``vmap`` and ``grad``. ``x``, ``fun`` and ``aux`` have the true
    solution's derivatives for ``args``, ``bounds`` and what ``fun`` closes over, or NaN without
    ``success``.

    Args:
        fun: A function from the parameters, and then ``args``, to one real number.
        x0: The parameters to start from. They are first moved into the bounds.
        max_iter: The most iterations.
        max_eval: The most evaluations.
        tolerance_grad: The bound on the projected gradient's largest magnitude at a solution.
        history_size: How many of the latest steps are kept to estimate the curvature.
        bounds: ``(lower, upper)``, each a number or a pytree like ``x0``, with None or an infinity
            for an open side; or SciPy's ``Bounds``, or its list of ``(min, max)`` tuples. The
            search never evaluates ``fun`` outside them.
        args: Further arguments for ``fun``. Arrays and floats among them are traced. Anything
            else, such as a Python integer, reaches ``fun`` as it is.
        has_aux: Whether ``fun`` returns ``(loss, aux)``. The result's ``aux`` is that at ``x``.
        record: Whether the result's ``record`` is to have the ``loss`` and the ``grad_norm`` at the
            start and after each iteration, and NaN after the last. A number limits its length.

    Returns:
        A named tuple of the point ``x``, its loss ``fun``, ``success``, ``status``, ``nit`` and
        ``nfev``.

    >>> def rosenbrock(w):
    ...     return 100 * (w["y"] - w["x"] ** 2) ** 2 + (1 - w["x"]) ** 2
    >>> result = minimize(rosenbrock, {"x": -1.2, "y": 1.0}, tolerance_grad=1e-3)
    >>> bool(result.success), {name: round(float(w), 2) for name, w in result.x.items()}
    (True, {'x': 1.0, 'y': 1.0})
    """
    _checks.counting(max_iter=max_iter, max_eval=max_eval, history_size=history_size)
    if tolerance_grad is not None:
        _checks.non_negative(tolerance_grad=tolerance_grad)
    if _checks.known(history_size) is None:
        raise ValueError("history_size sets the shape of the history, so it cannot be traced")
    fixed = {"history_size": int(history_size), "record_size": _record_size(record, max_iter)}
    flattener = Flattener(x0)
    domain: Domain = Everywhere()
    if not callable(fun):
        raise TypeError(f"fun must be a function of the parameters, got {fun!r}")
    start = flattener.flatten(x0)
    if bounds is not None:
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), x0)
        domain = Box(*map(flattener.flatten, read_bounds(bounds, like)))
    tolerance = None if tolerance_grad is None else jnp.asarray(tolerance_grad, start.dtype)
    limits = Limits(as_count(max_iter), as_count(max_eval), tolerance)

    with full_precision():
        function = _traced(fun, args, has_aux, flattener, start)
    inputs = function.data, start, domain, limits
    solved = function.run(_solve, *jax.tree.map(_constant, inputs), **fixed)
    x, loss = solved.x, solved.loss
    success = solved.status == LBFGSStatus.CONVERGED.value
    if is_traced(inputs):
        x, loss = with_derivatives(function, x, loss, success, domain)
    aux = function.aux(x) if has_aux else None
    return MinimizeResult(
        flattener.unflatten(x),
        loss,
        success,
        solved.status,
        solved.nit,
        solved.nfev,
        aux,
        solved.record if record else None,
    )


def _solve(function: Function, data: list[Any], *rest: Any, **fixed: Any) -> Solved:
    return solve(lambda x: function(data, x)[:2], *rest, **fixed)


def _constant(x: Any) -> Any:
    return jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x


def _record_size(record: bool | int, max_iter: int) -> int:
    if record is True and _checks.known(max_iter) is None:
        raise ValueError("with a traced max_iter, record must be the number of entries to keep")
    _checks.counting(record=int(record) if isinstance(record, bool) and record else record or 1)
    if (size := int(max_iter) + 1 if record is True else int(record)) > _LONGEST_RECORD:
        raise ValueError(f"a record has at most {_LONGEST_RECORD:,} entries: give record= a number")
    return size


def _traced(
    fun: Callable[..., Any], args: Any, has_aux: bool, flattener: Flattener, x: jax.Array
) -> Traced:
    """``fun`` as a function of the arrays among ``args``, and of a vector."""
    leaves, structure = jax.tree.flatten(args if isinstance(args, tuple) else (args,))
    places = [i for i, leaf in enumerate(leaves) if _is_data(leaf)]

    def value(arrays: list[Any], vector: jax.Array) -> tuple[jax.Array, PyTree]:
        traced = dict(zip(places, arrays, strict=True))
        given = jax.tree.unflatten(structure, [traced.get(i, x) for i, x in enumerate(leaves)])
        result = fun(flattener.unflatten(vector), *given)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("with has_aux=True, fun must return (loss, aux)")
        loss, aux = result if has_aux else (result, None)
        return real_scalar(loss, "the result of fun"), aux

    return Traced(value, [leaves[i] for i in places], x)


def _is_data(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | float | complex)
