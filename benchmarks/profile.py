"""Where the CNN's step spends its time on a CPU: ``python -m benchmarks.profile``.

It sums the kernels of JAX's own trace by kind. Kernels run side by side, so their times add up to
more than the step's.
"""

import argparse
import re
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import jax

import optim_jax as oj
from benchmarks.contenders import cnn_ours
from benchmarks.racing.suites import real_text
from benchmarks.racing.workload import synthetic

STEPS = 40
# By the end of the name that JAX gives the operation, or else by the function that it is in.
KINDS = {
    "Matrix products": r"dot_general$",
    "The update": r"jit\(update\)",
    "Pooling, forward": r"/jvp\(pooling\)",
    "Pooling, backward": r"transpose.*pooling",
    "The rest of the model": r"jvp\(",
    "The penalty, the norm and the guard": r"",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.profile", description=__doc__)
    parser.add_argument("--data", type=Path, help="labelled texts; by default the built-in ones")
    parser.add_argument("--long-rows", action="store_true", help="150 equally likely words each")
    parser.add_argument("--kernels", type=int, default=0, help="also list this many")
    arguments = parser.parse_args()
    oj.tune_for_cpu()
    load = synthetic(32 * STEPS, 150, 20_000, 32, False) if arguments.long_rows else None
    engine, state, batcher = cnn_ours.prepare(load or real_text(arguments.data)[1])
    batches = [batcher.epoch(1 + i // len(batcher))[i % len(batcher)] for i in range(STEPS)]
    shapes = [jax.tree.map(len, batch) for batch in batches]
    batches = [
        x
        for x, shape in zip(batches, shapes, strict=True)
        if shape == max(shapes, key=shapes.count)
    ]
    step = engine.step.jitted.lower(state, batches[0]).compile()
    report(step, state, batches, arguments.kernels)


def report(step: Any, state: oj.TrainState, batches: list[Any], kernels: int) -> None:
    """Run the compiled ``step`` on ``batches``, and print its profile."""

    def run() -> float:
        nonlocal state
        began = time.perf_counter()
        for batch in batches:
            state, _ = step(state, batch)
        jax.block_until_ready(state)
        return 1000 * (time.perf_counter() - began) / len(batches)

    wall = min(run() for _ in range(3))
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    lines = dict(re.findall(r"^ +(?:ROOT )?%(\S+) = (.*)", step.as_text(), re.M))
    spent: dict[str, float] = Counter()
    for event in (x for plane in trace.planes for line in plane.lines for x in line.events):
        if event.name in lines and not re.search(r" (conditional|while|call)\(", lines[event.name]):
            spent[event.name] += event.duration_ns / 1e6 / len(batches)

    def origin(name: str) -> str:
        return found[1] if (found := re.search(r'op_name="(.*?)"', lines[name])) else ""

    kinds: dict[str, float] = Counter()
    for name, ms in spent.items():
        kinds[next(kind for kind, sign in KINDS.items() if re.search(sign, origin(name)))] += ms
    print(
        f"A step takes {wall:.1f} ms, and runs {len(spent)} kernels.\n\n| Kernels | ms |\n|---|--:|"
    )
    print(*(f"| {kind} | {kinds[kind]:.1f} |" for kind in KINDS), sep="\n")
    for name in sorted(spent, key=spent.__getitem__, reverse=True)[:kernels]:
        print(f"{spent[name]:6.2f}  {name:42}{lines[name].split()[0]:28}{origin(name)[-60:]}")


if __name__ == "__main__":
    main()
