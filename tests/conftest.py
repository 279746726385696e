"""Session fixtures: small simulated runs, and a model trained on them."""

import subprocess
import sys
from pathlib import Path

import pytest

import neophobe
from neophobe.demo.runs import Segment, write_run

pytest_plugins = ["suites"]

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared_data():
    if not (SHARED / "data").is_dir():
        pytest.skip("the real recordings in ../shared are absent")
    return SHARED / "data"


@pytest.fixture(scope="session")
def good_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("good")
    for seed in range(3):
        write_run(directory / f"run{seed}.mcap", [Segment(0, 4.5, "rock")], seed)
    return sorted(directory.iterdir())


@pytest.fixture(scope="session")
def bad_run(tmp_path_factory):
    """An obstacle from 1 to 2 s, and a grinding elbow from 3 to 4 s."""
    path = tmp_path_factory.mktemp("bad") / "bad.mcap"
    write_run(path, [Segment(0, 5, "rock"), Segment(1, 2, "obstacle"), Segment(3, 4, "joint fault")], 7)
    return path


@pytest.fixture(scope="session")
def robot_model(good_runs):
    """A model with the detectors `hazard` and `signals`."""
    return neophobe.learn(good_runs)


@pytest.fixture(scope="session")
def robot_model_file(robot_model, tmp_path_factory):
    """The path of the saved `robot_model`. Tests that modify it must use a copy."""
    path = tmp_path_factory.mktemp("model") / "robot.neophobe"
    robot_model.save(path)
    return path


@pytest.fixture(scope="session")
def command():
    """A function that runs the `neophobe` command in a subprocess."""

    def run_command(*arguments, **options):
        line = [sys.executable, "-m", "neophobe", *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, timeout=300, **options)

    return run_command
