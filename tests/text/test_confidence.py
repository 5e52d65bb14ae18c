"""Calibration, clusters and the ranking, against known truths."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import expit, log_softmax
from sklearn.calibration import calibration_curve
from sklearn.covariance import shrunk_covariance
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB

from optim_jax.errors import InputError
from optim_jax.text.confidence.calibration import Calibration, Reliability, fitted
from optim_jax.text.confidence.clusters import Clusters, groups_of, sample_of
from optim_jax.text.confidence.declining import Ranking, Signs
from optim_jax.text.confidence.wording import Reader, Wording


@pytest.mark.parametrize(("scale", "labels"), [(0.3, 2), (1.0, 5), (2.5, 40)])
def test_the_true_temperature_is_found(scale, labels):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (5000, labels))
    true = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    scores = log_softmax(logits / scale, 1)
    found = fitted(scores, np.eye(labels, dtype=bool)[true], multi_label=False)
    assert found.scale == pytest.approx(scale, rel=0.06)
    np.testing.assert_allclose(Calibration(scale).applied(scores, False), log_softmax(logits, 1))


def test_log_odds_get_platts_curve():
    rng = np.random.default_rng(0)
    scores = rng.normal(-2, 2, (4000, 6))
    flags = rng.random(scores.shape) < expit(1.7 * scores + 0.8)
    peer = LogisticRegression(C=1e6).fit(scores.reshape(-1, 1), flags.ravel())
    expected = peer.coef_.item(), peer.intercept_.item()
    assert fitted(scores, flags, multi_label=True) == pytest.approx(expected, abs=0.01)


@given(st.integers(1, 30), st.integers(2, 6), st.floats(0.01, 300), st.booleans(), st.booleans())
def test_any_rows_give_finite_scores_in_the_same_order(rows, labels, size, is_right, multi_label):
    scores = log_softmax(np.random.default_rng(rows).normal(0, size, (rows, labels)), 1)
    flags = (scores == scores.max(1, keepdims=True)) == is_right
    after = fitted(scores, flags, multi_label).applied(scores, multi_label)
    assert np.isfinite(after).all()
    assert (after.argmax(1) == scores.argmax(1)).all()


def test_the_reliability_curve_is_scikit_learns():
    rng = np.random.default_rng(0)
    chances = rng.beta(4, 1, 3000)
    right = rng.random(3000) < chances**2
    reliability = Reliability()
    for part in np.split(np.arange(3000), 3):
        reliability.add(chances[part], right[part])
    claimed, true, counts = np.array([list(x.values()) for x in reliability.curve]).T
    np.testing.assert_allclose([true, claimed], calibration_curve(right, chances, n_bins=15))
    assert reliability.error == pytest.approx(np.average(abs(claimed - true), weights=counts))


def blobs(size):
    rng = np.random.default_rng(0)
    groups = np.repeat([0, 2, 3], 400)
    spread = rng.normal(size=(1200, 6)) @ rng.normal(size=(6, size)) + rng.normal(size=(1200, size))
    features = (spread + rng.normal(5, 3, (4, size))[groups]).astype("f4")
    return features, groups, Clusters.of(features, groups, np.bincount(groups))


def test_distances_are_mahalanobis_under_a_shrunk_covariance():
    features, groups, clusters = blobs(20)
    spread = features - clusters.means[groups]
    inverse = np.linalg.inv(shrunk_covariance(spread.T @ spread / 1197, 0.3))
    expected = cdist(features, clusters.means, "mahalanobis", VI=inverse) ** 2
    expected[:, 1] = np.inf  # it has no rows
    np.testing.assert_allclose(clusters.metric().distances(features), expected, rtol=2e-3)


def test_drawn_features_lie_as_the_rows_do_beyond_the_kept_axes():
    features, _, clusters = blobs(400)
    drawn, weights = clusters.draw()
    assert weights.sum() == pytest.approx(1200)
    ours, theirs = (np.linalg.eigvalsh(np.cov(x.T)) for x in (drawn, features))
    np.testing.assert_allclose(ours[-8:], theirs[-8:], rtol=0.2)
    assert ours[:-8].sum() == pytest.approx(theirs[:-8].sum(), rel=0.03)


def test_a_sample_keeps_every_rare_label():
    assert groups_of(np.array([[0, 1], [0, -1], [-1, -1]]), labels=3).tolist() == [1, 0, 3]
    groups = np.repeat([0, 1, 2], [50_000, 2, 30_000])
    assert np.bincount(groups[sample_of(groups, 100)]).tolist() == [6666, 2, 6666]


def signs_of(rows, seed):
    rng = np.random.default_rng(seed)
    signs = Signs(rng.exponential(size=rows), *rng.normal(size=(2, rows)), rng.beta(1, 20, rows))
    return signs, rng.random(rows) > signs.entropy / 8


def test_new_rows_are_declined_in_the_share_or_to_the_accuracy_that_is_asked():
    ranking = Ranking.of(*signs_of(5000, 0))
    signs, right = signs_of(20_000, 1)
    percentiles = ranking.percentiles(ranking.doubts_of(signs))
    for share in 0.01, 0.05, 0.5:
        deviation = np.sqrt(share * (1 - share) * (1 / 5000 + 1 / 20_000))
        assert (percentiles < share).mean() == pytest.approx(share, abs=3 * deviation)
    assert right[percentiles >= ranking.share_for(0.92)].mean() == pytest.approx(0.92, abs=0.01)
    assert 0 < ranking.share_for(0.5) < 1e-3
    with pytest.raises(InputError, match=r"accuracy of at most 9\d\.\d%"):
        ranking.share_for(0.9999)


def test_texts_without_known_words_rank_below_all_however_sure_the_scores():
    wording = Wording.of(np.int8([-1, 1, 1]), np.array([0, 2]), np.array([2]), np.array([[0]]), 1)
    shares = Reader(wording).unseen(
        np.array([0, 0, 1, 1, 0, 2, 2, 2, 1, 2]), np.array([2, 0, 4, 4])
    )
    np.testing.assert_allclose(shares, [1, 1, 2 / 3, 1 / 4], rtol=1e-6)
    ranking = Ranking.of(*signs_of(500, 0))
    doubts = ranking.doubts_of(Signs(np.zeros(4), *np.full((2, 4), -3), shares))
    assert ranking.percentiles(doubts).round(1).tolist() == [0, 0, 0, 1]


def test_words_speak_for_a_label_as_in_naive_bayes_also_after_an_update():
    rng, kinds, lengths = np.random.default_rng(0), np.ones(12, "i1"), np.full(60, 5)
    labels = np.arange(60) % 3
    texts = rng.integers(0, 8, (60, 5)) + 2 * labels[:, None]
    whole = Wording.of(kinds, texts.ravel(), lengths, labels[:, None], 3)
    bags = np.array([np.bincount(text, minlength=12) for text in texts])
    shares = bags.sum(0) / bags.sum()
    peer = MultinomialNB(alpha=100 * shares).fit(bags, labels)
    expected = bags @ (peer.feature_log_prob_ - np.log(shares)).T / np.sqrt(5)
    np.testing.assert_allclose(Reader(whole).support(texts.ravel(), lengths), expected, atol=0.01)

    old = labels != 1
    first = Wording.of(kinds, texts[old].ravel(), lengths[old], labels[old, None] // 2, 2)
    second = Wording.of(kinds, texts[~old].ravel(), lengths[~old], labels[~old, None], 3)
    np.testing.assert_equal(first.joined(np.array([0, -1, 1]), second), whole)
