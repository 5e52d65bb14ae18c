"""The run folder: its ``run.json``, claiming it, and leaving it in order however the run ends."""

import contextlib
import itertools
import json
import shutil
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from optim_jax._files import replace_text
from optim_jax._json import to_json
from optim_jax.checkpoint.arrays import FORMAT
from optim_jax.checkpoint.store import Store, locked
from optim_jax.distributed.processes import is_first
from optim_jax.errors import InputError, OptionError, log
from optim_jax.text.runs.settings import Cluster, Settings
from optim_jax.text.saves import REPLACED, TRAINED_ROWS, has_save, is_finished

_ONE_LAUNCH = {"out", "resume", "from_checkpoint", "overwrite", "ray_address", *vars(Cluster())}
# The files may move, since their examples are compared instead.
_FREE = {"epochs", "patience", "keep_best", "nonfinite", "train", "valid", "test", "vectors"}
_FREE |= {
    "init_from",
    "calibrate",
    "weight_column",
    "test_seconds",
    *vars(Settings().output),
    *vars(Settings().files),
}
RUNS = Path("runs")
# What a run writes besides run.json.
_RECORDS = ("summary.json", "curves.png", "metrics.jsonl", "tensorboard", TRAINED_ROWS)
_CONTENTS = (*_RECORDS, "checkpoints", "model")


class Manifest(NamedTuple):
    """A run's settings, and the fingerprint of its training and validation examples.

    ``legacy_reading`` marks a run that began before format 5, and reads its files as it did then.
    """

    settings: Settings
    fingerprint: str
    legacy_reading: bool = False


class DamagedManifestError(InputError):
    """A ``run.json`` of ours cannot be read, and no checkpoint has a copy of it."""


def read_manifest(folder: Path) -> Manifest | None:
    """The manifest of the run in ``folder``, or None if no run has begun there."""
    path = folder / "run.json"
    if not path.is_file():
        return None
    text = path.read_bytes()
    try:
        manifest = json.loads(text)
        if manifest["format"] <= FORMAT:
            return _from_data(manifest)
    except (ValueError, KeyError, TypeError):
        return _from_checkpoint(folder, text)
    raise InputError(f"{path} has format {manifest['format']}: upgrade optim-jax to read it")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    contents = {"format": FORMAT, **as_data(manifest)}
    replace_text(folder / "run.json", json.dumps(contents, indent=2) + "\n")


def as_data(manifest: Manifest) -> dict[str, Any]:
    """The manifest as JSON data, without the settings that concern one launch."""
    settings = {k: v for k, v in manifest.settings.flat().items() if k not in _ONE_LAUNCH}
    return {
        "settings": settings,
        "data": manifest.fingerprint,
        "legacy_reading": manifest.legacy_reading,
    }


def fixed(settings: Settings) -> dict[str, Any]:
    """The settings that a resumed run cannot change."""
    free = _FREE | _ONE_LAUNCH | ({"embedding"} if settings.data.vectors else set())
    return {name: value for name, value in settings.flat().items() if name not in free}


def _from_data(data: dict[str, Any]) -> Manifest:
    settings = Settings().changed(**{"calibrate": False} | data["settings"])  # new in format 6
    return Manifest(settings, data["data"], data.get("legacy_reading", True))


def _from_checkpoint(folder: Path, damaged: bytes) -> Manifest:
    path = folder / "run.json"
    copy = Store(folder / "checkpoints").peek().get("metadata", {})
    if {"settings", "data", "labels"} <= copy.keys():
        warnings.warn(f"{path} is damaged, but the last checkpoint has a copy", stacklevel=1)
        return _from_data(copy)
    if "labels" in copy or b'{\n  "format"'.startswith(damaged[:12].rstrip(b"\0")):
        raise DamagedManifestError(
            f"{path} is damaged. Replace the run with --overwrite, and add --init-from {folder} to "
            "start from its weights"
        )
    raise InputError(f"{path} was not written by optim-jax: choose another --out")


def check_claim(settings: Settings) -> Manifest | None:
    """Refuse to spoil what is in ``--out``. Returns the manifest of the run to resume, if any."""
    output = settings.output
    resumes = output.checkpoint is not False
    if resumes and (output.out is None or output.overwrite):
        raise OptionError("--resume needs --out, the run's folder, and cannot go with --overwrite")
    folder = output.out
    if folder is None:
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
        folder = RUNS / (name + suffix)
        if not folder.exists():
            with contextlib.suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
    return folder


@contextlib.contextmanager
def _undone_unless_saved(folder: Path) -> Iterator[None]:
    def saves() -> list[list[int]]:
        return [Store(folder / name).numbers() for name in ("checkpoints", "model")]

    before = saves()
    paths = (folder / "run.json", folder / "metrics.jsonl")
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


def draw_curves(history: list[dict[str, Any]], x: str, score: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    places = [record[x] for record in history]
    for axes, metric in zip(figure.subplots(1, 2), ("loss", score), strict=True):
        for name, prefix in (("training", ""), ("validation", "valid_"), ("test", "test_")):
            key = prefix + metric
            if key in history[0]:
                axes.plot(places, [record[key] for record in history], marker=".", label=name)
        axes.set(xlabel=x, ylabel=metric)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.savefig(path, dpi=120)
