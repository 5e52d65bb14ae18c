"""Ready-made hooks, for ``Engine(..., hooks=[...])``."""

from optim_jax.training.hooks.checkpoint import Checkpoint, load_params
from optim_jax.training.hooks.logs import JsonLines, TensorBoard
from optim_jax.training.hooks.progress import Progress
from optim_jax.training.hooks.selection import EarlyStopping, KeepBest

__all__ = [
    "Checkpoint",
    "EarlyStopping",
    "JsonLines",
    "KeepBest",
    "Progress",
    "TensorBoard",
    "load_params",
]
