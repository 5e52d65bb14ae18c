"""``trained-rows.json``: what a model remembers of its rows, and texts to stand in for lost ones.

It holds none of the user's texts, only their hashes and the files in which they were found.
"""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from optim_jax._files import replace_text
from optim_jax.checkpoint.arrays import FORMAT
from optim_jax.data import demo
from optim_jax.data.examples import Example
from optim_jax.data.labels import label_ids
from optim_jax.data.reading import read_labelled
from optim_jax.data.splits import BLANK, Memory, Split, Splits, hashes, read_split, read_splits
from optim_jax.data.tables import FileOptions, Labelling
from optim_jax.errors import InputError, log
from optim_jax.text.classifier import Classifier
from optim_jax.text.runs.origin import Origin
from optim_jax.text.runs.settings import Settings
from optim_jax.text.saves import TRAINED_ROWS, folder_in_use

# A memory without its texts, as ``Memory.as_data`` gives it.
Stored = dict[str, Any]
_MAX_WORDS = 10_000
_MAX_TEXTS = 30_000
_TEXTS_PER_LABEL = 150
_TELLING = 20  # words that speak most for a label
_COMMON = 100  # words that fill the texts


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
    memory = splits.memory()
    flat = settings.flat()
    labelling = Labelling(settings.model.multi_label, None, splits.weights, legacy)
    paths = [flat["train"], *filter(None, [flat["valid"]])]
    files = [x for x in memory.files if x["path"] not in paths]
    files += [file_of(path, settings.files, splits.files, labelling) for path in paths]
    return memory._replace(files=files).as_data()


def with_rows(
    memory: Stored | None, labels: list[str], rows: list[Example], files: list[dict[str, Any]]
) -> Stored | None:
    """A stored memory after an update with ``rows``, which came from these ``files``."""
    if memory is None:
        return None
    seen = Memory.from_data(memory, []).seen
    new = BLANK._replace(seen=seen).after(labels, rows, []).as_data()
    numbers = set(hashes(rows).tolist())
    for part in ("train", "valid"):
        new[part] += [row for row in memory[part] if row[0] not in numbers]
    return new | {"files": [*memory["files"], *files]}


def file_of(
    path: str | None, options: FileOptions, usual: FileOptions, labelling: Labelling
) -> dict[str, Any]:
    """How a memory notes a file, so that it can be read again."""
    how = {"options": dataclasses.asdict(options), "usual": dataclasses.asdict(usual)}
    return {"path": path, **how, "labelling": labelling}


def rows_of(origin: Origin, classifier: Classifier, use: str) -> Split | None:
    """The file that a model's run had as its ``train`` or ``test``, if it can still be read."""
    path = origin.settings.get(use)
    if path is None or not _can_be_read_again(Path(path)):
        return None
    options = Settings().changed(**origin.settings).files
    labelling = Labelling(classifier.model.multi_label, None, origin.weights)
    try:
        return read_split(Path(path), options, classifier.labels, labelling, origin.files)
    except InputError as error:
        log.warning("the run's --%s can no longer be read: %s", use, error)
        return None


def unseen_rows(run: Path, origin: Origin, classifier: Classifier) -> Split | None:
    """The test rows of the model in ``run``, or else its validation rows, if they are there."""
    if test := rows_of(origin, classifier, "test"):
        return test
    memory = read(folder_in_use(run), origin.fingerprint)
    rows = restored(memory, []).valid if memory else []
    source = "the validation data"
    return Split(source, rows, label_ids(source, rows, classifier.labels)) if rows else None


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
    path = Path(file["path"])
    labelling = Labelling(*file["labelling"])
    options, usual = (FileOptions(**file[name]) for name in ("options", "usual"))
    with contextlib.suppress(InputError, OSError):
        if _can_be_read_again(path):
            return read_labelled(path, options, set(labels), labelling, usual)[0]
    log.warning("%s, which an earlier model was trained with, can no longer be read", path)
    return []


def _rebuilt(origin: Origin) -> Stored | None:
    """The memory of a run that has none, if its files still give the examples of that run."""
    settings = Settings().changed(**origin.settings)
    data = settings.data
    legacy = origin.legacy_reading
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


def invented_rows(classifier: Classifier) -> list[Example]:
    """Put each label's most telling words among common ones, and let the model label the texts."""
    encoder = classifier.encoder
    known = encoder.tokenizer.words() if encoder else classifier.vocabulary.words
    words = np.array(known[:_MAX_WORDS], object)
    rng = np.random.default_rng(0)
    count = min(_TEXTS_PER_LABEL, _MAX_TEXTS // len(classifier.labels))
    texts = []
    for chances in classifier.probabilities(words).T:
        telling = words[np.argsort(-chances, kind="stable")[:_TELLING]]
        for _ in range(count):
            own = rng.choice(telling, rng.integers(1, 6))
            others = rng.choice(words[:_COMMON], rng.integers(0, 8))
            texts.append(" ".join(rng.permutation(np.concatenate([own, others]))))
    answers = zip(texts, classifier.top(texts, None), strict=True)
    return [Example(text, tuple(sorted(label for label, _ in own))) for text, own in answers]
