"""Torch's optimizers and training stack as pure JAX and Optax."""

from optim_jax import pytorch
from optim_jax.lbfgs.minimize import minimize
from optim_jax.lbfgs.status import LBFGSStatus
from optim_jax.lbfgs.transformation import lbfgs
from optim_jax.optimizers.adadelta import adadelta
from optim_jax.optimizers.adagrad import adagrad
from optim_jax.optimizers.adam import adam
from optim_jax.optimizers.adamax import adamax
from optim_jax.optimizers.msgd import msgd
from optim_jax.optimizers.rmsprop import rmsprop
from optim_jax.optimizers.sgd import sgd
from optim_jax.optimizers.states import clear_history, eval_params
from optim_jax.registry import make_optimizer
from optim_jax.transforms.clipping import clip_by_global_norm
from optim_jax.transforms.noise import add_gradient_noise
from optim_jax.transforms.penalties import add_l1, add_l2

__all__ = [
    "LBFGSStatus",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "add_gradient_noise",
    "add_l1",
    "add_l2",
    "clear_history",
    "clip_by_global_norm",
    "eval_params",
    "lbfgs",
    "make_optimizer",
    "minimize",
    "msgd",
    "pytorch",
    "rmsprop",
    "sgd",
]
