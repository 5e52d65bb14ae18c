"""Optimizers by name, for configuration files and the command line."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

import optax

from optim_jax import optimizers, specs
from optim_jax.errors import OptionError

# Each optimizer records itself when its module is imported.
for _module in pkgutil.walk_packages(optimizers.__path__, f"{optimizers.__name__}."):
    importlib.import_module(_module.name)
importlib.import_module("optim_jax.pytorch")  # and with it both kinds of L-BFGS
importlib.import_module("optim_jax.quasi_newton.bfgs")
SPECS = {x: specs.SPECS[x] for x in sorted(specs.SPECS, key=lambda x: ("." in x, len(x), x))}
OPTIMIZERS = {name: spec.build for name, spec in SPECS.items()}


def make_optimizer(settings: Mapping[str, Any]) -> optax.GradientTransformation:
    """Build the optimizer that ``settings["name"]`` names, with the other entries as arguments.

    Args:
        settings: The optimizer's ``name``, in any letter case, and its arguments.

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
    parameters = SPECS[name].parameters
    for key in arguments:
        if key not in parameters:
            raise OptionError(f"{name} has no setting {key!r}; it has {', '.join(parameters)}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise OptionError(f"{name} needs the setting {key!r}")
    return OPTIMIZERS[name](**arguments)
