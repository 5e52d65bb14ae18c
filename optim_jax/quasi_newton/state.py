"""What the quasi-Newton transformations carry between updates, and why a solver stopped."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optim_jax import _sharding
from optim_jax._sharding import zeros_like
from optim_jax.optimizers.arithmetic import zero_count
from optim_jax.quasi_newton.history import History, empty_for, from_pairs, to_pairs


class LBFGSStatus(enum.IntEnum):
    """The names for ``status`` in every solver's result, and in the state of :func:`lbfgs`.

    >>> status = LBFGSStatus(jnp.int32(2))
    >>> status.name, status.message
    ('MAX_ITER', 'max_iter iterations were taken')
    """

    NOT_STOPPED = 0
    CONVERGED = 1
    MAX_ITER = 2
    MAX_EVAL = 3
    SMALL_SLOPE = 4
    SMALL_STEP = 5
    SMALL_CHANGE = 6
    NO_PROGRESS = 7
    NON_FINITE = 8
    CROSSED_BOUNDS = 9
    STOPPED = 10
    UNDERFLOW = 11

    @property
    def message(self) -> str:
        """The reason in words."""
        return _MESSAGES[self]


_MESSAGES = {
    LBFGSStatus.NOT_STOPPED: "no update has been made yet",
    LBFGSStatus.CONVERGED: "the gradient is within the tolerance",
    LBFGSStatus.MAX_ITER: "max_iter iterations were taken",
    LBFGSStatus.MAX_EVAL: "max_eval evaluations were spent",
    LBFGSStatus.SMALL_SLOPE: "the direction descends by less than tolerance_change",
    LBFGSStatus.SMALL_STEP: "the step is within tolerance_change",
    LBFGSStatus.SMALL_CHANGE: "the loss changed by less than tolerance_change",
    LBFGSStatus.NO_PROGRESS: (
        "no lower point was found: the precision is used up, or the loss is not smooth here"
    ),
    LBFGSStatus.NON_FINITE: "the loss, its gradient or the step is NaN or infinite",
    LBFGSStatus.CROSSED_BOUNDS: "a lower bound is above its upper bound, or one is NaN",
    LBFGSStatus.STOPPED: "the callback raised StopIteration",
    LBFGSStatus.UNDERFLOW: (
        "the residuals are too small to be squared: give them in a smaller unit, or use float64"
    ),
}


def first_reason(*reasons: tuple[jax.Array, LBFGSStatus]) -> jax.Array:
    """The status of the first ``(condition, status)`` that holds, or ``NOT_STOPPED``."""
    code = jnp.zeros([], jnp.int32)
    for holds, status in reversed(reasons):
        code = jnp.where(holds, status.value, code)
    return code


def as_count(limit: int | jax.Array) -> jax.Array:
    """A limit as int32. One too large for that can never be reached, so it is lowered."""
    return jnp.asarray(limit if isinstance(limit, jax.Array) else min(limit, 2**30), jnp.int32)


def add_counts(count: jax.Array, more: jax.Array) -> jax.Array:
    """Their sum, which stays at the largest int32 once it is there."""
    return jnp.minimum(count, jnp.iinfo(jnp.int32).max - more) + more


class LBFGSState(NamedTuple):
    """State of :func:`lbfgs`.

    ``count`` is the number of updates. ``n_iter`` and ``func_evals`` are the iterations and
    evaluations of all of them, and ``status`` is the ``LBFGSStatus`` that ended the latest.
    """

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    n_iter: jax.Array
    func_evals: jax.Array
    status: jax.Array
    direction: jax.Array
    step_length: jax.Array
    previous_grad: jax.Array
    previous_loss: jax.Array
    history: History

    def clear_history(self) -> "LBFGSState":
        """A new state with this one's ``count`` and ``last_rate``."""
        cleared = jax.tree.map(zeros_like, self)
        history = cleared.history._replace(scale=jnp.ones_like(self.history.scale))
        return cleared._replace(count=self.count, last_rate=self.last_rate, history=history)


class BFGSState(NamedTuple):
    """State of :func:`bfgs` and :func:`ssbroyden`. The counts are as in :class:`LBFGSState`.

    ``hess_inv`` is the estimate of the inverse Hessian, which is used once ``n_iter`` is above 0.
    """

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    n_iter: jax.Array
    func_evals: jax.Array
    status: jax.Array
    hess_inv: jax.Array

    def clear_history(self) -> "BFGSState":
        """A new state with this one's ``count`` and ``last_rate``."""
        cleared = jax.tree.map(zeros_like, self)
        return cleared._replace(count=self.count, last_rate=self.last_rate)


QuasiNewtonState = LBFGSState | BFGSState


def initial_state(capacity: int, vector: jax.Array) -> LBFGSState:
    """The state before the first update, for parameters like ``vector`` and ``capacity`` pairs."""
    dtype = vector.dtype
    return LBFGSState(
        count=zero_count(),
        last_rate=jnp.zeros([], jnp.float32),
        n_iter=zero_count(),
        func_evals=zero_count(),
        status=zero_count(),
        direction=zeros_like(vector),
        step_length=jnp.zeros([], dtype),
        previous_grad=zeros_like(vector),
        previous_loss=jnp.zeros([], dtype),
        history=empty_for(capacity, vector),
    )


class FlatState(NamedTuple):
    """An :class:`LBFGSState` without its layout. The comments give PyTorch's name for each field.

    A vector lists the leaves in the order of ``jax.tree.leaves``, each in row-major order, with
    the two parts of a complex number side by side.
    """

    steps: ArrayLike  # old_stps: (pairs, size), oldest first
    grad_changes: ArrayLike  # old_dirs: (pairs, size), oldest first
    direction: ArrayLike  # d
    step_length: ArrayLike  # t
    scale: ArrayLike  # H_diag
    previous_grad: ArrayLike  # prev_flat_grad
    previous_loss: ArrayLike  # prev_loss
    n_iter: int
    func_evals: int
    count: int = 0  # type: ignore[assignment]  # updates, which PyTorch does not count


def to_flat(state: LBFGSState) -> FlatState:
    """Read a state into plain vectors, with only the pairs in use. Not for use under ``jit``.

    >>> flat = to_flat(initial_state(5, jnp.zeros(3)))
    >>> flat.steps.shape, flat.direction.shape, flat.n_iter
    ((0, 3), (3,), 0)
    """
    return FlatState(
        *to_pairs(state.history),
        direction=state.direction,
        step_length=state.step_length,
        scale=state.history.scale,
        previous_grad=state.previous_grad,
        previous_loss=state.previous_loss,
        n_iter=int(state.n_iter),
        func_evals=int(state.func_evals),
        count=int(state.count),
    )


def from_flat(flat: FlatState, like: LBFGSState) -> LBFGSState:
    """Build the state that continues from ``flat``. Not for use under ``jit``.

    ``like``, such as ``tx.init(params)``, gives the sizes, dtype, sharding and ``last_rate``.

    >>> like = initial_state(5, jnp.zeros(2))
    >>> flat = to_flat(like)._replace(steps=[[1.0, 0.0]], grad_changes=[[2.0, 1.0]], n_iter=2)
    >>> to_flat(from_flat(flat, like)).grad_changes.tolist()
    [[2.0, 1.0]]
    """
    (capacity, size) = like.history.steps.shape
    dtype = like.history.steps.dtype

    def read(name: str, *shape: int) -> jax.Array:
        array = jnp.array(getattr(flat, name), dtype)
        if array.shape != shape and not (array.size == 0 and 0 in shape):
            raise ValueError(f"the L-BFGS {name} must have shape {shape}, got {array.shape}")
        return array.reshape(shape)

    pairs = len(flat.steps)  # type: ignore[arg-type]
    if pairs > capacity:
        raise ValueError(f"the L-BFGS state has {pairs} pairs, but history_size is {capacity}")
    steps = read("steps", pairs, size)
    grad_changes = read("grad_changes", pairs, size)
    if not jnp.all(jnp.sum(steps * grad_changes, axis=1) > 0):
        raise ValueError("each L-BFGS step must have a positive product with its gradient change")
    grad = read("previous_grad", size)
    state = LBFGSState(
        count=jnp.int32(flat.count),
        last_rate=jnp.array(like.last_rate),
        n_iter=jnp.int32(flat.n_iter),
        func_evals=jnp.int32(flat.func_evals),
        status=zero_count(),
        direction=read("direction", size),
        step_length=read("step_length"),
        previous_grad=grad,
        previous_loss=read("previous_loss"),
        history=from_pairs(capacity, steps, grad_changes, read("scale"), grad),
    )
    return _sharding.like(state, like)
