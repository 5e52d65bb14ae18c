"""What is refused before any cluster is joined. These need no Ray, and start none."""

import json
import random
import socket
import sys
import types

import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import optim_jax as oj
from optim_jax.parameter_server import shard
from optim_jax.parameter_server.job import BatchQueue, Position
from tests.helpers import assert_close


@pytest.fixture
def idle_ray(monkeypatch):
    """A Ray that has no ``init``, so that any attempt to start or join a cluster fails the test."""
    monkeypatch.setitem(sys.modules, "ray", types.SimpleNamespace(is_initialized=lambda: False))


def train(optimizer=None, **options):
    return oj.train_on_ray(lambda w, x: w * x, optimizer or oj.downpour(1.0), 0.0, [1.0], **options)


def test_without_the_extra_the_option_says_what_to_install(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    status, _, err = cli(*tiny, "--ray-address", "127.0.0.1:1", "--out", tmp_path / "run")
    assert (status, 'pip install ".[ray]"' in err) == (1, True)
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("idle_ray")
@pytest.mark.parametrize("address", [None, "", "local", "auto", "ray://127.0.0.1:1", "127.0.0.1:x"])
def test_no_address_starts_a_cluster(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ValueError, match="never starts one"):
        train(address=address)


@pytest.mark.usefixtures("idle_ray")
def test_an_address_where_nothing_listens_is_refused_before_the_folder_is_touched(
    cli, tiny, tmp_path
):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        err = cli(*tiny, "--ray-address", address, "--out", tmp_path / "run").err
    assert f"no Ray cluster answers at {address}" in err
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("idle_ray")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": oj.adam()}, "must be on_workers"),
        ({"optimizer": optax.chain(oj.downpour(1.0))}, "put the chain inside"),
        ({"workers": 0}, "workers must be"),
        ({"shards": 10**6}, "at most"),
        ({"patience": 2}, "needs valid"),
        ({"resume": True}, "needs the run's directory"),
        ({"metric": "valid_score"}, "mode must be"),
        ({"l2": -1}, "l2 must be"),
        ({"test_seconds": 0}, "test_seconds must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(**options)


@pytest.mark.usefixtures("idle_ray")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shards 2", "need --ray-address"),
        ("--ray-address auto --optimizer sgd", "sgd has no server"),
        ("--ray-address auto --lazy-embeddings", "does not go with --lazy-embeddings"),
        ("--ray-address auto --shards 0", "shards must be"),
    ],
)
def test_bad_options_are_named(cli, tiny, options, message):
    status, _, err = cli(*tiny, *options.split())
    assert status != 0
    assert message in " ".join(err.split())


@given(arrays.array_shapes(min_dims=0, min_side=0), st.integers(1, 7))
def test_ranges_join_to_the_whole(shape, parts):
    tree = {"w": np.arange(np.prod(shape)).reshape(shape), "frozen": None}
    ranges = shard.split(tree, parts)
    assert_close(shard.join(ranges, tree), tree)
    assert np.ptp([part["w"].size for part in ranges]) <= 1


@settings(max_examples=100)
@given(st.integers(1, 9), st.integers(0, 15), st.booleans(), *[st.integers(1, 3)] * 3)
def test_a_dealer_goes_on_from_any_position(size, taken, looked_ahead, workers, accumulate, later):
    def batches(epoch):
        order = list(range(size))
        random.shuffle(order)
        return iter([(epoch, i) for i in order])

    def dealt(accumulate_later):
        random.seed(0)
        first = BatchQueue(batches, 3, Position(), workers, accumulate)
        updates = [update for _ in range(taken) if (update := first.take(True))]
        if looked_ahead:
            first.prepare()
        position, source = json.loads(json.dumps([first.position, first.source_position()]))
        random.seed(1)
        second = BatchQueue(batches, 3, Position(*position), workers, accumulate_later, source)
        return updates + list(iter(lambda: second.take(True), None))

    random.seed(0)
    every = [x for epoch in (1, 2, 3) for x in batches(epoch)]
    random.seed(0)
    unbroken = BatchQueue(batches, 3, Position(), workers, accumulate)
    assert list(iter(lambda: unbroken.take(True), None)) == dealt(accumulate)
    steps = -(-size // accumulate)
    numbers = [(i, i // steps + 1) for i in range(3 * steps)]
    assert [(x.number, x.epoch) for x in dealt(accumulate)] == numbers
    seen = [batch for update in dealt(later) for batch in update.batches]
    assert seen == every if accumulate == later == 1 else sorted(seen) == sorted(every)
