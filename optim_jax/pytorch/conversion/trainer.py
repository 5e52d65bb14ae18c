"""The checkpoint folder of Hugging Face's Trainer."""

import importlib.util
import math
import re
import warnings
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from optim_jax._patterns import listing
from optim_jax.pytorch.conversion import files
from optim_jax.pytorch.conversion.checkpoint import Checkpoint
from optim_jax.pytorch.conversion.warmups import factor_of

_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
# Arguments that belong to the loss or to the loop, with the value at which they do nothing.
_NOT_IN_TX = {
    "gradient_accumulation_steps": 1,
    "label_smoothing_factor": 0,
    "neftune_noise_alpha": None,
}
_WITHOUT_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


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
    if (kind := _text(arguments["optim"])) not in _OPTIMIZERS:
        raise ValueError(f"the Trainer's optim={kind!r} is none of {listing(_OPTIMIZERS)}")
    if others := [f"{k}={arguments[k]}" for k, x in _NOT_IN_TX.items() if arguments.get(k, x) != x]:
        warnings.warn(
            f"the Trainer had {listing(others)}, which your loss or your loop must do too",
            stacklevel=4,
        )
    optimizer, state = files.load(folder / "optimizer.pt"), files.read_json(folder / needed[1])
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
