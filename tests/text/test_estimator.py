"""``TextClassifier``, alone and inside scikit-learn."""

import pickle
import signal

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.metrics import accuracy_score, f1_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MultiLabelBinarizer

from optim_jax.errors import InputError
from optim_jax.text import Classifier, TextClassifier
from optim_jax.text.runs.estimator import targets_of
from tests.commands import at_batch, several_topics
from tests.helpers import assert_close

SMALL = {"embedding": 8, "projection": 8, "filters": 16, "hidden": 16, "batch_size": 8}
QUICK = SMALL | {"epochs": 12, "learning_rate": 0.03, "dropout": 0, "word_dropout": 0}
NUMBERS = {"007": 10, "NA": 2, "[red]fruit": -1}  # as text, they would sort otherwise
TEXTS, LABELS = zip(
    *((a, NUMBERS[b[0]]) for a, b in zip(*several_topics(300), strict=True) if len(b) == 1),
    strict=True,
)


@pytest.fixture(scope="module")
def fitted():
    return TextClassifier(**QUICK).fit(np.array(TEXTS), LABELS)


def test_it_predicts_labels_of_the_type_that_it_was_given(fitted):
    assert fitted.classes_.tolist() == [-1, 2, 10]
    texts = ["a spy", "my plum", "salt"]
    assert fitted.predict(texts).tolist() == [10, -1, 2]
    assert fitted.predict_proba(texts).argmax(1).tolist() == [2, 0, 1]
    assert (fitted.predict([]).shape, fitted.predict_proba([]).shape) == ((0,), (0, 3))
    assert fitted.history_[-1]["examples"] == len(TEXTS)


def test_the_score_is_scikit_learns_accuracy(fitted):
    labels, weights = [*LABELS[20:40], 99, *LABELS[21:]], np.arange(len(TEXTS)) % 3
    expected = accuracy_score(labels, fitted.predict(TEXTS), sample_weight=weights)
    assert fitted.score(TEXTS, labels, weights) == pytest.approx(expected)
    assert 0.5 < expected < 1


def test_it_is_saved_loaded_and_pickled_whole(cli, fitted, tmp_path):
    fitted.save(tmp_path / "saved")
    fitted.save(tmp_path / "saved")
    for copy in TextClassifier.load(tmp_path / "saved"), pickle.loads(pickle.dumps(fitted)):
        assert copy.get_params() == fitted.get_params()
        assert copy.predict(["a spy"]).tolist() == [10]
        np.testing.assert_array_equal(copy.classes_, fitted.classes_)
        assert_close(copy.classifier_.params, fitted.classifier_.params, 0)
    assert cli("predict", tmp_path / "saved", stdin=b"my plum").out.startswith("-1\t")


def test_a_run_folder_is_loaded_and_never_saved_over(fitted, trained):
    loaded = TextClassifier.load(trained[0])
    assert (loaded.predict(["a spy"]).tolist(), loaded.width) == (["007"], 5)
    with pytest.raises(InputError, match="has a run or another model"):
        fitted.save(trained[0])


def test_a_clone_has_the_settings_and_no_model(fitted):
    copy = clone(fitted).set_params(seed=3)
    assert is_classifier(copy)
    assert copy.get_params() == fitted.get_params() | {"seed": 3}
    assert not hasattr(copy, "classes_")
    with pytest.raises(InputError, match="not fitted"):
        copy.predict(["a spy"])


@pytest.mark.slow
def test_it_works_in_cross_validation_a_pipeline_and_a_grid_search():
    assert cross_val_score(TextClassifier(**QUICK), TEXTS, LABELS, cv=2).min() > 0.9
    pipeline = make_pipeline(FunctionTransformer(np.char.upper), TextClassifier(**QUICK))
    grid = {"textclassifier__learning_rate": np.array([0, 0.03])}
    halves = [np.array_split(np.arange(len(TEXTS)), 2)]
    options = {"scoring": "neg_log_loss", "error_score": "raise", "refit": False}
    search = GridSearchCV(pipeline, grid, cv=halves, **options)
    assert search.fit(list(TEXTS), LABELS).best_params_ == {"textclassifier__learning_rate": 0.03}


@pytest.mark.slow
def test_it_trains_the_model_that_the_command_does(trained, data):
    texts, labels = zip(*(x.split(",") for x in data.read_text().splitlines()[1:]), strict=True)
    ours = TextClassifier(**SMALL, epochs=8, learning_rate=0.03, width=5, valid_fraction=0.1)
    assert_close(ours.fit(texts, labels).classifier_.params, Classifier.load(trained[0]).params, 0)


@pytest.mark.slow
def test_an_interrupted_fit_raises_and_leaves_no_model():
    estimator = TextClassifier(**QUICK)
    with (
        at_batch(5, lambda _: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        estimator.fit(TEXTS, LABELS)
    assert not hasattr(estimator, "classifier_")


@pytest.mark.slow
def test_lists_and_matrices_of_labels_come_back_in_their_form(bert, tmp_path):
    texts, lists = several_topics(200)
    matrix = MultiLabelBinarizer().fit_transform(lists)
    of_lists, of_matrix = (
        TextClassifier(**QUICK, encoder=bert).fit(texts, labels) for labels in (lists, matrix)
    )
    for estimator in of_lists, of_matrix:  # the second replaces the first
        estimator.save(tmp_path)
    assert sorted(of_lists.predict(["the spy is a plum"])[0]) == ["007", "[red]fruit"]
    for copy in TextClassifier.load(tmp_path), pickle.loads(pickle.dumps(of_matrix)):
        assert copy.predict(["the spy is a plum", "the new"]).tolist() == [[1, 0, 1], [0, 0, 0]]
    matrix[:30] = matrix[30:60]
    expected = f1_score(matrix, of_matrix.predict(texts), average="micro")
    assert of_matrix.score(texts, matrix) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("labels", "classes", "form", "rows"),
    [
        (np.array([["b"], ["a"]]), ["a", "b"], "one", [("b",), ("a",)]),
        (iter([True, False]), [False, True], "one", [(True,), (False,)]),
        ([{"b", "a"}, [], "a"], ["a", "b"], "lists", [("a", "b"), (), ("a",)]),
        ([[1], [0]], [0, 1], "lists", [(1,), (0,)]),
        ([[1, 0], [0, 0]], [0, 1], "flags", [(0,), ()]),
        (sparse.csr_matrix([[0, 1, 1]]), [0, 1, 2], "flags", [(1, 2)]),
    ],
)
def test_the_forms_of_labels(labels, classes, form, rows):
    assert targets_of(labels, multi_label=False) == ((classes, form), rows)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"epoch": 1}, (), "has no setting 'epoch'"),
        ({"class_weight": "auto"}, (["a", "b"], [0, 1]), "class_weight must be one of balanced"),
        ({"class_weight": {2: 2}}, (["a", "b"], [0, 1]), "names '2', but the labels are '0', '1'"),
        ({"class_weight": {0: -2}}, (["a", "b"], [0, 1]), "class_weight of '0': .* at least 0"),
        ({"preset": "fast"}, (["a", "b"], [0, 1]), "preset must be one of"),
        ({"multi_label": False}, (["a", "b"], [["x"], []]), "the labels are lists"),
        ({}, (["a", "b"], [0]), "2 texts, but 1 labels"),
        ({}, ([], []), "there are no texts"),
        ({}, (["a", "b"], [1, 1]), "only the label '1'"),
        ({}, (["a", "b"], [1, np.nan]), r"labels\[1\] is missing"),
        ({}, (["a", "b"], [1, "x"]), "mix strings and numbers"),
        ({}, (["a", None], [0, 1]), r"texts\[1\] is None"),
        ({}, (np.array([["a", "b"]] * 2), [0, 1]), "texts has 2 columns"),
        ({}, (["a", "b"], np.array([[0, 2], [1, 0]])), "must hold only 0 and 1"),
        ({}, (["a", "b"], [0, 1], [1, -1]), "sample_weight must be"),
    ],
)
def test_a_mistake_is_named(settings, arguments, message):
    with pytest.raises((InputError, TypeError), match=message):
        TextClassifier(**settings).fit(*arguments)
