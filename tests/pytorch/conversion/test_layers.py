"""Real architectures move in one call, and follow PyTorch's loss for 50 more steps."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import optim_jax as oj
from optim_jax import pytorch
from tests.helpers import assert_close

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("x64")]
WIDTH, DOUBLE = 8, {"param_dtype": jnp.float64}
_rng = np.random.default_rng(0)
SEQUENCES = _rng.normal(size=(5, 2, 6, 4, WIDTH))  # batches of inputs and targets
IMAGES = _rng.normal(size=(5, 2, 6, 4, 4, 3))


def torch_losses(model, optimizer, scheduler, batches, start, stop, clip=None):
    import torch

    losses = []
    for t in range(start, stop):
        x, y = torch.tensor(batches[t % len(batches)])
        optimizer.zero_grad()
        output = model(x)
        output = output[0] if isinstance(output, tuple) else output
        (loss := ((output[..., : y.shape[-1]] - y) ** 2).mean()).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return losses


def squared_error(output, y):
    return jnp.mean((output[..., : y.shape[-1]] - y) ** 2)


def check_move(build, apply, params, batches=SEQUENCES, model_state=None, clip=None, **naming):
    """15 steps in PyTorch, 50 here and 10 more there follow a run that never left."""
    there = build()
    torch_losses(*there, batches, 0, 15, clip)
    model, optimizer, scheduler = there
    run = pytorch.from_torch(
        model,
        optimizer,
        scheduler=scheduler,
        params=params,
        model_state=model_state,
        max_norm=clip,
        **naming,
    )
    expected = torch_losses(*there, batches, 15, 75, clip)

    step = oj.make_train_step(apply, run.tx, criterion=squared_error)
    state = step.init(run.params)
    losses = []
    for t in range(15, 65):
        state, metrics = step(state, tuple(batches[t % len(batches)]))
        losses.append(float(metrics["loss"]))
    assert_close(losses, expected[:50], 1e-9)

    model, optimizer, scheduler = again = build()
    back = pytorch.to_torch(
        model,
        optimizer,
        scheduler=scheduler,
        params=state.params,
        model_state=state.model_state,
        tx=run.tx,
        opt_state=state.opt_state,
        **naming,
    )
    for part, saved in zip(again, (back.model, back.optimizer, back.scheduler), strict=True):
        if part is not None:
            part.load_state_dict(saved)
    assert_close(torch_losses(*again, batches, 65, 75, clip), expected[50:], 1e-9)
    return run


def of_linen(net):
    params = jax.eval_shape(net.init, jax.random.key(0), SEQUENCES[0, 0])["params"]
    return lambda params, x: net.apply({"params": params}, x), params


def of_nnx(net):
    graph, params, rest = nnx.split(net, nnx.Param, ...)
    return lambda params, x: nnx.merge(graph, params, rest, copy=True)(x), nnx.to_pure_dict(params)


class LinenEncoder(linen.Module):
    @linen.compact
    def __call__(self, x):
        attention = linen.MultiHeadDotProductAttention(2, name="self_attn", **DOUBLE)
        x = linen.LayerNorm(1e-5, name="norm1", **DOUBLE)(x + attention(x))
        hidden = linen.relu(linen.Dense(16, name="linear1", **DOUBLE)(x))
        x += linen.Dense(WIDTH, name="linear2", **DOUBLE)(hidden)
        return linen.LayerNorm(1e-5, name="norm2", **DOUBLE)(x)


def plain_attention(query, key, value, **_):
    """Without dropout, NNX would call JAX's attention, whose softmax is in float32."""
    return linen.dot_product_attention(query, key, value)


class NnxEncoder(nnx.Module):
    def __init__(self):
        shared = {"rngs": nnx.Rngs(0), **DOUBLE}
        self.self_attn = nnx.MultiHeadAttention(
            2, WIDTH, decode=False, attention_fn=plain_attention, **shared
        )
        self.linear1, self.linear2 = (
            nnx.Linear(WIDTH, 16, **shared),
            nnx.Linear(16, WIDTH, **shared),
        )
        self.norm1, self.norm2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, **shared) for _ in range(2))

    def __call__(self, x):
        x = self.norm1(x + self.self_attn(x))
        return self.norm2(x + self.linear2(nnx.relu(self.linear1(x))))


def torch_encoder():
    import torch

    torch.manual_seed(0)
    return torch.nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=True).double()


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_a_transformer_encoder_with_adamw_groups_and_one_cycle(library):
    import torch

    def build():
        model = torch_encoder()
        groups = [
            {"params": [w for w in model.parameters() if w.ndim > 1], "weight_decay": 0.1},
            {"params": [w for w in model.parameters() if w.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, eps=1e-6)
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.02], 90)

    check_move(build, *(of_linen(LinenEncoder()) if library == "linen" else of_nnx(NnxEncoder())))


def test_adafactor_steps_on_the_packed_matrix_of_attention():
    import torch

    def build():
        model = torch_encoder()
        return model, torch.optim.Adafactor(model.parameters(), eps=(1e-6, 1e-3)), None

    apply, params = of_linen(LinenEncoder())
    check_move(build, apply, params)
    with pytest.raises(ValueError, match="Leave out tx="):
        pytorch.from_torch(*build()[:2], params=params, tx=pytorch.Adafactor(eps=(1e-6, 1e-3)))


def recurrent(kind, **options):
    def build():
        import torch

        torch.manual_seed(0)
        model = getattr(torch.nn, kind)(WIDTH, WIDTH, batch_first=True, **options).double()
        return model, torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.01), None

    return build


def nnx_gru(rngs):
    cell = nnx.GRUCell(WIDTH, WIDTH, rngs=rngs, **DOUBLE)
    cell.dense_h = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs, **DOUBLE)
    return cell


def nnx_cell(kind):
    return lambda rngs: kind(WIDTH, WIDTH, rngs=rngs, dtype=jnp.float64, **DOUBLE)


@pytest.mark.parametrize(
    ("kind", "cell"),
    [("LSTM", linen.OptimizedLSTMCell), ("GRU", linen.GRUCell), ("RNN", linen.SimpleCell)],
)
def test_recurrent_layers_in_linen_with_clipping(kind, cell):
    check_move(recurrent(kind), *of_linen(linen.RNN(cell(WIDTH, **DOUBLE))), clip=0.05)


@pytest.mark.parametrize(
    ("kind", "cell"),
    [("LSTM", nnx_cell(nnx.LSTMCell)), ("LSTM", nnx_cell(nnx.OptimizedLSTMCell)), ("GRU", nnx_gru)],
)
def test_recurrent_layers_in_nnx(kind, cell):
    check_move(recurrent(kind), *of_nnx(nnx.RNN(cell(nnx.Rngs(0)))))


def test_two_layers_in_both_directions():
    def layer():
        return linen.Bidirectional(*(linen.RNN(linen.LSTMCell(WIDTH, **DOUBLE)) for _ in range(2)))

    apply, params = of_linen(linen.Sequential([layer(), layer()]))
    model = recurrent("LSTM", num_layers=2, bidirectional=True)()[0]
    run, x = pytorch.from_torch(model, params=params), SEQUENCES[0, 0]
    expected = model(model.weight_ih_l0.new_tensor(x))[0].detach().numpy()
    assert_close(apply(run.params, x), expected, 1e-12)


def test_a_summed_bias_is_refused_where_it_would_drift():
    model, optimizer, _ = recurrent("LSTM")()
    params = of_linen(linen.RNN(linen.LSTMCell(WIDTH, **DOUBLE)))[1]
    options = {"params": params, "tx": pytorch.Adam(0.01, weight_decay=0.01)}
    with pytest.raises(ValueError, match="To be exact, leave out tx="):
        pytorch.from_torch(model, optimizer, **options)
    with pytest.raises(ValueError, match="twice as fast"):
        pytorch.from_torch(model, optimizer, ignore="bias_hh_l0", **options)
    params = of_nnx(nnx.RNN(nnx.GRUCell(WIDTH, WIDTH, rngs=nnx.Rngs(0))))[1]
    with pytest.raises(ValueError, match=r"cell\.dense_h = nnx\.Linear"):
        pytorch.from_torch(recurrent("GRU")()[0], params=params)


def test_an_lstm_goes_on_from_a_checkpoint_of_the_engine(tmp_path):
    apply, params = of_linen(linen.RNN(linen.OptimizedLSTMCell(WIDTH, **DOUBLE)))
    model, optimizer, _ = there = recurrent("LSTM")()
    torch_losses(*there, SEQUENCES, 0, 5)
    run, batches = pytorch.from_torch(model, optimizer, params=params), list(map(tuple, SEQUENCES))
    for epochs in 1, 2:
        hooks = [oj.hooks.Checkpoint(tmp_path, resume=True)]
        engine = oj.Engine(apply, run.tx, criterion=squared_error, hooks=hooks)
        history = engine.train(run, batches, epochs=epochs).history
    assert_close(history[-1]["loss"], np.mean(torch_losses(*there, SEQUENCES, 5, 15)[5:]), 1e-6)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x):
        def layer(i, x):
            x = linen.Conv(3, (3, 3), use_bias=False, name=f"conv{i}", **DOUBLE)(x)
            options = {"momentum": 0.9, "force_float32_reductions": False, **DOUBLE}
            return linen.BatchNorm(False, name=f"bn{i}", **options)(x)

        return linen.relu(x + layer(2, linen.relu(layer(1, x))))


def test_a_resnet_block_with_sgd_and_milestones():
    import torch
    from torch import nn

    class TorchBlock(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.conv2 = (nn.Conv2d(3, 3, 3, padding=1, bias=False) for _ in range(2))
            self.bn1, self.bn2 = nn.BatchNorm2d(3), nn.BatchNorm2d(3)

        def forward(self, x):
            x = x.permute(0, 3, 1, 2)
            change = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return (x + change).relu().permute(0, 2, 3, 1)

    first = TorchBlock().double()

    def build():
        model = copy.deepcopy(first)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-3)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [10, 30, 70], 0.5)

    def apply(params, x, model_state):
        return Block().apply({"params": params, **model_state}, x, mutable=["batch_stats"])

    state = jax.eval_shape(Block().init, jax.random.key(0), IMAGES[0, 0])
    assert check_move(build, apply, state.pop("params"), IMAGES, state).step == 15


def test_a_layout_divides_a_tensor_and_its_moments():
    import torch

    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(WIDTH, 2 * WIDTH, bias=False), torch.nn.GLU())
        return model.double(), torch.optim.RAdam(model.parameters(), 0.01), None

    def apply(params, x):
        return x @ params["value"] * jax.nn.sigmoid(x @ params["gate"])

    params = dict.fromkeys(["value", "gate"], np.zeros((WIDTH, WIDTH)))
    halves = {"0.weight": lambda w: {"value": w[:WIDTH].T, "gate": w[WIDTH:].T}}
    check_move(build, apply, params, layouts=halves)
    lossy = {"0.weight": lambda w: dict.fromkeys(params, w[:WIDTH].T)}
    with pytest.raises(ValueError, match="must only rearrange"):
        pytorch.from_torch(build()[0], params=params, layouts=lossy)
