"""``torch.optim.lr_scheduler`` as Optax schedules.

Each takes PyTorch's arguments, with the base rate ``lr`` in place of the optimizer. Called with a
number of steps, it gives the rate that PyTorch's has after as many calls of ``step()``, and
called with a fraction, the rate after ``step(fraction)``.
"""

from optim_jax.pytorch.lr_scheduler.base import per_epoch
from optim_jax.pytorch.lr_scheduler.composites import ChainedScheduler, SequentialLR
from optim_jax.pytorch.lr_scheduler.cycles import (
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    CyclicLR,
    OneCycleLR,
)
from optim_jax.pytorch.lr_scheduler.factors import (
    ConstantLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "SequentialLR",
    "StepLR",
    "per_epoch",
]
