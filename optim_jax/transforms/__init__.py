"""Gradient transforms that come before a rule. Their public names are in ``optim_jax``."""
