"""After a power loss, data that was not flushed to disk reads as zeros."""

import random

import numpy as np
import pytest
import zstandard
from recordings.factories import (
    IMAGE,
    LoadedRecording,
    encode_image,
    make_image,
    write_db3,
    write_mcap,
    write_ros1,
    write_ulog,
)

from neophobe.errors import CorruptFrameError

VALUES = np.random.default_rng(0).uniform(1, 2, (1500, 3))
ROWS = [
    ("/a", "geometry_msgs/msg/Vector3", index / 100, dict(zip("xyz", row, strict=True)))
    for index, row in enumerate(VALUES)
]
FORMS = {
    "plain.bag": write_ros1,
    "lz4.bag": lambda path, rows: write_ros1(path, rows, "LZ4"),
    "plain.mcap": lambda path, rows: write_mcap(path, rows, "NONE", enable_crcs=False),
    "lz4.mcap": lambda path, rows: write_mcap(path, rows, "LZ4", enable_crcs=False),
    "zstd.mcap": lambda path, rows: write_mcap(path, rows, enable_crcs=False),
    "checked.mcap": lambda path, rows: write_mcap(path, rows, "NONE"),
    "loose.mcap": lambda path, rows: write_mcap(path, rows, use_chunking=False),
    "a.db3": write_db3,
}


@pytest.mark.parametrize("form", FORMS)
def test_zero_padding_gives_the_same_samples_as_truncation(tmp_path, form):
    path, generator = FORMS[form](tmp_path / form, ROWS), random.Random(0)
    original = path.read_bytes()
    for _ in range(12):
        cut = round(len(original) * generator.uniform(0.4, 0.7))
        path.write_bytes(original[:cut])
        intact = len(LoadedRecording(path).values["/a/z"])
        path.write_bytes(
            original[:cut] + bytes(generator.choice([generator.randrange(1, 99), 8192, len(original) - cut]))
        )
        loaded = LoadedRecording(path)
        count = len(loaded.values["/a/z"])
        assert [loaded.values[f"/a/{axis}"] for axis in "xyz"] == VALUES[:count].T.tolist()
        assert count >= intact - 1
        assert "truncated" in loaded.warnings


@pytest.mark.parametrize("form", ["plain.bag", "plain.mcap"])
def test_zeroed_region_gives_no_false_sample(tmp_path, form):
    path = FORMS[form](tmp_path / form, ROWS)
    original = path.read_bytes()
    offset = original.index(VALUES[700, 1].tobytes())
    path.write_bytes(original[:offset] + bytes(200) + original[offset + 200 :])
    loaded = LoadedRecording(path)
    assert set(loaded.values["/a/z"]) < set(VALUES[:, 2]) and len(loaded.values["/a/z"]) > 1300
    assert "corrupt" in loaded.warnings


def test_zero_valued_data_is_kept(tmp_path):
    black = {"height": 100, "width": 100, "step": 100, "encoding": "mono8", "data": bytes(10_000)}
    loaded = LoadedRecording(
        write_db3(tmp_path / "a.db3", [("/camera", IMAGE, time, black) for time in range(3)])
    )
    assert (len(loaded.frames), loaded.warnings) == (3, "")
    rows = [*ROWS[:5], ("/a", "geometry_msgs/msg/Vector3", 1, {"x": 123.456})]
    path = write_mcap(tmp_path / "a.mcap", rows, use_chunking=False)
    original = path.read_bytes()
    path.write_bytes(original[: original.index(np.float64(123.456).tobytes()) + 24])
    assert LoadedRecording(path).values["/a/z"] == [*VALUES[:5, 2], 0]


def test_zero_padded_flight_log_is_truncated(tmp_path):
    path = write_ulog(tmp_path / "a.ulg")
    path.write_bytes(path.read_bytes()[:-8] + bytes(4096))
    loaded = LoadedRecording(path)
    assert loaded.values["vehicle_local_position/x"] == list(range(49))
    assert "truncated" in loaded.warnings


def test_zero_tail_corrupts_jpeg_unless_it_is_only_padding(tmp_path):
    original = encode_image(make_image(), "JPEG")
    (tmp_path / "1.jpg").write_bytes(original + bytes(4096))
    (tmp_path / "2.jpg").write_bytes(original[:-100] + bytes(4096))
    padded, cut = LoadedRecording(tmp_path).frames
    assert padded.rgb.shape == (48, 64, 3)
    with pytest.raises(CorruptFrameError):
        cut.decode()


@pytest.mark.parametrize("removed_bytes", [0, 1, 500])
def test_truncated_zstd_table_reports_lost_data(tmp_path, removed_bytes):
    lines = ["time,x\n", *(f"{index / 100},{row[0]}\n" for index, row in enumerate(VALUES))]
    data = b"".join(zstandard.compress("".join(part).encode()) for part in (lines[:1001], lines[1001:]))
    (path := tmp_path / "run.csv.zst").write_bytes(data[: len(data) - removed_bytes])
    loaded = LoadedRecording(path)
    assert loaded.until == pytest.approx(9.99 if removed_bytes else 14.99)
    assert loaded.recording.has_lost_data == bool(removed_bytes)
