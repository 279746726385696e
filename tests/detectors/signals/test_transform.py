import numpy as np
import pytest
from detectors.signals.arm import CHANNELS, simulate_arm, train_detector

from neophobe.detectors.signals.rows import Hold
from neophobe.detectors.signals.transform import Standardizer, Transform, find_periodic_channels


def simulate_angle(seed, turn, low, amplitude, jump=0.0):
    """Return the arm and an angle that follows its base joint across the wrap, by `amplitude` turns."""
    times, values = simulate_arm(seed)
    turns = low + amplitude * values[:, 0] + jump * ((times >= 5) & (times < 7))
    return times, np.column_stack((values, ((turns - low) % 1 + low) * turn))


@pytest.mark.parametrize(("amplitude", "fault_row"), [(0.3, 600), (0.7, 502)], ids=["level", "increment"])
@pytest.mark.parametrize(("turn", "low"), [(2 * np.pi, -0.5), (360, 0)])
def test_wrap_is_normal_and_an_angle_offset_is_detected(turn, low, amplitude, fault_row):
    runs = [simulate_angle(seed, turn, low, amplitude) for seed in range(5)]
    trained = train_detector(runs, [*CHANNELS, "dial_angle"])
    assert trained.measure_alarm_fraction(simulate_angle(9, turn, low, amplitude)) == 0
    rows = trained.score_rows(simulate_angle(9, turn, low, amplitude, jump=0.03))
    facts = rows.explain(fault_row).facts["channels"][0]
    assert rows.values[fault_row] > 1 and facts["name"] == "dial_angle"
    assert facts["observed"] - facts["expected"] == pytest.approx(0.03 * turn, rel=0.5)


def test_angle_near_its_wrap_may_cross_it():
    times = np.arange(100) / 100
    transform = Transform.fit(["roll"], [Hold(1)(times, np.linspace(3.0, 3.14, 100)[:, None])], 0.01)
    assert abs(Standardizer(transform, 0.01)(times[:1], np.array([[-3.14]]))[0].item()) < 3


def test_flags_spikes_and_sweeps_are_not_angles():
    random = np.random.default_rng(0)
    spike = random.normal(0, 0.01, 500) + 5.9 * (np.arange(500) == 100)
    columns = (
        np.arange(500) // 50 % 2 * 6.28,
        spike,
        np.linspace(-3.14, 3.14, 500),
        random.uniform(0, 360, 500),
    )
    assert not find_periodic_channels(list("abcd"), np.column_stack(columns))[0].any()


@pytest.mark.parametrize("level", [358.0, 179.5, 6.25])
def test_voltage_near_a_full_turn_is_not_an_angle(level):
    volts = level * (1 - 0.002 * np.random.default_rng(0).random((500, 1)))
    assert not find_periodic_channels(["dc_link"], volts)[0].any()
    volts[200:300] -= level * 0.998
    assert not find_periodic_channels(["dc_link"], volts)[0].any()


def simulate_orientation(seed, heading=0.0, flips=False, tilt=0.0):
    """Return the arm and a quaternion (w, x, y, z) whose heading and roll follow two joints."""
    times, values = simulate_arm(seed)
    yaw, roll = (heading + values[:, 0]) / 2, (0.2 * values[:, 1] + tilt * (times >= 5)) / 2
    parts = (
        np.cos(yaw) * np.cos(roll),
        np.cos(yaw) * np.sin(roll),
        np.sin(yaw) * np.sin(roll),
        np.sin(yaw) * np.cos(roll),
    )
    signs = np.where(flips & (times % 1.3 < 0.5), -1, 1)
    return times, np.column_stack((values, np.transpose(parts) * signs[:, None]))


@pytest.mark.parametrize("names", [["q.w", "q.x", "q.y", "q.z"], ["q[0]", "q[1]", "q[2]", "q[3]"]])
def test_quaternion_is_invariant_to_sign_and_heading_but_not_to_tilt(names):
    trained = train_detector([simulate_orientation(seed) for seed in range(5)], CHANNELS + names)
    transformed, normal = simulate_orientation(9, heading=2.0, flips=True), simulate_orientation(9)
    np.testing.assert_allclose(trained.compute_scores(transformed), trained.compute_scores(normal), atol=1e-4)
    assert trained.measure_alarm_fraction(transformed) == 0
    tilted = simulate_orientation(9, tilt=0.1)
    assert trained.measure_alarm_fraction(tilted, 5.2) == 1
    fact = trained.score_rows(tilted).explain(800).facts["channels"][0]
    assert fact["name"] == names[1] and fact["expected"] == pytest.approx(normal[1][800, 10], abs=0.02)


@pytest.mark.parametrize(
    ("name", "is_differenced", "is_bounded"),
    [
        ("/odom/pose/pose/position/x", True, False),
        ("/joints/left_wheel/position", True, False),
        ("battery/percentage", True, False),
        ("yaw_deg", True, False),
        ("battery/voltage", True, True),
        ("motorTemp2", True, True),
        ("/odom/twist/twist/linear/x", False, False),
        ("battery/charge_current", False, False),
        ("left_hip_yaw", False, False),
        ("yaw_current", False, False),
        ("left_wheel/i_q", False, False),
        ("tcp_position_x", False, False),
    ],
)
def test_name_selects_the_treatment_of_a_stationary_looking_channel(name, is_differenced, is_bounded):
    rows = Hold(1)(np.arange(500) / 10, np.random.default_rng(0).normal(20, 1, (500, 1)))
    transform = Transform.fit([name], [rows], 0.1)
    assert (transform.is_differenced.item(), np.isfinite(transform.bounds).all()) == (
        is_differenced,
        is_bounded,
    )


def test_periodic_motion_is_stationary_whatever_its_period():
    times = np.arange(800) / 50
    values = np.sin(2 * np.pi * times[:, None] / np.linspace(1, 10, 91))
    assert not Transform.fit(
        [f"c{i}" for i in range(91)], [Hold(91)(times, values)], 0.02
    ).is_differenced.any()


def test_velocity_with_an_amplitude_of_pi_is_not_an_angle():
    velocity = np.pi * np.sin(np.arange(500) / 20)[:, None]
    assert not find_periodic_channels(["/joint_states/elbow/velocity"], velocity)[0].any()


def test_increment_across_a_gap_is_missing():
    times = np.arange(500) / 100
    values = np.sin(3 * times)[:, None]
    is_kept = (times < 2) | (times >= 2.6)
    standardize = Standardizer(Transform.fit(["odom_x"], [Hold(1)(times, values)], 0.01), 0.01)
    columns = standardize(times[is_kept], values[is_kept])[0][:, 0]
    assert np.isnan(columns[200:204]).all() and np.isfinite(columns[204:]).all()
