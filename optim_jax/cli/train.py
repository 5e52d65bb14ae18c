"""``optim-jax train``."""

import shlex
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from optim_jax._files import local_path
from optim_jax.cli.output import print_table, shortened
from optim_jax.cli.parsing import parse
from optim_jax.errors import log
from optim_jax.text.architecture import SIZES
from optim_jax.text.runs.presets import preset
from optim_jax.text.runs.settings import Settings

if TYPE_CHECKING:
    from optim_jax.text.runs.fit import Fitted


_USUAL = "train valid test out resume preset epochs batch_size optimizer learning_rate".split()
_USUAL += ["multi_label", "encoder"]


def read_options(arguments: Sequence[str]) -> tuple[dict[str, Any], float]:
    """The options that are given, and the time at which the command began."""
    began = time.monotonic()
    given = parse(Settings, "train", arguments, first=_USUAL)
    if not _resumes(given):
        preset(**given)  # a mistake shows before JAX loads
    return given, began


def run(options: tuple[dict[str, Any], float]) -> int:
    from optim_jax.cli.cluster import joined
    from optim_jax.distributed.processes import is_first
    from optim_jax.text.runs.fit import Stopped, fit
    from optim_jax.text.runs.folder import find_manifest
    from optim_jax.text.runs.origin import resolve

    given, began = options
    stored = find_manifest(local_path(given["out"])) if _resumes(given) else None
    if stored is not None:
        settings = stored.settings.changed(**given)
        chosen = {*given, "epochs"}  # they were chosen when the run began
    else:
        settings, inherited, chosen = resolve(given)
        if shown := [f"{name}={x}" for name, x in inherited.items() if name not in SIZES]:
            log.info("settings from %s: %s", settings.training.init_from, ", ".join(shown))
    try:
        with joined(settings):
            fitted = fit(settings, began, chosen)
    except Stopped as stop:
        folder = shlex.quote(str(stop.folder))
        address = settings.ray.ray_address
        again = "--resume" + (f" --ray-address {shlex.quote(address)}" if address else "")
        log.info("Saved and stopped. To go on: optim-jax train --out %s %s", folder, again)
        return 128 + stop.number
    if not is_first():
        return 0
    summary = fitted.summary
    folder = shlex.quote(str(fitted.folder))
    if summary["stopped"]:
        print(f"Stopped early: {summary['stopped']}")
    if summary["skipped_steps"]:
        log.warning("skipped %d step(s) that were not finite", summary["skipped_steps"])
    if "ray_workers" in summary:
        _show_workers(summary["ray_workers"])
    if summary["bytes_exchanged"]:
        print(f"Exchanged between workers: {summary['bytes_exchanged']:,} bytes")
    parts = {"Validation": "valid", "Test": "test"}
    names = {"accuracy": "accuracy", "micro F1": "micro_f1", "macro F1": "macro_f1"}
    scores = {f"{a} {b}": summary.get(f"{parts[a]}_{names[b]}") for a in parts for b in names}
    for name, value in scores.items():
        if value is not None:
            print(f"{name}: {value:.2%}" if "accuracy" in name else f"{name}: {value:.4f}")
    if all(value is None for value in scores.values()):
        way = "--valid" if fitted.task.splits.earlier.labels else "--valid-fraction 0.1"
        log.info("Every row was trained on. For a score, give --test or %s", way)
    _show_predictions(fitted)
    print(f"Saved in {fitted.folder}. To use it: optim-jax predict {folder}")
    return 0


def _resumes(given: dict[str, Any]) -> bool:
    return "out" in given and (given.get("resume", False) or "from_checkpoint" in given)


def _show_workers(workers: list[dict[str, Any]]) -> None:
    rows = [
        (
            f"{w['worker']} on {w['host']}" + ("" if w["alive"] else " (died)"),
            w["batches"],
            f"{w['compute_seconds']:.1f}",
            f"{w['sync_seconds']:.1f}",
            f"{w['mean_staleness']:.2f}",
            w["max_staleness"],
        )
        for w in workers
    ]
    print()
    print_table(("worker", "batches", "compute s", "sync s", "mean staleness", "max"), rows, 1)
    print()


def _show_predictions(fitted: "Fitted") -> None:
    examples = fitted.task.valid.examples
    examples = examples[:: max(len(examples) // 5, 1)][:5]
    if examples:
        print("\nSome validation rows:")
    guesses = fitted.classifier.top([example.text for example in examples], None)
    for example, own in zip(examples, guesses, strict=True):
        said = {label for label, _ in own}
        true = set(example.labels)
        is_right = said == true if fitted.classifier.model.multi_label else said <= true
        answer = ", ".join(f"{label} ({chance:.0%})" for label, chance in own) or "no label"
        verdict = "" if is_right else f", labelled {', '.join(example.labels) or 'with none'}"
        print(f"  {shortened(example.text)}")
        print(f"    -> {answer}{verdict}")
    print()
