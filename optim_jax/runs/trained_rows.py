"""``trained-rows.json``: what a model remembers of its rows, and what its run began by knowing.

It holds texts, and so lies apart from ``model/``, which is all that ``predict`` needs.
"""

import contextlib
import json
from pathlib import Path

from optim_jax._files import replace_text
from optim_jax.data.examples import Example
from optim_jax.data.memory import BLANK, Memory
from optim_jax.data.options import Labelling
from optim_jax.data.splits import Splits, read_splits
from optim_jax.errors import InputError, log
from optim_jax.runs.origin import Origin
from optim_jax.runs.saves import TRAINED_ROWS, folder_in_use
from optim_jax.runs.settings import Settings
from optim_jax.text.classifier import Classifier
from optim_jax.text.invention import invented_rows
from optim_jax.training.stored import FORMAT


def write(folder: Path, fingerprint: str | None, memory: Memory, earlier: Memory = BLANK) -> None:
    """Store the ``memory`` of the model whose examples have that ``fingerprint``."""
    parts = {"memory": memory.as_data(), "earlier": earlier.as_data()}
    replace_text(
        folder / TRAINED_ROWS, json.dumps({"format": FORMAT, "data": fingerprint, **parts})
    )


def read(folder: Path, fingerprint: str | None, part: str = "memory") -> Memory | None:
    """Read what :func:`write` stored, unless it is gone, damaged or another model's."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        data = json.loads((folder / TRAINED_ROWS).read_bytes())
        if data["data"] == fingerprint:
            return Memory.from_data(data[part])
    return None


def memory_after(splits: Splits, settings: Settings) -> Memory:
    """The memory of a run's model. Before format 5, a run kept none of the model it began with."""
    if settings.training.init_from and splits.earlier is BLANK:
        splits = splits._replace(earlier=BLANK._replace(seen=None))
    return splits.memory()


def recalled(
    run: Path, origin: Origin, classifier: Classifier, drop_labels: bool, rows: list[Example]
) -> Memory:
    """The memory of ``classifier``, the model in ``run``, which is to go on with these ``rows``."""
    memory = read(folder_in_use(run), origin.fingerprint) or _read_again(origin)
    memory = memory or BLANK._replace(labels=classifier.labels, seen=None)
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


def _read_again(origin: Origin) -> Memory | None:
    """Rebuild a memory from the run's files, if they still give the examples of that run."""
    settings = Settings().changed(**origin.settings)
    data = settings.data
    paths = filter(None, [data.train, data.valid])
    if data.train is None or not all(x.is_file() or x.is_dir() for x in paths):  # no pipe
        return None
    labelling = Labelling(
        settings.model.multi_label, data.weight_column, legacy=origin.legacy_reading
    )
    split = data.valid_fraction, settings.training.seed
    try:
        splits = read_splits(data.train, data.valid, None, settings.files, labelling, *split)
    except (InputError, OSError):
        return None
    return memory_after(splits, settings) if splits.fingerprint() == origin.fingerprint else None
