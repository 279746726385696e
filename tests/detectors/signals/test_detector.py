import json
import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from detectors.signals.arm import CHANNELS, add_offset, get_arm_detector, simulate_arm, train_detector
from hypothesis import given, settings
from hypothesis import strategies as st

from neophobe.detectors.signals.detector import SignalsDetector
from neophobe.persistence.serialization import Deserializer, serialize_dataclass


def simulate_irregular_arm(seed):
    """Return a run with jitter, a gap, a slow channel, one that starts late, and a fault."""
    random = np.random.default_rng(seed)
    times, values = add_offset(simulate_arm(seed, 4.0), "elbow/effort", 50.0, 1.0, 1.5)
    values[np.arange(400) % 3 > 0, 8] = values[:120, 2] = np.nan
    return times + random.uniform(0, 0.009, 400) + 60 * (times > 2.5), values


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 1000), st.lists(st.integers(0, 400), max_size=12))
def test_scores_are_independent_of_block_boundaries(seed, cuts):
    trained, recording = get_arm_detector(), simulate_irregular_arm(seed)
    np.testing.assert_allclose(
        trained.compute_scores(recording, sorted(cuts)),
        trained.compute_scores(recording),
        atol=1e-5,
        rtol=1e-5,
    )


def test_restored_detector_scores_single_rows_on_a_shifted_clock():
    trained, (times, values) = get_arm_detector(), simulate_irregular_arm(1)
    restored = replace(
        trained, detector=Deserializer()(SignalsDetector, serialize_dataclass(trained.detector))
    )
    singly = restored.compute_scores((times + 86_400.37, values), range(1, 400))
    np.testing.assert_allclose(singly, trained.compute_scores((times, values)), atol=1e-4, rtol=1e-5)
    assert pickle.loads(pickle.dumps(restored.detector)).takes


def test_score_is_independent_of_elapsed_time():
    times, values = simulate_arm(9, 150.0)
    late = get_arm_detector().compute_scores((times[-500:], values[-500:]))
    np.testing.assert_allclose(
        late[150:], get_arm_detector().compute_scores((times, values))[-350:], atol=1e-5, rtol=1e-5
    )


def test_normal_runs_raise_no_alarm_from_their_first_row():
    assert [get_arm_detector().measure_alarm_fraction(simulate_arm(seed)) for seed in range(10, 30)] == [
        0
    ] * 20


@pytest.mark.parametrize(("name", "offset"), list(zip(CHANNELS, np.repeat([0.1, -0.3, 0.8], 3), strict=True)))
def test_offset_is_detected_attributed_and_outside_its_band(name, offset):
    trained, faulty = get_arm_detector(), add_offset(simulate_arm(9), name, offset)
    assert (
        trained.measure_alarm_fraction(faulty, 5.25, 7) == 1
        and trained.measure_alarm_fraction(faulty, 8.3) == 0
    )
    rows = trained.score_rows(faulty)
    assert rows.details[520:700].count(name) > 0.6 * 180
    explanation = rows.explain(rows.details.index(name, 600))
    first = json.loads(json.dumps(explanation.facts, allow_nan=False))["channels"][0]
    assert first["name"] == name and first["observed"] - first["expected"] == pytest.approx(offset, rel=0.5)
    assert (
        explanation.text.startswith(f"{name} is ")
        and ("above" if offset > 0 else "below") in explanation.text
    )
    assert np.linalg.norm(explanation.signature) == pytest.approx(1)
    bands = rows.bands()
    outside = (bands.observed < bands.low) | (bands.observed > bands.high)
    assert outside[520:700, CHANNELS.index(name)].mean() > 0.9 and outside[:500].mean() < 0.02


def test_small_offset_is_detected_and_its_alarm_ends():
    slight = add_offset(simulate_arm(9), "wrist/effort", 0.23, 3, 9)
    assert (
        get_arm_detector().measure_alarm_fraction(slight, 4, 9) > 0.8
        and get_arm_detector().measure_alarm_fraction(slight, 9.8) == 0
    )


def test_single_extreme_sample_raises_the_alarm_immediately():
    assert (
        get_arm_detector().measure_alarm_fraction(
            add_offset(simulate_arm(9), "wrist/effort", 10.0, 4.995, 5.005), 4.995, 5.005
        )
        == 1
    )


def test_vibration_is_detected():
    recording = simulate_arm(9)
    shaking = add_offset(recording, "wrist/effort", 0.4 * np.sin(150 * recording[0]))
    assert get_arm_detector().measure_alarm_fraction(shaking, 5.8, 7) > 0.95
    assert get_arm_detector().score_rows(shaking).details[650] == "wrist/effort"


@pytest.mark.parametrize("channel", [0, 4, 8])
def test_sensor_stuck_during_motion_is_detected(channel):
    times, values = simulate_arm(9)
    values[500:, channel] = values[500, channel]
    assert get_arm_detector().measure_alarm_fraction((times, values), 5.5) > 0.8


@pytest.mark.parametrize("absent", [[0], [4], [6, 7, 8], [0, 1, 2, 3, 4, 5]])
def test_missing_channels_raise_no_alarm(absent):
    for start, end in ((0, 1200), (300, 1200), (300, 700)):
        times, values = simulate_arm(9)
        values[start:end, absent] = np.nan
        assert get_arm_detector().measure_alarm_fraction((times, values)) == 0


def test_fault_is_detected_while_another_channel_is_missing():
    times, values = add_offset(simulate_arm(9), "base/effort", 2.0)
    values[:, 1] = np.nan
    assert get_arm_detector().measure_alarm_fraction((times, values), 5.2, 7) == 1
    assert get_arm_detector().score_rows((times, values)).details[600] == "base/effort"


def test_gap_produces_no_rows_and_no_alarm():
    times, values = simulate_arm(9)
    kept = (times < 4) | (times > 5.3)
    assert get_arm_detector().score_rows((times[kept], values[kept])).times.tolist() == times[kept].tolist()
    assert get_arm_detector().measure_alarm_fraction((times[kept], values[kept])) == 0


def test_another_rate_or_lost_samples_raise_no_alarm():
    assert [
        get_arm_detector().measure_alarm_fraction(simulate_arm(9, rate=rate)) for rate in (50, 125, 1000)
    ] == [0, 0, 0]
    times, values = simulate_arm(9)
    kept = np.random.default_rng(0).random(len(times)) > 0.1
    assert get_arm_detector().measure_alarm_fraction((times[kept], values[kept])) == 0


@pytest.mark.parametrize("stall", [0.03, 0.05, 0.07, 0.09])
def test_stalls_and_bursts_neither_raise_nor_mask_an_alarm(stall):
    def add_stalls(recording):
        times, values = recording
        return np.where(times % 0.5 < stall, times - 0.99 * (times % 0.5) + stall, times), values

    trained = get_50_hz_detector()
    assert trained.measure_alarm_fraction(add_stalls(simulate_arm(9, rate=50))) == 0
    assert (
        trained.measure_alarm_fraction(
            add_stalls(add_offset(simulate_arm(9, rate=50), "base/effort", 2.0)), 5.3, 7
        )
        == 1
    )


@cache
def get_50_hz_detector():
    return train_detector([simulate_arm(seed, rate=50) for seed in range(6)])


def simulate_two_rates(seed):
    times, values = simulate_arm(seed)
    values[np.arange(len(times)) % 10 != seed % 10, 6:] = np.nan
    return times, values


def test_streams_at_two_rates_are_scored_together_and_alone():
    trained = train_detector([simulate_two_rates(seed) for seed in range(6)])
    assert trained.measure_alarm_fraction(simulate_two_rates(9)) == 0
    assert trained.measure_alarm_fraction(add_offset(simulate_two_rates(9), "base/effort", 4.0), 5.3, 7) > 0.9
    times, values = simulate_two_rates(9)
    values[400:, 6:] = np.nan
    assert trained.measure_alarm_fraction((times, values), 5.5) == 0
    times, values = add_offset(simulate_two_rates(9), "base/effort", 20.0, 9, 11)
    values[400:, :6] = np.nan
    slow = times[(read := ~np.isnan(values).all(axis=1))], values[read]
    assert (
        trained.measure_alarm_fraction(slow, 0, 9) == 0
        and trained.measure_alarm_fraction(slow, 9.3, 11) > 0.9
    )


def test_extreme_value_has_no_lasting_effect():
    extreme = add_offset(simulate_arm(9), "base/velocity", 1e300, 5.0, 5.2)
    assert get_arm_detector().measure_alarm_fraction(extreme, 5.1, 5.2) == 1
    np.testing.assert_allclose(
        get_arm_detector().compute_scores(extreme)[700:],
        get_arm_detector().compute_scores(simulate_arm(9))[700:],
        atol=1e-5,
        rtol=1e-5,
    )
