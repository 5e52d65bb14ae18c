"""What ``torch.load`` builds in the place of the Python objects that a file names."""

import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np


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
