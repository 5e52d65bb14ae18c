"""Lightning's ``.ckpt``."""

import contextlib
from collections.abc import Mapping
from typing import Any

from optim_jax.pytorch.conversion.checkpoint import Checkpoint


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


def read(content: Mapping[str, Any]) -> Checkpoint:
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
        total, current = steps["total"]["completed"], steps["current"]["completed"]
        if loop["epoch_loop.batch_progress"]["is_last_batch"]:
            return current or None
        # An epoch that max_steps cut short also counts as processed.
        earlier = loop["epoch_progress"]["current"]["started"] - 1
        if earlier > 0 and not (total - current) % earlier:
            return (total - current) // earlier or None
    return None
