"""Decoding and encoding of scans and depth images."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from recordings.factories import LoadedRecording, encode_image, write_foxglove, write_mcap

from neophobe.errors import CorruptFrameError, NeophobeError
from neophobe.modalities.range import RangeModality
from neophobe.recordings.ros import serialize_message

MODALITY, SCAN = RangeModality(), "sensor_msgs/msg/LaserScan"
SCAN_FIELDS = {"angle_min": -1.0, "angle_increment": 0.25, "range_min": 0.1, "range_max": 30.0}


def load_frame(tmp_path, type_name, message):
    (frame,) = LoadedRecording(write_mcap(tmp_path / "run.mcap", [("/sensor", type_name, 0, message)])).frames
    return frame


def test_invalid_ranges_become_no_return(tmp_path):
    ranges = [2.0, np.inf, -np.inf, np.nan, 0, -1, 0.05, 65.533, 3.0]
    scan = load_frame(tmp_path, SCAN, {**SCAN_FIELDS, "ranges": ranges}).payload
    assert scan.ranges.tolist() == [[2, *[np.inf] * 7, 3]]
    assert np.angle(scan.compute_points()) == pytest.approx([-1, 1])


def test_clockwise_scan_has_the_same_points():
    counterclockwise = MODALITY.create_frame("s", 0, {**SCAN_FIELDS, "ranges": [1, 2, 3]})
    clockwise = MODALITY.create_frame(
        "s", 0, {"angle_min": -0.5, "angle_increment": -0.25, "ranges": [3, 2, 1]}
    )
    assert clockwise.payload.compute_points() == pytest.approx(counterclockwise.payload.compute_points())


def test_foxglove_scan_is_a_range_stream(tmp_path):
    sdk = pytest.importorskip("foxglove", reason="needs foxglove-sdk").messages
    topics = {"/scan": [sdk.LaserScan(start_angle=0, end_angle=np.pi / 2, ranges=[1.0, 0.0, 2.0])]}
    (frame,) = LoadedRecording(write_foxglove(tmp_path / "run.mcap", topics)).frames
    assert frame.payload.compute_points() == pytest.approx([1, 2j], abs=1e-6)


def test_compressed_float_depth_is_dequantized(tmp_path):
    scale, offset = 10_100.0, -1009.0  # the transport's defaults
    depth = np.array([[0.5, 1.0], [4.0, np.inf]])
    inverse = np.where(np.isfinite(depth), scale / depth + offset, 0).astype(np.uint16)
    message = {
        "format": "32FC1; compressedDepth png",
        "data": struct.pack("<iff", 0, scale, offset) + encode_image(inverse),
    }
    frame = load_frame(tmp_path, "sensor_msgs/msg/CompressedImage", message)
    assert frame.payload.ranges == pytest.approx(depth, rel=0.001)


@pytest.mark.parametrize("value", [MODALITY.simulate(0, 0), np.array([[1.234, 0], [np.nan, 60.0]])])
def test_black_box_message_restores_the_ranges(tmp_path, value):
    payload = MODALITY.create_frame("/sensor", 0, value).payload
    type_name, fields = MODALITY.encode_message(payload)
    restored = load_frame(tmp_path, type_name, serialize_message(type_name, fields, 0)).payload
    assert restored.ranges == pytest.approx(payload.ranges, abs=0.001)


def test_empty_scan_is_an_undecodable_frame(tmp_path):
    with pytest.raises(CorruptFrameError, match="0 ranges"):
        _ = load_frame(tmp_path, SCAN, SCAN_FIELDS).payload


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.floats(), max_size=6),
    st.fixed_dictionaries(dict.fromkeys(SCAN_FIELDS, st.floats() | st.floats(-3, 3))),
)
def test_any_scan_is_rejected_or_can_be_drawn(ranges, fields):
    try:
        frame = MODALITY.create_frame("s", 0, {**fields, "ranges": ranges})
    except NeophobeError:
        return
    assert (frame.payload.ranges > 0).all() and frame.rgb.shape == (480, 480, 3)


@pytest.mark.parametrize(
    ("directory", "has_holes", "kind"),
    [
        ("run", True, "range"),
        ("run", False, "camera"),
        ("depth", False, "range"),
        ("thermal", True, "camera"),
    ],
)
def test_16_bit_directory_is_classified_by_its_name_and_then_by_holes(tmp_path, directory, has_holes, kind):
    pixels = np.full((20, 20), 1500, np.uint16)
    pixels[:2] *= not has_holes
    (path := tmp_path / "data" / directory).mkdir(parents=True)
    Image.fromarray(pixels).save(path / "0.png")
    assert [stream.kind for stream in LoadedRecording(path).recording.streams.values()] == [kind]
