"""A pytree's structure, shapes and dtypes as JSON data, from which a template can be built."""

from collections import namedtuple
from typing import Any

import jax
import jax.numpy as jnp

from optim_jax._trees import PyTree

_SEQUENCES = {"list": list, "tuple": tuple}


def outline(tree: PyTree) -> Any:
    """Describe ``tree``. A class is not named, since loading a file imports nothing."""
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        return ["array", jnp.shape(tree), str(jnp.result_type(tree))]
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    keys = [path[0] for path, _ in children]
    values = [outline(child) for _, child in children]
    if keys and all(isinstance(key, jax.tree_util.GetAttrKey) for key in keys):
        return ["fields", [key.name for key in keys], values]
    if isinstance(tree, list | tuple):
        return ["list" if isinstance(tree, list) else "tuple", values]
    return ["dict", list(map(_dict_key, keys)), values]


def template(described: Any) -> PyTree:
    """Undo :func:`outline`, with named tuples and dicts in the place of other classes."""
    match described:
        case ["array", shape, dtype]:
            is_key = dtype.startswith("key<")
            return jax.ShapeDtypeStruct(tuple(shape), _key_dtype() if is_key else jnp.dtype(dtype))
        case ["fields", names, values]:
            fields: Any = namedtuple("Fields", names, rename=True)  # type: ignore[misc]
            return fields(*map(template, values))
        case ["dict", keys, values]:
            return dict(zip(keys, map(template, values), strict=True))
        case [kind, values]:
            return _SEQUENCES[kind](map(template, values))
    return None


def _dict_key(entry: Any) -> int | str:
    key = entry.key if isinstance(entry, jax.tree_util.DictKey) else None
    return key if type(key) in (int, str) else jax.tree_util.keystr((entry,), simple=True)  # type: ignore[return-value]


def _key_dtype() -> Any:
    return jax.eval_shape(jax.random.key, 0).dtype
