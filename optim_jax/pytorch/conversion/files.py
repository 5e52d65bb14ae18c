"""Reading PyTorch's files and safetensors. Nothing that a file names is ever called."""

import contextlib
import json
import os
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from optim_jax._files import local_path
from optim_jax._patterns import listing
from optim_jax.pytorch.conversion import lightning, stand_ins

# In the order in which Hugging Face's own loader looks for them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
)


def load(path: str | os.PathLike[str]) -> Any:
    """Read saved tensors onto the CPU, without running any code in the file.

    A ``.safetensors`` file gives NumPy arrays, and needs no PyTorch. Any other file is read by
    ``torch.load`` with ``weights_only=True``, which needs the ``torch`` extra. It may hold only
    tensors, numbers (NumPy's too), strings and containers of them. Only a Lightning checkpoint may
    hold other objects, as among its hyperparameters, and those become inert stand-ins.

    Args:
        path: The file, the ``.index.json`` of a sharded one, or a model's folder.

    Returns:
        Whatever was saved. For a folder, that is the model's weights.
    """
    content, objects = read(local_path(path))
    if not lightning.is_checkpoint(content):
        _refuse_objects(local_path(path), objects)
    return content


def read(path: Path) -> tuple[Any, list[str]]:
    """As :func:`load`, with inert stand-ins for Python objects, and the names of their classes."""
    if path.is_dir():
        return read(_weights_in(path))
    if path.name.lower().endswith(".index.json"):
        return _shards(path), []
    if path.suffix.lower() == ".safetensors":
        return _safetensors(path), []
    return _pickled(path)


def _refuse_objects(path: Path, objects: list[str]) -> None:
    if objects:
        raise ValueError(
            f"{path} holds Python objects that only running its code could rebuild "
            f"({listing(objects)}); save model.state_dict() and optimizer.state_dict() without them"
        )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} is damaged: it holds no JSON object")
    return content


def _weights_in(folder: Path) -> Path:
    for pattern in _WEIGHTS:
        if len(found := sorted(folder.glob(pattern))) == 1:
            return found[0]
    choices = found or sorted(folder.glob("checkpoint-*")) or sorted(folder.glob("*.ckpt"))
    advice = f"; pass one of {listing(x.name for x in choices)} in it" if choices else ""
    raise ValueError(f"{folder} has no model.safetensors, pytorch_model.bin or index{advice}")


def _shards(index: Path) -> dict[str, Any]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
        raise ValueError(f"{index} is damaged: it has no weight_map from tensors to files")
    shards = {}
    for name in dict.fromkeys(places.values()):
        if Path(name).name != name or not name.endswith((".safetensors", ".bin")):
            raise ValueError(f"{index} lists {name!r}, which is not a shard in its folder")
        if not (index.parent / name).is_file():
            raise ValueError(f"{index} lists the shard {name}, which is missing")
        shards[name] = load(index.parent / name)
    if missing := [f"{x} in {name}" for x, name in places.items() if x not in shards[name]]:
        raise ValueError(f"{index} lists tensors that its shards lack: {listing(missing)}")
    return {tensor: shards[name][tensor] for tensor, name in places.items()}


def _safetensors(path: Path) -> dict[str, np.ndarray]:
    path.open("rb").close()  # for the usual error if it cannot be read
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return {name: _tensor(path, file, name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is no safetensors file: {error}") from error


def _tensor(path: Path, file: Any, name: str) -> np.ndarray:
    try:
        return file.get_tensor(name)
    except (AttributeError, TypeError) as error:
        dtype = file.get_slice(name).get_dtype()
        raise ValueError(f"{name} in {path} has the dtype {dtype}, which NumPy lacks") from error


def _pickled(path: Path) -> tuple[Any, list[str]]:
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"reading {path} needs PyTorch: pip install '.[torch]'") from error
    with path.open("rb") as file:
        safe: dict[str, Any] = {}
        with contextlib.suppress(Exception):  # an old or damaged file, which torch.load will judge
            names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
            safe = stand_ins.for_classes(names, path)
        objects = [name for name in safe if name not in stand_ins.NUMPY]
        try:
            with torch.serialization.safe_globals([(x, name) for name, x in safe.items()]):
                return torch.load(file, map_location="cpu", weights_only=True), objects
        except MemoryError:
            raise
        except Exception as error:  # damage surfaces as almost any type
            _refuse_objects(path, objects)
            cause = "was not written by torch.save"
            if isinstance(error, pickle.UnpicklingError):
                cause = "holds Python objects that only running its code could rebuild"
            raise ValueError(f"{path} is damaged, or {cause}") from error
