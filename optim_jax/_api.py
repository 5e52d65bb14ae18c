"""Where each public name of ``optim_jax`` is defined. The package loads this on first use."""

# ruff: noqa: F401

from optim_jax import hooks, layers, metrics, pytorch
from optim_jax._padding import Padding
from optim_jax._tuning import tune_for_cpu
from optim_jax.comparison.compare import compare
from optim_jax.comparison.results import Comparison
from optim_jax.distributed.methods import diloco, downpour, eamsgd, elastic, on_server, on_workers
from optim_jax.distributed.processes import connect
from optim_jax.distributed.workers import over_workers
from optim_jax.engine.engine import Engine
from optim_jax.engine.evaluator import Evaluator
from optim_jax.engine.run import Order, Run
from optim_jax.errors import CheckpointError, InputError
from optim_jax.optimizers.adadelta import adadelta
from optim_jax.optimizers.adagrad import adagrad
from optim_jax.optimizers.adam import adam
from optim_jax.optimizers.adamax import adamax
from optim_jax.optimizers.adamw import adamw
from optim_jax.optimizers.matrix.layouts import describe_matrices
from optim_jax.optimizers.matrix.muon import muon
from optim_jax.optimizers.matrix.normuon import normuon
from optim_jax.optimizers.matrix.soap import soap
from optim_jax.optimizers.msgd import msgd
from optim_jax.optimizers.rmsprop import rmsprop
from optim_jax.optimizers.rounding import round_stochastically
from optim_jax.optimizers.sgd import sgd
from optim_jax.optimizers.states import clear_history, eval_params
from optim_jax.parameter_server.driver import RayRun
from optim_jax.parameter_server.train import train_on_ray
from optim_jax.quasi_newton.bfgs import bfgs, ssbroyden
from optim_jax.quasi_newton.fitting.curve_fit import curve_fit
from optim_jax.quasi_newton.fitting.least_squares import least_squares
from optim_jax.quasi_newton.lbfgs import lbfgs
from optim_jax.quasi_newton.minimize import minimize
from optim_jax.quasi_newton.state import LBFGSStatus
from optim_jax.registry import make_optimizer
from optim_jax.step.averaging import EMA, SWA
from optim_jax.step.events import Replace, Trace
from optim_jax.step.guard import NonFiniteError
from optim_jax.step.mixed_precision import LossScale
from optim_jax.step.state import TrainState
from optim_jax.step.train_step import TrainStep, make_train_step
from optim_jax.transforms.clipping import clip_by_global_norm
from optim_jax.transforms.noise import add_gradient_noise
from optim_jax.transforms.penalties import add_l1, add_l2
