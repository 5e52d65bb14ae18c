"""Optimizers for many workers. Their public names are in ``optim_jax``."""
