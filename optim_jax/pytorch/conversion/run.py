"""A PyTorch run, matched to the leaves here, and the way of its optimizers to either side."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import optax

from optim_jax._patterns import Patterns, as_tuple, listing, select, trainable
from optim_jax._trees import PyTree, leaf_names
from optim_jax.pytorch import tensors
from optim_jax.pytorch.conversion import building, layers, schedulers, sources, trainer, weights
from optim_jax.pytorch.conversion.building import with_addends
from optim_jax.pytorch.conversion.files import Checkpoint
from optim_jax.pytorch.conversion.mapping import TensorMapping, unchanged
from optim_jax.pytorch.conversion.saved import parameter_names, read_entries
from optim_jax.pytorch.conversion.states import export_state, import_state
from optim_jax.pytorch.conversion.weights import Layout, Matching, match


@dataclasses.dataclass(frozen=True)
class MatchedModel:
    """A model in any of its forms, with the mapping of each of its tensors.

    Attributes:
        source: The live model, its ``state_dict`` or its checkpoint.
        weights: Its tensors by their names.
        leaves: The arrays here by their paths.
        modules: The live modules whose layers Flax's stand for.
        matching: The mappings between the ``weights`` and the ``leaves``.
        may_differ: The settings that the caller changes, less those of the layers.
    """

    source: Any
    weights: Mapping[str, Any]
    leaves: dict[str, Any]
    modules: Mapping[str, Any]
    matching: Matching
    may_differ: Sequence[str]

    @classmethod
    def ported(
        cls,
        model: Any,
        params: optax.Params,
        model_state: PyTree,
        rename: Mapping[str, str] | None,
        layouts: Mapping[str, Layout] | None,
        ignore: Patterns,
        may_differ: Patterns,
    ) -> "MatchedModel":
        """Match a model with one that was rewritten in JAX, by the names of their weights."""
        source = sources.opened(model)
        theirs = sources.weights_of(source)
        leaves = weights.leaves_of(params, model_state)
        rename = rename or {}
        config = sources.config_of(model)
        modules = sources.modules_of(source)
        options = leaves, rename, layouts or {}, ignore, modules
        try:
            matching = match(theirs, *options)
        except ValueError as error:
            # params and rename may follow the names in a Trainer's files, or the live model's.
            renamed = trainer.as_in_module(source, theirs)
            if not renamed:
                raise
            try:
                matching = match(renamed, *options)
            except ValueError as second:
                # The shorter list of faults is for the names that the caller had in mind.
                raise min(error, second, key=lambda x: len(str(x))) from None
            theirs = renamed
        changed = as_tuple("may_differ", may_differ)
        layers.check(modules, config, matching.mappings, leaves, rename, changed)
        own = [*layers.SETTINGS, *(rename.config if isinstance(rename, layers.Renaming) else ())]
        return cls(source, theirs, leaves, modules, matching, [x for x in changed if x not in own])

    @classmethod
    def unchanged(
        cls, model: Any, leaves: dict[str, Any], may_differ: Sequence[str] = ()
    ) -> "MatchedModel":
        """Match a live model with ``leaves`` that have its own names and shapes."""
        every = *model.named_parameters(), *model.named_buffers()
        theirs = {name: x for name, x in every if name in leaves}
        odd = [k for k, x in leaves.items() if k not in theirs or theirs[k].shape != x.shape]
        if odd:
            raise ValueError(f"the model has no tensor of the name and the shape of {listing(odd)}")
        mappings = {
            k: TensorMapping(tuple(x.shape), {k: unchanged}, x.is_complex())
            for k, x in theirs.items()
        }
        return cls(model, theirs, leaves, {}, Matching(mappings, set(), set()), may_differ)

    @property
    def mappings(self) -> dict[str, TensorMapping]:
        return self.matching.mappings

    def parameter_shapes(self, params: optax.Params) -> dict[str, tuple[int, ...]]:
        """The tensors that may be parameters, with only the first name of a tied one."""
        paths = set(leaf_names(params))
        first = dict[Any, Any]()
        for name, tensor in self.weights.items():
            is_mapped = name in self.mappings and not paths.isdisjoint(self.mappings[name].paths)
            if is_mapped or (name in self.matching.ignored_names and hasattr(tensor, "shape")):
                first.setdefault(tensors.identity(tensor), (name, tuple(tensor.shape)))
        return dict(first.values())

    def batches(self) -> int | None:
        """The most batches that any batch normalization has counted."""
        counts = (x for name, x in self.weights.items() if name.endswith("num_batches_tracked"))
        return max(map(int, counts), default=0) or None


class MatchedOptimizers:
    """A checkpoint's optimizers, with an entry for each of their parameters."""

    def __init__(
        self,
        model: MatchedModel,
        checkpoint: Checkpoint,
        params: optax.Params,
        frozen: Patterns,
        names: Sequence[str] | None,
    ) -> None:
        self._model = model
        self._checkpoint = checkpoint
        self._saved = sources.saved_optimizers(checkpoint.optimizers)
        self._whole = sources.merged(self._saved)
        still = select("frozen", frozen, leaf_names(params))
        # What an optimizer is given, with None for frozen parameters and for integers.
        self._params = trainable(params, still)
        if names is None:
            idle = {
                name for name, mapping in model.mappings.items() if still.issuperset(mapping.paths)
            }
            shapes = model.parameter_shapes(params)
            names = parameter_names(model.source, checkpoint, self._whole, shapes, idle)
        elif not isinstance(names, str | set | frozenset):
            names = checkpoint.respelled(list(names), model.weights)
        self._entries = read_entries(self._whole, names, model.matching)

    def to_jax(
        self,
        tx: optax.GradientTransformation | None,
        scheduler: Any,
        step: int | None,
        steps_per_epoch: int | None,
        max_norm: float | None,
    ) -> tuple[optax.GradientTransformation, optax.OptState, int | None]:
        """``tx`` or else the one that PyTorch's run describes, its state, and the step."""
        model = self._model
        checkpoint = self._checkpoint
        counts = (int(entry.state["step"]) for entry in self._entries if "step" in entry.state)
        counted = max(counts, default=None)
        paused = 0  # the skipped updates in which the scheduler stood still too
        if step is None:
            step = max((x for x in (counted, checkpoint.step) if x is not None), default=None)
            if step is not None and checkpoint.scheduler_step is not None:
                paused = max(step - checkpoint.scheduler_step, 0)
        count = None if step is None else step - paused
        if checkpoint.scheduler_step is not None:
            steps_per_epoch = steps_per_epoch or 1
        may_differ = model.may_differ
        keeps_rate = "lr" in may_differ
        given = [] if scheduler is None else sources.as_list(scheduler)
        if scheduler is None and tx is None and not keeps_rate:
            given = list(checkpoint.schedulers())
        schedules: dict[int, optax.Schedule] = {}
        if tx is None or count is None:
            progress = schedulers.Progress(
                count, counted, steps_per_epoch, checkpoint.steps_per_epoch, model.batches()
            )
            schedules, count = schedulers.import_schedules(
                given, checkpoint.optimizers, self._saved, progress, "scale_fn" in may_differ
            )
        advice = "build tx with PyTorch's settings, or name those that you change in may_differ="
        if tx is None:
            advice = "name those that may be left behind in may_differ="
            if schedules:  # a saved scheduler does not show that it was of a class of one's own
                advice += ". If the rate differs, pass the live scheduler, or the schedule itself"
            self._require_whole_run(schedules, keeps_rate)
            bound = checkpoint.max_norm if max_norm is None else max_norm
            mappings = model.mappings.values()
            tx = building.build(
                model.source, self._entries, mappings, self._params, schedules, bound
            )
        ignored = model.matching.ignored_paths
        changed = [name for name in may_differ if name != "scale_fn"]
        state = import_state(self._entries, ignored, tx, self._params, count, changed, advice)
        state = with_addends(state, weights.addends_of(model.weights, model.mappings))
        tx = building.without_padding_rows(tx, model.modules, model.mappings)
        return tx, state, None if count is None else count + paused

    def to_torch(
        self, tx: optax.GradientTransformation, state: optax.OptState, scheduler: Any
    ) -> tuple[list[Any], list[Any]]:
        """The ``state_dict`` of each optimizer and of each scheduler."""
        model = self._model
        checkpoint = self._checkpoint
        example = next((model.weights[name] for name in model.mappings), None)
        whole, epochs = export_state(
            self._whole,
            self._entries,
            model.matching.ignored_paths,
            tx,
            state,
            self._params,
            example,
        )
        optimizers = sources.separated(whole, self._saved)
        given = checkpoint.schedulers() if scheduler is None else sources.as_list(scheduler)
        return optimizers, schedulers.export_schedulers(
            given, checkpoint.optimizers, optimizers, epochs
        )

    def _require_whole_run(self, schedules: Mapping[int, Any], keeps_rate: bool) -> None:
        """Refuse to build ``tx`` where a part of the run is not told."""
        building.require_pytorchs_own(self._checkpoint.optimizers)
        unscheduled = (e.group for e in self._entries if e.group_index not in schedules)
        if not keeps_rate and any("initial_lr" in group for group in unscheduled):
            raise ValueError(
                "PyTorch's optimizer has a scheduler, as its initial_lr shows. Pass it as "
                "scheduler=, or pass may_differ='lr' to go on at the current rate"
            )
        ignored = self._model.matching.ignored_paths
        if untold := [path for path in leaf_names(self._params) if path in ignored]:
            raise ValueError(
                f"nothing tells how to train {listing(untold)}, which ignore= leaves out. "
                "Pass tx=, or list them in frozen="
            )
