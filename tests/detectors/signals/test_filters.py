import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from neophobe.detectors.signals.filters import REBASE_PERIODS, MovingAverage, impute_gaussian

SPANS, INPUTS = np.array([1.0, 7.5]), np.zeros(2, int)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 1000), st.sets(st.integers(1, 59), max_size=10))
def test_rows_are_weighted_by_time_and_a_gap_by_one_period(seed, cuts):
    random = np.random.default_rng(seed)
    steps, values = random.choice([0.3, 1, 2.2, 500], 60), random.normal(size=60)
    means = MovingAverage(SPANS, INPUTS, 0.01, 0.05)
    parts = np.split(np.arange(60), sorted(cuts))
    actual = np.concatenate([means(steps.cumsum()[part] / 100, values[part, None, None]) for part in parts])
    lengths = np.where((steps > 5) | (np.arange(60) == 0), 1, steps)
    ends = lengths.cumsum()
    for row, (output, span) in ((row, pair) for row in range(60) for pair in enumerate(SPANS)):
        overlap = np.clip(ends - (ends[row] - span), 0, lengths)[: row + 1]
        assert abs(actual[row, output, 0] - overlap @ values[: row + 1] / span) < 1e-9


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 1000), st.sets(st.integers(1, 59), max_size=10))
def test_mean_of_a_ramp_is_exact_for_any_sampling(seed, cuts):
    steps = np.random.default_rng(seed).uniform(0.3, 3, 60)[:, None, None]
    times, means = steps.cumsum(), MovingAverage(SPANS, INPUTS, 1.0, 5.0)
    midpoints, parts = times[:, None, None] - steps / 2, np.split(np.arange(60), sorted(cuts))
    actual = np.concatenate([means(times[part], midpoints[part], steps[part]) for part in parts])[:, :, 0]
    settled = times > times[0] + SPANS.max()
    np.testing.assert_allclose(actual[settled], times[settled, None] - SPANS / 2, atol=1e-9)


def test_long_run_loses_no_precision():
    means = MovingAverage(SPANS, INPUTS, 1.0, 5.0)
    for start in range(0, 30 * REBASE_PERIODS, 5000):
        last = means(np.arange(start, start + 5000.0), np.full((5000, 1, 1), 1e6 / 3))[-1]
    np.testing.assert_allclose(last, 1e6 / 3, rtol=1e-11)


def test_imputation_preserves_the_marginal_mahalanobis_distance():
    random = np.random.default_rng(0)
    covariance, rows = np.cov(random.normal(size=(5, 9))), random.normal(size=(20, 5))
    is_observed, precision = random.random(rows.shape) < 0.6, np.linalg.inv(covariance)
    imputed = impute_gaussian(np.where(is_observed, rows, np.nan), precision)
    for row, mask in zip(imputed, is_observed, strict=True):
        expected = row[mask] @ np.linalg.solve(covariance[np.ix_(mask, mask)], row[mask])
        np.testing.assert_allclose(row @ precision @ row, expected, atol=1e-9)
