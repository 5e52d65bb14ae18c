"""PyTorch's ATen operations in JAX. Each file registers its lowerings when it is imported.

An operation that has no lowering is first broken up by PyTorch's own decompositions. So there are
lowerings for the core operations, and for those whose decomposition is slow or has another
gradient.
"""

# ruff: noqa: F401

from optim_jax.pytorch.operations import (
    elementwise,
    indexing,
    linalg,
    networks,
    random,
    reductions,
    resampling,
    shapes,
)
