"""The constructors' checks, clipping and parameter groups."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optim_jax as oj
from optim_jax.pytorch import SGD, clip_grad_norm, param_groups
from tests.helpers import assert_close, descend


@pytest.mark.parametrize(
    ("name", "arguments", "culprit"),
    [
        ("SGD", {"nesterov": True}, "nesterov"),
        ("SGD", {"maximize": "false"}, "maximize"),
        ("Adam", {"betas": (1.0, 0.9)}, r"betas\[0\]"),
        ("AdamW", {"betas": 0.9}, "betas must be a pair"),
        ("AdamW", {"weight_decay": -1}, "weight_decay"),
        ("Adamax", {"betas": (0.9, -1)}, r"betas\[1\]"),
        ("Adagrad", {"initial_accumulator_value": -1}, "initial_accumulator_value"),
        ("Adadelta", {"rho": 2}, "rho"),
        ("RMSprop", {"alpha": -1}, "alpha"),
        ("LBFGS", {"line_search_fn": "exact"}, "line_search_fn"),
    ],
)
def test_bad_arguments_are_named_through_the_registry(name, arguments, culprit):
    with pytest.raises(ValueError, match=culprit):
        oj.make_optimizer({"name": f"pytorch.{name}", **arguments})


def test_weight_decay_asks_for_the_parameters():
    tx, w = oj.pytorch.AdamW(), jnp.ones(2)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(w, tx.init(w))


def test_centred_rmsprop_survives_a_variance_that_rounds_below_zero():
    slopes, tx = jnp.linspace(100.0, 5000.0, 1000), oj.pytorch.RMSprop(alpha=0.5, centered=True)
    w, state = descend(tx, lambda w: slopes @ w, jnp.zeros(1000), 60)
    assert (state.mean_square < state.mean**2).any()
    assert jnp.isfinite(w).all()


@jax.jit
def clipped(grads, bound, order):
    return clip_grad_norm(bound, order).update(grads, ())[0]


@given(
    st.lists(st.integers(-1000, 1000), min_size=3, max_size=3),
    st.sampled_from([1e-8, 1.0, 1e30]),
    st.floats(1e-6, 100),
    st.sampled_from([0.5, 1.0, 2.0, 7.0, np.inf]),
)
def test_clipping_follows_pytorchs_formula_even_where_powers_overflow(ints, scale, bound, order):
    g = scale * np.array(ints)
    expected = g * min(1, bound / (np.linalg.norm(g, order) + 1e-6))
    assert_close(clipped([g[:2], g[2]], bound, order), [expected[:2], expected[2]], rtol=1e-5)


@pytest.mark.parametrize(("size", "dtype"), [(1e19, jnp.float32), (100, jnp.float16)])
def test_the_default_norm_survives_overflow(size, dtype):
    g, _ = clip_grad_norm(1.0).update(jnp.array([3 * size, 4 * size], dtype), ())
    assert g.dtype == dtype
    assert_close(g, np.array([0.6, 0.8]), 1e-3)


PARAMS = {"fc": {"kernel": 1.0, "bias": 1.0}, "fc2": [1.0, 1.0], "embed": {"embedding": None}}


def test_the_first_group_that_matches_wins():
    groups = {("*/bias", "fc2/1"): SGD(2.0), "fc": optax.set_to_zero(), "embed": SGD(3.0)}
    tx = param_groups(groups, default=SGD(1.0))
    updates, state = jax.jit(tx.update)(PARAMS, tx.init(PARAMS), PARAMS)
    assert_close(updates, PARAMS | {"fc": {"kernel": 0.0, "bias": -2.0}, "fc2": [-1.0, -2.0]})
    assert optax.tree.get(oj.clear_history(state).inner_states["default"], "last_rate") == 1.0


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"bias": SGD(), "*": SGD()}, "'bias', which matches none of .*fc/bias"),
        ({"*": SGD(), "fc": SGD()}, "earlier groups take every parameter of fc"),
        ({"fc": SGD()}, "no group has fc2/0, fc2/1;"),
        ({"*": {"lr": 0.1}}, "each group needs an optimizer"),
        ({0: SGD()}, "groups takes strings"),
        ([{"params": "fc"}], "groups must map patterns"),
    ],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(ValueError, match=message):
        param_groups(groups).init(PARAMS)
