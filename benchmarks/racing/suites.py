"""What is raced against what."""

import importlib
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contenders import gpt, imported, mlp, networks, updates
from benchmarks.racing import machine
from benchmarks.racing.harness import Timing, Work, race
from benchmarks.racing.workload import Workload, synthetic


class Options(NamedTuple):
    data: Path | None
    rounds: int
    accelerator: bool


class Race(NamedTuple):
    """The first contender is ours. A run does ``count`` of ``unit``."""

    title: str
    timings: dict[str, Timing]
    count: float
    unit: str


def _build(where: str, *args: Any, **kwargs: Any) -> Work:
    """Imports a contender only in its own process, so that no other pays for its library."""
    module, name = where.split(".")
    return getattr(importlib.import_module(f"benchmarks.contenders.{module}"), name)(
        *args, **kwargs
    )


def _examples(data: Path | None) -> tuple[str, list[Any]]:
    from optim_jax.data.demo import standard_library
    from optim_jax.data.reading import read_examples
    from optim_jax.data.tables import FileOptions

    if data is None:
        return "the built-in docstrings", list(standard_library())
    return "/".join(data.parts[-2:]), list(read_examples(data, FileOptions()))


def real_text(data: Path | None) -> tuple[str, Workload]:
    from optim_jax.text.vocabulary import Vocabulary, frequent_words

    name, examples = _examples(data)
    texts = [example.text for example in examples]
    vocabulary = Vocabulary(frequent_words(texts, 1000))
    corpus = vocabulary.encode(texts, 1000)
    _, labels = np.unique([example.labels[0] for example in examples], return_inverse=True)
    return name, Workload(np.split(corpus.tokens, corpus.starts[1:-1]), labels, len(vocabulary), 64)


def _training(title: str, load: Workload, rounds: int, busy: bool = False) -> Race:
    ragged = len(set(map(len, load.rows))) > 1
    sort = ", sorted by length" if ragged else ""
    torch = partial(_build, "cnn_torch.train", load)
    contenders = {
        "optim-jax": partial(_build, "cnn_ours.train", load),
        "PyTorch eager": torch,
        f"PyTorch eager{sort}": partial(torch, by_length=ragged),
        f"torch.compile{sort}": partial(torch, by_length=ragged, compiled=True),
        f"Flax + Optax{sort}": partial(_build, "cnn_flax.train", load),
    }
    if busy and ragged:
        del contenders["PyTorch eager"]  # it is far behind the same with sorted batches
    timings = race(contenders, rounds, 3e-2 if load.bfloat16 else 1e-3, busy)
    return Race(title, timings, -(-len(load.rows) // load.batch_size), "step")


def epochs(options: Options) -> Iterator[Race]:
    name, load = real_text(options.data)
    yield _training(f"Original CNN, whole epochs of {name}, batch 64", load, options.rounds)
    for bfloat16 in (False, True) if options.accelerator else ():
        title = f"The same, batch 1,024, {'bfloat16' if bfloat16 else 'float32'}"
        yield _training(title, load._replace(batch_size=1024, bfloat16=bfloat16), options.rounds)


def busy(options: Options) -> Iterator[Race]:
    name, load = real_text(options.data)
    yield _training(f"Original CNN on {name} with one core kept busy", load, options.rounds, True)


def long_rows(options: Options) -> Iterator[Race]:
    for zipf, words in (True, "Zipf's law"), (False, "all words equally likely"):
        load = synthetic(32 * 12, 150, 20_000, 32, zipf)
        title = f"Rows of 150 tokens, vocabulary 20,000 ({words}), batch 32"
        yield _training(title, load, options.rounds)


def transformer(options: Options) -> Iterator[Race]:
    for shape in gpt.ON_ACCELERATOR if options.accelerator else gpt.ON_CPU:
        contenders = {
            "optim-jax": partial(gpt.in_jax, shape, ours=True),
            "Our GPT, with plain Optax": partial(gpt.in_jax, shape, ours=False),
            "PyTorch eager": partial(_build, "gpt_torch.train", shape),
            "torch.compile": partial(_build, "gpt_torch.train", shape, compiled=True),
        }
        timings = race(contenders, 3 * options.rounds, 3e-2 if shape.bfloat16 else 1e-3)
        yield Race(str(shape), timings, gpt.STEPS, "step")


def _networks(kind: type, options: Options) -> Iterator[Race]:
    for network in (x for x in networks.NETWORKS if isinstance(x, kind)):
        contenders = {
            "optim-jax, from its layers": partial(_build, "networks_layers.train", network),
            "optim-jax, a Flax model": partial(_build, "networks_flax.train", network),
            "Flax's own layers": partial(_build, "networks_flax.train", network, tuned=False),
            "PyTorch eager": partial(_build, "networks_torch.train", network),
            "torch.compile": partial(_build, "networks_torch.train", network, compiled=True),
        }
        timings = race(contenders, 3 * options.rounds, 1e-2 if options.accelerator else 1e-3)
        yield Race(str(network), timings, networks.STEPS, "step")


def resnet(options: Options) -> Iterator[Race]:
    return _networks(networks.ResNet, options)


def lstm(options: Options) -> Iterator[Race]:
    return _networks(networks.LSTM, options)


def encoder(options: Options) -> Iterator[Race]:
    return _networks(networks.Encoder, options)


def imported_models(options: Options) -> Iterator[Race]:
    for name, model in imported.MODELS.items():
        contenders = {
            "optim-jax, imported": partial(imported.ours, name),
            "PyTorch eager": partial(imported.in_torch, name),
        }
        timings = race(contenders, 3 * options.rounds, 1e-2 if options.accelerator else 2e-3)
        yield Race(name, timings, model.steps, "step")


def encoding(options: Options) -> Iterator[Race]:
    name, examples = _examples(options.data)
    short = [example.text for example in examples[:: -(-len(examples) // 1000)]]
    long = [" ".join(short[i : i + 12]) for i in range(0, len(short), 12)]
    for texts, title in (short, f"texts of {name}"), (long, "the same, joined by the dozen"):
        contenders = {"optim-jax": partial(_build, "encoding.ours", texts)}
        for size in (8, 32, 128) if texts is long else (32, 128):
            peer = partial(_build, "encoding.in_transformers", texts, size)
            contenders[f"PyTorch, sorted, batch {size}"] = peer
        timings = race(contenders, 2 * options.rounds, 1e-3)
        yield Race(f"Encoding with MiniLM, {title}", timings, len(texts), "text")


def prediction(options: Options) -> Iterator[Race]:
    name, load = real_text(options.data)
    contenders = {
        "optim-jax": partial(_build, "cnn_ours.predict", load),
        "PyTorch eager": partial(_build, "cnn_torch.predict", load),
        "PyTorch eager, sorted by length": partial(
            _build, "cnn_torch.predict", load, by_length=True
        ),
    }
    yield Race(
        f"Prediction, {name}",
        race(contenders, options.rounds),
        len(load.rows) / 1000,
        "1,000 texts",
    )


def engine(options: Options) -> Iterator[Race]:
    name, load = real_text(options.data)
    contenders = {
        "Engine": partial(_build, "cnn_ours.train", load),
        "A bare loop over the same step": partial(_build, "cnn_ours.train", load, bare=True),
    }
    timings = race(contenders, 3 * options.rounds)
    yield Race(f"The engine's cost, {name}", timings, -(-len(load.rows) // 64), "step")


def vocabulary(options: Options) -> Iterator[Race]:
    def contender(words: int, lazy: bool) -> Callable[[], Work]:
        # The same rows each time, with their words spread over the whole table.
        load = synthetic(64 * 20, 15, 5_000, 64, zipf=True)
        rows = [np.where(row > 2, row * (words // 5_000), row) for row in load.rows]
        load = load._replace(rows=rows, vocabulary=words)
        return partial(_unchecked, partial(_build, "cnn_ours.train", load, bare=True, lazy=lazy))

    contenders = {
        "500,000 words, lazy": contender(500_000, True),
        "5,000 words, lazy": contender(5_000, True),
        "5,000 words": contender(5_000, False),
        "500,000 words": contender(500_000, False),
    }
    yield Race("The size of the vocabulary, batch 64", race(contenders, options.rounds), 20, "step")


def _unchecked(build: Callable[[], Work]) -> Work:
    """For contenders that are different models on purpose."""
    return Work(build().run)


def rules(options: Options) -> Iterator[Race]:
    for rule in (*updates.RULES, "chain"):
        contenders = {
            "optim-jax": partial(updates.in_jax, rule, ours=True),
            "Optax": partial(updates.in_jax, rule, ours=False),
        }
        for form in updates.torch_forms(rule) if rule != "chain" else ():
            contenders[f"PyTorch, {form}"] = partial(updates.in_torch, rule, form)
        name = "L2 + noise + clipping + Adam" if rule == "chain" else rule
        timings = race(contenders, 3 * options.rounds, 1e-3)
        yield Race(f"{name}, 25M parameters", timings, updates.STEPS, "update")


def small_mlp(options: Options) -> Iterator[Race]:
    contenders = {
        "Engine": partial(mlp.ours, watched=False),
        "Engine, with a hook on every step": partial(mlp.ours, watched=True),
        "PyTorch loop": mlp.in_torch,
    }
    title = f"MLP {'-'.join(map(str, mlp.SIZES))}, batch {mlp.BATCH}"
    yield Race(title, race(contenders, 3 * options.rounds, 1e-3), mlp.STEPS, "step")


def loader(options: Options) -> Iterator[Race]:
    steps, in_memory = 100, partial(_build, "loading.train", None)
    wait = race({"A step, to set the loader's wait": partial(in_memory, steps)}, 3)
    wait = next(iter(wait.values())).median / steps
    contenders = {
        "Batches in memory": partial(in_memory, steps),
        "The loader alone": partial(_build, "loading.alone", wait, steps),
        "Through the loader": partial(_build, "loading.train", wait, steps),
        "Through a plain iterator over it": partial(_build, "loading.train", wait, steps, True),
    }
    title = "A wide MLP, and a DataLoader that waits as long as a step takes"
    yield Race(title, race(contenders, 3 * options.rounds), steps, "step")


def launch(options: Options) -> Iterator[Race]:
    with tempfile.TemporaryDirectory() as scratch:
        contenders = {
            "Second launch": partial(machine.launch, options.data, scratch, cached=True),
            "Without the cache": partial(machine.launch, options.data, scratch, cached=False),
        }
        yield Race("From launch to the first step", race(contenders, options.rounds), 1, "launch")


def large_file(options: Options) -> Iterator[Race]:
    with tempfile.TemporaryDirectory() as scratch:
        path = machine.million_rows(options.data, Path(scratch))
        contenders = {
            "One Python pass that tokenizes them": partial(machine.one_pass, path),
            "Second launch": partial(machine.launch, path, scratch, cached=True),
        }
        yield Race(
            "A million rows, to the first step", race(contenders, options.rounds), 1, "launch"
        )


# Each group is one table and one chart of the manual.
GROUPS = {
    "networks": [transformer, resnet, lstm, encoder, encoding],
    "imported": [imported_models],
    "training": [
        *(epochs, busy, long_rows, prediction, engine, vocabulary, rules),
        *(small_mlp, loader),
    ],
}
SUITES = {suite.__name__: suite for group in GROUPS.values() for suite in group}
SUITES |= {suite.__name__: suite for suite in (launch, large_file)}
