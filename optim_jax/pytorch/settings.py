"""PyTorch-style optimizers keep their settings as data, which the converter reads."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import jax
import optax

from optim_jax import specs
from optim_jax._transformation import Transformation, largest_update_of
from optim_jax._trees import PyTree
from optim_jax.errors import OptionError
from optim_jax.optimizers.arithmetic import value_at, zero_count
from optim_jax.pytorch._rules import check_numbers
from optim_jax.pytorch.conversion.tensors import is_tensor
from optim_jax.pytorch.lr_scheduler.base import Scheduler

_Build = TypeVar("_Build", bound=Callable[..., optax.GradientTransformation])
# These choose among PyTorch's kernels and change no equation.
KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")


class Configured(NamedTuple):
    """One optimizer with its settings, its state and its parameters, which may have holes."""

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
                _announce(name, settings, state := tx.init(params), params)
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
    if callable(momentum := _momentum(settings)):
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
    lr, own = settings["lr"], _momentum(settings)
    if not isinstance(lr, Scheduler) or lr.momentum is None or callable(own):
        return settings
    if own is None:
        raise OptionError(
            f"{kind} has no momentum to cycle: give its schedule cycle_momentum=False"
        )
    return _with_momentum(settings, lr.momentum)


def _announce(name: str, settings: dict[str, Any], state: Any, params: PyTree) -> bool:
    if (heard := _listener.get()) is not None:
        heard.append(Configured(specs.SPECS[name], settings, state, params))
    return heard is not None
