"""Reading PyTorch's files, Lightning's and safetensors. Nothing that they name is ever called."""

import contextlib
import json
import os
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import safetensors

from optim_jax._files import local_path
from optim_jax._patterns import listing

# In the order in which Hugging Face's own loader looks for them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
)


class Checkpoint(NamedTuple):
    """The parts of a run. A plain optimizer fills only the first.

    Attributes:
        optimizers: Each a live optimizer or a ``state_dict``.
        schedulers: Gives the schedulers' states. It is called only if they are needed.
        step: The number of updates, with those that a loss scaler skipped.
        scheduler_step: How often the scheduler has stepped, if it does so with each true update.
        steps_per_epoch: The number of updates in an epoch.
        max_norm: The bound to which the gradients' norm is clipped.
        orders: From the live model or None, the orders in which the framework may have given its
            parameters to the optimizer.
        respelled: From names of parameters and the ``state_dict``, those names as it has them.
        keeps_order: Whether the ``state_dict`` lists the parameters as the module does, and an
            optimizer usually has them in that order.
    """

    optimizers: Sequence[Any] = ()
    schedulers: Callable[[], Sequence[Mapping[str, Any]]] = tuple
    step: int | None = None
    scheduler_step: int | None = None
    steps_per_epoch: int | None = None
    max_norm: float | None = None
    orders: Callable[[Any], list[list[str]]] = lambda model: []
    respelled: Callable[[list[str], Collection[str]], list[str]] = lambda names, saved: names
    keeps_order: bool = False


class Inert:
    """Stands for any object, and keeps its attributes. An enum's member has its ``value``."""

    def __new__(cls, *arguments: Any) -> "Inert":
        self = super().__new__(cls)
        if arguments and isinstance(arguments[-1], str):
            vars(self)["value"] = arguments[-1]
        return self

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _Dict:
    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()  # which can also take attributes


class _List:
    def __new__(cls, *_: Any) -> Any:
        return []


class _Dtype:
    """Stands for NumPy's dtype, which would trust all that the file says of its fields."""

    def __init__(self, code: str, *_: Any) -> None:
        self.str = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.str = state[1] + self.str


def _scalar(dtype: Any, data: bytes) -> Any:
    return np.frombuffer(data, np.dtype(str(dtype.str))).item()  # which refuses Python objects


NUMPY: dict[str, Any] = {
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
}
_FILLED_AS = {"APPEND": _List, "APPENDS": _List, "SETITEM": _Dict, "SETITEMS": _Dict}


def for_classes(names: Sequence[str], path: Path) -> dict[str, Any]:
    """The stand-in for each of the classes and functions ``names`` in a file of ``torch.save``."""
    known = dict(NUMPY)
    if set(names) - set(known):
        with zipfile.ZipFile(path) as archive:
            member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(member) as file:
                known = _containers(file) | known
    return {name: known.get(name, Inert) for name in names}


def _containers(file: IO[bytes]) -> dict[str, Any]:
    """The classes whose objects a pickle fills, which ``torch.load`` allows only for plain ones.

    This follows the pickle's stack, with the name of its class in the place of each object.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    found = {}
    for opcode, argument, _ in pickletools.genops(file):
        if opcode.name == "GLOBAL":
            stack.append(str(argument).replace(" ", "."))
        elif opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            stack.append(memo[argument])
        else:
            count = len(opcode.stack_before)
            if pickletools.markobject in opcode.stack_before:
                del stack[marks.pop() :]
                count = opcode.stack_before.index(pickletools.markobject)
            taken = [stack.pop() for _ in range(count)]
            if opcode.name in _FILLED_AS:
                found[taken[-1]] = _FILLED_AS[opcode.name]
            if opcode.stack_after:
                keeps = opcode.name in (*_FILLED_AS, "REDUCE", "NEWOBJ", "BUILD")
                stack.append(taken[-1] if keeps else None)
    return found


def is_checkpoint(content: Any) -> bool:
    signs = ("pytorch-lightning_version", "optimizer_states")
    return (
        isinstance(content, Mapping)
        and "state_dict" in content
        and any(x in content for x in signs)
    )


def weights(content: Mapping[str, Any]) -> Any:
    """Those that training goes on from. ``WeightAveraging`` puts its average in ``state_dict``."""
    return content.get("current_model_state", content["state_dict"])


def read_lightning(content: Mapping[str, Any]) -> Checkpoint:
    optimizers = content.get("optimizer_states", ())
    return Checkpoint(
        optimizers,
        lambda: content.get("lr_schedulers", ()),
        step=content.get("global_step") if len(optimizers) == 1 else None,  # it counts them all
        steps_per_epoch=_steps_per_epoch(content),
        keeps_order=True,
    )


def _steps_per_epoch(content: Mapping[str, Any]) -> int | None:
    """It is known once an epoch has ended, under automatic optimization."""
    with contextlib.suppress(KeyError):
        loop = content["loops"]["fit_loop"]
        steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        total = steps["total"]["completed"]
        current = steps["current"]["completed"]
        if loop["epoch_loop.batch_progress"]["is_last_batch"]:
            return current or None
        # An epoch that max_steps cut short also counts as processed.
        earlier = loop["epoch_progress"]["current"]["started"] - 1
        if earlier > 0 and not (total - current) % earlier:
            return (total - current) // earlier or None
    return None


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
    if not is_checkpoint(content):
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
        found = sorted(folder.glob(pattern))
        if len(found) == 1:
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
            safe = for_classes(names, path)
        objects = [name for name in safe if name not in NUMPY]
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
