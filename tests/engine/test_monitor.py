import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from joints import get_joint_model
from live import robot
from live.robot import CAMERA, JOINTS
from synthetic import simulate_motion

import neophobe
from neophobe import Monitor, NeophobeError
from neophobe.engine.pipeline import Pipeline
from neophobe.recordings import open_recording

CHANNELS = [f"{name}/{what}" for what in ("position", "velocity", "effort") for name in robot.NAMES]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("monitor")
    return neophobe.load(
        robot.learn(robot.write_bag(directory / "good.mcap", 20), directory / "robot.neophobe")
    )


def make_sample(step, effort_fault=False):
    return dict(zip(CHANNELS, robot.make_joint_state(step, effort_fault).ravel(), strict=True))


def feed_seconds(
    monitor, start, end, clock=0.0, red=False, effort_fault=False, camera_gap=False, joint_gap=False
):
    """Feed the simulated robot's data from `start` to `end` seconds, and return the verdicts."""
    verdicts = []
    for step in range(round(start * robot.RATE), round(end * robot.RATE)):
        time = clock + step / robot.RATE
        verdicts.append(
            monitor.tick(time) if joint_gap else monitor.signals(make_sample(step, effort_fault), time)
        )
        if step % 10 == 0 and not camera_gap:
            verdicts.append(monitor.frame(robot.make_image(step, red), time))
    return verdicts


def list_transitions(verdicts):
    return [(event.state, event.detector) for verdict in verdicts for event in verdict.events]


@pytest.mark.parametrize("clock", [0.0, 1.8e9])
def test_incremental_feeding_matches_check(model, tmp_path, clock):
    faults = {"red": (1, 2), "effort_fault": (3, 3.5), "camera_gap": (5, 7), "joint_gap": (8, 10)}
    expected = model.check(robot.write_bag(tmp_path / "run.mcap", 11, **faults))
    monitor, verdicts = model.monitor(), []
    for start in np.arange(0, 11, 0.5):
        now = {name: span[0] <= start < span[1] for name, span in faults.items()}
        verdicts += feed_seconds(monitor, start, start + 0.5, clock, **now)
    verdicts.append(monitor.finish())
    for name in ("hazard", "signals", "health"):
        rows = [rows for verdict in verdicts for rows in verdict.rows if rows.detector == name]
        table = expected.scores.filter(detector=name)
        assert np.concatenate([r.scores.values for r in rows]) == pytest.approx(table["score"], abs=1e-3)
        assert np.concatenate([r.alarms for r in rows]).tolist() == table["alarm"].to_list()
    events = sorted((e for v in verdicts for e in v.events if e.end is not None), key=lambda e: e.start)
    assert len(events) >= 4
    for event, other in zip(events, expected.events, strict=True):
        assert (event.detector, event.stream) == (other.detector, other.stream)
        assert (event.start - clock, event.end - clock) == pytest.approx((other.start, other.end), abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_one_timestamp_may_span_several_calls(model, seed):
    joined, split, random = model.monitor(), model.monitor(), np.random.default_rng(seed)
    for step in range(100):
        values = make_sample(step)
        expected = joined.signals(values, step / 100)
        for part in np.array_split(random.permutation(CHANNELS), random.integers(2, 7)):
            verdict = split.signals({name: values[name] for name in part}, step / 100)
        if step > 80:  # the first timestamp was scored in part
            assert verdict.scores == pytest.approx(expected.scores, abs=0.05)


def test_ready_once_every_stream_is_scored(model):
    monitor = model.monitor()
    assert not monitor.tick(0).ready and not monitor.signals(make_sample(0), 0).ready
    verdict = monitor.frame(robot.make_image(0), 0)
    assert verdict.ready and not verdict.alarm and set(verdict.scores) == {"hazard", "signals"}


def test_ticks_detect_silence_within_two_seconds(model):
    monitor = model.monitor()
    feed_seconds(monitor, 0, 1)
    assert not monitor.tick(1.5).alarm
    assert {event.stream for event in monitor.tick(2.9).events} == {CAMERA, JOINTS}


def test_pause_ends_events_and_ignores_data(model):
    monitor = model.monitor()
    assert feed_seconds(monitor, 0, 1, red=True)[-1].alarm
    paused = [monitor.pause(), *feed_seconds(monitor, 1, 2, red=True), monitor.tick(100)]
    assert list_transitions(paused) == [("end", "hazard")] and all(v.paused and not v.alarm for v in paused)
    assert not monitor.resume().ready
    resumed = feed_seconds(monitor, 100, 102)
    assert not list_transitions(resumed) and resumed[-1].ready and not resumed[-1].paused


def test_only_finish_reports_absent_stream_before_timeout(model):
    for control, expected in (("pause", []), ("finish", [("start", "health"), ("end", "health")])):
        monitor = model.monitor()
        feed_seconds(monitor, 0, 0.1, camera_gap=True)
        assert list_transitions([getattr(monitor, control)()]) == expected


def test_acknowledge_silences_only_open_detector_events(model):
    monitor = model.monitor()
    feed_seconds(monitor, 0, 1, red=True)
    silenced = [monitor.acknowledge(), *feed_seconds(monitor, 1, 2, red=True)]
    assert all(verdict.active and not verdict.alarm for verdict in silenced)
    feed_seconds(monitor, 2, 3)
    assert feed_seconds(monitor, 3, 4, red=True)[-1].alarms == {
        "hazard": True,
        "signals": False,
        "health": False,
    }
    feed_seconds(monitor, 4, 6, camera_gap=True)
    assert monitor.acknowledge().alarms == {"hazard": False, "signals": False, "health": True}


def test_escalation_overrides_acknowledgement(model):
    def feed_offset(start, end, factor):
        for step in range(start, end):
            values = make_sample(step)
            verdict = monitor.signals({**values, "elbow/effort": values["elbow/effort"] + factor}, step / 100)
            monitor.frame(robot.make_image(step), step / 100)
        return verdict.alarms["signals"]

    monitor = model.monitor()
    feed_seconds(monitor, 0, 1)
    assert feed_offset(100, 200, 0.3) and not monitor.acknowledge().alarm
    assert not feed_offset(200, 250, 0.3) and feed_offset(250, 300, 5)


@pytest.fixture(scope="module")
def reordered_model(tmp_path_factory):
    """A model of the same robot with its joints in reverse order."""
    return neophobe.learn(
        robot.write_bag(tmp_path_factory.mktemp("monitor") / "good.mcap", 20, reverse=True), method="red"
    )


def test_reload_accepts_reordered_channels(model, reordered_model):
    assert reordered_model.schema.channels != model.schema.channels
    monitor = model.monitor()
    monitor.reload(reordered_model)
    expected = [verdict.scores for verdict in feed_seconds(reordered_model.monitor(), 0, 0.5)]
    assert [verdict.scores for verdict in feed_seconds(monitor, 0, 0.5)] == expected
    with pytest.raises(NeophobeError, match="another order"):
        monitor.signals(np.zeros(6), 1.0)


def test_reload_during_feed_realigns_batch(model, reordered_model, monkeypatch):
    monitor = model.monitor()
    monkeypatch.setattr(
        monitor, "_is_clock_reset", lambda first_times: monitor.reload(reordered_model) and False
    )
    assert (
        monitor.signals(make_sample(0), 0).scores
        == reordered_model.monitor().signals(make_sample(0), 0).scores
    )


def test_delayed_thread_keeps_event_order(model, monkeypatch):
    events = []
    monitor = Monitor(model, on_verdict=lambda verdict: events.extend(verdict.events))
    feed_seconds(monitor, 0, 1)

    def process_late(*arguments, process=Pipeline.process):
        step = process(*arguments)
        monkeypatch.undo()
        feed_seconds(monitor, 3, 4)  # as other threads would, which ends the silence
        return step

    monkeypatch.setattr(Pipeline, "process", process_late)
    monitor.tick(3)
    monitor.finish()
    assert events
    assert_paired(events)


def test_reload_requires_same_streams(model):
    monitor = model.monitor()
    feed_seconds(monitor, 0, 1, red=True)
    with pytest.raises(NeophobeError, match="other streams"):
        monitor.reload(replace(model, schema=replace(model.schema, frame_streams={"/other": "camera"})))
    hazard, signals = model.detectors
    insensitive = replace(
        model,
        detectors=(replace(hazard, calibration=replace(hazard.calibration, fixed_threshold=2.0)), signals),
    )
    assert list_transitions([monitor.reload(insensitive), *feed_seconds(monitor, 1, 2, red=True)]) == [
        ("end", "hazard")
    ]


def test_clock_reset_raises_no_event_and_masks_no_silence(model):
    monitor = model.monitor()
    assert not list_transitions(
        feed_seconds(monitor, 0, 1, clock=1e6) + feed_seconds(monitor, 1, 2, clock=1e3)
    )
    monitor.tick(5.0)  # set back again, with only ticks to tell
    assert monitor.tick(7.0).alarms["health"]


@pytest.mark.parametrize("time", [1e300, 1.7e18, 1.7e12])
def test_time_that_cannot_be_seconds_is_rejected(model, time):
    with pytest.raises(NeophobeError, match="seconds below 1e"):
        model.monitor().signals(make_sample(0), time)


def test_small_backward_clock_step_raises_no_event():
    times, values = simulate_motion(9, 8)
    monitor = get_joint_model().monitor()
    verdicts = [
        monitor.signals(row, time - 0.08 * (time > 4)) for time, row in zip(times, values, strict=True)
    ]
    assert verdicts[-1].ready and not any(verdict.events for verdict in verdicts)


def test_lagging_camera_timestamps_cause_no_restart(model):
    monitor = model.monitor()
    for step in range(300):
        verdict = monitor.signals(make_sample(step), step / 100)
        if step % 10 == 0:
            verdict = monitor.frame(robot.make_image(step), step / 100 - 1.5)
        assert verdict.ready


def test_frame_is_copied_from_caller_buffer(model):
    rgb = robot.make_image(0, red=True)
    verdict = model.monitor().frame(rgb, 0)
    rgb[:] = 0
    assert verdict.rows[0].scores.frames[0].rgb.max() == 250


@pytest.mark.parametrize(
    ("call_monitor", "message"),
    [
        (lambda m: m.frame(np.zeros((4, 4, 3)), 0), "uint8"),
        (lambda m: m.frame(np.zeros((3, 4, 4), np.uint8), 0), "shape"),
        (lambda m: m.frame(None, 0), "uint8"),
        (lambda m: m.signals({"knee/effort": 1}, 0), "None of knee/effort is learned"),
        (lambda m: m.signals({"elbow/effort": "high"}, 0), "one number"),
        (lambda m: m.tick(float("nan")), "finite"),
        (lambda m: m.tick(None), "finite"),
    ],
)
def test_invalid_input_raises_and_keeps_monitor_usable(model, call_monitor, message):
    monitor = model.monitor()
    with pytest.raises(NeophobeError, match=message):
        call_monitor(monitor)
    assert feed_seconds(monitor, 0, 0.1)[-1].ready


def assert_paired(events):
    open_keys = set()
    for event in events:
        key = event.detector, event.stream
        assert (key in open_keys) == (event.state == "end") and (
            event.end is None or event.end >= event.start
        )
        open_keys ^= {key}
    assert not open_keys


CALLS = ["frame", "signals", "tick", "pause", "resume", "acknowledge", "finish"]


def call_monitor(monitor, name, time, faulty):
    data = {
        "frame": [robot.make_image(0, faulty), time],
        "signals": [make_sample(0, faulty), time],
        "tick": [time],
    }
    return getattr(monitor, name)(*data.get(name, []))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(CALLS[:3] * 4 + CALLS),
            st.sampled_from([0, 0.01, 0.2, 2, -0.01, -0.5, -100, 1e7]),
            st.booleans(),
        ),
        max_size=40,
    )
)
def test_events_are_paired_for_any_call_sequence(model, calls):
    monitor, time, verdicts = model.monitor(), 0.0, []
    for name, step, faulty in calls:
        verdicts.append(call_monitor(monitor, name, time := time + step, faulty))
    assert_paired([event for verdict in [*verdicts, monitor.finish()] for event in verdict.events])
    assert all(np.isfinite(list(verdict.scores.values())).all() for verdict in verdicts)


def test_events_are_paired_under_concurrent_calls(model):
    events, clock = [], iter(np.arange(0, 1e3, 0.02))
    monitor = Monitor(model, on_verdict=lambda verdict: events.extend(verdict.events))

    def run_calls(*names):
        for step in range(300):
            call_monitor(monitor, names[step % len(names)], next(clock), step % 40 < 20)

    call_sequences = [["frame"], ["signals"], ["tick"], ["acknowledge"] * 8 + ["pause", "resume"]]
    threads = [threading.Thread(target=run_calls, args=names) for names in call_sequences]
    default_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    sys.setswitchinterval(default_interval)
    monitor.finish()
    assert events
    assert_paired(events)


@pytest.mark.extended
def test_default_detectors_match_check(robot_model, bad_run):
    expected, monitor, data = robot_model.check(bad_run), robot_model.monitor(), []
    recording = open_recording(bad_run)
    for batch in recording.batches(recording.streams):
        data += [(frame.time, monitor.frame, frame.rgb) for frame in batch.frames]
        for samples in batch.samples:
            rows = zip(samples.times, samples.values, strict=True)
            data += [
                (time, monitor.signals, dict(zip(samples.channels, row, strict=True))) for time, row in rows
            ]
    verdicts = [feed(datum, time) for time, feed, datum in sorted(data, key=lambda entry: entry[0])]
    for name, tolerance in (("hazard", 0.02), ("signals", 0.001)):
        scores = [
            rows.scores.values[0] for verdict in verdicts for rows in verdict.rows if rows.detector == name
        ]
        assert scores == pytest.approx(expected.scores.filter(detector=name)["score"], abs=tolerance)
    events = [e for verdict in [*verdicts, monitor.finish()] for e in verdict.events if e.end is not None]
    assert {(e.detector, e.start, e.end) for e in events} == {
        (e.detector, e.start, e.end) for e in expected.events
    }
    assert {event.detector for event in events} == {"hazard", "signals"}


@pytest.mark.parametrize(
    ("stride", "fps", "slow"),
    [(20, None, False), (50, None, True), (50, 2, False), (200, 0.5, False), (90, 5, True)],
)
def test_camera_rate_is_compared_with_learned_or_declared_rate(model, stride, fps, slow):
    monitor, events = model.monitor(fps=fps), []
    for step in range(0, 600, 2):
        events += monitor.signals(make_sample(step), step / 100).events
        if step % stride == 0:
            events += monitor.frame(robot.make_image(step), step / 100).events
    symptoms = {event.explanation.facts["symptom"] for event in events if event.stream == CAMERA}
    assert symptoms == ({"slow"} if slow else set())


def test_integer_channel_names_get_a_clear_error():
    with pytest.raises(NeophobeError, match="None of 0, 1 is learned"):
        get_joint_model().monitor().signals({0: 1.0, 1: 2.0}, 0.0)
