"""Scoring a model and running it on many batches, with no optimizer."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Unpack

import jax
import numpy as np
import optax

from optim_jax._trees import PyTree, one_behind, path_name
from optim_jax.engine.run import Handlers, Run
from optim_jax.loaders.iterator import ONE_PASS, Delivery, EpochIterator
from optim_jax.metrics.totals import fetch
from optim_jax.step.averaging import batch_statistics
from optim_jax.step.eval_step import EvalStep
from optim_jax.step.objective import Objective
from optim_jax.step.options import ModelOptions
from optim_jax.step.state import TrainState


class Evaluator:
    """Scores a model on batches, and predicts with it. :class:`Engine` is one that also trains.

    Args:
        fn: The loss function or, with ``criterion=``, the model. Only to predict, it is the model.
        **options: Those arguments of :func:`make_train_step` that say how it is called and scored:
            ``criterion``, ``metrics``, ``target``, ``ignore_index``, ``pad``, ``compute_dtype``,
            ``full_precision`` and ``traced_hooks``.

    >>> Evaluator(lambda w, x: (w - x) ** 2).evaluate(0.0, [1.0, 3.0])["loss"]
    5.0
    """

    def __init__(self, fn: Callable[..., Any], **options: Unpack[ModelOptions]) -> None:
        self.step = EvalStep(Objective(fn, **options))
        self.handlers = Handlers()

    def evaluate(
        self,
        weights: optax.Params | TrainState,
        batches: Iterable[PyTree],
        *,
        model_state: PyTree = None,
        prefetch: int | None = None,
        epoch: int = 0,
        step: int = 0,
    ) -> dict[str, Any]:
        """Score a model on batches, in evaluation mode.

        Args:
            weights: The weights. An engine also takes a state, and uses its ``eval_params``.
            batches: The batches to score.
            model_state: The model state that goes with bare weights.
            prefetch: As in ``Engine.train``.
            epoch: The epoch that hooks see with bare weights.
            step: The step that they see.

        Returns:
            The mean loss and metrics, by name.
        """
        run = Run.for_evaluation(epoch, step)
        with run.cleanup:
            params, model_state = self._begin(run, weights, model_state, batches)
            sampled = self._sampled(run, params, batches, prefetch)
            self.handlers.fire("start", run)
            for batch in sampled:
                run.metrics = self.step.evaluate(
                    params, batch, model_state=model_state, epoch=run.epoch, step=run.step
                )
                run.totals.add(run.metrics)
            result = run.totals.result()
            result.pop("skipped", None)
            run.history.append(result)
            self.handlers.fire("end", run)
        return result

    def predict(
        self,
        weights: optax.Params | TrainState,
        batches: Iterable[PyTree],
        *,
        model_state: PyTree = None,
        model: Callable[..., Any] | None = None,
        prefetch: int | None = None,
    ) -> PyTree:
        """Run the model on batches, in evaluation mode. Of the hooks, ``sample`` is called.

        Args:
            weights: As in :meth:`evaluate`.
            batches: Batches as in training, whose targets may be missing. Of a tuple or a list, the
                first entry is the input.
            model_state: As in :meth:`evaluate`.
            model: ``model(params, inputs)``, if ``fn`` is a loss function.
            prefetch: As in :meth:`evaluate`.

        Returns:
            The outputs for all rows in order, as a NumPy array or a pytree of them.
        """
        if hasattr(batches, "shape"):
            raise TypeError("batches must yield batches of rows: for one array x, pass [x]")
        step = self.step if model is None else self.step.with_model(model)
        run = Run.for_evaluation()
        with run.cleanup:
            params, model_state = self._begin(run, weights, model_state, batches)
            outputs = (
                step.predict(params, batch, model_state=model_state, epoch=run.epoch, step=run.step)
                for batch in self._sampled(run, params, batches, prefetch)
            )
            parts = list(map(fetch, one_behind(outputs)))
        return jax.tree.map_with_path(_concatenated, *parts) if parts else None

    def batch_statistics(
        self,
        weights: optax.Params | TrainState,
        batches: Iterable[PyTree],
        *,
        model_state: PyTree = None,
    ) -> PyTree:
        """Measure batch normalization's statistics afresh, as averaged weights need.

        Args:
            weights: As in :meth:`evaluate`.
            batches: Training batches.
            model_state: As in :meth:`evaluate`.

        Returns:
            The model state, in which each ``mean`` and ``var`` is the mean of the batches' own.
        """
        run = Run.for_evaluation()
        with run.cleanup:
            params, model_state = self._begin(run, weights, model_state, batches)
            sampled = self._sampled(run, params, batches, None)
            return batch_statistics(self.step.model_state_after, params, model_state, sampled)

    def _begin(
        self, run: Run, weights: Any, model_state: PyTree, batches: Iterable[PyTree]
    ) -> tuple[optax.Params, PyTree]:
        """Prepare ``run`` for reading ``batches``, and return the model to evaluate."""
        if isinstance(weights, TrainState):
            raise TypeError("an Evaluator takes weights: pass those of step.eval_model(state)")
        return weights, model_state

    def _sampled(
        self, run: Run, params: PyTree, batches: Iterable[PyTree], prefetch: int | None
    ) -> Iterator[PyTree]:
        """The batches of an evaluation, as its ``sample`` hooks leave them."""
        iterator = EpochIterator(batches, delivery=Delivery.to(params, self.step.workers, prefetch))
        source, run.total_batches = run.cleanup.enter_context(contextlib.closing(iterator)).whole()

        def sampled() -> Iterator[PyTree]:
            for run.batch in source:
                self.handlers.fire("sample", run, run.batches + 1)
                if run.stopped:
                    return
                yield run.batch
                run.batches += 1
            if not run.batches and not run.stopped:
                raise ValueError(f"there is nothing to evaluate{ONE_PASS}")

        return sampled()


def _concatenated(path: Any, *arrays: np.ndarray) -> np.ndarray:
    name = f"the output {path_name(path)}".strip()
    if not all(map(np.ndim, arrays)):
        raise ValueError(f"{name} is one number for a batch, and has no rows to join")
    shapes = sorted({x.shape[1:] for x in arrays})
    if len(shapes) > 1:
        raise ValueError(
            f"{name} has rows of shape {shapes[0]} and of shape {shapes[1]}: pad the batches to "
            "one length, or predict them one by one"
        )
    return np.concatenate(arrays)
