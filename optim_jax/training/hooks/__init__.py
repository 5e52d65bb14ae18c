"""Ready-made hooks, for ``Engine(..., hooks=[...])``."""

from optim_jax.training.hooks.checkpoint import Checkpoint
from optim_jax.training.hooks.logs import JsonLines, TensorBoard
from optim_jax.training.hooks.plateau import ReduceLROnPlateau
from optim_jax.training.hooks.progress import Progress
from optim_jax.training.hooks.selection import EarlyStopping, KeepBest
from optim_jax.training.loading import load_model, load_params

__all__ = [
    "Checkpoint",
    "EarlyStopping",
    "JsonLines",
    "KeepBest",
    "Progress",
    "ReduceLROnPlateau",
    "TensorBoard",
    "load_model",
    "load_params",
]
