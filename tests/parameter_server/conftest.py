from collections import defaultdict
from contextlib import ExitStack

import pytest

from optim_jax.parameter_server import cluster


def is_alive(actor):
    try:
        return cluster.result(actor.__ray_ready__.remote())
    except cluster.Died:
        return False


@pytest.fixture(scope="module")
def warm_actors(address):
    """Joins the cluster, and has each run take over the actors of the last: JAX loads slowly."""
    pool, launch = defaultdict(list), cluster.launch

    def reused(kind, count, cleanup, *, computes):
        pool[kind] = list(filter(is_alive, pool[kind]))
        if count > len(pool[kind]):
            pool[kind] += launch(kind, count - len(pool[kind]), at_the_end, computes=False)
        return pool[kind][:count]

    with cluster.joined(address), ExitStack() as at_the_end, pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "launch", reused)
        yield
