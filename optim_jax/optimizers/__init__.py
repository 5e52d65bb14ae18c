"""The update rules, one to a file. Their public names are in ``optim_jax``."""
