"""What an imported model does in training and evaluation, and what the import refuses."""

import collections
import copy
import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

import optim_jax as oj
from optim_jax import pytorch
from optim_jax.pytorch.operations import registry
from tests.helpers import assert_close
from tests.pytorch.modules.architectures import Case, Tagger, tagger
from tests.pytorch.modules.training import imported, largest_error, our_steps, torch_steps

pytestmark = pytest.mark.torch
KEY = jax.random.key(0)


class Net(nn.Module):
    """A module of these parts, whose ``forward`` is ``call(self, ...)``."""

    def __init__(self, call, **parts):
        super().__init__()
        self.call, self.a, self.b = call, nn.Linear(4, 4), nn.Linear(4, 4)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.call(self, *args, **kwargs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows(count=6):
    return torch.randn(count, 4), torch.randint(4, (count,))


def assert_follows(model, batches=None, **options):
    """Train for some steps on both sides, with a decay that would move what has no gradient."""
    case, batches = Case(model, None, "classes"), batches or [rows() for _ in range(4)]
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0.5)
    run = imported(case, optimizer, batches[0])
    state, losses = our_steps(case, run, batches, **options)
    np.testing.assert_allclose(losses, torch_steps(case, optimizer, batches), atol=1e-5)
    assert largest_error(model, state) < 1e-5
    return run, state


@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norm_keeps_its_statistics_and_its_count_with_a_short_last_batch(momentum):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=momentum))
    run, state = assert_follows(model, [rows(), rows(), rows(3)])
    assert state.model_state["1.num_batches_tracked"] == 3
    x = rows()[0]
    output, after = run.forward(state.params, x, model_state=state.model_state)
    np.testing.assert_allclose(output, model.eval()(x).detach(), atol=1e-5)
    assert jax.tree.all(jax.tree.map(np.array_equal, after, state.model_state))


def test_a_layer_that_is_kept_in_evaluation_mode_stays_so():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4))
    counts = assert_follows(model)[1].model_state
    assert (counts["1.num_batches_tracked"], counts["2.num_batches_tracked"]) == (0, 4)


def test_tied_weights_are_one_leaf():
    model = Net(lambda m, x: m.b(m.a(x).tanh()))
    model.b.weight = model.a.weight
    assert list(assert_follows(model)[0].params) == ["a.weight", "a.bias", "b.bias"]


def test_frozen_and_unused_parameters_stay_as_they_are():
    model = Net(lambda m, x: (m.dead(x), m.b(m.a(x)))[1], dead=nn.Linear(4, 1), idle=nn.PReLU())
    model.a.weight.requires_grad_(False)
    run, _ = assert_follows(model, clip_norm=100.0)
    assert run.forward.frozen == ("a.weight", "dead.weight", "dead.bias", "idle.weight")

    def loss(params, batch):
        return run.forward(params, batch, training=True).sum()

    x = rows()[0].numpy()
    grads = jax.grad(loss)(run.params, x)
    by_hand = optax.apply_updates(run.params, run.tx.update(grads, run.opt_state, run.params)[0])
    wrapped = oj.make_train_step(loss, run.tx, l2=0.1)
    other = oj.make_train_step(run.forward, optax.adamw(0.1), criterion=optax.l2_loss)
    states = wrapped(wrapped.init(run), x)[0], other(other.init(run.params), (x, x))[0]
    for params in by_hand, *(state.params for state in states):
        same = [name for name, w in run.params.items() if np.array_equal(w, params[name])]
        assert tuple(same) == run.forward.frozen


def test_padding_idx_gets_no_gradient_but_as_the_tied_output_layer():
    model = Net(lambda m, ids: m.b(m.table(ids)) @ m.table.weight.T, table=nn.Embedding(4, 4, 0))
    assert_follows(model, [(torch.arange(8) % 4, torch.randint(4, (8,)))] * 3)


def teaching(model, x):
    with torch.no_grad():
        target = model.b(x)
        model.mean.lerp_(x.mean(0), 0.25)
    model.last = x.mean(0).detach()
    y = checkpoint(model.a, x, use_reentrant=False)
    return y * target + y.data * (2 * y).detach_() + model.mean + model.last


def test_no_grad_detach_and_buffers_of_the_models_own():
    model = Net(teaching)
    model.register_buffer("mean", torch.zeros(4))
    model.register_buffer("last", torch.zeros(4), persistent=False)
    model.register_buffer("fixed", torch.zeros(4), persistent=False)
    model.register_buffer("mask", torch.full((4,), -torch.inf))
    case, batches = Case(model, None, "classes"), [rows() for _ in range(3)]
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    run = imported(case, optimizer, batches[0])
    assert (sorted(run.model_state), run.forward.frozen) == (
        ["last", "mask", "mean"],
        ("b.weight", "b.bias"),
    )
    state, _ = our_steps(case, run, batches)
    torch_steps(case, optimizer, batches)
    for name, x in (state.params | state.model_state).items():
        np.testing.assert_allclose(x, (model.state_dict() | {"last": model.last})[name], atol=1e-6)


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_parametrizations(wrap):
    assert_follows(nn.Sequential(wrap(nn.Linear(4, 4))))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.GRU(4, 2, 2, bidirectional=True, bias=False),
        lambda: nn.RNN(4, 4, 2, nonlinearity="relu"),
        lambda: nn.LSTM(4, 5, 2, proj_size=2, bidirectional=True),
    ],
)
def test_recurrent_layers_on_packed_sequences(layer):
    def call(model, x, lengths):
        y, last = model.rnn(rnn.pack_padded_sequence(x, lengths.tolist(), enforce_sorted=False))
        h = last[0] if isinstance(last, tuple) else last
        return rnn.pad_packed_sequence(y, padding_value=0.5, total_length=6)[0].sum(0) + h.sum()

    def batch():
        return (torch.randn(5, 3, 4), torch.randint(1, 5, (3,))), torch.randint(4, (3,))

    assert_follows(Net(call, rnn=layer()), [batch() for _ in range(3)])


def test_a_condition_that_pytorch_would_assert_gives_nan():
    (ids, lengths), _ = tagger().batch()
    run = pytorch.from_torch(Tagger(0.5), example=(ids, lengths))
    assert np.isfinite(run.forward(run.params, (ids, lengths))).all()
    assert np.isnan(run.forward(run.params, (ids, lengths.clamp(max=7)))).all()
    with pytest.raises(ValueError, match="the longest row fills the input"):
        pytorch.from_torch(Tagger(), example=(ids, lengths.clamp(max=7)))


def test_dropout_comes_from_the_key_and_only_in_training():
    model = Net(lambda m, x: torch.stack([m.drop(x), m.drop(x)]), drop=nn.Dropout(0.25)).eval()
    run, x = pytorch.from_torch(model, example=torch.ones(2000)), np.ones(2000, "f4")
    first, again, other = (
        run.forward(run.params, x, key=jax.random.key(i), training=True) for i in (0, 0, 1)
    )
    assert np.array_equal(first, again)
    assert min(np.mean(first != other), np.mean(first[0] != first[1])) > 0.3
    np.testing.assert_allclose([np.mean(first == 0), first.max()], [0.25, 4 / 3], atol=0.02)
    assert (run.forward(run.params, x) == 1).all()
    with pytest.raises(ValueError, match=r"in drop \(Dropout\).*pass key="):
        run.forward(run.params, x, training=True)


def test_the_model_is_left_as_it_was_and_later_changes_to_it_do_not_matter():
    def call(model, x):
        model.calls += 1
        model.seen.append(x)
        return model.norm(model.a(x.mul_(model.factor)))

    model = Net(call, norm=nn.BatchNorm1d(4), drop=nn.Dropout().eval(), calls=0, seen=[], factor=2)
    before, x = copy.deepcopy(model), rows()[0]
    example, generator = x.clone(), torch.get_rng_state()
    run = pytorch.from_torch(model, example=example)
    torch.testing.assert_close(
        (model.state_dict(), example), (before.state_dict(), x), rtol=0, atol=0
    )
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert (model.calls, model.seen, model.a.weight.grad) == (0, [], None)
    assert torch.equal(generator, torch.get_rng_state())
    model.half().factor = 3
    model.a.reset_parameters()
    output, _ = run.forward(run.params, x[:2], model_state=run.model_state)
    np.testing.assert_allclose(output, before.eval()(x[:2]).detach(), atol=1e-6)


def test_hooks_and_wrappers():
    model = Net(lambda m, x: m.b(m.a(x)))
    model.a.register_forward_hook(lambda _, __, y: model.b(y))
    run = pytorch.from_torch(nn.DataParallel(torch.compile(model)), example=(x := rows()[0]))
    np.testing.assert_allclose(run.forward(run.params, x), model(x).detach(), atol=1e-6)
    assert list(run.params) == list(dict(model.named_parameters()))


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Fields:
    pair: Pair
    nothing: None = None


def test_the_forms_of_inputs_and_outputs():
    class Features(nn.Module):
        def forward(self, features, power=1):
            joined = torch.cat(list(features.values())) ** power
            return Fields(Pair({"joined": joined}, [joined.sum().item(), 3]))

    features = {"z": torch.tensor([2.0]), "a": torch.tensor([3.0])}
    for example, power in (features, 1), ({"features": features, "power": 2}, 2):
        forward = pytorch.from_torch(Features(), example=example).forward
        inputs = jax.tree.map(np.asarray, features if power == 1 else {"features": features})
        output = jax.jit(forward)({}, inputs)
        assert output.pair.first["joined"].tolist() == [2**power, 3**power]
        assert (output.nothing, list(output), output[0].second) == (
            None,
            ["pair"],
            [2**power + 3**power, 3],
        )


def test_only_the_position_that_is_read_is_computed():
    def call(model, x):
        y = model.norm(x + model.b(model.a(x).relu()) * model.gain)
        return y[:, -2] + (y.mean(1) if model.pools else 0)

    def work(pools):
        gain = nn.Parameter(torch.randn(50, 1))
        model = Net(call, norm=nn.LayerNorm(4), gain=gain, pools=pools)
        run, _ = assert_follows(model, [(x := torch.randn(6, 50, 4), rows()[1])])
        return jax.jit(run.forward).lower(run.params, x.numpy()).cost_analysis()["flops"]

    assert work(False) < work(True) / 10


def test_it_works_under_vmap_and_has_second_derivatives(x64):
    parts = nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.GELU(), nn.ConvTranspose1d(4, 1, 2, 2)
    model, x = nn.Sequential(*parts).double(), torch.randn(3, 2, 5, dtype=torch.float64)
    run = pytorch.from_torch(model, example=x)
    each = jax.vmap(run.forward, (None, 0))(run.params, x.numpy()[:, None])
    np.testing.assert_allclose(each[:, 0], model(x).detach(), atol=1e-12)
    ours = jax.jit(jax.hessian(lambda x: jnp.sum(run.forward(run.params, x) ** 2)))(x.numpy())
    theirs = torch.autograd.functional.hessian(lambda x: (model(x) ** 2).sum(), x)
    np.testing.assert_allclose(ours, theirs, atol=1e-10)


def test_lbfgs_follows_pytorch_with_a_frozen_layer(x64):
    model = Net(lambda m, x, y: nn.functional.mse_loss(m.b(m.a(x).tanh()), y)).double()
    model.a.bias.requires_grad_(False)
    batch = tuple(torch.randn(2, 20, 4, dtype=torch.float64))
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.LBFGS(trained, max_iter=5, line_search_fn="strong_wolfe")
    run = pytorch.from_torch(model, optimizer, example=batch)
    own = oj.Engine(run.forward, run.tx).train(run, [batch] * 2).state
    wrapped = oj.Engine(lambda p, x: run.forward(p, x), run.tx).train(run, [batch] * 2).state

    def closure():
        optimizer.zero_grad()
        (loss := model(*batch)).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    assert max(largest_error(model, own), largest_error(model, wrapped)) < 1e-8


@pytest.fixture
def own_rules(monkeypatch):
    monkeypatch.setattr(registry, "_LOWERINGS", dict(registry._LOWERINGS))


@torch.library.custom_op("tests::reverse", mutates_args=())
def reverse(x: torch.Tensor, strength: float) -> torch.Tensor:
    return x.clone()


reverse.register_fake(lambda x, strength: torch.empty_like(x))
reverse.register_autograd(lambda _, grad: (-0.5 * grad, None))


def test_unknown_operations_are_listed_and_can_be_registered(own_rules):
    inner = Net(lambda m, x: torch.special.erfcx(m.a(x).abs()))
    model = Net(lambda m, x: m.b(reverse(m.inner(x), 0.5)), inner=inner)
    with pytest.raises(ValueError, match="unknown operations") as error:
        pytorch.from_torch(model, example=rows()[0])
    assert "aten.special_erfcx.default, in inner (Net)" in str(error.value)
    assert "tests.reverse.default, in the model itself" in str(error.value)

    pytorch.register_op("tests::reverse")(lambda x, s: jax.lax.stop_gradient(x + s * x) - s * x)
    pytorch.register_op("aten.special_erfcx")(lambda x: 1.001 * jnp.exp(x * x) * jax.lax.erfc(x))
    with pytest.raises(ValueError, match="in evaluation, the outputs here differ from PyTorch's"):
        pytorch.from_torch(model, example=rows()[0])
    pytorch.register_op(torch.ops.aten.special_erfcx)(lambda x: jnp.exp(x * x) * jax.lax.erfc(x))
    assert_follows(model)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def test_a_backward_of_its_own_is_refused_even_beside_dropout():
    model = Net(lambda m, x: m.b(m.drop(Reverse.apply(m.a(x)))), drop=nn.Dropout())
    with pytest.raises(ValueError, match=r"gradients here differ.*a\.weight.*backward of Reverse"):
        pytorch.from_torch(model, example=rows()[0])
    assert pytorch.from_torch(model, example=rows()[0], may_differ="gradients").forward.frozen == ()


def branching(model, x):
    if x.sum() > 0:
        return model.a(x)
    return model.b(x)


def remembering(model, x):
    model.hidden = model.a(x + getattr(model, "hidden", 0)).detach()
    return model.b(model.hidden)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            branching,
            r"control flow depends on the data at .*test_import.py:\d+, `if x.sum\(\) > 0:`",
        ),
        (lambda m, x: m.a(x)[x > 0], r"shape that aten.index.Tensor gives in the model itself"),
        (lambda m, x: m.a(x) * random.random(), "draws from Python's or NumPy's"),
        (lambda m, x: m.a(x) * np.random.rand(), "draws from Python's or NumPy's"),
        (
            lambda m, x: torch.tensor(m.a(x).numpy(force=True)),
            r"cannot be exported at .*test_import",
        ),
        (lambda m, x: x @ m.a.weight.data.clamp_(-0.1, 0.1), r"changes a\.weight in its forward"),
        (lambda m, x: torch.distributions.Normal(m.a(x), 1), "returns a Normal"),
        (remembering, "keeps a state that is no buffer"),
        (
            lambda m, x: rnn.pack_padded_sequence(x, x[0].long()).data.sum(),
            "a packed sequence's data",
        ),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        pytorch.from_torch(Net(call), example=rows()[0])


def test_other_inputs_may_not_train_what_the_example_left_unused():
    model = Net(lambda m, x, extra=None: m.a(x) if extra is None else m.b(extra))
    run, x = pytorch.from_torch(model, example=rows()[0]), rows()[0]
    np.testing.assert_allclose(run.forward(run.params, (x, x)), model(x, x).detach(), atol=1e-6)
    with pytest.raises(ValueError, match=r"trains b\.weight, b\.bias, which on the example"):
        run.forward(run.params, (x, x), training=True)


def test_mistaken_arguments():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), rows()[0]
    sharing = Net(None)
    sharing.a.weight.data = sharing.b.weight.data
    for arguments, options, message in [
        ((model,), {}, "either example= .* or params="),
        ((model.state_dict(),), {"example": x}, "needs the live"),
        ((model,), {"example": x, "rename": {"0": "a"}}, "go with params="),
        ((model,), {"example": "text"}, "has no tensor"),
        ((model,), {"example": x[:, :3]}, "cannot be exported"),
        ((copy.deepcopy(model).double(),), {"example": x}, "has 64 bits"),
        ((nn.LazyLinear(3),), {"example": x}, "no values yet"),
        ((torch.jit.script(model),), {"example": x}, "is TorchScript"),
        ((sharing,), {"example": x}, "share their memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            pytorch.from_torch(*arguments, **options)
    run = pytorch.from_torch(model, example=x)
    with pytest.raises(ValueError, match=r"model_state must be like run\.model_state"):
        run.forward(run.params, x, model_state=None)
    with pytest.raises(ValueError, match=r"0\.bias has shape \(3,\)"):
        run.forward(run.params | {"0.bias": np.ones(3)}, x, model_state=run.model_state)
    with pytest.raises(ValueError, match="returns no loss"):
        oj.Engine(run.forward, oj.sgd(0.1)).train(run, [x])


def test_a_pickled_model_takes_new_shapes_as_a_worker_on_ray_must():
    from ray import cloudpickle

    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    x = torch.randn(5, 3)
    run = pytorch.from_torch(model, example=x)
    forward = cloudpickle.loads(cloudpickle.dumps(run.forward))
    assert_close(forward(run.params, x[:2].numpy()), model(x[:2]).detach().numpy(), 1e-6)
