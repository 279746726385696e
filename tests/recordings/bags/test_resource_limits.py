"""Small files that would exhaust time or memory."""

import json
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import zstandard
from google.protobuf import descriptor_pb2, text_format
from recordings.factories import (
    JOINT_STATE,
    LoadedRecording,
    make_arm_messages,
    serialize_message,
    write_db3,
    write_mcap,
    write_ros1,
)

from neophobe.errors import NeophobeError
from neophobe.recordings.ros import MessageDecoder

NESTED_PROTO = """file { name: "a.proto" syntax: "proto3" message_type { name: "Node"
  field { name: "children" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Node" } } }"""
NESTED_DESCRIPTOR = text_format.Parse(NESTED_PROTO, descriptor_pb2.FileDescriptorSet()).SerializeToString()


@pytest.mark.parametrize(
    ("type_name", "options", "message", "reason"),
    [
        ("", {"wire": "json"}, json.dumps({"k" * 2000: {"a": 1}}).encode(), "1,024 characters"),
        ("", {"wire": "json"}, json.dumps({"name": ["k" * 2000], "a": [1]}).encode(), "1,024 characters"),
        ("", {"wire": "json"}, json.dumps({key: [None] for key in range(5000)}).encode(), "4,096 channels"),
        (JOINT_STATE, {}, serialize_message(JOINT_STATE, {"name": ["k" * 2000]}), "1,024 characters"),
        ("a/B", {"definition": f"int8 {'k' * 2000}"}, b"\0\1\0\0\0", "1,024 characters"),
        (
            "a/B",
            {"definition": "int8 a\nstd_msgs/Empty[70000] b", "wire": "ros1"},
            bytes(1),
            "does not match",
        ),
        ("Node", {"definition": NESTED_DESCRIPTOR, "wire": "protobuf"}, b"\x0a\0" * 70_000, "65,536 fields"),
    ],
    ids=range(7),
)
def test_oversized_message_is_skipped(type_name, options, message, reason):
    warnings = []
    assert MessageDecoder("/t", type_name, **options, warn=warnings.append).samples([(0.0, message)]) == []
    assert reason in warnings[0]


@pytest.mark.parametrize("member", ["long a[((((2))))]", "sequence<" * 16 + "long" + ">" * 16 + " a"])
def test_idl_that_takes_exponential_time_is_invalid(member):
    definition = f"module a {{ module msg {{ struct B {{ {member}; }}; }}; }};"
    assert "not valid" in MessageDecoder("/t", "a/B", definition, "ros2idl").stream.reason


def test_json_image_with_too_many_values_is_a_corrupt_frame(monkeypatch):
    monkeypatch.setattr("neophobe.recordings.messages.tree_parser.MAX_TREE_BYTES", 100)
    message = json.dumps({"width": 200, "height": 1, "encoding": "mono8", "data": [0] * 200}).encode()
    (frame,) = MessageDecoder("/t", "foxglove.RawImage", wire="json").frames([(0.0, message)])
    with pytest.raises(NeophobeError, match="limit of 100 values"):
        frame.decode()


def test_compression_ratio_of_a_chunk_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("neophobe.recordings.bags.storage.MAX_MESSAGE_BYTES", 1 << 20)
    with pytest.raises(NeophobeError, match="uncompressed size exceeds"):
        LoadedRecording(write_mcap(tmp_path / "run.mcap", [("/j", JOINT_STATE, 0, bytes(4 << 20))]))


def test_total_size_of_compressed_messages_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("neophobe.recordings.bags.storage.MAX_MESSAGE_BYTES", 1 << 20)
    rows = [("/j", JOINT_STATE, time, zstandard.compress(bytes(1 << 19))) for time in range(8)]
    with pytest.raises(NeophobeError, match="uncompressed size exceeds"):
        LoadedRecording(write_mcap(tmp_path / "run.mcap", rows))


def test_temporary_copy_of_a_zstd_file_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("neophobe.recordings.bags.reader.MAX_CHUNK_BYTES", 1 << 20)
    (tmp_path / "run.mcap.zstd").write_bytes(zstandard.compress(bytes(4 << 20)))
    with pytest.raises(NeophobeError, match="decompresses beyond the limit"):
        LoadedRecording(tmp_path / "run.mcap.zstd")


@pytest.mark.parametrize(
    ("container", "name", "write"), [("mcap", "a.mcap", write_mcap), ("ros1", "a.bag", write_ros1)]
)
def test_record_count_of_a_chunk_is_limited(tmp_path, monkeypatch, container, name, write):
    for module in (container, "storage"):
        monkeypatch.setattr(f"neophobe.recordings.bags.{module}.MAX_CHUNK_RECORDS", 10)
    with pytest.raises(NeophobeError, match="limit of 10 records"):
        LoadedRecording(write(tmp_path / name, make_arm_messages(100)))


def test_db3_view_is_never_executed(tmp_path):
    path = write_db3(tmp_path / "run.db3", make_arm_messages(5))
    with closing(sqlite3.connect(path)) as database:
        database.executescript(
            "DROP TABLE topics; CREATE VIEW topics AS WITH RECURSIVE t(id) AS "
            "(SELECT 1 UNION ALL SELECT id + 1 FROM t LIMIT 5) "
            "SELECT id, 'a' AS name, 'b' AS type, 'cdr' AS serialization_format FROM t"
        )
    with pytest.raises(NeophobeError, match="not a ROS 2 bag"):
        LoadedRecording(path)


def test_db3_cells_that_share_overflow_pages_are_read_a_bounded_number_of_times(tmp_path):
    image = ("/camera", "sensor_msgs/msg/CompressedImage", 0, {"format": "png", "data": b"x" * 40_000})
    data = bytearray(write_db3(tmp_path / "run.db3", [image]).read_bytes())
    page = data.index(b"png\0") // 4096 * 4096  # the leaf page
    data[page + 3 : page + 5] = struct.pack(">H", 100)
    data[page + 8 : page + 208] = data[page + 8 : page + 10] * 100
    data[28:32] = struct.pack(">I", 10_000)  # the stated page count, so that the file appears truncated
    (tmp_path / "run.db3").write_bytes(data)
    assert 1 <= len(LoadedRecording(tmp_path / "run.db3").frames) <= 2


def test_fuzzed_inputs_yield_data_or_neophobe_error():
    command = [sys.executable, "-W", "error", "-m", "recordings.bags.fuzzer", "0", "25"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("250 inputs, 0 failures\n", "")
