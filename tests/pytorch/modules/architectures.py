"""Small configurations of well-known models, each with a source of batches and a loss."""

from typing import Any, NamedTuple

import torch
from torch import nn

from tests.pytorch.modules.vision import vision_models

ROWS, LENGTH, WORDS = 4, 10, 50


class Case(NamedTuple):
    """Without a ``criterion``, the model's output has the loss."""

    model: nn.Module
    batch: Any  # a function that gives the inputs, and any targets
    criterion: Any = None


def tokens(labels="tokens", rows=ROWS, length=LENGTH):
    ids = torch.randint(3, WORDS, (rows, length))
    lengths = torch.randint(length // 2, length + 1, (rows, 1)).index_fill(
        0, torch.tensor(0), length
    )
    mask = torch.arange(length) < lengths
    batch = {"input_ids": ids.masked_fill(~mask, 1), "attention_mask": mask.long()}
    if labels == "tokens":
        return batch | {"labels": ids.masked_fill(~mask, -100)}
    return batch | {"labels": torch.randint(2, (rows,))} if labels else batch


def hugging_face(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def gpt2(dropout=0.0, **more):
    sizes = {"vocab_size": WORDS, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 70}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    return Case(hugging_face("GPT2LMHeadModel", **sizes | rates | ids | more), tokens)


SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def llama():
    model = hugging_face("LlamaForCausalLM", vocab_size=WORDS, num_key_value_heads=1, **SIZES)
    return Case(model, tokens)


def bert(name="BertForMaskedLM", **more):
    return Case(hugging_face(name, vocab_size=WORDS, **SIZES | NO_DROPOUT | more), tokens)


def distilbert():
    sizes = {"vocab_size": WORDS, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32}
    rates = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
    model = hugging_face("DistilBertForSequenceClassification", **sizes, **rates)
    return Case(model, lambda: tokens("rows"))


def roberta():
    return bert("RobertaForTokenClassification", num_labels=WORDS)


def t5():
    sizes = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1}
    model = hugging_face(
        "T5ForConditionalGeneration",
        **sizes,
        num_heads=2,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
    return Case(model, lambda: tokens() | {"labels": tokens(length=6)["labels"]})


def vit():
    model = hugging_face("ViTForImageClassification", image_size=16, patch_size=4, **SIZES)
    return Case(
        model,
        lambda: {"pixel_values": torch.randn(ROWS, 3, 16, 16), "labels": torch.randint(2, (ROWS,))},
    )


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    settings = {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in sizes.items()}
    settings |= {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    settings |= {"vocab_size": WORDS, "d_model": 16, "num_mel_bins": 8, "max_source_positions": 12}
    model = hugging_face("WhisperForConditionalGeneration", **settings)
    return Case(
        model, lambda: {"input_features": torch.randn(ROWS, 8, 24), "labels": tokens()["labels"]}
    )


def resnet18():

    model = vision_models().resnet18(num_classes=5)
    return Case(model, lambda: (torch.randn(8, 3, 64, 64), torch.randint(5, (8,))), "classes")


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            conv = nn.Conv2d(inputs, outputs, 3, padding=1)
            return nn.Sequential(conv, nn.GroupNorm(2, outputs), nn.SiLU(inplace=True))

        self.down = nn.ModuleList([block(3, 4), block(4, 8), block(8, 16)])
        self.up = nn.ModuleList(
            [nn.ConvTranspose2d(16, 8, 2, 2), nn.ConvTranspose2d(8, 4, 3, 2, 1, 1)]
        )
        self.merge = nn.ModuleList([block(16, 8), block(8, 4)])
        self.head = nn.Conv2d(4, 3, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x).permute(0, 2, 3, 1)


def unet():
    return Case(
        UNet(), lambda: (torch.randn(ROWS, 3, 12, 12), torch.randint(3, (ROWS, 12, 12))), "classes"
    )


class Tagger(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words = nn.Embedding(WORDS, 8, padding_idx=1)
        self.lstm = nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True, dropout=dropout)
        self.tags = nn.Linear(12, WORDS)

    def forward(self, ids, lengths):
        rnn = nn.utils.rnn
        packed = rnn.pack_padded_sequence(
            self.words(ids), lengths.cpu(), True, enforce_sorted=False
        )
        return self.tags(rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


def tagger():
    def batch():
        ids, mask, labels = tokens().values()
        return (ids, mask.sum(1)), labels

    return Case(Tagger(), batch, "classes")


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, 16)
        self.transformer = nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True)
        self.head = nn.Linear(16, WORDS)

    def forward(self, source, target):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        y = self.transformer(
            self.words(source),
            self.words(target),
            tgt_mask=causal.isinf(),
            src_key_padding_mask=source == 1,
            tgt_key_padding_mask=target == 1,
            memory_key_padding_mask=source == 1,
        )
        return self.head(y)


def transformer():
    def batch():
        target = tokens(length=7)
        inputs = {"source": tokens()["input_ids"], "target": target["input_ids"][:, :-1]}
        return inputs, target["labels"][:, 1:]

    return Case(Translator(), batch, "classes")


TWELVE = [
    gpt2,
    llama,
    bert,
    distilbert,
    roberta,
    t5,
    vit,
    whisper,
    resnet18,
    unet,
    tagger,
    transformer,
]
