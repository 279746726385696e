"""Tables and a model of one simulated joint, and helpers that run the command."""

import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from synthetic import simulate_motion, write_table
from typer.testing import CliRunner

import neophobe
from neophobe.cli import app
from neophobe.fleet.overview import UNCHECKED_FILE
from neophobe.support.atomic import LOCK_FILE

EFFORT, VOLTS = 2, 3
MARKUP_TEXT = "<script>alert(1)<\\script><img src=x onerror=alert(1)>"


def write_joint(path, seed=9, faults=(), seconds=12.0):
    """Write a table with `faults`, each a (start, end, column, offset)."""
    times, values = simulate_motion(seed, seconds)
    for start, end, column, offset in faults:
        values[(times >= start) & (times < end), column] += offset
    return write_table(path, times, values)


@cache
def get_joint_model():
    with TemporaryDirectory() as directory:
        return neophobe.learn([write_joint(Path(directory, f"{n}.csv"), n, seconds=20) for n in range(4)])


def save_joint_model(directory):
    get_joint_model().save(directory / "joint.neophobe")
    return directory / "joint.neophobe"


def run_command(*arguments):
    """Run the command in this process."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def start_command(*arguments):
    command = [sys.executable, "-m", "neophobe", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


def read_output_files(directory):
    """Return the content of each output file, except the lock and the list of failures."""
    state_files = (directory / LOCK_FILE, directory / UNCHECKED_FILE)
    files = (file for file in directory.rglob("*") if file.is_file() and file not in state_files)
    return {str(file.relative_to(directory)): file.read_bytes() for file in files}
