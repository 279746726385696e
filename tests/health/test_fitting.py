"""A minority of flawed training runs raises no health limit."""

import json

import numpy as np
import pytest
from joints import EFFORT, VOLTS, run_command, save_joint_model
from live.robot import make_image
from synthetic import simulate_motion, write_images, write_table

import neophobe


def learn_tables(directory, runs):
    return neophobe.learn([write_table(directory / f"run{n}.csv", *run) for n, run in enumerate(runs)])


def get_health_event_starts(model, directory, times, values):
    events = model.check(write_table(directory / "today.csv", times, values)).events
    return [event.start for event in events if event.detector == "health"]


def simulate_dead_sensor():
    times, values = simulate_motion(9)
    values[times >= 5, EFFORT] = np.nan
    return times, values


def simulate_pause(seed, seconds):
    times, values = simulate_motion(seed)
    return times + seconds * (times >= 6), values


@pytest.mark.parametrize(("flawed", "runs"), [(1, 5), (2, 5), (1, 2), (5, 5)])
def test_recorder_pause_does_not_raise_sensor_timeout(tmp_path, flawed, runs):
    model = learn_tables(tmp_path, [simulate_pause(seed, 60 * (seed < flawed)) for seed in range(runs)])
    (start,) = get_health_event_starts(model, tmp_path, *simulate_dead_sensor())
    assert 6 <= start <= 6.5
    recurs = flawed == runs
    assert any("silent in run0 (60.0 s)" in warning for warning in model.origin.warnings) != recurs
    assert bool(get_health_event_starts(model, tmp_path, *simulate_pause(9, 60))) != recurs
    assert not model.check(tmp_path / "today.csv").normal


@pytest.mark.parametrize("value", [np.nan, 24.0])
@pytest.mark.parametrize(("flawed", "is_normal"), [(1, False), (2, False), (3, True)])
def test_sensor_pause_is_normal_only_if_recurring(tmp_path, value, flawed, is_normal):
    def simulate_dropout(seed, seconds):
        times, values = simulate_motion(seed)
        values[(times >= 4) & (times < 4 + seconds), VOLTS] = value
        return times, values

    model = learn_tables(tmp_path, [simulate_dropout(seed, 2 * (seed < flawed)) for seed in range(5)])
    assert bool(get_health_event_starts(model, tmp_path, *simulate_dropout(9, 2))) != is_normal
    assert any(warning.startswith("volts") for warning in model.origin.warnings) != is_normal


def test_one_slow_run_does_not_lower_learned_rate(tmp_path):
    model = learn_tables(tmp_path, [simulate_motion(seed, 30, rate=50 if seed else 5) for seed in range(4)])
    assert get_health_event_starts(
        model, tmp_path, *simulate_motion(9, rate=5)
    ) and not get_health_event_starts(model, tmp_path, *simulate_motion(9, rate=30))


def test_slow_stationary_process_is_monitored(tmp_path):
    def simulate_plant(seed):
        return np.arange(200.0) + 1.8e9, np.random.default_rng(seed).normal(5, 0.1, (200, 4))

    model, (times, values) = learn_tables(tmp_path, map(simulate_plant, range(3))), simulate_plant(9)
    values[50] = values[49]  # a single repeated sample is no fault
    values[100:, EFFORT] = np.nan
    assert get_health_event_starts(model, tmp_path, times, values) == [pytest.approx(102, abs=1)]


def test_break_between_images_does_not_raise_camera_timeout(tmp_path):
    write_images(tmp_path, map(make_image, range(12)), "1800000000.{:02d}0.png")
    write_images(tmp_path, map(make_image, range(12, 24)), "1800003600.{:02d}0.png")
    monitor = neophobe.learn(tmp_path, method="red").monitor()
    monitor.frame(make_image(0), 0.0)
    assert monitor.tick(3.0).alarms["health"]


def test_inspect_shows_limits_per_stream(tmp_path):
    (limits,) = json.loads(run_command("inspect", model := save_joint_model(tmp_path), "--json").stdout)[0][
        "health"
    ]
    assert (limits["stream"], limits["silent_seconds"], limits["frozen_seconds"]) == ("table", 1, 1)
    assert limits["least_rate"] == pytest.approx(22.5, abs=0.1)
    assert "table 1.0 s 1.0 s 22.5 Hz" in " ".join(run_command("inspect", model).stdout.split())
