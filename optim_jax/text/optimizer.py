"""From a run's settings to its optimizer."""

import ast
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import optax

from optim_jax import _checks
from optim_jax._trees import Scalar
from optim_jax.distributed.methods import diloco, elastic, on_server, on_workers
from optim_jax.errors import OptionError
from optim_jax.optimizers.sgd import sgd
from optim_jax.registry import OPTIMIZERS, make_optimizer
from optim_jax.text.settings import Parallel, Settings

_ADAPTIVE = ("rmsprop", "adam", "adamax", "adagrad", "adadelta")
_METHODS = ("downpour", "eamsgd", "diloco")
# The command's names are cnn.lua's, whose "sgd" is msgd. Torch7's own is "optim.sgd".
RULES = (
    {name.lower(): name for name in OPTIMIZERS}
    | {"sgd": "msgd", "optim.sgd": "sgd"}
    | {f"{name}single": name for name in _ADAPTIVE}
    | {"downpour": "sgd", "eamsgd": "msgd", "diloco": "pytorch.AdamW"}  # what the workers run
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
    "sgd": {"learning_rate": 1.0},
    "msgd": {"learning_rate": 0.1, "momentum": 0.9},
    "rmsprop": {"learning_rate": 3e-3},
    "adam": {"learning_rate": 2e-3},
    "adamax": {"learning_rate": 1.5e-2},
    "adagrad": {"learning_rate": 2e-2},
    "adadelta": {"eps": 1e-6},
    # PyTorch's rules take the rate of ours with the same equation.
    "pytorch.SGD": {"lr": 1.0},
    "pytorch.RMSprop": {"lr": 1e-3},
    "pytorch.Adam": {"lr": 2e-3},
    "pytorch.AdamW": {"lr": 2e-3},
    "pytorch.Adamax": {"lr": 1.5e-2},
    "pytorch.Adagrad": {"lr": 2e-2},
}
_BEST: dict[str, dict[str, Any]] = {"adam": {"learning_rate": 4e-3}}
# On changing batches, fixed steps diverge and many iterations overfit each batch. A history of 100
# would take 200 times the model's memory.
_LBFGS: dict[str, dict[str, Any]] = {
    "lbfgs": {"line_search": "strong_wolfe", "max_iter": 2, "history_size": 10},
    "pytorch.LBFGS": {
        "line_search_fn": "strong_wolfe",
        "max_iter": 2,
        "max_eval": 25,
        "history_size": 10,
    },
}
_SGD_ONLY = ("dampening", "nesterov", "weight_decay")
_METHOD_OPTIONS = {
    None: (),
    "global": ("period", "mode", "synchronous"),
    "local": ("period", "mode", "synchronous"),
    "downpour": ("period", "synchronous"),
    "eamsgd": ("period", "synchronous", "moving_rate"),
    "diloco": ("period", "synchronous", "outer_learning_rate", "outer_momentum"),
}


def build_optimizer(settings: Settings, updates: int) -> optax.GradientTransformation:
    """The optimizer, with its schedule laid over a worker's ``updates`` steps."""
    name, parallel, method = _name(settings), settings.parallel, method_of(settings)
    allowed = _METHOD_OPTIONS["global" if name in _ADAPTIVE else method]
    for option, value in vars(parallel).items():
        if option not in ("workers", *allowed) and value != getattr(Parallel(), option):
            raise OptionError(f"--optimizer {name} has no --{option.replace('_', '-')}")
    if settings.on_ray and method is None:
        served = ", ".join([*_ADAPTIVE, *_METHODS])
        raise OptionError(f"--optimizer {name} has no server; on Ray there are {served}")
    period, together = parallel.period, parallel.synchronous
    if method == "global":  # the server's schedule counts pushes
        pushes = -(-updates // period) * (1 if together else parallel.workers)
        return on_server(_rule(settings, pushes), period, synchronous=together)
    rule = _rule(settings, updates)
    if method in ("local", "downpour"):
        return on_workers(rule, period, synchronous=together)
    if method == "eamsgd":
        return elastic(rule, _moving_rate(settings), period, synchronous=together)
    if method == "diloco":
        rate, momentum = parallel.outer_learning_rate, parallel.outer_momentum
        _checks.non_negative(outer_learning_rate=rate, outer_momentum=momentum)
        return diloco(rule, sgd(rate, momentum, nesterov=momentum > 0), period)
    return rule


def spelled_out(settings: Settings) -> Settings:
    """The same settings, with the values that the optimizer's unset options stand for."""
    arguments, rate = _arguments(settings)
    arguments["learning_rate"] = arguments[rate]
    unset = (name for name, value in vars(settings.optimizer).items() if value is None)
    values = {name: arguments[name] for name in unset if name in arguments}
    if method_of(settings) == "eamsgd":
        values["moving_rate"] = _moving_rate(settings)
    return settings.changed(**values)


def worker_axis(settings: Settings) -> int | None:
    """The ``workers`` argument of the step."""
    workers = settings.parallel.workers
    return workers if workers > 1 or method_of(settings) else None


def side_by_side(settings: Settings, names: Sequence[str]) -> dict[str, Settings]:
    """Settings for each optimizer. An option such as --momentum goes to those that have it."""
    chosen = {name: settings.changed(optimizer=name) for name in names}
    if served := [name for name, own in chosen.items() if method_of(own)]:
        raise OptionError(f"{served[0]} needs many workers, and compare has one")
    takes = {name: _parameters(own) for name, own in chosen.items()}
    for option in _given(settings):
        if not any(option in parameters for parameters in takes.values()):
            raise OptionError(f"none of {', '.join(names)} has {option}")
    for name, own in chosen.items():
        foreign = _given(settings).keys() - takes[name].keys()
        assigned = [x for x in settings.optimizer.set if _assignment(x)[0] not in foreign]
        unset = dict.fromkeys(foreign & vars(settings.optimizer).keys())
        chosen[name] = own.changed(**unset | {"set": assigned})
        _rule(chosen[name], 1)  # mistakes show before any file is read
    return chosen


def usual_rate(settings: Settings) -> float:
    """The learning rate that the optimizer has unless it is given one."""
    arguments, rate = _arguments(settings)
    return arguments[rate]


def at_rate(settings: Settings, updates: int, rate: Scalar) -> optax.GradientTransformation:
    """One worker's optimizer with another rate, which may be traced."""
    return _rule(settings, updates, rate)


def _name(settings: Settings) -> str:
    name = settings.optimizer.optimizer
    if name.lower() not in RULES:
        raise OptionError(f"--optimizer {name!r} is unknown; there are {', '.join(sorted(RULES))}")
    return name.lower()


def method_of(settings: Settings) -> str | None:
    """How workers exchange: None if they average gradients, or there is only one."""
    name, parallel = _name(settings), settings.parallel
    if name in _ADAPTIVE and (settings.on_ray or (parallel.workers, parallel.period) != (1, 1)):
        return parallel.mode
    return name if name in _METHODS else None


def _moving_rate(settings: Settings) -> float:
    parallel = settings.parallel
    usual = 0.05 if settings.training.preset == "original" else 0.9 / max(parallel.workers, 2)
    return usual if parallel.moving_rate is None else parallel.moving_rate


def _parameters(settings: Settings) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(OPTIMIZERS[RULES[_name(settings)]]).parameters


def _given(settings: Settings) -> dict[str, Any]:
    """The optimizer's arguments that the user has set."""
    chosen, rate = settings.optimizer, next(iter(_parameters(settings)))  # PyTorch calls it lr
    return {
        rate if name == "learning_rate" else name: value
        for name, value in vars(chosen).items()
        if value is not None and name not in ("optimizer", "schedule", "warmup", "set")
    } | dict(map(_assignment, chosen.set))


def _arguments(settings: Settings) -> tuple[dict[str, Any], str]:
    """The optimizer's arguments, and the name of its rate among them."""
    rule, parameters = RULES[_name(settings)], _parameters(settings)
    rate, preset = next(iter(parameters)), settings.training.preset
    defaults = _ORIGINAL if preset == "original" else _TUNED | (_BEST if preset == "best" else {})
    arguments = {rate: parameters[rate].default} | (defaults | _LBFGS).get(rule, {})
    in_turn = (
        method_of(settings) in ("global", "local", "downpour") and not settings.parallel.synchronous
    )
    if in_turn and preset != "original":  # the centre takes every worker's stale step in full
        arguments[rate] /= settings.parallel.workers
    arguments |= _given(settings)
    for name, value in arguments.items():
        if name not in parameters:
            hint = " (--optimizer optim.sgd has)" if rule == "msgd" and name in _SGD_ONLY else ""
            raise OptionError(
                f"--optimizer {settings.optimizer.optimizer} has no {name}{hint}; "
                f"it has {', '.join(parameters)}"
            )
        _check_kind(name, value, parameters[name].default)
    return arguments, rate


def _check_kind(name: str, value: Any, default: Any) -> None:
    """Refuse a ``--set`` value of another form than its default. The rule checks the range."""
    if isinstance(default, bool):
        kind, fits = "true or false", isinstance(value, int)
    elif isinstance(default, tuple):
        kind = f"{len(default)} numbers with a comma between"
        fits = isinstance(value, tuple | list) and all(isinstance(x, int | float) for x in value)
    else:
        kind, fits = "one value", isinstance(value, int | float | str | None)
    if not fits:
        raise OptionError(f"--set {name} takes {kind}, got {value!r}")


def _rule(
    settings: Settings, updates: int, peak: Scalar | None = None
) -> optax.GradientTransformation:
    chosen, rule = settings.optimizer, RULES[_name(settings)]
    arguments, rate = _arguments(settings)
    peak = arguments[rate] = arguments[rate] if peak is None else peak
    _checks.below_one(warmup=chosen.warmup)
    _checks.non_negative(learning_rate=peak)
    if chosen.schedule == "cosine" and rule not in _LBFGS:
        warmup = int(chosen.warmup * updates)
        shape = optax.warmup_cosine_decay_schedule(
            1 / (warmup + 1), 1.0, warmup, max(updates, warmup + 1)
        )
        arguments[rate] = lambda count: peak * shape(count)
    return make_optimizer({"name": rule, **arguments})


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise OptionError(f"--set takes NAME=VALUE, got {text!r}")
    name = name.strip().replace("-", "_")
    try:
        return name, ast.literal_eval(value.strip().capitalize())  # so that true is True
    except (ValueError, SyntaxError, TypeError):
        return name, value
