"""The loops that train and evaluate. Their public names are in ``optim_jax``."""
