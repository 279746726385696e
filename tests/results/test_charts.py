import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from neophobe.results.charts import PeakDownsampler, draw_band_plot


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 99), st.integers(1, 3000), st.integers(1, 40))
def test_downsampled_rows_are_ordered_subset_containing_peak(seed, row_count, block_count):
    random = np.random.default_rng(seed)
    times = np.cumsum(random.choice([0, 0.01, 30], row_count, p=[0.1, 0.89, 0.01]))
    rows = np.column_stack((times, random.random(row_count), np.arange(row_count)))
    downsampler = PeakDownsampler(50)
    for block in np.array_split(rows, block_count):
        downsampler.add(block)
    result = downsampler.get_rows()
    assert len(result) == row_count if row_count <= 50 else len(result) <= 50
    assert (result == rows[result[:, 2].astype(int)]).all()
    assert (np.diff(result[:, 2]) > 0).all()
    assert result[:, 1].max() == rows[:, 1].max()


def test_band_plot_axis_covers_quoted_values():
    series = np.array([0.13, 0.21])
    assert draw_band_plot(np.arange(2.0), series, series, series, series, [1.34])["ticks"] == [0, 0.5, 1, 1.5]
