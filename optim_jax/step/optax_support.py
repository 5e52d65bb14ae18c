"""What the step does for the few Optax optimizers that need more than gradients."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from optim_jax._sharding import automatically, like, mesh_of, specs_of
from optim_jax._trees import PyTree, find
from optim_jax.errors import OptionError, silenced
from optim_jax.optimizers.states import map_weights
from optim_jax.quasi_newton.state import QuasiNewtonState
from optim_jax.transforms.noise import GradientNoiseState

_LINE_SEARCHES = (
    QuasiNewtonState | optax.ScaleByZoomLinesearchState | optax.ScaleByBacktrackingLinesearchState
)


class Closures(NamedTuple):
    """The batch's penalized loss and its gradient, as functions of the weights.

    Each is named as the optimizers that call it expect. ``value_fn`` is for line searches,
    ``obj_fn`` for Sophia's Hessian, and ``grad_fn`` for SAM.
    """

    value_fn: Callable[..., jax.Array]
    obj_fn: Callable[..., jax.Array]
    grad_fn: Callable[..., optax.Updates]


class SlowWeights(NamedTuple):
    """The state of ``optax.lookahead``, with the slow weights that it wants its caller to hold."""

    inner: optax.OptState
    slow: optax.Params

    def eval_params(self, params: optax.Params) -> optax.Params:
        """The slow weights."""
        return map_weights(lambda _, slow: slow, params, self.slow)


def init(first: optax.TransformInitFn, params: optax.Params) -> optax.OptState:
    """Call an optimizer's ``init``, which is ``first``. One that the step cannot run is refused."""
    if isinstance(params, optax.LookaheadParams):
        raise OptionError("give the plain weights: the step keeps optax.lookahead's slow ones")

    try:
        with silenced("optax"):  # lookahead warns of the plain weights
            state = first(params)
    except AttributeError as error:
        if not find(params, lambda node: node is None):
            raise
        raise OptionError(
            "this optimizer cannot leave out frozen weights, which it is given as None. In place "
            "of frozen=, give them optax.set_to_zero() through optax.partition"
        ) from error
    if _has(state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise OptionError(
            "dpsgd and differentially_private_aggregate need each example's own gradient, and the "
            "step computes only the batch's: use jax.vmap(jax.grad(loss)) in a loop of your own"
        )
    if _has(state, optax.contrib.ReduceLROnPlateauState):
        raise OptionError(
            "in the step, optax.contrib.reduce_on_plateau would judge each batch's loss, and soon "
            "take the rate to 0. Give Engine hooks=[oj.hooks.ReduceLROnPlateau(...)], which judges "
            "each validation, or call step.scale_rate in a loop of your own"
        )
    if not _has(state, optax.LookaheadState):
        return state
    last = state
    while type(last) is tuple:  # a chain
        last = last[-1]
    if not isinstance(last, optax.LookaheadState):
        raise OptionError(
            "optax.lookahead updates two sets of weights, which no wrapper or later transformation "
            "can handle: make it the outermost, or the last in a chain"
        )
    return SlowWeights(state, params)


def update(
    optimizer: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    value: jax.Array,
    closures: Closures,
    epoch: jax.Array,
    **extra: Any,
) -> tuple[optax.Updates, optax.OptState]:
    """Call the optimizer with the extra arguments that it needs, and with none that it refuses."""
    extra |= {"value": value, "grad": grads, "value_fn": closures.value_fn}
    if _has(state, GradientNoiseState):
        extra["epoch"] = epoch
    if needs_batch(state):
        extra["obj_fn"] = closures.obj_fn
    if _has(state, optax.contrib.SAMState):
        extra = {"grad_fn": closures.grad_fn}
    tx = optax.with_extra_args_support(optimizer)
    if not isinstance(state, SlowWeights):
        return tx.update(grads, state, params, **extra)
    both, inner = tx.update(grads, state.inner, optax.LookaheadParams(params, state.slow), **extra)
    return both.fast, SlowWeights(inner, optax.apply_updates(state.slow, both.slow))


def needs_batch(state: optax.OptState) -> bool:
    """Whether the optimizer looks at a batch again even when it updates for several."""
    return _has(state, optax.contrib.SophiaState)


def matmul_precision(state: optax.OptState) -> contextlib.AbstractContextManager[Any]:
    """A line search stalls on the rounding of TF32 or bfloat16, which accelerators default to."""
    if jax.default_matmul_precision.value is None and _has(state, _LINE_SEARCHES):
        return jax.default_matmul_precision("highest")
    return contextlib.nullcontext()


def with_any_axes(fn: Callable[..., PyTree], *args: Any, model: PyTree) -> PyTree:
    """Call an optimizer. If it lacks what Explicit axes need, as Muon does, make them Auto for it.

    The result is sharded as ``model`` is.
    """
    try:
        return like(fn(*args), model)
    except Exception:  # an error that has another cause comes again below
        mesh = mesh_of(model)
        if mesh is None or not mesh.explicit_axes:
            raise
    return automatically(fn, *args, specs=specs_of(model))


def _has(state: optax.OptState, kind: Any) -> bool:
    return bool(find(state, lambda node: isinstance(node, kind)))
