"""The 27 nonlinear regression problems of NIST's Statistical Reference Datasets."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jax.numpy import arctan, cos, exp, pi, polyval, sin


def rational(degree):
    return lambda x, b: polyval(b[degree::-1], x) / (1 + x * polyval(b[:degree:-1], x))


def enso(x, b):
    waves = (12, b[1], b[2]), b[3:6], b[6:9]
    return b[0] + sum(c * cos(2 * pi * x / t) + s * sin(2 * pi * x / t) for t, c, s in waves)


def peaks(x, b):
    return b[0] * exp(-b[1] * x) + sum(
        h * exp(-((x - c) ** 2) / w**2) for h, c, w in (b[2:5], b[5:])
    )


def decays(x, b):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


MODELS = {
    "Bennett5": lambda x, b: b[0] * (b[1] + x) ** (-1 / b[2]),
    **dict.fromkeys(["BoxBOD", "Misra1a"], lambda x, b: b[0] * (1 - exp(-b[1] * x))),
    **dict.fromkeys(["Chwirut1", "Chwirut2"], lambda x, b: exp(-b[0] * x) / (b[1] + b[2] * x)),
    "DanWood": lambda x, b: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda x, b: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], peaks),
    **dict.fromkeys(["Hahn1", "Thurber"], rational(3)),
    "Kirby2": rational(2),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], decays),
    "MGH09": lambda x, b: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda x, b: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda x, b: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda x, b: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda x, b: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda x, b: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda x, b: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),  # for the logarithm of y
    "Rat42": lambda x, b: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda x, b: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda x, b: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}


class Regression(NamedTuple):
    """A model and its data, the two starts, and the certified values and standard errors."""

    model: Callable
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    values: np.ndarray
    errors: np.ndarray

    def residuals(self, b):
        return self.model(self.x, b) - self.y


_NUMBERS = json.loads((Path(__file__).parents[1] / "reference" / "nist.json").read_text())
NIST = {
    name: Regression(MODELS[name], **{key: np.array(x) for key, x in numbers.items()})
    for name, numbers in _NUMBERS.items()
}
NIST["Nelson"] = NIST["Nelson"]._replace(y=np.log(NIST["Nelson"].y))


def digits(found, certified):
    """How many digits agree, in the worst entry."""
    with np.errstate(divide="ignore"):
        return np.nan_to_num(
            -np.log10(np.abs(np.asarray(found) / certified - 1).max(-1)), posinf=16
        )
