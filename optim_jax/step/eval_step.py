"""The compiled forward pass, which needs no optimizer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._sharding import under_mesh
from optim_jax._trees import PyTree
from optim_jax.step.batches import ShapeCounter, check_integers
from optim_jax.step.events import Trace
from optim_jax.step.objective import Objective
from optim_jax.transforms.noise import as_key, key_data


class EvalStep:
    """Scores one batch, or runs the model on it.

    Attributes:
        objective: The model with its criterion and metrics.
        shapes: The shapes of batch that have been compiled for.
        workers: The number of workers that train, or None without any.
        needs_model: Whether the function is known to be a loss function, which cannot predict.
    """

    workers: int | None = None
    needs_model = False

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.shapes = ShapeCounter(objective.pad is not None)
        self._other: tuple[Any, EvalStep] | None = None
        self._evaluate = jax.jit(self._evaluation)
        self._predict = jax.jit(self._prediction)

    def with_model(self, model: Callable[..., Any]) -> "EvalStep":
        """A step that predicts with ``model`` in this one's precision. The latest is kept."""
        if self._other is None or self._other[0] is not model:
            objective = Objective(model, compute_dtype=self.objective.compute_dtype)
            self._other = model, EvalStep(objective)
        return self._other[1]

    def pad(self, batch: PyTree) -> PyTree:
        """Apply the option ``pad``. Every method that takes one batch does so by itself."""
        return batch if self.objective.pad is None else self.objective.pad(batch)

    def evaluate(
        self,
        params: optax.Params,
        batch: PyTree,
        *,
        model_state: PyTree = None,
        epoch: int = 0,
        step: int = 0,
    ) -> dict[str, Any]:
        """Score one batch in evaluation mode, on one device.

        Args:
            params: The weights.
            batch: The batch.
            model_state: The model state that goes with the weights.
            epoch: The epoch that traced hooks see.
            step: The step that they see.

        Returns:
            The loss, ``examples`` and your own metrics, as arrays on the device.
        """
        check_integers(batch)
        batch = self.pad(batch)
        return self._evaluate(params, model_state, np.int32(epoch), np.int32(step), batch)

    def predict(
        self,
        params: optax.Params,
        batch: PyTree,
        *,
        model_state: PyTree = None,
        epoch: int = 0,
        step: int = 0,
    ) -> PyTree:
        """Run the model on its input, or on a batch as in training, as :meth:`evaluate` does."""
        check_integers(batch)
        if self.needs_model:
            raise ValueError(
                "only a model can predict, and a loss function is none: give Engine the model and "
                "criterion=, or pass model="
            )
        if not getattr(self.objective.pad, "widens_output", False):
            batch = self.pad(batch)
        return self._predict(params, model_state, np.int32(epoch), np.int32(step), batch)

    def model_state_after(
        self, params: optax.Params, batch: PyTree, model_state: PyTree, seed: int = 0
    ) -> PyTree:
        """The model state after a pass in training mode, whose dropout is drawn from ``seed``."""
        check_integers(batch)
        trace = Trace(True, jnp.int32(0), jnp.int32(0), params, batch)
        key = jax.random.fold_in(as_key(key_data(0)), seed)
        return self.objective.evaluate(trace, model_state, key).model_state

    @under_mesh
    def _evaluation(
        self, params: PyTree, model_state: PyTree, epoch: jax.Array, step: jax.Array, batch: PyTree
    ) -> dict[str, Any]:
        self.shapes.note("evaluation", batch)
        trace = Trace(False, epoch, step, params, batch)
        outcome = self.objective.evaluate(trace, model_state, as_key(key_data(0)))
        return {"loss": outcome.loss, **outcome.metrics}

    @under_mesh
    def _prediction(
        self, params: PyTree, model_state: PyTree, epoch: jax.Array, step: jax.Array, batch: PyTree
    ) -> PyTree:
        self.shapes.note("prediction", batch)
        trace = Trace(False, epoch, step, params, batch)
        return self.objective.predict(trace, model_state, as_key(key_data(0)))
