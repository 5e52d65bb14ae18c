"""The ResNet, the LSTM and the encoder written the usual way in PyTorch, with fused AdamW."""

import itertools
from collections import OrderedDict

import torch
from torch import nn

from benchmarks.contenders import networks
from benchmarks.contenders.networks import CLASSES, VOCABULARY
from benchmarks.contenders.torch_device import DEVICE
from benchmarks.racing.harness import Work


def _normed(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs)))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = _normed(inputs, outputs, 3, 1 if inputs == outputs else 2)
        self.second = _normed(outputs, outputs, 3)
        self.shortcut = nn.Identity() if inputs == outputs else _normed(inputs, outputs, 1, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, sizes: networks.ResNet) -> None:
        super().__init__()
        self.stem = _normed(3, sizes.channels[0], 3)
        pairs = itertools.pairwise(sizes.channels[:1] + sizes.channels)
        self.blocks = nn.Sequential(*itertools.starmap(Block, pairs))
        self.head = nn.Linear(sizes.channels[-1], CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.stem(x).relu_()).mean((2, 3)))


class LSTM(nn.Module):
    def __init__(self, sizes: networks.LSTM) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, sizes.features)
        self.lstm = nn.LSTM(sizes.features, sizes.hidden, sizes.layers, batch_first=True)
        self.head = nn.Linear(sizes.hidden, CLASSES)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.tokens(ids))[0][:, -1])


class Encoder(nn.Module):
    def __init__(self, sizes: networks.Encoder) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, sizes.width)
        self.positions = nn.Embedding(sizes.length, sizes.width)
        settings = sizes.width, sizes.heads, 4 * sizes.width, 0.0, "gelu"
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(*settings, batch_first=True) for _ in range(sizes.layers)
        )
        self.head = nn.Linear(sizes.width, CLASSES)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions.weight
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=ids == 0)
        return self.head(x[:, 0])


def train(network: networks.Network, *, compiled: bool = False) -> Work:
    torch.set_flush_denormal(True)
    kinds = {networks.ResNet: ResNet, networks.LSTM: LSTM, networks.Encoder: Encoder}
    model = kinds[type(network)](network)
    weights = {name: torch.tensor(w) for name, w in networks.weights_of(network).items()}
    model.load_state_dict(model.state_dict() | weights)
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), networks.RATE, fused=True)
    forward, batches = torch.compile(model) if compiled else model, networks.batches_of(network)

    def run() -> float:
        for batch in batches:
            inputs, labels = (torch.from_numpy(x).to(DEVICE) for x in batch)
            loss = nn.functional.cross_entropy(forward(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    return Work(run, run)
