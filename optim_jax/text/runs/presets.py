"""The defaults of a new run: its preset's, and those that depend on the other settings.

A run stores them all, and so resumes with the values that it began with.
"""

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from optim_jax.errors import OptionError
from optim_jax.text.architecture import Model
from optim_jax.text.runs.settings import Settings

if TYPE_CHECKING:
    from optim_jax.text.runs.optimizer import OptimizerChoice

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "best": {
        "members": 5,
        "subwords": 20_000,
        "filters": 500,
        "hidden": 500,
        "word_dropout": 0.2,
        "epochs": 16,
        "batch_size": None,
        "valid_fraction": 0.0,
        "max_vocabulary": 30_000,
    },
    "original": {
        "embedding_scale": 1.0,
        "dropout": 0.0,
        "word_dropout": 0.0,
        "label_smoothing": 0.0,
        "schedule": "constant",
        "l2": 1e-4,
    },
}

# Laid over a preset. They were chosen on validation data.
_WITH_ENCODER = {
    "projection": 128,
    "filters": 256,
    "hidden": 256,
    "word_dropout": 0.1,
    "subwords": 0,
    "batch_size": None,
}

# What `compare` tries by default, and the settings of a run that have no meaning in
# a comparison or that it varies itself.
COMPARED = ("adam", "adagrad", "sgd")
COMPARISON_DEFAULTS = {"epochs": 3, "valid_fraction": Settings().data.valid_fraction}
NOT_COMPARED = {"optimizer", "learning_rate", "nonfinite", "patience", "keep_best", "calibrate"}
NOT_COMPARED |= {
    x for g in ("output", "parallel", "cluster", "ray") for x in vars(vars(Settings())[g])
}


def preset(preset: str = "default", **given: Any) -> Settings:
    """Return the settings that a preset stands for, with the ``given`` ones laid over them."""
    if preset not in PRESETS:
        raise OptionError(f"preset must be one of {', '.join(PRESETS)}, got {preset!r}")
    return Settings().changed(preset=preset, **PRESETS[preset] | given)


def model_defaults(settings: Settings) -> dict[str, Any]:
    """The defaults that an encoder or several labels change."""
    model = settings.model
    training = settings.training
    values = dict[str, Any]()
    if model.encoder:
        values = _WITH_ENCODER | {"members": max(model.members, 3), "valid_fraction": 0.0}
    if model.fine_tune:
        values["batch_size"] = 32
    elif model.encoder:
        values["max_tokens"] = 10_000
    if model.multi_label or (model.encoder and training.keeps_best):
        values["valid_fraction"] = Settings().data.valid_fraction
    return values


def completed(settings: Settings, model: Model, rows: int, given: Collection[str]) -> Settings:
    """Add what a new run learns from its files: the ``model``'s sizes, and the training ``rows``.

    Word vectors or an earlier model may have set some sizes. The rows decide the epochs of the
    models that soon overfit.
    """
    settings = dataclasses.replace(settings, model=model)
    if "epochs" in given or not (model.encoder or model.multi_label):
        return settings
    seen, most = (40_000, 10) if model.fine_tune else (100_000 if model.encoder else 160_000, 20)
    return settings.changed(epochs=min(max(round(seen / rows), 3), most))


def optimizer_of(settings: Settings) -> "OptimizerChoice":
    """Pick out the settings that decide the optimizer."""
    from optim_jax.text.runs.optimizer import OptimizerChoice  # the command's help needs no JAX

    name: str = settings.training.preset
    if settings.model.encoder and name != "original":
        name = "encoder"
    return OptimizerChoice(settings.optimizer, settings.parallel, name, settings.on_ray)


def with_defaults(settings: Settings, given: Collection[str]) -> Settings:
    """Choose a value for each setting of a new run that is not ``given``."""
    changed = model_defaults(settings)
    settings = settings.changed(**{k: v for k, v in changed.items() if k not in given})
    choice = optimizer_of(settings)
    arguments = choice.arguments()
    values = arguments | {"learning_rate": arguments[choice.spec.rate]}
    values = {name: values[name] for name in vars(choice.options) if name in values}
    if choice.method == "eamsgd":
        values["moving_rate"] = choice.moving_rate
    if choice.preset != "original":
        values |= _for_workers(choice, settings.training.batch_size)
    return settings.changed(**{k: v for k, v in values.items() if k not in given})


def _for_workers(choice: "OptimizerChoice", batch_size: int | None) -> dict[str, Any]:
    """Return the defaults that keep a method stable. They were chosen on validation data."""
    workers = choice.parallel.workers
    period = choice.parallel.period
    values: dict[str, Any] = {}
    if choice.method in ("downpour", "eamsgd"):  # plain gradients move small word vectors slowly
        rate = 1.0 if choice.method == "downpour" else 0.6
        values = {"learning_rate": rate, "clip_norm": 1.0, "embedding_scale": 0.3}
    if not choice.in_turn or workers == 1:
        return values
    # A push is stale by the other workers' pushes, which acts as momentum. Clipping keeps the
    # oscillations from growing, and with over 4 workers the rate must fall as well.
    crowding = max(workers / 4, 1)
    rows_per_sync = 2048
    if choice.method != "downpour":
        values = {"learning_rate": choice.spec.defaults.get("learning_rate", 1.0) / 4}
        values |= {"clip_norm": 0.3, **(choice.spec.when_stale or {})}
        values["learning_rate"] /= crowding * (2 if choice.method == "local" else 1)
    else:
        rows_per_sync = min(rows_per_sync, 128 * period)  # plain gradients need more steps
        if crowding > 1:  # the sum of so many workers' steps overshoots
            values |= {"learning_rate": 0.8 / crowding**2, "embedding_scale": 1.0}
    if batch_size is not None:  # the centre learns only at syncs, so a run must have enough of them
        values["batch_size"] = min(batch_size, max(rows_per_sync // (workers * period), 8))
    return values
