"""Encoding texts with MiniLM, from strings to the mean of each text's token vectors."""

import numpy as np

from benchmarks.racing.harness import Work

MODEL, MOST_TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 256


def ours(texts: list[str]) -> Work:
    from optim_jax.text.encoder import load_encoder

    encoder = load_encoder(MODEL)

    def run() -> float:
        corpus = encoder.tokenize(texts, MOST_TOKENS - 2)
        return float(np.mean([np.abs(own.mean(0)).sum() for _, own in encoder.vectors(corpus)]))

    return Work(run, run)


def in_transformers(texts: list[str], batch_size: int) -> Work:
    """Sorted by their number of tokens, so that a batch has hardly any padding."""
    import torch
    import transformers

    from benchmarks.contenders.torch_device import DEVICE

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False).to(DEVICE).eval()

    @torch.inference_mode()
    def run() -> float:
        rows = tokenizer(texts, truncation=True, max_length=MOST_TOKENS)["input_ids"]
        rows, means = sorted(map(torch.tensor, rows), key=len), []
        for start in range(0, len(rows), batch_size):
            ids = torch.nn.utils.rnn.pad_sequence(rows[start : start + batch_size], True).to(DEVICE)
            is_token = ids != tokenizer.pad_token_id
            vectors = model(input_ids=ids, attention_mask=is_token).last_hidden_state
            means.append((vectors * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True))
        return torch.cat(means).abs().sum(1).mean().item()

    return Work(run, run)
