"""Finite gradients of any size leave finite weights, wherever PyTorch's are finite."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import optim_jax as oj
from optim_jax.registry import SPECS

# Each of our rules, with the optimizer of PyTorch's that has its equation or is nearest to it.
OURS = {
    "sgd": (oj.sgd(0.1, momentum=0.9), "SGD", {"lr": 0.1, "momentum": 0.9}),
    "msgd": (oj.msgd(0.1, momentum=0.9), "SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    "adam": (oj.adam(), "Adam", {}),
    "adamax": (oj.adamax(), "Adamax", {}),
    "adagrad": (oj.adagrad(), "Adagrad", {}),
    "adadelta": (oj.adadelta(), "Adadelta", {}),
    "rmsprop": (oj.rmsprop(), "RMSprop", {"momentum": 0.9}),
}
VARIANTS = [
    *((x.build.__name__, {}) for x in SPECS.values() if "." in x.name and not x.needs_closure),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"amsgrad": True, "lr": 10.0}),
    ("Adam", {"betas": (0.0, 0.0)}),
    ("Adadelta", {"rho": 1.0}),
    ("Adadelta", {"rho": 0.0}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
]
RULES = OURS | {
    f"pytorch.{name}" + "".join(f"-{x}" for x in options.items()): (
        getattr(oj.pytorch, name)(**options),
        name,
        options,
    )
    for name, options in VARIANTS
}
NORMALIZING = {name: spec.build(1e-3) for name, spec in SPECS.items() if spec.adaptive}
NORMALIZING |= {x: RULES[x][0] for x in RULES if "-" in x and "SGD" not in x and "rho" not in x}
SIZES = [0, 1e-45, 1e-38, 1e-25, 1e-19, 1e-3, 1, 1e10, 1.8e19, 1e20, 1e21, 1e30, 3.4e38]
GRADIENTS = st.lists(
    st.sampled_from([*SIZES, *(-x for x in SIZES)]), min_size=5 * 32, max_size=5 * 32
).map(lambda values: np.array(values, "f4").reshape(5, 4, 8))
SPIKE = np.tile(np.array([[1], [1e21], [1], [1], [1]], "f4"), 32).reshape(5, 4, 8)


@functools.cache
def weights_after(name):
    tx = RULES[name][0] if name in RULES else NORMALIZING[name]

    def step(carry, g):
        updates, state = tx.update(g, carry[1], carry[0])
        w = optax.apply_updates(carry[0], updates)
        return (w, state), w

    start = jnp.ones((4, 8))
    return jax.jit(lambda gradients: jax.lax.scan(step, (start, tx.init(start)), gradients)[1])


def pytorchs_weights_after(name, gradients):
    import torch

    w, found = torch.ones(4, 8, requires_grad=True), []
    optimizer = getattr(torch.optim, RULES[name][1])([w], **RULES[name][2])
    for g in gradients:
        w.grad = torch.tensor(g).to_sparse(1) if "Sparse" in name else torch.tensor(g)
        optimizer.step()
        found.append(w.detach().numpy().copy())
    return np.array(found)


@pytest.mark.parametrize("name", ["adam", "rmsprop", "adadelta"])
def test_a_spike_leaves_finite_weights(name):
    assert np.isfinite(weights_after(name)(SPIKE)).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", NORMALIZING)
@given(GRADIENTS)
@example(SPIKE)
def test_a_rule_that_normalizes_its_steps_always_leaves_finite_weights(name, gradients):
    assert np.isfinite(weights_after(name)(gradients)).all()


@pytest.mark.torch
@pytest.mark.parametrize("name", RULES)
@given(GRADIENTS)
@example(SPIKE)
def test_weights_are_finite_wherever_pytorchs_are(name, gradients):
    finite = np.isfinite(pytorchs_weights_after(name, gradients))
    assert np.isfinite(weights_after(name)(gradients))[finite].all()


@pytest.mark.torch
@pytest.mark.parametrize("name", ["pytorch.Adam", "pytorch.RMSprop", "pytorch.Adadelta"])
@pytest.mark.parametrize("spike", [1e17, 3e19, 1e21])
def test_after_a_spike_the_weights_are_pytorchs(name, spike):
    gradients = np.where(SPIKE > 1, np.float32(spike), SPIKE)
    expected = pytorchs_weights_after(name, gradients)
    np.testing.assert_allclose(weights_after(name)(gradients), expected, rtol=1e-6)
