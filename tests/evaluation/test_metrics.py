import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from sklearn import metrics

from neophobe.evaluation.metrics import Ranking, compute_auroc

ROWS = st.lists(st.tuples(st.integers(0, 12), st.booleans(), st.floats(0.01, 5)), min_size=2, max_size=40)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(ROWS)
def test_metrics_match_scikit_learn_with_ties_and_weights(rows):
    levels, faulty, weights = map(np.array, zip(*rows, strict=True))
    assume(0 < faulty.mean() < 1)
    scores = levels / 6
    ranking = Ranking.from_scores(scores, faulty, weights)
    assert ranking.auroc == pytest.approx(metrics.roc_auc_score(faulty, scores, sample_weight=weights))
    assert ranking.average_precision == pytest.approx(
        metrics.average_precision_score(faulty, scores, sample_weight=weights)
    )
    f1s = {t: metrics.f1_score(faulty, scores >= t, sample_weight=weights) for t in {1.0, *scores}}
    assert ranking.compute_f1(1.0) == pytest.approx(f1s[1.0])
    best, threshold = ranking.best_f1
    assert best == pytest.approx(max(f1s.values())) == pytest.approx(f1s[threshold])


def test_auroc_is_none_for_a_single_class():
    assert compute_auroc(np.arange(3.0), np.empty(0)) is None
    assert compute_auroc(np.empty(0), np.empty(0)) is None
