"""The train step and the engine around it. Their public names are in ``optim_jax``."""
