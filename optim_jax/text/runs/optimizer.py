"""From a run's options to its optimizer."""

import ast
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import optax

from optim_jax import _checks
from optim_jax._patterns import matches
from optim_jax._trees import PyTree, Scalar, path_name
from optim_jax.distributed.methods import diloco, elastic, on_server, on_workers
from optim_jax.errors import OptionError
from optim_jax.optimizers.sgd import sgd
from optim_jax.pytorch import AdamW
from optim_jax.pytorch.layout import is_kernel
from optim_jax.registry import SPECS, make_optimizer
from optim_jax.specs import OptimizerSpec
from optim_jax.text.runs.settings import Optimizer, Parallel

_METHOD_OPTIONS = {
    None: (),
    "global": ("period", "mode", "synchronous"),
    "downpour": ("period", "synchronous"),
    "eamsgd": ("period", "synchronous", "moving_rate"),
    "diloco": (
        "period",
        "synchronous",
        "outer_learning_rate",
        "outer_momentum",
        "bits",
        "fragments",
    ),
}
# The methods for many workers that have a name of their own, with the rule that the workers run.
_METHODS = {"downpour": "sgd", "eamsgd": "msgd", "diloco": "pytorch.AdamW"}
_SERVED = [name for name, spec in SPECS.items() if spec.when_stale is not None]
# Every value of --optimizer, in lower case.
RULES = {x.lower(): spec for spec in SPECS.values() for x in spec.command_names or [spec.name]}
RULES |= {f"{name}single": SPECS[name] for name in _SERVED}
RULES |= {name: SPECS[rule] for name, rule in _METHODS.items()}


@dataclasses.dataclass(frozen=True)
class OptimizerChoice:
    """The settings that decide a run's optimizer."""

    options: Optimizer
    parallel: Parallel
    preset: str
    on_ray: bool

    @functools.cached_property
    def name(self) -> str:
        """The value of ``--optimizer``, in lower case."""
        name = self.options.optimizer
        if name.lower() not in RULES:
            known = ", ".join(sorted(RULES))
            raise OptionError(f"--optimizer {name!r} is unknown; there are {known}")
        return name.lower()

    @property
    def spec(self) -> OptimizerSpec:
        """The record of the rule."""
        return RULES[self.name]

    @property
    def method(self) -> str | None:
        """How workers exchange. It is None if they average gradients, or there is only one."""
        alone = (self.parallel.workers, self.parallel.period) == (1, 1) and not self.on_ray
        if self.name in _SERVED and not alone:
            return self.parallel.mode
        return self.name if self.name in _METHODS else None

    @property
    def workers(self) -> int | None:
        """The ``workers`` argument of the step."""
        return self.parallel.workers if self.parallel.workers > 1 or self.method else None

    @property
    def in_turn(self) -> bool:
        """Whether the centre takes every worker's stale step in full, one after the other."""
        return self.method in ("global", "local", "downpour") and not self.parallel.synchronous

    @property
    def moving_rate(self) -> float:
        """How far ``eamsgd`` pulls a worker and the centre together."""
        usual = 0.05 if self.preset == "original" else 0.9 / max(self.parallel.workers, 2)
        return usual if self.parallel.moving_rate is None else self.parallel.moving_rate

    def build(self, updates: int) -> optax.GradientTransformation:
        """Build the optimizer, with its schedule laid over a worker's ``updates`` steps."""
        name = self.name
        parallel = self.parallel
        method = self.method
        allowed = _METHOD_OPTIONS["global" if name in _SERVED else method]
        for option, value in vars(parallel).items():
            if option not in ("workers", *allowed) and value != getattr(Parallel(), option):
                raise OptionError(f"--optimizer {name} has no --{option.replace('_', '-')}")
        if self.on_ray and method is None:
            served = ", ".join([*_SERVED, *_METHODS])
            raise OptionError(f"--optimizer {name} has no server; on Ray there are {served}")
        period = parallel.period
        together = parallel.synchronous
        if method == "global":  # the server's schedule counts pushes
            pushes = -(-updates // period) * (1 if together else parallel.workers)
            return on_server(self.rule(pushes), period, synchronous=together)
        rule = self.rule(updates)
        if method in ("local", "downpour"):
            return on_workers(rule, period, synchronous=together)
        if method == "eamsgd":
            return elastic(rule, self.moving_rate, period, synchronous=together)
        if method == "diloco":
            rate = parallel.outer_learning_rate
            momentum = parallel.outer_momentum
            _checks.non_negative(outer_learning_rate=rate, outer_momentum=momentum)
            outer = sgd(rate, momentum, nesterov=momentum > 0)
            return diloco(rule, outer, period, bits=parallel.bits, fragments=parallel.fragments)
        return rule

    def rule(self, updates: int, peak: Scalar | None = None) -> optax.GradientTransformation:
        """Build the rule alone. ``peak``, which may be traced, replaces its learning rate."""
        spec = self.spec
        arguments = self.arguments()
        peak = arguments[spec.rate] = arguments[spec.rate] if peak is None else peak
        _checks.below_one(warmup=self.options.warmup)
        _checks.non_negative(learning_rate=peak)
        if self.options.schedule == "cosine" and not spec.needs_closure:
            warmup = int(self.options.warmup * updates)
            steps = warmup, max(updates, warmup + 1)
            shape = optax.warmup_cosine_decay_schedule(1 / (warmup + 1), 1.0, *steps)
            arguments[spec.rate] = lambda count: peak * shape(count)
        rule = make_optimizer({"name": spec.name, **arguments})
        if not spec.needs_matrices:
            return rule
        others = AdamW(arguments[spec.rate], weight_decay=arguments.get("weight_decay", 0.0))
        return optax.partition({"matrices": rule, "others": others}, _hidden_matrices)

    def arguments(self) -> dict[str, Any]:
        """Return the rule's arguments: the command's defaults, with the user's laid over them."""
        given = self._given()
        for name, value in given.items():
            self._check(name, value)
        return self._defaults() | given

    def each_of(self, names: Sequence[str]) -> dict[str, "OptimizerChoice"]:
        """Make a choice for each name. An option such as --momentum goes to those that have it."""
        chosen = {name: self._with(optimizer=name) for name in names}
        if served := [name for name, own in chosen.items() if own.method]:
            raise OptionError(f"{served[0]} needs many workers, and compare has one")
        given = self._given()
        for option in given:
            if not any(option in own.spec.parameters for own in chosen.values()):
                raise OptionError(f"none of {', '.join(names)} has {option}")
        for name, own in chosen.items():
            foreign = given.keys() - own.spec.parameters.keys()
            assigned = tuple(x for x in self.options.set if _assignment(x)[0] not in foreign)
            unset = dict.fromkeys(foreign & vars(self.options).keys())
            chosen[name] = self._with(optimizer=name, **unset | {"set": assigned})
            chosen[name].rule(1)  # mistakes show before any file is read
        return chosen

    def _with(self, **options: Any) -> "OptimizerChoice":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **options))

    def _defaults(self) -> dict[str, Any]:
        spec = self.spec
        is_original = self.preset == "original"
        usual = {} if is_original and not spec.needs_closure else spec.defaults
        defaults = {spec.rate: spec.parameters[spec.rate].default}
        defaults |= spec.presets.get(self.preset, usual)
        if self.in_turn and not is_original:  # runs of formats 1 and 2 did not store this rate
            defaults[spec.rate] /= self.parallel.workers
        return defaults

    def _given(self) -> dict[str, Any]:
        return {
            self.spec.rate if name == "learning_rate" else name: value
            for name, value in vars(self.options).items()
            if value is not None and name not in ("optimizer", "schedule", "warmup", "set")
        } | dict(map(_assignment, self.options.set))

    def _check(self, name: str, value: Any) -> None:
        """Refuse an argument that the rule lacks, or a value of another form than its default."""
        parameters = self.spec.parameters
        if name not in parameters:
            meant_sgd = self.spec.name == "msgd" and name in SPECS["sgd"].parameters
            hint = " (--optimizer optim.sgd has)" if meant_sgd else ""
            known = ", ".join(parameters)
            chosen = self.options.optimizer
            raise OptionError(f"--optimizer {chosen} has no {name}{hint}; it has {known}")
        default = parameters[name].default
        if isinstance(default, bool):
            kind = "true or false"
            fits = isinstance(value, int)
        elif isinstance(default, tuple):
            kind = f"{len(default)} numbers with a comma between"
            allowed = {int, float, *map(type, default)}  # Adafactor's eps may hold a None
            fits = isinstance(value, tuple | list) and all(type(x) in allowed for x in value)
        else:
            kind = "one value"
            fits = isinstance(value, int | float | str | None)
        if not fits:
            raise OptionError(f"--set {name} takes {kind}, got {value!r}")


def _hidden_matrices(params: optax.Params) -> PyTree:
    def label(path: jax.tree_util.KeyPath, w: jax.Array) -> str:
        name = path_name(path)
        is_hidden = is_kernel(name) and not matches(name, "output")
        return "matrices" if is_hidden and w.ndim == 2 else "others"

    return jax.tree.map_with_path(label, params)


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise OptionError(f"--set takes NAME=VALUE, got {text!r}")
    name = name.strip().replace("-", "_")
    try:
        return name, ast.literal_eval(value.strip().capitalize())  # so that true is True
    except (ValueError, SyntaxError, TypeError):
        return name, value
