"""How long a checkpoint of 1 GB holds up the training: ``python -m benchmarks.saving``."""

import statistics
import tempfile
import time

import numpy as np

import optim_jax as oj

MATRICES, SIDE, STEPS, ROUNDS = 21, 2048, 16, 3


def main() -> None:
    rng = np.random.default_rng(0)
    params = [rng.standard_normal((SIDE, SIDE), np.float32) for _ in range(MATRICES)]
    engine = oj.Engine(lambda params, _: sum((w**2).sum() for w in params), oj.adam())
    kinds = ["no save", "beside the training", "waiting for it"]
    pauses: dict[str, list[float]] = {kind: [] for kind in kinds}
    totals: dict[str, list[float]] = {kind: [] for kind in kinds}

    @engine.on("update", every=STEPS)
    def next_stretch(run: oj.Run) -> None:
        """End one stretch of steps, and start the next with its kind of save."""
        run.state.step.block_until_ready()
        checkpoint.wait()
        now, stretch = time.perf_counter(), run.step // STEPS
        totals[kinds[(stretch - 1) % 3]].append(now - began[-1])
        began.append(now)
        if (kind := kinds[stretch % 3]) != "no save":
            checkpoint.save(run)
        if kind == "waiting for it":
            checkpoint.wait()
        pauses[kind].append(time.perf_counter() - now)

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = oj.hooks.Checkpoint(folder, every_steps=10**9, keep=1)
        checkpoint.attach(engine)
        began = [time.perf_counter()]
        engine.train(params, [None] * (3 * STEPS * (ROUNDS + 1)))
    print("| A save of 1 GB | The loop stands still, s | All time lost, s |\n|---|--:|--:|")
    for kind in kinds[1:]:
        lost = np.subtract(totals[kind], totals["no save"])[1:]
        pause = statistics.median(pauses[kind][1:])
        print(f"| {kind.capitalize()} | {pause:.2f} | {statistics.median(lost):.2f} |")


if __name__ == "__main__":
    main()
