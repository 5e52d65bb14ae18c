"""L-BFGS and ``minimize``. Their public names are in ``optim_jax``."""
