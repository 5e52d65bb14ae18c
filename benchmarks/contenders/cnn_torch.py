"""The text CNN written the usual way in PyTorch."""

import numpy as np
import torch
from torch import nn

from benchmarks.contenders.torch_device import DEVICE
from benchmarks.racing.harness import Work
from benchmarks.racing.workload import CLIP, L2, RATE, Workload


class TextCNN(nn.Module):
    def __init__(self, load: Workload) -> None:
        super().__init__()
        self.embed = nn.Embedding(load.vocabulary, 100)
        self.project = nn.Linear(100, 200)
        self.conv = nn.Conv1d(200, 1000, 2)
        self.hidden = nn.Linear(1000, 1000)
        self.output = nn.Linear(1000, int(load.labels.max()) + 1)
        self.load_state_dict(
            {
                f"{module}.{'bias' if name == 'bias' else 'weight'}": torch.tensor(
                    w.T if name == "kernel" else w
                )
                for module, weights in load.weights().items()
                for name, w in weights.items()
            }
        )

    def forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        embedded = self.embed(tokens) * (tokens > 1)[..., None]
        features = torch.tanh(self.project(embedded))
        padding = torch.arange(tokens.shape[1] - 1, device=DEVICE) >= lengths[:, None] - 1
        if torch.compiler.is_compiling():  # Conv1d would be compiled anew for each length
            windows = torch.cat([features[:, :-1], features[:, 1:]], 2)
            kernel = self.conv.weight.transpose(1, 2).flatten(1)
            scores = nn.functional.linear(windows, kernel, self.conv.bias)
            pooled = scores.masked_fill(padding[..., None], -torch.inf).max(1).values
        else:
            scores = self.conv(features.transpose(1, 2))
            pooled = scores.masked_fill_(padding[:, None], -torch.inf).max(2).values
        return self.output(torch.tanh(self.hidden(torch.tanh(pooled))))


def _tensors(load: Workload, rows: np.ndarray) -> list[torch.Tensor]:
    return [torch.from_numpy(x).to(DEVICE) for x in load.padded(rows)]


def train(load: Workload, *, by_length: bool = False, compiled: bool = False) -> Work:
    torch.set_flush_denormal(True)  # as XLA does; weights that decay would slow PyTorch down
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # it would go on eagerly, in silence
    model = TextCNN(load).to(DEVICE)
    weights = list(model.parameters())
    optimizer = torch.optim.Adam(weights, RATE, fused=True)
    forward = torch.compile(model, dynamic=len(set(map(len, load.rows))) > 1) if compiled else model
    rng = np.random.default_rng(0)

    def step(rows: np.ndarray) -> torch.Tensor:
        tokens, lengths, labels = _tensors(load, rows)
        with torch.autocast(DEVICE, torch.bfloat16, load.bfloat16):
            loss = nn.functional.cross_entropy(forward(tokens, lengths), labels)
        optimizer.zero_grad()
        loss.backward()
        with torch.no_grad():
            torch._foreach_add_([w.grad for w in weights], weights, alpha=L2)
        nn.utils.clip_grad_norm_(weights, CLIP, foreach=True)
        optimizer.step()
        return loss.detach()

    return Work(
        lambda: [step(rows) for rows in load.batches(rng, by_length=by_length)][-1].item(),
        lambda: [step(rows) for rows in load.probes()][-1].item(),
    )


def predict(load: Workload, *, by_length: bool = False) -> Work:
    model = TextCNN(load).to(DEVICE).eval()
    batches = load.batches(np.random.default_rng(0), by_length=by_length)

    @torch.inference_mode()
    def run() -> float:
        best = [model(*_tensors(load, rows)[:2]).log_softmax(1).amax(1) for rows in batches]
        return torch.cat(best).mean().item()

    return Work(run, run)
