"""``run.json``: the settings that a run began with, and what a resumed run may change of them."""

import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from optim_jax._files import replace_text
from optim_jax.errors import InputError
from optim_jax.runs.settings import Cluster, Settings
from optim_jax.training.store import Store
from optim_jax.training.stored import FORMAT

_ONE_LAUNCH = {"out", "resume", "from_checkpoint", "overwrite", "ray_address", *vars(Cluster())}
# The files may move, since their examples are compared instead.
_FREE = {"epochs", "patience", "keep_best", "nonfinite", "train", "valid", "test", "vectors"}
_FREE |= {
    "init_from",
    "weight_column",
    "test_seconds",
    *vars(Settings().output),
    *vars(Settings().files),
}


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
        if (manifest := json.loads(text))["format"] <= FORMAT:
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
    settings = Settings().changed(**data["settings"])
    return Manifest(settings, data["data"], data.get("legacy_reading", True))


def _from_checkpoint(folder: Path, damaged: bytes) -> Manifest:
    path, copy = folder / "run.json", Store(folder / "checkpoints").peek().get("metadata", {})
    if {"settings", "data", "labels"} <= copy.keys():
        warnings.warn(f"{path} is damaged, but the last checkpoint has a copy", stacklevel=1)
        return _from_data(copy)
    if "labels" in copy or b'{\n  "format"'.startswith(damaged[:12].rstrip(b"\0")):
        raise DamagedManifestError(
            f"{path} is damaged. Replace the run with --overwrite, and add --init-from {folder} to "
            "start from its weights"
        )
    raise InputError(f"{path} was not written by optim-jax: choose another --out")
