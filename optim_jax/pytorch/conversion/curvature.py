"""The state of L-BFGS in both directions.

Both sides keep vectors over all parameters, but in different orders and layouts. PyTorch's vectors
also have zeros for its frozen parameters, and are stored under its first parameter.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from optim_jax._patterns import listing
from optim_jax._trees import leaf_names
from optim_jax.lbfgs.state import FlatState, LBFGSState, from_flat, to_flat
from optim_jax.pytorch.conversion import tensors
from optim_jax.pytorch.conversion.optimizers import Located
from optim_jax.pytorch.conversion.saved import Entry

_KEYS = ("old_stps", "old_dirs", "d", "t", "H_diag", "prev_flat_grad", "prev_loss", "func_evals")


def import_curvature(rule: Located, entries: list[Entry], mine: Mapping[str, Entry]) -> LBFGSState:
    """``rule.state``, whose count is already set, with PyTorch's history in it."""
    positions, size = _positions(rule, entries, mine)
    saved = entries[0].state
    if not saved.get("n_iter"):
        return rule.state._replace(func_evals=jnp.int32(saved.get("func_evals", 0)))
    if missing := [key for key in _KEYS if saved.get(key) is None]:
        raise ValueError(f"PyTorch's L-BFGS state lacks {listing(missing)}")

    def vector(key: str, value: Any) -> np.ndarray:
        whole = tensors.to_numpy(value)
        if whole.shape != (size,):
            raise ValueError(f"{key} has shape {whole.shape}, but the parameters need ({size},)")
        if np.count_nonzero(part := whole[positions]) != np.count_nonzero(whole):
            others = listing(entry.name for entry in entries if not entry.is_in(mine))
            raise ValueError(f"PyTorch's L-BFGS history also moves some of {others}; tx must too")
        return part

    flat = FlatState(
        steps=np.array([vector("old_stps", s) for s in saved["old_stps"]]),
        grad_changes=np.array([vector("old_dirs", y) for y in saved["old_dirs"]]),
        direction=vector("d", saved["d"]),
        step_length=float(saved["t"]),
        scale=float(saved["H_diag"]),
        previous_grad=vector("prev_flat_grad", saved["prev_flat_grad"]),
        previous_loss=float(saved["prev_loss"]),
        n_iter=int(saved["n_iter"]),
        func_evals=int(saved["func_evals"]),
        count=int(rule.state.count),
    )
    return from_flat(flat, rule.state)


def export_curvature(
    rule: Located, entries: list[Entry], mine: Mapping[str, Entry]
) -> dict[Any, dict[str, Any]]:
    """PyTorch's state, in NumPy arrays."""
    positions, size = _positions(rule, entries, mine)
    flat = to_flat(rule.state)
    state: dict[str, Any] = {"func_evals": flat.func_evals, "n_iter": flat.n_iter}

    def vector(part: Any) -> np.ndarray:
        whole = np.zeros(size, part.dtype)
        whole[positions] = part
        return whole

    if flat.n_iter:
        steps = [vector(s) for s in np.asarray(flat.steps)]
        grad_changes = [vector(y) for y in np.asarray(flat.grad_changes)]
        state |= {
            "d": vector(flat.direction),
            "t": np.asarray(flat.step_length).item(),
            "old_dirs": grad_changes,
            "old_stps": steps,
            "ro": [np.array(1 / (y @ s)) for y, s in zip(grad_changes, steps, strict=True)],
            "H_diag": np.asarray(flat.scale).item(),
            "prev_flat_grad": vector(flat.previous_grad),
            "prev_loss": np.asarray(flat.previous_loss).item(),
        }
    return {entries[0].key: state}


def _positions(
    rule: Located, entries: list[Entry], mine: Mapping[str, Entry]
) -> tuple[np.ndarray, int]:
    """Where each element of our vector lies in PyTorch's, and the length of PyTorch's."""
    paths = leaf_names(rule.params)
    if len(mine) != len(paths) or len(entries) != len(entries[0].group["params"]):
        raise ValueError("L-BFGS keeps one history for all of its parameters: none can be ignored")
    places, size = {}, 0
    for entry in entries:
        parts = 2 if entry.link.is_complex else 1
        for path, own in entry.link.positions().items() if entry.is_in(mine) else ():
            places[path] = size + parts * own.reshape(-1, 1) + np.arange(parts)
        size += parts * math.prod(entry.link.shape)
    return np.concatenate([places[path].ravel() for path in paths]), size
