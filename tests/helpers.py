import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax


def reference(name):
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())


def reference_loss(problem):
    """The loss of batch ``k % 7`` of a recorded problem."""
    x, y = jnp.array(problem["x"]), jnp.array(problem["y"])
    return lambda w, k: 0.5 * jnp.mean((jnp.tanh(x[k % 7] @ w) - y[k % 7]) ** 2)


def descend(tx, loss, params, steps):
    """Take ``steps`` steps on ``loss`` and return the parameters and the state."""

    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0]


def assert_close(actual, expected, atol=0.0, rtol=0.0):
    """Compare two pytrees leaf by leaf. NaN equals nothing. The default is exact equality."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(e)
        a, e = (np.asarray(x).astype(complex if np.iscomplexobj(x) else float) for x in (a, e))
        np.testing.assert_allclose(a, e, atol=atol, rtol=rtol, equal_nan=False)
