"""DiLoCo with fewer bits, and with fragments that take turns."""

import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optim_jax as oj
from tests.distributed.test_methods import COLLECTIVE, LAYOUTS, train
from tests.helpers import assert_close

START = {"a": np.linspace(-1, 1, 10).reshape(2, 5), "b": np.ones(7), "c": np.array(2.0)}


def loss(w, t, i):
    return sum(jnp.sum((x - i - jnp.sin(t)) ** 2) / 2 for x in w.values())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fragments_follow_the_papers_algorithm(layout, x64):
    tx = oj.diloco(oj.sgd(0.1), oj.sgd(0.7, momentum=0.9, nesterov=True), 6, fragments=3)
    centers, workers, _ = train(tx, loss, START, 15, layout=layout)
    for offset, (name, center) in zip((2, 4, 6), START.items(), strict=True):
        own, velocity = np.stack([center] * 3), 0
        for t in range(15):
            own = np.stack([w - 0.1 * (w - i - np.sin(t)) for i, w in enumerate(own)])
            if (t + 1 - offset) % 6 == 0:
                gradient = center - own.mean(0)
                velocity = 0.9 * velocity + gradient
                center = center - 0.7 * (gradient + 0.9 * velocity)
                own = np.stack([center] * 3)
            assert_close(centers[name][t], center, 1e-12)
        assert_close(workers[name], own, 1e-12)


@pytest.mark.parametrize(
    ("bits", "layout", "outer"),
    [
        (4, "shard_map", oj.sgd(1.0)),
        pytest.param(8, "vmap", oj.sgd(1.0), marks=pytest.mark.slow),
        (4, "vmap", optax.chain(oj.clip_by_global_norm(1e9), oj.sgd(1.0))),
    ],
)
def test_what_rounding_leaves_out_arrives_later(bits, layout, outer, x64):
    """Without feedback the error would grow with each sync, and the small slopes never arrive."""
    slopes = np.geomspace(1, 1e-3, 201) * (-1) ** np.arange(201)
    slopes = np.random.default_rng(0).permutation(slopes)
    tx = oj.diloco(oj.sgd(1.0), outer, 1, bits=bits)
    centers, _, state = train(tx, lambda w, t, i: w @ slopes * i, np.zeros(201), 300, layout=layout)
    errors = np.abs(centers + np.arange(1, 301)[:, None] * slopes)
    assert 0 < errors.max() < 0.6 / (2 ** (bits - 1) - 1)
    assert_close(state.received[0], centers[-1], 0.6 / (2 ** (bits - 1) - 1))
    assert_close(state.received[0], state.received[2])


def received_bytes(compiled):
    """What the collectives of a compiled program deliver to one device, its own part included."""
    lines = [x[: m.start()] for x in compiled.as_text().splitlines() if (m := COLLECTIVE.search(x))]
    arrays = [x for line in lines for x in re.findall(r"\b[fsu](\d+)\[([\d,]+)\]", line)]
    return sum(int(bits) // 8 * np.prod([*map(int, shape.split(","))]) for bits, shape in arrays)


@pytest.mark.parametrize(("bits", "fragments", "share"), [(4, 2, 9 / 64), (8, 1, 17 / 64)])
def test_the_compiled_program_sends_what_the_record_says(bits, fragments, share):
    params = {"a": jnp.ones((64, 32)), "b": jnp.ones(1024)}
    tx = oj.diloco(oj.sgd(0.1), oj.sgd(0.7), 2, bits=bits, fragments=fragments)
    step = oj.make_train_step(lambda w, x: optax.tree.norm(w) * x[0], tx, workers=4)
    state = step.init(params)
    each = received_bytes(step.jitted.lower(state, jnp.ones((4, 1))).compile())
    assert each == share * 2 * 4 * optax.tree.size(params)
    sent = []
    for _ in range(2):
        state, _ = step(state, jnp.ones(4))
        sent.append(step.traffic(state)["bytes_exchanged"])
    assert sent == [2 * each * (fragments - 1), 3 * each]  # 4 devices, less their own quarters


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 2}, "bits must be 8, 4 or None"),
        ({"fragments": 0}, "fragments must be a whole number"),
        ({"fragments": 9}, "at most the period"),
        ({"fragments": 4}, "only 3 array"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        train(oj.diloco(oj.sgd(0.1), oj.sgd(0.7), 8, **options), loss, START, 1)
