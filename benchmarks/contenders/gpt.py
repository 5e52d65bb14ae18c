"""The GPT's recipe and weights, which every contender is given, and the two contenders in JAX."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.racing.harness import Work

RATE, DECAY, CLIP, STEPS = 3e-4, 0.1, 1.0, 8


class Shape(NamedTuple):
    vocabulary: int
    context: int
    layers: int
    heads: int
    width: int
    batch_size: int
    bfloat16: bool

    def __str__(self) -> str:
        return (
            f"GPT, {self.layers} layers of width {self.width}, batch {self.batch_size} by "
            f"{self.context:,}, {'bfloat16' if self.bfloat16 else 'float32'}"
        )

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        size = STEPS, self.batch_size, self.context + 1
        tokens = np.random.default_rng(0).zipf(1.2, size) % self.vocabulary
        return [(rows[:, :-1], rows[:, 1:]) for rows in tokens]

    def weights(self) -> dict[str, Any]:
        """In the layout of ``optim_jax.models.GPT``."""
        rng, width = np.random.default_rng(0), self.width

        def normal(*shape: int) -> np.ndarray:
            return 0.02 * rng.standard_normal(shape, np.float32)

        def linear(inputs: int, outputs: int) -> dict[str, np.ndarray]:
            return {
                "kernel": normal(inputs * width, outputs * width),
                "bias": normal(outputs * width),
            }

        def norm() -> dict[str, np.ndarray]:
            return {"scale": 1 + normal(width), "bias": normal(width)}

        def block() -> dict[str, Any]:
            attention = {"query_key_value": linear(1, 3), "attention_output": linear(1, 1)}
            mlp = {"mlp_hidden": linear(1, 4), "mlp_output": linear(4, 1)}
            return {"attention_norm": norm(), **attention, "mlp_norm": norm(), **mlp}

        return {
            "tokens": {"embedding": normal(self.vocabulary, width)},
            "positions": {"embedding": normal(self.context, width)},
            "blocks": {i: block() for i in range(self.layers)},
            "norm": norm(),
        }


ON_CPU = [
    Shape(256, 128, 4, 4, 128, 8, bfloat16=False),
    Shape(256, 1024, 4, 4, 128, 2, bfloat16=False),
]
ON_ACCELERATOR = [Shape(50_304, 1024, 12, 12, 768, 8, bfloat16=True)]


def in_jax(shape: Shape, *, ours: bool) -> Work:
    """Through our step or, with the same Flax module, through a step of plain Optax."""
    import jax
    import jax.numpy as jnp
    import optax
    from flax import nnx

    import optim_jax as oj
    from optim_jax.models import GPT, as_function

    sizes = {name: getattr(shape, name) for name in ("context", "layers", "heads", "width")}
    forward, _, _ = as_function(GPT(shape.vocabulary, **sizes, rngs=nnx.Rngs(0)))
    params, batches = jax.tree.map(jnp.array, shape.weights()), shape.batches()
    dtype = jnp.bfloat16 if shape.bfloat16 else None
    criterion = partial(oj.layers.cross_entropy, channels_last=True)
    plain = optax.chain(optax.clip_by_global_norm(CLIP), optax.adamw(RATE, weight_decay=DECAY))

    @partial(jax.jit, donate_argnums=0)
    def plain_step(state: Any, batch: Any) -> Any:
        def loss(params: Any) -> jax.Array:
            return criterion(forward(optax.tree.cast(params, dtype), batch[0]), batch[1])

        value, grads = jax.value_and_grad(loss)(state[0])
        updates, opt_state = plain.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), {"loss": value}

    tx = oj.pytorch.AdamW(RATE, weight_decay=DECAY)
    step = oj.make_train_step(forward, tx, criterion=criterion, clip_norm=CLIP, compute_dtype=dtype)
    state = step.init(params) if ours else (params, plain.init(params))

    def run() -> float:
        nonlocal state
        for batch in batches:
            state, metrics = (step if ours else plain_step)(state, batch)
        jax.block_until_ready(state)
        return float(metrics["loss"])

    return Work(run, run)
