from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import chi2

from neophobe.alarms.calibration import Calibration, compute_poisson_upper_bound, parse_false_alarm_rate
from neophobe.alarms.debounce import Debouncer
from neophobe.detectors.protocol import Learned, Policy, Trace
from neophobe.errors import NeophobeError

POLICY = Policy(rise=0.15, fall=0.4)


def simulate_trace(hours, seed):
    """Return heavy-tailed scores at 10 Hz, each held for half a second."""
    scores = np.random.default_rng(seed).lognormal(0, 0.5, round(hours * 7200)).repeat(5)
    return Trace("run", np.arange(len(scores)) / 10, scores)


def calibrate(hours):
    return Calibration.from_learned(Learned(SimpleNamespace(policy=POLICY), [simulate_trace(hours, 0)]))


def measure_event_rate(threshold):
    test_trace = simulate_trace(20, 1)
    return (
        np.count_nonzero(
            np.diff(Debouncer(POLICY).feed(test_trace.times, test_trace.scores / threshold) * 1) > 0
        )
        / 20
    )


@pytest.mark.parametrize(
    ("text", "rate"), [("1/h", 1), ("2 / day", 1 / 12), ("1/8h", 0.125), (0.5, 0.5), ("1/min", 60)]
)
def test_rate_is_parsed_as_alarms_per_hour(text, rate):
    assert parse_false_alarm_rate(text) == pytest.approx(rate)


@pytest.mark.parametrize("text", ["0/h", "-1/h", "1/0h", "often", "nan", ""])
def test_invalid_rate_is_rejected(text):
    with pytest.raises(NeophobeError, match="1/h"):
        parse_false_alarm_rate(text)


@pytest.mark.parametrize("events", [0, 1, 5, 100])
def test_upper_bound_matches_exact_poisson_bound(events):
    assert compute_poisson_upper_bound(events) == pytest.approx(chi2.ppf(0.95, 2 * events + 2) / 2, rel=0.01)


@pytest.mark.parametrize("hours", [0.02, 0.5, 4])
def test_stricter_budget_never_lowers_threshold(hours):
    thresholds = list(map(calibrate(hours).compute_threshold, np.geomspace(1000, 0.001, 40)))
    assert thresholds == sorted(thresholds)
    assert thresholds[-1] > thresholds[0]


def test_long_calibration_meets_budget_on_test_data():
    calibration = calibrate(8)
    threshold = calibration.compute_threshold(2.0)
    assert 0.2 < measure_event_rate(threshold) <= calibration.compute_false_alarm_bound(threshold) <= 2.0


def test_min_step_widens_thin_tail_only_for_strict_budgets():
    scores = np.random.default_rng(0).normal(1, 0.01, 600)
    held_out = [Trace("run", np.arange(600) / 10, scores)]
    default, widened = (
        Calibration.from_learned(
            Learned(SimpleNamespace(policy=replace(POLICY, margin=0.25)), held_out, min_step_fraction=step)
        )
        for step in (0.0, 0.4)
    )
    assert default.compute_threshold(1) < 1.01 * default.q99
    assert widened.compute_threshold(1) == pytest.approx(1.1 * widened.q99)
    assert widened.compute_threshold(100) == default.compute_threshold(100)


def test_short_calibration_gives_loose_bound():
    calibration = calibrate(0.1)
    threshold = calibration.compute_threshold(1.0)
    assert 1.0 < measure_event_rate(threshold) <= calibration.compute_false_alarm_bound(threshold)


def simulate_bursts(run, count, rows=5):
    """Return six minutes of scores near 1, with `count` bursts of 5."""
    scores = np.random.default_rng(run).uniform(0.9, 1, 3600)
    for burst in range(count):
        scores[100 * (burst + 1) :][:rows] = 5
    return Trace(f"run{run}", np.arange(3600) / 10, scores)


@pytest.mark.parametrize(
    ("burst_counts", "alarms"), [((2, 0, 0, 0), True), ((7, 0, 0, 0), False), ((1, 1, 1, 0), False)]
)
def test_short_calibration_tolerates_few_events_unless_they_recur(burst_counts, alarms):
    traces = [simulate_bursts(run, count) for run, count in enumerate(burst_counts)]
    assert (
        Calibration.from_learned(Learned(SimpleNamespace(policy=POLICY), traces)).compute_threshold(1.0) < 5
    ) == alarms


def test_held_out_spikes_are_counted_under_the_real_policy():
    detector = SimpleNamespace(policy=Policy(rise=0.15, fall=0.4, spike_level=1.5))
    traces = [simulate_bursts(0, 3, rows=1)]
    calibration = Calibration.from_learned(Learned(detector, traces, max_validation_events=2))
    threshold = calibration.compute_threshold(1.0)
    assert threshold == pytest.approx(5 / 1.5, rel=0.05) and calibration.count_events(threshold) == 0
    assert calibration.compute_threshold(100.0) < 1.1  # three in six minutes fit that budget
    assert calibration.compute_false_alarm_bound(1.1, 100.0) > 30
