"""Finding the PyTorch-style optimizers inside any chain or wrapper, with their settings."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optim_jax._trees import PyTree, find
from optim_jax.pytorch.conversion.tensors import plain
from optim_jax.pytorch.lr_scheduler.base import Scheduler
from optim_jax.pytorch.settings import is_scheduled, listening, settings_at
from optim_jax.specs import OptimizerSpec, TorchState


class Located(NamedTuple):
    """One optimizer as it stands before its next step.

    Its ``params`` have holes for others'. ``epoch`` is where its scheduler stands.
    """

    spec: OptimizerSpec
    torch: TorchState
    settings: dict[str, Any]
    scheduled: bool
    epoch: float
    state: Any
    params: PyTree

    @property
    def kind(self) -> str:
        return self.spec.build.__name__


def locate(
    tx: optax.GradientTransformation, state: optax.OptState, params: PyTree
) -> list[Located]:
    """Find every optimizer in ``tx``. Each one's ``state`` is the very object inside ``state``."""
    with listening() as heard, jax.disable_jit():
        if find(state, lambda node: hasattr(node, "hyperparams")):
            # inject_hyperparams builds its optimizer anew in each update, from private schedules.
            whole, zeros, loss = state, optax.tree.zeros_like(params), jnp.zeros([], float)
            extra = {"value": loss, "grad": zeros, "value_fn": lambda *_, **__: loss}
            optax.with_extra_args_support(tx).update(zeros, state, params, **extra)
        else:
            whole = tx.init(params)
    if not heard:
        raise ValueError("tx has no optimizer from optim_jax.pytorch, such as pytorch.Adam")
    nodes, shape = jax.tree.flatten(whole, is_leaf=lambda x: any(x is one.state for one in heard))
    parts = dict(zip(map(id, nodes), shape.flatten_up_to(state), strict=True))  # type: ignore[attr-defined]
    found = []
    for spec, settings, announced, own_params in heard:
        if (own := parts.get(id(announced))) is None or spec.torch is None:
            raise ValueError(
                f"a wrapper in tx rebuilds the state of {spec.name}, so it cannot be located; "
                "convert the state of the optimizer without that wrapper"
            )
        now, lr = plain(settings_at(settings, own.count)), settings["lr"]
        if now.get("max_eval", 0) is None:  # PyTorch saves the value, not the default
            now["max_eval"] = now["max_iter"] * 5 // 4
        epoch = (lr.epoch(own.count) if isinstance(lr, Scheduler) else own.count).item()
        found.append(Located(spec, spec.torch, now, is_scheduled(settings), epoch, own, own_params))
    return found
