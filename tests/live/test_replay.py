import pytest
from episode_task import write_episodes
from live import robot

import neophobe
from neophobe.live.queues import FrameQueue
from neophobe.live.replay import ReplayOptions, ReplaySource
from neophobe.live.watcher import Watcher, WatchOptions


def run_replay(model, path, options, **watch_options):
    watcher = Watcher(model, WatchOptions(**watch_options))
    outputs = list(watcher.run(ReplaySource(path, watcher.context, options)))
    return watcher, [item for item in outputs if isinstance(item, neophobe.Event) and item.end is not None]


def assert_same_events(events, expected):
    def sort_events(events):
        return sorted(events, key=lambda event: (event.start, event.detector))

    for event, expected_event in zip(sort_events(events), sort_events(expected), strict=True):
        assert (event.detector, event.stream, event.start) == (
            expected_event.detector,
            expected_event.stream,
            expected_event.start,
        )
        assert (event.end, event.whereabouts) == (expected_event.end, expected_event.whereabouts)
        assert event.score == pytest.approx(expected_event.score, abs=1e-3)


def test_replay_gives_the_events_of_check(arm_model, faulty_bag):
    expected = neophobe.load(arm_model).check(faulty_bag)
    watcher, events = run_replay(arm_model, faulty_bag, ReplayOptions(1e6, no_drops=True))
    assert {event.detector for event in events} == {"hazard", "signals", "health"}
    assert all(event.whereabouts.pose for event in events)
    assert_same_events(events, expected.events)
    assert [queue.counts.scored for queue in watcher.inputs.queues.values()] == [
        expected.frame_count,
        expected.sample_count,
    ]


def test_replay_matches_check_for_a_silent_lidar_and_a_slow_camera(tmp_path):
    model = robot.learn(robot.write_bag(tmp_path / "good.mcap", 5, lidar=9), tmp_path / "model")
    bag = robot.write_bag(tmp_path / "run.mcap", 4, lidar=2, fps=2)
    expected = neophobe.load(model).check(bag).events
    assert {event.stream for event in expected} == {robot.CAMERA, robot.LIDAR}
    assert_same_events(run_replay(model, bag, ReplayOptions(1e6, no_drops=True))[1], expected)


def test_real_time_replay_matches_check_when_signals_lead_the_camera(arm_model, tmp_path, monkeypatch):
    # The last frame before the gap is still being scored when its 0.25 s health slot ends.
    bag = robot.write_bag(tmp_path / "run.mcap", 3, camera_gap=(0.75, 2.2), red=(2.5, 3))
    expected = neophobe.load(arm_model).check(bag).events
    monkeypatch.setattr(robot.RedDetector, "DELAY_S", 0.06)
    put = FrameQueue.put

    def put_when_idle(queue, frame):  # so that a busy machine drops no frame; the signals still run ahead
        assert queue.wait_until_idle(60)
        put(queue, frame)

    monkeypatch.setattr(FrameQueue, "put", put_when_idle)
    watcher, events = run_replay(arm_model, bag, ReplayOptions())
    assert watcher.inputs.frames[robot.CAMERA].counts.dropped == 0
    assert len(expected) == 2
    assert_same_events(events, expected)


def test_slow_detector_drops_frames_but_no_samples(arm_model, tmp_path, monkeypatch):
    monkeypatch.setattr(robot.RedDetector, "DELAY_S", 0.25)
    watcher, events = run_replay(arm_model, robot.write_bag(tmp_path / "run.mcap", 1.5), ReplayOptions())
    frames = watcher.inputs.frames[robot.CAMERA].counts
    assert frames.dropped >= 5 and frames.dropped + frames.scored == frames.received == 15
    assert watcher.inputs.signals.counts.scored == 150 and not events


def test_low_max_fps_raises_no_health_event(arm_model, good_bag):
    watcher, events = run_replay(arm_model, good_bag, ReplayOptions(1e6, no_drops=True), max_fps=0.25)
    assert watcher.inputs.frames[robot.CAMERA].counts.scored == 6 and not events


def test_recording_without_learned_streams_is_an_error(arm_model, camera_model, tmp_path):
    (table := tmp_path / "other.csv").write_text("time,a\n0,1\n0.1,2\n")
    for model in (arm_model, camera_model):
        with pytest.raises(neophobe.NeophobeError, match="learned streams"):
            run_replay(model, table, ReplayOptions())


@pytest.mark.parametrize("max_fps", [None, 1])
@pytest.mark.parametrize("fault", [{}, {"joint_gap": (2, 2.6)}, {"camera_gap": (2, 2.6)}, "cut"], ids=str)
def test_replay_has_the_coverage_gaps_of_check_at_any_max_fps(arm_model, tmp_path, fault, max_fps):
    bag = robot.write_bag(tmp_path / "run.mcap", 4, **({} if fault == "cut" else fault))
    if fault == "cut":
        bag.write_bytes(bag.read_bytes()[:-100])
    expected = neophobe.load(arm_model).check(bag)
    assert expected.verdict == ("incomplete" if fault else "normal")
    watcher = Watcher(arm_model, WatchOptions(max_fps=max_fps))
    list(watcher.run(source := ReplaySource(bag, watcher.context, ReplayOptions(1e6, no_drops=True))))
    assert source.list_coverage_gaps(watcher.monitor.coverage) == [
        gap for gap in expected.not_judged if not gap.excused
    ]


@pytest.mark.parametrize("options", [{}, {"failure": "aborted"}, {"load": 0.5}], ids=str)
def test_replay_is_one_episode_as_in_check(episode_model, tmp_path, options):
    (path,) = write_episodes(tmp_path, [100], **options)
    expected = neophobe.load(episode_model).check(path).events
    assert ("episode" in {event.detector for event in expected}) == bool(options)
    assert_same_events(run_replay(episode_model, path, ReplayOptions(1e6, no_drops=True))[1], expected)
