"""What PyTorch's optimizers share: equations, options, and settings that the converter can read."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax import _checks, specs
from optim_jax._trees import PyTree, Scalar, find, path_name, variable_name, widen
from optim_jax.errors import OptionError
from optim_jax.optimizers.adam import adam_rule, is_bounded
from optim_jax.optimizers.arithmetic import (
    as_rule,
    average,
    bias_correction,
    never_zero,
    per_leaf,
    rate_at,
    value_at,
    variance,
    zero_count,
    zeros,
)
from optim_jax.pytorch.layout import torch_axes
from optim_jax.pytorch.lr_scheduler.base import Scheduler
from optim_jax.pytorch.tensors import is_tensor, plain
from optim_jax.specs import (
    AdjustRate,
    OptimizerSpec,
    TorchState,
    Transformation,
    as_transformation,
    largest_update_of,
)

_Build = TypeVar("_Build", bound=Callable[..., optax.GradientTransformation])
# These choose among PyTorch's kernels and change no equation.
KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")


def check_numbers(length: int, **settings: Any) -> None:
    """Require sequences of that length."""
    for name, value in settings.items():
        if not (isinstance(value, tuple | list) or np.ndim(value) == 1) or len(value) != length:
            wanted = "a pair of" if length == 2 else length
            raise OptionError(f"{name} must be {wanted} numbers, got {value!r}")


def check_betas(betas: Any) -> None:
    """Require two numbers in [0, 1)."""
    check_numbers(2, betas=betas)
    _checks.below_one(**{"betas[0]": betas[0], "betas[1]": betas[1]})


def require_params(what: str, params: optax.Params | None) -> None:
    if params is None:
        raise ValueError(f"{what} needs the parameters: call update(grads, state, params)")


def restricted(
    name: str, tx: optax.GradientTransformation, to_matrices: bool = False
) -> optax.GradientTransformation:
    """Make ``tx`` refuse complex weights, and perhaps all but matrices, as PyTorch's does."""

    def init(params: optax.Params) -> optax.OptState:
        for path, w in jax.tree.leaves_with_path(params):
            weight = path_name(path) or "the weight"
            if jnp.iscomplexobj(w):
                raise ValueError(f"{name} takes no complex numbers, but {weight} has them")
            if to_matrices and jnp.ndim(w) != 2:
                raise ValueError(
                    f"{name} takes only matrices, but {weight} has shape {jnp.shape(w)}; "
                    "give such weights another optimizer with param_groups"
                )
        return tx.init(params)

    return Transformation(init, tx.update)


def map_tensors(fn: Callable[..., Any], tree: PyTree, *others: PyTree) -> PyTree:
    """Map ``fn(axes, leaf, *others)`` over a tree. ``axes`` are the leaf's, in PyTorch's order."""
    return jax.tree.map_with_path(
        lambda path, x, *rest: fn(torch_axes(variable_name(path), jnp.ndim(x)), x, *rest),
        tree,
        *others,
    )


def per_tensor(
    rule: Callable[..., tuple[Any, ...]], grads: optax.Updates, *slots: PyTree, **scalars: Any
) -> tuple[PyTree, ...]:
    """As ``per_leaf``, for a rule that first takes the ``axes`` of :func:`map_tensors`."""
    results = map_tensors(
        lambda axes, *arrays: per_leaf(partial(rule, axes), *arrays, **scalars), grads, *slots
    )
    return tuple(
        jax.tree.map(lambda _, result, i=i: result[i], grads, results)
        for i in range(1 + len(slots))
    )


def as_real(x: Any) -> Any:
    """A complex array with a last axis for its two parts, which PyTorch treats as separate."""
    return jnp.stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x


def with_shared_options(
    rule: optax.GradientTransformation,
    weight_decay: Scalar,
    maximize: bool,
    decoupled_rate: optax.ScalarOrSchedule | None = None,
) -> optax.GradientTransformation:
    """Give ``rule`` PyTorch's ``maximize``, weight decay and complex numbers, but no more state.

    The decay joins the gradient, or with a ``decoupled_rate`` shrinks the weights at that rate.
    """
    _checks.non_negative(weight_decay=weight_decay)
    _checks.flags(maximize=maximize)

    def init(params: optax.Params) -> optax.OptState:
        return rule.init(jax.tree.map(as_real, params))

    def add_weights(tree: optax.Updates, factor: Scalar, params: optax.Params) -> optax.Updates:
        return jax.tree.map(
            lambda x, w: x + jnp.asarray(factor, x.dtype) * as_real(w).astype(x.dtype),
            tree,
            jax.tree.map(jnp.asarray, params),
        )

    def like_gradient(u: jax.Array, g: jax.Array) -> jax.Array:
        whole = jax.lax.complex(u[..., 0], u[..., 1]) if jnp.iscomplexobj(g) else u
        return whole.astype(jnp.result_type(g))

    def update(
        grads: optax.Updates, state: Any, params: optax.Params | None, adjust_rate: AdjustRate
    ) -> tuple[optax.Updates, optax.OptState]:
        if _checks.known(weight_decay) != 0:
            require_params("weight_decay", params)
        decays = params is not None and not _checks.is_off(weight_decay)
        slopes = jax.tree.map(lambda g: widen(as_real(-g if maximize else g)), grads)
        if decays and decoupled_rate is None:
            slopes = add_weights(slopes, weight_decay, params)
        rate = None
        if decays and decoupled_rate is not None:  # the decay and the rule share one adjusted rate
            rate = rate_at(decoupled_rate, state.count, adjust_rate=adjust_rate)
            adjust_rate = adjust_rate and (lambda _: rate)
        weights = jax.tree.map(as_real, params)
        updates, new_state = rule.update(slopes, state, weights, adjust_rate=adjust_rate)
        if rate is not None:
            updates = add_weights(updates, -(rate * jnp.asarray(weight_decay, float)), params)
        return jax.tree.map(like_gradient, updates, grads), new_state

    def largest_update(state: Any, gradient: jax.Array, weights: jax.Array) -> jax.Array:
        assert bound is not None
        if decoupled_rate is None:
            return bound(state, gradient + weight_decay * weights, weights)
        shrink = abs(rate_at(decoupled_rate, state.count)) * weight_decay
        return bound(state, gradient, weights) + shrink * weights

    bound = largest_update_of(rule)
    return as_transformation(init, update, largest_update=bound and largest_update)


class AdamState(NamedTuple):
    """State of ``Adam`` and ``AdamW``. ``max_mean_square`` is None without ``amsgrad``."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    history_steps: jax.Array
    mean: optax.Updates
    mean_square: optax.Updates
    max_mean_square: optax.Updates | None


def adam(
    lr: optax.ScalarOrSchedule, betas: tuple[Scalar, Scalar], eps: Scalar, amsgrad: bool
) -> optax.GradientTransformation:
    """Adam with ``eps`` added after the bias correction."""
    _checks.rate(lr=lr)
    _checks.non_negative(eps=eps)
    check_betas(betas)
    _checks.flags(amsgrad=amsgrad)
    b1, b2 = betas

    def rule(
        g: jax.Array, m: jax.Array, v: jax.Array, peak: jax.Array | None, **scalars: jax.Array
    ) -> tuple[jax.Array | None, ...]:
        step, m, v = adam_rule(g, m, v, **scalars)
        if peak is not None:
            peak = jnp.maximum(peak, v)
            step = -scalars["size"] * m / (jnp.sqrt(peak) + scalars["eps"])
        return step, m, v, peak

    def step(grads: PyTree, state: AdamState, params: PyTree, lr: jax.Array) -> tuple[PyTree, ...]:
        k = optax.safe_increment(state.history_steps)
        # m / (sqrt(v) / root + eps) is root * m / (sqrt(v) + root * eps).
        root = jnp.sqrt(bias_correction(b2, k))
        size = lr * root / bias_correction(b1, k)
        floor = never_zero(root * jnp.asarray(eps, float))
        history = state.mean, state.mean_square, state.max_mean_square
        updates, *slots = per_leaf(
            rule, grads, *history, size=size, gain1=1 - b1, gain2=1 - b2, eps=floor
        )
        return updates, k, *slots

    def first(params: PyTree) -> tuple[PyTree, ...]:
        return zero_count(), zeros(params), zeros(params), zeros(params) if amsgrad else None

    def largest_step(state: AdamState, gradient: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(gradient**2), 1e4, jnp.inf)

    bound = largest_step if is_bounded(b1, b2, eps) else None
    return as_rule(AdamState, first, step, lr, largest_step=bound)


class RMSpropState(NamedTuple):
    """State of ``RMSprop``. ``mean`` is None unless centred, ``velocity`` without momentum."""

    count: jax.Array  # type: ignore[assignment]
    last_rate: jax.Array
    mean: optax.Updates | None
    mean_square: optax.Updates
    velocity: optax.Updates | None


def rmsprop(
    lr: optax.ScalarOrSchedule, alpha: Scalar, eps: Scalar, momentum: Scalar, centered: bool
) -> optax.GradientTransformation:
    """RMSprop with ``eps`` outside the root, and the rate outside the momentum."""
    _checks.rate(lr=lr)
    _checks.up_to_one(alpha=alpha)
    _checks.non_negative(eps=eps, momentum=momentum)
    _checks.flags(centered=centered)

    def rule(
        g: jax.Array,
        m: jax.Array | None,
        s: jax.Array,
        b: jax.Array | None,
        *,
        rate: jax.Array,
        gain: jax.Array,
        mu: jax.Array,
        eps: jax.Array,
    ) -> tuple[jax.Array | None, ...]:
        s = average(s, g, gain, times=jnp.conj(g))
        if m is not None:
            m = average(m, g, gain)
        step = g / (jnp.sqrt(s if m is None else variance(s, m)) + eps)
        if b is not None:
            step = b = mu * b + step
        return -rate * step, m, s, b

    def step(
        grads: PyTree, state: RMSpropState, params: PyTree, lr: jax.Array
    ) -> tuple[PyTree, ...]:
        scalars = {"rate": lr, "gain": 1 - alpha, "mu": momentum, "eps": never_zero(eps)}
        return per_leaf(rule, grads, state.mean, state.mean_square, state.velocity, **scalars)

    def first(params: PyTree) -> tuple[PyTree, ...]:
        velocity = None if _checks.is_off(momentum) else zeros(params)
        return zeros(params) if centered else None, zeros(params), velocity

    return as_rule(RMSpropState, first, step, lr)


class Configured(NamedTuple):
    """One optimizer with its settings, state and parameters, of which some may be None."""

    spec: specs.OptimizerSpec
    settings: dict[str, Any]
    state: Any
    params: PyTree


_listener: ContextVar[list[Configured] | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def listening() -> Iterator[list[Configured]]:
    """Collect the optimizers that are called meanwhile. They take no step.

    Optax's chains and wrappers hide their parts in closures, so the parts must announce themselves.
    """
    heard: list[Configured] = []
    token = _listener.set(heard)
    try:
        yield heard
    finally:
        _listener.reset(token)


def is_listening() -> bool:
    """Whether optimizers are being collected, so that a wrapper must pass their states on as is."""
    return _listener.get() is not None


def torch_optimizer(**fields: Any) -> Callable[[_Build], _Build]:
    """Decorate a constructor to record it as ``pytorch.NAME``, and to keep its settings.

    The result also takes a schedule for its momentum, and follows one that its rate cycles.
    """

    def decorate(build: _Build) -> _Build:
        name = f"pytorch.{build.__name__}"

        @functools.wraps(build)
        def build_with_settings(*args: Any, **kwargs: Any) -> optax.GradientTransformation:
            bound = inspect.signature(build).bind(*args, **kwargs)
            bound.apply_defaults()
            given = {k: _numbers(v) for k, v in bound.arguments.items() if k not in KERNEL_CHOICES}
            settings = _with_cycled_momentum(build.__name__, given)
            varies = callable(_momentum(settings))

            def at(count: jax.Array) -> optax.GradientTransformation:
                return build(**settings_at(settings, count) | {"lr": settings["lr"]})

            tx = at(zero_count()) if varies else build(**settings)

            def init(params: PyTree) -> Any:
                state = tx.init(params)
                _announce(name, settings, state, params)
                return state

            @functools.wraps(tx.update)
            def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
                if _announce(name, settings, state, grads):
                    return grads, state
                return (at(state.count) if varies else tx).update(grads, state, params, **extra)

            result = Transformation(init, update)
            result.largest_update = None if varies else largest_update_of(tx)
            return result

        chosen = cast(_Build, build_with_settings) if "torch" in fields else build
        return specs.optimizer("pytorch.", **fields)(chosen)

    return decorate


def is_scheduled(settings: dict[str, Any]) -> bool:
    """Whether the rate or the momentum depends on the step."""
    return callable(settings["lr"]) or callable(_momentum(settings))


def settings_at(settings: dict[str, Any], count: jax.Array) -> dict[str, Any]:
    """The settings after ``count`` steps, with a number in the place of each schedule."""
    momentum = _momentum(settings)
    if callable(momentum):
        settings = _with_momentum(settings, value_at(momentum, count))
    lr = settings["lr"]
    return settings | {"lr": value_at(lr, count) if callable(lr) else lr}


def _numbers(setting: Any) -> Any:
    """PyTorch's optimizers also take tensors for some of their numbers."""
    return jax.tree.map(lambda x: x.item() if is_tensor(x) else x, setting)


def _momentum(settings: dict[str, Any]) -> Any:
    if "betas" in settings:
        check_numbers(2, betas=settings["betas"])
        return settings["betas"][0]
    return settings.get("momentum")


def _with_momentum(settings: dict[str, Any], momentum: Any) -> dict[str, Any]:
    if "betas" in settings:
        return settings | {"betas": (momentum, settings["betas"][1])}
    return settings | {"momentum": momentum}


def _with_cycled_momentum(kind: str, settings: dict[str, Any]) -> dict[str, Any]:
    lr = settings["lr"]
    own = _momentum(settings)
    if not isinstance(lr, Scheduler) or lr.momentum is None or callable(own):
        return settings
    if own is None:
        raise OptionError(
            f"{kind} has no momentum to cycle: give its schedule cycle_momentum=False"
        )
    return _with_momentum(settings, lr.momentum)


def _announce(name: str, settings: dict[str, Any], state: Any, params: PyTree) -> bool:
    heard = _listener.get()
    if heard is not None:
        heard.append(Configured(specs.SPECS[name], settings, state, params))
    return heard is not None


class Located(NamedTuple):
    """One optimizer as it stands before its next step.

    In its ``params``, those of the others are masked. ``epoch`` is where its scheduler stands.
    """

    spec: OptimizerSpec
    torch: TorchState
    settings: dict[str, Any]
    scheduled: bool
    epoch: float
    state: Any
    params: PyTree

    @property
    def kind(self) -> str:
        return self.spec.build.__name__


def locate(
    tx: optax.GradientTransformation, state: optax.OptState, params: PyTree
) -> list[Located]:
    """Find every optimizer in ``tx``. Each one's ``state`` is the very object inside ``state``."""
    with listening() as heard, jax.disable_jit():
        if find(state, lambda node: hasattr(node, "hyperparams")):
            # inject_hyperparams builds its optimizer anew in each update, from private schedules.
            whole = state
            zeros = optax.tree.zeros_like(params)
            loss = jnp.zeros([], float)
            extra = {"value": loss, "grad": zeros, "value_fn": lambda *_, **__: loss}
            optax.with_extra_args_support(tx).update(zeros, state, params, **extra)
        else:
            whole = tx.init(params)
    if not heard:
        raise ValueError("tx has no optimizer from optim_jax.pytorch, such as pytorch.Adam")
    nodes, shape = jax.tree.flatten(whole, is_leaf=lambda x: any(x is one.state for one in heard))
    parts = dict(zip(map(id, nodes), shape.flatten_up_to(state), strict=True))  # type: ignore[attr-defined]
    found = []
    for spec, settings, announced, own_params in heard:
        own = parts.get(id(announced))
        if own is None or spec.torch is None:
            raise ValueError(
                f"a wrapper in tx rebuilds the state of {spec.name}, so it cannot be located; "
                "convert the state of the optimizer without that wrapper"
            )
        now = plain(settings_at(settings, own.count))
        lr = settings["lr"]
        if now.get("max_eval", 0) is None:  # PyTorch saves the value, not the default
            now["max_eval"] = now["max_iter"] * 5 // 4
        epoch = (lr.epoch(own.count) if isinstance(lr, Scheduler) else own.count).item()
        found.append(Located(spec, spec.torch, now, is_scheduled(settings), epoch, own, own_params))
    return found
