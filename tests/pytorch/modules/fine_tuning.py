"""A user's script, which prints the loss before, after and once reopened, and the steps it took."""

import os
import signal
import sys

import torch
import transformers
from torch.utils.data import DataLoader

import optim_jax as oj


def main(name, is_killed):
    oj.tune_for_cpu()
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"distilbert/{name}")
    texts = [
        f"The {thing} is {word}." for thing in ("film", "old book") for word in ("good", "bad")
    ]
    rows = [tokenizer(text) for text in texts * 2]
    if name == "distilgpt2":
        kind, tokenizer.pad_token = transformers.AutoModelForCausalLM, tokenizer.eos_token
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    else:
        kind = transformers.AutoModelForSequenceClassification
        collate = transformers.DataCollatorWithPadding(tokenizer)
        rows = [{**row, "label": i % 2} for i, row in enumerate(rows)]
    model, valid = kind.from_pretrained(f"distilbert/{name}"), collate(rows)
    first = model(**valid).loss.item()
    loader = DataLoader(rows * 3, len(rows), shuffle=True, collate_fn=collate)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, 12)

    unchecked = () if is_killed else ("outputs", "gradients")
    run = oj.pytorch.from_torch(
        model, optimizer, scheduler=scheduler, example=valid, may_differ=unchecked
    )
    engine = oj.Engine(run.forward, run.tx, hooks=[oj.hooks.Checkpoint("saves", resume=True)])
    steps = []
    engine.on("update", lambda run: steps.append(run.step))
    if is_killed:
        engine.train(run, loader, epochs=1)
        os.kill(os.getpid(), signal.SIGKILL)
    result = engine.train(run, loader, epochs=2, valid=[valid])

    run.write_back(result.state)
    model.save_pretrained("tuned")
    reopened = kind.from_pretrained("tuned")
    if name == "distilgpt2":
        prompt = tokenizer("The film is", return_tensors="pt")
        assert tokenizer.decode(reopened.generate(**prompt, max_new_tokens=1)[0, -1]) in (
            " good",
            " bad",
        )
    print(first, result.history[-1]["valid_loss"], reopened(**valid).loss.item(), len(steps))


if __name__ == "__main__":
    main(sys.argv[1], len(sys.argv) > 2)
