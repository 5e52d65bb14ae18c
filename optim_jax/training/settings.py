"""The settings that a checkpoint keeps of its run, and how those of a resumed run differ.

The step's options are told. The optimizer and the model are functions, so they are traced, on
shapes alone and for one device. The model is traced for the batch that the checkpoint describes,
whatever the batches are now.
"""

import importlib.metadata
import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from textwrap import shorten
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._trees import PyTree, find, leaf_names, path_name
from optim_jax.errors import CheckpointError, log
from optim_jax.optimizers.states import last_rates
from optim_jax.training import foreign
from optim_jax.training.computation import Computation, number_text
from optim_jax.training.events import Trace
from optim_jax.training.options import StepConfig
from optim_jax.training.outline import template
from optim_jax.training.snapshot import Snapshot

# JSON data. Its "optimizer" or "model" is None if that cannot be traced outside the step.
Settings: TypeAlias = dict[str, Any]

_OPTIONS = ("l1", "l2", "noise", "clip_norm", "accumulate", "average", "loss_scale")
_LIBRARIES = ("jax", "flax", "optax", "optim-jax")
_MOST_SHOWN = 4
_LONGEST_SHOWN = 120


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
        return foreign.init(config.optimizer.init, zeros)

    def first_values() -> PyTree:
        state = first_state()
        states.append(_shapes(state))
        leaves = ((path_name(path), x) for path, x in jax.tree.leaves_with_path(state))
        return last_rates(state), {p: x for p, x in leaves if "hyperparams" in p.split("/")}

    def loss(weights: optax.Params) -> jax.Array:
        return sum(jnp.sum(jnp.real(w), dtype=float) for w in jax.tree.leaves(weights))  # type: ignore[return-value]

    def update(grads: optax.Updates, weights: optax.Params, state: optax.OptState) -> PyTree:
        closures = foreign.Closures(loss, loss, lambda weights, _: weights)
        value = jnp.zeros([], float)
        return foreign.update(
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
        if (name := path.rpartition("/")[2]) != "learning_rate":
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
