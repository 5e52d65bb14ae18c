"""Padding a tokenizer's batches further, for a model whose results that does not change."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._padding import Padding, padded_to
from optim_jax._trees import PyTree
from optim_jax.pytorch.tensors import is_tensor, to_numpy
from optim_jax.pytorch.tracing import check
from optim_jax.pytorch.tracing.arguments import Arguments
from optim_jax.pytorch.tracing.snapshot import Snapshot

_MASK = "attention_mask"
_TRIAL_ROWS = 2
_TRIAL_PLACES = 3


@dataclasses.dataclass(frozen=True)
class TokenPadding:
    """Pads each dict in a batch that has an ``attention_mask``, and no array that is unheard of.

    Attributes:
        padding: The value for each key.
        keys: The example's keys.
        shapes: Those of the example's rows. Data of one fixed length need no padding.
        widens_output: Whether some output has an entry for each token.
    """

    padding: Padding
    keys: Collection[str]
    shapes: dict[str, tuple[int, ...]]
    widens_output: bool

    def __call__(self, batch: PyTree) -> PyTree:
        if isinstance(batch, tuple | list) and batch and isinstance(batch[0], dict):
            return type(batch)([self(batch[0]), *batch[1:]])
        if not isinstance(batch, dict) or _MASK not in batch:
            return batch
        own = {key: x for key, x in batch.items() if key in self.padding.values}
        if all(x.shape[1:] == self.shapes[key] for key, x in own.items()):
            return batch
        others = jax.tree.leaves([x for key, x in batch.items() if key not in self.keys])
        if any(x.ndim != 2 for x in own.values()) or any(jnp.ndim(x) > 1 for x in others):
            return batch
        return batch | self.padding(own)


def padding_for(snapshot: Snapshot, arguments: Arguments, tolerance: float) -> TokenPadding | None:
    """A Hugging Face model's padding, if a trial on the example shows it to be harmless."""
    example = arguments.example
    found = (getattr(module, "config", None) for module in snapshot.model.modules())
    configs = [x for x in found if hasattr(x, "model_type")]
    if not configs or not isinstance(example, dict) or not {"input_ids", _MASK} <= set(example):
        return None
    example = jax.tree.map(lambda x: to_numpy(x) if is_tensor(x) else x, example)
    token = next(iter(_settings(configs, "pad_token_id")), 0)
    values = {"input_ids": token, "decoder_input_ids": token, "labels": -100}
    values |= dict.fromkeys([_MASK, f"decoder_{_MASK}", "token_type_ids", "position_ids"], 0)
    values = {
        key: value
        for key, value in values.items()
        if np.ndim(example.get(key)) == 2 and (key != "labels" or example[key].dtype.kind == "i")
    }
    longest = min(_settings(configs, "max_position_embeddings", "max_seq_len"), default=None)
    rows = len(example["input_ids"])

    def cut(key: str, x: Any) -> Any:
        x = x[:_TRIAL_ROWS] if np.shape(x)[:1] == (rows,) else x
        return x[:, : longest - _TRIAL_PLACES] if key in values and longest else x

    short = {key: cut(key, x) for key, x in example.items()}
    long = short | {
        key: padded_to(short[key], short[key].shape[1] + _TRIAL_PLACES, value)
        for key, value in values.items()
    }
    try:
        before, after = (check.outputs_of(snapshot, arguments, x) for x in (short, long))
    except (RuntimeError, ValueError, IndexError):  # it takes no other lengths
        return None
    for name, x in before.items():
        if check.difference(after[name][tuple(map(slice, x.shape))], x) > tolerance:
            return None
    widens = any(after[name].shape != x.shape for name, x in before.items())
    shapes = {key: example[key].shape[1:] for key in values}
    return TokenPadding(Padding(values, longest), set(example), shapes, widens)


def _settings(configs: list[Any], *names: str) -> list[int]:
    values = (getattr(config, name, None) for config in configs for name in names)
    return [x for x in values if isinstance(x, int) and x > 0]
