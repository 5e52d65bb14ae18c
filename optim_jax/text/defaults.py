"""The defaults that depend on other settings. A new run stores them, and resumes with them."""

from collections.abc import Collection
from typing import Any

from optim_jax.text import optimizer
from optim_jax.text.settings import Settings


def with_defaults(settings: Settings, given: Collection[str]) -> Settings:
    """The settings of a new run, with a value chosen for each one that is not ``given``."""
    if settings.training.preset != "original":
        chosen = _for_workers(settings)
        settings = settings.changed(**{k: v for k, v in chosen.items() if k not in given})
    return optimizer.spelled_out(settings)


def _for_workers(settings: Settings) -> dict[str, Any]:
    name, method = settings.optimizer.optimizer.lower(), optimizer.method_of(settings)
    workers, period = settings.parallel.workers, settings.parallel.period
    if method == "downpour":
        return {"learning_rate": 1.0, "clip_norm": 1.0, "embedding_scale": 0.3}
    if method == "eamsgd":
        return {"learning_rate": 0.6, "clip_norm": 0.5, "embedding_scale": 0.3}
    if method == "global" and name == "adam" and workers * period > 1:
        return {"learning_rate": 2e-3, "b1": 0.0, "clip_norm": 0.3}
    return {}
