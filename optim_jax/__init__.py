"""Torch's optimizers and training stack as pure JAX and Optax."""

import sys
import types
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optim_jax._api import *  # noqa: F403


class _Package(types.ModuleType):
    """Loads JAX and the rest on first use, so that the command can handle Ctrl-C before then."""

    def __getattr__(self, name: str) -> Any:
        if name != "lbfgs" and name.isidentifier() and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = vars(import_module(f"{__name__}._api"))
            public = {key: value for key, value in api.items() if not key.startswith("_")}
            vars(self).update(public, __all__=sorted(public))
        if name not in vars(self):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the package lbfgs must not hide the function of that name.
        if name != "lbfgs" or not isinstance(value, types.ModuleType):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*self.__all__, *vars(self)})


sys.modules[__name__].__class__ = _Package
