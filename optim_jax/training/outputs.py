"""Joining a model's outputs for many batches on the host."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from optim_jax._trees import PyTree, path_name
from optim_jax.training.totals import on_host


def joined(outputs: Iterable[PyTree]) -> PyTree:
    """Concatenate each leaf along its first axis. The device holds two batches' at most."""
    parts: list[PyTree] = []
    for output in outputs:
        parts[-1:] = [*map(on_host, parts[-1:]), output]
    parts[-1:] = map(on_host, parts[-1:])
    return jax.tree.map_with_path(_concatenated, *parts) if parts else None


def _concatenated(path: Any, *arrays: np.ndarray) -> np.ndarray:
    name = f"the output {path_name(path)}".strip()
    if not all(map(np.ndim, arrays)):
        raise ValueError(f"{name} is one number for a batch, and has no rows to join")
    if len(shapes := sorted({x.shape[1:] for x in arrays})) > 1:
        raise ValueError(
            f"{name} has rows of shape {shapes[0]} and of shape {shapes[1]}: pad the batches to "
            "one length, or predict them one by one"
        )
    return np.concatenate(arrays)
