"""One grammar chooses parameters in every argument."""

import jax
import numpy as np
import pytest

import optim_jax as oj

PARAMS = {name: {"bias": 1.0, "kernel": 1.0} for name in ("a", "b[0]")}
CHOSEN = {
    "*/bias": [True, False, True, False],
    "a": [True, True, False, False],
    "a/k*": [False, True, False, False],
    "b[0]": [False, False, True, True],
}


def moved(tx, slope=1.0, **options):
    step = oj.make_train_step(lambda p, _: slope * sum(jax.tree.leaves(p)), tx, **options)
    return [bool(w != 1) for w in jax.tree.leaves(step(step.init(PARAMS), None)[0].params)]


@pytest.mark.parametrize("pattern", CHOSEN)
def test_a_pattern_chooses_the_same_parameters_everywhere(pattern):
    chosen = CHOSEN[pattern]
    assert moved(oj.sgd(0.5), frozen=[pattern]) == [not x for x in chosen]
    assert moved(oj.sgd(0.5), slope=0.0, l2={pattern: 1.0}) == chosen
    assert moved(oj.pytorch.param_groups({pattern: oj.sgd(0.5)}, oj.sgd(0.0))) == chosen


def test_a_pattern_chooses_a_lazy_table():
    lazy = {"*/table": lambda ids: (ids, np.arange(len(ids)))}
    step = oj.make_train_step(lambda p, _: p["a"]["table"].sum(), oj.sgd(1.0), lazy=lazy)
    state, _ = step(step.init({"a": {"table": np.ones(3, "f4")}}), np.array([1]))
    assert state.params["a"]["table"].tolist() == [1, 0, 1]
