"""``compare`` with its runs one at a time, and together under ``vmap``, for models of each size."""

import statistics

import jax.numpy as jnp
import numpy as np
import optax

import optim_jax as oj
from optim_jax.comparison import compare


def network(params: list[jnp.ndarray], x: jnp.ndarray) -> jnp.ndarray:
    for w in params[:-1]:
        x = jnp.tanh(x @ w)
    return x @ params[-1]


def main() -> None:
    oj.tune_for_cpu()
    rng, stacked = np.random.default_rng(0), []
    batches = [(x, x[:, :10]) for x in rng.normal(size=(100, 32, 32)).astype("f4")]
    train = compare.Group.train
    compare.Group.train = lambda *args: (stacked.append(len(args[1]) > 1), train(*args))[1]
    print("| Hidden width | One at a time, ms a step | Together | Chosen |\n|--:|--:|--:|---|")
    for width in (8, 32, 64, 128, 256, 512):
        shapes = (32, width), (width, width), (width, 10)
        params = [rng.normal(0, shape[0] ** -0.5, shape).astype("f4") for shape in shapes]
        cells = []
        for vectorize, epochs in ((False, 2), (True, 2), (None, 1)):
            found = oj.compare(
                network,
                {"adam": oj.adam},
                params,
                batches if vectorize is not None else batches[:1],
                learning_rates=[1e-4, 1e-3, 1e-2],
                epochs=epochs,
                vectorize=vectorize,
                criterion=optax.l2_loss,
            )
            seconds = statistics.median(row.seconds for row in found.rows)
            cells.append(f"{1e3 * seconds / (epochs * len(batches)):.3f}")
        chosen = "together" if stacked[-1] else "one at a time"
        print(f"| {width} | {cells[0]} | {cells[1]} | {chosen} |", flush=True)


if __name__ == "__main__":
    main()
