"""Faults that a caller reports, blind detectors and skipped frames, through `Monitor`."""

import pytest
from live import robot
from live.robot import CAMERA

import neophobe
from neophobe.data import Frame


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return neophobe.learn(robot.write_bag(tmp_path_factory.mktemp("health") / "good.mcap", 20), method="red")


def feed_seconds(monitor, start, end, on_frame=None):
    for step in range(start * 100, end * 100):
        verdict = monitor.signals(robot.make_joint_state(step).ravel(), step / 100)
        if step % 10 == 0:
            (on_frame or monitor.frame)(robot.make_image(step), step / 100)
    return verdict


def list_transitions(*verdicts):
    return [(event.state, event.stream) for verdict in verdicts for event in verdict.events]


def test_reported_fault_is_one_event_until_every_key_is_cleared(model):
    monitor = model.monitor()
    assert not feed_seconds(monitor, 0, 1).to_fail_safe().alarm
    reports = [monitor.report_fault("source", "disconnected", "down", 1.0, key=key) for key in "ab"]
    assert list_transitions(*reports) == [("start", "source")]
    assert reports[-1].explain("health") == "down" and not reports[-1].ready
    assert all(reports[-1].to_fail_safe().alarms.values())
    assert monitor.clear_fault("source", 1.1, key="a").state == "alarm"
    cleared = monitor.clear_fault("source", 1.2, key="b")
    assert [(event.start, event.end) for event in cleared.events] == [(1.0, 1.2)]
    assert cleared.state == "normal"


def test_held_fault_expires_after_its_last_report_even_while_paused(model):
    monitor = model.monitor()
    monitor.report_fault("watch", "overloaded", "slow", 0.0, hold_s=5)
    assert not monitor.pause().to_fail_safe().alarm
    monitor.report_fault("watch", "overloaded", "slow", 3.0, hold_s=5)
    assert not monitor.tick(7.0).events
    assert list_transitions(monitor.tick(8.0)) == [("end", "watch")]


def test_reported_fault_survives_reload_and_ends_at_finish(model):
    monitor = model.monitor()
    monitor.report_fault("source", "disconnected", "down", 0.0)
    assert monitor.reload(model).alarms["health"]
    feed_seconds(monitor, 0, 1)
    assert [(event.stream, event.end) for event in monitor.finish().events] == [("source", 0.99)]


def test_fail_safe_alarms_only_for_detector_of_failing_stream(model):
    monitor = model.monitor()
    feed_seconds(monitor, 0, 1)
    verdict = feed_seconds(monitor, 1, 3, on_frame=lambda rgb, time: None)
    assert verdict.alarms == {"hazard": False, "signals": False, "health": True}
    assert verdict.to_fail_safe().alarms == {"hazard": True, "signals": False, "health": True}
    assert all(verdict.to_fail_safe(stalled=True).alarms.values())


@pytest.mark.parametrize("outage", [(0, 0), (2.05, 2.65)])
def test_skipped_frames_are_no_gap_but_missing_frames_are(model, outage):
    def downsample(rgb, time):
        if outage[0] < time < outage[1]:
            return
        if round(time * 10) % 7 == 0:
            monitor.frame(rgb, time)
        else:
            monitor.arrivals.add(CAMERA, time)
            monitor.arrivals.add_skipped(Frame.from_rgb(CAMERA, time, rgb))

    monitor = model.monitor(fps=1)
    feed_seconds(monitor, 0, 4, downsample)
    monitor.finish()
    gaps = [(gap.stream, gap.start, gap.end) for gap in monitor.coverage.get_entries()]
    assert gaps == ([(CAMERA, 2.0, 2.7)] if outage[1] else [])


def test_skipped_frames_do_not_mask_a_camera_that_is_never_scored(model):
    def skip_frame(rgb, time):
        monitor.arrivals.add_skipped(Frame.from_rgb(CAMERA, time, rgb))

    monitor = model.monitor()
    feed_seconds(monitor, 0, 1)
    assert [event.stream for event in feed_seconds(monitor, 1, 3, skip_frame).active] == [CAMERA]
