"""L-BFGS. Its public names are in ``optim_jax``.

The attribute ``optim_jax.lbfgs`` is the function, so reach these modules with
``from optim_jax.lbfgs.state import ...``.
"""
