"""PyTorch-style optimizers keep their settings as data, which the converter reads."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import optax

from optim_jax import specs
from optim_jax._trees import PyTree

_Build = TypeVar("_Build", bound=Callable[..., optax.GradientTransformation])
# These choose among PyTorch's kernels and change no equation.
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")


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


def torch_optimizer(**fields: Any) -> Callable[[_Build], _Build]:
    """Decorate a constructor to record it as ``pytorch.NAME``, and to keep its settings."""

    def decorate(build: _Build) -> _Build:
        @functools.wraps(build)
        def build_with_settings(*args: Any, **kwargs: Any) -> optax.GradientTransformation:
            tx, bound = build(*args, **kwargs), inspect.signature(build).bind(*args, **kwargs)
            bound.apply_defaults()
            settings = {k: v for k, v in bound.arguments.items() if k not in _KERNEL_CHOICES}
            name = f"pytorch.{build.__name__}"

            def init(params: PyTree) -> Any:
                _announce(name, settings, state := tx.init(params), params)
                return state

            @functools.wraps(tx.update)
            def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
                if _announce(name, settings, state, grads):
                    return grads, state
                return tx.update(grads, state, params, **extra)

            return optax.GradientTransformationExtraArgs(init, update)

        chosen = cast(_Build, build_with_settings) if "torch" in fields else build
        return specs.optimizer("pytorch.", **fields)(chosen)

    return decorate


def _announce(name: str, settings: dict[str, Any], state: Any, params: PyTree) -> bool:
    if (heard := _listener.get()) is not None:
        heard.append(Configured(specs.SPECS[name], settings, state, params))
    return heard is not None
