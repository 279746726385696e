"""Episode summaries, and the progress alignment."""

from itertools import pairwise

import numpy as np
import pytest

from neophobe.detectors.episodes.nominal_model import ProgressModel, ProgressTracker
from neophobe.detectors.episodes.summary import MAX_STEP_COUNT, STATISTIC_NAMES, SignalAccumulator


def accumulate(times, values, step_s, cuts=()):
    accumulator, row_times = SignalAccumulator(values.shape[1], step_s), []
    for start, stop in pairwise([0, *cuts, len(times)]):
        row_times += accumulator.add(times[start:stop], values[start:stop])[0].tolist()
    return (*accumulator.finish(), row_times)


@pytest.mark.parametrize("seed", range(10))
def test_summary_does_not_depend_on_block_boundaries(seed):
    random = np.random.default_rng(seed)
    times, values = random.exponential(0.05, 200).cumsum(), random.normal(size=(200, 3))
    values[random.random(values.shape) < 0.4] = np.nan
    cuts = np.unique(random.integers(1, 200, 60))
    for actual, expected in zip(
        accumulate(times, values, 0.1, cuts), accumulate(times, values, 0.1), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_statistics_of_a_ramp_keep_their_precision_on_a_large_offset():
    values = 1e9 + np.arange(8.0)[:, None]
    statistics = dict(zip(STATISTIC_NAMES, accumulate(np.arange(8.0), values, 1)[0][:, 0], strict=True))
    assert statistics["mean in the second quarter"] == 1e9 + 2.5
    assert (statistics["minimum"], statistics["final value"], statistics["largest jump"]) == (1e9, 1e9 + 7, 1)
    assert statistics["standard deviation"] == pytest.approx(np.arange(8).std())


def test_trajectory_length_is_bounded():
    statistics, trajectory, _ = accumulate(np.array([0, 1, 1e9]), np.array([[1.0], [2], [7]]), 1)
    assert len(trajectory) == MAX_STEP_COUNT and statistics[STATISTIC_NAMES.index("maximum")] == 7


@pytest.mark.parametrize(
    ("speed", "is_aligned"), [(0.2, False), (0.6, True), (1, True), (1.9, True), (5, False)]
)
def test_alignment_accepts_half_to_twice_the_reference_speed(speed, is_aligned):
    tracker = ProgressTracker(ProgressModel(np.eye(1), (np.arange(64.0)[:, None],)))
    tracker.extend(np.arange(0, 63, speed)[:, None])
    assert (tracker.peak_costs[-1] < 0.5) == is_aligned
