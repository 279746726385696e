from types import SimpleNamespace

import pytest
from live import robot
from live.robot import CAMERA, filter_events, run_watcher, wait_until

from neophobe.live import load
from neophobe.live.context import EventBus
from neophobe.live.replay import ReplayOptions, ReplaySource
from neophobe.live.watcher import Watcher, WatchOptions


def simulate_load(monkeypatch, max_cores, frame_s, background_cores, max_fps=None, idle_s=0.0):
    """Run two minutes on fake clocks. Return the mean CPU use in cores, and whether there was a warning."""
    clocks = SimpleNamespace(
        now=0.0, cpu_s=0.0, monotonic=lambda: clocks.now, process_time=lambda: clocks.cpu_s
    )
    monkeypatch.setattr(load, "time", clocks)
    limiter = load.CpuLimiter(max_cores, max_fps, bus := EventBus())
    limiter.compute_sleep()
    clocks.now += idle_s
    while clocks.now < idle_s + 120:
        elapsed_s = limiter.compute_sleep() + frame_s
        clocks.now += elapsed_s
        clocks.cpu_s += frame_s + background_cores * elapsed_s
    return clocks.cpu_s / (clocks.now - idle_s), not bus.queue.empty()


@pytest.mark.parametrize(
    "arguments",
    [
        (0.5, 0.07, 0.0),
        (0.25, 0.07, 0.15),
        (0.1, 0.15, 0.01),
        (0.05, 0.3, 0.0, 0.1),
        (0.5, 0.07, 0, None, 999),
    ],
)
def test_cpu_use_converges_to_the_limit(monkeypatch, arguments):
    assert simulate_load(monkeypatch, *arguments) == (pytest.approx(arguments[0], rel=0.06), False)


def test_unreachable_cpu_limit_warns(monkeypatch):
    assert simulate_load(monkeypatch, 0.1, 0.07, 0.2)[1]


@pytest.mark.extended
def test_too_low_cpu_limit_causes_latency_and_an_event(arm_model, good_bag, monkeypatch):
    monkeypatch.setattr(load.CpuLimiter, "compute_sleep", lambda self: 0.8)
    watcher = Watcher(arm_model, WatchOptions(max_cpu=0.1))
    with run_watcher(watcher, ReplaySource(good_bag, watcher.context, ReplayOptions())) as outputs:
        event = wait_until(lambda: filter_events(outputs, "start", "health", "watch"), 60)[0]
    assert "within --max-cpu 0.1" in event.explanation.text and CAMERA in event.explanation.text
    assert watcher.inputs.frames[CAMERA].latency.max_s > 0.3 and not watcher.inputs.signals.counts.dropped


@pytest.mark.parametrize(
    ("queue_name", "scored", "dropped", "overload_count"),
    [
        (CAMERA, 24, 66, 0),
        (CAMERA, 3, 0, 0),
        (CAMERA, 4, 86, 1),
        ("signals", 300, 0, 0),
        ("signals", 200, 100, 1),
    ],
)
def test_overload_depends_on_the_counts_in_a_window(arm_model, queue_name, scored, dropped, overload_count):
    queues = Watcher(arm_model, WatchOptions()).inputs.queues
    counts = queues[queue_name].counts
    counts.received, counts.scored, counts.dropped = scored + dropped, scored, dropped
    assert len(load.OverloadDetector(queues).find_overloads(3.0)) == overload_count


def test_replay_that_drops_most_frames_raises_an_event(camera_model, good_bag, monkeypatch):
    watcher = Watcher(camera_model, WatchOptions())
    counts = watcher.inputs.frames[CAMERA].counts

    def create_scores_late(*arguments, original=robot.Scores):
        wait_until(lambda: counts.received == 20 * robot.FPS)
        return original(*arguments)

    monkeypatch.setattr(robot, "Scores", create_scores_late)
    outputs = list(watcher.run(ReplaySource(good_bag, watcher.context, ReplayOptions(1e6))))
    assert "cannot keep up" in filter_events(outputs, "end", "health", "watch")[0].explanation.text
