"""What checking the update costs the CNN's step on a CPU: ``python -m benchmarks.guard``.

The differences are small, so the steps share one process and take many short turns.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import optim_jax as oj
from benchmarks.contenders import cnn_ours
from benchmarks.racing.suites import real_text
from benchmarks.racing.workload import CLIP
from optim_jax.specs import as_transformation
from optim_jax.text.runs.presets import preset
from optim_jax.text.runs.trainers import step_options

ROUNDS, STEPS = 60, 10
OPTIMIZERS = {
    "`AdamW`": oj.pytorch.AdamW(),
    "`SGD`": oj.pytorch.SGD(0.01),
    "`SGD` with momentum and decay": oj.pytorch.SGD(0.01, 0.9, weight_decay=1e-4),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.guard", description=__doc__)
    parser.add_argument("--data", type=Path, help="labelled texts; by default the built-in ones")
    oj.tune_for_cpu()
    load = real_text(parser.parse_args().data)[1]
    classifier, settings = cnn_ours.classifier_of(load), preset("original").changed(clip_norm=CLIP)
    options = step_options(settings.training, classifier.model)
    batch = jax.device_put(cnn_ours.prepare(load)[2].epoch(1)[0])

    def timer(tx: optax.GradientTransformation) -> Callable[[], float]:
        step = oj.make_train_step(classifier.network, tx, **options)
        state: Any = step.init(classifier.params)

        def seconds() -> float:
            nonlocal state
            began = time.perf_counter()
            for _ in range(STEPS):
                state, _ = step.jitted(state, batch)
            jax.block_until_ready(state)
            return time.perf_counter() - began

        return seconds

    print("| Optimizer | With its bound | Without |\n|---|--:|--:|")
    for name, tx in OPTIMIZERS.items():
        # An optimizer that offers its rate to be watched is not checked at all.
        unchecked = as_transformation(tx.init, tx.update, next_rate=lambda state: state.last_rate)
        timers = list(map(timer, (unchecked, tx, as_transformation(tx.init, tx.update))))
        times = np.array([[seconds() for seconds in timers] for _ in range(ROUNDS + 1)])[1:]
        bounded, checked = np.median(times[:, 1:] / times[:, :1], axis=0) - 1
        print(f"| {name} | {bounded:.1%} | {checked:.1%} |", flush=True)


if __name__ == "__main__":
    main()
