"""A resumed run is the saved one, or says how it differs, or is refused."""

import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optim_jax as oj
from optim_jax._json import outline
from optim_jax.checkpoint import settings
from optim_jax.checkpoint.store import Store
from optim_jax.models import GPT, as_function
from optim_jax.registry import OPTIMIZERS
from tests.helpers import assert_close

WEIGHTS = {"a": np.full((2, 2), 0.5, "f4"), "b": np.ones(2, "f4")}
BATCH = np.ones((4, 2), "f4")
inject = optax.inject_hyperparams


def network(p, x, activation=jax.nn.relu, gain=1.5):
    return gain * jnp.mean(activation(x @ p["a"]) @ p["b"])


def described(tx=None, fn=network, params=WEIGHTS, batch=BATCH, **options):
    step = oj.make_train_step(fn, tx or optax.identity(), **options)
    return settings.describe(step.config, params, None, outline(batch))


def changes(old, new):
    return "; ".join(settings.check(old, new, allow_changes=False))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (oj.pytorch.AdamW(0.1), oj.pytorch.Adam(0.1)),
        (oj.pytorch.AdamW(0.1, weight_decay=0.1), oj.pytorch.Adam(0.1, weight_decay=0.1)),
        (optax.adamw(0.1), optax.adam(0.1)),
        (optax.adam(0.1), optax.adamax(0.1)),
        (optax.sgd(0.1, 0.9), optax.sgd(0.1, 0.9, nesterov=True)),
        (oj.sgd(0.1), oj.adam(0.1)),
    ],
)
def test_another_rule_is_refused(old, new):
    with pytest.raises(oj.CheckpointError, match=r"another rule.*allow_changes=True"):
        changes(described(old), described(new))


@pytest.mark.parametrize(
    ("build", "old", "new", "said"),
    [
        (oj.adam, 0.01, 0.1, "learning_rate was 0.01 and is 0.1$"),
        (optax.adam, 0.01, 0.1, "rate.* was 0.01 and is 0.1$"),
        (lambda n: oj.sgd(optax.cosine_decay_schedule(0.1, n)), 50, 70, "was 50 and is 70$"),
        (lambda x: oj.pytorch.AdamW(0.1, weight_decay=x), 0.02, 0.03, "was 0.02 and is 0.03$"),
        (lambda x: inject(optax.sgd)(0.1, x), 0.5, 0.9, "^momentum was 0.5 and is 0.9$"),
    ],
)
def test_another_number_in_a_rule_is_named(build, old, new, said):
    assert re.search(said, changes(described(build(old)), described(build(new))))


@pytest.mark.slow
def test_every_optimizer_is_known_and_another_rate_is_never_another_rule():
    methods = {"downpour": oj.downpour, "eamsgd": oj.eamsgd}
    for name, build in (OPTIMIZERS | methods).items():
        options = {"params": {"a": WEIGHTS["a"]}, "workers": 2 if name in methods else None}
        old, same, new = (described(build(rate), **options) for rate in (0.25, 0.25, 1))
        assert old["optimizer"], name
        assert old == same
        assert "0.25" in changes(old, new), name


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [oj.on_server, lambda tx: optax.apply_if_finite(tx, 3)])
def test_another_schedule_inside_a_wrapper_is_no_other_rule(wrap):
    schedules = optax.cosine_decay_schedule(0.1, 9), optax.linear_schedule(0.1, 0, 9)
    old, new = (described(wrap(oj.adam(x)), workers=2) for x in schedules)
    assert "schedule" in changes(old, new)


def gpt(heads=2, dropout=0.1, **options):
    model = GPT(16, context=8, layers=1, heads=heads, width=8, dropout=dropout, rngs=nnx.Rngs(0))
    forward, params, _ = as_function(model)
    criterion = optax.softmax_cross_entropy_with_integer_labels
    tokens = np.zeros((2, 4), int)
    return described(None, forward, params, (tokens, tokens), criterion=criterion, **options)


@pytest.mark.slow
def test_other_heads_are_refused_and_other_dropout_or_precision_is_named():
    old = gpt()
    with pytest.raises(oj.CheckpointError, match="other heads"):
        changes(old, gpt(heads=4))
    assert "0.9 and is 0.8" in changes(old, gpt(dropout=0.2))
    assert "compute_dtype was None and is bfloat16" in changes(old, gpt(compute_dtype="bfloat16"))
    elsewhere = old | {"environment": "jax 0.1 on tpu"}
    assert "perhaps only because it ran with jax 0.1" in changes(elsewhere, gpt(heads=4))


def test_another_model_is_refused_and_the_same_one_in_other_words_is_not():
    def reworded(p, x):
        hidden = jax.checkpoint(jax.jit(jax.nn.relu))(jnp.einsum("ri,ij->rj", x, p["a"]))
        return 1.5 * jnp.mean(hidden.dot(p["b"])), {"extra": jnp.tanh(hidden) @ p["a"]}

    def drawing(rows):
        return lambda p, _, key: network(p, jax.random.uniform(key, (rows, 2)))

    def convolution(dilation):
        def fn(p, x):
            arguments = x.T[None], p["a"][None], (1,), "SAME", None, (dilation,)
            return jax.lax.conv_general_dilated(*arguments).sum()

        return described(fn=fn)

    old = described()
    assert changes(old, described(fn=reworded)) == ""
    assert "1.5 and is 2.5" in changes(old, described(fn=lambda p, x: network(p, x, gain=2.5)))
    assert "another way" in changes(described(fn=drawing(4)), described(fn=drawing(8)))
    with pytest.raises(oj.CheckpointError, match="activations had none, now tanh"):
        changes(old, described(fn=lambda p, x: network(p, x, jnp.tanh)))
    with pytest.raises(oj.CheckpointError, match=r"dilation \[2\]"):
        changes(convolution(1), convolution(2))


def train(folder, tx, epochs, fn=network, batch=BATCH, allow=False, hooks=(), **options):
    hooks = [oj.hooks.Checkpoint(folder, resume=True, allow_changes=allow), *hooks]
    return oj.Engine(fn, tx, hooks=hooks, **options).train(WEIGHTS, [batch] * 2, epochs=epochs)


def slope(p, _):
    """Each update lowers ``b`` by the rate."""
    return p["b"].sum()


def test_a_new_injected_rate_applies_and_one_that_a_hook_set_stays(tmp_path, caplog):
    class Halve:
        def attach(self, engine):
            @engine.on("end_epoch")
            def halve(run):
                run.state.opt_state.hyperparams["learning_rate"] /= 2

    train(tmp_path, inject(optax.sgd)(1.0), 1, slope, hooks=[Halve()])
    assert train(tmp_path, inject(optax.sgd)(1.0), 2, slope).state.params["b"][0] == 1 - 2 - 1
    assert caplog.messages == ["the run goes on with other settings: epochs was 1 and is 2"]
    assert train(tmp_path, inject(optax.sgd)(10.0), 3, slope).state.params["b"][0] == -22
    assert "learning_rate was 1 and is 10" in caplog.text


@pytest.mark.slow
def test_a_refusal_changes_nothing_and_the_user_can_overrule_it(tmp_path, caplog):
    first = train(tmp_path / "run", oj.pytorch.AdamW(0.1), 1).state
    with pytest.raises(oj.CheckpointError, match="another rule"):
        train(tmp_path / "run", oj.pytorch.Adam(0.1), 2)
    assert Store(tmp_path / "run").numbers() == [1]
    shutil.copytree(tmp_path / "run", tmp_path / "copy")

    run = train(tmp_path / "run", oj.pytorch.Adam(0.1), 2, allow=True)
    expected = oj.Engine(network, oj.pytorch.Adam(0.1)).train(first, [BATCH] * 2, epochs=2)
    assert_close(run.state, expected.state)
    caplog.clear()
    train(tmp_path / "run", oj.pytorch.Adam(0.1), 2, batch=np.ones((6, 2), "f4"))
    assert not caplog.messages

    tx = optax.sgd(lambda count: count, momentum=0.0)
    run = train(tmp_path / "copy", tx, 2, slope, allow=True)
    assert_close(run.state.params["b"], first.params["b"] - 2 - 3, 1e-6)
    assert "starts afresh" in caplog.text


@pytest.mark.slow
def test_options_and_schedules_come_and_go(tmp_path, caplog):
    def b(*arguments, **options):
        return train(tmp_path, *arguments, slope, **options).state.params["b"][0]

    plateau = oj.hooks.ReduceLROnPlateau("examples", factor=0.5, patience=0)
    assert b(optax.sgd(1.0), 1, accumulate=2, average=oj.EMA(0.5)) == 0
    assert b(optax.sgd(1.0), 2) == -2
    assert "accumulate was 2 and is 1" in caplog.text
    assert b(optax.sgd(lambda count: count), 3) == -2 - 3 - 4
    assert b(optax.sgd(1.0), 5, accumulate=3, hooks=[plateau]) == -11
    assert b(optax.sgd(1.0), 6, l2=0.0, clip_norm=100.0) == -12  # the lowered rate stays
    assert "clip_norm was None and is 100.0" in caplog.text
