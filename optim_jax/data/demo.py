"""Real text that needs no download: docstrings of Python's standard library, by package."""

import ast
import re
import sysconfig
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from optim_jax.data.examples import Example
from optim_jax.errors import InputError

PACKAGES = (
    "asyncio",
    "collections",
    "concurrent",
    "email",
    "http",
    "importlib",
    "logging",
    "multiprocessing",
    "tkinter",
    "unittest",
    "urllib",
    "xml",
    "xmlrpc",
)
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def standard_library() -> list[Example]:
    """Each distinct paragraph of prose, labelled with the one package in which it occurs."""
    root = Path(sysconfig.get_path("stdlib"))
    packages: dict[str, set[str]] = defaultdict(set)
    for package in PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            if not {"test", "tests"} & set(path.relative_to(root).parts):
                for paragraph in _paragraphs(path):
                    packages[paragraph].add(package)
    examples = [Example(text, tuple(found)) for text, found in packages.items() if len(found) == 1]
    if len(examples) < 100:
        raise InputError(f"the standard library's sources are not in {root}; give --train FILE")
    return examples


def _paragraphs(path: Path) -> Iterator[str]:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED):
            for paragraph in re.split(r"\n\s*\n", ast.get_docstring(node) or ""):
                words = paragraph.split()
                if 6 <= len(words) <= 100 and ">>>" not in words:
                    yield " ".join(words)
