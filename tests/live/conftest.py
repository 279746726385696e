import time
from types import SimpleNamespace

import pytest
from episode_task import write_episodes
from live import robot
from live.peer import start_ros_peer

from neophobe.live import clock


@pytest.fixture(scope="session")
def good_bag(tmp_path_factory):
    return robot.write_bag(tmp_path_factory.mktemp("live") / "good.mcap", 20)


@pytest.fixture(scope="session")
def arm_model(good_bag):
    return robot.learn(good_bag, good_bag.with_name("robot.neophobe"))


@pytest.fixture(scope="session")
def camera_model(good_bag):
    return robot.learn(good_bag, good_bag.with_name("camera.neophobe"), streams=[robot.CAMERA])


@pytest.fixture(scope="session")
def episode_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("episodes")
    return robot.learn(write_episodes(directory, range(20)), directory / "task.neophobe", (), episodes=True)


@pytest.fixture(scope="session")
def faulty_bag(good_bag):
    faults = {"red": (2, 3), "effort_fault": (5, 5.5), "camera_gap": (7.25, 10), "joint_gap": (12, 14)}
    return robot.write_bag(good_bag.with_name("faulty.mcap"), 16, **faults, pose=True)


@pytest.fixture
def fake_time(monkeypatch):
    """Replaces the monotonic clock of `live.clock`. It advances only when `now` is set."""
    fake = SimpleNamespace(now=100.0, monotonic=lambda: fake.now, time=time.time)
    monkeypatch.setattr(clock, "time", fake)
    return fake


@pytest.fixture
def peer():
    with start_ros_peer() as ros_peer:
        yield ros_peer


@pytest.fixture
def port():
    return robot.find_free_port()
