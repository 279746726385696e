import gzip
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import zstandard
from recordings.factories import (
    COMPRESSED,
    IMAGE,
    LoadedRecording,
    compute_mean_difference,
    encode_h264,
    encode_image,
    load_typestore,
    make_image,
    serialize_message,
    write_mcap,
)

from neophobe.errors import CorruptFrameError
from neophobe.recordings.ros import MessageDecoder

RGB = make_image()
RGBA = np.dstack([RGB, RGB[:, :, 0]])


def make_raw_fields(pixels, encoding, padding=0, **extra_fields):
    rows = np.pad(np.frombuffer(pixels.tobytes(), np.uint8).reshape(len(pixels), -1), ((0, 0), (0, padding)))
    return {
        "height": 48,
        "width": 64,
        "step": rows.shape[1],
        "encoding": encoding,
        "data": rows.tobytes(),
        **extra_fields,
    }


def decode_message(name, values, topic="/camera", ros1=False):
    definition = load_typestore(True).generate_msgdef(name)[0] if ros1 else None
    decoder = MessageDecoder(topic, name, definition, wire="ros1" if ros1 else "cdr")
    (frame,) = decoder.frames([(0.0, serialize_message(name, values, ros1))])
    return frame.rgb


@pytest.mark.parametrize("ros1", [False, True])
@pytest.mark.parametrize("padding", [0, 6])
@pytest.mark.parametrize(
    ("encoding", "pixels"),
    [("rgb8", RGB), ("bgr8", RGB[:, :, ::-1]), ("8UC3", RGB[:, :, ::-1]), ("rgba8", RGBA),
     ("bgra8", RGBA[:, :, [2, 1, 0, 3]]), ("rgb16", RGB.astype("<u2") * 257)],
)  # fmt: skip
def test_color_encodings_decode_to_the_same_image(encoding, pixels, padding, ros1):
    assert (decode_message(IMAGE, make_raw_fields(pixels, encoding, padding), ros1=ros1) == RGB).all()


def test_gray_image_with_zero_step_is_decoded():
    assert (decode_message(IMAGE, make_raw_fields(RGB[:, :, 0], "mono8", step=0)) == RGB[:, :, :1]).all()


@pytest.mark.parametrize(("topic", "encoding"), [("/camera", "mono16"), ("/thermal/image", "16UC1")])
@pytest.mark.parametrize("order", "<>")
def test_16_bit_gray_keeps_its_contrast(topic, encoding, order):
    temperatures = np.tile(30_000 + 10 * np.arange(64), (48, 1)).astype(f"{order}u2")
    rgb = decode_message(IMAGE, make_raw_fields(temperatures, encoding, 4, is_bigendian=order == ">"), topic)
    assert rgb[7, :, 2].tolist() == np.round(np.arange(64) * 255 / 63).tolist()


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_patterns_are_demosaiced(pattern):
    mosaic = np.empty((48, 64), np.uint8)
    for index, color in enumerate(pattern):
        mosaic[index // 2 :: 2, index % 2 :: 2] = RGB[index // 2 :: 2, index % 2 :: 2, "rgb".index(color)]
    assert (
        compute_mean_difference(decode_message(IMAGE, make_raw_fields(mosaic, f"bayer_{pattern}8")), RGB) < 1
    )
    assert (
        compute_mean_difference(
            decode_message(IMAGE, make_raw_fields(mosaic.astype("<u2") * 16, f"bayer_{pattern}16")), RGB
        )
        < 1
    )
    compressed = {"format": f"bayer_{pattern}8; png compressed ", "data": encode_image(mosaic)}
    assert compute_mean_difference(decode_message(COMPRESSED, compressed), RGB) < 1


@pytest.mark.parametrize(
    ("encoding", "format"),
    [
        ("yuv422", "uyvy422"),
        ("uyvy", "uyvy422"),
        ("yuv422_yuy2", "yuyv422"),
        ("nv12", "nv12"),
        ("nv21", "nv21"),
    ],
)
def test_yuv_matches_ffmpeg(encoding, format):
    planes = av.VideoFrame.from_ndarray(RGB).reformat(format=format).planes
    width = 64 if encoding.startswith("nv") else 128
    grid = np.vstack(
        [np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, :width] for plane in planes]
    )
    assert compute_mean_difference(decode_message(IMAGE, make_raw_fields(grid, encoding, 2)), RGB) < 2


@pytest.mark.parametrize(
    ("format", "pixels"),
    [("jpg", RGB), ("jpeg", RGB), ("png", RGB), ("", RGB), ("bgr8; jpeg compressed bgr8", RGB),
     ("rgb8; jpeg compressed bgr8", RGB), ("rgb8; png compressed rgb8", RGB[:, :, ::-1])],
)  # fmt: skip
def test_compressed_images_have_rgb_channel_order(format, pixels):
    data = encode_image(pixels, "PNG" if "png" in format else "JPEG", quality=95)
    assert compute_mean_difference(decode_message(COMPRESSED, {"format": format, "data": data}), RGB) < 2


@pytest.mark.parametrize(
    ("format", "pixels"),
    [("bayer_rggb8; png compressed mono8", RGB[:, :, [0, 0, 0]] // 2 + np.indices(RGB.shape)[1] % 2 * 99),
     ("bayer_rggb8; png compressed bgr8", RGB), ("bayer_rggb8; png", RGB)],
)  # fmt: skip
def test_converted_bayer_image_is_not_demosaiced(format, pixels):
    pixels = pixels.astype(np.uint8)
    assert (decode_message(COMPRESSED, {"format": format, "data": encode_image(pixels)}) == pixels).all()


def make_zstd_fields(pixels, encoding, compress):
    header = struct.pack("<II?II", 48, 64, False, pixels[0].nbytes, len(encoding)) + encoding
    return {"format": "zstd", "data": header + compress(pixels.tobytes())}


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_zstd_transport_is_decoded(compress):
    message = make_zstd_fields(RGB[:, :, ::-1], b"bgr8", compress)
    assert (decode_message(COMPRESSED, message) == RGB).all()
    with pytest.raises(CorruptFrameError):
        decode_message(COMPRESSED, {**message, "data": message["data"][:-99]})


def test_float_thermal_image_is_decoded():
    temperatures = np.tile(20 + np.arange(64, dtype="<f4") / 10, (48, 1))
    assert decode_message(IMAGE, make_raw_fields(temperatures, "32FC1"), "/thermal/celsius")[
        0, [0, 21, 63], 0
    ].tolist() == [0, 85, 255]


DEPTH = np.full((48, 64), 1500, "<u2")


@pytest.mark.parametrize(
    ("topic", "name", "values"),
    [
        ("/a", IMAGE, make_raw_fields(DEPTH, "16UC1")),
        ("/a", IMAGE, make_raw_fields((DEPTH / 1000).astype("<f4"), "32FC1")),
        ("/Depth_0/image", IMAGE, make_raw_fields(DEPTH, "mono16")),
        (
            "/a",
            COMPRESSED,
            {"format": "16UC1; compressedDepth", "data": bytes(12) + encode_image(DEPTH)},
        ),
        ("/camera/aligned_depth_to_infra1/image_raw", IMAGE, make_raw_fields(DEPTH, "16UC1")),
        ("/depth/compressed", COMPRESSED, {"format": "png", "data": encode_image(DEPTH)}),
        ("/a/zstd", COMPRESSED, make_zstd_fields(DEPTH, b"16UC1", gzip.compress)),
    ],
)
def test_depth_images_are_range_streams_in_meters(tmp_path, topic, name, values):
    loaded = LoadedRecording(write_mcap(tmp_path / "run.mcap", [(topic, name, 0, values)]))
    assert loaded.recording.streams[topic].kind == "range"
    assert loaded.frames[0].payload.ranges == pytest.approx(np.full((48, 64), 1.5))


@pytest.mark.parametrize(
    ("topic", "name", "values", "reason"),
    [
        ("/a", COMPRESSED, {"format": "16UC1; compressedDepth rvl", "data": bytes(24)}, "rvl' is not read"),
        ("/a", IMAGE, make_raw_fields(DEPTH, "16SC1"), "depth encoding '16sc1'"),
        ("/a/other", COMPRESSED, {"format": "other", "data": b"pixels"}, "'other' is not read"),
        ("/a", IMAGE, make_raw_fields(DEPTH, "32SC4"), "'32sc4' is not read"),
        (
            "/a",
            IMAGE,
            make_raw_fields(RGB, "rgb8", width=90_000, height=90_000),
            "limit of 64,000,000 pixels",
        ),
    ],
)
def test_unsupported_images_are_skipped_with_a_reason(tmp_path, topic, name, values, reason):
    rows = [(topic, name, 0, values), ("/depth_camera/color", IMAGE, 0, make_raw_fields(RGB, "rgb8"))]
    loaded = LoadedRecording(write_mcap(tmp_path / "run.mcap", rows))
    assert loaded.recording.streams[topic].kind == "skipped"
    assert reason in loaded.recording.streams[topic].reason
    assert [frame.stream for frame in loaded.frames] == ["/depth_camera/color"]


@pytest.mark.parametrize("values", [make_raw_fields(RGB[:40], "rgb8"), make_raw_fields(RGB, "rgb8", width=0)])
def test_size_mismatch_is_a_corrupt_frame(values):
    with pytest.raises(CorruptFrameError):
        decode_message(IMAGE, values)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [("foxglove_msgs/msg/CompressedVideo", "format", "h264"), (COMPRESSED, "format", "h264"),
     ("ffmpeg_image_transport_msgs/msg/FFMPEGPacket", "encoding", "libx264")],
)  # fmt: skip
def test_h264_is_decoded_from_the_first_keyframe(tmp_path, name, field, value):
    packets = encode_h264(make_image(4 * i) for i in range(25))
    rows = [("/video", name, i / 10, {field: value, "data": p}) for i, p in enumerate(packets)]
    loaded = LoadedRecording(write_mcap(tmp_path / "run.mcap", rows[2:]))
    assert [frame.time for frame in loaded.frames] == pytest.approx(np.arange(3, 23) / 10)
    assert all(
        compute_mean_difference(frame.rgb, make_image(4 * i)) < 3 for i, frame in enumerate(loaded.frames, 5)
    )
    assert "before its first keyframe" in loaded.warnings


@pytest.mark.parametrize(
    ("format", "encoder"), [("h265", "libx265"), ("vp9", "libvpx-vp9"), ("av1", "libsvtav1")]
)
def test_h265_vp9_and_av1_are_decoded(format, encoder):
    codec = av.CodecContext.create(encoder, "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = 64, 64, "yuv420p", Fraction(1, 10)
    codec.options = {"x265-params": "bframes=0:log-level=none"} if format == "h265" else {}
    packets = codec.encode(av.VideoFrame.from_ndarray(make_image(0, 64, 64))) + codec.encode()
    rgb = decode_message("foxglove_msgs/msg/CompressedVideo", {"format": format, "data": bytes(packets[0])})
    assert compute_mean_difference(rgb, make_image(0, 64, 64)) < 5
