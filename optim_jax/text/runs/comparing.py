"""Comparing optimizers on a text classifier."""

import functools
from collections.abc import Sequence
from typing import Any

from optim_jax import _checks
from optim_jax.comparison.compare import MAX_RUNS
from optim_jax.comparison.compare import compare as compare_runs
from optim_jax.comparison.results import Comparison
from optim_jax.errors import InputError, OptionError
from optim_jax.text.runs.fit import read_task
from optim_jax.text.runs.origin import resolve
from optim_jax.text.runs.presets import COMPARED, optimizer_of
from optim_jax.text.runs.trainers import count_updates, metric_of, step_options


def compare(
    optimizers: Sequence[str] = COMPARED,
    learning_rates: Sequence[float] = (),
    *,
    rate_factors: Sequence[float] = (),
    seeds: int = 3,
    **settings: Any,
) -> Comparison:
    """Train a classifier with each optimizer, rate and seed, as ``optim-jax compare`` does.

    Args:
        optimizers: Names, as the command's ``--optimizer`` takes them.
        learning_rates: Rates for every optimizer. Without them, each has its default.
        rate_factors: Instead of rates, multiples of each optimizer's default.
        seeds: How many starting weights to try. The split and the order of the batches stay
            those of ``seed``, whose run is the one that ``train`` would make.
        **settings: The command's other options, as in ``train="train.csv", epochs=5``.

    Returns:
        A ``Comparison``, with the best row first.
    """
    base = resolve(settings, for_comparison=True).settings
    _checks.counting(seeds=seeds)
    if seeds > MAX_RUNS:
        raise OptionError(f"seeds must be at most {MAX_RUNS:,}, got {seeds}")
    if len(learning_rates) and len(rate_factors):
        raise OptionError("give --learning-rates or --rate-factors, not both")
    for name, values in (("learning_rates", learning_rates), ("rate_factors", rate_factors)):
        for value in values:
            _checks.non_negative(**{name: value})
    names = [optimizers] if isinstance(optimizers, str) else optimizers
    chosen = optimizer_of(base).each_of(list({name.lower(): name for name in names}.values()))
    factors = list(rate_factors) or [1.0]
    rates = {
        name: list(learning_rates) or [x * own.arguments()[own.spec.rate] for x in factors]
        for name, own in chosen.items()
    }

    task = read_task(base, settings)
    if task.valid_batches is None:
        raise InputError("compare ranks by validation accuracy, and there are no validation rows")
    updates = count_updates(base.training, len(task.batches))
    return compare_runs(
        task.classifier.network,
        {name: functools.partial(own.rule, updates) for name, own in chosen.items()},
        task.initial_params,
        task.batches.epoch,
        learning_rates=rates,
        seeds=[(base.training.seed + i) % 2**32 for i in range(seeds)],
        epochs=base.training.epochs,
        valid=task.valid_batches,
        test=task.scored(task.test),
        metric=f"valid_{metric_of(task.classifier.model)}",
        **step_options(task.constrained(base.training), task.classifier.model),
    )
