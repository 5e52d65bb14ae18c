"""The dense quasi-Newton methods as Optax transformations. An update is a short ``minimize``."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optim_jax import _checks
from optim_jax._trees import Scalar
from optim_jax.optimizers.arithmetic import zero_count
from optim_jax.quasi_newton import dense
from optim_jax.quasi_newton.closures import require_made_for, with_closure
from optim_jax.quasi_newton.domains import Everywhere
from optim_jax.quasi_newton.progress import Limits
from optim_jax.quasi_newton.solver import solve
from optim_jax.quasi_newton.state import BFGSState, add_counts, as_count
from optim_jax.quasi_newton.vectors import ValueAndGrad
from optim_jax.specs import optimizer


@optimizer(needs_closure=True, defaults={"max_iter": 2})
def bfgs(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    max_iter: int = 20,
    max_eval: int = 50,
    tolerance_grad: Scalar = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Take steps of BFGS, which keeps a matrix with an entry for each pair of parameters.

    It is called as :func:`lbfgs` is, and always uses a line search. The matrix carries over to the
    next update. It learns only from steps within an update, so ``value_fn`` may change between
    them, as it does when new points are drawn.

    Args:
        learning_rate: The step length that each line search tries first, or a schedule for it.
        max_iter: The most iterations in one update.
        max_eval: The most evaluations of the loss in one update, the given one included.
        tolerance_grad: An update ends when no entry of the gradient exceeds this.

    Returns:
        A transformation whose ``update`` needs ``value``, ``grad`` and ``value_fn``.

    >>> def loss(w):
    ...     return jnp.sum((w - jnp.array([1.0, 2.0])) ** 2)
    >>> tx, w = bfgs(), jnp.zeros(2)
    >>> value, grad = jax.value_and_grad(loss)(w)
    >>> updates, state = tx.update(grad, tx.init(w), w, value=value, grad=grad, value_fn=loss)
    >>> (w + updates).round(4).tolist()
    [1.0, 2.0]
    """
    return _transformation("bfgs", learning_rate, max_iter, max_eval, tolerance_grad)


@optimizer(needs_closure=True, defaults={"max_iter": 2})
def ssbroyden(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    max_iter: int = 20,
    max_eval: int = 50,
    tolerance_grad: Scalar = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Take steps of self-scaled Broyden (Urbán, Stefanou and Pons, 2025).

    It is :func:`bfgs` with an update that also rescales the whole matrix, and so goes much further
    on an ill-conditioned loss, such as a physics-informed network's. Use it after Adam, in float64.

    Args:
        learning_rate: A factor on the step that each line search tries first, or a schedule for it.
        max_iter: The most iterations in one update.
        max_eval: The most evaluations of the loss in one update, the given one included.
        tolerance_grad: An update ends when no entry of the gradient exceeds this.

    Returns:
        A transformation whose ``update`` needs ``value``, ``grad`` and ``value_fn``.

    >>> import optim_jax as oj
    >>> step = oj.make_train_step(lambda w, y: jnp.sum((w - y) ** 2), ssbroyden())
    >>> state, _ = step(step.init(jnp.zeros(2)), jnp.array([1.0, 2.0]))
    >>> state.params.round(4).tolist()
    [1.0, 2.0]
    """
    return _transformation("ssbroyden", learning_rate, max_iter, max_eval, tolerance_grad)


def _transformation(
    method: str, learning_rate: Any, max_iter: int, max_eval: int, tolerance_grad: Scalar
) -> optax.GradientTransformationExtraArgs:
    _checks.rate(learning_rate=learning_rate)
    _checks.counting(max_iter=max_iter, max_eval=max_eval)
    _checks.non_negative(tolerance_grad=tolerance_grad)

    def first_state(x: jax.Array) -> BFGSState:
        dense.require_room(x, method)
        return BFGSState(
            count=zero_count(),
            last_rate=jnp.zeros([], jnp.float32),
            n_iter=zero_count(),
            func_evals=zero_count(),
            status=zero_count(),
            hess_inv=dense.identity_for(x),
        )

    def require_fit(state: BFGSState, x: jax.Array) -> None:
        require_made_for(state.hess_inv, x)

    def iterate(
        objective: ValueAndGrad,
        x: jax.Array,
        loss: jax.Array,
        grad: jax.Array,
        state: BFGSState,
        rate: jax.Array,
    ) -> tuple[jax.Array, BFGSState]:
        tolerance = jnp.asarray(tolerance_grad, x.dtype)
        limits = Limits(as_count(max_iter), as_count(max_eval), tolerance)
        known = dense.from_matrix(state.hess_inv, x, state.n_iter > 0, method == "ssbroyden")
        end = solve(objective, x, Everywhere(), limits, known, rate=rate, at_start=(loss, grad))
        assert end.hess_inv is not None
        return end.place.x, state._replace(
            n_iter=add_counts(state.n_iter, end.progress.nit),
            func_evals=add_counts(state.func_evals, end.progress.nfev),
            status=end.progress.status,
            hess_inv=end.hess_inv,
        )

    return with_closure(learning_rate, first_state, require_fit, iterate)
