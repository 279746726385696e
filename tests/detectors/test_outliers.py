import numpy as np

from neophobe.detectors.outliers import PeakStatistics, find_outliers

ROW_COUNT = 200  # per recording


def compute_outlier_fractions(levels, faulty_run=None):
    """Return each recording's fraction of outliers, given its mean score in `levels`."""
    noise = np.random.default_rng(0).lognormal(0, 0.05, (len(levels), ROW_COUNT))
    scores = np.array(levels)[:, None] * noise
    if faulty_run is not None:
        scores[faulty_run, 100:110] *= 6
    statistics = PeakStatistics.from_scores(np.arange(len(levels)).repeat(ROW_COUNT), scores.ravel(), 3)
    return statistics.get_outlier_mask().reshape(-1, ROW_COUNT).mean(axis=1)


def test_single_high_scoring_recording_is_excluded():
    assert compute_outlier_fractions([1] * 23 + [3]).tolist() == [0] * 23 + [1]


def test_several_high_scoring_recordings_are_an_operating_mode_whose_faults_are_still_found():
    *normal, faulty = compute_outlier_fractions([1] * 20 + [3] * 4, faulty_run=23)
    assert not any(normal) and 0.04 < faulty < 0.2


def test_several_recordings_with_extreme_scores_are_excluded():
    assert compute_outlier_fractions([1] * 20 + [10] * 4).tolist() == [0] * 20 + [1] * 4


def test_fault_is_found_among_three_recordings_of_different_levels():
    *normal, faulty = compute_outlier_fractions([1, 2.5, 1.6], faulty_run=2)
    assert not any(normal) and faulty > 0


def test_peaks_that_move_after_every_refit_are_not_outliers():
    runs = np.arange(6).repeat(ROW_COUNT)

    def score_held_out(training_mask):
        scores = np.random.default_rng(0).lognormal(0, 0.05, len(runs))
        start = 100 + ROW_COUNT * int(np.unique(runs[~training_mask]).max(initial=-1) + 1) % len(runs)
        scores[start : start + 10] *= 6
        return scores

    assert not find_outliers(runs, score_held_out, 3).any()
