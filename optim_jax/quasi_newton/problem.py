"""A call of any solver: the start, the bounds and the function going in, and the result."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax import _checks
from optim_jax._trees import PyTree, Scalar
from optim_jax.quasi_newton.bounds import read_bounds
from optim_jax.quasi_newton.derivatives import with_derivatives
from optim_jax.quasi_newton.domains import Box, Domain, Everywhere
from optim_jax.quasi_newton.progress import Callback, Limits, Record, Solved
from optim_jax.quasi_newton.state import LBFGSStatus, as_count
from optim_jax.quasi_newton.tracing import Traced
from optim_jax.quasi_newton.vectors import Flattener, full_precision, is_traced

_LONGEST_RECORD = 10**7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MinimizeResult:
    """The result of a solve. It is a pytree, and unpacks as its first six fields.

    Attributes:
        x: The point where the solve ended, shaped like the start.
        fun: The loss there.
        success: Whether that point passed the test of convergence.
        status: What ended the solve, as an ``LBFGSStatus``.
        nit: The number of iterations.
        nfev: The number of evaluations, each with its derivative.
        jac: The loss's gradient at ``x``, shaped like it. It is zero for a fixed variable, and for
            one that an infinite gradient presses against a bound.
        hess_inv: A dense method's estimate of the inverse Hessian, and otherwise None. Its rows
            follow the leaves of ``x``, each in row-major order.
        aux: The function's second result at ``x``, with ``has_aux``.
        record: With ``record``, the ``loss`` and the ``grad_norm`` at the start and after each
            iteration, and NaN after the last.
    """

    x: PyTree
    fun: jax.Array
    success: jax.Array
    status: jax.Array
    nit: jax.Array
    nfev: jax.Array
    jac: PyTree
    hess_inv: jax.Array | None
    aux: PyTree
    record: Record | None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.fun, self.success, self.status, self.nit, self.nfev))

    @property
    def message(self) -> Any:
        """``status`` in words, or for a batch of solves an array of those. Not under ``jit``."""
        messages = np.array([status.message for status in LBFGSStatus], object)
        return messages[np.asarray(self.status)]


class Problem:
    """The checked arguments that all solvers have. :func:`minimize` documents them.

    ``is_fit`` is for the solvers whose counterparts in SciPy take bounds only as two sides.

    Attributes:
        start: ``x0`` as a vector.
    """

    def __init__(
        self,
        x0: PyTree,
        bounds: Any,
        max_iter: int,
        max_eval: int,
        tolerance_grad: Scalar | None,
        record: bool | int,
        callback: Callable[..., Any] | None,
        is_fit: bool = False,
    ) -> None:
        _checks.counting(max_iter=max_iter, max_eval=max_eval)
        if tolerance_grad is not None:
            _checks.non_negative(tolerance_grad=tolerance_grad)
        x0 = with_floats(x0)
        self.flattener = Flattener(x0)
        self.start = self.flattener.flatten(x0)
        self.domain = read_domain(bounds, x0, is_fit)
        dtype = self.start.dtype
        tolerance = None if tolerance_grad is None else jnp.asarray(tolerance_grad, dtype)
        self._limits = Limits(as_count(max_iter), as_count(max_eval), tolerance)
        self._record_size = _record_size(record, max_iter)
        self._callback = None if callback is None else Callback.of(callback, self.flattener)

    def trace(self, fun: Callable[..., Any], args: Any, **options: Any) -> Traced:
        """``fun(parameters, *args)`` as a function of the arrays in ``args``, and of a vector."""
        leaves, structure = jax.tree.flatten(args if isinstance(args, tuple) else (args,))
        places = [i for i, leaf in enumerate(leaves) if _is_data(leaf)]

        def value(arrays: list[Any], vector: jax.Array) -> tuple[jax.Array, PyTree]:
            traced = dict(zip(places, arrays, strict=True))
            given = jax.tree.unflatten(structure, [traced.get(i, x) for i, x in enumerate(leaves)])
            return fun(self.flattener.unflatten(vector), *given)

        try:
            with full_precision():
                return Traced(value, [leaves[i] for i in places], self.start, **options)
        except jax.errors.TracerArrayConversionError as error:
            error.add_note(
                "The solver differentiates your function: use jax.numpy in it, not numpy"
            )
            raise

    def solve(
        self, function: Traced, method: Callable[..., Solved], *more: Any, **fixed: Any
    ) -> tuple[MinimizeResult, jax.Array]:
        """Compile and call ``method(function, data, start, domain, limits, *more, **fixed)``.

        The result has no ``aux`` yet, and comes with its ``x`` as a vector.
        """
        inputs = function.data, self.start, self.domain, self._limits, *more
        fixed |= {"record_size": self._record_size, "callback": self._callback}
        solved = function.run(method, *jax.tree.map(_constant, inputs), **fixed)
        (place, (status, nit, nfev, record), units, hess_inv) = solved
        success = status == LBFGSStatus.CONVERGED.value
        if is_traced(inputs):
            place = with_derivatives(function, place, success, self.domain, units)
        x, jac = map(self.flattener.unflatten, (place.x, place.grad))
        result = MinimizeResult(
            x, place.loss, success, status, nit, nfev, jac, hess_inv, None, record
        )
        return result, place.x


def read_domain(bounds: Any, x0: PyTree, is_fit: bool) -> Domain:
    """The user's bounds for the vector. ``is_fit`` is as for :class:`Problem`."""
    if bounds is None:
        return Everywhere()
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), x0)
    return Box(*map(Flattener(x0).flatten, read_bounds(bounds, like, x0 if is_fit else None)))


def with_floats(x0: PyTree) -> PyTree:
    """SciPy's users start from ``[1, 2]``. A JAX array of integers is rather a model's counter."""

    def leaf(x: Any) -> Any:
        is_whole = isinstance(x, int | np.ndarray | np.generic) and np.asarray(x).dtype.kind in "iu"
        return x * 1.0 if is_whole else x

    return jax.tree.map(leaf, x0)


def split_aux(result: Any, has_aux: bool, name: str) -> tuple[Any, PyTree]:
    """The two parts of what the function ``name`` returned. Without ``has_aux`` one is None."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"with has_aux=True, {name} must return a pair, with aux as the second")
    return result if has_aux else (result, None)


def _constant(x: Any) -> Any:
    return jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x


def _record_size(record: bool | int, max_iter: int) -> int:
    if record is True and _checks.known(max_iter) is None:
        raise ValueError("with a traced max_iter, record must be the number of entries to keep")
    _checks.counting(record=int(record) if isinstance(record, bool) and record else record or 1)
    size = int(max_iter) + 1 if record is True else int(record)
    if size > _LONGEST_RECORD:
        raise ValueError(f"a record has at most {_LONGEST_RECORD:,} entries: give record= a number")
    return size


def _is_data(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | float | complex)
