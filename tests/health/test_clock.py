"""A monitor detects faulty timestamps from its caller."""

from types import SimpleNamespace

import pytest
from live import robot

import neophobe
from neophobe.health import clock as clock_module

CHANNELS = [f"{name}/{quantity}" for quantity in ("position", "velocity", "effort") for name in robot.NAMES]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clock")
    return neophobe.learn(robot.write_bag(directory / "good.mcap", 20), method="red")


@pytest.fixture(autouse=True)
def real_clock(monkeypatch):
    """A mock of the monotonic clock, which advances only when `now` is set."""
    fake = SimpleNamespace(now=0.0, monotonic=lambda: fake.now)
    monkeypatch.setattr(clock_module, "time", fake)
    return fake


def feed_seconds(monitor, start, end, clock=float, camera_clock=None, rate=robot.RATE):
    for step in range(round(start * rate), round(end * rate)):
        readings = dict(zip(CHANNELS, robot.make_joint_state(step * robot.RATE // rate).ravel(), strict=True))
        verdict = monitor.signals(readings, clock(step / rate))
        if step % (rate // robot.FPS) == 0:
            verdict = monitor.frame(robot.make_image(step), (camera_clock or clock)(step / rate))
    return verdict


def is_stuck(verdict):
    return "clock" in [event.stream for event in verdict.active]


@pytest.mark.parametrize(
    "clock",
    [
        lambda t: min(t, 1),
        lambda t: t / 60,
        lambda t: 1.8e9 + t / 1000,
        lambda t: t % 0.9,
        lambda t: 5 - t / 10,
    ],
    ids=["stopped", "in minutes", "too slow", "wraps", "runs backwards"],
)
def test_stuck_clock_raises_event(model, clock):
    verdict = feed_seconds(model.monitor(), 0, 4, clock)
    assert is_stuck(verdict) and verdict.alarms["health"] and not verdict.ready


@pytest.mark.parametrize("factor", [1e3, 1e9])
def test_clock_in_smaller_units_raises_event(model, factor):
    verdict = feed_seconds(model.monitor(), 0, 0.5, lambda t: t * factor)
    assert verdict.alarms["health"] and not verdict.ready


def test_stuck_stream_recovers_when_timestamps_advance(model):
    monitor = model.monitor()
    assert is_stuck(feed_seconds(monitor, 0, 3, camera_clock=lambda t: 0.0))
    verdict = feed_seconds(monitor, 3, 6)
    assert verdict.ready and not verdict.alarm


def test_ticks_with_constant_time_raise_event(model, real_clock):
    monitor = model.monitor()
    assert feed_seconds(monitor, 0, 1).ready
    for _ in range(12):
        real_clock.now += 0.2
        verdict = monitor.tick(1.0)
    assert is_stuck(verdict) and not verdict.ready
    assert [(event.state, event.stream) for event in monitor.finish().events] == [("end", "clock")]


def test_coarse_clock_and_fast_source_are_not_stuck(model):
    assert not is_stuck(feed_seconds(model.monitor(), 0, 2, lambda t: t // 0.1 * 0.1))
    assert not is_stuck(feed_seconds(model.monitor(), 0, 0.3, rate=4000))


def test_slow_simulation_is_not_stuck(model, real_clock):
    def advance_slowly(time):
        real_clock.now = time * 1000
        return time

    assert feed_seconds(model.monitor(), 0, 1, advance_slowly).ready
