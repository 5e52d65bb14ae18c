"""Optimizers by name, for configuration files and the command line."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import optax

from optim_jax import pytorch
from optim_jax.errors import OptionError
from optim_jax.lbfgs.transformation import lbfgs
from optim_jax.optimizers.adadelta import adadelta
from optim_jax.optimizers.adagrad import adagrad
from optim_jax.optimizers.adam import adam
from optim_jax.optimizers.adamax import adamax
from optim_jax.optimizers.msgd import msgd
from optim_jax.optimizers.rmsprop import rmsprop
from optim_jax.optimizers.sgd import sgd

OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "sgd": sgd,
    "msgd": msgd,
    "rmsprop": rmsprop,
    "adam": adam,
    "adamax": adamax,
    "adagrad": adagrad,
    "adadelta": adadelta,
    "lbfgs": lbfgs,
    "pytorch.SGD": pytorch.SGD,
    "pytorch.Adam": pytorch.Adam,
    "pytorch.AdamW": pytorch.AdamW,
    "pytorch.Adamax": pytorch.Adamax,
    "pytorch.Adagrad": pytorch.Adagrad,
    "pytorch.Adadelta": pytorch.Adadelta,
    "pytorch.RMSprop": pytorch.RMSprop,
    "pytorch.LBFGS": pytorch.LBFGS,
}


def make_optimizer(settings: Mapping[str, Any]) -> optax.GradientTransformation:
    """Build the optimizer that ``settings["name"]`` names, with the other entries as arguments.

    >>> tx = make_optimizer({"name": "adadelta", "rho": 0.95})
    >>> make_optimizer({"name": "adadelta", "b1": 0.9})
    Traceback (most recent call last):
    optim_jax.errors.OptionError: adadelta has no setting 'b1'; it has learning_rate, rho, eps
    """
    arguments = dict(settings)
    given = arguments.pop("name", None)
    name = next((known for known in OPTIMIZERS if known.lower() == str(given).lower()), None)
    if name is None:
        raise OptionError(f"name must be one of {', '.join(OPTIMIZERS)}, got {given!r}")
    parameters = inspect.signature(OPTIMIZERS[name]).parameters
    for key in arguments:
        if key not in parameters:
            raise OptionError(f"{name} has no setting {key!r}; it has {', '.join(parameters)}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise OptionError(f"{name} needs the setting {key!r}")
    return OPTIMIZERS[name](**arguments)
