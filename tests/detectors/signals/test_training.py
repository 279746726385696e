import re
import tracemalloc

import numpy as np
import pytest
from detectors.signals.arm import (
    CHANNELS,
    add_offset,
    get_arm_detector,
    make_run,
    simulate_arm,
    train_detector,
)

from neophobe.data import Block, Run
from neophobe.detectors.signals import training
from neophobe.errors import NeophobeError


def test_held_out_scores_cover_every_run_and_bound_those_of_new_runs():
    trained = get_arm_detector()
    assert [(t.run, round(t.times[-1] - t.times[0])) for t in trained.held_out] == [
        (f"run{n}", 12) for n in range(6)
    ]
    held_out = np.concatenate([trace.scores for trace in trained.held_out]) / trained.threshold
    new = np.concatenate([trained.compute_scores(simulate_arm(seed)) for seed in range(10, 20)])
    assert 0.6 < np.quantile(new, 0.99) / np.quantile(held_out, 0.99) < 1.05  # the final model saw more runs
    assert not trained.warnings


def test_scores_are_independent_of_units():
    units = np.logspace(-12, 12, 9)
    trained = train_detector([(times, values * units) for times, values in map(simulate_arm, range(6))])
    times, values = add_offset(simulate_arm(9), "base/effort", 1.0)
    np.testing.assert_allclose(
        trained.compute_scores((times, values * units)),
        get_arm_detector().compute_scores((times, values)),
        rtol=0.05,
    )


@pytest.mark.parametrize(
    "recordings",
    [
        lambda: [simulate_arm(0, 60.0, pace=1)],
        lambda: [simulate_arm(0, 40.0, pace=1), simulate_arm(1, 3.0, pace=1)],
        lambda: [simulate_arm(seed, 0.3) for seed in range(500)],
    ],
    ids=["one", "long and short", "500 short"],
)
def test_any_division_into_recordings_is_learned(recordings):
    trained = train_detector(recordings())
    assert (
        np.mean([trained.measure_alarm_fraction(simulate_arm(seed, pace=1)) for seed in range(600, 605)])
        < 0.02
    )
    assert (
        trained.measure_alarm_fraction(add_offset(simulate_arm(0, pace=1), "base/effort", 2.0), 5.2, 7) > 0.9
    )


def test_hundred_samples_suffice_with_a_warning():
    def simulate_noise(seed):
        return np.arange(100) / 10, np.random.default_rng(seed).normal(size=(100, 9))

    trained = train_detector([simulate_noise(0)])
    assert "only 100" in trained.warnings[0]
    assert np.mean([trained.measure_alarm_fraction(simulate_noise(seed)) for seed in range(1, 9)]) < 0.05
    assert trained.measure_alarm_fraction(add_offset(simulate_noise(1), "base/effort", 15.0), 5.2, 7) > 0.9


def test_minimum_row_count_is_enforced():
    assert (
        train_detector([simulate_arm(0, 0.1, 1000.0)]).measure_alarm_fraction(simulate_arm(1, 1.0, 1000.0))
        <= 1
    )
    with pytest.raises(NeophobeError, match="too few"):
        train_detector([simulate_arm(0, 0.05)])


def test_single_recording_gives_a_warning():
    assert "one recording" in train_detector([simulate_arm(0)]).warnings[0]


def test_single_channel_is_learned():
    def select_effort(recording):
        return recording[0], recording[1][:, 6:7]

    trained = train_detector([select_effort(simulate_arm(seed)) for seed in range(5)], ["effort"])
    assert trained.measure_alarm_fraction(select_effort(simulate_arm(9))) < 0.05
    assert (
        trained.measure_alarm_fraction(select_effort(add_offset(simulate_arm(9), "base/effort", 6.0)), 5.2, 7)
        > 0.9
    )


def test_hundreds_of_channels_are_learned_from_little_data():
    mixing = np.random.default_rng(0).normal(size=(9, 200))

    def simulate_wide_table(seed, fault=0.0):
        times, values = simulate_arm(seed, 8.0)
        values = values @ mixing + np.random.default_rng(seed).normal(0, 0.1, (800, 200))
        values[500:700, 123] += fault
        return times, values

    trained = train_detector([simulate_wide_table(seed) for seed in range(3)], [f"c{n}" for n in range(200)])
    assert np.mean([trained.measure_alarm_fraction(simulate_wide_table(seed)) for seed in (7, 8, 9)]) < 0.02
    assert (
        trained.measure_alarm_fraction(simulate_wide_table(9, 3.0), 5.2, 7) > 0.9
        and trained.score_rows(simulate_wide_table(9, 3.0)).details[600] == "c123"
    )


@pytest.mark.parametrize(("level", "change"), [(0.0, 0.01), (2.0, 1.0), (24.137, 2.5)])
def test_step_in_a_constant_channel_is_detected(level, change):
    def simulate_constant(seed, change=0.0):
        times, values = simulate_arm(seed)
        return times, np.column_stack((values, level + change * (times >= 5)))

    trained = train_detector([simulate_constant(seed) for seed in range(6)], [*CHANNELS, "volts"])
    assert trained.measure_alarm_fraction(simulate_constant(9, float(np.float32(level)) - level)) == 0
    assert trained.measure_alarm_fraction(simulate_constant(9, change), 5.1) == 1
    text = trained.score_rows(simulate_constant(9, change)).explain(800).text
    assert text == f"volts is {change:g} above what was expected"


def test_only_constant_channels_are_learned():
    times = np.arange(500) / 100
    trained = train_detector([(times, np.ones((500, 2)))], ["a", "b"])
    assert trained.measure_alarm_fraction((times, np.ones((500, 2)))) == 0
    assert trained.measure_alarm_fraction((times, np.full((500, 2), 1.1)), 0.1) == 1


def test_standstill_is_normal_if_training_runs_paused():
    trained = train_detector(
        [simulate_arm(seed, pause=(3.0 + seed / 3, 5.0 + seed / 3)) for seed in range(10)]
    )
    alarms = [
        trained.measure_alarm_fraction(simulate_arm(seed, 15.0, pause=(3.0, 13.0))) for seed in range(20, 50)
    ]
    assert np.count_nonzero(alarms) <= 2  # it may stop where it never stopped before


def test_standstill_at_a_unique_pose_is_learned():
    recordings = [simulate_arm(seed, pause=(4.0, 9.0) if seed == 2 else None) for seed in range(8)]
    assert train_detector(recordings).measure_alarm_fraction(recordings[2], 5, 8) == 0


def test_stream_missing_from_most_runs_is_learned():
    recordings = [simulate_arm(seed) for seed in range(6)]
    for _, values in recordings[1:5]:
        values[:, 6:] = np.nan
    trained = train_detector(recordings)
    assert trained.measure_alarm_fraction(simulate_arm(9)) < 0.02
    assert trained.measure_alarm_fraction(add_offset(simulate_arm(9), "base/effort", 2.0), 5.2, 7) > 0.9


def test_new_segment_has_no_history():
    def iter_segments():
        for seed in range(6):
            times, values = simulate_arm(seed)
            yield Block(times[-1] + 12 * seed, (), times + 12 * seed, values, starts_segment=True)

    trained = train_detector([Run("day", 72.0, lambda: iter(()), iter_segments)])
    assert len(trained.held_out) == 6
    assert max(trace.scores[:40].max() for trace in trained.held_out) < 1.2 * trained.threshold


def test_fault_in_training_is_reported_and_does_not_mask_similar_faults():
    trained = train_detector(
        [add_offset(simulate_arm(seed), "base/effort", 6.0 * (seed == 2), 5.0, 6.4) for seed in range(6)]
    )
    (warning,) = trained.warnings
    start, end = map(float, re.search(r": run2 from (\S+) to (\S+) s\. If they", warning).groups())
    assert 4.7 < start <= 5.0 and 6.4 <= end < 7.2
    assert (
        trained.measure_alarm_fraction(add_offset(simulate_arm(2), "base/effort", 6.0, 5.0, 6.4), 5.2, 6.4)
        == 1
    )
    assert trained.measure_alarm_fraction(add_offset(simulate_arm(9), "base/effort", 1.0), 5.2, 7) > 0.9
    assert trained.measure_alarm_fraction(simulate_arm(9)) == 0


def test_small_sustained_fault_in_training_is_an_outlier():
    faulty = add_offset(simulate_arm(2), "base/effort", 0.6, 5.0, 6.4)
    trained = train_detector([faulty if seed == 2 else simulate_arm(seed) for seed in range(6)])
    assert "run2 from" in trained.warnings[0] and trained.measure_alarm_fraction(faulty, 5.4, 6.4) == 1


def test_fault_in_one_of_two_recordings_is_an_outlier():
    faulty = add_offset(simulate_arm(1, 30.0, pace=1), "base/effort", 6.0, 5.0, 6.4)
    trained = train_detector([simulate_arm(0, 30.0, pace=1), faulty])
    assert "run1 from" in trained.warnings[0] and trained.measure_alarm_fraction(faulty, 5.2, 6.4) == 1
    assert (
        trained.measure_alarm_fraction(add_offset(simulate_arm(9, pace=1), "base/effort", -2.0), 5.3, 7) > 0.9
    )


def test_memory_is_bounded_for_ten_times_the_samples(monkeypatch):
    limits = {"SAMPLE_ROWS": 6000, "FIT_ROWS": 3000, "CALIBRATION_ROWS": 3000, "TRACE_ROWS": 4000}
    for name, limit in limits.items():  # scaled down to keep the test short
        monkeypatch.setattr(training, f"MAX_{name}", limit)
    recording, peaks = simulate_arm(0, 20.0), []
    for count in (5, 50):
        tracemalloc.start()
        train_detector([make_run(recording)] * count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.25 * peaks[0]
