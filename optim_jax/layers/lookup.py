"""Looking up rows of a table."""

import jax
import jax.numpy as jnp

from optim_jax._trees import widen
from optim_jax.layers.forms import layer


@layer
def embedding(ids: jax.Array, weight: jax.Array, padding_idx: int | None = None) -> jax.Array:
    """Give each id its row of ``weight``, as ``torch.nn.functional.embedding`` does.

    The gradients of a repeated id are added in at least float32. An id outside the table gives NaN,
    since compiled code cannot raise.

    Args:
        ids: Whole numbers, in any shape.
        weight: The table, with a row for each id.
        padding_idx: An id whose row gets no gradient. A negative one counts from the end.

    Returns:
        ``ids`` with one more axis, along which the rows lie.

    >>> embedding(jnp.array([[2, 0]]), jnp.eye(3)).tolist()
    [[[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]]
    """
    rows = widen(weight).at[ids].get(mode="fill", wrap_negative_indices=False).astype(weight.dtype)
    if padding_idx is None:
        return rows
    if not -len(weight) <= padding_idx < len(weight):
        raise ValueError(f"padding_idx is {padding_idx}, but the table has {len(weight)} rows")
    is_padding = (ids == padding_idx % len(weight))[..., None]
    return jnp.where(is_padding, jax.lax.stop_gradient(rows), rows)
