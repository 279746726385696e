"""A simulated lidar and depth camera, for the live tests."""

import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
from recordings.factories import write_mcap

import neophobe
from neophobe.modalities.range import RangeModality
from neophobe.recordings.ros import serialize_message

TYPES = {"/scan": "sensor_msgs/msg/LaserScan", "/depth/image_rect_raw": "sensor_msgs/msg/Image"}


def simulate_messages(step, has_obstacle=False):
    """Return a serialized message for each topic in TYPES."""
    modality = RangeModality()
    scan = modality.encode_message(modality.simulate(0, step, has_obstacle))[1]
    depth = np.random.default_rng(step).normal(2000, 5, (48, 64)).astype("<u2")
    depth[10:30, 10:30] //= 1 + has_obstacle
    image = {"height": 48, "width": 64, "encoding": "16UC1", "is_bigendian": 0, "step": 128}
    fields = scan, {**image, "data": depth.view(np.uint8).ravel()}
    return {
        topic: serialize_message(TYPES[topic], values, 0) for topic, values in zip(TYPES, fields, strict=True)
    }


def learn(directory):
    rows = [
        (t, TYPES[t], step / 10, data) for step in range(30) for t, data in simulate_messages(step).items()
    ]
    neophobe.learn(write_mcap(directory / "good.mcap", rows)).save(directory / "model")
    return directory / "model"


@contextmanager
def publish(send):
    """Call `send(topic, message)` at 10 Hz. Yield an object whose `has_obstacle` starts the fault."""
    state, stop_event = SimpleNamespace(has_obstacle=False), threading.Event()

    def run():
        start_time, step = time.monotonic(), 0
        while not stop_event.wait(start_time + step / 10 - time.monotonic()):
            for topic, message in simulate_messages(step, state.has_obstacle).items():
                send(topic, message)
            step += 1

    (thread := threading.Thread(target=run)).start()
    try:
        yield state
    finally:
        stop_event.set()
        thread.join()
