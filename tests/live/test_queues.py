import math

import numpy as np
import pytest
from live import robot

from neophobe.data import Frame, Samples
from neophobe.live.queues import FrameQueue, SignalQueue
from neophobe.recordings.ros import MessageDecoder


def put_frames(queue, times):
    for time in times:
        queue.put(Frame.from_rgb("camera", time, robot.make_image(0)))


def test_only_the_latest_frame_is_kept_and_the_others_are_reported():
    discarded = []
    queue = FrameQueue(True, None, discarded.append)
    put_frames(queue, [1, 2, 3])
    assert [frame.time for frame in queue.pop_batch(0).frames] == [3]
    assert [frame.time for frame in discarded] == [1, 2]
    assert (queue.counts.dropped, queue.oldest_time, queue.pop_batch(0)) == (2, 3, None)
    queue.finish_batch()
    assert queue.oldest_time == math.inf


def test_queue_that_keeps_all_frames_drops_them_by_age():
    queue = FrameQueue(False, None, lambda frame: None)
    put_frames(queue, [0, 1, 1.5, 2])
    assert [frame.time for frame in queue.pop_batch(0).frames] == [1, 1.5, 2]
    assert (queue.counts.dropped, queue.oldest_time) == (1, 1)


@pytest.mark.parametrize(("max_fps", "expected_count"), [(10, 100), (20, 200), (30, 300), (0.5, 5)])
def test_rate_limit_is_reached_despite_jitter(max_fps, expected_count):
    queue = FrameQueue(True, max_fps, lambda frame: None)
    put_frames(queue, np.arange(300) / 30 + np.random.default_rng(0).uniform(0, 0.008, 300))
    assert 300 - queue.counts.skipped == pytest.approx(expected_count, abs=1)


@pytest.mark.parametrize("max_fps", [None, 2])
def test_latency_is_measured_from_the_first_discarded_frame(max_fps):
    queue = FrameQueue(True, max_fps, lambda frame: None)
    for times, scored_at in (([0.0], 0.1), ([0.1, 0.2, 0.9], 1.0)):
        put_frames(queue, times)
        queue.pop_batch(0)
        queue.finish_batch(scored_at)
    assert (queue.latency.latest_s, queue.latency.total_s) == pytest.approx((0.9, 1.0))


def test_signal_queue_is_bounded():
    queue, decoder = SignalQueue(), MessageDecoder("/joints", robot.JOINT_STATE)
    for step in range(1000):
        queue.put(Samples("table", ("a",), np.array([step / 64]), np.ones((1, 1))))
        queue.put_message(decoder.samples, step / 64, robot.make_joint_message(robot.make_joint_state(step)))
    assert sum(len(chunk.times) for chunk in queue.pop_batch(0).samples) == 2000 - queue.counts.dropped == 130


def test_corrupt_message_is_counted_as_undecodable():
    queue, decoder = SignalQueue(), MessageDecoder("/joints", robot.JOINT_STATE)
    queue.put_message(decoder.samples, 0.0, robot.make_joint_message(robot.make_joint_state(0)))
    queue.put_message(decoder.samples, 0.1, b"nonsense")
    assert len(queue.pop_batch(0).samples) == queue.counts.undecodable == 1
