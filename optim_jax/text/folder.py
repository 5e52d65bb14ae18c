"""The run folder: claiming it, and its record of the run's settings."""

import contextlib
import itertools
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optim_jax.distributed.processes import is_first
from optim_jax.text.examples import InputError
from optim_jax.text.settings import Cluster, Settings
from optim_jax.training.hooks.checkpoint import locked
from optim_jax.training.hooks.logs import replace_text, to_json

FORMAT = 2
_CONTENTS = ("checkpoints", "model", "tensorboard", "metrics.jsonl", "curves.png", "summary.json")
# What a resumed run may change. The files may move, since their examples are compared instead.
_FREE = {"epochs", "patience", "keep_best", "nonfinite", "train", "valid", "test", "vectors"}
_FREE |= {
    "init_from",
    "ray_address",
    "test_seconds",
    *vars(Settings().output),
    *vars(Settings().files),
    *vars(Cluster()),
}


def read_record(folder: Path) -> dict[str, Any] | None:
    """The contents of ``run.json``, or None if no run has begun here."""
    path = folder / "run.json"
    if not path.is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        newer, _, _ = record["format"] > FORMAT, dict(record["settings"]), record["data"]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or was not written by optim-jax") from None
    if newer:
        raise InputError(f"{path} has format {record['format']}: upgrade optim-jax to read it")
    return record


def lasting(settings: Settings) -> dict[str, Any]:
    """The settings to store: all but those that concern one launch."""
    once = ("out", "resume", "from_checkpoint", "overwrite", "ray_address", *vars(Cluster()))
    return {name: value for name, value in settings.flat().items() if name not in once}


def fixed(settings: Settings) -> dict[str, Any]:
    """The settings that a resumed run cannot change."""
    return {name: value for name, value in settings.flat().items() if name not in _FREE}


def stored_settings(record: dict[str, Any]) -> Settings:
    return Settings().changed(**record["settings"])


def check_claim(settings: Settings) -> dict[str, Any] | None:
    """Refuse to spoil what is in ``--out``. Returns the record of the run to resume, if any."""
    output = settings.output
    resumes = output.resume or output.from_checkpoint is not None
    if resumes and (output.out is None or output.overwrite):
        raise InputError("--resume needs --out, the run's folder, and cannot go with --overwrite")
    if output.out is None:
        return None
    if output.out.exists() and not output.out.is_dir():
        raise InputError(f"--out {output.out} is a file, not a folder")
    if (record := read_record(output.out)) is None:
        if found := [name for name in _CONTENTS if (output.out / name).exists()]:
            raise InputError(f"{output.out} is not a run folder but has {found[0]}; choose another")
        if resumes and settings.data.train is None:
            raise InputError(f"there is no run to resume in {output.out}")
        return None
    if not resumes and not output.overwrite:
        raise InputError(f"{output.out} already has a run: add --resume or --overwrite")
    if not resumes:
        return None
    stored = stored_settings(record).flat()
    if settings.on_ray and stored["shards"] is None:
        raise InputError(f"the run in {output.out} was not on Ray: leave out --ray-address")
    for name, value in fixed(settings).items():
        if value != stored[name]:
            raise InputError(
                f"--{name.replace('_', '-')} is {value}, but the run in {output.out} has "
                f"{stored[name]}. To change it, start a new run with --init-from {output.out}"
            )
    return record


@contextlib.contextmanager
def claim(settings: Settings, fingerprint: str) -> Iterator[Path]:
    """Hold the folder for this run, with its record written and any replaced run removed."""
    if not is_first():
        yield settings.output.out or Path()
        return
    folder = settings.output.out or new_folder()
    with locked(folder):
        record = check_claim(settings)  # again, now that no other run can be at work here
        if record is not None and record["data"] != fingerprint:
            raise InputError(
                f"the training or validation examples are not those of the run in {folder}. To "
                f"train on them, start a new run with --init-from {folder}"
            )
        if settings.output.overwrite:
            for path in (folder / name for name in _CONTENTS):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        record = {"format": FORMAT, "settings": lasting(settings), "data": fingerprint}
        replace_text(folder / "run.json", json.dumps(record, indent=2) + "\n")
        yield folder


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **to_json(summary)}, indent=2)
    replace_text(folder / "summary.json", text + "\n")


def new_folder() -> Path:
    name = time.strftime("%Y-%m-%d_%H-%M-%S")
    for suffix in itertools.chain([""], (f"_{i}" for i in itertools.count(2))):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", name + suffix)).mkdir(parents=True)
            break
    return folder
