import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import optim_jax as oj
from optim_jax.distributed.elementwise import is_elementwise
from tests.helpers import assert_close, descend, reference, reference_loss

RECORDED = reference("distributed")
LAYOUTS = ["vmap", "shard_map"]


def spread(fn, workers, layout):
    """Run ``fn(worker)`` with JAX's own maps, and all of ``shard_map``'s checks."""
    if layout == "vmap":
        return jax.jit(jax.vmap(fn, axis_name="workers"))(jnp.arange(workers))
    mesh, each = Mesh(jax.devices("cpu")[:workers], ("workers",)), PartitionSpec("workers")

    def one(index):
        return jax.tree.map(lambda x: x[None], fn(index[0]))

    return jax.jit(jax.shard_map(one, mesh=mesh, in_specs=each, out_specs=each))(np.arange(workers))


def train(tx, loss, start, rounds, workers=3, layout="vmap"):
    """The centre after each round, and the final workers and states. ``loss`` takes (w, t, i)."""

    def worker(i):
        def step(carry, t):
            w, state = carry
            updates, state = tx.update(jax.grad(loss)(w, t, i), state, w)
            w = optax.apply_updates(w, updates)
            return (w, state), oj.eval_params(state, w)

        w = jax.tree.map(lambda x: x + (0 * i).astype(x.dtype), start)
        (w, state), centers = jax.lax.scan(step, (w, tx.init(w)), jnp.arange(rounds))
        return centers, w, state

    centers, w, state = spread(worker, workers, layout)
    assert_close(*(jax.tree.map(lambda c, i=i: c[i], centers) for i in (0, -1)))
    return jax.tree.map(lambda c: c[-1], centers), w, state


def recorded_problem():
    loss = reference_loss(RECORDED["problem"])
    return (lambda w, t, i: loss(w, 3 * t + i)), jnp.array(RECORDED["problem"]["w0"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["source"])
def test_recorded_runs_of_mpit(case, layout, x64):
    inner = case.get("inner")
    wrapped = [getattr(oj, inner["optimizer"])(**inner["args"])] if inner else []
    tx = getattr(oj, case["optimizer"])(*wrapped, **case["args"])
    centers, w, state = train(tx, *recorded_problem(), len(case["center"]), layout=layout)
    assert state.split
    assert_close(centers, np.array(case["center"]), 1e-10)
    assert_close(oj.eval_params(state.worker, w), np.array(case["final_workers"]), 1e-10)


def bowl(w, t, i):
    return w**2 / 2


@pytest.mark.parametrize("workers", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 5))])
@pytest.mark.parametrize("rate", [0.1, 1.0, 1.8])
def test_easgd_is_stable_just_inside_the_papers_bound_and_not_just_outside(rate, workers, x64):
    """For an odd number of workers the bound is tight. For an even one it has slack."""

    def distance(moving_rate):
        def worker(i):
            tx = oj.eamsgd(rate, moving_rate)
            return descend(tx, lambda w: w**2 / 2, 1.0 + 0 * i, 4000)[0]

        return jnp.abs(spread(worker, workers, "vmap")).sum()

    bound = (4 - 2 * rate) / (4 - rate)
    inside, outside = jax.vmap(distance)(jnp.array([0.98, 1.02]) * bound)
    assert inside < 1e-3
    assert outside > 1e3


def test_synchronous_easgd_diverges_where_round_robin_does_not_and_warns():
    with pytest.warns(UserWarning, match="moving_rate=0.5 is unstable: it must be below 0.5"):
        together, _, _ = train(oj.eamsgd(0.1, 0.5, synchronous=True), bowl, jnp.array(1.0), 400)
    in_turn, _, _ = train(oj.eamsgd(0.1, 0.5), bowl, jnp.array(1.0), 400)
    assert abs(together[-1]) > 1e3
    assert abs(in_turn[-1]) < 1e-3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_synchronous_elastic_follows_its_equation(layout, x64):
    loss, start = recorded_problem()
    centers, _, _ = train(oj.eamsgd(0.1, 0.2, synchronous=True), loss, start, 5, layout=layout)
    w, center = np.stack([start] * 3), np.array(start)
    for t in range(5):
        pulls = 0.2 * (w - center)
        w = w - pulls - 0.1 * np.stack([jax.grad(loss)(w[i], t, i) for i in range(3)])
        center = center + pulls.sum(0)
    assert_close(centers[-1], center, 1e-12)


def one_worker(tx, loss, w, rounds):
    def step(carry, t):
        updates, state = tx.update(jax.grad(loss)(carry[0], t), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    w, state = jax.lax.scan(step, (w, tx.init(w)), jnp.arange(rounds))[0]
    return oj.eval_params(state, w)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_diloco_with_outer_rate_one_averages_parameters(layout, x64):
    loss, start = recorded_problem()
    inner = oj.msgd(0.1, momentum=0.9)
    centers, _, _ = train(oj.diloco(inner, oj.sgd(1.0), 4), loss, start, 4, layout=layout)
    alone = [one_worker(inner, lambda w, t, i=i: loss(w, t, i), start, 4) for i in range(3)]
    assert_close(centers[2], start)
    assert_close(centers[3], np.mean(alone, 0), 1e-12)


@pytest.mark.parametrize(
    ("wrapped", "plain"),
    [
        (oj.diloco(oj.sgd(0.1), oj.sgd(1.0), 1), oj.sgd(0.1)),
        (oj.downpour(0.1, synchronous=True), oj.sgd(0.1)),
        (oj.on_workers(oj.sgd(0.1, 0.9), synchronous=True), oj.sgd(0.1, 0.9)),
        (oj.on_server(oj.msgd(0.1, 0.9), synchronous=True), oj.msgd(0.1, 0.9)),
        (oj.on_server(optax.adamw(0.1), synchronous=True), optax.adamw(0.1)),
        (oj.on_server(optax.lamb(0.1), synchronous=True), optax.lamb(0.1)),
    ],
)
@pytest.mark.parametrize("layout", ["shard_map", pytest.param("vmap", marks=pytest.mark.slow)])
def test_what_amounts_to_data_parallelism(wrapped, plain, layout, x64):
    loss, start = recorded_problem()
    centers, _, _ = train(wrapped, loss, start, 6, layout=layout)
    expected = one_worker(plain, lambda w, t: sum(loss(w, t, i) for i in range(3)) / 3, start, 6)
    assert_close(centers[-1], expected, 1e-12)


@pytest.mark.parametrize(("wrap", "period"), [(oj.on_workers, 3), (oj.on_server, 1)])
def test_one_worker_follows_the_rule_alone_even_with_look_ahead(wrap, period, x64):
    loss, start = recorded_problem()
    centers, _, _ = train(wrap(oj.msgd(0.1, 0.9), period), loss, start, 7, workers=1)
    alone = one_worker(oj.msgd(0.1, 0.9), lambda w, t: loss(w, t, 0), start, 7)
    assert_close(centers[-1], alone, 1e-12)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_server_with_a_global_norm_is_not_split(layout, x64):
    loss, start = recorded_problem()
    tx = optax.chain(oj.clip_by_global_norm(0.05), oj.adam(0.1, eps=0.01))
    with pytest.warns(UserWarning, match="not elementwise"):
        centers, _, _ = train(oj.on_server(tx), loss, start, 3, layout=layout)
    center, state, held = start, tx.init(start), [start] * 3
    for t in range(3):
        for i in range(3):
            updates, state = tx.update(jax.grad(loss)(held[i], t, i), state)
            held[i] = center = center + updates
    assert_close(centers[-1], center, 1e-12)


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (oj.rmsprop(optax.cosine_decay_schedule(0.1, 10)), True),
        (oj.pytorch.Adam(amsgrad=True), True),
        (optax.adamw(0.1, mask=lambda p: jax.tree.map(lambda w: w.ndim > 1, p)), True),
        (optax.chain(oj.add_l2({"w": 0.1}), optax.clip(1.0), optax.lion(0.1)), True),
        (optax.adamw(0.1, mask=lambda p: jax.tree.map(lambda w: w.size > 10, p)), False),
        (optax.stateless_with_tree_map(lambda g, w: g / w.size), False),
        (optax.stateless_with_tree_map(lambda g, w: g - g.mean()), False),
        (oj.add_l2({"b": np.arange(4.0)}), False),
        (optax.clip_by_global_norm(1.0), False),
        (oj.add_gradient_noise(0.1), False),
        (optax.adafactor(0.1), False),
    ],
)
def test_which_optimizers_can_be_split(tx, expected):
    whole = {"w": np.ones((3, 4), "f4"), "b": np.ones(4, "f4"), "s": np.ones((), "f4")}
    ranges = {"w": np.ones((1, 4), "f4"), "b": np.ones(2, "f4"), "s": np.ones(1, "f4")}
    assert is_elementwise(tx, whole, ranges) == expected


METHODS = {
    "downpour": lambda: oj.downpour(0.1, period=2),
    "on_server": lambda: oj.on_server(oj.adam(0.1), 2),
    "eamsgd": lambda: oj.eamsgd(0.1, 0.2, momentum=0.5, period=2),
    "diloco": lambda: oj.diloco(oj.adam(0.1), oj.sgd(0.7, momentum=0.9, nesterov=True), 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_one_workers_nan_spoils_nothing_in_a_pytree_of_mixed_types(method):
    def loss(poison):
        return lambda p, t, i: (
            jnp.where((t == 2) & (i == 1), poison, 1)
            * sum(jnp.sum(w.astype("f4") ** 2) for w in jax.tree.leaves(p))
        )

    start = {"a": jnp.ones((2, 5), jnp.bfloat16), "b": (jnp.array(2.0), jnp.ones(7))}
    poisoned, w, _ = train(METHODS[method](), loss(jnp.nan), start, 6, layout="shard_map")
    assert w["a"].dtype == jnp.bfloat16
    assert_close(poisoned, train(METHODS[method](), loss(0.0), start, 6, layout="shard_map")[0])


def test_each_worker_draws_its_own_noise():
    tx = optax.chain(oj.add_gradient_noise(1.0), oj.eamsgd(1.0, 0.0))
    _, w, _ = train(tx, lambda w, t, i: 0 * w.sum(), jnp.zeros(5000), 1)
    assert np.abs(np.corrcoef(w) - np.eye(3)).max() < 0.05


COLLECTIVE = re.compile(r" (all-to-all|all-reduce|all-gather|reduce-scatter|collective-permute)\(")


def compiled_step(method, workers, size=12_000):
    step = oj.make_train_step(
        lambda w, x: w @ w * x[0], METHODS[method](), clip_norm=1, workers=workers
    )
    return step.jitted.lower(step.init(jnp.ones(size)), jnp.ones((workers, 1))).compile()


@pytest.mark.parametrize("method", METHODS)
def test_collectives_run_only_in_the_branch_for_sync_steps(method):
    text = compiled_step(method, 4).as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def communicates(name, through_branches=True):
        body = bodies[name]
        if not through_branches:
            body = re.sub(r"branch_computations=\{.*?\}", "", body)
        called = set(re.findall(r"%[\w.-]+", body)) & bodies.keys()
        return bool(COLLECTIVE.search(body)) or any(
            communicates(c, through_branches) for c in called
        )

    assert not communicates(re.search(r"^ENTRY (%\S+)", text, re.M)[1], through_branches=False)
    branches = re.findall(r"branch_computations=\{(%[\w.-]+), (%[\w.-]+)\}", text)
    sides = [(communicates(no), communicates(yes)) for no, yes in branches]
    assert sides.count((False, True)) == 1
    assert set(sides) <= {(False, True), (False, False)}


@pytest.mark.parametrize("method", ["on_server", "diloco"])
def test_a_devices_memory_and_traffic_do_not_grow_with_the_workers(method):
    def cost(workers):
        compiled = compiled_step(method, workers)
        lines = [
            x[: m.start()] for x in compiled.as_text().splitlines() if (m := COLLECTIVE.search(x))
        ]
        shapes = [s for line in lines for s in re.findall(r"f32\[([\d,]+)\]", line)]
        memory = compiled.memory_analysis()
        received = sum(np.prod([int(n) for n in shape.split(",")]) for shape in shapes)
        return received, memory.argument_size_in_bytes + memory.temp_size_in_bytes

    two, four = cost(2), cost(4)
    assert 12_000 < four[0] <= two[0] <= 24_000
    assert four[1] <= two[1]


@pytest.mark.parametrize("devices", [1, 4])
def test_over_workers_keeps_gradients_of_shared_weights_apart(devices):
    gradient = oj.over_workers(
        jax.grad(lambda w, x: w * x), 3, in_axes=(None, 0), devices=jax.devices("cpu")[:devices]
    )
    result = gradient(1.0, jnp.arange(3.0))
    assert result.tolist() == [0, 1, 2]
    assert len(result.devices()) == min(devices, 3)
    with pytest.raises(ValueError, match="argument 1 needs a leading axis of 3"):
        gradient(1.0, jnp.arange(6.0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: oj.downpour(0.1, period=0), "period"),
        (lambda: oj.eamsgd(0.1, moving_rate=-1), "moving_rate"),
        (lambda: oj.downpour(0.1).init(jnp.ones(2)), "inside over_workers"),
        (lambda: oj.over_workers(abs, 0), "workers"),
        (lambda: oj.connect("nowhere", 2, 0), "HOST:PORT"),
        (lambda: oj.connect("127.0.0.1:1", 2, 2), "process id"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
