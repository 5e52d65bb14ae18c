"""Unmodified PyTorch models, trained with AdamW in PyTorch and through ``from_torch``."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contenders import networks
from benchmarks.racing.harness import Work

RATE = 1e-4
Batch = dict[str, np.ndarray]


class Model(NamedTuple):
    """``build`` gives a module whose output has its loss. Without dropout, the two sides agree."""

    build: Callable[[], Any]
    batch: Callable[[np.random.Generator], Batch]
    steps: int = 4
    has_dropout: bool = False


def _transformers(name: str, **settings: Any) -> Any:
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def _gpt2(width: int, dropout: float = 0.0) -> Any:
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 8000, "n_embd": width, "n_layer": 4, "n_head": 4, "n_positions": 128}
    return _transformers("GPT2LMHeadModel", **sizes, **rates, bos_token_id=0, eos_token_id=0)


def _distilgpt2(**settings: Any) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **settings)


def _bert(width: int, dropout: float = 0.0) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 8000}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 4}
    rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
    return _transformers("BertForSequenceClassification", **sizes, **rates)


def _resnet18() -> Any:
    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "num_labels": 10}
    return _transformers("ResNetForImageClassification", layer_type="basic", **sizes)


def _tagger(features: int, hidden: int, layers: int) -> Any:
    from torch import nn

    class Tagger(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words = nn.Embedding(networks.VOCABULARY, features)
            self.lstm = nn.LSTM(features, hidden, layers, batch_first=True, bidirectional=True)
            self.tags = nn.Linear(2 * hidden, networks.CLASSES)

        def forward(self, ids: Any, labels: Any) -> Any:
            scores = self.tags(self.lstm(self.words(ids))[0])
            return {"loss": nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten())}

    return Tagger()


def _text(rows: int, length: int, rng: np.random.Generator) -> Batch:
    ids = rng.integers(1, 8000, (rows, length))
    return {"input_ids": ids, "labels": ids}


def _labelled_texts(rows: int, length: int, rng: np.random.Generator) -> Batch:
    mask = np.arange(length) < rng.integers(length // 2, length + 1, (rows, 1))
    ids = _text(rows, length, rng)["input_ids"] * mask
    return {"input_ids": ids, "attention_mask": mask * 1, "labels": rng.integers(2, size=rows)}


def _images(rows: int, side: int, rng: np.random.Generator) -> Batch:
    images = rng.standard_normal((rows, 3, side, side), np.float32)
    return {"pixel_values": images, "labels": rng.integers(10, size=rows)}


def _tagged(rows: int, length: int, rng: np.random.Generator) -> Batch:
    ids = rng.integers(networks.VOCABULARY, size=(rows, length))
    return {"ids": ids, "labels": ids % networks.CLASSES}


_NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
MODELS = {
    "GPT-2, 4 layers of width 128, batch 8 by 128": Model(
        partial(_gpt2, 128), partial(_text, 8, 128)
    ),
    "distilgpt2, batch 8 by 128": Model(
        partial(_distilgpt2, **_NO_DROPOUT), partial(_text, 8, 128), 1
    ),
    "distilgpt2 with its dropout": Model(_distilgpt2, partial(_text, 8, 128), 1, True),
    "BERT, 4 layers of width 256, batch 16 by 64": Model(
        partial(_bert, 256), partial(_labelled_texts, 16, 64)
    ),
    "That BERT with its dropout": Model(
        partial(_bert, 256, 0.1), partial(_labelled_texts, 16, 64), 4, True
    ),
    "ResNet-18, batch 32 of 32 by 32": Model(_resnet18, partial(_images, 32, 32), 2),
    "ResNet-18, batch 8 of 128 by 128": Model(_resnet18, partial(_images, 8, 128), 2),
    "Bidirectional LSTM, 1 by 128 units, batch 32 by 64": Model(
        partial(_tagger, 64, 128, 1), partial(_tagged, 32, 64)
    ),
    "Bidirectional LSTM, 2 by 256 units, batch 32 by 32": Model(
        partial(_tagger, 256, 256, 2), partial(_tagged, 32, 32)
    ),
}


def _start(name: str) -> tuple[Any, list[Batch]]:
    import torch

    torch.manual_seed(0)
    model, rng = MODELS[name], np.random.default_rng(0)
    return model.build().train(), [model.batch(rng) for _ in range(model.steps)]


def ours(name: str) -> Work:
    """The import is left to the first run, and so counts as warm-up."""
    import torch

    import optim_jax as oj

    model, batches = _start(name)
    step = state = None

    def run() -> float:
        nonlocal step, state
        if step is None:
            optimizer = torch.optim.AdamW(model.parameters(), RATE)
            imported.append(oj.pytorch.from_torch(model, optimizer, example=batches[0]))
            step = oj.make_train_step(imported[0].forward, imported[0].tx)
            state = step.init(imported[0])
        for batch in batches:
            state, metrics = step(state, batch)
        return float(metrics["loss"])

    imported: list[Any] = []  # a user keeps it too, for the way back
    return Work(run, None if MODELS[name].has_dropout else run)


def in_torch(name: str) -> Work:
    import torch

    from benchmarks.contenders.torch_device import DEVICE

    torch.set_flush_denormal(True)
    model, batches = _start(name)
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), RATE, fused=True)

    def run() -> float:
        for batch in batches:
            loss = model(**{k: torch.from_numpy(x).to(DEVICE) for k, x in batch.items()})["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    return Work(run, None if MODELS[name].has_dropout else run)
