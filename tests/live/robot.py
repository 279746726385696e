"""A simulated robot, a camera detector without a neural network, and helpers that run a watch."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from mcap.writer import Writer

import neophobe
from neophobe.detectors.protocol import (
    HAZARD_ROLE,
    Detector,
    Explanation,
    Learned,
    Method,
    Policy,
    Scores,
    Trace,
)
from neophobe.recordings.ros import get_standard_definition, load_standard_types

CAMERA, JOINTS = "/front/image_raw", "/joint_states"
IMAGE, JOINT_STATE, POSE = "sensor_msgs/msg/Image", "sensor_msgs/msg/JointState", "geometry_msgs/msg/Pose2D"
LIDAR, SCAN = "/scan", "sensor_msgs/msg/PointCloud2"  # no detector scores a 3D lidar, so it is only watched
NAMES = ["shoulder", "elbow"]
FPS, RATE = 10, 100
EPOCH = 1_800_000_000


POLICY = Policy(rise=0.15, fall=0.25)


@dataclass(frozen=True)
class RedDetector(Detector):
    """Scores the red channel, and sleeps `DELAY_S` per frame."""

    kind, role = "red", HAZARD_ROLE
    DELAY_S = 0.0

    stream: str
    policy: Policy = POLICY

    def start(self, threshold, cores):
        def score(block):
            frames = block.get_frames(self.stream)
            time.sleep(self.DELAY_S * len(frames))
            heat = [frame.rgb[::8, ::8, 0] / 255 / threshold for frame in frames]
            times, values = (
                np.array([frame.time for frame in frames]),
                np.array([grid.max() for grid in heat]),
            )
            return Scores(times, values, [""] * len(frames), lambda row: Explanation("red"), frames, heat)

        return score


def learn_red(training):
    trace = Trace("run", np.arange(10.0), np.full(10, 0.3))
    return [Learned(RedDetector(camera), [trace], threshold=0.6) for camera in training.cameras]


RED = Method((RedDetector,), learn_red)  # installed by tests/red_detector-1.dist-info


def learn(bag, path, method="red", **options):
    neophobe.learn(bag, method=method, **options).save(path)
    return path


def make_image(step, red=False, size=(48, 64)):
    rgb = np.random.default_rng(step).integers(20, 60, (*size, 3), np.uint8)
    rgb[16:32, 16:40] = (250, 0, 0) if red else 40
    return rgb


def make_joint_state(step, effort_fault=False):
    """Return position, velocity and effort of both joints, with shape (3, 2)."""
    phase = np.pi * step / RATE + np.array([0, 1])
    state = np.array([np.sin(phase), np.pi * np.cos(phase), 2 * np.sin(phase)])
    state[2, 1] += 5 * effort_fault
    return state + np.random.default_rng(step).normal(0, 0.01, (3, 2))


def serialize_message(type_name, *fields, typestore=None):
    """Serialize as CDR or, given a ROS 1 `typestore`, in ROS 1's format."""
    types = (typestore or load_standard_types()).types
    stamp = types["builtin_interfaces/msg/Time"](0, 0)
    header = (
        [types["std_msgs/msg/Header"](*([0] if typestore else []), stamp, "")] if type_name != POSE else []
    )
    serialize = typestore.serialize_ros1 if typestore else load_standard_types().serialize_cdr
    return bytes(serialize(types[type_name](*header, *fields), type_name))


def make_image_message(rgb, typestore=None):
    return serialize_message(
        IMAGE, *rgb.shape[:2], "rgb8", 0, 3 * rgb.shape[1], rgb.ravel(), typestore=typestore
    )


def make_joint_message(state, typestore=None, reverse=False):
    order = slice(None, None, -1 if reverse else 1)
    return serialize_message(JOINT_STATE, NAMES[order], *state[:, order].copy(), typestore=typestore)


def make_scan_message():
    return serialize_message(SCAN, 1, 6, [], False, 4, 24, np.ones(24, np.uint8), True)


def write_bag(
    path,
    seconds,
    red=(0, 0),
    effort_fault=(0, 0),
    camera_gap=(0, 0),
    joint_gap=(0, 0),
    camera=CAMERA,
    pose=False,
    reverse=False,
    lidar=0,
    fps=FPS,
):
    """Each fault is a (start, end) interval in seconds. The lidar publishes for the first `lidar` seconds."""
    with path.open("wb") as file:
        writer = Writer(file)
        writer.start("ros2")
        type_names = {camera: IMAGE, JOINTS: JOINT_STATE, **({"/pose": POSE} if pose else {})}
        type_names |= {LIDAR: SCAN} if lidar else {}
        schemas = {
            type_name: writer.register_schema(
                type_name, "ros2msg", get_standard_definition(type_name).encode()
            )
            for type_name in type_names.values()
        }
        channels = {
            topic: writer.register_channel(topic, "cdr", schemas[type_name])
            for topic, type_name in type_names.items()
        }
        for step in range(round(seconds * RATE)):
            now, messages = step / RATE, {}
            if not joint_gap[0] <= now < joint_gap[1]:
                messages[JOINTS] = make_joint_message(
                    make_joint_state(step, effort_fault[0] <= now < effort_fault[1]), reverse=reverse
                )
            if step % (RATE // fps) == 0 and not camera_gap[0] <= now < camera_gap[1]:
                messages[camera] = make_image_message(make_image(step, red[0] <= now < red[1]))
            if step % 10 == 0 and now < lidar:
                messages[LIDAR] = make_scan_message()
            if step % 5 == 0 and pose:
                messages["/pose"] = serialize_message(POSE, now, 2.0, 0.0)
            for topic, message in messages.items():
                stamp = EPOCH * 10**9 + step * 10**9 // RATE
                writer.add_message(channels[topic], stamp, message, stamp)
        writer.finish()
    return path


class SimulatedRobot:
    """Calls `send(topic, message)`, at `speed` times real time. Set an attribute to start a fault."""

    def __init__(self, send, typestore=None, size=(48, 64), speed=1.0):
        self.speed, self.seconds = speed, 0.0
        self.red = self.effort_fault = self.camera_gap = False
        self.scanning = False
        self.sent = {CAMERA: 0, JOINTS: 0}
        self._send, self._store, self._size = send, typestore, size
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._stop.set()
        self._thread.join()

    def _run(self):
        start_time, step = time.monotonic(), 0
        while not self._stop.wait(start_time + step / RATE / self.speed - time.monotonic()):
            self.seconds = step / RATE
            self._send(JOINTS, make_joint_message(make_joint_state(step, self.effort_fault), self._store))
            self.sent[JOINTS] += 1
            if step % (RATE // FPS) == 0 and not self.camera_gap:
                self._send(CAMERA, make_image_message(make_image(step, self.red, self._size), self._store))
                self.sent[CAMERA] += 1
            if step % 10 == 0 and self.scanning:
                self._send(LIDAR, make_scan_message())
            step += 1


def wait_until(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def require_dependency(is_present, reason):
    if not is_present:
        (pytest.fail if os.environ.get("NEOPHOBE_REQUIRE_PEERS") else pytest.skip)(reason)


def build_command(*arguments):
    """Return a `neophobe` command line that can load `RedDetector`."""
    start = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})"
    main = "from neophobe.cli import main; main()"
    return [sys.executable, "-c", f"{start}; {main}", *map(str, arguments)]


class WatchProcess:
    """A `neophobe watch` subprocess, and its output so far."""

    def __init__(self, process):
        self.process, self.events, self.errors = process, [], []
        self.readers = [
            threading.Thread(
                target=lambda: [self.events.append(json.loads(line)) for line in process.stdout]
            ),
            threading.Thread(target=lambda: [self.errors.append(line) for line in process.stderr]),
        ]
        for reader in self.readers:
            reader.start()

    def find_events(self, state, detector, **fields):
        expected_items = {"state": state, "detector": detector, **fields}.items()
        return [event for event in self.events if expected_items <= event.items()]

    def wait_for_event(self, state, detector, count=1, **fields):
        return wait_until(lambda: self.find_events(state, detector, **fields)[count - 1 :])[0]

    def wait_for_message(self, text):
        wait_until(lambda: text in "".join(self.errors))

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        status = self.process.wait(20)
        for reader in self.readers:
            reader.join()
        return status


@contextmanager
def spawn_watch(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(build_command("watch", *arguments), **pipes) as process:
        watch = WatchProcess(process)
        try:
            yield watch
        finally:
            watch.stop(signal.SIGKILL)
            print(*watch.events, *watch.errors, sep="\n")  # pytest shows this if the test fails


@contextmanager
def run_watcher(watcher, source):
    """Run `watcher` on a thread, and yield the growing list of its events and log messages."""
    outputs, failures = [], []

    def run():
        try:
            for item in watcher.run(source):
                outputs.append(item)
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield outputs
    finally:
        watcher.stop_event.set()
        thread.join()
        print(*outputs, sep="\n")
    if failures:
        raise failures[0]


def filter_events(outputs, state, detector, stream=None):
    events = [item for item in outputs if isinstance(item, neophobe.Event)]
    return [
        event
        for event in events
        if (event.state, event.detector) == (state, detector) and stream in (None, event.stream)
    ]


def join_log_messages(outputs):
    return " ".join(item.text for item in outputs if not isinstance(item, neophobe.Event))
