"""The command in a subprocess, mainly its error handling."""

import json
import os
import resource
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from detectors.vision.synthetic_frames import render_view, write_frames

import neophobe

EXISTING_CONTENT = b"an earlier model"


def assert_single_error(process_result, *expected_words):
    assert process_result.returncode == 2
    (message,) = process_result.stderr.strip().splitlines()
    assert message.startswith("Error: ")
    assert "bug in neophobe" not in message
    assert all(word in message for word in expected_words), message


def write_table(path, rows, header="time,torque"):
    path.write_text("\n".join([header, *(f"{row / 100},{row * 7 % 11}" for row in range(rows))]))
    return path


@pytest.fixture
def existing_model(tmp_path):
    path = tmp_path / "robot.neophobe"
    path.write_bytes(EXISTING_CONTENT)
    yield path
    assert path.read_bytes() == EXISTING_CONTENT
    assert not list(tmp_path.glob(".*partial"))


@pytest.mark.parametrize(("rows", "word"), [(None, "run.csv"), (0, "run.csv"), (60, "Too little data")])
def test_learn_rejects_a_missing_empty_or_short_recording(command, tmp_path, existing_model, rows, word):
    path = tmp_path / "run.csv" if rows is None else write_table(tmp_path / "run.csv", rows)
    assert_single_error(command("learn", path, "-o", existing_model), word)


def test_learn_needs_ten_frames(command, tmp_path, existing_model):
    assert_single_error(
        command("learn", write_frames(tmp_path / "few", map(render_view, range(9))), "-o", existing_model),
        "9 frames",
    )


def test_failed_weights_download_prints_one_error(command, tmp_path, existing_model):
    offline = {
        **os.environ,
        "HF_HOME": str(tmp_path / "cache"),
        "HF_ENDPOINT": "http://127.0.0.1:9",
        "no_proxy": "*",
    }
    process_result = command(
        "learn",
        write_frames(tmp_path / "run", map(render_view, range(10))),
        "-o",
        existing_model,
        env=offline,
    )
    assert_single_error(process_result, "Cannot download", "NEOPHOBE_WEIGHTS")


def test_full_temporary_directory_prints_one_error(command, tmp_path, existing_model):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    process_result = command(
        "learn",
        write_frames(tmp_path / "run", map(render_view, range(10))),
        "-o",
        existing_model,
        preexec_fn=limit_file_size,
    )
    assert_single_error(process_result, "temporary directory", "TMPDIR")


def test_learn_does_not_overwrite_a_recording(command, tmp_path):
    first, second = write_table(tmp_path / "a.csv", 200), write_table(tmp_path / "b.csv", 200)
    assert_single_error(command("learn", "-o", first, second), "not overwritten")
    assert first.read_text() == second.read_text()


def test_check_rejects_a_corrupt_model_and_an_unrelated_recording(
    command, robot_model_file, bad_run, tmp_path
):
    content = bytearray(robot_model_file.read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "damaged").write_bytes(content)
    assert_single_error(command("check", tmp_path / "damaged", bad_run, "-o", tmp_path / "out"), "damaged")
    unrelated_path = write_table(tmp_path / "other.csv", 200)
    assert_single_error(
        command("check", robot_model_file, unrelated_path, "-o", tmp_path / "out"), "none of the learned"
    )
    assert not list(tmp_path.glob("out/*/*"))


def test_inspect_continues_after_a_missing_file(command, tmp_path):
    process_result = command("inspect", tmp_path / "absent.csv", write_table(tmp_path / "run.csv", 200))
    assert_single_error(process_result, "absent.csv does not exist")
    assert "1 of 1 channel" in process_result.stdout


def test_version_matches_the_package(command):
    assert command("--version").stdout == f"neophobe {version('neophobe')}\n"


def test_inspect_shows_and_tune_changes_the_budget(command, robot_model_file, good_runs, tmp_path):
    path = shutil.copy(robot_model_file, tmp_path)
    before, recording = json.loads(command("inspect", path, good_runs[0], "--json").stdout)
    assert {stream["name"]: (round(stream["rate"]), stream["used"]) for stream in recording["streams"]} == {
        "/camera/image_raw/compressed": (10, True),
        "/joint_states": (100, True),
    }
    assert [run["name"] for run in before["recordings"]] == ["run0", "run1", "run2"]
    assert "thresholds are estimates" in command("tune", path, "--false-alarms", "1/day").stdout
    tuned = neophobe.load(path)
    assert all(
        tuned.compute_threshold(calibrated) > description["threshold"]
        for calibrated, description in zip(tuned.detectors, before["detectors"], strict=True)
    )


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("subcommand", ["check", "watch"])
def test_copied_model_needs_no_home_directory_and_no_network(subcommand, robot_model_file, bad_run, tmp_path):
    (tmp_path / "home").mkdir()
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg",
        "-o",
        tmp_path / "calls",
    ]
    arguments = [
        sys.executable,
        "-m",
        "neophobe",
        subcommand,
        robot_model_file,
        bad_run,
        "-o",
        tmp_path / "out",
    ]
    process_result = subprocess.run(
        [*trace, *arguments],
        env={"HOME": str(tmp_path / "home"), "PATH": os.environ["PATH"]},
        capture_output=True,
    )
    assert (process_result.returncode, b"hazard" in process_result.stdout) == (1, True), process_result.stderr
    assert "AF_INET" not in (tmp_path / "calls").read_text()
    assert not list((tmp_path / "home").iterdir())


@pytest.mark.extended
def test_demo_detects_all_simulated_faults(command, tmp_path):
    process_result = command("demo", cwd=tmp_path)
    assert (process_result.returncode, process_result.stderr) == (0, "")
    assert "simulated" in process_result.stdout
    assert "MISSED" not in process_result.stdout
    assert "by place: brick tunnel 4" in process_result.stdout
    assert "<b>rock tunnel</b> 3" in (tmp_path / "neophobe-demo/results/today/report.html").read_text()
    events = json.loads((tmp_path / "neophobe-demo/results/today/events.json").read_text())["events"]
    assert sorted(event["detector"] for event in events) == ["hazard"] * 3 + ["place", "range", "signals"]


@pytest.mark.extended
def test_every_real_log_can_be_inspected_learned_and_checked(shared_data):
    for path in sorted((shared_data / "logs").iterdir()):
        if path.name in ("raspicam_compressed_image.bag", "realsense_depth_color.bag"):
            with pytest.raises(neophobe.NeophobeError, match="Too little data"):
                neophobe.learn(path)
        else:
            result = neophobe.learn(path).check(path)
            assert result.scores["score"].is_finite().all()
            assert [event for event in result.events if event.detector == "health"] == [], path
