"""Fills the API reference with every public name when MkDocs builds the manual."""

import inspect
import operator
import re
from typing import Any

import griffe

import optim_jax

_MODULES = ("pytorch", "pytorch.lr_scheduler", "layers", "hooks", "metrics", "models", "text")


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Add an entry for each name in the public modules' ``__all__``."""
    if page.file.src_uri != "reference.md":
        return markdown
    modules = {f"optim_jax.{name}": operator.attrgetter(name)(optim_jax) for name in _MODULES}
    for title, module in ({"optim_jax": optim_jax} | modules).items():
        markdown += f"\n## {title}\n"
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                options = f"    options:\n      heading: {title}.{name}\n      toc_label: {name}"
                markdown += f"\n::: {value.__module__}.{name}\n{options}\n"
    return markdown


class AsMarkdown(griffe.Extension):
    """Rewrites the docstrings' cross-references, equations and examples as Markdown."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            text = re.sub(r":(?:func|class|meth):`", "`", obj.docstring.value)
            text = re.sub(r"::$", ":", re.sub(r"(?m)^::\n\n", "", text), flags=re.MULTILINE)
            obj.docstring.value = re.sub(r"(?ms)^(>>> .*)", r"```pycon\n\1\n```", text)
