"""How much each training row counts."""

import math
import re
from collections.abc import Sequence

import numpy as np

from optim_jax.data.examples import Example
from optim_jax.errors import InputError


def checked_weight(cell: str) -> float:
    """A row's weight, which may have a decimal comma."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell := cell.strip()):
        raise InputError(
            f"the weight {cell!r} could have a decimal comma or be thousands: write "
            f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
        )
    try:
        weight = float(cell.replace(",", "."))
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise InputError(f"the weight must be a number of at least 0, got {cell[:60]!r}")
    return weight


def row_weights(
    source: object, examples: Sequence[Example], ids: np.ndarray, balanced: bool
) -> np.ndarray | None:
    """The rows' weights, scaled to a mean of 1, or None if they are all equal.

    With ``balanced``, each label's rows weigh the same together. A row with several labels takes
    the mean of theirs, and the rows with none are a class of their own.
    """
    weights = np.fromiter((example.weight for example in examples), np.float64)
    if not weights.any():
        raise InputError(f"{source}: every training row has the weight 0")
    weights /= weights.max()
    if balanced:
        has = ids >= 0
        has[:, 0] = True
        classes = ids + 1  # 0 is for no label
        totals = np.bincount(classes.ravel(), (weights[:, None] * has).ravel())
        shares = np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0)
        weights *= shares[classes].mean(1, where=has)
    return None if np.ptp(weights) == 0 else (weights / weights.mean()).astype(np.float32)
