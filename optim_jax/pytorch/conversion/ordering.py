"""Finding which parameter each of an optimizer's numbered entries is."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from optim_jax._patterns import listing
from optim_jax.pytorch.conversion.checkpoint import Checkpoint
from optim_jax.pytorch.conversion.naming import bare

Shape = tuple[int, ...]


def parameter_names(
    model: Any,
    checkpoint: Checkpoint,
    saved: Mapping[str, Any],
    shapes: Mapping[str, Shape],
    frozen: Collection[str],
) -> Sequence[str]:
    """The names of the parameters of ``saved``, in its order, as far as anything tells them.

    ``shapes`` has the model's parameters, in the order of its ``state_dict``.
    """
    groups = saved["param_groups"]
    if names := _of_live_objects(model, checkpoint.optimizers):
        return names
    if all("param_names" in group for group in groups):
        return checkpoint.respelled([x for group in groups for x in group["param_names"]], shapes)

    wanted = [_shape(saved["state"].get(key, {})) for group in groups for key in group["params"]]
    counts = Counter(shapes.values())
    if all(shape is not None and counts[shape] == 1 for shape in wanted):
        return [next(name for name in shapes if shapes[name] == shape) for shape in wanted]
    if len(groups) == 1 and len(wanted) == len(shapes) and not saved["state"]:
        return list(shapes)  # in any order, they have the same settings and no history

    def fitting(order: Sequence[str]) -> Sequence[str] | None:
        for names in order, [name for name in order if name not in frozen]:
            pairs = zip(wanted, map(shapes.get, names), strict=False)
            if len(names) == len(wanted) and all(
                x in (None, y) and y is not None for x, y in pairs
            ):
                return names
        return None

    spelled = {bare(name): name for name in shapes}
    for order in checkpoint.orders(model) if len(groups) == 2 else ():
        names = checkpoint.respelled(order, shapes)
        if found := fitting([spelled.get(bare(name), name) for name in names]):
            return found
    if checkpoint.keeps_order and len(groups) == 1 and (found := fitting(list(shapes))):
        alike = (name for name in found if counts[shapes[name]] > 1)
        warnings.warn(
            "the checkpoint does not name the optimizer's parameters. Their shapes fit the order "
            f"of parameters(), which is taken, but cannot tell apart {listing(alike)}. "
            "Pass names= to be sure",
            stacklevel=4,
        )
        return found
    raise ValueError(
        "the optimizer's state_dict numbers its parameters and does not name them. Pass "
        "the live model and optimizer, or names= with their names in the optimizer's "
        "order: for model.parameters(), [name for name, _ in model.named_parameters()]"
    )


def _of_live_objects(model: Any, optimizers: Sequence[Any]) -> list[str]:
    if not (hasattr(model, "named_parameters") and all(hasattr(x, "step") for x in optimizers)):
        return []
    known = {id(tensor): name for name, tensor in model.named_parameters()}
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    found = [known.get(id(tensor), "") for group in groups for tensor in group["params"]]
    if not all(found):
        raise ValueError("the optimizer has parameters that are not the model's")
    return found


def _shape(state: Mapping[str, Any]) -> Shape | None:
    """A parameter's shape, from its arrays. Those of L-BFGS are for all parameters at once."""
    arrays = [tuple(x.shape) for x in state.values() if hasattr(x, "shape")]
    return np.broadcast_shapes(*arrays) if arrays and "n_iter" not in state else None
