"""Workers on a user's mesh: each a group of its devices, or all on the whole of it."""

import functools
import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optim_jax as oj
from tests.helpers import assert_close
from tests.meshes import (
    BATCHES,
    WEIGHTS,
    assert_sharded_alike,
    both_kinds,
    compilations,
    loss,
    mesh_of,
    sharded_weights,
    share_of_one_device,
)

METHODS = {
    "diloco": oj.diloco(oj.adam(0.1), oj.sgd(0.7, momentum=0.5), 2),
    "data-parallel": oj.adam(0.1),
    "downpour": oj.downpour(0.1, period=2),
    "eamsgd": oj.eamsgd(0.1, 0.2, 0.5, period=2),
    "whole server": oj.on_server(
        optax.chain(oj.clip_by_global_norm(0.1), oj.adam(0.1)), 2, synchronous=True
    ),
}
MESHES = {
    "model": {"workers": 2, "model": 2},
    "data": {"workers": 2, "data": 2},
    "shared": {"data": 2, "model": 2},
}
CASES = [(x, "model") for x in METHODS] + [
    (x, mesh) for x in ("diloco", "data-parallel") for mesh in ("data", "shared")
]


def train(method, weights, batches):
    options = {"workers": 2, "clip_norm": 1.0, "noise": 0.01, "hooks": [oj.hooks.KeepBest()]}
    return oj.Engine(loss, METHODS[method], **options).train(weights, batches, valid=batches)


@functools.cache
def on_single_devices(method):
    return train(method, WEIGHTS, BATCHES)


@functools.cache
def without_a_set_mesh():
    return oj.Engine(loss, METHODS["diloco"], workers=4).train(WEIGHTS, BATCHES).state


@both_kinds
@pytest.mark.slow
@pytest.mark.parametrize(("method", "axes"), CASES)
def test_groups_train_as_single_devices_do(method, axes, kind):
    weights = sharded_weights(mesh := mesh_of(kind, **MESHES[axes]))
    rows = NamedSharding(mesh, P(tuple(x for x in mesh.axis_names if x != "model")))
    with compilations() as compiled:
        run = train(method, weights, BATCHES if axes == "model" else jax.device_put(BATCHES, rows))
    assert compiled.count("jit(step)") == 1
    assert_sharded_alike(run.best_params, weights)
    large = [x for x in jax.tree.leaves(run.state) if x.size >= WEIGHTS["kernel"].size]
    assert share_of_one_device(large) == 0.25
    single = on_single_devices(method)
    assert_close((run.state, run.best_params), (single.state, single.best_params), 1e-5)
    assert run.history[0]["bytes_exchanged"] == single.history[0]["bytes_exchanged"]


def groups_of(collective):
    """The sets of devices that a line of a compiled program connects."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", collective):
        return [set(map(int, x.split(","))) for x in re.findall(r"\{([\d,]+)\}", listed[1])]
    if named := re.search(r"replica_groups=mesh\[(.*?)\](.*?)\{(.*?)\}", collective):
        axes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
        assert "device_ids" not in named[2], collective
        along = [list(axes).index(name) for name in re.findall(r"'(\w+)'", named[3])]
        devices = np.moveaxis(np.arange(4).reshape([*axes.values()]), along, range(len(along)))
        return list(map(set, devices.reshape(np.prod(devices.shape[: len(along)]), -1).T))
    shape, of, order = re.search(r"=\[(.*?)\]<=\[(.*?)\](?:T\((.*?)\))?", collective).groups()
    shape, of, order = (x and [int(n) for n in x.split(",")] for x in (shape, of, order))
    return list(map(set, np.arange(4).reshape(of).transpose(order).reshape(shape)))


@both_kinds
@pytest.mark.slow
def test_workers_talk_to_each_other_only_in_an_exchange(kind):
    step = oj.make_train_step(loss, METHODS["diloco"], workers=2, clip_norm=1.0)
    state = step.init(sharded_weights(mesh_of(kind, workers=2, model=2)))
    text = step.jitted.lower(state, BATCHES[0].reshape(2, 4, 8)).compile().as_text()
    collective = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?\("
    crosses = {}
    for computation in text.split("\n\n"):
        lines = [line for line in computation.splitlines() if re.search(collective, line)]
        groups = [group for line in lines for group in groups_of(line)]
        if groups:
            name = computation.split()[0]
            crosses[name] = any(len({device // 2 for device in x}) > 1 for x in groups)
    assert crosses.pop("ENTRY") is False  # every step has traffic, but within the groups
    [exchange] = [name for name in crosses if crosses[name]]
    assert re.search(rf"branch_computations=\{{%\S+, {re.escape(exchange)}\}}", text)


def test_the_axis_must_have_a_group_for_each_worker():
    weights = sharded_weights(mesh_of(workers=2, model=2))
    with pytest.raises(ValueError, match="workers is 4, but the mesh's axis 'workers' has size 2"):
        oj.make_train_step(loss, oj.adam(), workers=4).init(weights)


@both_kinds
@pytest.mark.slow
@pytest.mark.parametrize("axis", ["workers", "data"])
def test_workers_work_under_a_mesh_that_is_set(kind, axis):
    engine = oj.Engine(loss, METHODS["diloco"], workers=4)
    with jax.set_mesh(mesh_of(kind, **{axis: 4})):
        run = engine.train(WEIGHTS, BATCHES, valid=BATCHES)
    assert_close(run.state, without_a_set_mesh(), 1e-5)
