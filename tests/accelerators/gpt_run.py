"""A small GPT's run on a mesh. As a program, it is one of several processes of such a run."""

import json
import signal
import sys
from unittest import mock

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optim_jax as oj
from optim_jax.models import GPT, as_function

TOKENS = np.random.default_rng(0).integers(32, size=(12, 8, 9))
BATCHES = [(rows[:, :-1], rows[:, 1:]) for rows in TOKENS]


def train(mesh, directory=None, stop_at=None, tx=None, stop=oj.Run.stop, **options):
    """With no mesh, on one device. Matrices are sharded both ways, and vectors not at all."""
    model = GPT(32, context=8, layers=1, heads=2, width=32, dropout=0.1, rngs=nnx.Rngs(0))
    forward, params, _ = as_function(model)
    batches = BATCHES
    if mesh is not None:
        first, second = (x if x in mesh.axis_names else None for x in ("data", "model"))
        params = jax.tree.map(lambda w: _put(w, mesh, *(first, second) * (w.ndim == 2)), params)
        batches = jax.tree.map(lambda x: _put(x, mesh, first), BATCHES)

    def criterion(logits, targets):
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(targets, 32))

    hooks = [oj.hooks.KeepBest()]
    hooks += [oj.hooks.Checkpoint(directory, resume=True, every_steps=3)] if directory else []
    tx = tx or oj.pytorch.AdamW(0.01, eps=1e-4)
    options |= {"criterion": criterion, "clip_norm": 1.0, "accumulate": 2, "hooks": hooks}
    engine = oj.Engine(forward, tx, **options)

    @engine.on("sample", training=True)
    def stop_after_that_batch(run):
        if len(BATCHES) * (run.epoch - 1) + run.batches == stop_at:
            stop(run)

    return engine.train(params, batches, epochs=2, valid=batches[:1])


def diloco():
    return oj.diloco(oj.pytorch.AdamW(0.01, eps=1e-4), oj.sgd(0.7, momentum=0.5), 2)


def terminate_one(run):
    if jax.process_index() == 1:
        signal.raise_signal(signal.SIGTERM)


def _put(x, mesh, *spec):
    x = np.asarray(x)
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*spec)), x.__getitem__)


def main(coordinator, process, directory, stop_at, sizes):
    sizes = json.loads(sizes)
    oj.connect(coordinator, 2, int(process), cpu_devices=int(np.prod([*sizes.values()])) // 2)
    kinds = (jax.sharding.AxisType.Auto,) * len(sizes)
    mesh = jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds)
    options = {"workers": 2, "tx": diloco(), "stop": terminate_one} if "workers" in sizes else {}
    gather = jax.experimental.multihost_utils.process_allgather

    def gather_little(x, **how):
        if x.dtype == np.uint8:  # each process's position in its batches, and its generators
            assert len(json.dumps(json.loads(x.tobytes()))) < 20_000
        else:
            assert np.size(x) < 10, "an array was gathered"
        return gather(x, **how)

    with mock.patch("jax.experimental.multihost_utils.process_allgather", gather_little):
        train(mesh, directory, int(stop_at), **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
