"""Text classification: tokens, batches, the classifier and its scores."""

from typing import TYPE_CHECKING, Any

from optim_jax.text.classifier import Classifier

if TYPE_CHECKING:
    from optim_jax.runs.comparing import compare

__all__ = ["Classifier", "compare"]


def __getattr__(name: str) -> Any:
    """Load ``compare`` on first use, since it lives in ``runs``, which builds on this package."""
    if name != "compare":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from optim_jax.runs.comparing import compare

    return compare
