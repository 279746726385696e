"""Writes small recordings with third-party writers, and loads them completely."""

import io
import struct
from collections import defaultdict
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np
import pytest
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from PIL import Image
from rosbags.rosbag1 import Writer as Writer1
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin
from rosbags.rosbag2 import Writer as Writer2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from neophobe.recordings import ReadOptions, open_recording

START_NS = 1_700_000_000 * 10**9
JOINT_STATE, IMAGE, COMPRESSED = (f"sensor_msgs/msg/{n}" for n in ("JointState", "Image", "CompressedImage"))
SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
needs_shared = pytest.mark.skipif(
    not SHARED_DATA.is_dir(), reason="the real recordings in ../shared are absent"
)
CUSTOM_DEFINITIONS = {
    "acme/msg/Motor": "float32 current\nint16[2] temperatures\nstring note\nbool on",
    "acme/msg/Drive": "std_msgs/Header header\nacme/Motor left\nacme/Motor[] spares\nuint8[] blob",
    "foxglove_msgs/msg/CompressedVideo": (
        "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format"
    ),
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": (
        "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\n"
        "bool is_bigendian\nuint8[] data"
    ),
}


@cache
def load_typestore(ros1=False):
    types = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    for name, text in CUSTOM_DEFINITIONS.items():
        types.register(get_types_from_msg(text, name))
    return types


def build_message(types, name, values):
    """Build a message from nested dicts. Omitted fields are zero or empty."""

    def build_value(description, value):
        node, detail = description
        if node.name == "NAME":
            return build_message(types, detail, value or {})
        if node.name == "BASE":
            return value if value is not None else "" if detail[0] == "string" else 0
        item, length = detail
        value = [None] * (length if node.name == "ARRAY" else 0) if value is None else value
        if item[0].name == "NAME" or item[1][0] == "string":
            return [build_value(item, element) for element in value]
        if isinstance(value, bytes):
            return np.frombuffer(value, np.uint8)
        return np.array([element or 0 for element in value], {"char": "uint8"}.get(item[1][0], item[1][0]))

    return types.types[name](*(build_value(kind, values.get(key)) for key, kind in types.fielddefs[name][1]))


def serialize_message(name, values, ros1=False):
    message = build_message(load_typestore(ros1), name, values)
    return bytes(
        (load_typestore(True).serialize_ros1 if ros1 else load_typestore().serialize_cdr)(message, name)
    )


def make_arm_messages(count, rate=100):
    """Return JointState rows of (topic, type, seconds, values), the input of the bag writers."""
    return [
        ("/joint_states", JOINT_STATE, i / rate,
         {"name": ["hip", "knee"], "position": [i / 8, np.sin(i)], "effort": [i % 7, -i]})
        for i in range(count)
    ]  # fmt: skip


def _write_messages(writer, rows, ros1):
    connections = {}
    with writer:
        for topic, name, time, values in rows:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, name, typestore=load_typestore(ros1))
            writer.write(
                connections[topic], START_NS + round(time * 1e9), serialize_message(name, values, ros1)
            )


def write_ros1(path, rows, compression=None):
    writer = Writer1(path)
    writer.chunk_threshold = 8192
    if compression:
        writer.set_compression(Writer1.CompressionFormat[compression])
    _write_messages(writer, rows, ros1=True)
    return path


def write_rosbag2(directory, rows, storage="SQLITE3", compression=None):
    writer = Writer2(directory, version=9, storage_plugin=StoragePlugin[storage])
    if compression:
        writer.set_compression(CompressionMode[compression], CompressionFormat.ZSTD)
    _write_messages(writer, rows, ros1=False)
    return directory


def write_db3(path, rows):
    (file,) = write_rosbag2(path.with_suffix(".folder"), rows).glob("*.db3")
    return file.rename(path)


def write_mcap(path, rows, compression="ZSTD", chunk_size=8192, **options):
    with path.open("wb") as file:
        writer = McapWriter(file, chunk_size, compression=CompressionType[compression], **options)
        writer.start("ros2")
        channels = {}
        for topic, name, time, values in rows:
            if topic not in channels:
                text = load_typestore().generate_msgdef(name, ros_version=2)[0]
                schema = writer.register_schema(name, "ros2msg", text.encode())
                channels[topic] = writer.register_channel(topic, "cdr", schema)
            data = values if isinstance(values, bytes) else serialize_message(name, values)
            writer.add_message(channels[topic], START_NS + round(time * 1e9), data, 0)
        writer.finish()
    return path


def write_foxglove(path, topics, loose=False):
    """Write each topic's messages at 10 Hz."""
    foxglove = pytest.importorskip("foxglove", reason="needs foxglove-sdk")
    context = foxglove.Context()
    unchunked_options = foxglove.mcap.MCAPWriteOptions(compression=None, use_chunks=False)
    with foxglove.open_mcap(str(path), context=context, writer_options=unchunked_options if loose else None):
        for topic, messages in topics.items():
            kind = getattr(foxglove.channels, f"{type(messages[0]).__name__}Channel", foxglove.Channel)
            channel = kind(topic, context=context)
            for index, message in enumerate(messages):
                channel.log(message, log_time=START_NS + index * 10**8)
    return path


def write_ulog(path, count=50):
    """Follows https://docs.px4.io/main/en/dev_log/ulog_file_format.html"""

    def encode_record(kind, body):
        return struct.pack("<HB", len(body), ord(kind)) + body

    data = b"ULog\x01\x12\x35\x01" + struct.pack("<Q", 5_000_000) + encode_record("B", bytes(40))
    data += encode_record(
        "F", b"sensor_combined:uint64_t timestamp;float[3] gyro_rad;uint32_t gyro_integral_dt;"
    )
    data += encode_record("F", b"vehicle_local_position:uint64_t timestamp;float x;float vz;")
    data += encode_record("F", b"mission:uint64_t timestamp;int32_t count;")
    for key, name in enumerate((b"sensor_combined", b"vehicle_local_position", b"mission")):
        data += encode_record("A", struct.pack("<BH", 0, key) + name)
    data += encode_record("D", struct.pack("<HQi", 2, 900_000_000, 3))  # left over from an earlier boot
    data += encode_record("D", struct.pack("<HQff", 1, 1_000, 0, 0))  # from before the log began
    for i in range(count):
        data += encode_record(
            "D", struct.pack("<HQfffI", 0, 5_000_000 + 10_000 * i, i % 5, -(i % 3), i % 4, 4000)
        )
        data += encode_record("D", struct.pack("<HQff", 1, 5_000_000 + 10_000 * i, i, i % 2))
    path.write_bytes(data)
    return path


def make_image(shade=0, height=48, width=64):
    """Return a gradient that is red at the top left, which reveals swapped channels and rotations."""
    y, x = np.mgrid[:height, :width]
    rgb = [230 - 200 * (x / width + y / height) / 2, 30 + shade + 100 * x / width, 20 + 200 * y / height]
    return np.stack(rgb, axis=2).astype(np.uint8)


def encode_image(pixels, format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def write_video(path, milliseconds, codec="libx264"):
    with av.open(str(path), "w") as container:
        video = container.add_stream(codec, rate=10, width=64, height=48, pix_fmt="yuv420p")
        video.codec_context.time_base = Fraction(1, 1000)
        for index, time in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(make_image(index % 25 * 4))
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return path


def encode_h264(images):
    """Return one packet per image, with a keyframe interval of 5."""
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = 64, 48, "yuv420p", Fraction(1, 10)
    codec.options = {"tune": "zerolatency", "g": "5", "sc_threshold": "0", "crf": "10"}
    return [bytes(packet) for rgb in images for packet in codec.encode(av.VideoFrame.from_ndarray(rgb))]


def compute_mean_difference(a, b):
    assert a.shape == b.shape
    assert a.dtype == np.uint8
    return np.abs(a.astype(int) - b).mean()


class LoadedRecording:
    """Loads an entire recording, and asserts the contract of `batches`."""

    def __init__(self, path, streams=None, **options):
        self.recording = open_recording(path, ReadOptions(**options))
        self.batches = list(self.recording.batches(self.recording.streams if streams is None else streams))
        self.warnings = " ".join(self.recording.warnings)
        self.frames = [frame for batch in self.batches for frame in batch.frames]
        series, previous_until = defaultdict(list), -np.inf
        for batch in self.batches:
            assert batch.until > previous_until
            assert all(previous_until < frame.time <= batch.until for frame in batch.frames)
            for samples in batch.samples:
                assert samples.values.shape == (len(samples.times), len(samples.channels))
                assert samples.values.dtype == samples.times.dtype == np.float64
                assert previous_until < samples.times[0] <= samples.times[-1] <= batch.until
                assert (np.diff(samples.times) >= 0).all()
                assert not np.isinf(samples.values).any()
                for name, values in zip(samples.channels, samples.values.T, strict=True):
                    series[name].append(np.stack([samples.times, values])[:, ~np.isnan(values)])
            previous_until = batch.until
        self.until = previous_until
        merged = {name: np.hstack(parts) for name, parts in series.items()}
        merged = {
            name: pair[:, np.argsort(pair[0], kind="stable")] for name, pair in merged.items() if pair.size
        }
        self.times = {name: pair[0].tolist() for name, pair in merged.items()}
        self.values = {name: pair[1].tolist() for name, pair in merged.items()}
