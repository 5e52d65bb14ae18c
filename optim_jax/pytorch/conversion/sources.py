"""Telling apart the things that a model, an optimizer or a scheduler can be given as."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from optim_jax._files import local_path
from optim_jax._patterns import listing
from optim_jax.pytorch.conversion import files, trainer
from optim_jax.pytorch.conversion.files import Checkpoint


def opened(source: Any) -> Any:
    """What a file holds. A folder stays a path, and anything else as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = local_path(source)
    if path.is_dir():
        return path
    return files.load(path)


def weights_of(model: Any) -> Mapping[str, Any]:
    """The ``state_dict`` of a model that is :func:`opened`."""
    if isinstance(model, os.PathLike):
        model = files.load(model)
    if files.is_checkpoint(model):
        model = files.weights(model)
    weights = _state_dict("model", model)
    for name, value in weights.items():
        extra = isinstance(name, str) and name.endswith("_extra_state")
        if not extra and not (isinstance(name, str) and hasattr(value, "shape")):
            raise ValueError(
                f"model must map names to tensors, but {name!r} is a {type(value).__name__}. If "
                "this is a whole checkpoint, pass the model's entry, as in load(path)['model']"
            )
    return weights


def modules_of(model: Any) -> dict[str, Any]:
    """The modules of a live model by their names. Any other has none."""
    return dict(model.named_modules(remove_duplicate=False)) if hasattr(model, "modules") else {}


def config_of(model: Any) -> Mapping[str, Any]:
    """Hugging Face's configuration of a live model, or that beside the file of its weights."""
    if isinstance(model, str | os.PathLike):
        path = local_path(model)
        if not path.is_dir() and not path.name.startswith(("model.", "pytorch_model.")):
            return {}
        file = (path if path.is_dir() else path.parent) / "config.json"
        config = files.read_json(file) if file.is_file() else {}
    else:
        configs = (getattr(module, "config", None) for module in modules_of(model).values())
        config = next((vars(x) for x in configs if hasattr(x, "model_type")), {})
        return {key: getattr(x, "__dict__", x) for key, x in config.items()}
    return config if "model_type" in config else {}


def checkpoint_of(model: Any, optimizer: Any) -> Checkpoint:
    """The run of ``optimizer``, or without one of a ``model`` that is a whole checkpoint."""
    source = model if optimizer is None else opened(optimizer)
    if files.is_checkpoint(source):
        return files.read_lightning(source)
    if isinstance(source, os.PathLike) and trainer.is_checkpoint(local_path(source)):
        return trainer.read(local_path(source))
    if optimizer is None:
        return Checkpoint()
    if isinstance(source, os.PathLike):
        raise ValueError(f"{source} has no optimizer.pt")
    return Checkpoint([unwrapped(opened(x), "optimizer") for x in as_list(source)])


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def unwrapped(live: Any, attribute: str) -> Any:
    """The object inside the wrappers that Accelerate and Lightning put around it."""
    is_wrapper = type(live).__module__.startswith(
        ("accelerate.", "lightning.", "pytorch_lightning.")
    )
    return getattr(live, attribute, live) if is_wrapper else live


def saved_optimizers(optimizers: Sequence[Any]) -> list[Mapping[str, Any]]:
    """The ``state_dict`` of each."""
    result = [_state_dict("optimizer", optimizer) for optimizer in optimizers]
    for saved in result:
        if not {"state", "param_groups"} <= saved.keys():
            raise ValueError(
                f"optimizer must have state and param_groups, but has {listing(map(str, saved))}"
            )
    return result


def merged(optimizers: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """One ``state_dict`` with the groups of all. Of several, each key gets its owner's index."""
    if len(optimizers) == 1:
        return optimizers[0]
    state = {(i, key): x for i, own in enumerate(optimizers) for key, x in own["state"].items()}
    groups = [
        {**group, "params": [(i, key) for key in group["params"]]}
        for i, own in enumerate(optimizers)
        for group in own["param_groups"]
    ]
    return {"state": state, "param_groups": groups}


def separated(whole: dict[str, Any], optimizers: Sequence[Mapping[str, Any]]) -> list[Any]:
    """Undo :func:`merged` on a ``state_dict`` with the same groups."""
    if len(optimizers) == 1:
        return [whole]
    return [
        {
            "state": {key: x for (owner, key), x in whole["state"].items() if owner == i},
            "param_groups": [
                whole["param_groups"][index] | {"params": list(group["params"])}
                for index, group in zip(indices, own["param_groups"], strict=True)
            ],
        }
        for i, (own, indices) in enumerate(zip(optimizers, group_indices(optimizers), strict=True))
    ]


def group_indices(optimizers: Sequence[Mapping[str, Any]]) -> list[range]:
    """Where each optimizer's groups lie among those that are :func:`merged`."""
    ends = itertools.accumulate((len(own["param_groups"]) for own in optimizers), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _state_dict(argument: str, source: Any) -> Mapping[str, Any]:
    if hasattr(source, "state_dict") and not isinstance(source, Mapping):
        source = source.state_dict()
    if not isinstance(source, Mapping):
        raise ValueError(f"{argument} must be or have a state_dict, got {type(source).__name__}")
    return source
