"""Text classification: reading files, training, and using a trained model."""

from optim_jax.text.classifier import Classifier
from optim_jax.text.comparing import compare

__all__ = ["Classifier", "compare"]
