"""Moving a run between PyTorch and JAX."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from optim_jax import _checks
from optim_jax._patterns import Patterns, as_tuple, select
from optim_jax._trees import PyTree, path_name
from optim_jax._tuning import release_freed_memory
from optim_jax.pytorch.conversion.building import addends_in
from optim_jax.pytorch.conversion.results import (
    Exported,
    Imported,
    Start,
    continued,
    leaving_out,
    without_stored_zeros,
)
from optim_jax.pytorch.conversion.run import MatchedModel, MatchedOptimizers
from optim_jax.pytorch.conversion.sources import checkpoint_of
from optim_jax.pytorch.conversion.weights import Layout, export_weights, import_weights
from optim_jax.pytorch.modules.forward import Forward
from optim_jax.pytorch.modules.run import ImportedModel, Origin


def from_torch(
    model: Any,
    optimizer: Any = None,
    *,
    example: Any = None,
    params: optax.Params = None,
    tx: optax.GradientTransformation | None = None,
    model_state: PyTree = None,
    frozen: Patterns = (),
    names: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    layouts: Mapping[str, Layout] | None = None,
    ignore: Patterns = (),
    step: int | None = None,
    may_differ: Patterns = (),
    scheduler: Any = None,
    steps_per_epoch: int | None = None,
    max_norm: float | None = None,
) -> Imported:
    """Continue a PyTorch run: bring its model over, and build its optimizer with its state.

    With an ``example``, the model itself becomes the function ``forward``, whose outputs and
    gradients are compared with PyTorch's on that example. It is not changed.

    With ``params`` instead, its weights go into a model that you have written in JAX.
    Parameters are matched by name. ``fc.weight`` is ``fc/kernel``, with its axes in Flax's order,
    or else ``fc/embedding`` or ``fc/scale``; ``running_mean`` and ``running_var`` are ``mean`` and
    ``var``. Attention and recurrent layers go into Flax's own. Whatever is missing, left over, of
    another shape, set differently or not told is an error that names it. So is a
    layer whose heads, epsilon, padding or activation are known to differ from PyTorch's.

    Args:
        model: A module, its ``state_dict``, or a path that :func:`load` reads. A Trainer's
            checkpoint folder and a Lightning ``.ckpt`` also bring their optimizer and scheduler.
        optimizer: The optimizer, its ``state_dict`` or that one's path, or a list of several.
            Without any, only weights are converted.
        params: A pytree that gives the paths, shapes and dtypes of the result.
        example: An input of the live ``model``: a tensor, a tuple of arguments or a dict of
            keywords. It goes with none of ``params``, ``model_state``, ``rename``, ``layouts`` and
            ``ignore``.
        tx: An optimizer of your own, built from ``optim_jax.pytorch``, which may be chained and
            wrapped. Without it, one is built with PyTorch's groups, settings and schedule.
        model_state: Like ``params``, for running statistics and other buffers.
        frozen: Patterns for the parameters that ``tx`` is given as None, as they are under
            ``make_train_step(frozen=...)``.
        names: The optimizer's parameters in its order, group after group. Needed where saved
            files do not tell them.
        rename: From PyTorch's name of a module or tensor to its path here. A ``*`` stands for any
            one part of a name, and keeps it.
        layouts: From a pattern over PyTorch's names to a function that rearranges such a NumPy
            array into its layout here, in place of the usual change of axes. To divide it among
            several leaves, return a dict from their paths to their arrays.
        ignore: Patterns for names on either side that are not converted.
        step: The number of steps taken, for schedules. SGD, Muon and LBFGS do not record it.
        may_differ: Settings in which the optimizer or the model departs from PyTorch on purpose,
            such as ``"lr"`` or ``"epsilon"``. With an ``example``, ``"outputs"`` and
            ``"gradients"`` leave out those comparisons.
        scheduler: The scheduler, its ``state_dict`` or that one's path, or a list of several. It
            may also be a schedule, or a list of one for each group.
        steps_per_epoch: The number of updates for each step of the scheduler, or for each epoch
            if the loop calls ``scheduler.step(epoch + i / n)``.
        max_norm: The bound that the loop gives ``clip_grad_norm_``, which no optimizer records.

    Returns:
        An object with ``params``, ``opt_state``, ``model_state``, ``step`` and ``tx``.
        ``Engine.train`` and ``TrainStep.init`` take it whole. The ``init`` of its ``tx`` gives
        ``opt_state``, so that any loop goes on with the run. With an ``example`` it is an
        :class:`ImportedModel`, which also has ``forward`` and ``write_back``.

    >>> weights = {"fc.weight": np.array([[1.0, 2.0]]), "fc.bias": np.array([3.0])}
    >>> params = {"fc": {"kernel": np.zeros((2, 1)), "bias": np.zeros(1)}}
    >>> from_torch(weights, params=params).params["fc"]["kernel"].tolist()
    [[1.0], [2.0]]
    """
    if step is not None and (np.ndim(step) or np.asarray(step).dtype.kind not in "iu" or step < 0):
        raise ValueError(f"step must be a whole number of at least 0, got {step!r}")
    _checks.counting(steps_per_epoch=_checks.optional(steps_per_epoch))
    if tx is not None and max_norm is not None:
        raise ValueError(
            "max_norm= is for a tx that is built here; chain clip_grad_norm into yours"
        )
    step = None if step is None else int(step)
    if (params is None) == (example is None):
        raise ValueError(
            "pass either example= with an input of the model, to train it as it is, or params= "
            "with the weights of one that is written in JAX"
        )
    forward = None
    if example is None:
        matched = MatchedModel.ported(
            model, params, model_state, rename, layouts, ignore, may_differ
        )
        leaves = import_weights(matched.weights, matched.mappings, matched.leaves)
        params, model_state = (
            jax.tree.map_with_path(lambda path, _: leaves[path_name(path)], tree)
            for tree in (params, model_state)
        )
    elif model_state is not None or rename or layouts or ignore:
        raise ValueError("model_state, rename, layouts and ignore go with params=, not example=")
    else:
        forward, params, model_state, matched = _module(model, example, may_differ)
        frozen = sorted({*forward.frozen, *select("frozen", frozen, params)})

    checkpoint = checkpoint_of(matched.source, optimizer)
    opt_state = None
    if checkpoint.optimizers:
        optimizers = MatchedOptimizers(matched, checkpoint, params, frozen, names)
        steps = None if steps_per_epoch is None else int(steps_per_epoch)
        tx, opt_state, step = optimizers.to_jax(tx, scheduler, step, steps, max_norm)
        if forward is not None:
            tx = leaving_out(tx, list(frozen))
            opt_state = without_stored_zeros(opt_state)
            release_freed_memory()
        tx = continued(tx, Start(opt_state, model_state, step))
    elif any(x is not None for x in (tx, scheduler, steps_per_epoch, max_norm)):
        raise ValueError("tx, scheduler, steps_per_epoch and max_norm need an optimizer")

    if forward is None:
        return Imported(params, opt_state, model_state, step, tx)
    origin = Origin(matched.source, checkpoint.optimizers, scheduler, frozen, names)
    return ImportedModel(params, opt_state, model_state, step, tx, forward, origin)


def _module(
    model: Any, example: Any, may_differ: Patterns
) -> tuple[Forward, optax.Params, PyTree, MatchedModel]:
    if not hasattr(model, "named_modules"):
        raise ValueError(f"example= needs the live torch.nn.Module, got a {type(model).__name__}")
    from optim_jax.pytorch.tracing import importing  # this imports PyTorch

    model = importing.unwrapped(model)
    changed = as_tuple("may_differ", may_differ)
    forward, params, model_state = importing.import_module(model, example, changed)
    others = [name for name in changed if name not in importing.CHECKS]
    matched = MatchedModel.unchanged(model, params | (model_state or {}), others)
    return forward, params, model_state, matched


def to_torch(
    model: Any,
    optimizer: Any = None,
    *,
    params: optax.Params,
    tx: optax.GradientTransformation | None = None,
    opt_state: optax.OptState = None,
    model_state: PyTree = None,
    frozen: Patterns = (),
    names: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    layouts: Mapping[str, Layout] | None = None,
    ignore: Patterns = (),
    scheduler: Any = None,
    may_differ: Patterns = (),
) -> Exported:
    """Continue a run in PyTorch: build the ``state_dict`` of its model, optimizer and scheduler.

    The three that you pass supply the names, shapes and groups, and are not changed. The groups
    of the result have the settings of ``tx``, with the rate of its next step. Ignored entries keep
    the values of ``model``. The arguments are those of :func:`from_torch`, and ``rename`` and
    ``layouts`` still read from PyTorch to JAX.

    The result holds tensors, or NumPy arrays if ``model`` does.

    Args:
        model: As in :func:`from_torch`.
        optimizer: As in :func:`from_torch`.
        params: The weights to export.
        tx: The optimizer here, from :func:`from_torch` or built from ``optim_jax.pytorch``.
        opt_state: Its state.
        model_state: The running statistics and other buffers to export.
        frozen: As in :func:`from_torch`.
        names: As in :func:`from_torch`.
        rename: As in :func:`from_torch`.
        layouts: As in :func:`from_torch`.
        ignore: As in :func:`from_torch`.
        scheduler: The scheduler that ``tx`` follows, its ``state_dict`` or a list of several.
        may_differ: Settings of the layers, such as ``"epsilon"``, that differ on purpose.

    Returns:
        A named tuple with the ``state_dict`` of the ``model``, the ``optimizer`` and the
        ``scheduler``.

    >>> params = {"fc": {"kernel": np.array([[1.0], [2.0]])}}
    >>> to_torch({"fc.weight": np.zeros((1, 2))}, params=params).model
    {'fc.weight': array([[1., 2.]])}
    """
    needs = "to convert an optimizer's state, pass optimizer, tx and opt_state"
    wants_state = any(x is not None for x in (optimizer, tx, opt_state, scheduler))
    if wants_state and (tx is None or opt_state is None):
        raise ValueError(needs)
    matched = MatchedModel.ported(model, params, model_state, rename, layouts, ignore, may_differ)
    weights = export_weights(
        matched.weights, matched.mappings, matched.leaves, addends_in(opt_state)
    )
    if tx is None:
        return Exported(weights)

    checkpoint = checkpoint_of(matched.source, optimizer)
    if not checkpoint.optimizers:
        raise ValueError(needs)
    optimizers = MatchedOptimizers(matched, checkpoint, params, frozen, names)
    states, schedulers = optimizers.to_torch(tx, opt_state, scheduler)
    return Exported(weights, _as_given(states, optimizer), _as_given(schedulers, scheduler))


def _as_given(states: list[Any], given: Any) -> Any:
    """A list for a list, and otherwise the one state or None."""
    is_list = isinstance(given, list | tuple) or len(states) > 1
    return states if is_list else next(iter(states), None)
