"""``torch.optim`` as Optax transformations, and the way from a PyTorch run to JAX and back."""

# ruff: noqa: F401

from optim_jax.pytorch import lr_scheduler
from optim_jax.pytorch.adafactor import Adafactor
from optim_jax.pytorch.adam_variants import NAdam, RAdam, SparseAdam
from optim_jax.pytorch.asgd import ASGD
from optim_jax.pytorch.clipping import clip_grad_norm
from optim_jax.pytorch.conversion.files import load
from optim_jax.pytorch.groups import param_groups
from optim_jax.pytorch.layout import after_flatten, before_unflatten, conv_transpose
from optim_jax.pytorch.lbfgs import LBFGS
from optim_jax.pytorch.modules.forward import Forward
from optim_jax.pytorch.modules.output import Output
from optim_jax.pytorch.modules.run import ImportedModel
from optim_jax.pytorch.muon import Muon
from optim_jax.pytorch.operations.registry import register_op
from optim_jax.pytorch.optimizers import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RMSprop
from optim_jax.pytorch.rprop import Rprop
from optim_jax.pytorch.transfer import from_torch, to_torch

__all__ = sorted(["lr_scheduler", *(name for name, x in globals().items() if callable(x))])
