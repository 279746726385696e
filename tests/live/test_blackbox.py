import errno
import io
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from live import robot

import neophobe
from neophobe.data import Block, Frame
from neophobe.live import blackbox
from neophobe.live.blackbox import BlackBox, BlackBoxOptions, ClipWriter, EncodedBlock
from neophobe.live.replay import ReplayOptions, ReplaySource
from neophobe.live.watcher import Watcher, WatchOptions


def record_replay(model, path, directory, before=1.0, after=1.0, max_bytes=1e9, **options):
    watcher = Watcher(model, WatchOptions(**options))
    watcher.components.append(BlackBox(watcher, BlackBoxOptions(directory, before, after, max_bytes)))
    outputs = list(watcher.run(ReplaySource(path, watcher.context, ReplayOptions(1e6, no_drops=True))))
    return watcher, outputs


def check_clips(model, directory):
    results = [neophobe.load(model).check(path) for path in directory.glob("*.mcap")]
    return sorted(results, key=lambda result: result.origin)


def test_clip_covers_the_time_before_and_after_each_event(arm_model, tmp_path):
    bag = robot.write_bag(tmp_path / "run.mcap", 12, red=(2, 3), effort_fault=(8, 8.5), camera="/renamed")
    _, outputs = record_replay(arm_model, bag, tmp_path / "box")
    live = [*robot.filter_events(outputs, "end", "hazard"), *robot.filter_events(outputs, "end", "signals")]
    for result, event in zip(check_clips(arm_model, tmp_path / "box"), live, strict=True):
        start_time, (saved_event,) = result.origin - robot.EPOCH, result.events
        assert start_time == pytest.approx(event.start - 1, abs=0.11) and not result.warnings
        assert start_time + result.duration == pytest.approx(event.end + 1, abs=0.11)
        assert (saved_event.detector, start_time + saved_event.start) == (
            event.detector,
            pytest.approx(event.start, abs=0.011),
        )
        assert event.detector in result.name


def test_nearby_events_share_one_clip_without_a_gap(arm_model, faulty_bag, tmp_path):
    record_replay(arm_model, faulty_bag, tmp_path, before=3, after=2)
    (result,), expected = check_clips(arm_model, tmp_path), neophobe.load(arm_model).check(faulty_bag)
    assert (result.frame_count, result.sample_count) == (expected.frame_count, expected.sample_count)
    assert [(event.detector, event.start) for event in result.events] == [
        (event.detector, event.start) for event in expected.events
    ]


def test_only_the_start_and_end_of_a_long_event_are_saved(camera_model, tmp_path, monkeypatch):
    monkeypatch.setattr(blackbox, "MAX_EVENT_DURATION_S", 2.0)
    record_replay(camera_model, robot.write_bag(tmp_path / "run.mcap", 12, red=(2, 10)), tmp_path / "box")
    assert [result.duration for result in check_clips(camera_model, tmp_path / "box")] == pytest.approx(
        [3, 2], abs=0.15
    )


def test_table_channels_keep_their_names(tmp_path):
    for name, seconds in (("good", 20), ("bad", 4)):
        rows = [
            [step / 100, *robot.make_joint_state(step, name == "bad" and 200 <= step < 250).ravel()]
            for step in range(100 * seconds)
        ]
        header = "time,x,arm/x,Vel (m/s),größe,e/0,e/1"
        np.savetxt(
            tmp_path / f"{name}.csv", rows, delimiter=",", header=header, comments="", encoding="utf-8"
        )
    model = robot.learn(tmp_path / "good.csv", tmp_path / "table.neophobe", "default")
    _, outputs = record_replay(model, tmp_path / "bad.csv", tmp_path / "box")
    ((event,),) = (result.events for result in check_clips(model, tmp_path / "box"))
    assert event.score == pytest.approx(robot.filter_events(outputs, "end", "signals")[0].score, rel=0.01)


def test_channels_keep_their_names_after_a_reload_in_another_order(arm_model, tmp_path):
    watcher = Watcher(arm_model, WatchOptions())
    watcher.components.append(BlackBox(watcher, BlackBoxOptions(tmp_path / "box")))
    reordered_model = neophobe.learn(robot.write_bag(tmp_path / "good.mcap", 20, reverse=True), method="red")
    watcher.monitor.reload(reordered_model)
    bag = robot.write_bag(tmp_path / "run.mcap", 4, effort_fault=(2, 2.5))
    outputs = list(watcher.run(ReplaySource(bag, watcher.context, ReplayOptions(1e6, no_drops=True))))
    (live,), ((saved,),) = (
        robot.filter_events(outputs, "end", "signals"),
        [result.events for result in check_clips(arm_model, tmp_path / "box")],
    )
    assert saved.start == pytest.approx(live.start, abs=0.05)
    assert "elbow/effort" in live.explanation.text and "elbow/effort" in saved.explanation.text


def test_disk_limit_deletes_only_the_oldest_clips(arm_model, tmp_path):
    (box := tmp_path / "box").mkdir()
    old_clip, user_file = box / "20200101T000000Z-hazard.mcap", box / "mine.mcap"
    for path in (old_clip, user_file):
        path.write_bytes(bytes(200_000))
        os.utime(path, (0, 0))
    record_replay(arm_model, robot.write_bag(tmp_path / "run.mcap", 20, red=(1, 19)), box, max_bytes=300_000)
    assert not old_clip.exists()
    user_file.unlink()
    assert 50_000 < sum(path.stat().st_size for path in box.iterdir()) <= 300_000
    newest = check_clips(arm_model, box)[-1]
    assert newest.origin + newest.duration - robot.EPOCH > 19.8


def test_disk_limit_applies_to_clips_of_any_role_name(camera_model, tmp_path, monkeypatch):
    monkeypatch.setattr(robot.RedDetector, "role", replace(robot.RedDetector.role, name="Red_zone2"))
    bag, box = robot.write_bag(tmp_path / "run.mcap", 20, red=(1, 19)), tmp_path / "box"
    record_replay(camera_model, bag, box, max_bytes=100_000)
    assert 0 < sum(path.stat().st_size for path in box.iterdir()) <= 100_000


def test_full_disk_loses_only_the_clips_of_that_time(arm_model, tmp_path, monkeypatch):
    class FullFile(io.FileIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open_file(path, *arguments, original=Path.open, **options):
        if "hazard" in path.name:
            return io.BufferedWriter(FullFile(path, "x"))  # buffered, as `open` returns it
        return original(path, *arguments, **options)

    bag = robot.write_bag(tmp_path / "run.mcap", 10, red=(2, 3), effort_fault=(8, 8.5))
    monkeypatch.setattr(Path, "open", open_file)
    watcher, outputs = record_replay(arm_model, bag, tmp_path / "box")
    assert "No space left on device" in robot.join_log_messages(outputs) and robot.filter_events(
        outputs, "end", "hazard"
    )
    assert [result.events[0].detector for result in check_clips(arm_model, tmp_path / "box")] == ["signals"]
    assert watcher.component_errors == {"black box": ""}


def test_finished_chunks_reach_the_file_before_it_is_closed(camera_model, tmp_path):
    schema = neophobe.load(camera_model).schema
    clip = ClipWriter(tmp_path / "clip.mcap", schema, robot.EPOCH)
    for step in range(40):
        frame = Frame.from_rgb(robot.CAMERA, step / 10, robot.make_image(step))
        clip.write(EncodedBlock.from_block(Block(frame.time, [frame], np.empty(0), np.empty((0, 0))), schema))
        assert clip.path.stat().st_size == clip.size
    assert clip.size > 10_000
    clip.close()
