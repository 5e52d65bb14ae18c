"""Text classification: reading files, training, and using a trained model."""

from optim_jax.text.classifier import Classifier

__all__ = ["Classifier"]
