import importlib.util
from collections import defaultdict
from contextlib import ExitStack

import pytest

from optim_jax.parameter_server import cluster
from tests.parameter_server import local_ray


@pytest.fixture(scope="session")
def address():
    if not local_ray.is_isolated():
        pytest.skip(local_ray.NOT_ISOLATED)
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs the extra ray")
    with local_ray.cluster() as address:
        yield address


@pytest.fixture(scope="module")
def warm_actors(address):
    """Joins the cluster, and has each run take over the actors of the last: JAX loads slowly."""
    pool, launch = defaultdict(list), cluster.launch

    def reused(kind, count, cleanup, *, computes):
        if count > len(pool[kind]):
            pool[kind] += launch(kind, count - len(pool[kind]), at_the_end, computes=False)
        return pool[kind][:count]

    with cluster.joined(address), ExitStack() as at_the_end, pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "launch", reused)
        yield
