"""A camera device, simulated by a Motion JPEG file or by a fake driver."""

import fcntl
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import av
import pytest
from live import robot
from live.robot import CAMERA, filter_events, run_watcher, spawn_watch, wait_until

from neophobe import NeophobeError
from neophobe.errors import CorruptFrameError
from neophobe.live import camera
from neophobe.live.watcher import Watcher, WatchOptions


@pytest.fixture
def device(tmp_path, monkeypatch):
    """Returns its path, and a list of the options of each attempt to open it."""
    path, requests = tmp_path / "video0", []
    with av.open(str(path), "w", "avi") as output:
        video = output.add_stream("mjpeg", 10, width=64, height=48, pix_fmt="yuvj422p")
        for step in range(10):
            output.mux(video.encode(av.VideoFrame.from_ndarray(robot.make_image(step, red=True))))

    def open_container(file, options, original=av.open, **_):
        requests.append(options)
        return original(file)

    monkeypatch.setattr(av, "open", open_container)
    return str(path), requests


@pytest.mark.parametrize(
    ("fourcc", "input_format", "expected"),
    [(b"MJPG", None, "mjpeg"), (b"H264", None, "h264"), (b"YUYV", None, None), (b"YUYV", "mjpeg", "mjpeg")],
)
def test_device_keeps_its_compressed_format(
    camera_model, device, monkeypatch, fourcc, input_format, expected
):
    def handle_ioctl(descriptor, request, buffer):  # the 64-bit layout of linux/videodev2.h
        assert (request, len(buffer), struct.unpack_from("I", buffer)) == (0xC0D05604, 208, (1,))
        return buffer[:16] + fourcc + buffer[20:]

    monkeypatch.setattr(fcntl, "ioctl", handle_ioctl)
    (path, requests), watcher = device, Watcher(camera_model, WatchOptions())
    with run_watcher(watcher, camera.CameraSource(path, watcher.context, input_format)) as outputs:
        wait_until(lambda: filter_events(outputs, "start", "hazard"))
    assert requests[0] == ({"input_format": expected} if expected else {})


def test_regular_or_missing_file_has_no_v4l2_codec(device):
    assert camera.read_v4l2_codec(device[0]) is None and camera.read_v4l2_codec(device[0] + "gone") is None


def test_corrupt_jpeg_raises_only_when_decoded():
    frame = camera.create_jpeg_frame(CAMERA, 0.0, b"\xff\xd8 nonsense")
    with pytest.raises(CorruptFrameError):
        frame.decode()


def test_unknown_format_is_rejected(camera_model, device):
    context = Watcher(camera_model, WatchOptions()).context
    camera.CameraSource(device[0], context, "yuyv422")
    with pytest.raises(NeophobeError, match="no camera format 'MJPG'"):
        camera.CameraSource(device[0], context, "MJPG")


@pytest.mark.extended
def test_hung_device_is_reopened(camera_model, tmp_path, monkeypatch):
    robot.require_dependency(sys.platform == "linux" and shutil.which("cc"), "needs Linux and a C compiler")
    driver, buffers = tmp_path / "fake_v4l2.so", tmp_path / "buffers"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", driver, Path(__file__).with_name("fake_v4l2.c")], check=True
    )
    buffers.write_bytes(bytes([60, 128]) * 64 * 48)  # gray, in YUYV
    monkeypatch.setenv("LD_PRELOAD", str(driver))
    monkeypatch.setenv("FAKE_V4L2_FILE", str(buffers))
    with spawn_watch(camera_model, "/dev/video-fake") as watch:
        for count in (1, 2):
            assert (
                "timed out" in watch.wait_for_event("start", "health", count, stream="source")["explanation"]
            )
            watch.wait_for_event("end", "health", count, stream="source")
