"""The values of ``--optimizer``, found without the second that it takes to import JAX.

They are read from the decorators in the optimizers' source, which are their one record. A test
holds them to the registry.
"""

import ast
import functools
from pathlib import Path
from typing import NamedTuple

from optim_jax.errors import OptionError

# The methods for many workers that have a name of their own, with the rule that the workers run.
METHODS = {"downpour": "sgd", "eamsgd": "msgd", "diloco": "pytorch.AdamW"}
_PREFIXES = {"optimizer": "", "torch_optimizer": "pytorch."}


class Rule(NamedTuple):
    """An optimizer's name in the registry, its names here, and whether it runs on a server."""

    name: str
    command_names: list[str]
    is_served: bool


@functools.cache
def rules() -> list[Rule]:
    """Every optimizer, in the registry's order."""
    found: list[Rule] = []
    package = Path(__file__).parents[1]
    for path in (
        x for part in ("optimizers", "lbfgs", "pytorch") for x in package.glob(f"{part}/*.py")
    ):
        source = path.read_text("utf-8")
        if any(f"\n@{decorator}(" in source for decorator in _PREFIXES):
            functions = (x for x in ast.parse(source).body if isinstance(x, ast.FunctionDef))
            found += filter(None, map(_rule, functions))
    return sorted(found, key=lambda rule: ("." in rule.name, len(rule.name), rule.name))


def command_names() -> dict[str, str]:
    """Every value of ``--optimizer`` in lower case, with its rule's name in the registry."""
    own = {name.lower(): rule.name for rule in rules() for name in rule.command_names}
    return own | {f"{x.name}single": x.name for x in rules() if x.is_served} | METHODS


def known_name(name: str) -> str:
    """Return a value of ``--optimizer`` in lower case, or refuse it."""
    if name.lower() not in (known := command_names()):
        raise OptionError(f"--optimizer {name!r} is unknown; there are {', '.join(sorted(known))}")
    return name.lower()


def _rule(function: ast.FunctionDef) -> Rule | None:
    for call in (x for x in function.decorator_list if isinstance(x, ast.Call)):
        if (prefix := _PREFIXES.get(ast.unparse(call.func))) is not None:
            wanted = (x for x in call.keywords if x.arg in ("command_names", "adaptive"))
            fields = {x.arg: ast.literal_eval(x.value) for x in wanted}
            name = prefix + function.name
            is_served = fields.get("adaptive", False) and not prefix
            return Rule(name, fields.get("command_names", [name]), is_served)
    return None
