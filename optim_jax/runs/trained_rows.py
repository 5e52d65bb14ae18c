"""``trained-rows.json``: what a model remembers of its rows, and what its run began by knowing.

It holds none of the user's texts, only their hashes and the files in which they were found.
"""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from optim_jax._files import replace_text
from optim_jax.data import demo
from optim_jax.data.examples import Example
from optim_jax.data.memory import BLANK, Memory
from optim_jax.data.options import FileOptions, Labelling
from optim_jax.data.reading import read_labelled
from optim_jax.data.splits import Splits, read_splits
from optim_jax.errors import InputError, log
from optim_jax.runs.origin import Origin
from optim_jax.runs.saves import TRAINED_ROWS, folder_in_use
from optim_jax.runs.settings import Settings
from optim_jax.text.classifier import Classifier
from optim_jax.text.invention import invented_rows
from optim_jax.training.stored import FORMAT

# A memory without its texts, as ``Memory.as_data`` gives it.
Stored = dict[str, Any]


def write(
    folder: Path, fingerprint: str | None, memory: Stored, earlier: Stored | None = None
) -> None:
    """Store the ``memory`` of the model whose examples have that ``fingerprint``."""
    contents = {"format": FORMAT, "data": fingerprint, "memory": memory, "earlier": earlier}
    replace_text(folder / TRAINED_ROWS, json.dumps(contents))


def read(folder: Path, fingerprint: str | None, part: str = "memory") -> Stored | None:
    """Read what :func:`write` stored, unless it is gone, damaged or another model's."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        data = json.loads((folder / TRAINED_ROWS).read_bytes())
        if data["data"] == fingerprint:
            Memory.from_data(data[part], [])  # it is whole
            return data[part]
    return None


def memory_after(splits: Splits, settings: Settings, legacy: bool) -> Stored:
    """The memory of the model that a run trains on the files that its ``settings`` name."""
    if settings.training.init_from and splits.earlier is BLANK:  # it began before format 5
        splits = splits._replace(earlier=BLANK._replace(seen=None))
    memory, flat = splits.memory(), settings.flat()
    labelling = Labelling(settings.model.multi_label, None, splits.weights, legacy)
    options, usual = map(dataclasses.asdict, (settings.files, splits.files))
    how = {"options": options, "usual": usual, "labelling": labelling}
    paths = [flat["train"], *filter(None, [flat["valid"]])]
    files = [x for x in memory.files if x["path"] not in paths]
    return memory._replace(files=[*files, *({"path": path, **how} for path in paths)]).as_data()


def restored(memory: Stored, rows: list[Example]) -> Memory:
    """A stored memory, with the texts that its files or the new training ``rows`` still have."""
    found = (row for file in memory["files"] for row in _rows_in(file, memory["labels"]))
    return Memory.from_data(memory, [*found, *rows])


def recalled(
    run: Path, origin: Origin, classifier: Classifier, drop_labels: bool, rows: list[Example]
) -> Memory:
    """The memory of ``classifier``, the model in ``run``, which is to go on with these ``rows``."""
    stored = read(folder_in_use(run), origin.fingerprint) or _rebuilt(origin)
    unknown = BLANK._replace(labels=classifier.labels, seen=None)
    memory = restored(stored, rows) if stored else unknown
    labels = {label for row in rows for label in row.labels} if drop_labels else set(memory.labels)
    if memory.only(labels).lacks_rows(rows):
        log.warning(
            "the model in %s has labels of which no rows are left. To keep them, only its last "
            "layer is trained, also on texts that it makes up. It learns more if you add rows of "
            "every label, or give --drop-labels",
            run,
        )
        memory = memory._replace(invented=invented_rows(classifier))
    return memory.only(labels)


def _rows_in(file: dict[str, Any], labels: list[str]) -> list[Example]:
    if file["path"] is None:
        return demo.standard_library()
    path, labelling = Path(file["path"]), Labelling(*file["labelling"])
    options, usual = (FileOptions(**file[name]) for name in ("options", "usual"))
    with contextlib.suppress(InputError, OSError):
        if _can_be_read_again(path):
            return read_labelled(path, options, set(labels), labelling, usual)[0]
    log.warning("%s, which an earlier model was trained with, can no longer be read", path)
    return []


def _rebuilt(origin: Origin) -> Stored | None:
    """The memory of a run that has none, if its files still give the examples of that run."""
    settings = Settings().changed(**origin.settings)
    data, legacy = settings.data, origin.legacy_reading
    paths = filter(None, [data.train, data.valid])
    if data.train is None or not all(map(_can_be_read_again, paths)):
        return None
    labelling = Labelling(settings.model.multi_label, data.weight_column, legacy=legacy)
    split = data.valid_fraction, settings.training.seed
    try:
        splits = read_splits(data.train, data.valid, None, settings.files, labelling, *split)
    except (InputError, OSError):
        return None
    is_same = splits.fingerprint() == origin.fingerprint
    return memory_after(splits, settings, legacy) if is_same else None


def _can_be_read_again(path: Path) -> bool:
    """A pipe cannot."""
    return path.is_file() or path.is_dir()
