"""Watches a simulated robot: a 640x480 camera at 30 Hz and 7 joints at 1 kHz.

The robot is a second process on this machine, and sends through foxglove-sdk's server or, with
`--source ros2`, through rclpy. It competes with the watch for the same cores.
"""

import argparse
import io
import multiprocessing
import os
import socket
import struct
import tempfile
import time
from collections import Counter, deque
from pathlib import Path
from unittest.mock import patch

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as `neophobe watch` does
os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"

import numpy as np
from mcap.writer import Writer
from measurement import describe_processor
from PIL import Image

import neophobe
from neophobe.live.blackbox import BlackBox, BlackBoxOptions
from neophobe.live.replay import ReplayOptions
from neophobe.live.routing import Route
from neophobe.live.sources import open_source
from neophobe.live.watcher import Watcher, WatchOptions
from neophobe.recordings.ros import get_standard_definition, load_standard_types

FPS, RATE, LAP_S = 30, 1000, 4
JITTER_S = 0.001  # mean delay of a recorder's receive times
CAMERA, JOINTS = "/camera/image", "/joint_states"
RAW, JPEG, JOINT_STATE = (f"sensor_msgs/msg/{name}" for name in ("Image", "CompressedImage", "JointState"))
SEND_TIME = struct.Struct("<d")  # the send time replaces the header's stamp


def serialize_message(type_name, *fields):
    types = load_standard_types().types
    header = types["std_msgs/msg/Header"](types["builtin_interfaces/msg/Time"](0, 0), "")
    return bytes(load_standard_types().serialize_cdr(types[type_name](header, *fields), type_name))


def simulate_lap(seed, jpeg):
    """Return the serialized messages of one lap, by topic. `seed` changes only the noise."""
    noise = np.random.default_rng(seed)
    tiles = np.random.default_rng(0).integers(30, 220, (20, 30, 3), np.uint8)
    wall = np.asarray(Image.fromarray(tiles).resize((960, 640), Image.Resampling.BICUBIC)).clip(0, 250)
    frames = []
    for angle in np.linspace(0, 2 * np.pi, FPS * LAP_S, endpoint=False):
        left, top = round(160 + 150 * np.cos(angle)), round(80 + 70 * np.sin(angle))
        rgb = wall[top : top + 480, left : left + 640] + noise.integers(0, 5, (480, 640, 3), np.uint8)
        if jpeg:
            Image.fromarray(rgb).save(file := io.BytesIO(), "JPEG", quality=90)
            frames.append(serialize_message(JPEG, "jpeg", np.frombuffer(file.getvalue(), np.uint8)))
        else:
            frames.append(serialize_message(RAW, 480, 640, "rgb8", 0, 1920, rgb.ravel()))
    joints, names = [], [f"joint_{number}" for number in range(1, 8)]
    for angle in np.linspace(0, 2 * np.pi, RATE * LAP_S, endpoint=False):
        phase = angle * (1 + np.arange(7) % 3) + np.arange(7)
        state = np.array([np.sin(phase), np.cos(phase), 5 * np.sin(phase + 1)])
        joints.append(serialize_message(JOINT_STATE, names, *state + noise.normal(0, 0.01, (3, 7))))
    return {CAMERA: frames, JOINTS: joints}


def get_message_types(jpeg):
    return {CAMERA: JPEG if jpeg else RAW, JOINTS: JOINT_STATE}


def learn(path, directory):
    bags = [directory / f"lap{seed}.mcap" for seed in range(1, 6)]
    for seed, bag in enumerate(bags, 1):
        with bag.open("wb") as file:
            writer = Writer(file)
            writer.start("ros2")
            jpeg = seed > 2
            for topic, messages in simulate_lap(seed, jpeg).items():
                type_name = get_message_types(jpeg)[topic]
                schema = writer.register_schema(
                    type_name, "ros2msg", get_standard_definition(type_name).encode()
                )
                channel = writer.register_channel(topic, "cdr", schema)
                times = np.linspace(0, LAP_S, len(messages), endpoint=False)
                times += np.random.default_rng(seed).exponential(JITTER_S, len(times))
                for receive_time, message in zip(np.maximum.accumulate(times), messages, strict=True):
                    stamp = 10**18 + round(receive_time * 1e9)
                    writer.add_message(channel, stamp, message, stamp)
            writer.finish()
    neophobe.learn(bags).save(path)


def create_foxglove_publishers(type_names, port):
    """Return (publish, has_subscriber) functions by topic, and the server that must be kept alive."""
    import foxglove

    publishers = {}
    for topic, type_name in type_names.items():
        schema = foxglove.Schema(
            name=type_name, encoding="ros2msg", data=get_standard_definition(type_name).encode()
        )
        channel = foxglove.Channel(topic, schema=schema, message_encoding="cdr")
        publishers[topic] = channel.log, channel.has_sinks
    return publishers, foxglove.start_server(host="127.0.0.1", port=port)


def create_ros2_publishers(type_names, port):
    import rclpy
    from sensor_msgs import msg

    nodes, publishers = [], {}
    for topic, type_name in type_names.items():  # separate contexts, as for two drivers
        rclpy.init(context=(context := rclpy.Context()))
        nodes.append(node := rclpy.create_node(f"driver{len(nodes)}", context=context))
        publisher = node.create_publisher(
            getattr(msg, type_name.split("/")[2]), topic, 5 if topic == CAMERA else 1000
        )
        publishers[topic] = publisher.publish, publisher.get_subscription_count
    return publishers, nodes


def run_robot(options, port, pipe):
    messages, type_names = simulate_lap(0, options.jpeg), get_message_types(options.jpeg)
    publishers, _owner = (create_ros2_publishers if options.source == "ros2" else create_foxglove_publishers)(
        type_names, port
    )
    pipe.send("ready")
    while not all(has_subscriber() for _, has_subscriber in publishers.values()):
        time.sleep(0.01)
    time.sleep(0.3)
    pipe.send("started")
    start_time, cpu, sent = time.monotonic(), time.process_time(), Counter()
    while (elapsed := time.monotonic() - start_time) < options.seconds:
        for topic, rate in ((JOINTS, RATE), (CAMERA, FPS)):
            while sent[topic] <= elapsed * rate * options.multiple:
                message = messages[topic][int(sent[topic] / options.multiple) % len(messages[topic])]
                publishers[topic][0](
                    b"".join([message[:4], SEND_TIME.pack(time.monotonic()), memoryview(message)[12:]])
                )
                sent[topic] += 1
                if topic == CAMERA:  # send at most one overdue frame per step
                    break
        time.sleep(1 / RATE - (time.monotonic() - start_time) % (1 / RATE))
    pipe.send((sent, time.process_time() - cpu))
    pipe.recv()


class LatencyHistogram:
    """Bins of 0.1 ms, so that memory does not grow with the duration."""

    def __init__(self):
        self.pending = {CAMERA: deque(), JOINTS: deque()}  # time on the watch's clock, and of sending
        self.bins = {topic: [Counter() for _ in range(10)] for topic in self.pending}  # by tenth of the run
        self.decile = 0

    def record_arrival(self, topic, watch_time, message):
        self.pending[topic].append((watch_time, SEND_TIME.unpack_from(message, 4)[0]))

    def record_verdict(self, verdict):
        if (block := verdict.block) is None or not (block.frames or len(block.times)):
            return
        topic, last = (CAMERA, block.frames[-1].time) if block.frames else (JOINTS, block.times[-1])
        now, pending = time.monotonic(), self.pending[topic]
        while pending and pending[0][0] <= last:
            watch_time, sent = pending.popleft()
            if topic == JOINTS or watch_time == last:
                self.bins[topic][self.decile][int((now - sent) * 1e4) + 1] += 1

    def describe(self, topic):
        median, high, maximum = (
            compute_quantile(sum(self.bins[topic], Counter()), fraction) for fraction in (0.5, 0.99, 1)
        )
        decile_text = " ".join(f"{compute_quantile(bins, 0.99):.0f}" for bins in self.bins[topic])
        return (
            f"median {median:.1f}, 99% {high:.1f}, max {maximum:.1f}; 99% by tenth of the run: {decile_text}"
        )


def compute_quantile(bins, fraction):
    latencies, counts = np.array(sorted(bins.items()) or [(np.nan, 1)]).T
    return latencies[counts.cumsum().searchsorted(fraction * counts.sum())] / 10


def read_resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def read_steal_time_s():
    """Return the CPU steal time of a virtual machine."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def measure(options, model, directory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    pipe, robot_pipe = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=run_robot, args=(options, port, robot_pipe), daemon=True
    )
    process.start()
    robot_pipe.close()
    pipe.recv()
    watcher = Watcher(model, WatchOptions(threads=options.threads))
    latencies, memory, totals = LatencyHistogram(), [], []
    watcher.observers.append(latencies.record_verdict)
    counters = []  # after each tenth: the watch's processor time, stolen time, and frames scored
    if options.black_box:
        watcher.components.append(BlackBox(watcher, BlackBoxOptions(directory / "box")))

    def dispatch(route, watch_time, message, dispatch=Route.dispatch):
        latencies.record_arrival(route.topic, watch_time, message)
        dispatch(route, watch_time, message)

    def collect_statistics():
        pipe.recv()
        cpu = time.process_time()
        for latencies.decile in range(10):
            counters.append(
                (time.process_time(), read_steal_time_s(), watcher.inputs.frames[CAMERA].counts.scored)
            )
            time.sleep(options.seconds / 10)
            memory.append(read_resident_mb())
        counters.append(
            (time.process_time(), read_steal_time_s(), watcher.inputs.frames[CAMERA].counts.scored)
        )
        totals.extend([*pipe.recv(), time.process_time() - cpu])
        time.sleep(0.5)  # for messages in transit
        watcher.stop_event.set()

    address = "ros2:" if options.source == "ros2" else f"ws://127.0.0.1:{port}"
    watcher.context.workers.spawn(collect_statistics)
    with patch.object(Route, "dispatch", dispatch):
        outputs = list(watcher.run(open_source(address, watcher, ReplayOptions())))
    pipe.send("done")
    process.join()

    sent, robot_cpu, cpu = totals
    print(f"{options.seconds:g} s at {options.multiple:g} times the rate, over {options.source}, ", end="")
    print(f"{'JPEG' if options.jpeg else 'raw'} frames, on {describe_processor()}")
    for topic, queue in ((CAMERA, watcher.inputs.frames[CAMERA]), (JOINTS, watcher.inputs.signals)):
        lost = sent[topic] - queue.counts.scored
        print(f"{queue.item_name}s: {sent[topic]:,} sent, {lost:,} not scored ({lost / sent[topic]:.2%})")
        print(f"  ms from sending to score: {latencies.describe(topic)}")
    print(
        f"cores: {cpu / options.seconds:.2f} for the watch, {robot_cpu / options.seconds:.2f} for the robot"
    )
    used, stolen, frames = np.diff(counters, axis=0).T
    print(
        "the watch's processor ms for each frame, by tenth:",
        *(f"{value:.1f}" for value in 1e3 * used / frames),
    )
    print("CPU steal seconds, by tenth:", *(f"{value:.1f}" for value in stolen))
    print("resident MB after each tenth of the run:", *(f"{size:.0f}" for size in memory))
    events = [item for item in outputs if isinstance(item, neophobe.Event) and item.end is not None]
    print(f"events: {len(events)}", *events[:5], sep="\n  ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--multiple", type=float, default=1, help="of both rates")
    parser.add_argument("--source", choices=["ws", "ros2"], default="ws")
    parser.add_argument("--jpeg", action="store_true", help="send JPEG frames instead of rgb8")
    parser.add_argument("--black-box", action="store_true", help="as with -o")
    parser.add_argument("--threads", type=int, help="as for `neophobe watch`")
    parser.add_argument("--model", type=Path, help="keep the learned model here, for later runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model = options.model or Path(directory, "robot.neophobe")
        if not model.exists():  # in another process, so that it adds nothing to this one's memory
            learner = multiprocessing.get_context("spawn").Process(
                target=learn, args=(model, Path(directory))
            )
            learner.start()
            learner.join()
        measure(options, model, Path(directory))


if __name__ == "__main__":
    main()
