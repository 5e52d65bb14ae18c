"""The output of a model that names its results, as Hugging Face's do."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax

from optim_jax._patterns import listing


@jax.tree_util.register_pytree_with_keys_class
class Output(dict[str, Any]):
    """A dict and a pytree, whose entries are also attributes and can be read by position.

    A field that is None is an attribute, but no entry.

    Args:
        fields: The value of each field, in order.

    >>> output = Output({"loss": None, "logits": 1.5})
    >>> output.loss, output.logits, output["logits"], output[0], list(output)
    (None, 1.5, 1.5, 1.5, ['logits'])
    """

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__({name: value for name, value in fields.items() if value is not None})
        self._names = tuple(fields)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self and name not in self._names:
            raise AttributeError(f"the model's output has no {name}, but {listing(self)}")
        return self.get(name)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        names = tuple(dict.fromkeys([*self._names, *self]))
        return [(jax.tree_util.DictKey(name), self.get(name)) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Any]) -> "Output":
        return cls(dict(zip(names, values, strict=True)))
