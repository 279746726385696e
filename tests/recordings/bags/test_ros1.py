"""Bags written by ROS's own rosbag module, as Debian packages it."""

import subprocess

import pytest
from recordings.factories import LoadedRecording

PYTHON = "/usr/bin/python3"
WRITER = """
import os, sys, genpy, rosbag
from sensor_msgs.msg import Image, JointState

bag = rosbag.Bag(sys.argv[1], "w", compression=sys.argv[2], chunk_threshold=20_000)
for i in range(500):
    time = genpy.Time(1_700_000_000, 10_000_000 * i)
    names = ["hip", "knee"][:: 1 if i % 3 else -1]
    bag.write("/joint_states", JointState(name=names, effort=[i if n == "hip" else -i for n in names]), time)
    if i % 100 == 0:
        bag.write("/camera", Image(height=1, width=2, step=6, encoding="bgr8", data=bytes(range(6))), time)
if sys.argv[1].endswith(".active"):
    bag._file.flush()
    os._exit(0)  # simulates a power loss
bag.close()
"""


@pytest.fixture(scope="module", autouse=True)
def require_rosbag():
    if subprocess.run(
        f"{PYTHON} -I -c 'import rosbag, sensor_msgs'", shell=True, capture_output=True
    ).returncode:
        pytest.skip("needs ROS's own writer: apt install python3-rosbag python3-roslz4 python3-sensor-msgs")


def write_and_load(path, compression):
    subprocess.run([PYTHON, "-I", "-c", WRITER, path, compression], check=True)
    return LoadedRecording(path)


@pytest.mark.extended
@pytest.mark.parametrize("compression", ["none", "bz2", "lz4"])
def test_closed_bag_is_read_completely(tmp_path, compression):
    loaded = write_and_load(tmp_path / "run.bag", compression)
    assert loaded.values["/joint_states/knee/effort"] == [-i for i in range(500)]
    assert loaded.times["/joint_states/hip/effort"] == [i / 100 for i in range(500)]
    assert [frame.rgb.tolist() for frame in loaded.frames] == [[[[2, 1, 0], [5, 4, 3]]]] * 5
    assert not loaded.warnings


@pytest.mark.extended
@pytest.mark.parametrize(("compression", "min_count"), [("none", 500), ("lz4", 300), ("bz2", 300)])
def test_unclosed_bag_yields_its_flushed_messages(tmp_path, compression, min_count):
    loaded = write_and_load(tmp_path / "run.bag.active", compression)
    efforts = loaded.values["/joint_states/hip/effort"]
    assert efforts == list(range(max(len(efforts), min_count)))
    assert loaded.recording.name == "run"
    assert len(loaded.recording.warnings) == 1
    assert "truncated" in loaded.warnings
