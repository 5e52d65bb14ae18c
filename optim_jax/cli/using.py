"""What the commands that use a trained model share."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from optim_jax.data.splits import Split, read_split
from optim_jax.data.tables import FileOptions, Labelling
from optim_jax.errors import OptionError, log
from optim_jax.text.confidence.declining import require_one_aim

if TYPE_CHECKING:
    from optim_jax.text.classifier import Classifier
    from optim_jax.text.runs.origin import Origin


@dataclass(frozen=True)
class Declining:
    """Answering "none of these" to the texts that the model is least sure of."""

    decline: str | None = field(default=None, metadata={"metavar": "SHARE"})
    """The share of real texts to decline, as 0.05 or 5%. Empty and foreign ones go first."""
    accuracy: str | None = field(default=None, metadata={"metavar": "SHARE"})
    """Or decline as many as it takes for this accuracy on the rest, as 0.98 or 98%."""

    def __post_init__(self) -> None:
        require_one_aim(*self._shares())

    def applied(self, classifier: "Classifier") -> "Classifier":
        declining = classifier.declining(*self._shares())
        if self.accuracy is not None:
            log.info(
                "for that accuracy, %.1f%% of real texts are declined", 100 * declining.decline
            )
        return declining

    def _shares(self) -> list[float | None]:
        return [None if x is None else _share(name, x) for name, x in vars(self).items()]


def read_for(
    classifier: "Classifier",
    origin: "Origin",
    path: Path,
    options: FileOptions,
    given: Collection[str],
) -> Split:
    """Read a labelled file as the model's training file was read, but for the options ``given``."""
    options = origin.options_for(path, options, given)
    labelling = Labelling(classifier.model.multi_label)
    return read_split(path, options, classifier.labels, labelling, origin.files)


def _share(name: str, text: str) -> float:
    number = text.strip().removesuffix("%")
    try:
        share = float(number.replace(",", ".")) / (1 if number == text.strip() else 100)
    except ValueError:
        share = -1
    if not 0 <= share < 1:
        raise OptionError(f"--{name} must be a share below 1, such as 0.05 or 5%, got {text!r}")
    return share
