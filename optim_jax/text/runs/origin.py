"""How a saved model was trained, and the settings that a run from its weights takes over."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from optim_jax._files import local_path
from optim_jax.data.opening import read_bytes
from optim_jax.data.tables import FileOptions
from optim_jax.errors import InputError, OptionError
from optim_jax.text import saves
from optim_jax.text.architecture import SIZES, Model
from optim_jax.text.runs.folder import as_data, read_manifest
from optim_jax.text.runs.presets import (
    COMPARISON_DEFAULTS,
    NOT_COMPARED,
    PRESETS,
    completed,
    model_defaults,
    preset,
    with_defaults,
)
from optim_jax.text.runs.settings import Optimizer, Parallel, Settings, Training

_RECIPE = {*vars(Training()), *vars(Optimizer()), *vars(Model()), *vars(Parallel())}
_RECIPE |= {"valid_fraction", "max_tokens", "max_vocabulary"}
_RECIPE -= {"init_from", "drop_labels", "calibrate"}
# The settings that decide the defaults of others.
_KIND = {"preset", "optimizer", "encoder", "fine_tune", "multi_label", *vars(Parallel())}
_KIND -= {"moving_rate"}
_OF_THE_MODEL = {*SIZES, "encoder", "multi_label", "max_tokens"}
_OF_THE_OPTIMIZER = {*vars(Optimizer()), *vars(Parallel()), "clip_norm", "noise"}
_OF_THE_OPTIMIZER -= {"schedule", "warmup", "workers"}
_NOT_FOR_COMPARISON = {"epochs", "valid_fraction", *NOT_COMPARED, *vars(Optimizer())}
_NOT_FOR_COMPARISON -= {"schedule", "warmup"}


class Origin(NamedTuple):
    """What a save says of how its model was trained.

    ``settings`` are by name, as far as they are known. ``fingerprint`` is that of the examples, of
    which ``rows`` were trained on. ``files`` says how the training file was read, and ``weights``
    names the column that had the rows' weights, if the file had one of that name.
    """

    settings: dict[str, Any]
    fingerprint: str | None
    legacy_reading: bool
    rows: int | None
    files: FileOptions
    weights: str | None

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Origin":
        """Read the description of a model, in any format."""
        settings = data.get("settings", data.get("estimator", {}).get("settings", {}))
        both = {**settings, **data.get("model", {}), "max_tokens": data.get("max_tokens")}
        known = {name: x for name, x in both.items() if x is not None}
        files = data.get("files") or {x: known[x] for x in vars(FileOptions()) if x in known}
        return cls(
            settings=known,
            fingerprint=data.get("data"),
            legacy_reading=data.get("legacy_reading", True),
            rows=data.get("rows"),
            files=FileOptions(**files),
            weights=data.get("weights", known.get("weight_column")),
        )

    def as_data(self) -> dict[str, Any]:
        """The part of a model's description that :meth:`from_data` reads."""
        data = self._asdict() | {"files": dataclasses.asdict(self.files)}
        data["data"] = data.pop("fingerprint")
        return data

    def options_for(self, path: Path, options: FileOptions, given: Collection[str]) -> FileOptions:
        """Add the training file's encoding, if none is ``given`` and ``path`` is not in UTF-8."""
        if "encoding" in given or self.files.encoding == options.encoding:
            return options
        path = local_path(path)
        files = filter(Path.is_file, path.rglob("[!.]*") if path.is_dir() else [path])
        if all(map(_is_utf8, files)):
            return options
        return dataclasses.replace(options, encoding=self.files.encoding)


def origin_of(run: Path) -> Origin:
    """Find out how the model in ``run`` was trained, without reading its weights."""
    run = local_path(run)
    data = saves.stored_description(run)
    if "settings" not in data:  # before format 5, a run's model left this to its run.json
        with contextlib.suppress(InputError):
            if manifest := read_manifest(saves.folder_in_use(run)):
                data = data | as_data(manifest)
    return Origin.from_data(data)


class Resolved(NamedTuple):
    """A new run's settings, those that it ``inherited``, and the names that its rows cannot set."""

    settings: Settings
    inherited: dict[str, Any]
    chosen: set[str]


def resolve(given: Mapping[str, Any], for_comparison: bool = False) -> Resolved:
    """Find the settings of a new run, or those that all runs of a comparison share.

    The ``given`` ones come first, then those of the model of ``--init-from``, then the defaults of
    the optimizer and the model, and last the preset's. A comparison leaves the optimizer open.
    """
    if for_comparison and (unused := NOT_COMPARED.intersection(given)):
        raise OptionError(f"compare has no setting {min(unused)!r}")
    left_out = _NOT_FOR_COMPARISON if for_comparison else ()
    settings, inherited = _with_inherited(preset(**given), given, left_out)
    if for_comparison:
        defaults = model_defaults(settings) | COMPARISON_DEFAULTS
        settings = settings.changed(**{**defaults, **inherited, **given})
    else:
        settings = with_defaults(settings, {*given, *inherited})
    return Resolved(settings, inherited, {*given, *inherited.keys() & {"epochs"}})


def _with_inherited(
    settings: Settings, given: Collection[str], left_out: Collection[str]
) -> tuple[Settings, dict[str, Any]]:
    """Lay the settings of the model of ``--init-from`` under those that are ``given``.

    Also returns the ones that were chosen for that model, and which no default may now replace.
    """
    run = settings.training.init_from
    if run is None:
        return settings, {}
    origin = origin_of(run)
    values = {k: x for k, x in _inherited(origin, settings, given).items() if k not in left_out}
    if settings.data.train is not None:
        files = origin.options_for(settings.data.train, settings.files, given)
        settings = dataclasses.replace(settings, files=files)
    both = (PRESETS[values["preset"]] if "preset" in values else {}) | values
    own = {name: x for name, x in both.items() if name not in {*given, *left_out}}
    return settings.changed(**own), values


def _inherited(origin: Origin, settings: Settings, given: Collection[str]) -> dict[str, Any]:
    """What was chosen for the earlier model, unless ``given`` settings overrule or rule it out.

    A setting that had its default is left out, so that it follows any change that is given.
    """
    values = _chosen(origin)
    now = settings.flat()

    def is_changed(name: str) -> bool:
        before = values.get(name, Settings().flat()[name])
        return name in given and str(now[name]).lower() != str(before).lower()

    if is_changed("preset"):
        values = {name: x for name, x in values.items() if name in _OF_THE_MODEL}
    dropped = set(given)
    if is_changed("optimizer"):
        dropped |= _OF_THE_OPTIMIZER
    if is_changed("fine_tune"):
        dropped.add("encoder_rate")
    needs_validation = any(map(is_changed, ("patience", "keep_best", "multi_label")))
    if needs_validation and not values.get("valid_fraction"):
        dropped.add("valid_fraction")
    return {name: x for name, x in values.items() if name not in dropped}


def _chosen(origin: Origin) -> dict[str, Any]:
    stored = {name: x for name, x in origin.settings.items() if name in _RECIPE}
    kind = {name: x for name, x in stored.items() if name in _KIND}
    usual = with_defaults(preset(**kind), kind)
    if origin.rows:
        usual = completed(usual, usual.model, origin.rows, ())
    defaults = usual.flat() | {name: Settings().flat()[name] for name in kind}
    return {name: x for name, x in stored.items() if x != defaults[name]}


def _is_utf8(path: Path) -> bool:
    try:
        return "\0" not in read_bytes(path).decode()
    except UnicodeError:
        return False
