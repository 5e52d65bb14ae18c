"""``make_train_step``: the options of a step, and the step for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import optax

from optim_jax._patterns import spread
from optim_jax._trees import PyTree, Scalar
from optim_jax.errors import OptionError
from optim_jax.optimizers import evaluation
from optim_jax.pytorch.modules.forward import Forward
from optim_jax.training.averaging import Average
from optim_jax.training.events import TracedHook
from optim_jax.training.lazy import Select
from optim_jax.training.measures import Metric
from optim_jax.training.objective import Objective
from optim_jax.training.options import StepConfig
from optim_jax.training.placement import Placement, WorkerAxis
from optim_jax.training.scaling import LossScale
from optim_jax.training.step import TrainStep


def make_train_step(
    fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    criterion: Callable[[Any, Any], Any] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    l1: PyTree = 0.0,
    l2: PyTree = 0.0,
    noise: Scalar = 0.0,
    clip_norm: Scalar | None = None,
    frozen: PyTree = (),
    lazy: Mapping[str, Select] | None = None,
    accumulate: int = 1,
    compute_dtype: jax.typing.DTypeLike | None = None,
    nonfinite: Literal["raise", "skip"] = "raise",
    traced_hooks: Mapping[str, Sequence[TracedHook]] | None = None,
    donate: bool = True,
    workers: int | None = None,
    full_precision: PyTree = (),
    eval_params: Callable[[optax.OptState, optax.Params], optax.Params] = evaluation.eval_params,
    target: str | None = None,
    ignore_index: int | None = None,
    average: Average | None = None,
    loss_scale: LossScale | bool = False,
    adjustable_rate: bool = False,
    pad: Callable[[PyTree], PyTree] | Literal[False] | None = None,
) -> TrainStep:
    """Build a jitted step: gradient, then penalties, noise, clipping and the optimizer.

    The step returns the new state and a dict of device arrays: ``loss``, ``penalty``,
    ``grad_norm`` (before clipping), ``skipped``, ``examples``, your own metrics, and
    ``learning_rate`` if the optimizer is one of ours or uses ``optax.inject_hyperparams``.

    Args:
        fn: ``fn(params, batch)``, which returns the loss or ``(loss, metrics)``. It is also given
            whichever of these it names: ``key``, new for each step; ``training``; and
            ``model_state``, in which case it returns ``(result, new_model_state)``. A loss that
            is a mean over something other than rows, such as tokens, gives their number as the
            metric ``examples``, which is the batch's weight among others. An imported
            PyTorch model that returns its own loss serves as it is.
        optimizer: Any Optax optimizer. One that takes a closure, such as L-BFGS, is given it.
        criterion: ``criterion(output, targets)``, a loss for the batch or for each example. With
            it ``fn(params, inputs)`` is the model, and a batch is ``(inputs, targets)``,
            ``(inputs, targets, weights)``, or a dict with the targets among the inputs.
        metrics: Named functions of ``(output, targets)``, as in ``optim_jax.metrics``.
        l1: The L1 coefficient, or one for each module, as in :func:`add_l2`.
        l2: The same for L2.
        noise: Gradient noise has the standard deviation ``noise / sqrt(state.epoch)``.
        clip_norm: The bound on the joint norm of the gradients.
        frozen: Patterns such as ``["embed", "*/bias"]``, or a pytree prefix of flags. These
            weights get no gradient, penalty, noise or optimizer state.
        lazy: Embedding tables of which a step updates only the rows that its batch uses, as
            ``torch.optim.SparseAdam`` does. It maps a table's path to ``select(batch)``, which
            returns the distinct row ids, padded with -1, and the batch with each id replaced by
            its place among them. The model then sees a table of those rows alone.
        accumulate: Update once for this many batches, with the gradient that they would have as
            one: each counts by its ``examples``. ``step.flush`` updates for fewer, as ``Engine``
            does at the end of each epoch.
        compute_dtype: The type, such as ``jnp.bfloat16``, in which ``fn`` does its matrix products
            and convolutions, forward and backward. As under ``torch.autocast``, all else keeps its
            precision. So does a product that states its own ``precision``.
        nonfinite: A batch whose loss, gradient, update or new model state is not finite changes
            nothing. ``"skip"`` counts it and goes on. ``"raise"`` stops there, and raises
            ``NonFiniteError`` from the next call, so that the host need not wait;
            ``step.check(state)`` covers the last one.
        traced_hooks: Lists of pure functions by event; see ``Engine.trace``.
        donate: Reuse the memory of the state passed in, which can then no longer be read.
        workers: Deal each batch out among this many workers, along its first axis, as
            :func:`over_workers` places them. With an optimizer such as :func:`downpour` each
            trains its own weights; with any other their gradients are averaged. The state and the
            metrics then have a leading axis with an entry for each worker.
        full_precision: Floating-point inputs of ``fn`` that 16 bits would spoil, such as times.
            ``compute_dtype`` narrows no product that depends on them. They are named as in
            ``frozen``: ``["time"]`` in a dict, or ``(False, True)`` for a pair.
        eval_params: A function of the optimizer's state and the trainable weights that gives the
            weights to validate and save. The default is :func:`optim_jax.eval_params`.
        target: The key of the targets in a batch that is a dict, unless it is ``labels``,
            ``label``, ``targets``, ``target`` or ``y``. The rest of the dict is the model's input,
            or if that is one entry, its value.
        ignore_index: A target, such as -100, that counts in neither the loss nor any metric.
        average: An :class:`EMA` or :class:`SWA` of the weights, which is validated and saved.
        loss_scale: True or a :class:`LossScale` for dynamic loss scaling, which float16 needs. An
            overflow is then a skipped step, whatever ``nonfinite`` says.
        adjustable_rate: Let ``step.scale_rate`` change the optimizer's rate.
        pad: A :class:`Padding`, or another function that gives batches one of a few shapes before
            they reach compiled code. By default an imported model's own ``padding`` is used, unless
            a criterion would see the added tokens. False turns that off.

    Returns:
        A :class:`TrainStep`. Call its ``init`` once, and then the step itself on each batch.

    >>> import optim_jax as oj
    >>> step = make_train_step(lambda w, x: (w - x) ** 2, oj.sgd(0.25), clip_norm=4.0)
    >>> state, metrics = step(step.init(0.0), 3.0)
    >>> float(metrics["loss"]), float(metrics["grad_norm"]), float(state.params)
    (9.0, 6.0, 1.0)
    """
    if nonfinite not in ("raise", "skip"):
        raise OptionError(f"nonfinite must be 'raise' or 'skip', got {nonfinite!r}")
    objective = Objective(
        fn,
        criterion=criterion,
        metrics=metrics,
        target=target,
        ignore_index=ignore_index,
        pad=pad,
        compute_dtype=compute_dtype,
        full_precision=full_precision,
        traced_hooks=traced_hooks,
    )
    if isinstance(fn, Forward):
        chosen = spread("frozen", frozen, dict.fromkeys(fn.parameters, 0), False)
        frozen = chosen | dict.fromkeys(fn.frozen, True)
    config = StepConfig(
        objective=objective,
        optimizer=optimizer,
        placement=Placement() if workers is None else WorkerAxis(workers),
        l1=l1,
        l2=l2,
        noise=noise,
        clip_norm=clip_norm,
        frozen=frozen,
        lazy=lazy or {},
        accumulate=accumulate,
        halts=nonfinite == "raise",
        eval_params=eval_params,
        average=average,
        loss_scale=LossScale() if loss_scale is True else loss_scale or None,
        adjustable_rate=adjustable_rate,
    )
    return TrainStep(config, donate)
