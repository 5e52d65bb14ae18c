"""Ready-made hooks, for ``Engine(..., hooks=[...])``."""

from optim_jax.checkpoint.loading import load_model, load_params
from optim_jax.hooks.checkpoint import Checkpoint
from optim_jax.hooks.monitors import EarlyStopping, KeepBest, ReduceLROnPlateau
from optim_jax.hooks.reports import JsonLines, Progress, TensorBoard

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
