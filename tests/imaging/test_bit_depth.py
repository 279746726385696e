""" """

import av
import numpy as np
import pytest
from recordings.factories import (
    COMPRESSED,
    IMAGE,
    LoadedRecording,
    compute_mean_difference,
    encode_image,
    make_image,
    write_mcap,
)

from neophobe.data import Frame
from neophobe.imaging.bit_depth import apply_pixel_range, estimate_pixel_range, scale_pixels

RGB = make_image().astype(np.uint16) * 16  # 12 bits
GRAY = np.ascontiguousarray(RGB[:, :, 0])
MOSAIC = np.choose(np.add.outer(np.arange(48) % 2, np.arange(64) % 2), RGB.transpose(2, 0, 1))  # rggb


def encode_still(pixels, codec):
    context = av.CodecContext.create(codec, "w")
    context.width, context.height, context.pix_fmt = 64, 48, "rgb48le" if codec == "tiff" else "rgb48be"
    frame = av.VideoFrame.from_ndarray(pixels, "rgb48le").reformat(format=context.pix_fmt)
    return bytes(context.encode(frame)[0])


def make_raw_writer(encoding, order="<"):
    def write(path, frames):
        sizes = {"height": 48, "width": 64, "encoding": encoding, "is_bigendian": order == ">"}
        messages = [{**sizes, "data": pixels.astype(f"{order}u2").tobytes()} for pixels in frames]
        return write_mcap(path / "a.mcap", [("/c", IMAGE, time, item) for time, item in enumerate(messages)])

    return write


def make_compressed_writer(format, encode):
    def write(path, frames):
        rows = [
            ("/c", COMPRESSED, time, {"format": format, "data": encode(f)}) for time, f in enumerate(frames)
        ]
        return write_mcap(path / "a.mcap", rows)

    return write


def make_file_writer(encode):
    def write(path, frames):
        (path := path / "thermal").mkdir()  # by its black pixels alone, gray would be read as depth
        for index, pixels in enumerate(frames):
            (path / f"{index}.png").write_bytes(encode(pixels))
        return path

    return write


def make_video_writer(variant):
    def write(path, frames):
        with av.open(str(path / "a.mkv"), "w") as container:
            stream = container.add_stream("ffv1", rate=10, width=64, height=48, pix_fmt=variant)
            for pixels in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, variant)))
            container.mux(stream.encode())
        return path / "a.mkv"

    return write


VARIANTS = {
    "mono16": (make_raw_writer("mono16", ">"), GRAY),
    "bgr16": (make_raw_writer("bgr16"), RGB[:, :, ::-1]),
    "bayer": (make_raw_writer("bayer_rggb16"), MOSAIC),
    "compressed bayer": (make_compressed_writer("bayer_rggb16; png compressed ", encode_image), MOSAIC),
    "compressed color": (
        make_compressed_writer("rgb16; png compressed bgr16", lambda p: encode_still(p, "png")),
        RGB,
    ),
    "gray png": (make_file_writer(encode_image), GRAY),
    "gray tiff": (make_file_writer(lambda pixels: encode_image(pixels, "TIFF")), GRAY),
    "color png": (make_file_writer(lambda pixels: encode_still(pixels, "png")), RGB),
    "color tiff": (make_file_writer(lambda pixels: encode_still(pixels, "tiff")), RGB),
    "color ppm": (make_file_writer(lambda pixels: b"P6 64 48 65535\n" + pixels.astype(">u2").tobytes()), RGB),
    "gray video": (make_video_writer("gray16le"), GRAY),
    "gray video of 12 bits": (make_video_writer("gray12le"), GRAY),
    "color video": (make_video_writer("gbrp16le"), RGB),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_high_depth_formats_keep_brightness_under_a_fixed_range(tmp_path, variant):
    write, pixels = VARIANTS[variant]
    bright, dim = (
        apply_pixel_range(f, (0, 16 * 255)).rgb
        for f in LoadedRecording(write(tmp_path, [pixels, pixels // 8])).frames
    )
    expected = np.dstack([make_image()[:, :, 0]] * 3) if pixels is GRAY else make_image()
    assert compute_mean_difference(bright, expected) < 1
    assert compute_mean_difference(dim, expected // 8) < 1


def test_8_bit_image_is_unchanged(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_image(make_image()))
    for frame in (LoadedRecording(tmp_path).frames[0], Frame.from_rgb("camera", 0, make_image())):
        assert (apply_pixel_range(frame, (100, 200)).rgb == make_image()).all()


def test_gray_beyond_the_range_is_tinted():
    colors = scale_pixels(np.array([[0, 100, 150, 225, 275, 60_000]], np.uint16), (100, 200))[0]
    assert colors.tolist() == [[0, 0, 153], [0, 0, 0], [128] * 3, [255] * 3, [255, 128, 128], [255, 0, 0]]


SCENE = np.tile(np.array([30_000, 31_000], np.uint16), (60, 40))


def make_frames(*images):
    return [
        Frame("camera", time, None, time, decode_high_depth=lambda p=pixels: p)
        for time, pixels in enumerate(images)
    ]


def test_range_is_robust_to_outlier_pixels_frames_and_recordings():
    outlier_pixels = SCENE.copy()
    outlier_pixels[0, :2] = 0, 65_535
    recording = [
        Frame.from_error("camera", 0),
        *make_frames(*[SCENE * 2] * 20, *[outlier_pixels] * 200, *[SCENE * 0] * 20),
    ]
    assert estimate_pixel_range([recording, make_frames(SCENE), make_frames(SCENE // 10)]) == pytest.approx(
        (29_850, 31_150)
    )


def test_color_range_starts_at_zero():
    assert estimate_pixel_range([make_frames(np.dstack([SCENE] * 3))]) == pytest.approx((0, 1.15 * 31_000))


def test_8_bit_camera_has_no_range_and_reading_stops_early():
    recording = iter(make_frames(None, None, None))
    assert estimate_pixel_range([recording]) is None
    assert len(list(recording)) == 2


def test_constant_image_has_a_nonempty_range():
    assert estimate_pixel_range([make_frames(SCENE * 0)]) == (0, 1)
