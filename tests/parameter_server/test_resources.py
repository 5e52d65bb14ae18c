"""What workers reserve on clusters with cards, which these tests only describe."""

import os
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optim_jax.parameter_server.cluster import PREALLOCATE, leave_gpus_to_workers, worker_share

NODE = st.fixed_dictionaries({"CPU": st.integers(0, 64), "GPU": st.integers(0, 8)})


@given(st.lists(NODE, min_size=1, max_size=4), st.integers(1, 100))
def test_all_workers_find_a_place(nodes, workers):
    share = worker_share(nodes, workers)

    def room(node):
        needs = {"CPU": share.cpus, "GPU": share.gpus}
        return min((node[x] * int(1 / part) for x, part in needs.items() if part), default=workers)

    assert sum(map(room, nodes)) >= workers
    assert bool(share.gpus) == any(node["GPU"] for node in nodes)


def test_the_cpus_of_a_node_without_a_card_do_not_count():
    assert worker_share([{"CPU": 64}, {"CPU": 2, "GPU": 4}], 4) == (0.5, 1)


def test_tpus_are_refused_unless_the_cpus_are_asked_for(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    with pytest.raises(ConnectionError, match="has TPUs"):
        worker_share([{"CPU": 8, "TPU": 4}], 2)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert worker_share([{"CPU": 8, "TPU": 4}], 2) == (1, 0)


def test_the_driver_takes_no_card_and_says_so_if_it_has_one_already(monkeypatch):
    memory = {"pool_bytes": 2, "bytes_limit": 60}
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: memory)
    monkeypatch.setattr("jax.local_devices", lambda: [card])
    monkeypatch.delenv(PREALLOCATE)
    leave_gpus_to_workers()
    assert os.environ[PREALLOCATE] == "false"
    memory["pool_bytes"] = 60
    with pytest.raises(ConnectionError, match=f"{PREALLOCATE}=false"):
        leave_gpus_to_workers()
