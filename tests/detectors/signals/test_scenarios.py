"""Faults that the default detector must find, and harmless variation that it must accept."""

import numpy as np
import pytest
from detectors.signals.arm import CHANNELS, add_offset, get_arm_detector, simulate_arm, train_detector

pytestmark = pytest.mark.extended


def simulate_with_channel(seed, compute_values, noise=0.0, seconds=16.0, rate=50.0):
    """Return the arm and a last channel of `compute_values(times, values)` plus Gaussian `noise`."""
    times, values = simulate_arm(seed, seconds, rate, pace=1)
    channel = compute_values(times, values) + np.random.default_rng(seed + 50).normal(0, noise, len(times))
    return times, np.column_stack((values, channel))


@pytest.mark.parametrize(
    ("name", "levels", "fault_level"),
    [("tank_pressure", (4, 5, 6, 7, 8), 0), ("motor_temperature", (25, 35, 45, 55, 65), 120)],
)
def test_level_far_outside_the_learned_range_is_detected(name, levels, fault_level):
    def simulate(seed, level):
        return simulate_with_channel(seed, lambda *_: level, 0.03)

    trained = train_detector([simulate(*pair) for pair in enumerate(levels)], [*CHANNELS, name])
    assert trained.measure_alarm_fraction(simulate(9, levels[2])) == 0
    assert trained.measure_alarm_fraction(simulate(9, fault_level), 1) == 1
    assert trained.measure_alarm_fraction(add_offset(simulate(9, levels[2]), "base/effort", 1), 5.3, 7) == 1


@pytest.mark.parametrize("startup_s", [0.5, 3])
def test_zero_at_startup_does_not_mask_an_outage(startup_s):
    def simulate(seed, outage_s=np.inf):
        times, values = simulate_with_channel(seed, lambda *_: 24, 0.05)
        values[(times < startup_s) | (times >= outage_s), -1] = 0
        return times, values

    trained = train_detector(list(map(simulate, range(5))), [*CHANNELS, "supply_voltage"])
    assert trained.measure_alarm_fraction(simulate(9), startup_s + 1) == 0
    assert trained.measure_alarm_fraction(simulate(9, outage_s=10), 10, 10.5) > 0


@pytest.mark.parametrize(
    ("name", "slope", "jump"), [("battery/percentage", -0.01, -75), ("energy", 0.06, 5), ("odom_x", 0.5, 5)]
)
def test_cumulative_channel_is_normal_at_any_level_and_its_jump_is_detected(name, slope, jump):
    def simulate(seed, level, jump=0.0):
        return simulate_with_channel(seed, lambda times, _: level + slope * times + jump * (times >= 8))

    trained = train_detector([simulate(seed, 60 + 8 * seed) for seed in range(5)], [*CHANNELS, name])
    assert trained.measure_alarm_fraction(simulate(9, 500)) == 0
    assert trained.measure_alarm_fraction(simulate(9, 80, jump), 8.1, 8.3) == 1
    assert trained.measure_alarm_fraction(simulate(9, 80, jump), 9.5) == 0


def test_overheating_is_detected_and_attributed():
    def simulate(seed, slope=0.0):
        def compute_temperature(times, _):
            return 25 + seed / 3 + 30 * (1 - np.exp(-times / 50)) + slope * (times - 30).clip(0)

        return simulate_with_channel(seed, compute_temperature, 0.05, 120, 20)

    trained = train_detector(list(map(simulate, range(5))), [*CHANNELS, "motor_temperature"])
    assert trained.measure_alarm_fraction(simulate(7)) == 0
    assert trained.measure_alarm_fraction(simulate(7, slope=0.5), 100) == 1
    assert trained.score_rows(simulate(7, slope=0.5)).details[-1] == "motor_temperature"


def simulate_vibration(seed, frequency_hz=60):
    """Return 4 s at 2 kHz of a 60 Hz tone that changes to `frequency_hz` after 2 s."""
    times = np.arange(8000) / 2000
    tone = np.sin(2 * np.pi * np.where(times < 2, 60, frequency_hz) * times + seed)
    return times, (tone + np.random.default_rng(seed).normal(0, 0.1, len(times)))[:, None]


def test_vibration_and_impacts_between_rows_are_detected():
    trained = train_detector(list(map(simulate_vibration, range(4))), ["acceleration"])
    assert trained.measure_alarm_fraction(simulate_vibration(9)) == 0
    assert trained.measure_alarm_fraction(simulate_vibration(9, 310), 2.5) == 1  # aliases to 60 Hz
    for start in range(4000, 4008):
        times, values = simulate_vibration(9)
        values[start : start + 2, 0] += [50, -50]
        assert trained.measure_alarm_fraction((times, values), 2, 2.3) > 0


def test_offset_is_detected_among_110_unrelated_channels():
    def simulate(seed):
        times, values = simulate_arm(seed, 16, 50)
        return times, np.hstack((values, np.random.default_rng(seed + 99).normal(size=(800, 110))))

    trained = train_detector(list(map(simulate, range(4))), [*CHANNELS, *(f"aux{i}/a" for i in range(110))])
    assert trained.measure_alarm_fraction(simulate(9)) == 0
    assert trained.measure_alarm_fraction(add_offset(simulate(9), "elbow/effort", 3), 5.3, 7) == 1


def test_mode_in_four_of_ten_runs_is_normal():
    def simulate(seed, has_payload):
        run = simulate_with_channel(seed, lambda times, _: has_payload * ((times >= 5) & (times < 10)))
        return add_offset(run, "elbow/effort", 3 * has_payload, 5, 10)

    trained = train_detector([simulate(seed, seed < 4) for seed in range(10)], [*CHANNELS, "carrying"])
    assert trained.measure_alarm_fraction(simulate(20, True)) == 0 and not trained.warnings


def test_sampling_phase_at_10_hz_is_normal():
    trained = train_detector([simulate_arm(seed, 120, 10, pace=np.pi / 3) for seed in range(5)])
    assert trained.measure_alarm_fraction(simulate_arm(11, 120, 10, pace=np.pi / 3)) < 0.01


def test_many_lost_rows_or_cells_raise_no_alarm():
    (times, values), random = simulate_arm(9), np.random.default_rng(0)
    is_kept, is_empty = random.random(len(times)) > 0.4, random.random(values.shape) < 0.1
    assert get_arm_detector().measure_alarm_fraction((times[is_kept], values[is_kept])) == 0
    assert get_arm_detector().measure_alarm_fraction((times, np.where(is_empty, np.nan, values))) == 0


def test_alarm_ends_after_contact_on_a_stationary_arm():
    def simulate(seed, deflection=0.0):
        random, times = np.random.default_rng(seed), np.arange(1500) / 100
        contact = deflection * np.sin(np.pi / 2 * np.clip(times - 5, 0, 2))[:, None]
        positions = 0.5 * (seed % 4) + 0.3 * np.arange(3) + contact + random.normal(0, 1e-5, (1500, 3))
        efforts = 8 * np.cos(positions) + 200 * contact + random.normal(0, 0.05, (1500, 3))
        return times, np.hstack((positions, efforts))

    trained = train_detector(list(map(simulate, range(12))), CHANNELS[:3] + CHANNELS[6:])
    assert trained.measure_alarm_fraction(simulate(21, 0.05), 5.5, 6.5) == 1
    assert trained.measure_alarm_fraction(simulate(21, 0.05), 9) == 0
