"""Parameter groups, chosen by path."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from optim_jax._patterns import as_tuple, listing, matches, select
from optim_jax._trees import PyTree, is_masked, leaf_names, path_name
from optim_jax.specs import Transformation, largest_update_of


def param_groups(
    groups: Mapping[str | tuple[str, ...], optax.GradientTransformation],
    default: optax.GradientTransformation | None = None,
) -> optax.GradientTransformation:
    """Give each group of parameters its own optimizer.

    A key of ``groups`` is a shell-style pattern over paths such as ``blocks/0/kernel``, or a tuple
    of patterns. A module's path stands for everything below it. Each parameter joins the first
    group that matches it, or else ``default``. ``optax.set_to_zero()`` freezes a group.

    A pattern that matches nothing, a group that earlier ones leave empty, and a parameter without
    a group are errors.

    Args:
        groups: An optimizer for each pattern or tuple of patterns.
        default: The optimizer of the parameters that no pattern matches.

    >>> from optim_jax.pytorch import SGD
    >>> w = {"fc": {"kernel": 1.0, "bias": 1.0}}
    >>> tx = param_groups({"*/bias": SGD(lr=0.5)}, default=SGD(lr=0.25))
    >>> jax.tree.map(float, tx.update(w, tx.init(w), w)[0])
    {'fc': {'bias': -0.5, 'kernel': -0.25}}
    """
    if not isinstance(groups, Mapping):
        raise ValueError("groups must map patterns to optimizers, as in {'*/bias': SGD(lr=0.1)}")
    patterns = {f"group_{i}": as_tuple("groups", key) for i, key in enumerate(groups)}
    optimizers = dict(zip(patterns, groups.values(), strict=True))
    if default is not None:
        optimizers["default"] = default
    for tx in optimizers.values():
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise ValueError(f"each group needs an optimizer, such as SGD(lr=0.1), got {tx!r}")

    def label(name: str) -> str:
        found = (key for key, group in patterns.items() if any(matches(name, p) for p in group))
        return next(found, "default")

    def labels(params: optax.Params) -> PyTree:
        return jax.tree.map_with_path(lambda path, _: label(path_name(path)), params)

    whole = partition(optimizers, labels)

    def init(params: optax.Params) -> optax.OptState:
        # Frozen parameters are None, and a pattern may still name them.
        names = leaf_names(jax.tree.map(lambda _: 0, params, is_leaf=is_masked))
        for key, group in patterns.items():
            if all(label(name) != key for name in select("groups", group, names)):
                raise ValueError(f"earlier groups take every parameter of {listing(group)}")
        rest = [name for name in leaf_names(params) if label(name) == "default"]
        if rest and default is None:
            raise ValueError(f"no group has {listing(rest)}; add a pattern or a default")
        return whole.init(params)

    result = Transformation(init, whole.update)
    result.largest_update = whole.largest_update
    return result


def partition(
    optimizers: Mapping[str, optax.GradientTransformation], labels: Callable[[PyTree], PyTree]
) -> Transformation:
    """As ``optax.partition``, with a ``largest_update`` if each of the optimizers has one."""

    def largest_update(state: Any, gradient: jax.Array, weights: jax.Array) -> jax.Array:
        own = {key: part.inner_state for key, part in state.inner_states.items()}
        return sum(bound(own[key], gradient, weights) for key, bound in bounds.items() if bound)  # type: ignore[return-value]

    bounds = {key: largest_update_of(tx) for key, tx in optimizers.items()}
    result = Transformation(*optax.partition(optimizers, labels))
    result.largest_update = largest_update if all(bounds.values()) else None
    return result
