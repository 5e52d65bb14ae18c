"""``from_torch`` builds the optimizer, with its groups and its schedule, from what it is given."""

import jax
import numpy as np
import optax
import pytest

import optim_jax as oj
from optim_jax import pytorch
from tests.helpers import assert_close
from tests.pytorch.problem import arrays_of, loss, template, torch_model, torch_train, trainer
from tests.pytorch.schedulers import COMBINED, SINGLE

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("x64")]
SCHEDULERS = SINGLE | COMBINED


@pytest.fixture
def torch():
    """PyTorch keeps some optimizers' scalars in its default dtype."""
    import torch

    torch.set_default_dtype(torch.float64)
    yield torch
    torch.set_default_dtype(torch.float32)


def weights(model):
    return pytorch.from_torch(model, params=template()).params


def grouped(torch, name="AdamW", schedule=None, **settings):
    model = torch_model()
    named = list(model.named_parameters())
    groups = [
        {"params": [x for x in named if "bias" in x[0]], "lr": 0.02},
        {"params": [x for x in named if "bias" not in x[0]]},
    ]
    optimizer = getattr(torch.optim, name)(groups, lr=0.01, **settings)
    return model, optimizer, schedule and SCHEDULERS[schedule](torch.optim.lr_scheduler, optimizer)


def fit(run, start, stop, **options):
    torch_train(*run[:2], start, stop, scheduler=run[2], **options)
    return run


def moved(run, **options):
    return pytorch.from_torch(*run[:2], scheduler=run[2], params=template(), **options)


def check_there_and_back(build, fit=fit, tolerance=1e-10, **options):
    """12 steps in PyTorch, 15 here and 15 more there end where 42 in PyTorch do."""
    there = fit(build(), 0, 12)
    run = moved(there, **options)
    params, state = trainer(run.tx)(run.params, run.opt_state, 12, 27)
    assert_close(params, weights(fit(there, 12, 27)[0]), tolerance)

    again = build()
    here = {"params": params, "tx": run.tx, "opt_state": state}
    back = pytorch.to_torch(*again[:2], scheduler=again[2], **here)
    for part, saved in zip(again, back, strict=True):
        if part is not None:
            part.load_state_dict(saved)
    assert_close(weights(fit(again, 27, 42)[0]), weights(fit(there, 27, 42)[0]), tolerance)


@pytest.mark.parametrize(
    ("name", "schedule", "settings"),
    [
        ("NAdam", "one cycle", {"weight_decay": 0.1}),
        ("RAdam", "warm-up", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("Rprop", None, {}),
        ("ASGD", "longer restarts", {"t0": 5, "lambd": 0.01}),
        ("Adafactor", "python lambda", {"weight_decay": 0.1}),
        ("RMSprop", "cyclic", {"momentum": 0.5, "eps": 0.1}),
        ("Adagrad", "factors", {"lr_decay": 0.1}),
    ],
)
def test_a_run_goes_there_and_back(torch, name, schedule, settings):
    check_there_and_back(lambda: grouped(torch, name, schedule, **settings))


@pytest.mark.parametrize("name", ["step", "one cycle"])
def test_a_scheduler_that_steps_once_an_epoch(torch, name):
    def fit(run, start, stop):
        for t in range(start, stop):
            torch_train(*run[:2], t, t + 1)
            if t % 5 == 4:
                run[2].step()
        return run

    with pytest.raises(ValueError, match="stepped 2 times and the optimizer 12 times"):
        moved(fit(grouped(torch, schedule=name), 0, 12))
    check_there_and_back(lambda: grouped(torch, schedule=name), fit, steps_per_epoch=5)


@pytest.mark.parametrize("name", [x for x in SCHEDULERS if x != "listed lambda"])
def test_a_saved_scheduler_gives_its_rates_or_asks_for_its_function(torch, name):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.Adam(model.named_parameters(), 0.1)
    scheduler = SCHEDULERS[name](torch.optim.lr_scheduler, optimizer)
    model.weight.grad = torch.ones(1, 1)

    def steps(count):
        for _ in range(count):
            optimizer.step()
            scheduler.step()

    steps(23)
    saved = {"params": {"kernel": np.zeros((1, 1))}, "scheduler": scheduler.state_dict()}
    has_function = "lambda" in name or name in ("multiplicative", "scaled cyclic")
    if has_function or name in ("four in turn", "going on", "factors"):
        with pytest.raises(ValueError, match="ass the live scheduler"):
            pytorch.from_torch(model.state_dict(), optimizer.state_dict(), **saved)
        return
    if name in ("cyclic", "two cycles"):
        with pytest.raises(ValueError, match="may_differ='scale_fn'"):
            pytorch.from_torch(model.state_dict(), optimizer.state_dict(), **saved)
        saved["may_differ"] = "scale_fn"
    run = pytorch.from_torch(model.state_dict(), optimizer.state_dict(), **saved)
    params, _ = trainer(run.tx, lambda w, t: w["kernel"].sum())(run.params, run.opt_state, 0, 30)
    steps(30)
    assert_close(params["kernel"], model.weight.detach().numpy(), 1e-12)


def test_muon_beside_adamw_and_sparse_adam(torch):
    def build():
        model = torch_model()
        model.embed.sparse = True
        matrices = [layer.weight for layer in model.fc]
        rest = [*model.conv.parameters(), *(layer.bias for layer in model.fc)]
        return model, [
            torch.optim.Muon(matrices, 0.01),
            torch.optim.AdamW(rest, 0.01),
            torch.optim.SparseAdam(model.embed.parameters(), 0.01),
        ]

    class Together(list):
        def zero_grad(self):
            for optimizer in self:
                optimizer.zero_grad()

        def step(self, closure):
            closure()
            for optimizer in self:
                optimizer.step()

    model, optimizers = build()
    torch_train(model, Together(optimizers), 0, 5)
    run = pytorch.from_torch(model, optimizers, params=template())
    params, state = trainer(run.tx)(run.params, run.opt_state, 5, 10)
    other, fresh = build()
    back = pytorch.to_torch(other, fresh, params=params, tx=run.tx, opt_state=state)
    for part, saved in zip([other, *fresh], [back.model, *back.optimizer], strict=True):
        part.load_state_dict(saved)
    torch_train(other, Together(fresh), 10, 15)
    torch_train(model, Together(optimizers), 5, 15)
    assert_close(weights(other), weights(model), 2**-8 * 0.1)  # of the distance, in bfloat16


def test_a_frozen_layer_stays_and_is_no_part_of_the_clipped_norm(torch):
    def build():
        run = grouped(torch, schedule="cosine")
        run[0].conv.requires_grad_(False)
        return run

    check_there_and_back(build, lambda *x: fit(*x, clip=[0.05]), max_norm=0.05)


def test_what_files_do_not_tell_is_asked_for_by_name(torch, tmp_path):
    model = torch_model()
    optimizer = torch.optim.Adam(model.parameters(), np.float64(0.01))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    fit((model, optimizer, scheduler), 0, 3)
    paths = [tmp_path / name for name in ("model.pt", "optimizer.pt", "scheduler.pt")]
    for part, path in zip((model, optimizer, scheduler), paths, strict=True):
        torch.save(part.state_dict(), path)
    with pytest.raises(ValueError, match="names="):
        moved(paths)
    names = [name for name, _ in model.named_parameters()]
    with pytest.raises(ValueError, match="Pass it as scheduler="):
        moved([*paths[:2], None], names=names)
    assert moved([*paths[:2], None], names=names, may_differ="lr").step == 3
    assert_close(
        arrays_of(moved(paths, names=names)), arrays_of(moved((model, optimizer, scheduler)))
    )


@pytest.mark.parametrize(("name", "steps"), [("SGD", 3), ("SGD", 0), ("Adam", 0)])
def test_a_schedulers_pace_is_asked_for_where_no_count_tells_it(torch, name, steps):
    there = fit(grouped(torch, name, "step"), 0, steps)
    with pytest.raises(ValueError, match="steps_per_epoch="):
        moved(there)
    assert moved(there, steps_per_epoch=1).step == steps
    assert moved(there, steps_per_epoch=4).step == 4 * steps


def test_a_saved_scale_fn_is_asked_for_though_the_first_cycle_hides_it(torch):
    model, optimizer, scheduler = fit(grouped(torch, schedule="scaled cyclic"), 0, 2)
    with pytest.raises(ValueError, match="scale_fn"):
        moved((model, optimizer, scheduler.state_dict()))


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize(
    ("name", "schedule", "ahead"),
    [("SGD", "longer restarts", 0), ("Adam", "restarts", 1), ("Adam", "cosine", 0)],
)
def test_a_loop_that_gives_the_scheduler_fractions_of_an_epoch(torch, name, schedule, ahead):
    def fit(run, start, stop):
        for t in range(start, stop):
            torch_train(*run[:2], t, t + 1)
            run[2].step(t // 3 + (t % 3 + ahead) / 3)
        return run

    with pytest.raises(ValueError, match="steps_per_epoch="):
        moved(fit(grouped(torch, name, schedule), 0, 2))
    check_there_and_back(lambda: grouped(torch, name, schedule), fit, steps_per_epoch=3)


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize(
    ("schedule", "epochs", "message"),
    [
        ("longer restarts", [2.0], "also gives it fractions"),
        ("python lambda", [1.5], "cannot trace"),
        ("step", [0, 1], "does not tell the next rate"),
    ],
)
def test_an_epoch_that_does_not_tell_the_next_rates_is_refused(torch, schedule, epochs, message):
    model, optimizer, scheduler = there = grouped(torch, "Adam", schedule)
    torch_train(model, optimizer, 0, 4)
    for epoch in epochs:
        scheduler.step(epoch)
    with pytest.raises(ValueError, match=message):
        moved(there, steps_per_epoch=2)


def test_every_way_into_the_engine_goes_on_with_the_run(torch, tmp_path):
    there = fit(grouped(torch, schedule="one cycle"), 0, 5)
    run = moved(there)
    expected = weights(fit(there, 5, 11)[0])
    batches = [np.array(t) for t in range(5, 11)]
    engine = oj.Engine(loss, run.tx)
    twice = [np.array([t, t]) for t in batches]
    chained = oj.Engine(loss, optax.chain(optax.identity(), run.tx))
    workers = oj.Engine(lambda w, t: loss(w, t[0]), run.tx, workers=2)
    accumulating = oj.Engine(loss, run.tx, accumulate=2, hooks=[oj.hooks.Checkpoint(tmp_path)])
    for result in (
        engine.train(run.params, batches, steps=11),
        engine.train(run, batches),
        chained.train(run, batches),
        workers.train(run.params, twice),
        accumulating.train(run, list(np.repeat(batches, 2)), steps=11),
    ):
        assert_close(
            jax.tree.map(lambda x, w: x.reshape(-1, *w.shape)[0], result.state.params, expected),
            expected,
            1e-10,
        )
        assert np.all(result.state.step == 11)


def test_an_older_adamw_is_not_taken_for_adam_in_silence(torch):
    model, optimizer, _ = fit(grouped(torch, weight_decay=0.1), 0, 2)
    saved = optimizer.state_dict()
    for group in saved["param_groups"]:
        group["lr"] = 0.01
        del group["decoupled_weight_decay"]
    with pytest.warns(UserWarning, match="does not tell Adam from AdamW") as heard:
        moved((model, saved, None), tx=pytorch.Adam(0.01, weight_decay=0.1))
    assert heard[0].filename == __file__
    with pytest.raises(ValueError, match="decoupled_weight_decay"):
        moved((model, saved, None))


@pytest.mark.parametrize("tx", [None, pytorch.LBFGS()], ids=["built", "given"])
def test_an_unknown_setting_is_named(torch, tx):
    model = torch_model()
    saved = torch.optim.LBFGS(model.named_parameters()).state_dict()
    saved["param_groups"][0]["maximize"] = True
    with pytest.raises(ValueError, match="maximize is True in PyTorch"):
        moved((model, saved, None), tx=tx)


def test_what_has_no_equivalent_is_refused(torch):
    class Sign(torch.optim.SGD):
        def step(self, closure=None):
            pass

    class Wavy(torch.optim.lr_scheduler.StepLR):
        def get_lr(self):
            return [0.1, 0.2]

    model, optimizer, _ = grouped(torch)
    with pytest.raises(ValueError, match="Sign has a step of its own"):
        moved((model, Sign(model.parameters()), None))
    with pytest.raises(ValueError, match="Wavy, which has rates of its own"):
        moved((model, optimizer, Wavy(optimizer, 2)))
    with pytest.raises(ValueError, match="ReduceLROnPlateau"):
        moved((model, optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)))
    with pytest.raises(ValueError, match="with Adam, tx with RAdam"):
        moved((model, optimizer, None), tx=pytorch.RAdam())


def test_optaxs_muon_in_one_group_is_no_schedule(torch):
    model = torch_model()
    optimizer = torch.optim.SGD(model.conv.parameters(), 0.1, 0.9)
    torch_train(model, optimizer, 0, 2)
    groups = {"conv": pytorch.SGD(0.1, 0.9), "fc/*/kernel": optax.contrib.muon(0.1)}
    tx = pytorch.param_groups(groups, optax.set_to_zero())
    assert moved((model, optimizer, None), tx=tx).step is None


def test_the_prefixes_of_compile_and_ddp_are_understood(torch):
    model = torch_model()
    wrapped = torch.compile(torch.nn.DataParallel(model))
    optimizer = torch.optim.Adam(wrapped.named_parameters())
    torch_train(model, optimizer, 0, 2)
    assert next(iter(wrapped.state_dict())).startswith("_orig_mod.module.")
    run = moved((wrapped.state_dict(), optimizer.state_dict(), None))
    assert_close(arrays_of(run), arrays_of(moved((model, optimizer, None))))
    assert_close(
        arrays_of(run), arrays_of(moved((model.state_dict(), optimizer.state_dict(), None)))
    )
    assert list(pytorch.to_torch(wrapped, params=run.params).model) == list(wrapped.state_dict())
