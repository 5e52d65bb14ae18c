"""DOWNPOUR, EASGD, server-side optimizers and DiLoCo, as wrappers of any Optax optimizer."""

import optax

from optim_jax import _checks
from optim_jax._trees import Scalar
from optim_jax.distributed.compression import CODES
from optim_jax.distributed.equations import DiLoCo, Elastic, OnServer, OnWorkers
from optim_jax.distributed.exchange import exchange
from optim_jax.errors import OptionError
from optim_jax.optimizers.msgd import msgd
from optim_jax.optimizers.sgd import sgd


def on_workers(
    tx: optax.GradientTransformation,
    period: int = 1,
    *,
    synchronous: bool = False,
    axis_name: str = "workers",
) -> optax.GradientTransformation:
    """Let each worker step with ``tx``, and add its steps to the centre every ``period`` steps.

    The worker then takes the centre for its weights. Step 0 is a sync. The server takes the pushes
    in the workers' order and answers each at once, which keeps the staleness of an asynchronous
    server; with ``synchronous`` it takes their mean, once.

    Call ``init``, ``update`` and ``eval_params``, which gives the centre, under the axis: see
    :func:`over_workers`. A worker whose gradient is not finite uses zeros, and stays in step.

    Args:
        tx: Each worker's optimizer.
        period: The number of steps between a worker's exchanges with the server.
        synchronous: Whether the server takes all pushes at once, and not one after the other.
        axis_name: The name of the worker axis.

    Returns:
        A transformation that runs under the worker axis.

    >>> import jax.numpy as jnp, optim_jax as oj
    >>> def step(w, g):
    ...     tx = on_workers(oj.sgd(1.0))
    ...     return w + tx.update(g, tx.init(w), w)[0]
    >>> oj.over_workers(step, 3)(jnp.zeros(3), jnp.array([1.0, 2.0, 4.0])).tolist()
    [-1.0, -3.0, -7.0]
    """
    _checks.counting(period=period)
    return exchange(OnWorkers(tx, optax.identity(), period), synchronous, axis_name)


def on_server(
    tx: optax.GradientTransformation,
    period: int = 1,
    *,
    synchronous: bool = False,
    axis_name: str = "workers",
) -> optax.GradientTransformation:
    """Let workers push their summed gradients every ``period`` steps, and the server run ``tx``.

    ``tx`` takes a step for each push. With ``synchronous`` and a period of 1 this is plain data
    parallelism, with the optimizer's state split over the workers. The rest is as in
    :func:`on_workers`.

    Args:
        tx: The server's optimizer.
        period: The number of steps between a worker's exchanges with the server.
        synchronous: Whether the server takes all pushes at once, and not one after the other.
        axis_name: The name of the worker axis.

    Returns:
        A transformation that runs under the worker axis.
    """
    _checks.counting(period=period)
    return exchange(OnServer(optax.identity(), tx, period), synchronous, axis_name)


def elastic(
    tx: optax.GradientTransformation,
    moving_rate: Scalar = 0.05,
    period: int = 1,
    *,
    synchronous: bool = False,
    axis_name: str = "workers",
) -> optax.GradientTransformation:
    """Tie the workers to a centre (Zhang, Choromanska and LeCun, arXiv:1412.6651).

    Every ``period`` steps, a worker and the centre each move ``moving_rate`` of the way to the
    other. With ``synchronous``, all workers pull on the same centre at once. A rate that is
    unstable for any loss gives a warning. The rest is as in :func:`on_workers`.

    Args:
        tx: Each worker's optimizer.
        moving_rate: The share of their distance by which a worker and the centre each move.
        period: The number of steps between a worker's exchanges with the server.
        synchronous: Whether the server takes all pushes at once, and not one after the other.
        axis_name: The name of the worker axis.

    Returns:
        A transformation that runs under the worker axis.
    """
    _checks.counting(period=period)
    _checks.non_negative(moving_rate=moving_rate)
    return exchange(Elastic(tx, optax.identity(), period, moving_rate), synchronous, axis_name)


def diloco(
    inner: optax.GradientTransformation,
    outer: optax.GradientTransformation,
    period: int,
    *,
    bits: int | None = None,
    fragments: int = 1,
    axis_name: str = "workers",
) -> optax.GradientTransformation:
    """Train as DiLoCo does (Douillard et al., arXiv:2311.08105).

    Workers take ``period`` steps of ``inner``. Then ``outer`` moves the centre, with its distance
    from the workers' mean for a gradient, and all start again from it. The paper uses AdamW inside
    and ``sgd(0.7, momentum=0.9, nesterov=True)`` outside. The rest is as in :func:`on_workers`.

    Args:
        inner: Each worker's optimizer.
        outer: The centre's optimizer.
        period: The number of steps between a worker's exchanges with the server.
        bits: 8 or 4, to send that many for each weight, both ways, in place of 32. What rounding
            leaves out is sent with the next sync. Each worker keeps one more copy of the weights.
        fragments: Cut the model into this many parts that sync in turn, each once in a period, as
            Streaming DiLoCo does (arXiv:2501.18512). The largest sync shrinks by that factor.
        axis_name: The name of the worker axis.

    Returns:
        A transformation that runs under the worker axis.
    """
    _checks.counting(period=period, fragments=fragments)
    if bits not in (None, *CODES):
        raise OptionError(f"bits must be 8, 4 or None, got {bits!r}")
    if fragments > 1 and fragments > period:
        raise OptionError(f"fragments must be at most the period, {period}, got {fragments}")
    return exchange(DiLoCo(inner, outer, period), True, axis_name, bits, int(fragments))


def downpour(
    learning_rate: optax.ScalarOrSchedule,
    lr_decay: Scalar = 0.0,
    period: int = 1,
    *,
    synchronous: bool = False,
    axis_name: str = "workers",
) -> optax.GradientTransformation:
    """Train as DOWNPOUR does (Dean et al., 2012), which is :func:`on_workers` of :func:`sgd`.

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        lr_decay: How fast the rate falls: it is divided by ``1 + steps * lr_decay``.
        period: The number of steps between a worker's exchanges with the server.
        synchronous: Whether the server takes all pushes at once, and not one after the other.
        axis_name: The name of the worker axis.

    Returns:
        A transformation that runs under the worker axis.
    """
    tx = sgd(learning_rate, lr_decay=lr_decay)
    return on_workers(tx, period, synchronous=synchronous, axis_name=axis_name)


def eamsgd(
    learning_rate: optax.ScalarOrSchedule,
    moving_rate: Scalar = 0.05,
    momentum: Scalar = 0.0,
    period: int = 1,
    *,
    synchronous: bool = False,
    axis_name: str = "workers",
) -> optax.GradientTransformation:
    """Train as EAMSGD does, which is :func:`elastic` of :func:`msgd`. Without momentum it is EASGD.

    Args:
        learning_rate: The step size, or a schedule that gives it from the number of steps taken.
        moving_rate: The share of their distance by which a worker and the centre each move.
        momentum: The share of the velocity that is kept from step to step.
        period: The number of steps between a worker's exchanges with the server.
        synchronous: Whether the server takes all pushes at once, and not one after the other.
        axis_name: The name of the worker axis.

    Returns:
        A transformation that runs under the worker axis.
    """
    tx = msgd(learning_rate, momentum)
    return elastic(tx, moving_rate, period, synchronous=synchronous, axis_name=axis_name)
