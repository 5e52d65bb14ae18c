"""The GPT written the usual way in PyTorch, with its fused attention and its fused AdamW."""

from typing import Any

import torch
from torch import nn

from benchmarks.contenders.gpt import CLIP, DECAY, RATE, Shape
from benchmarks.contenders.torch_device import DEVICE
from benchmarks.racing.harness import Work


def _linear(weights: dict[str, Any]) -> nn.Linear:
    layer = nn.Linear(*weights["kernel"].shape)
    state = {"weight": weights["kernel"].T, "bias": weights["bias"]}
    layer.load_state_dict({name: torch.tensor(w) for name, w in state.items()})
    return layer


def _norm(weights: dict[str, Any]) -> nn.LayerNorm:
    layer = nn.LayerNorm(len(weights["scale"]))
    state = {"weight": weights["scale"], "bias": weights["bias"]}
    layer.load_state_dict({name: torch.tensor(w) for name, w in state.items()})
    return layer


class Block(nn.Module):
    def __init__(self, weights: dict[str, Any], heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(
            _norm(weights["attention_norm"]), _linear(weights["query_key_value"])
        )
        self.output = _linear(weights["attention_output"])
        self.mlp = nn.Sequential(
            _norm(weights["mlp_norm"]),
            _linear(weights["mlp_hidden"]),
            nn.GELU("tanh"),
            _linear(weights["mlp_output"]),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*parts.unbind(), is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        weights = shape.weights()
        self.tokens = nn.Parameter(torch.tensor(weights["tokens"]["embedding"]))
        self.positions = nn.Parameter(torch.tensor(weights["positions"]["embedding"]))
        blocks = (Block(block, shape.heads) for block in weights["blocks"].values())
        self.layers = nn.Sequential(*blocks, _norm(weights["norm"]))

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = self.layers(nn.functional.embedding(tokens, self.tokens) + self.positions)
        return nn.functional.cross_entropy((x @ self.tokens.T).flatten(0, 1), targets.flatten())


def train(shape: Shape, *, compiled: bool = False) -> Work:
    torch.set_flush_denormal(True)
    model = GPT(shape).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)
    forward, batches = torch.compile(model) if compiled else model, shape.batches()

    def run() -> float:
        for batch in batches:
            with torch.autocast(DEVICE, torch.bfloat16, shape.bfloat16):
                loss = forward(*(torch.from_numpy(x).to(DEVICE) for x in batch))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
            optimizer.step()
        return loss.item()

    return Work(run, run)
