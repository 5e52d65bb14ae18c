"""Flax NNX models, and the bridge from any such model to a pure function."""

from optim_jax.models.bridge import as_function
from optim_jax.models.gpt import GPT
from optim_jax.models.mlp import MLP
from optim_jax.models.packing import Packed, pack
from optim_jax.models.text_cnn import TextCNN

__all__ = ["GPT", "MLP", "Packed", "TextCNN", "as_function", "pack"]
