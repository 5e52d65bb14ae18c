"""The run of an imported model, and its way back into the user's own objects."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax._patterns import Patterns, listing
from optim_jax._trees import PyTree, mean_of
from optim_jax.distributed.workers import gather
from optim_jax.pytorch import tensors
from optim_jax.pytorch.conversion import sources
from optim_jax.pytorch.conversion.files import Checkpoint
from optim_jax.pytorch.conversion.results import Imported, parts_like
from optim_jax.pytorch.conversion.run import MatchedModel, MatchedOptimizers
from optim_jax.pytorch.modules.forward import Forward


class Origin(NamedTuple):
    """The arguments of ``from_torch`` that the way back needs."""

    model: Any
    optimizers: Sequence[Any]
    scheduler: Any
    frozen: Patterns
    names: Sequence[str] | None


@dataclasses.dataclass(frozen=True, eq=False)
class ImportedModel(Imported):
    """What ``from_torch(..., example=)`` returns. ``Engine.train`` and ``step.init`` take it whole.

    Attributes:
        forward: The model, as a :class:`Forward`.
        params: A flat dict with the names and shapes of ``model.named_parameters()``.
        model_state: The same for the buffers, or None if there are none to keep.
        tx: The optimizer, with an ``init`` that gives ``opt_state``, or None without one.
        opt_state: Its state.
        step: The number of updates so far, or None if neither side knows it.
    """

    forward: Forward
    origin: Origin

    def write_back(
        self, state: Any, *, model_state: PyTree = None, opt_state: optax.OptState = None
    ) -> None:
        """Put a later state into the model, the optimizer and the scheduler that this run is from.

        Their tensors keep their identity, dtype and device. If anything does not fit, nothing is
        changed. An optimizer or a scheduler that was given as a file or a dict is left out.

        Args:
            state: A ``TrainState``, or the weights alone, such as ``step.eval_params(state)``.
            model_state: The buffers that go with bare weights.
            opt_state: The state of ``tx`` that goes with them. Without it, only the model changes.
        """
        params = state
        rate_factor = None
        if hasattr(state, "opt_state"):
            params, model_state, opt_state, rate_factor = _of_one_worker(gather(state))
        if not isinstance(params, Mapping):
            raise TypeError(f"state must be a TrainState or a dict, not {type(state).__name__}")
        own = {**self.params, **(self.model_state or {})}
        leaves = gather({**params, **(model_state or {})})
        if missing := [name for name in own if leaves.get(name) is None]:
            raise ValueError(f"the weights and model_state= lack {listing(missing)}")
        model = MatchedModel.unchanged(self.origin.model, leaves)
        for target, saved in self._loads(model, params, opt_state, rate_factor):
            target.load_state_dict(saved)
        for name, tensor in model.weights.items():
            tensor.detach().copy_(tensors.from_numpy(np.asarray(leaves[name]), tensor))

    def _loads(
        self, model: MatchedModel, params: PyTree, opt_state: Any, rate_factor: Any
    ) -> list[tuple[Any, Any]]:
        """Each live optimizer and scheduler, with its new ``state_dict``."""
        _, optimizers, scheduler, frozen, names = self.origin
        if opt_state is None or not optimizers or not all(map(_is_live, optimizers)):
            return []
        parts = parts_like(opt_state, self.opt_state)
        if len(parts) != 1:
            raise ValueError(
                "the optimizer's state is not one of run.tx, with the frozen= that from_torch had. "
                "To write back the model alone, pass state.params and model_state="
            )
        schedulers = list(filter(_is_live, sources.as_list(scheduler)))
        matched = MatchedOptimizers(model, Checkpoint(optimizers), params, frozen, names)
        states, positions = matched.to_torch(self.tx, parts[0], schedulers)
        for optimizer, saved in zip(optimizers, states, strict=True):
            saved["state"] = optimizer.state_dict()["state"] | saved["state"]  # the frozen ones'
            if rate_factor is not None:
                for group in saved["param_groups"]:
                    group["lr"] = float(rate_factor.of(jnp.asarray(group["lr"])))
        return list(zip([*optimizers, *schedulers], [*states, *positions], strict=True))


def _is_live(x: Any) -> bool:
    return hasattr(x, "load_state_dict")


def _of_one_worker(state: Any) -> tuple[PyTree, ...]:
    """The weights, the buffers, the optimizer's state and the rate's factor of a ``TrainState``."""
    if state.accumulated is not None and np.any(state.accumulated.batches):
        raise ValueError("some batches still wait for their update: call step.flush(state) first")
    parts = state.params, state.model_state, state.opt_state, state.rate_factor
    if not np.ndim(state.step):
        return parts
    parts = jax.device_get(parts)
    workers = [jax.tree.map(operator.itemgetter(i), parts) for i in range(len(state.step))]
    params, _, opt_state, rate_factor = workers[0]
    if not all(jax.tree.all(jax.tree.map(np.array_equal, x[0], params)) for x in workers):
        raise ValueError(
            "each worker has a model of its own. Take their common one from "
            "step.eval_model(state), and pass its weights and model_state="
        )
    return params, mean_of([x[1] for x in workers]), opt_state, rate_factor
