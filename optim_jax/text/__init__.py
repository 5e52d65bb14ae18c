"""Text classification: tokens, batches, the classifier and its scores."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optim_jax.text.classifier import Classifier
    from optim_jax.text.runs.comparing import compare
    from optim_jax.text.runs.estimator import TextClassifier

__all__ = ["Classifier", "TextClassifier", "compare"]


def __getattr__(name: str) -> Any:
    """Load each on first use: they need Flax, and the command reads its options without that."""
    if name == "Classifier":
        from optim_jax.text.classifier import Classifier

        return Classifier
    if name == "TextClassifier":
        from optim_jax.text.runs.estimator import TextClassifier

        return TextClassifier
    if name == "compare":
        from optim_jax.text.runs.comparing import compare

        return compare
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
