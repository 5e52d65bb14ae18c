"""What fewer bits cost and save: ``python -m benchmarks.low_precision``.

``loss`` and ``traffic`` train the small GPT of ``benchmarks.optimizers``. ``memory`` takes steps of
one with 202 million weights, each contender in a process of its own.
"""

import argparse
import gc
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import optim_jax as oj
from benchmarks.language import CLIP, DECAY, Text, Trainer, batches, criterion, gpt
from benchmarks.racing.harness import Work, race

STEPS, RATE, WORKERS, PERIOD = 800, 0.008, 4, 20
adamw = partial(oj.adamw, weight_decay=DECAY)
muon = partial(oj.muon, weight_decay=DECAY)
# Each optimizer, with the type of its weights.
FORMS = {
    "`adamw`": (adamw, "float32"),
    "`adamw`, 8 bits": (partial(adamw, quantize=True), "float32"),
    "`adamw`, 8 bits, bfloat16 weights": (partial(adamw, quantize=True), "bfloat16"),
    "`muon`": (muon, "float32"),
    "`muon`, 8 bits, bfloat16 weights": (partial(muon, quantize=True), "bfloat16"),
}


def options_for(dtype: str) -> dict[str, Any]:
    """A CPU computes fastest in float32, whatever the weights are stored in."""
    is_widened = dtype != "float32" and jax.default_backend() == "cpu"
    return {"compute_dtype": "float32"} if is_widened else {}


def spread(losses: np.ndarray) -> str:
    return f"{losses.mean():.4f} ± {losses.std(ddof=1):.4f}"


def loss(text: Text) -> None:
    print("| Optimizer | Validation loss |\n|---|--:|")
    nearest = partial(oj.pytorch.AdamW, weight_decay=DECAY), "bfloat16"
    for name, (build, dtype) in (FORMS | {"bfloat16, rounded to nearest": nearest}).items():
        trainer = Trainer(gpt, build, text, dtype, **options_for(dtype))
        print(f"| {name} | {spread(trainer.validate(STEPS, rate=RATE))} |", flush=True)


def large_step(name: str, data: np.ndarray) -> Work:
    """Without ``tune_for_cpu``, under which freed memory would count in the peak."""
    build, dtype = FORMS[name]
    forward, params = gpt(0, width=2048, layers=4, dtype=dtype)
    options = options_for(dtype)
    step = oj.make_train_step(forward, build(1e-4), criterion=criterion, clip_norm=CLIP, **options)
    state = step.init(params)
    del params
    gc.collect()
    [batch] = batches(data, 1, seed=0, size=8)

    def run() -> None:
        nonlocal state
        state = jax.block_until_ready(step(state, batch)[0])

    return Work(run)


def memory(text: Text) -> None:
    names = list(FORMS)[:3]
    timings = race({name: partial(large_step, name, text.train) for name in names}, rounds=7)
    shapes = jax.eval_shape(lambda: gpt(0, width=2048, layers=4)[1])
    print("| Optimizer | Bytes of state | With the weights | A step | Peak memory |")
    print("|---|--:|--:|--:|--:|")
    for name, timing in timings.items():
        build, dtype = FORMS[name]
        state = jax.tree.leaves(jax.eval_shape(build(1e-4).init, shapes))
        each = sum(x.size * x.dtype.itemsize for x in state) / optax.tree.size(shapes)
        ratio = np.median(np.divide(timing.seconds, timings[names[0]].seconds))
        sizes = f"{each:.3g} | {each + jax.numpy.dtype(dtype).itemsize:.3g}"
        print(f"| {name} | {sizes} | {ratio:.2f} | {timing.peak_bytes / 1e6:,.0f} MB |")


def traffic(text: Text) -> None:
    print("| `bits` | `fragments` | Validation loss | Bytes of a period |\n|--:|--:|--:|--:|")
    for bits, fragments in (None, 1), (8, 1), (4, 1), (4, 4):

        def build(rate: optax.Schedule, bits: Any = bits, fragments: int = fragments) -> Any:
            outer = oj.sgd(0.7, momentum=0.5, nesterov=True)
            return oj.diloco(adamw(rate), outer, PERIOD, bits=bits, fragments=fragments)

        trainer = Trainer(gpt, build, text, workers=WORKERS)
        sent = trainer.step.traffic(trainer.train(PERIOD, rate=RATE))["bytes_exchanged"]
        losses = spread(trainer.validate(STEPS, rate=RATE))
        print(f"| {bits or ''} | {fragments} | {losses} | {sent:,} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (loss, memory, traffic)}
    parser = argparse.ArgumentParser("python -m benchmarks.low_precision", description=__doc__)
    parser.add_argument("--text", type=Path, help="by default Python's standard library")
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    oj.tune_for_cpu()
    text = Text.read(options.text)
    for name in [options.only] if options.only else parts:
        parts[name](text)


if __name__ == "__main__":
    main()
