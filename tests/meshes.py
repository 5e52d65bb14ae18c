"""A small problem with sharded weights, on the 4 CPU devices that the tests have."""

import contextlib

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
    """It does not use the spare weights. On Explicit axes it names a sharding, as users' do."""
    kernel = params["kernel"]
    if "data" in str(jax.typeof(x).sharding.spec):
        kernel = jax.sharding.reshard(kernel, NamedSharding(jax.typeof(x).sharding.mesh, P()))
    output = jnp.sum(x[:, :, None] * kernel, 1) + params["bias"]
    return jnp.mean((params["gain"] * jnp.tanh(output) - 0.5) ** 2)


def assert_sharded_alike(tree, model):
    for (path, x), y in zip(jax.tree.leaves_with_path(tree), jax.tree.leaves(model), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim), (path, x.sharding, y.sharding)


def assert_divided(tree, weights):
    """Arrays with the kernel's shape lie as it does, and L-BFGS's history on all four devices."""
    for x in jax.tree.leaves(tree):
        if x.shape == SHAPES["kernel"]:
            assert_sharded_alike(x, weights["kernel"])
        elif x.size > 100 and x.shape[0] != x.shape[-1]:
            assert share_of_one_device(x) == 0.25


@contextlib.contextmanager
def compilations():
    """Yields a list, which grows by the name of each program that is compiled."""
    names = []

    def note(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def share_of_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_data(0).nbytes for x in leaves) / sum(x.nbytes for x in leaves)
