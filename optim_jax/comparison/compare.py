"""``compare``: its arguments, and the grid of runs that they describe."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Unpack

import jax
import optax

from optim_jax import _checks
from optim_jax._signals import on_signals
from optim_jax._trees import PyTree
from optim_jax.comparison.group import MOST_STACKED, Factory, Group
from optim_jax.comparison.results import Comparison
from optim_jax.comparison.trials import Row, Trial
from optim_jax.errors import Interrupted, OptionError, log
from optim_jax.training import guard
from optim_jax.training.evaluator import Evaluator
from optim_jax.training.feed import Batches, Feed
from optim_jax.training.options import UpdateOptions, model_options
from optim_jax.training.passes import Source
from optim_jax.training.policy import Monitor, Record, warn_if_untrained, why_diverged
from optim_jax.training.randomness import borrowed_randomness, randomness_of, set_randomness
from optim_jax.training.state import TrainState

MAX_RUNS = 10_000
_FIRST_BATCHES = 16  # on which the starting loss is measured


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
    rates, seeds = _rates(optimizers, learning_rates), _seeds(seeds)
    if (count := len(seeds) * sum(map(len, rates.values()))) > MAX_RUNS:
        raise OptionError(f"that would be {count:,} runs; the limit is {MAX_RUNS:,}")
    if options.get("workers") is not None or options.get("nonfinite", "raise") != "raise":
        raise ValueError("compare has one worker, and stops a run at a step that is not finite")
    valid, test = (None if x is None else list(x) for x in (valid, test))
    evaluator = Evaluator(fn, **model_options(options))
    parts = Source(batches, None).parts
    randomness = randomness_of(parts)
    first = list(itertools.islice(Feed(batches).epoch(1, 0)[0], _FIRST_BATCHES))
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
        for batch in Feed(batches).epoch(epoch, 0)[0]:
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
