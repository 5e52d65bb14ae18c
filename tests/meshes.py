"""A small problem with sharded weights, on the 4 CPU devices that the tests have."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

both_kinds = pytest.mark.parametrize("kind", ["Auto", "Explicit"])

RNG = np.random.default_rng(0)
SHAPES = {"kernel": (8, 4), "bias": (4,), "spare": (4, 2), "gain": ()}
WEIGHTS = {name: RNG.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}
BATCHES = list(RNG.normal(size=(6, 8, 8)).astype("f4"))


def mesh_of(kind="Auto", **sizes):
    sizes = sizes or {"data": 2, "model": 2}
    types = (AxisType[kind],) * len(sizes)
    devices = jax.devices("cpu")[: np.prod([*sizes.values()])]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def shard(x, mesh, *axes):
    """Axes that the mesh lacks are left out."""
    spec = (name if name in mesh.axis_names else None for name in axes)
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def sharded_weights(mesh):
    """The compiler would shard the bias as the kernel's columns, if nothing kept it whole."""
    axes = {"kernel": ("data", "model"), "bias": (), "spare": ("model",), "gain": ()}
    return {name: shard(w, mesh, *axes[name]) for name, w in WEIGHTS.items()}


def loss(params, x):
    """It needs no annotation on Explicit axes, and does not use the spare weights."""
    output = jnp.sum(x[:, :, None] * params["kernel"], 1) + params["bias"]
    return jnp.mean((params["gain"] * jnp.tanh(output) - 0.5) ** 2)


def assert_sharded_alike(tree, model):
    for (path, x), y in zip(jax.tree.leaves_with_path(tree), jax.tree.leaves(model), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim), (path, x.sharding, y.sharding)


def share_of_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_data(0).nbytes for x in leaves) / sum(x.nbytes for x in leaves)
