"""The run folder: claiming it for a run, and leaving it in order however the run ends."""

import contextlib
import itertools
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optim_jax._files import replace_text
from optim_jax.distributed.processes import is_first
from optim_jax.errors import InputError, OptionError, log
from optim_jax.runs.manifest import (
    DamagedManifestError,
    Manifest,
    fixed,
    read_manifest,
    write_manifest,
)
from optim_jax.runs.saves import REPLACED, TRAINED_ROWS, has_save, is_finished
from optim_jax.runs.settings import Settings
from optim_jax.training.hooks.logs import to_json
from optim_jax.training.store import Store, locked
from optim_jax.training.stored import FORMAT

RUNS = Path("runs")
# What a run writes besides run.json.
_RECORDS = ("summary.json", "curves.png", "metrics.jsonl", "tensorboard", TRAINED_ROWS)
_CONTENTS = (*_RECORDS, "checkpoints", "model")


def check_claim(settings: Settings) -> Manifest | None:
    """Refuse to spoil what is in ``--out``. Returns the manifest of the run to resume, if any."""
    output = settings.output
    resumes = output.checkpoint is not False
    if resumes and (output.out is None or output.overwrite):
        raise OptionError("--resume needs --out, the run's folder, and cannot go with --overwrite")
    if (folder := output.out) is None:
        return None
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file, not a folder")
    try:
        manifest = find_manifest(folder)
    except DamagedManifestError:
        if output.overwrite:
            return None
        raise
    if manifest is None:
        if found := [name for name in _CONTENTS if (folder / name).exists()]:
            raise InputError(f"{folder} is not a run folder but has {found[0]}; choose another")
        if resumes and settings.data.train is None:
            raise InputError(f"there is no run to resume in {folder}")
        return None
    if output.overwrite:
        return None
    if not resumes:
        raise InputError(f"{folder} already has a run: add --resume or --overwrite")
    if settings.on_ray and not manifest.settings.on_ray:
        raise InputError(f"the run in {folder} was not on Ray: leave out --ray-address")
    stored = manifest.settings.flat()
    for name, value in fixed(settings).items():
        if value != stored[name]:
            raise InputError(
                f"--{name.replace('_', '-')} is {value}, but the run in {folder} has "
                f"{stored[name]}. To change it, start a new run with --init-from {folder}"
            )
    return manifest


def find_manifest(folder: Path) -> Manifest | None:
    """The manifest of the run in ``folder``, even if a crash came while the run was being moved."""
    return read_manifest(folder) or read_manifest(folder / REPLACED)


@contextlib.contextmanager
def claim(manifest: Manifest) -> Iterator[Path]:
    """Hold the folder for a run, with its manifest written.

    If the run ends before it has saved anything, the run that was there is left as it was.
    """
    output = manifest.settings.output
    if not is_first():
        yield output.out or Path()
        return
    folder = output.out or new_folder()
    with locked(folder):
        resumed = check_claim(manifest.settings)  # again, now that no other run can be at work here
        if resumed is not None and resumed.fingerprint != manifest.fingerprint:
            raise InputError(
                f"the training or validation examples are not those of the run in {folder}. To "
                f"train on them, start a new run with --init-from {folder}"
            )
        if not (folder / "run.json").exists() or output.overwrite:
            _bring_back(folder)
        if output.overwrite:
            _set_aside(folder)
        with _undone_unless_saved(folder):
            write_manifest(folder, manifest)
            yield folder


def drop_summary(folder: Path) -> None:
    """Mark the run as unfinished, because it has newer weights than its summary describes."""
    _remove(folder, "summary.json", "curves.png")


def finish(folder: Path, summary: dict[str, Any]) -> None:
    """Mark the run as finished, and let go of the run that it replaces."""
    text = json.dumps({"format": FORMAT, **to_json(summary)}, indent=2)
    replace_text(folder / "summary.json", text + "\n")
    _remove(folder, REPLACED)


def new_folder() -> Path:
    name = time.strftime("%Y-%m-%d_%H-%M-%S")
    for suffix in itertools.chain([""], (f"_{i}" for i in itertools.count(2))):
        if not (folder := RUNS / (name + suffix)).exists():
            with contextlib.suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
    return folder


@contextlib.contextmanager
def _undone_unless_saved(folder: Path) -> Iterator[None]:
    def saves() -> list[list[int]]:
        return [Store(folder / name).numbers() for name in ("checkpoints", "model")]

    before, paths = saves(), (folder / "run.json", folder / "metrics.jsonl")
    texts = {path: path.read_text("utf-8", "replace") for path in paths if path.is_file()}
    try:
        yield
    except BaseException:
        if not has_save(folder):
            _bring_back(folder)
        elif saves() == before:
            with contextlib.suppress(OSError):  # a full disk must not hide the first error
                for path, text in texts.items():
                    replace_text(path, text)
        else:
            if not is_finished(folder):
                drop_summary(folder)
            if has_save(folder / REPLACED):
                log.info("The run that this one replaces is kept in %s", folder / REPLACED)
        raise


# A run moves file by file, with run.json leaving first and coming back last. So while the folder
# has no run.json, all that is in it belongs to the replaced run, and a crash loses nothing.


def _set_aside(folder: Path) -> None:
    if not has_save(folder):
        _remove(folder, *_CONTENTS)
        return
    _remove(folder, REPLACED)
    (folder / REPLACED).mkdir()
    _move(folder, folder / REPLACED, "run.json", *_CONTENTS)


def _bring_back(folder: Path) -> None:
    """Put the replaced run back, unless the new one has saved something."""
    begun = (folder / "run.json").exists()
    if not (folder / REPLACED / "run.json").exists() or (begun and has_save(folder)):
        return
    if begun:
        _remove(folder, *_CONTENTS, "run.json")
    _move(folder / REPLACED, folder, *reversed(_CONTENTS), "run.json")
    _remove(folder, REPLACED)


def _move(source: Path, target: Path, *names: str) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            shutil.move(source / name, target / name)


def _remove(folder: Path, *names: str) -> None:
    for path in (folder / name for name in names):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
