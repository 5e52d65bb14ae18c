"""A PyTorch module as a pure JAX function: its graph is exported, and evaluated with JAX."""
