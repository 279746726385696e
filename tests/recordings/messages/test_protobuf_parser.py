"""Protobuf messages written by foxglove-sdk, and custom types."""

import base64

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from recordings.factories import (
    LoadedRecording,
    compute_mean_difference,
    encode_h264,
    encode_image,
    make_image,
    write_foxglove,
)

from neophobe.recordings.ros import MessageDecoder
from neophobe.streams.feed import Condition
from neophobe.survey import select, survey

foxglove = pytest.importorskip("foxglove", reason="needs foxglove-sdk")
sdk = foxglove.messages


def test_implicit_zero_is_a_sample(tmp_path):
    loaded = LoadedRecording(
        write_foxglove(tmp_path / "a.mcap", {"/a": [sdk.Vector3(x=x, y=0, z=0) for x in (0, 1.5, np.inf)]})
    )
    assert loaded.values == {"/a/x": [0, 1.5], "/a/y": [0, 0, 0], "/a/z": [0, 0, 0]}
    assert (loaded.times["/a/y"], loaded.warnings) == ([0, 0.1, 0.2], "")


def test_joints_are_keyed_by_name_and_unset_fields_are_missing(tmp_path):
    hip, knee = sdk.JointState(name="hip", position=0, effort=2), sdk.JointState(name="knee", position=3)
    orders = [sdk.JointStates(timestamp=sdk.Timestamp(5, 6), joints=j) for j in ([hip, knee], [knee, hip])]
    loaded = LoadedRecording(write_foxglove(tmp_path / "a.mcap", {"/all": orders, "/each": [hip, knee]}))
    assert loaded.values == {
        "/all/hip/position": [0, 0], "/all/hip/effort": [2, 2], "/all/knee/position": [3, 3],
        "/each/hip/position": [0], "/each/hip/effort": [2], "/each/knee/position": [3],
    }  # fmt: skip


def test_raw_compressed_and_video_images_are_decoded(tmp_path):
    rgb = make_image()
    bgr = sdk.RawImage(width=64, height=48, encoding="bgr8", step=192, data=rgb[:, :, ::-1].tobytes())
    depth = np.full((48, 64), 1500, np.uint16)
    topics = {
        "/raw": [bgr],
        "/jpeg": [sdk.CompressedImage(format="jpeg", data=encode_image(rgb, "JPEG", quality=95))],
        "/webp": [sdk.CompressedImage(format="webp", data=encode_image(rgb, "WEBP", quality=95))],
        "/avif": [sdk.CompressedImage(format="avif", data=encode_image(rgb, "AVIF", quality=95))],
        "/video": [sdk.CompressedVideo(format="h264", data=packet) for packet in encode_h264([rgb] * 3)],
        "/range": [sdk.RawImage(width=64, height=48, encoding="16UC1", step=128, data=depth.tobytes())],
        "/depth": [sdk.CompressedImage(format="png", data=encode_image(depth))],
    }
    loaded = LoadedRecording(write_foxglove(tmp_path / "a.mcap", topics))
    images = [frame for frame in loaded.frames if loaded.recording.streams[frame.stream].kind == "camera"]
    assert sorted(frame.stream for frame in images) == [
        "/avif",
        "/jpeg",
        "/raw",
        *["/video"] * 3,
        "/webp",
    ]
    assert all(compute_mean_difference(frame.rgb, rgb) < 3 for frame in images)
    depths = {frame.stream: frame.payload.ranges.mean() for frame in loaded.frames if frame not in images}
    assert depths == pytest.approx({"/range": 1.5, "/depth": 1.5})


def test_default_selection_treats_foxglove_types_like_ros_types(tmp_path):
    def make_messages(make):
        return [make(sdk.Vector3(x=np.sin(index), y=1, z=0)) for index in range(20)]

    topics = {
        "/odom": make_messages(lambda v: sdk.Odometry(pose=sdk.Pose(position=v), linear_velocity=v)),
        "/where": make_messages(lambda v: sdk.PoseInFrame(frame_id="map", pose=sdk.Pose(position=v))),
        "/fix": make_messages(lambda v: sdk.LocationFix(latitude=50, longitude=8)),
        "/frames": make_messages(lambda v: sdk.FrameTransform(translation=v)),
        "/log": make_messages(lambda v: sdk.Log(message="hello", line=3)),
        "/scene": make_messages(lambda v: sdk.SceneUpdate()),
        "/scan": make_messages(lambda v: sdk.LaserScan(ranges=[1.0, 2.0])),
    }
    recording = LoadedRecording(write_foxglove(tmp_path / "a.mcap", topics)).recording
    assert [name for name, stream in recording.streams.items() if stream.pose] == ["/fix", "/odom", "/where"]
    assert select([survey(recording)]).signals == {
        "/fix": ("/fix/latitude", "/fix/longitude", "/fix/altitude"),
        "/odom": tuple(f"/odom/{field}/{a}" for field in ("pose/position", "linear_velocity") for a in "xyz"),
        "/where": tuple(f"/where/pose/position/{a}" for a in "xyz"),
    }


def test_when_accepts_protobuf_and_json_strings(tmp_path):
    modes, levels = ["idle", "auto", "auto", "idle"], [sdk.LogLevel.Info, sdk.LogLevel.Error]
    topics = {
        "/log": [sdk.Log(message=mode, level=levels[mode == "auto"]) for mode in modes],
        "/state": [{"mode": mode} for mode in modes],
    }
    recording = LoadedRecording(write_foxglove(tmp_path / "a.mcap", topics)).recording
    for condition in ("/log/message=auto", "/log/level=ERROR", "/log/level=4", "/state/mode=auto"):
        assert Condition.parse(condition).find_intervals(recording) == [(0.1, 0.3)]


FILES = """
file { name: "drive.proto" package: "acme" syntax: "proto3" dependency: "motor.proto"
  message_type { name: "Drive"
    field { name: "motors" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE
      type_name: ".acme.Drive.MotorsEntry" }
    field { name: "counts" number: 2 label: LABEL_REPEATED type: TYPE_SINT64 }
    field { name: "blob" number: 3 type: TYPE_BYTES }
    field { name: "spare" number: 4 type: TYPE_MESSAGE type_name: ".acme.Drive" }
    nested_type { name: "MotorsEntry" options { map_entry: true }
      field { name: "key" number: 1 type: TYPE_STRING }
      field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".acme.Motor" } } } }
file { name: "motor.proto" package: "acme" syntax: "proto3"
  message_type { name: "Motor"
    field { name: "current" number: 1 type: TYPE_FLOAT }
    field { name: "on" number: 2 type: TYPE_BOOL } } }
"""


@pytest.mark.parametrize("encode_definition", [bytes, lambda data: base64.b64encode(data).decode()])
def test_custom_type_is_decoded_and_corrupt_message_is_skipped(encode_definition):
    files, pool = (
        text_format.Parse(FILES, descriptor_pb2.FileDescriptorSet()),
        descriptor_pool.DescriptorPool(),
    )
    for file in reversed(files.file):
        pool.Add(file)
    drive = message_factory.GetMessageClass(pool.FindMessageTypeByName("acme.Drive"))
    text = 'motors { key: "left" value { current: 1.5 } } counts: [-3, 4] blob: "abc"'
    message = text_format.Parse(text, drive()).SerializeToString()
    warnings = []
    definition = encode_definition(files.SerializeToString())
    decoder = MessageDecoder("/t", "acme.Drive", definition, wire="protobuf", warn=warnings.append)
    (samples,) = decoder.samples([(0.0, message[:-1]), (1.0, message)])
    assert dict(zip(samples.channels, *samples.values.tolist(), strict=True)) == {
        "/t/motors/left/current": 1.5, "/t/motors/left/on": 0, "/t/counts/0": -3, "/t/counts/1": 4,
    }  # fmt: skip
    assert warnings == ["A message on /t was skipped: the message does not match its type's definition."]
