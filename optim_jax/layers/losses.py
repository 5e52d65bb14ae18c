"""Softmax cross-entropy that keeps only the logits for its backward pass."""

import jax
import jax.numpy as jnp

from optim_jax import _checks
from optim_jax._sharding import mesh_of
from optim_jax._trees import widen
from optim_jax.layers.forms import layer


@layer
def cross_entropy(
    logits: jax.Array,
    target: jax.Array,
    weight: jax.Array | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    channels_last: bool = False,
) -> jax.Array:
    """The loss of ``torch.nn.functional.cross_entropy``, in at least float32.

    Args:
        logits: The classes lie along the second axis, or along the only one.
        target: The number of each example's class, or its probabilities in the shape of ``logits``.
            A number that is no class gives NaN, since compiled code cannot raise.
        weight: A weight for each class.
        ignore_index: A number in ``target`` that adds nothing, and does not count in the mean.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for each example's loss.
        label_smoothing: The share of each target that is spread evenly over all classes.
        channels_last: The classes lie along the last axis, as a language model gives them.

    Returns:
        The loss.

    >>> round(float(cross_entropy(jnp.zeros((3, 2)), jnp.array([0, 1, -100]))), 4)
    0.6931
    """
    _checks.up_to_one(label_smoothing=label_smoothing)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    axis = logits.ndim - 1 if channels_last or logits.ndim == 1 else 1
    is_soft = jnp.issubdtype(target.dtype, jnp.floating)
    wanted = logits.shape if is_soft else logits.shape[:axis] + logits.shape[axis + 1 :]
    if target.shape != wanted:
        raise ValueError(
            f"for logits of shape {logits.shape} with the classes on axis {axis}, a target of "
            f"{target.dtype} needs shape {wanted}, but has {target.shape}"
        )
    logits = jnp.moveaxis(widen(logits), axis, -1)
    classes = logits.shape[-1]
    if weight is not None and weight.shape != (classes,):
        raise ValueError(f"weight has shape {weight.shape}, but there are {classes} classes")
    weights = jnp.ones(classes, logits.dtype) if weight is None else widen(weight)
    if is_soft:
        shares = (1 - label_smoothing) * jnp.moveaxis(target, axis, -1) + label_smoothing / classes
        losses = -jnp.sum(weights * shares * jax.nn.log_softmax(logits), axis=-1)
        counts = jnp.ones_like(losses)
    else:
        target = target.astype(int)
        is_counted = target != ignore_index
        target = jnp.where(is_counted, target, 0)
        counts = weights.at[target].get(mode="fill", wrap_negative_indices=False)
        losses = _of_classes(logits, target, counts, weights, label_smoothing)
        losses, counts = (jnp.where(is_counted, x, 0) for x in (losses, counts))
    if reduction == "none":
        return losses
    # Where nothing counts, the mean is NaN and its gradient zero.
    return losses.sum() / (counts.sum() if reduction == "mean" else 1)


def _of_classes(
    logits: jax.Array, target: jax.Array, own: jax.Array, weights: jax.Array, smoothing: float
) -> jax.Array:
    """The loss of each example, whose class has the weight ``own``."""
    # XLA writes the gradient over the logits only if both have the shape of the product before.
    rows = logits.shape[:-1] if mesh_of(logits) else (-1,)
    flat = logits.reshape(*rows, logits.shape[-1]), target.reshape(rows)
    losses = _negative_log_likelihood(*flat).reshape(target.shape)
    if not smoothing:
        return own * losses
    # Each class's loss is the target's, plus the amount by which its logit is lower.
    lower = jnp.take_along_axis(logits, target[..., None], axis=-1, mode="clip") - logits
    spread = losses * weights.mean() + jnp.mean(weights * lower, axis=-1)
    return (1 - smoothing) * own * losses + smoothing * spread


@jax.custom_jvp
def _negative_log_likelihood(logits: jax.Array, target: jax.Array) -> jax.Array:
    shifted, log_sum = _log_softmax(logits)
    return (log_sum - jnp.take_along_axis(shifted, target[..., None], -1, mode="clip"))[..., 0]


@_negative_log_likelihood.defjvp
def _negative_log_likelihood_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    logits, target = primals
    shifted, log_sum = _log_softmax(logits)
    is_target = jnp.arange(logits.shape[-1]) == target[..., None]
    slopes = jnp.exp(shifted - log_sum) - is_target.astype(logits.dtype)
    return _negative_log_likelihood(logits, target), jnp.sum(slopes * tangents[0], axis=-1)


def _log_softmax(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two terms whose difference it is. XLA need store only the first."""
    shifted = logits - jax.lax.stop_gradient(logits).max(-1, keepdims=True)
    return shifted, jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))
