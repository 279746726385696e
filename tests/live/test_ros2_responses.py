"""Slowing and stopping, on real rclpy. twist_mux, nav2_msgs and launch are simulated."""

import math
import runpy
import shutil
import signal
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from live import range_sensors, robot
from live.peer import get_message_class
from live.robot import CAMERA, JOINTS, SimulatedRobot, join_log_messages, run_watcher, spawn_watch, wait_until

import neophobe
from neophobe.live.responses import ResponsePolicy
from neophobe.live.watcher import Watcher, WatchOptions

pytestmark = [
    pytest.mark.ros,
    pytest.mark.filterwarnings("ignore:module 'sre_:DeprecationWarning"),
]  # in ROS's parser

EXAMPLES = Path(__file__).parents[2] / "examples"
BOOL, TWIST = "std_msgs/msg/Bool", "geometry_msgs/msg/Twist"
LOCK, BRAKE = "/neophobe/stop", "/neophobe/brake"
CRUISE_SPEED = 0.5  # m/s


@pytest.fixture
def expand_launch_file(monkeypatch):
    """Returns a function from launch arguments to the watch's arguments and twist_mux's settings."""

    def expand(**launch_arguments):
        def expand_substitution(part):
            if isinstance(part, list):
                return "".join(map(expand_substitution, part))
            return part() if callable(part) else part

        fake_module = SimpleNamespace(
            LaunchDescription=list,
            DeclareLaunchArgument=lambda name, default_value, description: launch_arguments.setdefault(
                name, default_value
            ),
            LaunchConfiguration=lambda name: lambda: str(launch_arguments[name]),
            ExecuteProcess=dict,
            Node=dict,
        )
        for name in ("launch", "launch.actions", "launch.substitutions", "launch_ros.actions"):
            monkeypatch.setitem(sys.modules, name, fake_module)
        *_, watch, mux = runpy.run_path(str(EXAMPLES / "responses.launch.py"))[
            "generate_launch_description"
        ]()
        file, overrides = mux["parameters"]
        settings = (
            expand_substitution(file),
            expand_substitution(mux["namespace"]),
            expand_substitution(overrides["use_stamped"]) == "true",
        )
        return [expand_substitution(argument) for argument in watch["cmd"]][2:], settings

    return expand


class TwistMux:
    """Applies the priorities and timeouts of twist_mux's source. `sent` lists the forwarded speeds."""

    def __init__(self, node, file, namespace, use_stamped):
        import yaml
        from rclpy.qos import qos_profile_system_default

        settings = yaml.safe_load(Path(file).read_text())["/**"]["ros__parameters"]
        self.inputs, self.locks = (
            {
                name: SimpleNamespace(**handle, received_at=-math.inf, is_on=False)
                for name, handle in settings[key].items()
            }
            for key in ("topics", "locks")
        )
        self.sent, self._lock = [], threading.Lock()

        def subscribe(type_name, handle, callback):
            assert isinstance(handle.timeout, float) and isinstance(handle.priority, int)
            topic = f"{namespace.rstrip('/')}/{handle.topic}"
            node.create_subscription(
                get_message_class(type_name), topic, callback, qos_profile_system_default
            )

        for handle in self.inputs.values():
            subscribe(
                "geometry_msgs/msg/Twist" + "Stamped" * use_stamped,
                handle,
                lambda message, handle=handle: self.receive_command(
                    handle, getattr(message, "twist", message).linear.x
                ),
            )
        for handle in self.locks.values():
            subscribe(
                BOOL,
                handle,
                lambda message, handle=handle: vars(handle).update(
                    is_on=message.data, received_at=time.monotonic()
                ),
            )

    def receive_command(self, source, speed):
        def has_expired(handle):
            return 0 < handle.timeout < time.monotonic() - handle.received_at

        with self._lock:
            source.received_at = time.monotonic()
            locked = max(
                (handle.priority for handle in self.locks.values() if handle.is_on or has_expired(handle)),
                default=0,
            )
            candidates = [
                handle
                for handle in self.inputs.values()
                if not has_expired(handle) and handle.priority >= locked
            ]
            if source is max(candidates, key=lambda handle: handle.priority, default=None):
                self.sent.append(speed)
                return True
        return False

    def try_drive(self, name="navigation"):
        return self.receive_command(self.inputs[name], CRUISE_SPEED)

    def wait_for_brake(self):
        count = len(self.sent)
        wait_until(lambda: 0.0 in self.sent[count:] and not self.try_drive())


@pytest.mark.parametrize(
    ("launch_arguments", "stop_signal"),
    [({}, signal.SIGKILL), ({"namespace": "/cart", "use_stamped": "false"}, signal.SIGTERM)],
)
def test_launch_file_allows_driving_only_without_alarms(
    peer, expand_launch_file, camera_model, tmp_path, launch_arguments, stop_signal
):
    arguments, settings = expand_launch_file(
        model=camera_model, base="wheels", black_box=tmp_path, **launch_arguments
    )
    mux, node = TwistMux(peer.node, *settings), launch_arguments.get("namespace", "") + "/neophobe"
    assert not mux.try_drive()
    with spawn_watch(*arguments) as watch, SimulatedRobot(peer.send) as simulator:
        mux.wait_for_brake()  # no frame has been scored yet
        peer.advertise(CAMERA, robot.IMAGE)
        wait_until(mux.try_drive)

        simulator.red = True
        peer.wait_for_diagnostic(f"{node[1:]}: response", "stop for hazard")
        mux.wait_for_brake()
        assert mux.try_drive("joystick")
        peer.call(f"{node}/acknowledge")
        wait_until(mux.try_drive)

        simulator.red, simulator.camera_gap = False, True
        watch.wait_for_event("start", "health", stream=CAMERA)
        mux.wait_for_brake()
        peer.call(f"{node}/pause")
        wait_until(mux.try_drive)

        watch.stop(stop_signal)
        wait_until(lambda: not mux.try_drive())
        wait_until(
            lambda: mux.locks["neophobe"].is_on == (stop_signal == signal.SIGTERM)
        )  # or else it has timed out
    assert "Traceback" not in "".join(watch.errors)


@pytest.fixture
def nav2(peer, monkeypatch, tmp_path):
    """Simulates the controller server's subscription and a speed zone's publisher."""
    monkeypatch.setenv("ROS_HOME", str(tmp_path))
    peer.advertise("/cmd_vel_nav", TWIST)
    message_class = get_message_class("sensor_msgs/msg/Temperature")  # a header and two numbers
    fields = {
        "speed_limit": property(lambda m: m.temperature, lambda m, value: setattr(m, "temperature", value)),
        "percentage": property(
            lambda m: bool(m.variance), lambda m, is_on: setattr(m, "variance", float(is_on))
        ),
    }
    for name, field in fields.items():
        monkeypatch.setattr(message_class, name, field, raising=False)
    monkeypatch.setitem(sys.modules, "nav2_msgs.msg", SimpleNamespace(SpeedLimit=message_class))
    received, zone_publisher = [], peer.node.create_publisher(message_class, "/speed_limit", 10)
    peer.node.create_subscription(
        message_class,
        "/speed_limit",
        lambda message: received.append((message.speed_limit, message.percentage)),
        10,
    )

    def publish_zone_limit(speed, percentage=True):
        zone_publisher.publish(message_class(temperature=speed, variance=float(percentage)))

    def wait_for_limit(*limit):
        count = len(received)
        wait_until(lambda: received[count:][-3:] == [limit] * 3)

    return SimpleNamespace(
        received=received, publish_zone_limit=publish_zone_limit, wait_for_limit=wait_for_limit
    )


@contextmanager
def run_with_responses(peer, model, arguments, slow_to=None, **options):
    from neophobe.live.ros2 import Ros2Source

    watcher = Watcher(model, WatchOptions(**options))
    policy = ResponsePolicy.parse([arguments], slow_to, watcher.get_status().alarms, CRUISE_SPEED)
    peer.advertise(CAMERA, robot.IMAGE)
    peer.advertise(JOINTS, robot.JOINT_STATE)
    with (
        run_watcher(watcher, Ros2Source("", watcher, policy)) as outputs,
        SimulatedRobot(peer.send) as simulator,
    ):
        yield watcher, outputs, simulator


def test_each_detector_has_its_own_response(peer, nav2, arm_model):
    peer.listen(BOOL, LOCK)
    with run_with_responses(peer, arm_model, "hazard=slow,signals=stop", "0.2m/s") as (_, _, simulator):
        wait_until(lambda: nav2.received[-1:] == [(0.0, False)])
        simulator.red = True
        nav2.wait_for_limit(40.0, True)
        peer.wait_for_value(LOCK, False)
        peer.wait_for_diagnostic("neophobe: response", "slow to 40% for hazard")
        simulator.red, simulator.effort_fault = False, True
        peer.wait_for_value(LOCK, True)
        wait_until(lambda: nav2.received[-1] == (0.0, False))
    wait_until(lambda: nav2.received[-1] == (40.0, True) and peer.received[LOCK][-1].data)


def test_speed_zone_limit_is_never_raised_and_is_restored(peer, nav2, camera_model):
    with run_with_responses(peer, camera_model, "slow") as (watcher, _, simulator):
        simulator.red = True
        nav2.wait_for_limit(30.0, True)
        wait_until(lambda: nav2.publish_zone_limit(0.4, percentage=False) or (0.15, False) in nav2.received)
        nav2.publish_zone_limit(0.1, percentage=False)
        nav2.wait_for_limit(0.1, False)
        nav2.publish_zone_limit(10.0)
        nav2.wait_for_limit(10.0, True)
        nav2.publish_zone_limit(60.0)
        nav2.wait_for_limit(30.0, True)
        watcher.monitor.pause()
        wait_until(lambda: nav2.received[-3:] == [(60.0, True)] * 3)


def test_watch_that_starts_paused_lifts_an_earlier_limit(peer, nav2, camera_model):
    with run_with_responses(peer, camera_model, "slow", paused=True):
        assert set(wait_until(lambda: nav2.received[:])) == {(0.0, False)}


def test_restart_neither_raises_nor_lifts_a_speed_zone_limit(peer, nav2, camera_model):
    with run_with_responses(peer, camera_model, "slow") as (_, _, simulator):
        simulator.red = True
        nav2.wait_for_limit(30.0, True)
        wait_until(lambda: nav2.publish_zone_limit(10.0) or nav2.received[-3:] == [(10.0, True)] * 3)
        nav2.wait_for_limit(10.0, True)
    nav2.received.clear()
    with run_with_responses(peer, camera_model, "slow") as (watcher, _, _):
        wait_until(lambda: watcher.get_status().state == "normal" and nav2.received)
        peer.wait_for_diagnostic("neophobe: response", "none")
    assert set(nav2.received) == {(10.0, True)}


def test_recorder_is_not_a_subscriber_and_the_brake_needs_one(peer, nav2, camera_model):
    peer.node.destroy_publisher(
        peer.publishers.pop("/cmd_vel_nav")
    )  # now it only subscribes, as a recorder does
    peer.listen(BOOL, LOCK)
    with run_with_responses(peer, camera_model, "stop,health=slow") as (_, outputs, _):
        entry = peer.wait_for_diagnostic("neophobe: response", f"to {LOCK} or {BRAKE} or /speed_limit,")
        assert entry.level == b"\2"
        wait_until(lambda: "so the robot cannot respond" in join_log_messages(outputs))
        peer.advertise("/cmd_vel_out", TWIST)  # as twist_mux and the controller server do
        peer.wait_for_diagnostic("neophobe: response", f"subscribes to {BRAKE},")
        peer.listen(TWIST, BRAKE)
        peer.wait_for_diagnostic("neophobe: response", "none")


def test_exception_while_publishing_stops_the_robot_at_once(peer, camera_model, monkeypatch):
    from neophobe.live.ros2_outputs import StatusPublisher

    peer.listen(BOOL, LOCK, "/neophobe/alarm")
    peer.listen(TWIST, BRAKE)
    with pytest.raises(ZeroDivisionError), run_with_responses(peer, camera_model, "stop") as (watcher, _, _):
        for topic in (LOCK, "/neophobe/alarm"):
            peer.wait_for_value(topic, False)
        peer.received[BRAKE].clear()
        monkeypatch.setattr(StatusPublisher, "_publish_status", lambda *arguments: 1 / 0)
        wait_until(watcher.stop_event.is_set)
    wait_until(lambda: peer.received[LOCK][-1].data and peer.received["/neophobe/alarm"][-1].data)
    wait_until(lambda: peer.received[BRAKE])


def test_detector_removed_by_a_reload_stops_the_robot(peer, arm_model, tmp_path):
    full_model, path = neophobe.load(arm_model), shutil.copyfile(arm_model, tmp_path / "robot.neophobe")
    peer.advertise("/cmd_vel_out", TWIST)
    peer.listen(BOOL, LOCK)
    peer.listen(TWIST, BRAKE)
    with run_with_responses(peer, path, "hazard=stop") as (watcher, _, _):
        peer.wait_for_value(LOCK, False)
        replace(full_model, detectors=full_model.detectors[1:]).save(path)
        wait_until(lambda: "hazard" not in watcher.get_status().alarms and not watcher.get_status().alarm)
        peer.wait_for_diagnostic("neophobe: response", "stop for hazard")
        full_model.save(path)
        peer.wait_for_diagnostic("neophobe: response", "none")


def test_no_response_topics_exist_without_respond(peer, camera_model):
    with spawn_watch(camera_model, "ros2:"):
        peer.wait_for_diagnostic("neophobe: state", "")
        wait_until(lambda: peer.node.count_publishers("/neophobe/alarm"))
        assert not any(map(peer.node.count_publishers, (LOCK, BRAKE, "/speed_limit")))


def test_slow_response_without_nav2_msgs_is_rejected(peer, camera_model):
    with spawn_watch(camera_model, "ros2:", "--respond", "slow") as watch:
        watch.wait_for_message("nav2_msgs")
        assert watch.process.wait(20) == 2


def test_obstacle_in_lidar_and_depth_stops_the_robot_and_is_recorded(peer, tmp_path):
    model = range_sensors.learn(tmp_path)
    peer.listen(BOOL, LOCK)
    peer.listen(robot.IMAGE, "/neophobe/heat_map/scan")
    for topic, type_name in range_sensors.TYPES.items():
        peer.advertise(topic, type_name)
    arguments = model, "ros2:", "--respond", "range=stop", "-o", tmp_path / "box"
    with spawn_watch(*arguments) as watch, range_sensors.publish(peer.send) as sensors:
        peer.wait_for_value(LOCK, False)
        sensors.has_obstacle = True
        peer.wait_for_value(LOCK, True)
        for topic in range_sensors.TYPES:
            watch.wait_for_event("start", "range", stream=topic)
        wait_until(lambda: peer.received["/neophobe/heat_map/scan"])
        watch.stop()
    events = [
        e for clip in (tmp_path / "box").glob("*.mcap") for e in neophobe.load(model).check(clip).events
    ]
    assert {event.stream for event in events if event.detector == "range"} == set(range_sensors.TYPES)
