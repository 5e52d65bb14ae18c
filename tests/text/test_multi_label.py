"""The loss, the metric and the thresholds for texts with any number of labels."""

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.metrics import f1_score, log_loss

from optim_jax.metrics.measures import over_batch
from optim_jax.text import objective, thresholds


def problem(rows, shifts=(0, 0, 0, 0), seed=0):
    """Log-odds that are right but for each label's shift, and the rows' flags and ids."""
    rng = np.random.default_rng(seed)
    true = rng.normal(-1.5, 2, (rows, len(shifts)))
    flags = rng.random(true.shape) < expit(true)
    return (true + shifts).astype("f4"), flags, np.where(flags, np.arange(len(shifts)), -1)


def chosen(log_odds, ids):
    counts = thresholds.histogram([(expit(log_odds), ids)], log_odds.shape[1])
    return thresholds.CANDIDATES[thresholds.choose(counts)]


def test_the_loss_is_the_sum_of_scikit_learns_for_each_label():
    log_odds, flags, ids = problem(50)
    weights = np.linspace(0, 2, 50, dtype="f4")
    ours = objective.criterion(log_odds, objective.Weighted(ids, weights), 0.0, True).mean()
    pairs = zip(flags.T, expit(log_odds.T), strict=True)
    assert ours == pytest.approx(sum(log_loss(*x, sample_weight=weights) for x in pairs), 1e-5)


def test_the_metric_is_the_best_micro_f1_of_one_threshold():
    log_odds, flags, ids = problem(300)
    sums = over_batch(objective.F1(log_odds, ids), np.arange(300) < 200)
    scores = (
        f1_score(flags[:200], log_odds[:200] >= x, average="micro") for x in thresholds.LOG_ODDS
    )
    assert objective.F1.finish(np.asarray(sums.tables["counts"])) == pytest.approx(max(scores))


def test_thresholds_follow_each_labels_own_scores():
    """For true probabilities the best threshold is half the F1 (Lipton et al., 2014)."""
    shifts = np.array([0, -1.5, 1.5, 0])
    log_odds, flags, ids = problem(20_000, shifts)
    found = chosen(log_odds, ids)
    half = f1_score(flags, expit(log_odds) >= found, average="micro") / 2
    np.testing.assert_allclose(logit(found) - shifts, logit(half), atol=0.35)


def test_labels_with_few_rows_or_none_stay_near_the_common_threshold():
    log_odds, _, ids = problem(2000, (0, 0, 2, 2))
    ids[:, 2], ids[20:, 3] = -1, -1
    log_odds[20:, 2:] = -10
    found = logit(chosen(log_odds, ids))
    assert np.abs(found[2:] - found[:2].mean()).max() < 0.5


@pytest.mark.parametrize("flag", [0, -1])
def test_where_any_threshold_is_as_good_it_is_a_half(flag):
    assert chosen(np.array([[9.0], [-9.0]]), np.array([[flag], [-1]])) == pytest.approx(0.5)
