"""``torch.optim`` as Optax transformations, and the way from a PyTorch run to JAX and back."""

# ruff: noqa: F401

from optim_jax.pytorch.clipping import clip_grad_norm
from optim_jax.pytorch.conversion.tensors import load
from optim_jax.pytorch.groups import param_groups
from optim_jax.pytorch.lbfgs import LBFGS
from optim_jax.pytorch.optimizers import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RMSprop
from optim_jax.pytorch.transfer import from_torch, to_torch

__all__ = sorted(name for name, value in globals().items() if callable(value))
