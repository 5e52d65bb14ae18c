"""Argument checks that name the argument and let traced values through."""

import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from optim_jax.errors import OptionError


def known(value: Any) -> np.ndarray | None:
    """Return ``value`` as an array, or None if it is traced and so has no value yet."""
    return None if _is_jax(value, "Tracer") else np.asarray(value)


def _is_jax(value: Any, kind: str) -> bool:
    """Whoever holds such a value has imported JAX. Checking options must not wait for that."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array if kind == "Array" else jax.core.Tracer)


def is_off(value: Any) -> bool:
    """Whether a setting is a literal zero, so that its work and its state can be left out.

    A JAX array never counts: ``optax.inject_hyperparams`` may give it another value later, and the
    state's structure must not change when it does.
    """
    return isinstance(value, numbers.Real) and value == 0


def optional(value: Any) -> Any:
    """Let a setting that is None pass the checks for positive and for whole numbers."""
    return 1 if value is None else value


def _require(wanted: str, holds: Callable[[np.ndarray], Any], arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        array = known(value)
        if array is None:
            continue
        numeric = array.dtype.kind in "iuf" or _is_jax(value, "Array")
        if not numeric or not np.all(holds(array.astype(np.float64))):
            raise OptionError(f"{name} must be {wanted}, got {value!r}")


def finite(**arguments: Any) -> None:
    """Require finite numbers."""
    _require("a finite number", np.isfinite, arguments)


def non_negative(**arguments: Any) -> None:
    """Require finite numbers of at least 0."""
    _require("a finite number of at least 0", lambda x: (x >= 0) & np.isfinite(x), arguments)


def positive(**arguments: Any) -> None:
    """Require numbers above 0. Infinity passes, for bounds that are switched off."""
    _require("a number above 0", lambda x: x > 0, arguments)


def below_one(**arguments: Any) -> None:
    """Require numbers in [0, 1)."""
    _require("at least 0 and below 1", lambda x: (x >= 0) & (x < 1), arguments)


def up_to_one(**arguments: Any) -> None:
    """Require numbers in [0, 1]."""
    _require("between 0 and 1", lambda x: (x >= 0) & (x <= 1), arguments)


def counting(**arguments: Any) -> None:
    """Require whole numbers of at least 1."""
    _require(
        "a whole number of at least 1",
        lambda x: (x >= 1) & np.isfinite(x) & (x == np.floor(x)),
        arguments,
    )


def flags(**arguments: Any) -> None:
    """Require booleans: the text "false" from a configuration file would count as true."""
    for name, value in arguments.items():
        if not isinstance(value, int | np.bool_) or value not in (0, 1):
            raise OptionError(f"{name} must be True or False, got {value!r}")


def rate(**arguments: Any) -> None:
    """Require schedules, or finite numbers of at least 0."""
    non_negative(**{name: value for name, value in arguments.items() if not callable(value)})
