"""What the driver tells every actor about the run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from optim_jax._patterns import trainable, with_frozen
from optim_jax._trees import PyTree
from optim_jax.distributed.equations import Method


class Job(NamedTuple):
    """``fn`` and ``options`` are ``make_train_step``'s, and ``params`` to ``key`` the run's start.

    If the job ``accumulates``, an update may have several batches.
    """

    fn: Callable[..., Any]
    options: dict[str, Any]
    method: Method
    synchronous: bool
    workers: int
    params: optax.Params
    model_state: PyTree
    key: Any
    accumulates: bool = False

    def trainable(self, params: optax.Params) -> optax.Params:
        """Return ``params`` with None for the frozen weights, which never travel."""
        return trainable(params, self.options.get("frozen", ()))

    def with_frozen(self, trained: optax.Params) -> optax.Params:
        """Undo :meth:`trainable`."""
        return with_frozen(self.params, trained)
