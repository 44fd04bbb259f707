import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support, roc_auc_score

from stancelab.evaluation.metrics import ABSTENTION, compute_metrics

LABELS = ["neutral", "Favor", "against", "other"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(ABSTENTION, 3)), min_size=1, max_size=30))
def test_count_metrics_match_scikit_learn(pairs):
    gold, predicted = np.array(pairs).T
    metrics = compute_metrics(gold, predicted, None, LABELS)
    classes = sorted({*gold, *predicted} - {ABSTENTION})
    assert metrics["accuracy"] == pytest.approx(accuracy_score(gold, predicted))
    for average in ("macro", "weighted"):
        expected = precision_recall_fscore_support(gold, predicted, labels=classes, average=average, zero_division=0)
        assert [metrics[f"{average}_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx(expected[:3])
    assert metrics["f_avg"] == pytest.approx(f1_score(gold, predicted, labels=[1, 2], average="macro", zero_division=0))


def test_auc_matches_scikit_learn_with_tied_scores():
    rng = np.random.default_rng(0)
    gold = rng.choice(4, 200, p=[0.5, 0.3, 0.1, 0.1])
    probabilities = (rng.multinomial(5, [0.25] * 4, 200) + np.eye(4)[gold]) / 6
    metrics = compute_metrics(gold, probabilities.argmax(1), probabilities, LABELS)
    expected = roc_auc_score(gold, probabilities, multi_class="ovr", average="weighted")
    assert metrics["weighted_auc"] == pytest.approx(expected)


def test_calibration_error_weights_bins_by_row_count():
    probabilities = np.array([[0.95, 0.05]] * 3 + [[0.35, 0.65]])
    metrics = compute_metrics(np.array([0, 0, 1, 1]), probabilities.argmax(1), probabilities, ["a", "b"])
    assert metrics["calibration_error"] == pytest.approx(0.75 * (0.95 - 2 / 3) + 0.25 * 0.35)
    assert "f_avg" not in metrics
