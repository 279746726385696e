"""Seeded mutation fuzzing of each file format. NEOPHOBE_DAMAGE_ROUNDS sets the number of mutants."""

import os
import random
from contextlib import suppress

import h5py
import polars as pl
import pytest
from recordings.factories import (
    COMPRESSED,
    IMAGE,
    LoadedRecording,
    encode_image,
    make_arm_messages,
    make_image,
    write_db3,
    write_foxglove,
    write_mcap,
    write_ros1,
    write_ulog,
    write_video,
)

from neophobe.errors import CorruptFrameError, NeophobeError
from neophobe.imaging.bit_depth import apply_pixel_range
from neophobe.survey import select, survey

SMALL = make_image(0, 8, 8)
RAW = {"height": 8, "width": 8, "step": 24, "encoding": "rgb8", "data": SMALL.tobytes()}
ROWS = sorted(
    make_arm_messages(80)
    + [("/raw", IMAGE, i / 10, RAW) for i in range(5)]
    + [("/png", COMPRESSED, i / 10, {"format": "png", "data": encode_image(SMALL)}) for i in range(5)]
    + [("/drive", "acme/msg/Drive", i / 10, {"spares": [{"note": "x" * i}]}) for i in range(8)],
    key=lambda row: row[2],
)
TABLE = pl.DataFrame({"time": [i / 10 for i in range(60)], "a": range(60), "mode": ["on, fast"] * 60})


def write_episode(path):
    with h5py.File(path, "w") as file:
        file.update({"time": TABLE["time"].to_numpy(), "obs/q": [[1.5, 2]] * 60, "mode": ["on"] * 60})


def write_foxglove_types(path):
    sdk = pytest.importorskip("foxglove", reason="needs foxglove-sdk").messages
    topics = {
        "/joints": [sdk.JointStates(joints=[sdk.JointState(name="hip", effort=i)]) for i in range(20)],
        "/raw": [sdk.RawImage(**RAW)] * 5,
        "/json": [{"name": ["a", "b"], "effort": [i, 2], "on": {"mode": "auto"}} for i in range(20)],
    }
    write_foxglove(path, topics, loose=True)


WRITERS = {
    "foxglove.mcap": write_foxglove_types,
    "plain.bag": lambda path: write_ros1(path, ROWS),
    "lz4.bag": lambda path: write_ros1(path, ROWS, "LZ4"),
    "bz2.bag": lambda path: write_ros1(path, ROWS, "BZ2"),
    "zstd.mcap": lambda path: write_mcap(path, ROWS),
    "plain.mcap": lambda path: write_mcap(path, ROWS, "NONE", enable_crcs=False),
    "loose.mcap": lambda path: write_mcap(path, ROWS, use_chunking=False),
    "a.db3": lambda path: write_db3(path, ROWS),
    "a.ulg": write_ulog,
    "a.csv": TABLE.write_csv,
    "a.parquet": TABLE.write_parquet,
    "a.hdf5": write_episode,
    "a.mp4": lambda path: write_video(path, range(0, 2000, 100)),
    "a.mkv": lambda path: write_video(path, range(0, 2000, 100)),
    "a.ts": lambda path: write_video(path, range(0, 2000, 100)),
    "a.h264": lambda path: write_video(path, range(0, 2000, 100)),
    "deep.png": lambda path: path.write_bytes(encode_image(SMALL[:, :, 0].astype("u2") * 99)),
    "a.jpg": lambda path: path.write_bytes(encode_image(make_image(), "JPEG")),
    "a.png": lambda path: path.write_bytes(encode_image(make_image())),
    "a.tif": lambda path: path.write_bytes(encode_image(SMALL, "TIFF")),
}


def corrupt_bytes(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 3, 20])):
        offset, size = generator.randrange(len(data) or 1), generator.choice([1, 1, 4, 8, 200])
        replacements = [
            generator.randbytes(size),
            generator.randbytes(size),
            bytes(size),
            b"\xff" * size,
            b"",
        ]
        data[offset : offset + size] = generator.choice(replacements)
    return data[: generator.randrange(len(data) or 1)] if generator.random() < 0.2 else data


@pytest.mark.parametrize("name", WRITERS)
def test_corrupt_file_gives_data_or_neophobe_error(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    original = path.read_bytes()
    for seed in range(int(os.environ.get("NEOPHOBE_DAMAGE_ROUNDS", 40))):
        path.write_bytes(corrupt_bytes(original, random.Random(seed)))
        try:
            loaded = LoadedRecording(path)
            select([survey(loaded.recording)])
        except NeophobeError as error:
            assert str(error).startswith(str(path)), seed
            continue
        assert loaded.batches, seed
        for frame in loaded.frames:
            with suppress(CorruptFrameError):
                assert frame.rgb.shape[2] == 3, seed
                assert apply_pixel_range(frame, (0, 9999)).rgb.shape == frame.rgb.shape, seed
