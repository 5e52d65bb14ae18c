"""``torch.optim.LBFGS`` on the core of :func:`optim_jax.lbfgs`."""

import optax

from optim_jax import _checks
from optim_jax._trees import Scalar
from optim_jax.pytorch.rules import torch_optimizer
from optim_jax.quasi_newton.lbfgs import Controls, transformation, uses_line_search
from optim_jax.specs import TorchState


@torch_optimizer(
    needs_closure=True,
    defaults={"line_search_fn": "strong_wolfe", "max_iter": 2, "max_eval": 25, "history_size": 10},
    torch=TorchState({}, {"history_size"}),
)
def LBFGS(
    lr: optax.ScalarOrSchedule = 1.0,
    max_iter: int = 20,
    max_eval: int | None = None,
    tolerance_grad: Scalar = 1e-7,
    tolerance_change: Scalar = 1e-9,
    history_size: int = 100,
    line_search_fn: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Take the steps of ``torch.optim.LBFGS``, with its arguments and defaults.

    One update is one ``step(closure)``; call it as you would :func:`optim_jax.lbfgs`. Its
    tolerances bound the largest component rather than the sum, a negative one turns its test off,
    and ``max_eval`` defaults to ``max_iter * 5 // 4``. Where PyTorch would go on from a loss that
    is not finite, the line search backs off and a fixed step is taken back.

    Args:
        lr: The step size, or a schedule that gives it from the number of steps taken.
        max_iter: The most iterations in one update.
        max_eval: The most evaluations of the loss in one update.
        tolerance_grad: An update ends when the gradient's largest magnitude is within this.
        tolerance_change: An update ends when the slope, the step or the loss's change is within
            this.
        history_size: How many of the latest steps are kept to estimate the curvature.
        line_search_fn: None for fixed steps, or ``"strong_wolfe"``.

    Returns:
        A transformation whose ``update`` needs ``value``, ``grad`` and ``value_fn``.

    >>> import jax
    >>> def loss(w):
    ...     return 10 * w - jax.numpy.log(w)
    >>> tx, w = LBFGS(line_search_fn="strong_wolfe"), jax.numpy.array(0.9)
    >>> value, grad = jax.value_and_grad(loss)(w)
    >>> updates, state = tx.update(grad, tx.init(w), w, value=value, grad=grad, value_fn=loss)
    >>> round(float(w + updates), 3)
    0.1
    """
    _checks.rate(lr=lr)
    _checks.counting(max_iter=max_iter, history_size=history_size)
    if max_eval is None:
        max_eval = max_iter * 5 // 4
    _checks.counting(max_eval=max_eval)
    tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
    for name, tolerance in tolerances.items():
        known = _checks.known(tolerance)
        if not (known is not None and known.dtype.kind in "if" and known < 0):
            _checks.non_negative(**{name: tolerance})
    searches = uses_line_search("line_search_fn", line_search_fn)
    controls = Controls(max_iter, max_eval, tolerance_grad, tolerance_change, searches, True)
    return transformation(lr, history_size, controls)
