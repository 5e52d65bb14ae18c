"""Torch's optimizers and training stack as pure JAX and Optax."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optim_jax._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Load JAX and the rest on first use, so that the command can handle Ctrl-C before then."""
        if name.isidentifier() and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = vars(import_module(f"{__name__}._api"))
            public = {key: value for key, value in api.items() if not key.startswith("_")}
            globals().update(public, __all__=sorted(public))
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
