"""The way back into the user's own model, optimizer and scheduler."""

import copy

import numpy as np
import optax
import pytest
import torch
from torch import nn

import optim_jax as oj
from tests.pytorch.modules import architectures
from tests.pytorch.modules.training import criterion, imported, our_steps, torch_steps

pytestmark = pytest.mark.torch


def normed():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(12, 3))
    model[0].bias.requires_grad_(False)
    return architectures.Case(
        model, lambda: (torch.randn(8, 2, 5), torch.randint(3, (8,))), "classes"
    )


def adamw(model):
    weights = list(model.parameters())
    groups = [{"params": [w for w in weights if (w.ndim > 1) == is_matrix]} for is_matrix in (0, 1)]
    optimizer = torch.optim.AdamW([groups[0] | {"weight_decay": 0}, groups[1]], weight_decay=0.1)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 40)


def sgd(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.95**step)


def start(build, optimize):
    torch.manual_seed(0)
    case = build()
    return case, *optimize(case.model), [case.batch() for _ in range(30)]


@pytest.mark.parametrize(
    ("build", "optimize", "options"),
    [
        (normed, adamw, {}),
        (normed, sgd, {"average": oj.EMA(0.9)}),
        pytest.param(architectures.bert, adamw, {}, marks=pytest.mark.frameworks),
    ],
)
def test_ten_steps_there_ten_here_and_ten_there_equal_thirty_there(build, optimize, options, x64):
    torch.set_default_dtype(torch.float64)
    try:
        stayed, *parts, batches = start(build, optimize)
        case, optimizer, scheduler, _ = start(build, optimize)
    finally:
        torch.set_default_dtype(torch.float32)
    expected = torch_steps(stayed, parts[0], batches, parts[1], 0.5)
    weights = list(case.model.parameters())

    losses = torch_steps(case, optimizer, batches[:10], scheduler, 0.5)
    run = imported(case, optimizer, batches[0], scheduler=scheduler, max_norm=0.5)
    state, here = our_steps(case, run, batches[10:20], **options)
    run.write_back(state)
    losses += here + torch_steps(case, optimizer, batches[20:], scheduler, 0.5)

    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-8)
    close = {"rtol": 0, "atol": 1e-8}
    torch.testing.assert_close(case.model.state_dict(), stayed.model.state_dict(), **close)
    torch.testing.assert_close(*(x.state_dict()["state"] for x in (optimizer, parts[0])), **close)
    assert scheduler.last_epoch == 30
    assert all(a is b for a, b in zip(weights, case.model.parameters(), strict=True))


@pytest.fixture
def begun():
    case, _, _, batches = start(normed, sgd)
    optimizer = torch.optim.Adam(case.model.parameters(), 0.01)
    return case, optimizer, imported(case, optimizer, batches[0]), batches[:4]


def test_from_workers_with_a_chain_and_a_lowered_rate(begun):
    case, optimizer, run, batches = begun
    tx = optax.chain(optax.clip(1.0), run.tx)
    engine = oj.Engine(run.forward, tx, criterion=criterion, workers=2, adjustable_rate=True)
    state = engine.step.scale_rate(engine.train(run, batches).state, 0.5)
    run.write_back(state)
    np.testing.assert_array_equal(case.model[3].weight.detach(), state.params["3.weight"][0])
    assert case.model[1].num_batches_tracked == optimizer.state[case.model[3].bias]["step"] == 4
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.005)


def test_diloco_trains_it_and_its_centre_goes_back(begun):
    case, optimizer, run, batches = begun
    tx = oj.diloco(oj.pytorch.Adam(0.01), oj.pytorch.SGD(0.7, 0.9, nesterov=True), period=3)
    engine = oj.Engine(run.forward, tx, criterion=criterion, workers=2)
    result = engine.train(run.params, batches, epochs=10, model_state=run.model_state)
    assert result.history[-1]["loss"] < 0.7 * result.history[0]["loss"]
    with pytest.raises(ValueError, match="each worker has a model of its own"):
        run.write_back(result.state)
    params, model_state = engine.step.eval_model(result.state)
    run.write_back(params, model_state=model_state)
    ours, _ = run.forward(params, batches[0][0], model_state=model_state)
    np.testing.assert_allclose(case.model.eval()(batches[0][0]).detach(), ours, atol=1e-5)
    assert not optimizer.state


def test_nothing_is_changed_if_anything_does_not_fit(begun):
    case, optimizer, run, batches = begun
    before = copy.deepcopy(case.model.state_dict())
    step = oj.make_train_step(run.forward, oj.sgd(0.1), criterion=criterion)
    batch = [x.numpy() for x in batches[0]]
    other, _ = step(step.init(run.params, model_state=run.model_state), batch)
    waiting, _ = our_steps(case, run, batches[:3], accumulate=2)
    wrong = other.params | {"3.bias": np.ones(7)}
    for state, options, message in [
        (other, {}, r"not one of run\.tx"),
        (other.params, {}, r"lack 1\.num_batches_tracked|lack 1\.running_mean"),
        (wrong, {"model_state": other.model_state}, r"shape of 3\.bias"),
        (waiting, {}, "still wait for their update"),
    ]:
        with pytest.raises(ValueError, match=message):
            run.write_back(state, **options)
    torch.testing.assert_close(case.model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state


def test_batch_statistics_are_measured_as_update_bn_does(begun):
    case, _, run, batches = begun
    engine = oj.Engine(run.forward, run.tx, criterion=criterion)
    measured = engine.batch_statistics(run.params, batches, model_state=run.model_state)
    torch.optim.swa_utils.update_bn(batches, case.model)
    np.testing.assert_allclose(measured["1.running_var"], case.model[1].running_var, rtol=1e-3)
