"""The settings that a checkpoint keeps of its run, and how those of a resumed run differ.

The step's options are told. The optimizer and the model are functions, so they are traced, on
shapes alone and for one device. The model is traced for the batch that the checkpoint describes,
whatever the batches are now.
"""

import hashlib
import importlib.metadata
import json
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from textwrap import shorten
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from optim_jax._json import template
from optim_jax._trees import PyTree, find, leaf_names, path_name
from optim_jax.checkpoint.store import Snapshot
from optim_jax.errors import CheckpointError, log
from optim_jax.optimizers.states import last_rates
from optim_jax.step import optax_support
from optim_jax.step.events import Trace
from optim_jax.step.options import StepConfig

# JSON data. Its "optimizer" or "model" is None if that cannot be traced outside the step.
Settings: TypeAlias = dict[str, Any]
_OPTIONS = ("l1", "l2", "noise", "clip_norm", "accumulate", "average", "loss_scale")
_LIBRARIES = ("jax", "flax", "optax", "optim-jax")
_MOST_SHOWN = 4
_LONGEST_SHOWN = 120
_ACTIVATIONS = frozenset(["erf", "erfc", "expm1", "logistic", "tanh"])
# The other primitives only move values, and may come and go with a mesh or a dtype.
_ARITHMETIC = _ACTIVATIONS | frozenset(
    "abs add clamp conv_general_dilated cos div dot_general exp integer_pow log log1p max min mul "
    "neg pow reduce_max reduce_min reduce_sum rsqrt sign sin sort sqrt square sub".split()
)
_PER_DEVICE = ("pallas_call", "shard_map")
_LARGEST_CONSTANT = 2**20
Sources = frozenset[str]


class Change(NamedTuple):
    """One difference. One that ``is_decisive`` makes another rule or another model."""

    text: str
    is_decisive: bool = False


def describe(
    config: StepConfig, params: optax.Params, model_state: PyTree, batch: Any, **told: Any
) -> Settings:
    """Describe a run. ``told`` has settings that the step does not know, such as its length.

    Of one worker's ``params`` and ``model_state`` only the shapes count. ``batch`` is an outline.
    """
    params, model_state = _shapes((params, model_state))
    trainable = config.trainable(params)
    frozen = set(leaf_names(params)).difference(leaf_names(trainable))
    dtype = config.objective.compute_dtype
    told |= {name: getattr(config, name) for name in _OPTIONS}
    told["frozen"] = sorted(frozen)
    told["lazy"] = sorted(config.lazy)
    told["workers"] = config.placement.workers
    told["nonfinite"] = "raise" if config.halts else "skip"
    told["compute_dtype"] = None if dtype is None else jnp.dtype(dtype).name
    settings = {
        "told": {name: _text(value) for name, value in told.items()},
        "environment": f"{_versions()} on {jax.default_backend()}",
        "optimizer": _if_traceable(partial(_optimizer, config, trainable)),
        "model": _if_traceable(partial(_model, config, params, model_state, batch)),
        "batch": batch,
    }
    return json.loads(json.dumps(settings))


def check(old: Settings, new: Settings, allow_changes: bool) -> list[str]:
    """Refuse another rule or model, unless that is allowed, and return every difference."""
    changes = list(_changes(old, new))
    decisive = [change.text for change in changes if change.is_decisive]
    if decisive and not allow_changes:
        raise CheckpointError(
            f"this is not the checkpoint's run: {'; '.join(decisive)}. To go on from its weights "
            "all the same, pass allow_changes=True. For a new run, give another folder"
        )
    return [change.text for change in changes]


def report(changes: list[str]) -> None:
    """Say how a resumed run differs from the one that was saved."""
    if changes:
        log.warning("the run goes on with other settings: %s", "; ".join(changes))


def new_hyperparameters(old: Settings, new: Settings) -> dict[str, Any]:
    """The values for ``optax.inject_hyperparams`` that the program has changed, by their paths.

    The others stay as they were saved, since a hook may have set them.
    """
    before, now = ((x["optimizer"] or {}).get("hyperparameters", {}) for x in (old, new))
    return {path: value for path, value in now.items() if before.get(path, value) != value}


def _optimizer(config: StepConfig, params: optax.Params) -> dict[str, Any]:
    workers = config.placement.workers or 1

    def first_state() -> optax.OptState:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), params)
        return optax_support.init(config.optimizer.init, zeros)

    def first_values() -> PyTree:
        state = first_state()
        states.append(_shapes(state))
        leaves = ((path_name(path), x) for path, x in jax.tree.leaves_with_path(state))
        return last_rates(state), {p: x for p, x in leaves if "hyperparams" in p.split("/")}

    def loss(weights: optax.Params) -> jax.Array:
        return sum(jnp.sum(jnp.real(w), dtype=float) for w in jax.tree.leaves(weights))  # type: ignore[return-value]

    def update(grads: optax.Updates, weights: optax.Params, state: optax.OptState) -> PyTree:
        closures = optax_support.Closures(loss, loss, lambda weights, _: weights)
        value = jnp.zeros([], float)
        return optax_support.update(
            config.optimizer, grads, state, weights, value, closures, jnp.int32(1)
        )

    states: list[optax.OptState] = []
    values = jax.jit(jax.vmap(lambda _: first_values(), axis_name="workers"))(np.arange(workers))
    rates, hyperparameters = jax.tree.map(lambda x: np.asarray(x)[0].tolist(), values)
    state = states[0]
    traced = jax.make_jaxpr(update, axis_env=[("workers", workers)])(params, params, state)
    found = Computation(traced, _sources(("gradients", params), ("weights", params), (None, state)))
    return {
        "states": sorted(set(_state_names(state))),
        "rates": list(map(number_text, rates)),
        "hyperparameters": hyperparameters,
        "operations": found.operations,
        "constants": found.constants + found.integers,
        "digest": found.digest,
    }


def _model(
    config: StepConfig, params: optax.Params, model_state: PyTree, batch: Any
) -> dict[str, Any]:
    def loss(params: optax.Params, model_state: PyTree, batch: PyTree) -> jax.Array:
        trace = Trace(True, jnp.int32(1), jnp.int32(1), params, batch)
        return config.objective.evaluate(trace, model_state, jax.random.key(0)).loss

    arguments = params, model_state, template(batch)
    traced = jax.make_jaxpr(loss)(*arguments)
    found = Computation(traced, _sources(("inputs", arguments)))
    products = [] if found.is_per_device else found.products
    return {
        "products": sorted(set(map(tuple, products))),
        "multiplications": sum(int(np.prod(sizes, dtype=object)) for sizes in products),
        "convolutions": sorted(found.convolutions),
        "activations": sorted(found.activations),
        "operations": found.operations,
        "constants": found.constants,
        "digest": found.digest,
    }


def _changes(old: Settings, new: Settings) -> Iterator[Change]:
    for name, value in new["told"].items():
        if old["told"].get(name, value) != value:
            before, now = (shorten(x, _LONGEST_SHOWN) for x in (old["told"][name], value))
            yield Change(f"{name} was {before} and is {now}")
    is_comparable = old["told"]["frozen"] == new["told"]["frozen"]
    traced: list[Change] = []
    if old["optimizer"] and new["optimizer"]:
        yield from _rate_changes(old, new)
        if _reads_weights(old["optimizer"]) != _reads_weights(new["optimizer"]):
            reads = "now" if _reads_weights(new["optimizer"]) else "no longer"
            text = f"the optimizer is another rule, which {reads} reads the weights, as decay does"
            yield Change(text, is_decisive=True)
        else:
            traced += _rule_changes(old["optimizer"], new["optimizer"], is_comparable)
    if old["model"] and new["model"]:
        traced += _model_changes(old["model"], new["model"])
    elif old["model"]:
        yield Change("the model no longer takes batches of the earlier shapes")
    if old["environment"] == new["environment"]:
        yield from traced
    elif traced:  # the same program may be traced differently there, so nothing is certain
        texts = "; ".join(change.text for change in traced)
        yield Change(f"perhaps only because it ran with {old['environment']}: {texts}")


def _rate_changes(old: Settings, new: Settings) -> Iterator[Change]:
    before, now = (", ".join(x["optimizer"]["rates"]) for x in (old, new))
    if before and now and before != now:
        yield Change(f"learning_rate was {before} and is {now}")
    for path, value in new_hyperparameters(old, new).items():
        name = path.rpartition("/")[2]
        if name != "learning_rate":
            was = old["optimizer"]["hyperparameters"][path]
            yield Change(f"{name} was {_text(was)} and is {_text(value)}")


def _rule_changes(old: dict[str, Any], new: dict[str, Any], is_comparable: bool) -> list[Change]:
    """With other frozen weights, the counts of the operations are not ``is_comparable``."""
    if old["states"] != new["states"]:
        before, now = (", ".join(x["states"]) or "nothing" for x in (old, new))
        return [Change(f"the optimizer is another rule, which keeps {now} for {before}", True)]
    if not is_comparable:
        return []
    if old["operations"] != new["operations"]:
        return [Change("the optimizer is another rule, with other equations", True)]
    rates = old["rates"] + new["rates"] if old["rates"] != new["rates"] else []
    return _constant_changes("the optimizer's rate, schedule or other setting", old, new, rates)


def _model_changes(old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
    for name in ("activations", "convolutions"):
        if old[name] != new[name]:
            before, now = (" and ".join(x[name]) or "none" for x in (old, new))
            if name == "activations" or (old[name] and new[name]):
                kind = "smooth activations" if name == "activations" else name
                return [Change(f"the model is another: its {kind} had {before}, now {now}", True)]
    # A function that draws its own batch has other products, and more or fewer, when that changes.
    if old["products"] != new["products"] and old["multiplications"] == new["multiplications"]:
        text = "the model is another: its products are divided differently, as by other heads"
        return [Change(text, is_decisive=True)]
    if old["products"] != new["products"] or old["operations"] != new["operations"]:
        return [Change("the model or its loss is computed in another way")]
    return _constant_changes("a constant of the model or its loss", old, new, [])


def _constant_changes(
    subject: str, old: dict[str, Any], new: dict[str, Any], reported: list[str]
) -> list[Change]:
    def only_in(one: dict[str, Any], other: dict[str, Any]) -> str:
        numbers = Counter(one["constants"]) - Counter(other["constants"])
        return ", ".join([x for x in numbers if x not in reported][:_MOST_SHOWN])

    before = only_in(old, new)
    now = only_in(new, old)
    if before and now:
        return [Change(f"{subject} was {before} and is {now}")]
    has_changed = before or now or (old["digest"] != new["digest"] and not reported)
    return [Change(f"{subject} has changed")] if has_changed else []


def _reads_weights(optimizer: dict[str, Any]) -> bool:
    return any(name.endswith("weights") for name in optimizer["operations"])


def _state_names(state: optax.OptState) -> Iterator[str]:
    """The classes of the named tuples in ``state`` that hold more than a schedule's count."""
    for node in find(state, lambda node: hasattr(node, "_fields")):
        if set(node._fields) - {"count"}:
            yield type(node).__name__
        yield from _state_names(tuple(node))


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)), tree)


def _sources(*arguments: tuple[str | None, PyTree]) -> list[str | None]:
    return [name for name, tree in arguments for _ in jax.tree.leaves(tree)]


def _if_traceable(trace: Callable[[], dict[str, Any]]) -> dict[str, Any] | None:
    """The step has given the function's warnings already, and will raise its errors."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return trace()
        except Exception:  # such as a model that is written for one size of batch, or for a mesh
            log.debug("a checkpoint cannot describe this function", exc_info=True)
            return None


def _text(value: Any) -> str:
    def leaf(x: Any) -> Any:
        is_number = isinstance(x, float | np.generic | np.ndarray | jax.Array) and np.ndim(x) == 0
        return float(number_text(x)) if is_number else x

    return str(jax.tree.map(leaf, value))


@cache
def _versions() -> str:
    found = (x for name in _LIBRARIES for x in importlib.metadata.distributions(name=name))
    return ", ".join(dict.fromkeys(f"{x.name} {x.version}" for x in found))


def with_hyperparameters(saved: Snapshot, values: dict[str, Any]) -> Snapshot:
    """Put ``values``, by their paths in the optimizer's state, in the place of the saved ones."""
    arrays = dict(saved.arrays)
    for path, old in saved.arrays.items():
        # On Ray, each shard holds its part of what is the server's state on a mesh.
        own = f"/server/{path.partition('/')[2]}" if path.startswith("shard") else path
        for value in (value for name, value in values.items() if own.endswith(f"/{name}")):
            arrays[path] = np.full(old.shape, value, old.dtype)
    return saved._replace(arrays=arrays)


class Computation:
    """The arithmetic that leads to the results of ``traced``.

    ``sources`` has a name, or None, for each of its arguments.

    Attributes:
        operations: How often each operation is applied to values from each set of named sources.
        constants: How often each floating-point number occurs.
        integers: The same for whole numbers.
        products: The sizes of each matrix product: its batch, its sum, and its two other sides.
        convolutions: The strides, padding and dilations of each convolution.
        activations: The smooth activation functions whose results reach a later layer.
        is_per_device: Whether a part is written for one device, so that its sizes follow the mesh.
    """

    def __init__(self, traced: core.ClosedJaxpr, sources: Sequence[str | None]) -> None:
        self.operations: Counter[str] = Counter()
        self.constants: Counter[str] = Counter()
        self.integers: Counter[str] = Counter()
        self.products: list[list[int]] = []
        self.convolutions: set[str] = set()
        self.activations: set[str] = set()
        self.is_per_device = False
        self._applied: set[str] = set()
        self._digest = hashlib.sha256()
        self._walk(traced, [frozenset([name] if name else []) for name in sources])

    @property
    def digest(self) -> str:
        """A hash of the floating-point constants in their order, arrays included."""
        return self._digest.hexdigest()

    def _walk(self, traced: Any, arguments: list[Sources]) -> list[Sources]:
        """Count a program's equations, and return the sources of each of its results."""
        program = getattr(traced, "jaxpr", traced)
        constants = dict(zip(program.constvars, getattr(traced, "consts", ()), strict=False))
        known = dict(zip(program.invars, arguments, strict=True))

        def read(atom: Any) -> Sources:
            if isinstance(atom, core.Literal):
                self._note_constant(atom.val)
                return frozenset()
            if atom in constants:
                self._note_constant(constants.pop(atom))
            return known.get(atom, frozenset())

        for equation in _needed(program):
            results = self._apply(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, program.outvars))

    def _apply(self, equation: core.JaxprEqn, arguments: list[Sources]) -> list[Sources]:
        name = equation.primitive.name
        joint = frozenset().union(*arguments)
        self.is_per_device |= name in _PER_DEVICE
        if joint and name in _ARITHMETIC:
            self.operations[f"{name} of {' and '.join(sorted(joint))}"] += 1
            self._note_layer(equation)
        results = [joint] * len(equation.outvars)
        # Calls, loops and branches hand on their operands in order, but for those of the condition.
        operands = arguments[1 if name == "cond" else equation.params.get("cond_nconsts", 0) :]
        followed = []
        for inner in _programs(equation):
            count = len(getattr(inner, "jaxpr", inner).invars)
            is_condition = inner is equation.params.get("cond_jaxpr")
            is_in_order = count == len(operands) and not is_condition
            found = self._walk(inner, operands if is_in_order else [joint] * count)
            if is_in_order and len(found) == len(results):
                followed.append(found)
        return [frozenset().union(*each) for each in zip(*followed, strict=True)] or results

    def _note_layer(self, equation: core.JaxprEqn) -> None:
        name = equation.primitive.name
        if name in _ACTIVATIONS:
            self._applied.add(name)
        if name == "dot_general":
            (summed, _), (shared, _) = equation.params["dimension_numbers"]
            left, right = (x.aval.shape for x in equation.invars)  # type: ignore[attr-defined]
            batch, inner = (math.prod(left[i] for i in axes) for axes in (shared, summed))
            sides = (math.prod(shape) // max(batch * inner, 1) for shape in (left, right))
            self.products.append([batch, inner, *sorted(sides)])
        if name == "conv_general_dilated":
            settings = (equation.params[x] for x in ("window_strides", "padding", "rhs_dilation"))
            form = "strides {}, padding {}, dilation {}"
            self.convolutions.add(form.format(*(np.array(x).tolist() for x in settings)))
        if name in ("dot_general", "conv_general_dilated"):
            self.activations |= self._applied

    def _note_constant(self, value: Any) -> None:
        is_here = not isinstance(value, jax.Array) or value.is_fully_addressable
        dtype = jnp.result_type(value)
        if not is_here or np.size(value) > _LARGEST_CONSTANT:
            return
        if jnp.issubdtype(dtype, jnp.floating):
            array = np.asarray(value).astype(np.float64)
            self._digest.update(array.tobytes())
            if array.size == 1:
                self.constants[number_text(abs(array.item()))] += 1
        elif jnp.issubdtype(dtype, jnp.integer) and np.size(value) == 1:
            self.integers[str(np.asarray(value).item())] += 1


def number_text(value: float) -> str:
    """A number with the digits that float32 keeps."""
    return f"{value:.7g}"


def _needed(program: core.Jaxpr) -> list[core.JaxprEqn]:
    """The equations on which the results depend."""
    live = {x for x in program.outvars if not isinstance(x, core.Literal)}
    needed = []
    for equation in reversed(program.eqns):
        if live.intersection(equation.outvars):
            needed.append(equation)
            live.update(x for x in equation.invars if not isinstance(x, core.Literal))
    return needed[::-1]


def _programs(equation: core.JaxprEqn) -> Iterator[Any]:
    """The programs within. Of those for several platforms, the last stands for all."""
    if equation.params.get("branches_platforms"):
        yield equation.params["branches"][-1]
        return
    for value in equation.params.values():
        for part in value if isinstance(value, tuple) else [value]:
            if isinstance(part, core.Jaxpr | core.ClosedJaxpr):
                yield part
