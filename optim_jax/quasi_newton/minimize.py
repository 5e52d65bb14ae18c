"""A quasi-Newton method run to convergence in one call."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optim_jax import _checks
from optim_jax._sharding import automatically, like
from optim_jax._trees import PyTree, Scalar
from optim_jax.errors import OptionError
from optim_jax.quasi_newton import dense
from optim_jax.quasi_newton.domains import Curvature, Domain
from optim_jax.quasi_newton.history import empty_for
from optim_jax.quasi_newton.problem import MinimizeResult, Problem, split_aux
from optim_jax.quasi_newton.progress import Limits, Solved
from optim_jax.quasi_newton.solver import solve
from optim_jax.quasi_newton.tracing import Function, copied
from optim_jax.quasi_newton.vectors import real_scalar

_METHODS = {"lbfgs": "lbfgs", "lbfgsb": "lbfgs", "bfgs": "bfgs", "ssbroyden": "ssbroyden"}


def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    *,
    method: str = "lbfgs",
    max_iter: int = 15_000,
    max_eval: int = 15_000,
    tolerance_grad: Scalar | None = None,
    history_size: int = 10,
    hess_inv0: ArrayLike | None = None,
    bounds: Any = None,
    args: tuple[Any, ...] = (),
    has_aux: bool = False,
    record: bool | int = False,
    callback: Callable[..., Any] | None = None,
) -> MinimizeResult:
    """Minimize ``fun`` from the pytree ``x0``, by a quasi-Newton method with a line search.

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
        method: ``"lbfgs"`` for any size, or for up to some thousands of parameters the dense
            ``"bfgs"`` or ``"ssbroyden"``, self-scaled Broyden. The last goes much further on an
            ill-conditioned loss, such as a physics-informed network's. SciPy's spellings work too.
        max_iter: The most iterations.
        max_eval: The most evaluations.
        tolerance_grad: The bound on the projected gradient's largest magnitude at a solution.
        history_size: How many of the latest steps L-BFGS keeps to estimate the curvature.
        hess_inv0: For a dense method, the inverse Hessian to start from. To go on from an earlier
            result, also on a loss that has changed a little, pass its ``x`` and its ``hess_inv``.
        bounds: ``(lower, upper)``, each a number or a pytree like ``x0``, with None or an infinity
            for an open side; or SciPy's ``Bounds``, or its list of ``(min, max)`` tuples; or for
            a dictionary, such tuples by name. The search never evaluates ``fun`` outside them.
        args: Further arguments for ``fun``. Arrays and floats among them are traced. Anything
            else, such as a Python integer, reaches ``fun`` as it is.
        has_aux: Whether ``fun`` returns ``(loss, aux)``. The result's ``aux`` is that at ``x``.
        record: Whether the result's ``record`` is to have the ``loss`` and the ``grad_norm`` at the
            start and after each iteration, and NaN after the last. A number limits its length.
        callback: Is called after each iteration with ``x`` as NumPy arrays, and may raise
            ``StopIteration`` to end the solve. If its parameter is named ``intermediate_result``,
            it gets an object with ``x``, ``fun``, ``nit`` and ``nfev``.

    Returns:
        The point ``x``, its loss ``fun``, ``success``, ``status``, ``nit`` and ``nfev``, as
        attributes of a pytree that also unpacks as these six. It also has the gradient ``jac``, the
        status as a ``message``, and from a dense method ``hess_inv``.

    >>> def rosenbrock(w):
    ...     return 100 * (w["y"] - w["x"] ** 2) ** 2 + (1 - w["x"]) ** 2
    >>> result = minimize(rosenbrock, {"x": -1.2, "y": 1.0}, tolerance_grad=1e-3)
    >>> bool(result.success), {name: round(float(w), 2) for name, w in result.x.items()}
    (True, {'x': 1.0, 'y': 1.0})
    """
    if not callable(fun):
        raise TypeError(f"fun must be a function of the parameters, got {fun!r}")
    _checks.counting(history_size=history_size)
    if _checks.known(history_size) is None:
        raise ValueError("history_size sets the shape of the history, so it cannot be traced")
    name = _METHODS.get(str(method).lower().replace("-", ""))
    if name is None:
        raise OptionError(f"method must be 'lbfgs', 'bfgs' or 'ssbroyden', got {method!r}")
    problem = Problem(x0, bounds, max_iter, max_eval, tolerance_grad, record, callback)
    if name != "lbfgs":
        dense.require_room(problem.start, name)
    matrix = None if hess_inv0 is None else _checked(hess_inv0, name, problem.start)

    def loss(x: PyTree, *args: Any) -> tuple[jax.Array, PyTree]:
        value, aux = split_aux(fun(x, *args), has_aux, "fun")
        return real_scalar(value, "the result of fun"), aux

    function = problem.trace(loss, args)
    result, x = problem.solve(function, _solve, matrix, name=name, history_size=int(history_size))
    return dataclasses.replace(result, aux=function.aux(x)) if has_aux else result


def _checked(hess_inv0: Any, method: str, x: jax.Array) -> jax.Array:
    if method == "lbfgs":
        raise OptionError("hess_inv0 needs method='bfgs' or method='ssbroyden'")
    if np.shape(hess_inv0) != (x.size, x.size):
        raise OptionError(
            f"hess_inv0 must be a {x.size} by {x.size} matrix, such as an earlier result's "
            f"hess_inv; got shape {np.shape(hess_inv0)}"
        )
    return jnp.asarray(copied(hess_inv0), x.dtype)


def _solve(
    function: Function,
    data: list[Any],
    x: jax.Array,
    domain: Domain,
    limits: Limits,
    hess_inv0: jax.Array | None,
    *,
    name: str,
    history_size: int,
    **watching: Any,
) -> Solved:
    known: Curvature
    if name == "lbfgs":
        known = empty_for(history_size, x)
    else:
        matrix = dense.identity_for(x)
        if hess_inv0 is not None:
            matrix = like(automatically(lambda x: (x + x.T) / 2, hess_inv0), matrix)
        known = dense.from_matrix(matrix, x, hess_inv0 is not None, name == "ssbroyden")
    return solve(lambda x: function(data, x)[:2], x, domain, limits, known, **watching)
