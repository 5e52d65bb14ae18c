"""Against live PyTorch."""

import copy
import inspect
import json
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optim_jax import pytorch
from optim_jax.registry import SPECS
from tests.helpers import assert_close
from tests.pytorch import problem
from tests.pytorch.problem import (
    arrays_of,
    halving,
    loss,
    loss_options,
    loss_with,
    template,
    torch_model,
    torch_train,
    trainer,
)
from tests.pytorch.record import CASES, record

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("x64")]
NAMES = ["SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop"]


@pytest.fixture
def torch():
    import torch

    return torch


def weights(model, params=None, **options):
    return pytorch.from_torch(model, params=params or template(), **options).params


def random_settings(name, seed):
    """The bits of the seed switch options on, so that seeds 0 to 7 give every combination."""
    rng = np.random.default_rng([seed, NAMES.index(name)])
    first, second, third = (bool(seed >> bit & 1) for bit in range(3))

    def between(low, high):
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    eps = {"eps": between(1e-8, 1e-3)}
    adam = {"betas": (1 - between(0.05, 0.5), 1 - between(1e-3, 0.1)), **eps}
    own = {
        "SGD": {
            "lr": between(0.01, 0.1),
            "momentum": between(0.3, 0.9) * first,
            "nesterov": first and second,
            "dampening": between(0.1, 0.9) * (not second),
        },
        "Adam": {**adam, "amsgrad": first, "decoupled_weight_decay": second},
        "AdamW": {**adam, "amsgrad": first},
        "Adamax": adam,
        "Adagrad": {
            "lr_decay": between(1e-3, 0.1) * first,
            "initial_accumulator_value": between(0.01, 1) * second,
            **eps,
        },
        "Adadelta": {"lr": between(0.1, 1), "rho": between(0.5, 0.99), **eps},
        "RMSprop": {
            "alpha": between(0.8, 0.99),
            "momentum": between(0.3, 0.9) * first,
            "centered": second,
            **eps,
        },
    }
    shared = {"weight_decay": between(1e-3, 0.1) * (seed % 3 != 0), "maximize": third}
    return {"lr": between(1e-3, 1e-2), **shared, **own[name]}


@pytest.mark.parametrize("name", [x[8:] for x in SPECS if x.startswith("pytorch.")])
def test_signatures_are_pytorchs(torch, name):
    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(factory).parameters.values()]
        for factory in (getattr(pytorch, name), getattr(torch.optim, name))
    )
    assert ours == theirs[1:]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", NAMES)
def test_100_steps_with_random_settings_and_a_changing_rate(torch, name, seed):
    settings, model = random_settings(name, seed), torch_model(seed)
    start, sign = weights(model), -1 if settings["maximize"] else 1
    optimizer = getattr(torch.optim, name)(model.parameters(), **settings)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 120)
    torch_train(model, optimizer, 0, 100, scheduler=scheduler, sign=sign)

    schedule = optax.cosine_decay_schedule(settings["lr"], 120)
    tx = getattr(pytorch, name)(**settings | {"lr": schedule})
    end, _ = trainer(tx, loss_with(sign=sign))(start, tx.init(start), 0, 100)
    assert_close(end, weights(model), 1e-10)


def check_both_ways(build, tx, tmp_path, *, train=None, fit=torch_train, **options):
    """50 steps on one side and 50 on the other equal 100 in PyTorch."""
    import torch

    options = {"params": template(), "tx": tx} | options
    naming = {key: options[key] for key in ("params", "rename", "layouts") if key in options}
    train = train or trainer(tx)
    model, optimizer = build()
    start = pytorch.from_torch(model, optimizer, step=0, **options)
    fit(model, optimizer, 0, 50)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run")
    fit(model, optimizer, 50, 100)
    end = weights(model, **naming)

    here = pytorch.from_torch(**pytorch.load(tmp_path / "run"), step=50, **options)
    assert_close(train(here.params, here.opt_state, 50, 100)[0], end, 1e-10)

    params, state = train(start.params, start.opt_state, 0, 50)
    model, optimizer = build()
    there = pytorch.to_torch(model, optimizer, opt_state=state, **options | {"params": params})
    torch.save(there._asdict(), tmp_path / "back")
    back = pytorch.load(tmp_path / "back")
    model.load_state_dict(back["model"])
    optimizer.load_state_dict(back["optimizer"])
    fit(model, optimizer, 50, 100)
    assert_close(weights(model, **naming), end, 1e-10)


@pytest.mark.parametrize(("name", "settings"), [*CASES, ("SGD", {"lr": 0.1})], ids=str)
def test_half_a_run_on_each_side(torch, name, settings, tmp_path):
    def build():
        model = torch_model(1)
        return model, getattr(torch.optim, name)(model.named_parameters(), **settings)

    rate, options = halving(settings["lr"]), loss_options(name, settings)
    tx = getattr(pytorch, name)(**settings | {"lr": rate})
    train, fit = trainer(tx, loss_with(**options)), partial(torch_train, rate=rate, **options)
    check_both_ways(build, tx, tmp_path, train=train, fit=fit)


def test_groups_clipping_injection_and_a_frozen_embedding(torch, tmp_path):
    def build():
        model = torch_model()
        model.embed.requires_grad_(False)
        named = list(model.named_parameters())[::-1]
        groups = [
            {"params": [p for p in named if "bias" in p[0]], "weight_decay": 0.0, "amsgrad": True},
            {"params": [p for p in named if "bias" not in p[0]]},
        ]
        return model, torch.optim.AdamW(groups, lr=0.02, weight_decay=0.3)

    def recipe(learning_rate):
        biases = pytorch.AdamW(learning_rate, weight_decay=0.0, amsgrad=True)
        rest = pytorch.AdamW(learning_rate, weight_decay=0.3)
        groups = pytorch.param_groups({"*/bias": biases}, rest)
        return optax.chain(pytorch.clip_grad_norm(0.1), groups)

    rate = halving(0.02)
    tx = optax.inject_hyperparams(recipe, hyperparam_dtype=jnp.float64)(
        lambda t: rate(t.astype(int))
    )
    train = trainer(tx, frozen=lambda w: w | {"embed": {"embedding": None}})

    def fit(*arguments):
        torch_train(*arguments, rate=rate, clip=[0.1])

    check_both_ways(build, tx, tmp_path, train=train, fit=fit, frozen="embed")


@pytest.mark.parametrize("order", [0.5, 1, 2, 3.5, float("inf")])
def test_clip_grad_norm(torch, order):
    tx, rng = pytorch.clip_grad_norm(1e-3, order), np.random.default_rng(0)
    for scale in 0, 1e-6, 1e-3, 10:
        grads = [scale * rng.normal(size=shape) for shape in [(3, 2), (4,), ()]]
        params = [torch.zeros(np.shape(g), dtype=torch.float64) for g in grads]
        for p, g in zip(params, grads, strict=True):
            p.grad = torch.tensor(g)
        torch.nn.utils.clip_grad_norm_(params, 1e-3, order)
        assert_close(tx.update(grads, ())[0], [p.grad.numpy() for p in params], rtol=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_complex_parameters(torch, name):
    settings = random_settings(name, 1 if name == "SGD" else 11)
    z = torch.tensor([1 + 2j, -0.5j], dtype=torch.complex128, requires_grad=True)
    optimizer, tx = getattr(torch.optim, name)([z], **settings), getattr(pytorch, name)(**settings)

    def step():
        z.grad = z.detach() ** 2 + 1j
        optimizer.step()

    step()
    options = {"tx": tx, "names": ["z"]}
    here = pytorch.from_torch({"z": z}, optimizer, params={"z": np.zeros(2, complex)}, **options)
    updates, state = tx.update({"z": here.params["z"] ** 2 + 1j}, here.opt_state, here.params)
    params = optax.apply_updates(here.params, updates)
    there = pytorch.to_torch({"z": z}, optimizer, params=params, opt_state=state, **options)
    step()
    assert_close(there.model["z"], z.detach(), 1e-12)
    assert_close(there.optimizer["state"], optimizer.state_dict()["state"], 1e-12)


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_flax_models_give_pytorchs_outputs(torch, library):
    from flax import linen, nnx
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 3, 3),
        nn.BatchNorm2d(3),
        nn.ConvTranspose2d(3, 3, 3),
        nn.Flatten(),
        nn.Linear(48, 4),
        nn.LayerNorm(4),
    ).double()
    images = torch.randn(5, 3, 4, 4, dtype=torch.float64)
    for p in model.parameters():
        nn.init.normal_(p)
    model(images)  # moves the running statistics
    x, double = images.numpy().transpose(0, 2, 3, 1), {"param_dtype": jnp.float64}
    window = {"kernel_size": (3, 3), "padding": "VALID", **double}

    def flatten(x):
        return x.reshape(len(x), -1)

    if library == "linen":
        net = linen.Sequential(
            [
                linen.Conv(3, **window),
                linen.BatchNorm(use_running_average=True, **double),
                linen.ConvTranspose(3, transpose_kernel=True, **window),
                flatten,
                linen.Dense(4, **double),
                linen.LayerNorm(1e-5, **double),
            ]
        )
        stats = jax.eval_shape(net.init, jax.random.key(0), x)
        params = stats.pop("params")

        def apply(params, stats):
            return net.apply({"params": params, **stats}, x)
    else:
        double["rngs"] = window["rngs"] = nnx.Rngs(0)
        net = nnx.Sequential(
            nnx.Conv(3, 3, **window),
            nnx.BatchNorm(3, use_running_average=True, **double),
            nnx.ConvTranspose(3, 3, transpose_kernel=True, **window),
            flatten,
            nnx.Linear(48, 4, **double),
            nnx.LayerNorm(4, epsilon=1e-5, **double),
        )
        graph, *states = nnx.split(net, nnx.Param, nnx.BatchStat)
        params, stats = map(nnx.to_pure_dict, states)

        def apply(params, stats):
            return nnx.merge(graph, params, stats)(x)

    stats = jax.tree.map(lambda s: np.zeros(s.shape), stats)
    layouts = {"4.weight": pytorch.after_flatten(3), "2": pytorch.conv_transpose(True)}
    here = pytorch.from_torch(model, params=params, model_state=stats, layouts=layouts)
    assert_close(apply(here.params, here.model_state), model.eval()(images).detach().numpy(), 1e-10)

    blank = copy.deepcopy(model)
    for name, tensor in blank.state_dict().items():
        tensor.mul_("num_batches" in name)
    back = pytorch.to_torch(
        blank, params=here.params, model_state=here.model_state, layouts=layouts
    )
    assert not blank[0].weight.any()
    blank.load_state_dict(back.model)
    assert_close(blank.state_dict(), model.state_dict())


def test_tied_weights_through_a_file(torch, tmp_path):
    def build():
        model = torch_model()
        model.fc[1].weight = model.embed.weight
        return model, torch.optim.Adam(model.named_parameters(), lr=0.01)

    def tied_loss(w, t):
        return loss(w | {"embed": {"embedding": w["fc"][1]["kernel"].T}}, t)

    tx, params = pytorch.Adam(0.01), template()
    del params["embed"]  # the name under which the optimizer knows the parameter
    check_both_ways(build, tx, tmp_path, train=trainer(tx, tied_loss), params=params)


def test_live_objects_need_no_names_and_are_not_aliased(torch):
    model = torch_model()
    optimizer = torch.optim.Adam(list(model.parameters())[::-1])
    torch_train(model, optimizer, 0, 2)
    here = pytorch.from_torch(model, optimizer, params=template(), tx=pytorch.Adam())
    mean = optimizer.state[model.fc[0].weight]["exp_avg"]
    assert_close(here.opt_state.mean["fc"][0]["kernel"], mean.numpy().T)
    before = jax.tree.map(np.array, arrays_of(here))
    torch_train(model, optimizer, 2, 3)
    assert_close(arrays_of(here), before)


@pytest.mark.parametrize("name", ["NAdam", "RAdam", "ASGD", "Rprop", "Adafactor", "SparseAdam"])
@pytest.mark.parametrize("ours", ["Adam", "Adamax"])
def test_another_optimizers_state_is_refused(torch, name, ours):
    model = torch_model()
    optimizer = getattr(torch.optim, name)(model.parameters())
    with pytest.raises(ValueError, match=f"with {name}, tx with {ours}"):
        pytorch.from_torch(model, optimizer, params=template(), tx=getattr(pytorch, ours)())


def test_bfloat16_round_trips(torch):
    model, tx = torch_model().bfloat16(), pytorch.Adam()
    optimizer = torch.optim.Adam(model.parameters())
    torch_train(model, optimizer, 0, 2)
    here = pytorch.from_torch(model, optimizer, params=template(jnp.bfloat16), tx=tx)
    assert here.params["conv"]["kernel"].dtype == jnp.bfloat16
    there = pytorch.to_torch(model, optimizer, params=here.params, tx=tx, opt_state=here.opt_state)
    torch.testing.assert_close(there.model, model.state_dict(), rtol=0, atol=0)
    state = optimizer.state_dict()["state"]
    torch.testing.assert_close(there.optimizer["state"], state, rtol=0, atol=0, check_dtype=False)


def test_loading_runs_no_code(torch, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"model": Trap()}, tmp_path / "new")
    (tmp_path / "old").write_bytes(pickle.dumps(Trap(), protocol=2))
    for name in "new", "old":
        with pytest.raises(ValueError, match="Python objects"):
            pytorch.from_torch(tmp_path / name, params={})
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("length", [0, 3, 500])
def test_a_truncated_file_is_named(torch, tmp_path, length):
    path = tmp_path / "model.pt"
    torch.save(torch_model().state_dict(), path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"model\.pt is damaged"):
        pytorch.load(path)


def test_the_recording_is_what_pytorch_does():
    now, then = json.loads(record())["runs"], json.loads(problem.RECORDED.read_text())["runs"]
    assert_close([run["100"] for run in now], [run["100"] for run in then], 1e-10)


def test_lbfgs_with_a_line_search_a_full_history_and_a_frozen_layer(torch):
    settings = {"max_iter": 2, "max_eval": 20, "history_size": 3, "line_search_fn": "strong_wolfe"}

    def build():
        model = torch_model()
        model.conv.requires_grad_(False)
        return model, torch.optim.LBFGS(model.parameters(), **settings)

    tx = optax.chain(pytorch.LBFGS(**settings))
    train = trainer(tx, frozen=lambda w: w | {"conv": {"bias": None, "kernel": None}})
    model, optimizer = build()
    torch_train(model, optimizer, 0, 4)
    here = pytorch.from_torch(model, optimizer, params=template(), tx=tx, frozen="conv")
    with pytest.raises(ValueError, match=r"also moves some of embed\.weight"):
        pytorch.from_torch(model, optimizer, params=template(), tx=tx, frozen="embed")
    params, state = train(here.params, here.opt_state, 4, 6)
    other, resumed = build()
    there = pytorch.to_torch(other, resumed, params=params, tx=tx, opt_state=state, frozen="conv")
    other.load_state_dict(there.model)
    resumed.load_state_dict(there.optimizer)
    torch_train(other, resumed, 6, 8)
    torch_train(model, optimizer, 4, 8)
    assert_close(weights(other), weights(model), 1e-10)
