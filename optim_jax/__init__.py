"""Torch's optimizers and training stack as pure JAX and Optax."""

# ruff: noqa: F405

import importlib
import importlib.util
import sys
import types
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optim_jax._api import *  # noqa: F403

__all__ = [
    "CheckpointError",
    "Comparison",
    "Engine",
    "InputError",
    "LBFGSStatus",
    "NonFiniteError",
    "RayRun",
    "Replace",
    "Run",
    "Trace",
    "TrainState",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "add_gradient_noise",
    "add_l1",
    "add_l2",
    "clear_history",
    "clip_by_global_norm",
    "compare",
    "connect",
    "diloco",
    "downpour",
    "eamsgd",
    "elastic",
    "eval_params",
    "hooks",
    "lbfgs",
    "make_optimizer",
    "make_train_step",
    "metrics",
    "minimize",
    "msgd",
    "on_server",
    "on_workers",
    "over_workers",
    "pytorch",
    "rmsprop",
    "sgd",
    "train_on_ray",
]


class _Package(types.ModuleType):
    """Loads JAX and the rest on first use, so that the command can handle Ctrl-C before then."""

    def __getattr__(self, name: str) -> Any:
        if (
            name != "lbfgs"
            and name.isidentifier()
            and importlib.util.find_spec(f"{__name__}.{name}")
        ):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        setattr(self, name, getattr(importlib.import_module(f"{__name__}._api"), name))
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the package lbfgs must not hide the function of that name.
        if name != "lbfgs" or not isinstance(value, types.ModuleType):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *__all__})


sys.modules[__name__].__class__ = _Package
