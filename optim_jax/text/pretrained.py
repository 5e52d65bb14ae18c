"""Loading an encoder of the BERT family, from a folder or by its name on Hugging Face."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from optim_jax import _checks
from optim_jax._files import local_path
from optim_jax.errors import InputError, MissingExtraError
from optim_jax.models.bert import ACTIVATIONS, BertConfig
from optim_jax.pytorch import from_torch, load
from optim_jax.pytorch.conversion.files import read_json
from optim_jax.pytorch.conversion.tensors import to_numpy
from optim_jax.text import tokenizer_files
from optim_jax.text.encoder import Encoder, shapes_of
from optim_jax.text.tokenizer import Tokenizer, library

_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
_FAMILY = ("bert", "distilbert", *_ROBERTAS)
_EXAMPLE = "sentence-transformers/all-MiniLM-L6-v2"
_MAX_LAYERS = 100
_EMBEDDINGS = {
    "embeddings.word_embeddings": "table",
    "embeddings.position_embeddings": "bert/positions",
    "embeddings.LayerNorm": "bert/norm",
}
# Each layer of a block, with its name in BERT and in DistilBERT.
_BLOCK = {
    "query": ("attention.self.query", "attention.q_lin"),
    "key": ("attention.self.key", "attention.k_lin"),
    "value": ("attention.self.value", "attention.v_lin"),
    "attention_output": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "mlp_hidden": ("intermediate.dense", "ffn.lin1"),
    "mlp_output": ("output.dense", "ffn.lin2"),
    "mlp_norm": ("output.LayerNorm", "output_layer_norm"),
}
_DISTILBERT_SETTINGS = {
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
}


def load_encoder(name: str) -> Encoder:
    """Load the encoder in the folder ``name`` or, if there is none, the hub's of that name."""
    library()  # a missing extra shows before any download
    is_local = (folder := local_path(name)).exists() or name.startswith((".", "~", os.sep))
    if not is_local:
        folder = _download(name, "config.json")
    if not (folder / "config.json").is_file():
        raise InputError(
            f"the encoder {name} is not a folder with a config.json. Give the folder that "
            f"save_pretrained wrote, or a name on Hugging Face such as {_EXAMPLE}"
        )
    try:
        settings = read_json(folder / "config.json")
        config = _config(settings)  # another architecture is refused before its weights come
        if not is_local:
            weights = "model*.safetensors", "model.safetensors.index.json"
            folder = _download(name, *tokenizer_files.FILES, *weights)
            if not any(folder.glob("*.safetensors")):
                folder = _download(name, "pytorch_model*.bin", "pytorch_model.bin.index.json")
        table, params = _converted(load(folder), settings, config)
        if (tokenizer := Tokenizer.of_model(folder)).size > len(table):
            raise ValueError(f"its tokenizer has {tokenizer.size} tokens, its weights {len(table)}")
        context = min(tokenizer_files.longest_text(folder) or config.context, config.context)
        params["positions"] = jax.tree.map(lambda x: x[:context], params["positions"])
        return Encoder(config._replace(context=context), params, table, tokenizer)
    except (ValueError, ImportError) as error:
        raise InputError(f"cannot use the encoder {name}: {error}") from error


def _download(name: str, *patterns: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise MissingExtraError.naming("An encoder", "encoder") from None
    try:
        return Path(str(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns))))
    except Exception as error:  # the hub's client and its HTTP library raise many types
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"{name} is not a folder here, and could not be downloaded from Hugging Face "
            f"({cause}). Check the name and the connection, or give a folder that has the model"
        ) from error


def _config(settings: Mapping[str, Any]) -> BertConfig:
    if (kind := settings.get("model_type", "bert")) not in _FAMILY:
        raise ValueError(
            f"its architecture is {kind}, and only {', '.join(_FAMILY)} can be read. Try {_EXAMPLE}"
        )
    usual = {"position_embedding_type": "absolute", "is_decoder": False, "auto_map": None}
    for key, value in usual.items():
        if (settings.get(key) or value) != value:
            raise ValueError(f"its architecture is not plain {kind}: {key} is {settings[key]}")
    if kind == "distilbert":
        settings = {_DISTILBERT_SETTINGS.get(key, key): x for key, x in settings.items()}
    names = "max_position_embeddings num_hidden_layers num_attention_heads hidden_size"
    sizes = {key: settings.get(key) for key in (*names.split(), "intermediate_size")}
    if odd := [key for key, size in sizes.items() if not isinstance(size, int) or size < 1]:
        raise ValueError(f"its config.json needs a positive whole number for {odd[0]}")
    context, layers, heads, width, hidden = (settings[key] for key in sizes)
    if layers > _MAX_LAYERS:
        raise ValueError(f"it has {layers:,} layers, and the limit is {_MAX_LAYERS}")
    if width % heads:
        raise ValueError(f"its width of {width} is not a multiple of its {heads} heads")
    if (activation := str(settings.get("hidden_act", "gelu"))) not in ACTIVATIONS:
        raise ValueError(f"its activation is {activation}, not one of {', '.join(ACTIVATIONS)}")
    _checks.positive(layer_norm_eps=(epsilon := settings.get("layer_norm_eps", 1e-12)))
    context -= _first_position(settings)
    return BertConfig(context, layers, heads, width, hidden, activation, epsilon)


def _first_position(settings: Mapping[str, Any]) -> int:
    """RoBERTa numbers a text's positions from after the id of its padding."""
    return settings.get("pad_token_id", 1) + 1 if settings.get("model_type") in _ROBERTAS else 0


def _converted(
    saved: Mapping[str, Any], settings: Mapping[str, Any], config: BertConfig
) -> tuple[np.ndarray, Any]:
    """The table of token embeddings, and the weights of a ``Bert``."""
    is_distilled = settings.get("model_type") == "distilbert"
    blocks = "transformer.layer" if is_distilled else "encoder.layer"
    weights = _encoder_part(saved, blocks)
    rename = _EMBEDDINGS | {
        f"{blocks}.*.{theirs[is_distilled]}": f"bert/blocks/*/{ours}"
        for ours, theirs in _BLOCK.items()
    }
    # A single text has only the first token type, whose vector therefore joins the positions'.
    types = weights.pop("embeddings.token_type_embeddings.weight", [0])
    if (key := "embeddings.position_embeddings.weight") in weights:
        own = to_numpy(weights[key]).astype(np.float32)[_first_position(settings) :]
        weights[key] = own + to_numpy(types)[0]
    rows = len(weights["embeddings.word_embeddings.weight"])
    table = {"embedding": jax.ShapeDtypeStruct((rows, config.width), np.float32)}
    like = {"table": table, "bert": shapes_of(config)}
    params = jax.device_get(from_torch(weights, params=like, rename=rename).params)
    return params["table"]["embedding"], params["bert"]


def _encoder_part(saved: Mapping[str, Any], blocks: str) -> dict[str, Any]:
    """The encoder's tensors by their plain names, without a pooler or the layers of a task."""
    table = "embeddings.word_embeddings.weight"
    if (prefix := next((x.removesuffix(table) for x in saved if x.endswith(table)), None)) is None:
        raise ValueError(f"its weights have no {table}")
    weights = {}
    for full, tensor in saved.items():
        name = full.removeprefix(prefix).replace(".gamma", ".weight").replace(".beta", ".bias")
        if name.startswith(("embeddings.", blocks)) and not name.endswith("_ids"):
            weights[name] = tensor
    return weights
