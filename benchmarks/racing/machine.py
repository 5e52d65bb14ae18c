"""The machine's own limits, and the time from launching the command to its first step."""

import csv
import itertools
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.racing.harness import Work

SIDE, ELEMENTS = 2048, 25_000_000
FLOPS, BYTES = 2 * SIDE**3, 3 * 4 * ELEMENTS

# Leaves at the first finished step.
_LAUNCH = """
import os, sys, optim_jax as oj
from optim_jax.cli import main
train = oj.Engine.train
def until_first_step(engine, *args, **kwargs):
    engine.on("update", lambda run: (float(run.metrics["loss"]), os._exit(0)))
    return train(engine, *args, **kwargs)
oj.Engine.train = until_first_step
main()
sys.exit(1)
"""


def products() -> Work:
    import jax

    x, product = jax.numpy.ones((SIDE, SIDE)), jax.jit(lambda x: x @ x)
    return Work(lambda: product(x).block_until_ready())


def memory() -> Work:
    """Reads two arrays and writes one, in place."""
    import jax

    add = jax.jit(lambda x, y: jax.tree.map(jax.numpy.add, x, y), donate_argnums=0)
    x, y = ([jax.numpy.ones(ELEMENTS // 25) for _ in range(25)] for _ in range(2))

    def run() -> None:
        nonlocal x
        x = jax.block_until_ready(add(x, y))

    return Work(run)


def launch(data: Path | None, scratch: str, *, cached: bool) -> Work:
    """The warm-up run fills the compilation cache, which is in ``scratch`` and starts empty."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": scratch, "JAX_ENABLE_COMPILATION_CACHE": str(cached)}

    def run() -> None:
        options = [
            "--out",
            tempfile.mkdtemp(dir=scratch),
            *(["--train", str(data)] if data else []),
        ]
        command = [sys.executable, "-c", _LAUNCH, "train", *options]
        subprocess.run(command, env=environment, check=True, capture_output=True)

    return Work(run)


def million_rows(data: Path | None, folder: Path, rows: int = 10**6) -> Path:
    """A CSV file of the rows of ``data`` over and over, each time with its words in a new order."""
    from optim_jax.data.demo import standard_library
    from optim_jax.data.reading import read_examples
    from optim_jax.data.tables import FileOptions

    examples = read_examples(data, FileOptions()) if data else standard_library()
    rng = random.Random(0)
    with (path := folder / "million.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for example in itertools.islice(itertools.cycle(examples), rows):
            words = example.text.split()[:40]
            writer.writerow([" ".join(rng.sample(words, len(words))), example.labels[0]])
    return path


def one_pass(path: Path) -> Work:
    def run() -> int:
        find = re.compile(r"\w+|\S").findall
        with path.open(newline="", encoding="utf-8") as file:
            return sum(len(find(text.lower())) for text, _ in csv.reader(file))

    return Work(run)
