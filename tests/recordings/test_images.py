import numpy as np
import pytest
from PIL import Image
from recordings.factories import LoadedRecording, compute_mean_difference, encode_image, make_image

from neophobe.errors import CorruptFrameError, NeophobeError


def write_images(directory, names):
    for index, name in enumerate(names):
        (directory / name).write_bytes(encode_image(make_image(index)))
    return directory


def test_order_is_natural_and_other_files_are_ignored(tmp_path):
    write_images(tmp_path, ["frame10.png", "frame2.png", "Frame3.JPG", "._frame1.jpg", "Thumbs.db"])
    loaded = LoadedRecording(tmp_path, fps=4)
    assert [(f.item, f.time) for f in loaded.frames] == [
        ("frame2.png", 0),
        ("Frame3.JPG", 0.25),
        ("frame10.png", 0.5),
    ]
    assert (loaded.frames[0].rgb == make_image(1)).all()
    assert (loaded.recording.origin, loaded.until) == (None, 0.5)


@pytest.mark.parametrize(
    "names",
    [
        ["1700000000.5", "1700000000.75", "1700000002.000000"],
        ["1700000000500", "1700000000750", "1700000002000"],
        ["left_1700000000500000000", "left_1700000000750000000", "left_1700000002000000000"],
        ["1700000000_500000000", "1700000000_750000000", "1700000002_000000000"],
        ["2023-11-14T22-13-20.500", "2023-11-14T22-13-20.750", "2023-11-14T22-13-22.000"],
        ["IMG_20231114_221320_500", "IMG_20231114_221320_750", "IMG_20231114_221322_000"],
    ],
)
def test_timestamps_are_parsed_from_file_names(tmp_path, names):
    loaded = LoadedRecording(write_images(tmp_path, [f"{name}.png" for name in names]))
    assert [frame.time for frame in loaded.frames] == [0, 0.25, 1.5]
    assert loaded.recording.origin == 1_700_000_000.5


@pytest.mark.parametrize("pattern", ["{:010}", "20231114_221320_{:04}", "20231114_221320 ({})"])
def test_frame_counters_are_not_timestamps(tmp_path, pattern):
    loaded = LoadedRecording(write_images(tmp_path, [f"{pattern.format(index)}.png" for index in (1, 2, 3)]))
    assert [frame.time for frame in loaded.frames] == [0, 0.1, 0.2]


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # displayed rotated clockwise
    (tmp_path / "a.jpg").write_bytes(encode_image(np.rot90(make_image()), "JPEG", exif=exif, quality=95))
    assert compute_mean_difference(LoadedRecording(tmp_path / "a.jpg").frames[0].rgb, make_image()) < 2


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_gray_keeps_its_contrast_despite_a_hot_pixel(tmp_path, format):
    temperatures = np.tile(np.arange(29_000, 29_256, dtype=np.uint16), (40, 1))
    temperatures[5, 5] = 65_535
    (tmp_path / f"a.{format}").write_bytes(encode_image(temperatures, format))
    assert LoadedRecording(tmp_path).frames[0].rgb[0, :, 1].tolist() == list(range(256))


def test_all_modes_and_sizes_decode_to_rgb(tmp_path):
    for index, mode in enumerate(["L", "P", "RGBA", "LA", "1"]):
        Image.fromarray(make_image(0, 20 + index, 300)).convert(mode).save(tmp_path / f"{index}.png")
    frames = LoadedRecording(tmp_path).frames
    assert [frame.rgb.shape for frame in frames] == [(20 + index, 300, 3) for index in range(5)]
    assert (frames[2].rgb == make_image(0, 22, 300)).all()


def test_corrupt_frame_does_not_affect_others(tmp_path):
    write_images(tmp_path, ["2.png"])
    (tmp_path / "0.jpg").touch()
    (tmp_path / "1.jpg").write_bytes(encode_image(make_image(), "JPEG")[:-200])
    *corrupt, intact = LoadedRecording(tmp_path).frames
    for frame in corrupt:
        with pytest.raises(CorruptFrameError):
            frame.decode()
    assert (intact.time, compute_mean_difference(intact.rgb, make_image())) == (0.2, 0)


def test_fingerprints_identify_equal_images_and_batches_are_bounded(tmp_path):
    for index in range(20):
        (tmp_path / f"{index}.png").write_bytes(encode_image(make_image(min(index, 17))))
    loaded = LoadedRecording(tmp_path)
    assert len({frame.fingerprint for frame in loaded.frames}) == 18
    assert [len(batch.frames) for batch in loaded.batches] == [16, 4]


@pytest.mark.parametrize("side", [9_000, 12_000, 60_000])
def test_oversized_image_is_rejected_by_its_header(tmp_path, side):
    (tmp_path / "a.pgm").write_bytes(f"P5 {side} {side} 255 ".encode())
    with pytest.raises(NeophobeError, match="limit of 64,000,000 pixels"):
        LoadedRecording(tmp_path)


@pytest.mark.parametrize("step", [33_366_701, 50_000_000])
@pytest.mark.parametrize(
    ("start", "pattern", "unit"),
    [(1_700_000_000, "{}.{}", 1), (1_700_000_000, "left_{}_{}", 1), (12, "{}.{}", 1), (12, "{}.{}", 1000)],
)
def test_unpadded_fractions_are_detected(tmp_path, start, pattern, unit, step):
    timestamps = [divmod(start * 10**9 + index * step, 10**9) for index in range(40)]
    names = [f"{pattern.format(seconds, fraction // unit)}.png" for seconds, fraction in timestamps]
    loaded = LoadedRecording(write_images(tmp_path, names))
    assert [frame.item for frame in loaded.frames] == names
    assert [frame.time for frame in loaded.frames] == pytest.approx(np.arange(40) * step / 1e9, abs=1e-6)
    assert "without leading zeros" in loaded.warnings


@pytest.mark.parametrize("step", [0.125, 0.2, 0.033367])
def test_variable_length_decimals_are_not_padded(tmp_path, step):
    loaded = LoadedRecording(
        write_images(tmp_path, [f"{round(12 + index * step, 6)}.png" for index in range(40)])
    )
    assert ([frame.time for frame in loaded.frames], loaded.warnings) == (
        pytest.approx(np.arange(40) * step),
        "",
    )
