"""The text classifier in scikit-learn's shape, without files or run folders."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from optim_jax._files import local_path
from optim_jax.checkpoint.store import Store
from optim_jax.data.examples import Example
from optim_jax.data.labels import label_ids
from optim_jax.data.splits import Earlier, Split, Splits, all_labels, divide
from optim_jax.data.tables import Labelling
from optim_jax.errors import InputError, OptionError
from optim_jax.metrics.classification import f1_of_counts
from optim_jax.text import saves
from optim_jax.text.classifier import Classifier, checked_texts
from optim_jax.text.export.folder import export
from optim_jax.text.report import evaluated
from optim_jax.text.runs import trained_rows
from optim_jax.text.runs.calibrating import finished, needs_twins
from optim_jax.text.runs.fit import origin_from, save_alone, settled, task_of
from optim_jax.text.runs.folder import Manifest
from optim_jax.text.runs.origin import Origin, origin_of, resolve
from optim_jax.text.runs.presets import optimizer_of
from optim_jax.text.runs.settings import Settings
from optim_jax.text.runs.trainers import EngineTrainer
from optim_jax.text.runs.updating import updated

_SEVERAL = list | tuple | set | frozenset | np.ndarray
_GROUPS = ("training", "optimizer", "model", "parallel")
_NAMES = [name for group in _GROUPS for name in vars(getattr(Settings(), group))]
_NAMES += ["valid_fraction", "max_tokens", "max_vocabulary", "vectors"]
_SOURCE = "the training data"


class Targets(NamedTuple):
    """The classes in their own type, and whether a row has one, a list or a flag for each."""

    classes: list[Any]
    form: Literal["one", "lists", "flags"]

    @property
    def labels(self) -> list[str]:
        return [str(value) for value in self.classes]

    def joined(self, earlier: Sequence[Any], only_own: bool) -> "Targets":
        """Add an ``earlier`` model's classes, or with ``only_own`` just take their spelling."""
        as_text = any(isinstance(value, str) for value in self.classes)
        known = [str(value) if as_text else _number(value) for value in earlier]
        if only_own:
            known = [value for value in known if value in self.classes]
        if None in known:
            odd = earlier[known.index(None)]
            raise InputError(f"the labels are numbers, but the earlier model has {odd!r}")
        return self._replace(classes=sorted({*known, *self.classes}))

    def in_form(self, rows: Sequence[Any]) -> Any:
        """Turn what a classifier has predicted into the form in which the labels were given."""
        classes = dict(zip(self.labels, self.classes, strict=True))
        if self.form == "one":
            dtype = object if None in rows else np.array(self.classes).dtype
            return np.array([classes.get(label) for label in rows], dtype)
        if self.form == "lists":
            return [own and [classes[label] for label in own] for own in rows]
        flags = [[-1 if own is None else label in own for label in classes] for own in rows]
        return np.array(flags, int).reshape(len(rows), len(classes))


def targets_of(labels: Iterable[Any], multi_label: bool) -> tuple[Targets, list[tuple[Any, ...]]]:
    """Find the classes and the form of ``labels``, and each row's own classes."""
    if isinstance(labels, str):
        raise TypeError("give a label for each text, not one label")
    given: Any = labels.toarray() if hasattr(labels, "toarray") else labels  # a sparse matrix
    is_matrix = getattr(given, "ndim", 1) == 2
    if is_matrix and given.shape[1] == 1 and not multi_label:
        given = np.asarray(given)[:, 0]
        is_matrix = False
    rows = np.asarray(given).tolist() if is_matrix else list(given)
    are_lists = any(isinstance(row, _SEVERAL) for row in rows)
    own = [tuple(map(_plain, row if isinstance(row, _SEVERAL) else [row])) for row in rows]
    values = set(itertools.chain.from_iterable(own))
    if are_lists and values <= {0, 1} and len({*map(len, own)}) == 1 and (is_matrix or own[0][1:]):
        flagged = [tuple(i for i, flag in enumerate(row) if flag) for row in own]
        return Targets(list(range(len(own[0]))), "flags"), flagged
    if is_matrix:
        raise InputError("a matrix of labels must hold only 0 and 1, in a column for each label")
    for i, row in enumerate(own):
        if any(value is None or value != value for value in row):
            raise InputError(f"labels[{i}] is missing, or is not a string or a number")
    if len({isinstance(value, str) for value in values}) > 1:
        raise InputError("the labels mix strings and numbers: make them all of one type")
    form: Any = "lists" if are_lists or multi_label else "one"
    return Targets(sorted(values), form), [tuple(sorted(set(row))) for row in own]


def _number(value: Any) -> Any:
    """A class that is a number, or the number that a label from a file spells, if any."""
    if not isinstance(value, str):
        return value
    for kind in (int, float, {"True": True, "False": False}.__getitem__):
        with contextlib.suppress(ValueError, KeyError):
            number = kind(value)
            if str(number) == value and number == number:
                return number
    return None


def _plain(value: Any) -> Any:
    """One of Python's own values, which can be saved. Anything else becomes None."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float) else None


class _Training(NamedTuple):
    """How a model was trained: the settings that were given, its origin, and its memory."""

    given: dict[str, Any]
    origin: Origin
    memory: trained_rows.Stored | None


class TextClassifier:
    """What ``optim-jax train`` trains, as an estimator for scikit-learn, which it does not need.

    Args:
        **settings: The command's options for the network, the recipe and the optimizer, as in
            ``encoder="sentence-transformers/all-MiniLM-L6-v2", epochs=5``. None stands for the
            default. No rows are held out unless a setting needs them.

    Attributes:
        classifier_: After :meth:`fit`, the :class:`Classifier`, which knows the labels as text.
        history_: A record for each epoch of the last :meth:`fit`.
    """

    def __init__(self, **settings: Any) -> None:
        self.set_params(**dict.fromkeys(_NAMES) | settings)

    @property
    def classes_(self) -> np.ndarray:
        """After :meth:`fit`, the labels in the order of :meth:`predict_proba`'s columns."""
        return np.array(self.targets_.classes)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """List every setting by its name. ``deep`` has no effect: none is itself an estimator."""
        return {name: getattr(self, name) for name in _NAMES}

    def set_params(self, **settings: Any) -> Self:
        """Change settings for the next :meth:`fit`, and return the estimator."""
        if unknown := [name for name in settings if name not in _NAMES]:
            known = ", ".join(sorted(_NAMES))
            raise OptionError(f"TextClassifier has no setting {unknown[0]!r}; it has {known}")
        vars(self).update(settings)
        return self

    def fit(
        self,
        texts: Iterable[str],
        labels: Iterable[Any],
        sample_weight: Iterable[float] | None = None,
    ) -> Self:
        """Train a new model.

        Args:
            texts: The texts, as a list, an array or a column of a table.
            labels: A string or a number for each text. For texts with any number of labels, give
                a list for each, or a matrix of 0 and 1 with a column for each label.
            sample_weight: How much each text counts.
        """
        given = self._given()
        targets, own = targets_of(labels, bool(given.get("multi_label")))
        settings, chosen = self._settings(targets)
        training = settings.training
        multi_label = targets.form != "one"
        if training.init_from is not None:
            known = _targets_in(training.init_from).classes
            targets = targets.joined(known, training.drop_labels)
        examples = _examples(_texts(texts), own, targets, sample_weight)
        choice = optimizer_of(settings)
        choice.build(1)  # mistakes in the settings show before any text is encoded

        def split(earlier: Earlier) -> Splits:
            memory = earlier.recall(examples)
            all_labels(_SOURCE, examples, Labelling(multi_label), memory)
            shares = settings.data.valid_fraction, training.seed
            return divide(_SOURCE, examples, targets.labels, *shares, multi_label, memory)

        task = task_of(split, settings, given)
        settings = settled(settings, task, chosen)
        trainer = EngineTrainer(task, choice, task.constrained(settings.training), settings.output)
        run = trainer.run()
        twin = trainer.twin if needs_twins(task, settings.training, on_ray=False) else None
        self.classifier_ = finished(task, settings.training, run.params, twin)[0]
        self.targets_ = targets
        self.history_ = run.history
        origin = origin_from(Manifest(settings, task.fingerprint), task)
        self._training = _Training(given, origin, task.splits.memory().as_data())
        return self

    def update(
        self,
        texts: Iterable[str],
        labels: Iterable[Any],
        sample_weight: Iterable[float] | None = None,
    ) -> Self:
        """Teach the fitted model new labels or more rows, in seconds and without its earlier rows.

        The arguments are those of :meth:`fit`. Only these labels' part of the last layer changes.
        """
        classifier = self._fitted()
        targets, own = self._read(labels)
        targets = targets.joined(self.targets_.classes, only_own=False)
        examples = _examples(_texts(texts), own, targets, sample_weight)
        self.classifier_ = updated(classifier, _SOURCE, examples, targets.labels)
        self.targets_ = targets
        memory = trained_rows.with_rows(self._training.memory, targets.labels, examples, [])
        self._training = self._training._replace(memory=memory)
        return self

    def predict(
        self, texts: Iterable[str], decline: float | None = None, accuracy: float | None = None
    ) -> Any:
        """Find each text's label or labels, in the form in which :meth:`fit` got them.

        Args:
            texts: The texts, as a list, an array or a column of a table.
            decline: The share of real texts to decline, as in 0.05. Empty and foreign ones go
                first. A declined text gets None, or in a matrix a row of -1.
            accuracy: Or the accuracy that the answers to the rest should have, as in 0.98.
        """
        guesses = self._fitted().declining(decline, accuracy).predict(_texts(texts))
        return self.targets_.in_form(guesses)

    def predict_proba(self, texts: Iterable[str]) -> np.ndarray:
        """Compute an array with a row for each text and a column for each of ``classes_``."""
        chances = self._fitted().probabilities(_texts(texts)).astype(np.float64)
        return chances / chances.sum(1, keepdims=True) if self.targets_.form == "one" else chances

    def score(
        self,
        texts: Iterable[str],
        labels: Iterable[Any],
        sample_weight: Iterable[float] | None = None,
    ) -> float:
        """Measure the accuracy or, where texts have any number of labels, the micro F1.

        The arguments are those of :meth:`fit`. A label that training did not have counts as missed.
        """
        classifier = self._fitted()
        targets = self.targets_
        examples = _examples(_texts(texts), self._read(labels)[1], targets, sample_weight)
        counts = np.zeros(3)
        for row, guess in zip(examples, classifier.predict(x.text for x in examples), strict=True):
            said = {guess} if targets.form == "one" else set(guess)
            hits = said.intersection(row.labels)
            counts += row.weight * np.array([len(hits), len(said), len(row.labels)])
        return float(f1_of_counts(*counts))  # with one label for each text, this is the accuracy

    def evaluate(
        self,
        texts: Iterable[str],
        labels: Iterable[Any],
        report: str | os.PathLike[str] | None = None,
        train: tuple[Iterable[str], Iterable[Any]] | None = None,
    ) -> dict[str, Any]:
        """Score the model in detail, as ``optim-jax evaluate --json`` does.

        Args:
            texts: Texts that it was not trained on.
            labels: Their labels, in the form in which :meth:`fit` got them.
            report: An HTML file to write the mistakes and the curves to.
            train: The training texts and labels. The result then lists the likeliest to be
                ``mislabelled``, each with its place among them as its ``line``.
        """
        rows = None if train is None else self._split("the training data", *train)
        test = self._split("the test data", texts, labels)
        return evaluated(self._fitted(), test, rows, None if report is None else local_path(report))

    def export(
        self,
        folder: str | os.PathLike[str],
        decline: float | None = None,
        accuracy: float | None = None,
        int8: bool = False,
        test: tuple[Iterable[str], Iterable[Any]] | None = None,
    ) -> dict[str, Any]:
        """Write the model for ONNX Runtime, as ``optim-jax export`` does. It needs that extra.

        Args:
            folder: Where to write ``model.onnx``, ``tokenizer.json`` and ``labels.json``.
            decline: As in :meth:`predict`.
            accuracy: As in :meth:`predict`.
            int8: Whether to store the weights in 8 bits. That needs ``test``.
            test: Texts and their labels, on which the export is compared with the model.

        Returns:
            The figures of that comparison.
        """
        rows = None if test is None else self._split("the test data", *test)
        return export(self._fitted().declining(decline, accuracy), local_path(folder), int8, rows)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the model and its settings, in place of any that were saved in ``folder`` before.

        Nothing is pickled, and the commands ``predict`` and ``evaluate`` read the folder too.
        """
        classifier = self._fitted()
        folder = local_path(folder)
        has_other = saves.has_save(folder) or (folder / saves.TRAINED_ROWS).exists()
        if (folder / "run.json").exists() or (has_other and not _about(folder)):
            raise InputError(f"{folder} has a run or another model: choose another folder")
        given, origin, memory = self._training
        about = origin.as_data() | {"estimator": {"settings": given, **self.targets_._asdict()}}
        save_alone(folder, classifier, about, memory)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Load a fitted estimator from what :meth:`save` or ``optim-jax train`` wrote."""
        classifier = Classifier.load(folder)
        folder = saves.folder_in_use(local_path(folder))
        origin = origin_of(folder)
        given = _about(folder).get("settings")
        if given is None:
            given = {name: x for name, x in origin.settings.items() if name in _NAMES}
        loaded = cls(**{k: tuple(x) if isinstance(x, list) else x for k, x in given.items()})
        loaded.classifier_ = classifier
        loaded.targets_ = _targets_in(folder)
        memory = trained_rows.read(folder, origin.fingerprint)
        loaded._training = _Training(given, origin, memory)
        return loaded

    def __repr__(self) -> str:
        return f"TextClassifier({', '.join(f'{k}={x!r}' for k, x in self._given().items())})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        inputs = InputTags(one_d_array=True, two_d_array=False, string=True)
        labels = ClassifierTags(multi_label=True)
        return Tags("classifier", TargetTags(True), classifier_tags=labels, input_tags=inputs)

    def _given(self) -> dict[str, Any]:
        """The settings that are not None. A search over a grid may give them as NumPy's scalars."""
        given = ((name, x) for name, x in self.get_params().items() if x is not None)
        plain = {name: x.item() if isinstance(x, np.generic) else x for name, x in given}
        if isinstance(weights := plain.get("class_weight"), Mapping):
            plain["class_weight"] = tuple(f"{label}={x}" for label, x in weights.items())
        return {name: str(x) if isinstance(x, Path) else x for name, x in plain.items()}

    def _settings(self, targets: Targets) -> tuple[Settings, set[str]]:
        """The settings for these labels, and the names of those that the examples do not decide."""
        given = self._given()
        if given.setdefault("multi_label", targets.form != "one") != (targets.form != "one"):
            raise InputError("multi_label is False, but the labels are lists or a matrix")
        settings, inherited, chosen = resolve(given)
        needs_validation = settings.training.keeps_best or settings.model.multi_label
        if "valid_fraction" not in inherited | given:
            share = Settings().data.valid_fraction if needs_validation else 0.0
            settings = settings.changed(valid_fraction=share)
        return settings, chosen

    def _read(self, labels: Iterable[Any]) -> tuple[Targets, list[tuple[Any, ...]]]:
        """As :func:`targets_of`, for labels that are given to the fitted model."""
        targets, own = targets_of(labels, self.targets_.form != "one")
        if targets.form != self.targets_.form:
            raise InputError("the labels must have the form in which fit got them")
        return targets, own

    def _split(self, source: str, texts: Iterable[str], labels: Iterable[Any]) -> Split:
        classifier = self._fitted()
        targets, own = self._read(labels)
        rows = _examples(_texts(texts), own, targets, None)
        rows = [row._replace(line=i) for i, row in enumerate(rows)]
        ids = label_ids(source, rows, classifier.labels, classifier.model.multi_label)
        return Split(source, rows, ids)

    def _fitted(self) -> Classifier:
        if not hasattr(self, "classifier_"):
            raise InputError("this TextClassifier is not fitted yet: call fit or load")
        return self.classifier_


def _about(folder: Path) -> dict[str, Any]:
    """What ``save`` has stored in ``folder`` besides the classifier, if it has."""
    return Store(folder / "model").peek().get("estimator", {})


def _targets_in(folder: Path) -> Targets:
    """The classes of a saved model. Those of the command's models are their labels."""
    data = saves.stored_description(folder)
    if about := data.get("estimator"):
        return Targets(about["classes"], about["form"])
    is_multi_label = data.get("model", {}).get("multi_label")
    return Targets(data.get("labels", []), "lists" if is_multi_label else "one")


def _texts(texts: Any) -> list[str]:
    """Iterating over a table would give the names of its columns."""
    if getattr(texts, "ndim", 1) == 2:
        if texts.shape[1] != 1:
            raise InputError(f"texts has {texts.shape[1]} columns: give the one that has the texts")
        texts = np.asarray(texts)[:, 0]
    return checked_texts(texts)


def _examples(
    texts: list[str], own: list[tuple[Any, ...]], targets: Targets, weights: Iterable[float] | None
) -> list[Example]:
    if not texts:
        raise InputError("there are no texts")
    weights = [1.0] * len(texts) if weights is None else list(weights)
    for name, values in ("labels", own), ("weights", weights):
        if len(values) != len(texts):
            raise InputError(f"there are {len(texts):,} texts, but {len(values):,} {name}")
    if not all(0 <= weight < np.inf for weight in weights):
        raise InputError("every sample_weight must be a finite number of at least 0")
    names = dict(zip(targets.classes, targets.labels, strict=True))
    labels = (tuple(names.get(value, repr(value)) for value in row) for row in own)
    return [Example(a, b, 0, float(c)) for a, b, c in zip(texts, labels, weights, strict=True)]
