"""A tiny BERT with random weights, in a folder such as Hugging Face's models come in."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.commands import TOPICS

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", "the", "a", "of", "is", "my", "new"]
WORDS += " ".join(TOPICS.values()).split()
CONFIG = {
    "model_type": "bert",
    "hidden_size": 16,
    "intermediate_size": 24,
    "max_position_embeddings": 40,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": len(WORDS),
}


def tiny_bert(folder, seed=0, **settings):
    rng, width, hidden = np.random.default_rng(seed), 16, 24
    shapes = {
        "embeddings.word_embeddings": (len(WORDS), width),
        "embeddings.position_embeddings": (40, width),
        "embeddings.token_type_embeddings": (2, width),
        "embeddings.LayerNorm": (width,),
    }
    block = {f"attention.self.{name}": (width, width) for name in ("query", "key", "value")}
    block |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
    block |= {"intermediate.dense": (hidden, width), "output.dense": (width, hidden)}
    block |= {"output.LayerNorm": (width,)}
    shapes |= {f"encoder.layer.0.{name}": shape for name, shape in block.items()}
    tensors = {}
    for name, shape in shapes.items():
        scale = 1 if "word" in name else 0.2
        tensors[f"{name}.weight"] = scale * rng.standard_normal(shape, "f4") + ("Norm" in name)
        if not name.endswith("_embeddings"):
            tensors[f"{name}.bias"] = 0.2 * rng.standard_normal(shape[0], "f4")
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    return folder


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("bert"))
