"""From a run's settings to its optimizer."""

import ast
import inspect
from typing import Any

import optax

from optim_jax import _checks
from optim_jax.registry import OPTIMIZERS, make_optimizer
from optim_jax.text.examples import InputError
from optim_jax.text.settings import Settings

_ADAPTIVE = ("rmsprop", "adam", "adamax", "adagrad", "adadelta")
# The command's names are cnn.lua's, whose "sgd" is msgd. Torch7's own is "optim.sgd".
RULES = (
    {name.lower(): name for name in OPTIMIZERS}
    | {"sgd": "msgd", "optim.sgd": "sgd"}
    | {f"{name}single": name for name in _ADAPTIVE}
)

# Where the command departs from the library's defaults: mpiT's values for the original recipe,
# and for the others, rates chosen on a validation split of BANKING77.
_ORIGINAL: dict[str, dict[str, Any]] = {
    "sgd": {"learning_rate": 1e-2, "lr_decay": 1e-6},
    "msgd": {"learning_rate": 1e-2, "lr_decay": 1e-6},
    "adagrad": {"lr_decay": 1e-6},
    "adadelta": {"eps": 1e-6},
}
_TUNED: dict[str, dict[str, Any]] = {
    "sgd": {"learning_rate": 0.1},
    "msgd": {"learning_rate": 0.1, "momentum": 0.9},
    "rmsprop": {"learning_rate": 1e-3},
    "adam": {"learning_rate": 2e-3},
    "adamax": {"learning_rate": 5e-3},
    "adagrad": {"learning_rate": 2e-2},
    "adadelta": {"eps": 1e-6},
}


def rule_of(settings: Settings) -> str:
    """The registry's name for ``--optimizer``."""
    name = settings.optimizer.optimizer
    if name.lower() not in RULES:
        raise InputError(f"--optimizer {name!r} is unknown; there are {', '.join(sorted(RULES))}")
    return RULES[name.lower()]


def build_optimizer(settings: Settings, updates: int) -> optax.GradientTransformation:
    """The optimizer, with its schedule laid over ``updates`` steps."""
    chosen, rule = settings.optimizer, rule_of(settings)
    parameters = inspect.signature(OPTIMIZERS[rule]).parameters
    rate = next(iter(parameters))  # PyTorch calls it lr
    arguments = dict(
        (_ORIGINAL if settings.training.preset == "original" else _TUNED).get(rule, {})
    )
    for name, value in vars(chosen).items():
        if value is not None and name not in ("optimizer", "schedule", "warmup", "set"):
            arguments[rate if name == "learning_rate" else name] = value
    arguments |= map(_assignment, chosen.set)
    for name, value in arguments.items():
        if name not in parameters:
            hint = " (--optimizer optim.sgd has)" if rule == "msgd" and name in _SGD_ONLY else ""
            raise InputError(
                f"--optimizer {chosen.optimizer} has no {name}{hint}; "
                f"it has {', '.join(parameters)}"
            )
        if isinstance(parameters[name].default, bool) and not isinstance(value, int):
            raise InputError(f"--set {name} takes true or false, got {value!r}")

    _checks.below_one(warmup=chosen.warmup)
    peak = arguments.get(rate, parameters[rate].default)
    _checks.non_negative(learning_rate=peak)
    if chosen.schedule == "cosine" and not is_lbfgs(settings):
        warmup = int(chosen.warmup * updates)
        arguments[rate] = optax.warmup_cosine_decay_schedule(
            peak / (warmup + 1), peak, warmup, max(updates, warmup + 1)
        )
    return make_optimizer({"name": rule, **arguments})


_SGD_ONLY = ("dampening", "nesterov", "weight_decay")


def is_lbfgs(settings: Settings) -> bool:
    return rule_of(settings).lower().endswith("lbfgs")


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set takes NAME=VALUE, got {text!r}")
    name = name.strip().replace("-", "_")
    try:
        return name, ast.literal_eval(value.strip().capitalize())  # so that true is True
    except (ValueError, SyntaxError):
        return name, value
