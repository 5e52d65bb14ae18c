"""Muon, NorMuon and SOAP: against their peers, at the extremes, and with all else."""

import functools
import re
import subprocess
import sys
import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import optim_jax as oj
from optim_jax.optimizers.matrix.decompositions import orthonormalize
from tests import meshes
from tests.helpers import assert_close

NAMES = ["muon", "normuon", "soap"]
each_rule = pytest.mark.parametrize("name", NAMES)
RNG = np.random.default_rng(0)


def follow(tx, params, gradients):
    """The weights after a stack of gradients."""

    def step(carry, g):
        updates, state = tx.update(g, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), gradients)[0][0]


def problem(shapes, steps=50):
    """Weights, and gradients that have a drift and rows of different sizes."""
    rng = np.random.default_rng(1)
    params = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    return params, {
        name: (rng.normal(size=(steps, *w.shape)) + w) * rng.uniform(0.2, 2, w.shape)
        for name, w in params.items()
    }


def in_pytorch(build, params, gradients):
    import torch

    weights = {name: torch.tensor(w, requires_grad=True) for name, w in params.items()}
    optimizer = build(weights)
    for i in range(50):
        for name, w in weights.items():
            w.grad = torch.tensor(gradients[name][i])
        optimizer.step()
    return {name: w.detach().numpy() for name, w in weights.items()}


LAYERS = {
    "block.up.weight": (12, 5),
    "block.down.weight": (5, 12),
    "block.conv.weight": (4, 3, 2, 2),
}
OTHERS = {"block.up.bias": (12,), "embed.weight": (9, 5), "lm_head.weight": (9, 5)}


@pytest.mark.frameworks
@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
def test_muon_and_normuon_match_pytorch_optimizers(name, nesterov, x64, monkeypatch):
    import pytorch_optimizer
    import torch
    from pytorch_optimizer.optimizer.utils.matrix import zero_power_via_newton_schulz_5

    # The peer iterates in bfloat16, and its Muon has the scale of the first paper.
    wide = partial(zero_power_via_newton_schulz_5, dtype=torch.float64)
    for module in ("base", "normuon"):
        path = f"pytorch_optimizer.optimizer.muon.{module}"
        monkeypatch.setattr(sys.modules[path], "zero_power_via_newton_schulz_5", wide)
    monkeypatch.setattr(
        sys.modules["pytorch_optimizer.optimizer.muon.muon"],
        "get_adjusted_lr",
        lambda lr, shape, **_: lr * 0.2 * max(shape[0], np.prod(shape[1:])) ** 0.5,
    )

    def peer(weights):
        groups = [
            {"params": [weights[x] for x in names], "use_muon": names is LAYERS}
            for names in (LAYERS, OTHERS)
        ]
        options = {"lr": 0.02, "adamw_lr": 0.02, "weight_decay": 0.1, "adamw_wd": 0.1}
        options |= {"nesterov": nesterov, "adamw_eps": 1e-14, "foreach": False}
        options |= {"update_scale": "match_rms", "eps": 1e-14} if name == "NorMuon" else {}
        return getattr(pytorch_optimizer, name)(groups, **options)

    params, gradients = problem(LAYERS | OTHERS)
    tx = getattr(oj, name.lower())(0.02, weight_decay=0.1, nesterov=nesterov, eps=1e-14)
    assert_close(follow(tx, params, gradients), in_pytorch(peer, params, gradients), 1e-11)


def test_muon_matches_optaxs_given_the_labels_and_the_scale(x64):
    params, gradients = problem({"up": (5, 12), "down": (12, 5)})
    peer = optax.contrib.muon(0.02, weight_decay=0.1, consistent_rms=0.2, nesterov=False, eps=0.0)
    tx = oj.muon(0.02, weight_decay=0.1, nesterov=False)
    assert_close(follow(tx, params, gradients), follow(peer, params, gradients), 1e-11)


@pytest.mark.frameworks
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_soap_matches_pytorch_optimizers(decay, x64, monkeypatch):
    """Beyond its rank, a first gradient leaves the basis open. So a long side is not rotated."""
    import pytorch_optimizer
    import torch

    wide = types.SimpleNamespace(**vars(torch) | {"float32": torch.float64})  # for its QR
    monkeypatch.setattr(sys.modules["pytorch_optimizer.optimizer.soap"], "torch", wide)
    params, gradients = problem({"one": (6, 6), "two": (6, 6), "wide": (5, 12), "tall": (12, 5)})

    def peer(weights):
        def shrink(*_):  # before the step, as AdamW does and the peer does not
            for w in weights.values():
                w.detach().mul_(1 - 0.02 * decay)

        options = {"weight_decay": 0.0, "max_precondition_dim": 8}
        optimizer = pytorch_optimizer.SOAP(list(weights.values()), 0.02, **options)
        optimizer.register_step_pre_hook(shrink)
        return optimizer

    found = follow(oj.soap(0.02, weight_decay=decay, max_precondition_dim=8), params, gradients)
    assert_close(found, in_pytorch(peer, params, gradients), 1e-10)


@each_rule
def test_stacks_heads_and_both_layouts_step_as_plain_matrices(name, x64):
    params, gradients = problem({"x": (3, 6, 6)}, steps=12)

    def forms(x):
        return {
            "scanned/kernel": x,
            "block/plain/kernel": x[0],
            "block/query/kernel": x[1].reshape(6, 2, 3),
            "block/out/kernel": x[1].reshape(2, 3, 6),
            "block.linear.weight": x[2].T,
            "block.conv.weight": x[2].T.reshape(6, 3, 2),
        }

    tx = getattr(oj, name)(0.1)
    found = follow(tx, forms(params["x"]), jax.vmap(forms)(gradients["x"]))
    assert_close(found, forms(found["scanned/kernel"]), 1e-10)
    assert np.abs(found["scanned/kernel"] - params["x"]).max() > 0.1


@functools.cache
def steps_of(name):
    tx = getattr(oj, name)(1.0, weight_decay=0.0, matrices={"*": True})
    return jax.jit(lambda g: follow(tx, jax.tree.map(lambda x: 0 * x[0], g), g))


@each_rule
@given(st.integers(0, 99), st.integers(-44, 37), st.lists(st.booleans(), min_size=12, max_size=12))
def test_steps_are_bounded_at_any_scale_and_rank(name, seed, exponent, is_zero):
    rng = np.random.default_rng(seed)
    column, row = rng.normal(size=(12, 4, 1)), rng.normal(size=(12, 1, 7))
    gradients = {"rank one": column * row, "row": row, "full": rng.normal(size=(12, 4, 7))}
    scales = np.where(is_zero, 0, 10.0**exponent)[:, None, None]
    moved = steps_of(name)({k: (g * scales).astype("f4") for k, g in gradients.items()})
    for w in moved.values():
        assert np.sqrt(np.mean(np.square(w))) < 12 * 2
        assert not all(is_zero) or not w.any()


@each_rule
@pytest.mark.parametrize("scale", [1e-3, 1e12])
def test_the_gradients_scale_does_not_matter(name, scale):
    g = np.random.default_rng(0).normal(size=(12, 4, 4)).astype("f4")
    assert_close(steps_of(name)(g * np.float32(scale)), steps_of(name)(g), 5e-3)


def test_muon_evens_out_singular_values_and_adds_no_direction():
    u, v = (np.linalg.qr(RNG.normal(size=(n, 4)))[0] for n in (4, 9))
    step = steps_of("muon")((u * [1e30, 1e29, 2e28, 0] @ v.T)[None].astype("f4"))
    values = np.diag(u.T @ -step @ v) / (0.2 * 3)
    assert ((values[:3] > 0.65) & (values[:3] < 1.25)).all()
    assert abs(values[3]) < 1e-3


@example(768, 768, 0)
@given(st.sampled_from([1, 16, 37]), st.integers(0, 37), st.integers(0, 99))
def test_our_qr_is_numpys_and_stays_orthogonal_at_any_rank(n, rank, seed):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(n, rank)) @ rng.normal(size=(rank, n)) * np.geomspace(1, 1e-9, n))[None]
    q = np.asarray(jax.jit(orthonormalize)(x.astype("f4")))[0]
    assert_close(q.T @ q, np.eye(n), 1e-5)
    known = min(rank, n) // 2
    assert_close(abs(np.linalg.qr(x[0])[0].T @ q)[:known, :known], np.eye(known), 1e-4)


@each_rule
def test_a_very_wide_matrix_costs_only_in_proportion(name):
    tx, w = getattr(oj, name)(), {"kernel": jax.ShapeDtypeStruct((16, 500_000), "f4")}
    state = jax.eval_shape(tx.init, w)
    assert optax.tree.size(state) < 2.01 * w["kernel"].size
    assert jax.jit(tx.update).lower(w, state, w).cost_analysis()["flops"] < 2000 * w["kernel"].size


def network(params, x):
    for layer in params["blocks"]:
        x = x + jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return jnp.mean((x - 1) ** 2)


def weights(layers=3, width=4):
    rng = np.random.default_rng(0)
    kernels = rng.normal(size=(layers, width, width)).astype("f4") / width
    return {"blocks": [{"kernel": w, "bias": w[0]} for w in kernels]}


BATCHES = list(RNG.normal(size=(12, 16, 4)).astype("f4"))


def optimizer(name, rate=0.02, **options):
    """The blocks are a numbered series, whose last would pass for the output layer."""
    return getattr(oj, name)(rate, matrices={"blocks": True}, **options)


@pytest.mark.slow
@each_rule
@pytest.mark.parametrize("workers", [4, 8])
def test_data_parallel_workers_share_the_work_and_get_one_workers_result(name, workers):
    one, many = (oj.Engine(network, optimizer(name), workers=n) for n in (None, workers))
    expected = one.train(weights(), BATCHES).state.params
    state = many.train(weights(), BATCHES).state
    assert_close(many.step.eval_params(state), expected, 1e-4)
    assert_close(*(jax.tree.map(lambda x, i=i: np.asarray(x)[i], state.opt_state) for i in (0, -1)))


def flops_of(compiled):
    """Of the matrix products on one device, with a loop's body counted once."""
    shapes = re.findall(r"= f32\[([\d,]+)\]\S* dot\(", compiled.as_text())
    return sum(np.prod([int(n) for n in shape.split(",")]) for shape in shapes)


@pytest.mark.slow
@meshes.both_kinds
@pytest.mark.parametrize(
    ("name", "layers"), [("muon", 8), ("muon", 7), ("normuon", 8), ("soap", 8)]
)
def test_each_device_holds_and_computes_a_quarter(name, layers, kind):
    tx, whole = optimizer(name), weights(layers, 16)
    mesh = meshes.mesh_of(kind)
    sharded = jax.tree.map(lambda w: meshes.shard(w, mesh, *("data", "model")[: w.ndim]), whole)
    results = []
    for params in (whole, sharded):
        state = tx.init(params)
        compiled = jax.jit(tx.update).lower(params, state, params).compile()
        for _ in range(2):
            updates, state = jax.jit(tx.update)(jax.tree.map(jnp.sin, params), state, params)
        results.append((updates, flops_of(compiled)))
    meshes.assert_sharded_alike(updates, sharded)
    assert meshes.share_of_one_device(state) < 0.3
    assert 0 < results[1][1] <= results[0][1] * 2 / layers
    assert set(re.findall(r"= \(?f32\[([\d,]+)\].*lapack", compiled.as_text())) <= {"16,16"}
    if name != "soap":  # whose second step on a like gradient divides rounding by rounding
        assert_close(results[1][0], results[0][0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("muon", {"quantize": True}), ("normuon", {}), ("soap", {})]
)
def test_in_diloco_with_accumulation_and_bfloat16_a_resume_is_exact(name, options, tmp_path):
    def train(*hooks, stop_at=None):
        outer = oj.sgd(0.7, momentum=0.5)
        tx = oj.diloco(optimizer(name, **options), outer, 4, bits=4, fragments=2)
        engine = oj.Engine(network, tx, workers=2, accumulate=2, hooks=hooks)
        engine.on("update", lambda run: run.step == stop_at and run.stop())
        return engine.train(optax.tree.cast(weights(), jnp.bfloat16), BATCHES, epochs=4)

    train(oj.hooks.Checkpoint(tmp_path), stop_at=9)
    resumed, unbroken = train(oj.hooks.Checkpoint(tmp_path, resume=True)), train()
    assert_close(resumed.state, unbroken.state)
    assert unbroken.history[-1]["loss"] < 0.8 * unbroken.history[0]["loss"]


@pytest.mark.slow
def test_they_can_be_compared():
    rules = {name: partial(optimizer, name) for name in NAMES}
    result = oj.compare(network, rules, weights(), BATCHES, learning_rates=[1e-4, 0.02], seeds=1)
    assert [row.learning_rate for row in result.rows] == [0.02] * 3 + [1e-4] * 3


@pytest.mark.torch
@each_rule
def test_with_an_imported_model(name):
    import torch

    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 9))
    ids = np.arange(9)
    run = oj.pytorch.from_torch(model, example=torch.tensor(ids))
    assert re.findall(r"(\S+) .* matrix", oj.describe_matrices(run.params)) == ["1.weight"]
    engine = oj.Engine(run.forward, getattr(oj, name)(0.05), criterion=oj.layers.cross_entropy)
    run.write_back(engine.train(run, [(ids, ids)] * 40).state)
    assert model(torch.tensor(ids)).argmax(1).tolist() == ids.tolist()


@pytest.mark.slow
def test_soaps_decompositions_do_not_wait_for_each_other():
    """Large batches of them, of several shapes and under ``vmap``, once used up a CPU's threads."""
    code = """
import jax, optim_jax as oj
tx = oj.soap(precondition_frequency=1)
w = {f"w{n}x": jax.random.normal(jax.random.key(n), (2, 4, 128, 128 + n)) for n in range(4)}
state, update = jax.vmap(tx.init)(w), jax.jit(jax.vmap(tx.update))
for _ in range(3):
    state = jax.block_until_ready(update(w, state, w)[1])
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=200).returncode == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: oj.muon(momentum=1.0), "momentum"),
        (lambda: oj.normuon(quantize="no"), "quantize must be True or False"),
        (lambda: oj.soap(precondition_frequency=0), "precondition_frequency"),
        (lambda: oj.soap(weight_decay={"a": -1}), "weight_decay"),
        (lambda: oj.muon(weight_decay={"b": 0.1}).init({"a": 1.0}), "weight_decay names 'b'"),
        (lambda: oj.muon().update(1.0, oj.muon().init(1.0)), "needs the weights"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
