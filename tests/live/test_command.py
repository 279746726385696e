import hashlib
import json
import os
import pty
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from live import robot
from live.robot import build_command, spawn_watch

import neophobe

FAST_REPLAY = ("--speed", "1000", "--no-drops")


def run_command(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(build_command(*arguments), text=True, timeout=60, **options)


def test_events_are_json_lines_and_clips_can_be_checked(arm_model, faulty_bag, tmp_path):
    process_result = run_command(
        "watch", arm_model, faulty_bag, "-o", tmp_path / "box", "--robot", "amr09", *FAST_REPLAY
    )
    lines = [json.loads(line) for line in process_result.stdout.splitlines()]
    assert process_result.returncode == 1 and "0 dropped" in process_result.stderr
    assert [(line["state"], line["time"], line["stream"]) for line in lines[:2]] == [
        ("start", 2.1, robot.CAMERA),
        ("end", 3.2, robot.CAMERA),
    ]
    assert lines[0]["detector"] == "hazard" and lines[0]["score"] > 1 and lines[0]["utc"].startswith("2027")
    model_id = hashlib.sha256(arm_model.read_bytes()).hexdigest()[:12]
    assert {(line["robot"], line["model"]) for line in lines} == {("amr09", model_id)}
    assert run_command("check", arm_model, tmp_path / "box", "-o", tmp_path / "results").returncode == 1


def test_normal_run_prints_no_events_and_shows_status_on_a_terminal(arm_model, tmp_path):
    read_descriptor, write_descriptor = pty.openpty()
    bag, terminal_output = robot.write_bag(tmp_path / "run[bold].mcap", 1), b""
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(
        build_command("watch", arm_model, bag),
        stdout=subprocess.PIPE,
        stderr=write_descriptor,
        env=environment,
    ) as process:
        os.close(write_descriptor)
        with suppress(OSError), os.fdopen(read_descriptor, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                terminal_output += chunk
        assert (process.stdout.read(), process.wait()) == (b"", 0)
    assert (
        b"NORMAL" in terminal_output
        and b"run[bold].mcap, " in terminal_output
        and b"frames scored" in terminal_output
    )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_open_events_and_closes_the_clip(arm_model, tmp_path, signal_number):
    bag = robot.write_bag(tmp_path / "run.mcap", 30, red=(0.3, 30))
    with spawn_watch(arm_model, bag, "-o", tmp_path / "box") as watch:
        watch.wait_for_event("start", "hazard")
        assert watch.stop(signal_number) == 1
    assert watch.find_events("end", "hazard")[0]["time"] < 20
    (clip,) = (tmp_path / "box").iterdir()
    result = neophobe.load(arm_model).check(clip)
    assert not result.warnings and [event.detector for event in result.events] == ["hazard"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_on_stdout_does_not_end_the_watch(arm_model, faulty_bag):
    with Path("/dev/full").open("w") as full:
        process_result = run_command("watch", arm_model, faulty_bag, *FAST_REPLAY, stdout=full)
    assert (
        process_result.returncode == 1
        and "No space left" in process_result.stderr
        and "1,400 samples scored" in process_result.stderr
    )


@contextmanager
def create_full_pipe():
    """Yield the write end and the read end of a pipe whose buffer is full."""
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as reader, os.fdopen(write_descriptor, "wb", buffering=0) as writer:
        os.set_blocking(write_descriptor, False)
        while writer.write(b"\n" * 4096):
            pass
        os.set_blocking(write_descriptor, True)
        yield writer, reader


@pytest.mark.extended
@pytest.mark.parametrize(("blocked", "free"), [("stdout", "stderr"), ("stderr", "stdout")])
def test_blocked_output_delays_neither_scoring_nor_shutdown(arm_model, tmp_path, blocked, free):
    bag = robot.write_bag(tmp_path / "run.mcap", 60, red=(0.3, 0.8), effort_fault=(3.5, 4))
    arguments = build_command(
        "watch", arm_model, bag, "-o", tmp_path / "box", "--before", "0", "--after", "0"
    )
    with (
        create_full_pipe() as (writer, _),
        subprocess.Popen(arguments, text=True, **{blocked: writer, free: subprocess.PIPE}) as process,
    ):
        try:
            assert any("signals" in line for line in getattr(process, free))  # the second event, or its file
            process.terminate()
            assert process.wait(30) == 1
        finally:
            process.kill()


@pytest.mark.extended
def test_slow_reader_receives_every_line(arm_model, faulty_bag):
    expected = run_command("watch", arm_model, faulty_bag, *FAST_REPLAY).stdout.count("\n")
    arguments = build_command("watch", arm_model, faulty_bag, *FAST_REPLAY)
    with (
        create_full_pipe() as (writer, reader),
        subprocess.Popen(arguments, stdout=writer, stderr=subprocess.PIPE) as process,
    ):
        writer.close()
        assert any(b"samples scored" in line for line in process.stderr)
        assert reader.read().count(b'"state"') == expected > 0 and process.wait(30) == 1


@pytest.mark.skipif(find_spec("rclpy") is not None, reason="needs a Python without rclpy")
def test_missing_rclpy_error_suggests_foxglove(arm_model):
    process_result = run_command("watch", arm_model, "ros2:")
    assert (
        process_result.returncode == 2
        and "ws://" in process_result.stderr
        and "Traceback" not in process_result.stderr
    )


@pytest.mark.extended
def test_clips_can_be_checked_reviewed_and_taught(robot_model_file, bad_run, tmp_path):
    model, clip_directory, results = (
        shutil.copyfile(robot_model_file, tmp_path / "m"),
        tmp_path / "box",
        tmp_path / "out",
    )

    def find_detectors(*options):
        lines = run_command("watch", model, bad_run, *FAST_REPLAY, *options).stdout.splitlines()
        return {json.loads(line)["detector"] for line in lines}

    assert find_detectors("-o", clip_directory) == {"hazard", "signals"}
    assert run_command("check", model, clip_directory, "-o", results).returncode == 1
    assert run_command("review", model, results, "--export", tmp_path / "labels.csv").returncode == 0
    assert (
        run_command("teach", model, *clip_directory.iterdir(), "--normal", "--detector", "hazard").returncode
        == 0
    )
    assert find_detectors() == {"signals"}


def test_replay_with_a_gap_exits_with_1(arm_model, tmp_path):
    process_result = run_command(
        "watch", arm_model, robot.write_bag(tmp_path / "run.mcap", 3, camera_gap=(1, 1.6)), *FAST_REPLAY
    )
    assert (process_result.returncode, process_result.stdout) == (1, "")
    assert f"Not scored: {robot.CAMERA}, 0.90 to 1.60 s" in process_result.stderr
