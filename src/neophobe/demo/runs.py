"""Writes simulated runs as ROS 2 MCAP bags."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import merge
from pathlib import Path
from typing import Any

import numpy as np
from mcap.writer import Writer
from PIL import Image

from neophobe.demo import simulation
from neophobe.modalities.range import RangeModality
from neophobe.recordings.ros import get_standard_definition, serialize_message
from neophobe.support import outputs
from neophobe.support.atomic import open_atomic

CAMERA, LIDAR, JOINT_STATES = "/camera/image_raw/compressed", "/scan", "/joint_states"
TYPES = {
    CAMERA: "sensor_msgs/msg/CompressedImage",
    LIDAR: "sensor_msgs/msg/LaserScan",
    JOINT_STATES: "sensor_msgs/msg/JointState",
}
FRAME_RATE, SAMPLE_RATE = 10, 100
FIRST_STAMP_S = 1_780_000_000
Message = tuple[float, str, dict[str, Any]]  # time, topic and fields


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    label: str  # one of simulation.WALLS, or "obstacle", "mist" or "joint fault"


NORMAL_SCRIPT = (Segment(0, 8, "rock"), Segment(8, 16, "brick"))
FAULTS = (
    Segment(2.5, 4.5, "obstacle"),
    Segment(10, 11, "mist"),
    Segment(14, 16, "joint fault"),
    Segment(19, 23, "tiles"),
)
FAULTY_SCRIPT = (Segment(0, 8, "rock"), Segment(8, 19, "brick"), *FAULTS)


def write_run(
    path: Path, script: Sequence[Segment], seed: int, topics: Sequence[str] = (CAMERA, JOINT_STATES)
) -> None:
    """Write the segments of `script`, which may overlap, as a bag at `path`."""
    simulators = {CAMERA: _simulate_frames, LIDAR: _simulate_scans, JOINT_STATES: _simulate_joint_states}
    with open_atomic(path, outputs.DEMO_BAG) as file:
        writer = Writer(file)
        writer.start("ros2", "neophobe demo (simulated data)")
        channels = {}
        for topic in topics:
            definition = get_standard_definition(TYPES[topic])
            schema = writer.register_schema(TYPES[topic], "ros2msg", definition.encode())
            channels[topic] = writer.register_channel(topic, "cdr", schema)
        streams = [simulators[topic](script, np.random.default_rng(seed)) for topic in topics]
        for time, topic, fields in merge(*streams, key=lambda message: message[0]):
            stamp = (FIRST_STAMP_S + 600 * seed) * 10**9 + round(time * 1e9)
            writer.add_message(channels[topic], stamp, serialize_message(TYPES[topic], fields, stamp), stamp)
        writer.finish()


def _compute_times(script: Sequence[Segment], rate: int) -> Any:
    return np.arange(round(max(segment.end for segment in script) * rate)) / rate


def _find_obstacle_distance(script: Sequence[Segment], time: float) -> float | None:
    ends = (segment.end for segment in script if segment.label == "obstacle" and segment.start <= time)
    return next((1.3 + simulation.SPEED * (end - time) for end in ends if time < end), None)


def _simulate_scans(script: Sequence[Segment], rng: np.random.Generator) -> Iterator[Message]:
    for time in _compute_times(script, FRAME_RATE).tolist():
        scan = simulation.simulate_scan(0.07 * np.sin(1.3 * time), _find_obstacle_distance(script, time), rng)
        yield time, LIDAR, dict(RangeModality().encode_message(scan)[1])


def _simulate_frames(script: Sequence[Segment], rng: np.random.Generator) -> Iterator[Message]:
    light, phases, offset = rng.uniform(0.9, 1.1), rng.uniform(0, 2 * np.pi, 2), rng.uniform(0, 50)
    for time in _compute_times(script, FRAME_RATE).tolist():
        active = {segment.label for segment in script if segment.start <= time < segment.end}
        rgb = simulation.render_image(
            offset + simulation.SPEED * time,
            next(wall for wall in simulation.WALLS if wall in active),
            (14 * np.sin(1.3 * time + phases[0]), 7 * np.sin(2.1 * time + phases[1])),
            light,
            _find_obstacle_distance(script, time),
            0.9 * ("mist" in active),
        )
        file = io.BytesIO()
        Image.fromarray(rgb).save(file, "JPEG", quality=85)
        yield time, CAMERA, {"format": "jpeg", "data": np.frombuffer(file.getvalue(), np.uint8)}


def _simulate_joint_states(script: Sequence[Segment], rng: np.random.Generator) -> Iterator[Message]:
    times = _compute_times(script, SAMPLE_RATE)
    is_faulty = np.zeros(len(times), bool)
    for segment in script:
        is_faulty |= (segment.label == "joint fault") & (segment.start <= times) & (times < segment.end)
    for time, position, velocity, effort in zip(
        times.tolist(), *simulation.simulate_motion(times, rng, is_faulty), strict=True
    ):
        yield (
            time,
            JOINT_STATES,
            {"name": list(simulation.JOINTS), "position": position, "velocity": velocity, "effort": effort},
        )
