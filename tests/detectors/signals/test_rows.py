import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from neophobe.detectors.signals.rows import SAMPLING, Hold, Resampler, Rows, Sampling


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 1000), st.lists(st.integers(0, 300), max_size=8))
def test_row_holds_the_last_sample_for_any_block_boundaries(seed, cuts):
    random = np.random.default_rng(seed)
    times = np.cumsum(random.exponential(0.003, 300))
    values = np.where(random.random((300, 3)) < [0, 0.5, 0.97], np.nan, random.normal(size=(300, 3)))
    whole, hold = Hold(3)(times, values), Hold(3)
    parts = [hold(times[part], values[part]) for part in np.split(np.arange(300), sorted(cuts))]
    np.testing.assert_array_equal(np.concatenate([part.values for part in parts]), whole.values)
    for time, held, ages in zip(whole.times, whole.values, whole.ages, strict=True):
        for channel in range(3):
            read = np.flatnonzero((times <= time) & ~np.isnan(values[:, channel]))
            np.testing.assert_equal(held[channel], values[read[-1], channel] if len(read) else np.nan)
            assert ages[channel] == (time - times[read[-1]] if len(read) else np.inf)


def test_row_rate_is_the_sample_rate_or_at_least_200_hz():
    for rate in (20, 200, 250, 300, 1000, 4000):
        times = 1.7e9 + np.arange(rate * 2) / rate
        assert 2 * min(rate, 200) <= len(Hold(1)(times, np.ones((len(times), 1)))) <= 501


def test_lost_sample_does_not_double_the_extrapolated_slope():
    times = np.arange(40) / 100
    ramp = np.where(np.isin(np.arange(40), [0, 5, 10, 20, 25, 30, 35]), times, np.nan)
    values = np.column_stack([times, ramp])
    hold = Hold(2, Sampling(periods=np.array([0.01, 0.05]), momentum=np.ones(2)))
    held = np.concatenate([hold(times[part], values[part]).values for part in (slice(18), slice(18, 40))])
    np.testing.assert_allclose(held[20:, 1], times[20:])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 1000), st.lists(st.integers(0, 200), max_size=8))
def test_resampled_row_has_the_mean_and_variance_of_its_samples(seed, cuts):
    random = np.random.default_rng(seed)
    times, values = np.cumsum(random.exponential(0.001, 200)), random.normal(size=(200, 1))
    resample = Resampler(SAMPLING, np.ones(1, bool))
    rows = Rows.concatenate([resample(times[i], values[i]) for i in np.split(np.arange(200), sorted(cuts))])
    groups = np.split(values, times.searchsorted(rows.times, "right"))[:-1]
    np.testing.assert_allclose(rows.values[:, 0], [group.mean() for group in groups], atol=1e-12)
    variances = [group.var(ddof=1) if len(group) > 1 else np.nan for group in groups]
    np.testing.assert_allclose(rows.variances[:, 0], variances, atol=1e-12)
