"""``torch.optim`` as Optax transformations, and the way from a PyTorch run to JAX and back."""

from optim_jax.pytorch import lbfgs as _lbfgs
from optim_jax.pytorch._probe import discoverable as _discoverable
from optim_jax.pytorch._tensors import load
from optim_jax.pytorch.clipping import clip_grad_norm
from optim_jax.pytorch.groups import param_groups
from optim_jax.pytorch.optimizers import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RMSprop
from optim_jax.pytorch.transfer import from_torch, to_torch

LBFGS = _discoverable(_lbfgs.LBFGS)
LBFGS.__module__ = __name__  # where pickle looks for it

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "RMSprop",
    "clip_grad_norm",
    "from_torch",
    "load",
    "param_groups",
    "to_torch",
]
