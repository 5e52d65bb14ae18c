"""``compare``: training a grid of optimizers, rates and seeds."""

import functools
import itertools
import math
import operator
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optim_jax import _checks
from optim_jax._signals import on_signals
from optim_jax._trees import PyTree
from optim_jax.comparison.results import Comparison, Row, Trial
from optim_jax.engine.evaluator import Evaluator
from optim_jax.engine.loop import SMALL_BYTES, memory_traffic
from optim_jax.engine.records import (
    Monitor,
    Record,
    new_record,
    prefixed,
    warn_if_untrained,
    why_diverged,
)
from optim_jax.errors import Interrupted, OptionError, log
from optim_jax.loaders.iterator import ONE_PASS, Batches, EpochIterator
from optim_jax.loaders.passes import Source
from optim_jax.loaders.positions import borrowed_randomness, randomness_of, set_randomness
from optim_jax.metrics.totals import Totals, shares
from optim_jax.step import guard
from optim_jax.step.options import UpdateOptions, model_options
from optim_jax.step.state import TrainState
from optim_jax.step.train_step import TrainStep, make_train_step

Factory = Callable[[Any], optax.GradientTransformation]
_ACCELERATOR_BYTES = 2e9  # on an accelerator, all runs at once need only fit
MOST_STACKED = 64
_LOOK_EVERY = 32  # batches between looks at whether any run is still finite
MAX_RUNS = 10_000
_FIRST_BATCHES = 16  # on which the starting loss is measured


class Group:
    """Takes runs through their epochs, one at a time or stacked under ``vmap``.

    ``step`` is that for one ``rate``, and serves for all that does not depend on it.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        factory: Factory,
        rate: float,
        options: Mapping[str, Any],
        evaluator: Evaluator,
    ) -> None:
        self._fn = fn
        self._factory = factory
        self._options = options
        self._evaluator = evaluator
        self.step = self._step(jnp.asarray(rate, float))
        self._begin = jax.jit(self._first_state)
        self._one = jax.jit(self._advance, donate_argnums=0)
        self._many = jax.jit(jax.vmap(self._advance, (0, 0, None)), donate_argnums=0)
        self._flush_one = jax.jit(self._flush, donate_argnums=0)
        self._flush_many = jax.jit(jax.vmap(self._flush, (0, 0, None)), donate_argnums=0)
        self._compiled: dict[Any, Any] = {}

    def start(
        self, rate: float, params: optax.Params, model_state: PyTree, seed: int
    ) -> TrainState:
        return self._begin(jnp.asarray(rate, float), params, model_state, np.uint32(seed))

    def is_faster_stacked(self, state: TrainState, batch: PyTree, runs: int) -> bool:
        """Whether that many runs are faster under ``vmap``. No clock decides, so runs repeat."""
        traffic = memory_traffic(self._one.lower(state, jnp.zeros([], float), self.step.pad(batch)))
        on_cpu = jax.default_backend() == "cpu"
        return runs > 1 and traffic < (
            SMALL_BYTES if on_cpu else _ACCELERATOR_BYTES / min(runs, MOST_STACKED)
        )

    def train(
        self,
        states: Sequence[TrainState],
        rates: Sequence[float],
        batches: Batches,
        epochs: int,
        valid: Sequence[PyTree] | None,
    ) -> tuple[list[list[Record]], list[TrainState]]:
        """Each run's records and last state. A run that is not finite has no further record."""
        stacked = len(states) > 1
        state = jax.tree.map(lambda *x: jnp.stack(x), *states) if stacked else states[0]
        rate = jnp.asarray(rates if stacked else rates[0], float)

        def own(tree: PyTree, i: int) -> PyTree:
            return jax.tree.map(lambda x: x[i], tree) if stacked else tree

        histories: list[list[Record]] = [[] for _ in states]
        iterator = EpochIterator(batches)
        seconds = 0.0
        for epoch in range(1, epochs + 1):
            state, means, spent = self._epoch(state, rate, iterator.epoch(epoch, 0)[0])
            if not means[0]:
                raise ValueError(f"epoch {epoch} has no batches{ONE_PASS}")
            seconds += spent / len(states)
            finite = np.ravel(state.fault.step) == 0
            for i in np.flatnonzero(finite).tolist():
                one = own(state, i)
                record = new_record(epoch, int(one.step), means[i], seconds, spent / len(states))
                histories[i].append(record | self.score("valid", one, valid))
            if not finite.any():
                break
            state = state.next_epoch()
        return histories, [own(state, i) for i in range(len(states))]

    def score(self, prefix: str, state: TrainState, batches: Sequence[PyTree] | None) -> Record:
        if batches is None:
            return {}
        params, model_state = self.step.eval_model(state)
        epoch, step, _ = self.step.position(state)
        scores = self._evaluator.evaluate(
            params, batches, model_state=model_state, epoch=epoch, step=step
        )
        return prefixed(prefix, scores)

    def _epoch(
        self, state: TrainState, rate: jax.Array, batches: Iterable[PyTree]
    ) -> tuple[TrainState, list[Record], float]:
        """The state after the batches, each run's metrics, and the time without compilation."""
        began = time.perf_counter()
        totals = [Totals() for _ in range(rate.size)]
        waiting: list[PyTree] = []

        def add_up() -> None:
            sums = jax.tree.map(lambda *x: np.sum(x, 0, np.float64), *jax.device_get(waiting))
            for i, total in enumerate(totals):
                total.add_on_host(jax.tree.map(operator.itemgetter(i), sums) if rate.ndim else sums)
            waiting.clear()

        def call(step: Any, state: TrainState, batch: PyTree) -> Any:
            nonlocal began
            leaves, layout = jax.tree.flatten(batch)
            shapes = step, rate.shape, layout, *((np.shape(x), jnp.result_type(x)) for x in leaves)
            if shapes not in self._compiled:
                jax.block_until_ready(state)
                paused = time.perf_counter()
                self._compiled[shapes] = step.lower(state, rate, batch).compile()
                began += time.perf_counter() - paused
            return self._compiled[shapes](state, rate, batch)

        count = 0
        for count, batch in enumerate(map(self.step.pad, batches), 1):
            state, share = call(self._many if rate.ndim else self._one, state, batch)
            waiting.append(share)
            if count % _LOOK_EVERY == 1:
                add_up()
                if np.all(state.fault.step):
                    break
        if count % self.step.accumulate:  # the epoch's last update takes what is left
            state = call(self._flush_many if rate.ndim else self._flush_one, state, batch)
        if waiting:
            add_up()
        jax.block_until_ready(state)
        return state, [total.result() for total in totals], time.perf_counter() - began

    def _step(self, rate: jax.Array) -> TrainStep:
        return make_train_step(self._fn, self._factory(rate), **{**self._options, "donate": False})

    def _first_state(
        self, rate: jax.Array, params: optax.Params, model_state: PyTree, seed: jax.Array
    ) -> TrainState:
        return self._step(rate).init(params, model_state=model_state, seed=seed)

    def _advance(self, state: TrainState, rate: jax.Array, batch: PyTree) -> tuple[TrainState, Any]:
        state, metrics = self._step(rate).jitted(state, batch)
        return state, shares(metrics)

    def _flush(self, state: TrainState, rate: jax.Array, batch: PyTree) -> TrainState:
        return self._step(rate).flush(state, batch)[0]


def compare(
    fn: Callable[..., Any],
    optimizers: Mapping[str, Factory],
    init: Callable[[int], optax.Params] | optax.Params,
    batches: Batches,
    *,
    learning_rates: Sequence[float] | Mapping[str, Sequence[float]],
    seeds: int | Sequence[int] = 3,
    epochs: int = 1,
    valid: Iterable[PyTree] | None = None,
    test: Iterable[PyTree] | None = None,
    metric: str | None = None,
    mode: Literal["min", "max"] | None = None,
    vectorize: bool | None = None,
    model_state: PyTree = None,
    **options: Unpack[UpdateOptions],
) -> Comparison:
    """Train with each optimizer, rate and seed, and rank the results.

    All runs see the same batches, and those of one seed start from the same weights and draw the
    same dropout and noise. A run has diverged if a step or its score is not finite, or if it ends
    with over three times the training loss that it began with. It is marked, and the others go on.

    Ctrl-C raises ``KeyboardInterrupt``, and SIGTERM and SIGHUP raise ``SystemExit``. These, like
    any error in the training, carry the ranking of the finished runs as their ``comparison``.

    Args:
        fn: The loss function or, with ``criterion=``, the model, as for :func:`make_train_step`.
        optimizers: By name, functions from a learning rate to an optimizer, such as ``oj.adam``.
            The rate is traced: use it in arithmetic, but do not branch on it.
        init: A function from a seed to initial weights, or weights for all seeds.
        batches: As for ``Engine.train``. They are gone through again for each run.
        learning_rates: Rates for every optimizer, or for each by its name.
        seeds: The seeds, or how many, from 0.
        epochs: The length of each run.
        valid: Batches to evaluate after each epoch.
        test: Batches to evaluate at a run's end. The ranking never reads them.
        metric: What to rank by. Without it, the first that there is of ``valid_accuracy``,
            ``valid_loss`` and ``loss``.
        mode: Whether a low or a high ``metric`` is good. A loss or an accuracy needs none.
        vectorize: Whether an optimizer's runs go together under ``vmap``, each counting an equal
            share of the time. Without it they do if that is faster: for small models on a CPU.
        model_state: The model's initial state, such as batch statistics.
        **options: Any other argument of :func:`make_train_step` but ``workers`` and ``nonfinite``.

    Returns:
        A :class:`Comparison`, with the best row first.

    >>> import optim_jax as oj
    >>> found = compare(
    ...     lambda w, x: (w - x) ** 2, {"sgd": oj.sgd}, 0.0, [1.0] * 9, learning_rates=[2, 0.1]
    ... )
    >>> [(row.learning_rate, row.diverged) for row in found.rows]
    [(0.1, 0), (2.0, 3)]
    """
    _checks.counting(epochs=epochs)
    rates = _rates(optimizers, learning_rates)
    seeds = _seeds(seeds)
    count = len(seeds) * sum(map(len, rates.values()))
    if count > MAX_RUNS:
        raise OptionError(f"that would be {count:,} runs; the limit is {MAX_RUNS:,}")
    if options.get("workers") is not None or options.get("nonfinite", "raise") != "raise":
        raise ValueError("compare has one worker, and stops a run at a step that is not finite")
    valid, test = (None if x is None else list(x) for x in (valid, test))
    evaluator = Evaluator(fn, **model_options(options))
    parts = Source(batches, None).parts
    randomness = randomness_of(parts)
    first = list(itertools.islice(EpochIterator(batches).epoch(1, 0)[0], _FIRST_BATCHES))
    if isinstance(batches, Iterable) and iter(batches) is batches:
        raise TypeError("an iterator or generator is used up by one run: pass a list")

    def weights(seed: int) -> optax.Params:
        return init(seed) if callable(init) else init

    @functools.cache
    def start_of(seed: int) -> Record:
        return evaluator.evaluate(weights(seed), first, model_state=model_state)

    metric = _metric(metric, start_of(seeds[0]), valid is not None)
    sign = Monitor(metric, mode).sign
    groups = {
        name: Group(fn, factory, rates[name][0], options, evaluator)
        for name, factory in optimizers.items()
    }
    faster = []
    for name, group in groups.items():  # what any of them refuses shows before the first run
        state = group.start(rates[name][0], weights(seeds[0]), model_state, seeds[0])
        faster.append(group.is_faster_stacked(state, first[0], len(rates[name]) * len(seeds)))
    # All run the same way, or their times would not compare.
    size = MOST_STACKED if (all(faster) if vectorize is None else vectorize) else 1

    trials: dict[tuple[str, float], list[Trial]] = defaultdict(list)

    def train(name: str, chosen: list[tuple[float, int]]) -> None:
        group = groups[name]
        states = [group.start(rate, weights(seed), model_state, seed) for rate, seed in chosen]
        with borrowed_randomness(parts):
            set_randomness(parts, randomness)  # so that a source which shuffles does so alike
            results = group.train(states, [rate for rate, _ in chosen], until_signal, epochs, valid)
        for (rate, seed), history, state in zip(chosen, *results, strict=True):
            fault = _divergence(state, history, metric, start_of(seed)["loss"])
            scores = {} if fault else group.score("test", state, test)
            trials[name, rate].append(Trial(seed, history, scores, fault))
            result = f"diverged: {fault}" if fault else f"{metric} {history[-1][metric]:.4g}"
            log.info("%s at %.4g, seed %d: %s", name, rate, seed, result)
        warn_if_untrained(None if fault else group.step.why_untrained(state))

    def until_signal(epoch: int) -> Iterator[PyTree]:
        for batch in EpochIterator(batches).epoch(epoch, 0)[0]:
            if signals:
                raise Interrupted(signals[0])
            yield batch

    def ranking() -> Comparison:
        rows = [Row.of(name, rate, found, metric) for (name, rate), found in trials.items()]
        rows.sort(key=lambda row: (row.diverged, 0 if math.isnan(row.mean) else -sign * row.mean))
        return Comparison(metric, rows)

    signals: list[int] = []
    try:
        with on_signals(signals.append):
            for name in groups:
                runs = list(itertools.product(rates[name], seeds))
                for start in range(0, len(runs), size):
                    train(name, runs[start : start + size])
        if signals:  # the program's own handler has returned, but there is no whole result
            raise Interrupted(signals[0])
    except BaseException as error:
        error.comparison = finished = ranking()  # type: ignore[attr-defined]
        if trials:
            error.add_note(f"These runs had finished, and are in .comparison:\n{finished}")
        raise
    return ranking()


def _rates(
    optimizers: Mapping[str, Factory], given: Sequence[float] | Mapping[str, Sequence[float]]
) -> dict[str, list[float]]:
    if not isinstance(optimizers, Mapping) or not all(map(callable, optimizers.values())):
        raise TypeError('optimizers maps names to functions of the rate, as in {"adam": oj.adam}')
    if not optimizers:
        raise OptionError("there is no optimizer to compare")
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(optimizers, given)
    if odd := by_name.keys() ^ optimizers.keys():
        raise ValueError(f"only one of optimizers and learning_rates has {min(odd)!r}")
    for name, rates in by_name.items():
        if not isinstance(rates, Iterable) or not len(rates):
            raise ValueError(f"learning_rates needs a list of rates for {name}, got {rates!r}")
        for rate in rates:
            _checks.non_negative(learning_rates=rate)
    return {name: list(dict.fromkeys(map(float, by_name[name]))) for name in optimizers}


def _seeds(seeds: int | Sequence[int]) -> Sequence[int]:
    if not isinstance(seeds, Iterable):
        _checks.counting(seeds=seeds)
        return range(int(seeds))
    if not len(seeds) or not all(0 <= seed < 2**32 and seed == int(seed) for seed in seeds):
        raise ValueError(f"seeds must be whole numbers from 0 to {2**32 - 1}, got {seeds!r}")
    return list(dict.fromkeys(map(int, seeds)))


def _metric(asked: str | None, scores: Record, validated: bool) -> str:
    names = [name for name, value in scores.items() if isinstance(value, float)]
    names += [f"valid_{name}" for name in names] if validated else []
    if asked is not None and asked not in names:
        raise ValueError(f"no metric {asked!r}; the runs have {', '.join(names)}")
    return asked or next(x for x in ("valid_accuracy", "valid_loss", "loss") if x in names)


def _divergence(state: TrainState, history: list[Record], metric: str, began: float) -> str | None:
    step, cause = jax.device_get(state.fault)
    if step:
        return guard.describe(state, int(step), int(cause))
    return why_diverged(history[-1], first_loss=began, metric=metric)
