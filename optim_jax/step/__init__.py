"""The compiled step: from a batch to new weights. Its public names are in ``optim_jax``."""
