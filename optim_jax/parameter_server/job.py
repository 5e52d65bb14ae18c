"""What the driver tells every actor about the run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from optim_jax._trees import PyTree
from optim_jax.distributed.rules import Rule
from optim_jax.training.build import make_train_step
from optim_jax.training.pipeline import Pipeline


class Job(NamedTuple):
    """``fn`` and ``options`` are ``make_train_step``'s. The rest is where the run starts from."""

    fn: Callable[..., Any]
    options: dict[str, Any]
    rule: Rule
    synchronous: bool
    workers: int
    params: optax.Params
    model_state: PyTree
    key: Any

    def pipeline(self) -> Pipeline:
        """It tells the frozen weights, which never travel, from the others."""
        step = make_train_step(self.fn, optax.identity(), **self.options)
        return step._pipeline.bind(self.params)
