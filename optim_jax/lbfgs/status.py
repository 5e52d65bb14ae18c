"""Why L-BFGS stopped."""

import enum

import jax
import jax.numpy as jnp


class LBFGSStatus(enum.IntEnum):
    """The names for ``status`` in the state of :func:`lbfgs` and the result of :func:`minimize`.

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
}


def first_reason(*reasons: tuple[jax.Array, LBFGSStatus]) -> jax.Array:
    """The status of the first ``(condition, status)`` that holds, or ``NOT_STOPPED``."""
    code = jnp.zeros([], jnp.int32)
    for holds, status in reversed(reasons):
        code = jnp.where(holds, status.value, code)
    return code
