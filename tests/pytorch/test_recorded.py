"""Runs recorded from PyTorch by record.py."""

import jax
import numpy as np
import pytest

from optim_jax import pytorch
from tests.helpers import assert_close
from tests.pytorch.problem import halving, loss_options, loss_with, recorded, template, trainer

RECORDED = recorded()


@pytest.mark.parametrize("run", RECORDED["runs"], ids=lambda run: run["name"])
def test_a_run_here_passes_through_pytorchs_checkpoint_and_resumes_from_it(run, x64):
    settings, middle = run["settings"], run[50]
    tx = getattr(pytorch, run["name"])(**settings | {"lr": halving(settings["lr"])})
    train = trainer(tx, loss_with(**loss_options(run["name"], settings)))
    start = pytorch.from_torch(RECORDED["start"], params=template()).params
    end = pytorch.from_torch(run[100], params=template()).params

    assert_close(train(start, tx.init(start), 0, 100)[0], end, 1e-10)

    here = pytorch.from_torch(**middle, params=template(), tx=tx, step=50)
    assert_close(train(here.params, here.opt_state, 50, 100)[0], end, 1e-10)

    params, state = train(start, tx.init(start), 0, 50)
    assert_close(here.opt_state.last_rate, state.last_rate, rtol=1e-6)
    blank = jax.tree.map(np.zeros_like, middle["model"])
    groups = [group | {"lr": 7.0} for group in middle["optimizer"]["param_groups"]]
    there = pytorch.to_torch(
        blank, {"state": {}, "param_groups": groups}, params=params, tx=tx, opt_state=state
    )
    assert_close(there.model, middle["model"], 1e-10)
    assert there.optimizer["param_groups"][0]["lr"] == settings["lr"] / 4
    expected = {
        key: {name: value for name, value in entry.items() if name != "al"}  # scratch space
        for key, entry in middle["optimizer"]["state"].items()
    }
    assert_close(there.optimizer["state"], expected, 1e-10, rtol=1e-10)
