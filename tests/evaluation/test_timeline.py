import numpy as np
import pytest

from neophobe.evaluation.timeline import DetectionStatistics, Timeline
from neophobe.recordings.labels import Label


def measure(alarm_intervals, labels):
    """Return the metrics of 20 s at 10 Hz that are in alarm during `alarm_intervals`."""
    times = np.arange(200) / 10
    alarms = np.any([(times > start - 0.01) & (times < end - 0.01) for start, end in alarm_intervals], axis=0)
    statistics = DetectionStatistics()
    statistics.add(
        Timeline(times, np.where(alarms, 2.0, 0.5), alarms), [Label("run", *row) for row in labels]
    )
    return statistics.compute_metrics()


def test_caught_event_gets_no_point_adjustment():
    metrics = measure([(11, 12)], [(0, 10, "normal"), (10, 20, "jam")])
    assert (metrics["caught"], metrics["events"], metrics["median_delay"]) == (1, 1, pytest.approx(1))
    assert metrics["f1"] == pytest.approx(2 / 11)
    assert metrics["auroc"] == pytest.approx(0.55)


def test_brief_alarm_catches_a_short_event_but_not_a_long_event():
    metrics = measure([(6, 6.2), (15.1, 15.2)], [(0, 5, "normal"), (5, 10, "long"), (15, 15.2, "short")])
    assert {label: entry["caught"] for label, entry in metrics["by_label"].items()} == {"long": 0, "short": 1}


def test_false_alarms_exclude_unsure_time_and_the_second_after_a_fault():
    labels = [(0, 5, "normal"), (5, 8, "jam"), (8, 15, "normal"), (15, 20, "unsure")]
    metrics = measure([(1, 2), (6, 8.9), (12, 12.1), (16, 18)], labels)
    assert (metrics["false_alarms"], metrics["normal_seconds"]) == (2, pytest.approx(11))
    assert metrics["false_alarms_per_hour"] == pytest.approx(2 / 11 * 3600)
    assert metrics["normal_share_in_alarm"] == pytest.approx(0.1)


def test_timeline_holds_the_latest_row_and_never_looks_ahead():
    slow = Timeline(np.array([1.0, 3.0]), np.array([0.2, 5.0]), np.array([False, True]))
    fast = Timeline(np.array([2.0]), np.array([0.7]), np.array([False]))
    steps = Timeline.merge([slow, fast]).slice(0.5, 3.25)
    assert steps.scores.tolist() == [0, 0.2, 0.7, 5]
    assert steps.durations.tolist() == [0.5, 1, 1, 0.25]
    assert slow.slice(3.5, 4).scores.tolist() == [5]
