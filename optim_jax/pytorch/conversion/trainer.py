"""The checkpoint folder of Hugging Face's Trainer, and its schedules."""

import importlib.util
import inspect
import math
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optim_jax._patterns import listing
from optim_jax.pytorch.conversion import files
from optim_jax.pytorch.conversion.files import Checkpoint
from optim_jax.pytorch.lr_scheduler.base import falling_cosine

_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
# Arguments that belong to the loss or to the loop, with the value at which they do nothing.
_NOT_IN_TX = {
    "gradient_accumulation_steps": 1,
    "label_smoothing_factor": 0,
    "neftune_noise_alpha": None,
}
_WITHOUT_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


class _Run(NamedTuple):
    """The current ``step`` of a run of ``steps``, of which the first ``warmup`` warm up."""

    step: jax.Array
    warmup: int
    steps: int
    lr: float

    def progress(self, ahead: int = 0) -> jax.Array:
        return (self.step + ahead - self.warmup) / max(self.steps - self.warmup, 1)

    def after_warmup(self, factor: Any, rising: Any = None) -> jax.Array:
        rising = self.step / max(self.warmup, 1) if rising is None else rising
        return jnp.where(self.step < self.warmup, rising, jnp.maximum(factor, 0))


def _cosine(run: _Run, num_cycles: float = 0.5) -> jax.Array:
    return run.after_warmup(falling_cosine(2 * num_cycles * run.progress()))


def _restarts(run: _Run, num_cycles: int = 1) -> jax.Array:
    # In whole steps, so that rounding cannot move a restart.
    length = max(run.steps - run.warmup, 1)
    place = num_cycles * (run.step - run.warmup) % length / length
    return run.after_warmup(jnp.where(run.step < run.steps, falling_cosine(place), 0))


def _polynomial(run: _Run, lr_end: float = 1e-7, power: float = 1.0) -> jax.Array:
    left = jnp.clip(1 - run.progress(), 0, 1) ** power
    return run.after_warmup(_above(lr_end / run.lr, left))


def _inverse_sqrt(run: _Run, timescale: int | None = None) -> jax.Array:
    since = jnp.maximum(run.step - run.warmup, 0)
    return run.after_warmup((1 + since / (timescale or run.warmup or 10_000)) ** -0.5)


def _cosine_to_floor(
    run: _Run, num_cycles: float = 0.5, min_lr: float = 0.0, min_lr_rate: float | None = None
) -> jax.Array:
    floor = min_lr_rate or (min_lr or 0) / run.lr
    return run.after_warmup(_above(floor, falling_cosine(2 * num_cycles * run.progress())))


def _cosine_from_floor(
    run: _Run,
    num_cycles: float = 0.5,
    min_lr: float = 0.0,
    min_lr_rate: float | None = None,
    warmup_lr_rate: float | None = None,
) -> jax.Array:
    floor = min_lr_rate or (min_lr or 0) / run.lr
    rising = (run.step + 1) / max(run.warmup, 1)
    if warmup_lr_rate is not None:
        rising = _above(warmup_lr_rate, run.step / max(run.warmup - 1, 1))
    return run.after_warmup(_above(floor, falling_cosine(2 * num_cycles * run.progress(1))), rising)


def _stable_decay(
    run: _Run,
    num_decay_steps: int,
    num_stable_steps: int | None = None,
    warmup_type: str = "linear",
    decay_type: str = "cosine",
    min_lr_ratio: float = 0.0,
    num_cycles: float = 0.5,
) -> jax.Array:
    def falling(kind: str, progress: jax.Array, cycles: float = 0.5) -> jax.Array:
        x = jnp.clip(progress, 0, 1)
        shapes = {"linear": 1 - x, "cosine": falling_cosine(2 * cycles * x), "1-sqrt": 1 - x**0.5}
        return _above(min_lr_ratio, shapes[kind])

    start = (
        run.steps - num_decay_steps if num_stable_steps is None else run.warmup + num_stable_steps
    )
    decay = falling(decay_type, (run.step - start) / max(num_decay_steps, 1), num_cycles)
    later = jnp.where(run.step < start + num_decay_steps, decay, min_lr_ratio)
    return run.after_warmup(later, falling(warmup_type, 1 - run.step / max(run.warmup, 1)))


def _above(floor: float, factor: jax.Array) -> jax.Array:
    return floor + (1 - floor) * factor


# The Trainer passes no further arguments to the first two.
_KINDS: dict[str, Callable[..., Any]] = {
    "constant": lambda run, **_: jnp.ones_like(run.step),
    "constant_with_warmup": lambda run, **_: run.after_warmup(1.0),
    "linear": lambda run: run.after_warmup(1 - run.progress()),
    "cosine": _cosine,
    "cosine_with_restarts": _restarts,
    "polynomial": _polynomial,
    "inverse_sqrt": _inverse_sqrt,
    "cosine_with_min_lr": _cosine_to_floor,
    "cosine_warmup_with_min_lr": _cosine_from_floor,
    "warmup_stable_decay": _stable_decay,
}


def factor_of(
    kind: str, warmup: int, steps: int, lr: float, options: Mapping[str, Any]
) -> Callable[[Any], jax.Array]:
    """The function of the step for an ``lr_scheduler_type`` and its ``lr_scheduler_kwargs``."""
    advice = "pass scheduler= with the schedule itself"
    if kind not in _KINDS:
        raise ValueError(f"lr_scheduler_type={kind!r} is none of {listing(_KINDS)}; {advice}")
    try:
        inspect.signature(_KINDS[kind]).bind(None, **options)
    except TypeError as error:
        raise ValueError(f"lr_scheduler_kwargs do not fit {kind!r}: {error}; {advice}") from error
    return lambda step: _KINDS[kind](_Run(jnp.asarray(step, float), warmup, steps, lr), **options)


def is_checkpoint(path: Path) -> bool:
    return (path / "optimizer.pt").is_file()


def read(folder: Path) -> Checkpoint:
    needed = ("training_args.bin", "trainer_state.json", "scheduler.pt")
    if missing := [name for name in needed if not (folder / name).is_file()]:
        raise ValueError(
            f"{folder} has optimizer.pt but lacks the Trainer's {listing(missing)}; "
            "pass the files of the model, the optimizer and the scheduler one by one"
        )
    arguments = getattr(files.read(folder / "training_args.bin")[0], "__dict__", {})
    if missing := [
        x for x in ("optim", "lr_scheduler_type", "max_grad_norm") if x not in arguments
    ]:
        raise ValueError(f"{folder / 'training_args.bin'} lacks {listing(missing)}")
    kind = _text(arguments["optim"])
    if kind not in _OPTIMIZERS:
        raise ValueError(f"the Trainer's optim={kind!r} is none of {listing(_OPTIMIZERS)}")
    if others := [f"{k}={arguments[k]}" for k, x in _NOT_IN_TX.items() if arguments.get(k, x) != x]:
        warnings.warn(
            f"the Trainer had {listing(others)}, which your loss or your loop must do too",
            stacklevel=4,
        )
    optimizer = files.load(folder / "optimizer.pt")
    state = files.read_json(folder / needed[1])
    for group in optimizer.get("param_groups", ()) if kind.startswith("adamw") else ():
        if "amsgrad" in group:
            group.setdefault("decoupled_weight_decay", True)  # older versions do not save it
    scheduler = files.read(folder / "scheduler.pt")[0]
    follows_metric = "patience" in scheduler
    return Checkpoint(
        [optimizer],
        partial(_schedulers, scheduler, arguments, state.get("max_steps", 0)),
        step=state.get("global_step"),
        scheduler_step=None if follows_metric else scheduler.get("last_epoch"),
        max_norm=norm if (norm := arguments["max_grad_norm"]) and norm > 0 else None,
        orders=partial(_orders, folder),
        respelled=partial(_respelled, folder),
    )


def as_in_module(source: Any, weights: Mapping[str, Any]) -> dict[str, Any] | None:
    """The weights of a Trainer's folder under the names of the live model, if those differ."""
    if not (isinstance(source, Path) and is_checkpoint(source)):
        return None
    names = _module_names(_skeleton_if_installed(source), weights)
    renamed = {names[name]: tensor for name, tensor in weights.items()}
    return None if list(renamed) == list(weights) else renamed


def _respelled(folder: Path, names: list[str], saved: Collection[str]) -> list[str]:
    """The names under which the live model's parameters ``names`` are among ``saved``."""
    if set(names) <= set(saved) or (model := _skeleton_if_installed(folder)) is None:
        return names
    # Of the names of a tied weight, a file has only one.
    tensors = {name: id(x) for name, x in model.named_parameters(remove_duplicate=False)}
    spelled = {tensors.get(own, own): name for name, own in _module_names(model, saved).items()}
    return [name if name in saved else spelled.get(tensors.get(name, name), name) for name in names]


def _module_names(model: Any, saved: Collection[str]) -> dict[str, str]:
    """The model's name for each saved one. Transformers 5 saves a weight as it was loaded."""
    if model is None or not importlib.util.find_spec("transformers.conversion_mapping"):
        return {name: name for name in saved}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = [x for x in get_model_conversion_mapping(model) if isinstance(x, WeightRenaming)]
    own = model.state_dict()
    prefix = model.base_model_prefix
    return {x: x if x in own else rename_source_key(x, rules, [], prefix, own)[0] for x in saved}


def _skeleton_if_installed(folder: Path) -> Any:
    return _skeleton(folder) if importlib.util.find_spec("transformers") else None


def _text(choice: Any) -> str:
    return str(getattr(choice, "value", choice)).lower()


def _schedulers(
    state: dict[str, Any], arguments: Mapping[str, Any], steps: int
) -> list[dict[str, Any]]:
    """The saved ``LambdaLR``, with the function that the Trainer's arguments describe."""
    if "lr_lambdas" not in state:
        return [state]
    warmup = arguments.get("warmup_steps") or arguments.get("warmup_ratio") or 0
    is_share = warmup < 1 or not arguments.get("warmup_steps")
    factor = factor_of(
        _text(arguments["lr_scheduler_type"]),
        math.ceil(warmup * steps) if is_share else int(warmup),
        steps,
        arguments["learning_rate"],
        arguments.get("lr_scheduler_kwargs") or {},
    )
    return [state | {"lr_lambdas": [factor] * len(state["lr_lambdas"]), "class": "LambdaLR"}]


def _orders(folder: Path, model: Any) -> list[list[str]]:
    """The Trainer puts the weights that decay first."""
    model = model if hasattr(model, "named_parameters") else _skeleton(folder)
    if model is None:
        return []
    import torch

    names = [name for name, _ in model.named_parameters()]
    norms = tuple(
        f"{name}." for name, x in model.named_modules() if isinstance(x, torch.nn.LayerNorm)
    )
    return [sorted(names, key=lambda x: x.startswith(norms) or bool(_WITHOUT_DECAY.search(x)))]


def _skeleton(folder: Path) -> Any:
    """The model without its weights. It alone knows their order, since safetensors sorts them."""
    if not (folder / "config.json").is_file():
        return None
    config = _without_code(files.read_json(folder / "config.json"))
    try:
        import torch
        import transformers
    except ImportError as error:
        raise ImportError(
            f"only the model's class tells the order of the parameters in {folder}/optimizer.pt: "
            "pip install transformers, or pass names="
        ) from error
    kind: Any = getattr(transformers, str((config.get("architectures") or [""])[0]), None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        return None
    with torch.device("meta"):
        return kind(kind.config_class.from_dict(config | {"attn_implementation": "eager"}))


def _without_code(config: Any) -> Any:
    """Leave out the entries with which a configuration can have code fetched from a hub."""
    if not isinstance(config, dict):
        return config
    fetches = re.compile(r"^_|_implementation$|^auto_map$|kernels|^backbone$|pretrained|quantiz")
    return {key: _without_code(x) for key, x in config.items() if not fetches.search(key)}
