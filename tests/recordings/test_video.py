import struct

import av
import numpy as np
import pytest
from recordings.factories import (
    LoadedRecording,
    compute_mean_difference,
    encode_h264,
    make_image,
    write_video,
)

from neophobe.errors import CorruptFrameError, NeophobeError

VARIABLE_TIMES_MS = [0, 100, 150, 400, 430, 900, *range(1000, 3000, 100)]


@pytest.mark.parametrize("name", ["a.mp4", "a.MKV", "a.mov"])
def test_variable_frame_rate_keeps_its_timestamps(tmp_path, name):
    loaded = LoadedRecording(write_video(tmp_path / name, VARIABLE_TIMES_MS))
    times = [frame.time for frame in loaded.frames]
    assert times == pytest.approx(np.array(VARIABLE_TIMES_MS) / 1000)
    assert [
        frame.time for batch in loaded.recording.scan_batches(["camera"]) for frame in batch.frames
    ] == times
    assert compute_mean_difference(loaded.frames[20].rgb, make_image(80)) < 5
    assert not loaded.warnings


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mpeg4"), ("a.avi", "libx264"), ("a.h264", "libx264")])
def test_unreliable_timestamps_yield_each_frame_once_in_order(tmp_path, name, codec):
    with av.open(str(tmp_path / name), "w") as container:
        video = container.add_stream(codec, rate=10, width=64, height=48, pix_fmt="yuv420p")
        video.codec_context.bit_rate = 1_000_000
        for index in range(25):
            container.mux(video.encode(av.VideoFrame.from_ndarray(make_image(index * 4))))
        container.mux(video.encode())
    loaded = LoadedRecording(tmp_path / name)
    assert [frame.time for frame in loaded.frames] == pytest.approx(np.arange(25) / 10)
    assert all(
        compute_mean_difference(frame.rgb, make_image(index * 4)) < 6
        for index, frame in enumerate(loaded.frames)
    )
    assert list(loaded.recording.scan_batches(["camera"]))[-1].until == pytest.approx(2.4)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_display_matrix_rotates_and_mirrors(tmp_path, quarter_turns, mirrored):
    """By ISO 14496-12: the point (x, y) is shown at (ax + cy, bx + dy), with y downwards."""
    matrix = np.linalg.matrix_power([[0, 1], [-1, 0]], quarter_turns) @ np.diag([-1 if mirrored else 1, 1])
    (a, b), (c, d) = matrix << 16
    data = bytearray(write_video(tmp_path / "a.mp4", [0, 100]).read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    (tmp_path / "a.mp4").write_bytes(data)
    clockwise = np.rot90(make_image(), -quarter_turns)
    assert (
        compute_mean_difference(
            LoadedRecording(tmp_path / "a.mp4").frames[0].rgb, clockwise[:, :: -1 if mirrored else 1]
        )
        < 5
    )


@pytest.mark.parametrize(("name", "codec"), [("a.h264", "libx264"), ("a.hevc", "libx265")])
def test_raw_bitstream_uses_fps_or_warns(tmp_path, name, codec):
    path = write_video(tmp_path / name, range(0, 2000, 100), codec)
    loaded = LoadedRecording(path, fps=4)
    assert ([frame.time for frame in loaded.frames], loaded.warnings) == ([i / 4 for i in range(20)], "")
    assert list(loaded.recording.scan_batches(["camera"]))[-1].until == 4.75
    assert "is a guess" in LoadedRecording(path).warnings


def test_fps_does_not_override_container_timestamps(tmp_path):
    assert LoadedRecording(write_video(tmp_path / "a.mp4", [0, 100, 200]), fps=4).until == pytest.approx(0.2)


@pytest.mark.parametrize("starts", [(0, 0, 0), (20_000_000, 5000, 0), (0, 1000, 2000)])
def test_concatenated_clips_are_read_in_sequence(tmp_path, starts):
    clips = [
        write_video(tmp_path / "clip.ts", range(start_ms, start_ms + 2000, 100)).read_bytes()
        for start_ms in starts
    ]
    (tmp_path / "joined.ts").write_bytes(b"".join(clips))
    loaded = LoadedRecording(tmp_path / "joined.ts")
    times = [frame.time for frame in loaded.frames]
    assert times == pytest.approx(np.arange(60) / 10)
    assert [
        frame.time for batch in loaded.recording.scan_batches(["camera"]) for frame in batch.frames
    ] == times
    assert all(
        compute_mean_difference(frame.rgb, make_image(i % 20 * 4)) < 6
        for i, frame in enumerate(loaded.frames)
    )
    assert "clock restarts" in loaded.warnings


def test_concealed_frame_is_corrupt(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (6, 48, 64, 3), np.uint8)
    packets = encode_h264(noise)
    (tmp_path / "a.h264").write_bytes(b"".join(packets)[: -len(packets[-1]) // 2] + bytes(4096))
    *intact, truncated = LoadedRecording(tmp_path / "a.h264").frames
    assert [frame.rgb.shape for frame in intact] == [(48, 64, 3)] * 5
    with pytest.raises(CorruptFrameError):
        truncated.decode()


def test_each_video_track_is_a_camera(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        tracks = [container.add_stream("ffv1", rate=rate, width=6 * rate, height=48) for rate in (10, 5)]
        for video, count in zip(tracks, (20, 15), strict=True):
            pixels = make_image(0, 48, video.codec_context.width)
            for _ in range(count):
                container.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
            container.mux(video.encode())
    loaded = LoadedRecording(tmp_path / "a.mkv")
    for name, rate, count in ("camera", 10, 20), ("camera2", 5, 15):
        track_frames = [frame for frame in loaded.frames if frame.stream == name]
        assert [frame.time for frame in track_frames] == pytest.approx([n / rate for n in range(count)])
        assert {frame.rgb.shape for frame in track_frames} == {(48, 6 * rate, 3)}
    batches = list(loaded.recording.batches(["camera"]))
    assert sum(len(batch.frames) for batch in batches) == 20 and batches[-1].until == pytest.approx(2.8)
    assert not loaded.warnings


def test_repeated_image_has_the_same_fingerprint(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        video = container.add_stream("ffv1", rate=10, width=50, height=30, pix_fmt="yuv420p")
        for shade in (0, 20, 20, 20, 40):
            container.mux(video.encode(av.VideoFrame.from_ndarray(make_image(shade, 30, 50))))
        container.mux(video.encode())
    fingerprints = [frame.fingerprint for frame in LoadedRecording(tmp_path / "a.mkv").frames]
    assert fingerprints[0] != fingerprints[1] == fingerprints[2] == fingerprints[3] != fingerprints[4]


def test_truncated_video_yields_its_start_or_an_error(tmp_path):
    for name in ("a.mkv", "a.mp4"):
        path = write_video(tmp_path / name, range(0, 20_000, 100))
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    loaded = LoadedRecording(tmp_path / "a.mkv")
    assert 30 < len(loaded.frames) < 150
    assert "truncated" in loaded.warnings
    with pytest.raises(NeophobeError, match="lacks its index"):
        LoadedRecording(tmp_path / "a.mp4")
