import struct

import numpy as np
import pytest
from recordings.factories import LoadedRecording, write_ulog

from neophobe.errors import NeophobeError


def test_fields_become_channels_and_stale_values_are_dropped(tmp_path):
    loaded = LoadedRecording(write_ulog(tmp_path / "flight.ulg"))
    assert loaded.values["sensor_combined/gyro_rad/1"] == [-(i % 3) for i in range(50)]
    assert loaded.times["vehicle_local_position/x"] == [i / 100 for i in range(50)]
    assert loaded.until == 0.49
    assert [name for name, stream in loaded.recording.streams.items() if stream.pose] == [
        "vehicle_local_position"
    ]


def test_long_log_has_bounded_batches(tmp_path):
    loaded = LoadedRecording(write_ulog(tmp_path / "flight.ulg", 9000), ["sensor_combined"])
    assert [len(samples.times) for batch in loaded.batches for samples in batch.samples] == [8192, 808]


@pytest.mark.parametrize("removed_bytes", [22, 30, 48])
def test_truncated_log_is_read_with_warning(tmp_path, removed_bytes):
    path = write_ulog(tmp_path / "flight.ulg")
    assert not LoadedRecording(path).warnings
    path.write_bytes(path.read_bytes()[:-removed_bytes])
    loaded = LoadedRecording(path)
    assert len(loaded.values["sensor_combined/gyro_rad/0"]) == 49
    assert "truncated" in loaded.warnings and "ends at 0.5 s" in loaded.warnings


def test_oversized_log_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("neophobe.recordings.ulog.MAX_ULOG_BYTES", 100)
    with pytest.raises(NeophobeError, match="past the limit"):
        LoadedRecording(write_ulog(tmp_path / "flight.ulg"))


def test_corrupt_length_in_definitions_does_not_hang(tmp_path):
    path = write_ulog(tmp_path / "flight.ulg")
    head, filler = path.read_bytes()[:59], b"\x64\0Z" + b"x" * 100
    path.write_bytes(head + filler * 200 + struct.pack("<HB", 103 * 100 + 1, 1))
    with pytest.raises(NeophobeError, match="holds no messages"):
        LoadedRecording(path)


def append_messages(path, message_id, timestamps_us, padding_bytes):
    bodies = [struct.pack("<HQ", message_id, timestamp) + bytes(padding_bytes) for timestamp in timestamps_us]
    path.write_bytes(
        path.read_bytes() + b"".join(struct.pack("<HB", len(body), ord("D")) + body for body in bodies)
    )


@pytest.mark.parametrize("message_count", [5, 500])
def test_topic_on_another_clock_is_reported_and_does_not_extend_log(tmp_path, message_count):
    path = write_ulog(tmp_path / "flight.ulg")
    append_messages(path, 2, 3_600_000_000 + 10_000 * np.arange(message_count), 4)
    loaded = LoadedRecording(path)
    assert (loaded.until, len(loaded.values["sensor_combined/gyro_rad/0"])) == (0.49, 50)
    assert loaded.warnings == "Messages of mission were skipped: they are on another clock."
    assert loaded.recording.streams["mission"].kind == "skipped"


def test_logging_pause_is_kept_as_gap(tmp_path):
    path = write_ulog(tmp_path / "flight.ulg")
    for message_id, padding_bytes in (0, 16), (1, 8):
        append_messages(path, message_id, [65_000_000, 65_010_000], padding_bytes)
    loaded = LoadedRecording(path)
    assert (loaded.until, loaded.warnings) == (60.01, "")
