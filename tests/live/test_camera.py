"""rtsp:// against a real server, MediaMTX."""

import json
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager

import av
import pytest
from live import robot
from live.proxy import ThrottlingProxy
from live.robot import CAMERA, SimulatedRobot, filter_events, run_watcher, spawn_watch, wait_until

from neophobe import NeophobeError
from neophobe.live.camera import CameraSource
from neophobe.live.replay import ReplayOptions
from neophobe.live.sources import open_source
from neophobe.live.watcher import Watcher, WatchOptions


@contextmanager
def serve_rtsp_camera(port, directory, **extra_settings):
    robot.require_dependency(
        shutil.which("mediamtx"), "needs mediamtx, an RTSP server; .ci/ros.sh installs it"
    )
    settings = {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
        "authInternalUsers": [
            {"user": "admin", "pass": "secret", "permissions": [{"action": "publish"}, {"action": "read"}]}
        ],
        "paths": {"front": {}},
        **extra_settings,
    }
    (directory / "mediamtx.yml").write_text(json.dumps(settings))
    with subprocess.Popen(["mediamtx", "mediamtx.yml"], cwd=directory) as server:
        try:
            wait_until(lambda: is_listening(port))
            with av.open(format_url(port), "w", "rtsp", options={"rtsp_transport": "tcp"}) as output:
                options = {"tune": "zerolatency", "g": "5"}
                video = output.add_stream("h264", robot.FPS, options, width=64, height=48)

                def send(topic, message):
                    if topic == CAMERA:
                        rgb = robot.make_image(camera.sent[CAMERA], camera.red)
                        output.mux(video.encode(av.VideoFrame.from_ndarray(rgb)))

                with (camera := SimulatedRobot(send)):
                    yield camera, server
        finally:
            server.kill()


def create_certificate(directory):
    """Write a self-signed certificate for 127.0.0.1, and return its path and its key's."""
    robot.require_dependency(shutil.which("openssl"), "needs openssl")
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    options = [
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=camera",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(
        ["openssl", "req", *options, "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    return certificate, key


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def format_url(port, password="secret"):
    return f"rtsp://admin:{password}@127.0.0.1:{port}/front"


@pytest.mark.ros
def test_rtsp_source_recovers_from_a_late_start_a_hang_and_a_restart(camera_model, port, tmp_path):
    with spawn_watch(camera_model, format_url(port), "-o", tmp_path / "box") as watch:
        assert "refused" in watch.wait_for_event("start", "health", stream="source")["explanation"]
        with serve_rtsp_camera(port, tmp_path) as (camera, server):
            watch.wait_for_event("end", "health", stream="source")
            camera.red = True
            watch.wait_for_event("start", "hazard")
            server.send_signal(signal.SIGSTOP)
            watch.wait_for_event("start", "health", 2, stream="source")
            server.send_signal(signal.SIGCONT)
        with serve_rtsp_camera(port, tmp_path):
            watch.wait_for_event("end", "hazard")
            assert len(watch.find_events("end", "health", stream="source")) >= 2
            assert watch.stop() == 1
    assert "secret" not in f"{watch.events} {watch.errors}" and list((tmp_path / "box").iterdir())


@pytest.mark.ros
def test_slow_connection_is_an_event_until_it_recovers(camera_model, port, tmp_path):
    watcher = Watcher(camera_model, WatchOptions())
    with (
        serve_rtsp_camera(port, tmp_path),
        ThrottlingProxy(port) as proxy,
        run_watcher(watcher, CameraSource(format_url(proxy.port), watcher.context)) as outputs,
    ):
        wait_until(lambda: watcher.get_status().state == "normal")
        forwarded_bytes, counts = proxy.forwarded_bytes, watcher.inputs.frames[CAMERA].counts
        wait_until(lambda target_count=counts.received + robot.FPS: counts.received >= target_count)
        proxy.bytes_per_second = (proxy.forwarded_bytes - forwarded_bytes) / 2
        wait_until(
            lambda: any(
                "s late" in event.explanation.text
                for event in filter_events(outputs, "start", "health", "source")
            )
        )
        assert not watcher.get_status().ready
        proxy.bytes_per_second = float("inf")
        wait_until(lambda: watcher.get_status().state == "normal" and proxy.connection_count > 1)


@pytest.mark.ros
def test_wrong_password_is_reported_without_being_shown(camera_model, port, tmp_path):
    watcher = Watcher(camera_model, WatchOptions())
    with (
        serve_rtsp_camera(port, tmp_path),
        run_watcher(watcher, CameraSource(format_url(port, "wrong"), watcher.context)) as outputs,
    ):
        reason = wait_until(lambda: filter_events(outputs, "start", "health", "source"))[0].explanation.text
    assert "Unauthorized" in reason and "wrong" not in reason


@pytest.mark.ros
def test_untrusted_certificate_is_reported_and_ca_file_accepts_it(camera_model, port, tmp_path):
    certificate, key = create_certificate(tmp_path)
    tls_port = robot.find_free_port()
    url = format_url(tls_port).replace("rtsp:", "rtsps:")
    tls_settings = {
        "rtspEncryption": "optional",
        "rtspsAddress": f"127.0.0.1:{tls_port}",
        "rtspServerCert": str(certificate),
        "rtspServerKey": str(key),
    }
    with serve_rtsp_camera(port, tmp_path, **tls_settings):
        with spawn_watch(camera_model, url) as watch:
            reason = watch.wait_for_event("start", "health", stream="source")["explanation"]
        assert "certificate failed verification" in reason and "--ca-file" in reason
        assert "secret" not in f"{watch.events} {watch.errors}"
        watcher = Watcher(camera_model, WatchOptions())
        with run_watcher(watcher, open_source(url, watcher, ReplayOptions(), ca_file=certificate)):
            wait_until(lambda: watcher.get_status().state == "normal")


def test_missing_device_is_retried(camera_model, tmp_path):
    watcher = Watcher(camera_model, WatchOptions())
    with run_watcher(watcher, CameraSource(str(tmp_path / "video0"), watcher.context)) as outputs:
        reason = wait_until(lambda: filter_events(outputs, "start", "health", "source"))[0].explanation.text
        assert watcher.get_status().alarm and not watcher.stop_event.is_set()
    assert "No such file" in reason


def test_model_without_a_camera_is_rejected(good_bag, tmp_path):
    model = robot.learn(good_bag, tmp_path / "joints.neophobe", "default", streams=[robot.JOINTS])
    with pytest.raises(NeophobeError, match="cameras are: none"):
        CameraSource("/dev/video0", Watcher(model, WatchOptions()).context)
