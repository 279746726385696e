from dataclasses import replace

import numpy as np
import pytest
from detectors.signals.arm import add_offset, get_arm_detector, simulate_arm

from neophobe.detectors.signals.detector import SignalsDetector
from neophobe.errors import NeophobeError
from neophobe.persistence.serialization import Deserializer, serialize_dataclass


def simulate_payload(seed):
    return add_offset(add_offset(simulate_arm(seed), "base/effort", 2.0, 3, 9), "elbow/effort", 1.0, 3, 9)


def simulate_friction(seed):
    """Return a run with a fault that is too small for the untaught detector."""
    return add_offset(simulate_arm(seed), "wrist/effort", 0.13, 3, 9)


def test_normal_lesson_suppresses_similar_events_only():
    trained = get_arm_detector().teach(simulate_payload(9), 2.5, 10)
    assert get_arm_detector().measure_alarm_fraction(simulate_payload(10), 3.2, 9) == 1
    assert trained.compute_scores(simulate_payload(9)).max() < 1
    assert trained.measure_alarm_fraction(simulate_payload(10)) < 0.1
    assert trained.measure_alarm_fraction(simulate_arm(11)) == 0
    assert trained.measure_alarm_fraction(add_offset(simulate_arm(11), "base/effort", -2.0), 5.2, 7) == 1
    assert trained.measure_alarm_fraction(add_offset(simulate_arm(11), "wrist/effort", 0.8), 5.2, 7) == 1
    assert trained.measure_alarm_fraction(add_offset(simulate_payload(10), "wrist/effort", 2.0), 5.2, 7) > 0.5


def test_new_motion_can_be_taught_as_normal():
    def simulate_fast_arm(seed):
        times, values = simulate_arm(seed, 20.0, 70.0)
        return times * 0.7, values * np.repeat([1, 1 / 0.7, 1], 3)

    trained = get_arm_detector().teach(simulate_fast_arm(9))
    assert (
        get_arm_detector().measure_alarm_fraction(simulate_fast_arm(10)) > 0.9
        and trained.measure_alarm_fraction(simulate_fast_arm(10)) < 0.05
    )
    assert trained.measure_alarm_fraction(add_offset(simulate_arm(11), "base/effort", 3.0), 5.2, 7) > 0.9


def test_vibration_can_be_taught_as_normal():
    def simulate_vibration(seed):
        return add_offset(
            simulate_arm(seed), "wrist/effort", np.random.default_rng(seed + 1).normal(0, 0.6, 1200), 0, 12
        )

    trained = get_arm_detector().teach(simulate_vibration(9))
    assert (
        get_arm_detector().measure_alarm_fraction(simulate_vibration(10)) > 0.9
        and trained.measure_alarm_fraction(simulate_vibration(10)) == 0
    )
    assert (
        trained.measure_alarm_fraction(add_offset(simulate_vibration(10), "base/effort", 2.0), 5.2, 7) > 0.9
    )


def test_hazard_lesson_detects_and_names_a_missed_fault():
    trained = get_arm_detector().teach(simulate_friction(9), 3, 9, hazard="rubbing")
    assert get_arm_detector().measure_alarm_fraction(simulate_friction(10)) < 0.1
    assert trained.measure_alarm_fraction(simulate_friction(10), 3.5, 9) > 0.8
    assert [trained.measure_alarm_fraction(simulate_arm(seed)) for seed in range(11, 21)] == [0] * 10
    rows = trained.score_rows(simulate_friction(10))
    peak = int(rows.values.argmax())
    explanation = rows.explain(peak)
    assert rows.details[peak] == explanation.facts["hazard"] == "rubbing"
    assert explanation.text.startswith("rubbing: wrist/effort")
    assert trained.score_rows(add_offset(simulate_arm(11), "base/effort", 2.0)).details[600] == "base/effort"


def test_normal_lesson_overrides_only_the_hazard_that_it_matches():
    trained = get_arm_detector().teach(simulate_friction(9), 3, 9, hazard="rubbing")
    assert trained.teach(simulate_payload(9)).measure_alarm_fraction(simulate_friction(10), 3.5, 9) > 0.8
    assert trained.teach(simulate_friction(9)).measure_alarm_fraction(simulate_friction(10)) == 0


def test_unteachable_interval_is_rejected():
    with pytest.raises(NeophobeError, match="like those of the normal runs"):
        get_arm_detector().teach(simulate_arm(9), hazard="nothing")
    times, values = simulate_arm(9)
    with pytest.raises(NeophobeError, match="no sample"):
        get_arm_detector().teach((times, values * np.nan))


def test_lessons_are_serialized_undone_exactly_and_independent_of_blocks():
    first = get_arm_detector().teach(simulate_friction(9), 3, 9, hazard="rubbing")
    second = first.teach(simulate_payload(9)).teach(simulate_arm(12))
    restored = replace(second, detector=Deserializer()(SignalsDetector, serialize_dataclass(second.detector)))
    recording = add_offset(simulate_payload(10), "wrist/effort", 0.13, 0, 2.5)
    np.testing.assert_allclose(
        restored.compute_scores(recording, range(1, 1200, 7)),
        second.compute_scores(recording),
        atol=1e-5,
        rtol=1e-5,
    )
    undone = replace(second, detector=restored.detector.untaught().untaught())
    np.testing.assert_array_equal(undone.compute_scores(recording), first.compute_scores(recording))


def test_short_impact_is_suppressed_from_its_onset_after_the_warm_up():
    knock = add_offset(simulate_arm(9), "base/effort", 4.0, 5.0, 5.15)
    assert get_arm_detector().measure_alarm_fraction(knock) > 0
    assert (
        get_arm_detector()
        .teach(knock, 5.0 - get_arm_detector().detector.warm_up_s, 6.0)
        .compute_scores(knock)
        .max()
        < 1
    )
