"""Against real rclpy and Fast DDS. `.ci/ros.sh` installs them, and runs this with loopback alone."""

import json
import re
import shutil
import signal
import struct
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from episode_task import simulate_episode
from live import robot
from live.peer import get_message_class
from live.robot import CAMERA, JOINTS, SimulatedRobot, filter_events, run_watcher, spawn_watch, wait_until

import neophobe
from neophobe.data import Samples
from neophobe.live.routing import Route, RouteKind
from neophobe.live.watcher import Watcher, WatchOptions
from neophobe.recordings.ros import MessageDecoder

pytestmark = [
    pytest.mark.ros,
    pytest.mark.filterwarnings("ignore:module 'sre_:DeprecationWarning"),
]  # in ROS's parser


BOOL, ALARM, HAZARD = "std_msgs/msg/Bool", "/neophobe/alarm", "/neophobe/alarm/hazard"


def test_alarm_topics_follow_the_robot_from_start_to_shutdown(peer, arm_model, tmp_path):
    peer.listen(BOOL, ALARM, HAZARD, "/neophobe/alarm/signals", "/neophobe/alarm/health")
    peer.listen("std_msgs/msg/Float32", "/neophobe/score/hazard")
    peer.listen("std_msgs/msg/String", "/neophobe/events")
    peer.listen(robot.IMAGE, "/neophobe/heat_map")
    with (
        spawn_watch(arm_model, "ros2:", "-o", tmp_path) as watch,
        SimulatedRobot(peer.send, size=(480, 640)) as simulator,
    ):
        peer.advertise(JOINTS, robot.JOINT_STATE, reliable=False)
        peer.wait_for_value("/neophobe/alarm/signals", False)
        wait_until(lambda: len(peer.received[ALARM]) > 5)
        assert all(message.data for message in peer.received[ALARM] + peer.received[HAZARD])

        peer.advertise(CAMERA, robot.IMAGE)
        peer.wait_for_value(ALARM, False)
        assert peer.wait_for_diagnostic("neophobe: state", "normal").level == b"\0"

        simulator.red = True
        for topic in (ALARM, HAZARD):
            peer.wait_for_value(topic, True)
        peer.wait_for_value("/neophobe/score/hazard", float(np.float32(250 / 255 / 0.6)))
        assert peer.wait_for_diagnostic("neophobe: hazard", "red").level == b"\2"
        wait_until(
            lambda: (
                watch.wait_for_event("start", "hazard")
                in [json.loads(message.data) for message in peer.received["/neophobe/events"]]
            )
        )
        peer.received["/neophobe/heat_map"].clear()
        image = wait_until(lambda: peer.received["/neophobe/heat_map"][1:])[0]
        heat_map = np.frombuffer(image.data, np.uint8).reshape(image.height, image.width, 3)
        assert heat_map.shape == (480, 640, 3) and heat_map[24, 28, 2] > 10 and heat_map[100:].max() < 60

        simulator.red, simulator.effort_fault = False, True
        peer.wait_for_value("/neophobe/alarm/signals", True)
        simulator.effort_fault = False
        peer.wait_for_value(ALARM, False)

        simulator.camera_gap = True
        peer.wait_for_diagnostic("neophobe: health", "silent")
        for topic in (ALARM, HAZARD, "/neophobe/alarm/health"):
            peer.wait_for_value(topic, True)
        simulator.camera_gap = False
        peer.wait_for_value(ALARM, False)

        assert watch.stop(signal.SIGINT) == 1
        wait_until(lambda: peer.received[ALARM][-1].data)
    results = [neophobe.load(arm_model).check(path) for path in tmp_path.iterdir()]
    assert {event.detector for result in results for event in result.events} == {
        "hazard",
        "signals",
        "health",
    }


def test_services_and_reload_work_under_another_node_name(peer, camera_model, tmp_path):
    alarm, paused = "/cart/guard/alarm", "/cart/guard/paused"
    peer.listen(BOOL, alarm, paused)
    peer.advertise(CAMERA, robot.IMAGE, reliable=False, name="/cart/eye")
    model = shutil.copyfile(camera_model, tmp_path / "robot.neophobe")
    with spawn_watch(model, "ros2:/cart/guard", "--paused") as watch, SimulatedRobot(peer.send) as simulator:
        simulator.red = True
        watch.wait_for_message("Using /cart/eye")
        peer.wait_for_value(paused, True)
        assert peer.wait_for_diagnostic("cart/guard: state", "paused").level == b"\1"
        assert not any(message.data for message in peer.received[alarm]) and not watch.events

        peer.call("/cart/guard/resume")
        watch.wait_for_event("start", "hazard")
        peer.wait_for_value(paused, False)
        peer.wait_for_value(alarm, True)
        assert peer.call("/cart/guard/acknowledge") == "acknowledged"
        peer.wait_for_value(alarm, False)

        neophobe.load(model).save(model)
        watch.wait_for_message("Reloaded")
        watch.wait_for_event("start", "hazard", 2)
        assert "no episode detector" in peer.call("/cart/guard/start_episode", success=False)
        assert peer.call("/cart/guard/pause") == "paused"
        watch.wait_for_event("end", "hazard", 2)
        assert watch.stop() == 1
        wait_until(lambda: peer.received[alarm][-1].data)


def test_burst_loses_no_samples_and_a_best_effort_publisher_can_join(peer, arm_model):
    def get_received_count():
        values = peer.wait_for_diagnostic("neophobe: state", "").values
        return next(int(pair.value) for pair in values if pair.key == "signals received")

    def send(count):
        for step in range(count):
            peer.send(JOINTS, robot.make_joint_message(robot.make_joint_state(step)))
            time.sleep(0.0005)

    peer.advertise(JOINTS, robot.JOINT_STATE)
    with spawn_watch(arm_model, "ros2:") as watch:
        wait_until(peer.publishers[JOINTS].get_subscription_count)
        time.sleep(1)  # until the subscriber has matched too
        send(2000)
        wait_until(lambda: get_received_count() == 2000)
        peer.advertise(JOINTS, robot.JOINT_STATE, reliable=False)
        wait_until(lambda: send(10) or get_received_count() > 2000)
        watch.stop()
    assert re.search(r"signals: [\d,]+ samples scored, 0 dropped", "".join(watch.errors))


def test_message_backlog_is_an_event_and_is_dropped(peer, arm_model, monkeypatch):
    from neophobe.live import ros2

    watcher, slow = Watcher(arm_model, WatchOptions()), threading.Event()

    def dispatch(route, *arguments, original=Route.dispatch):
        time.sleep(
            2 / robot.RATE * (slow.is_set() and route.kind is RouteKind.SIGNALS)
        )  # so they queue up in DDS
        original(route, *arguments)

    monkeypatch.setattr(Route, "dispatch", dispatch)
    peer.advertise(JOINTS, robot.JOINT_STATE)
    peer.advertise(CAMERA, robot.IMAGE)
    with (
        run_watcher(watcher, ros2.Ros2Source("", watcher)) as outputs,
        SimulatedRobot(peer.send) as simulator,
    ):
        wait_until(lambda: watcher.get_status().ready)
        slow.set()
        assert (
            "late"
            in wait_until(lambda: filter_events(outputs, "start", "health", "source"))[0].explanation.text
        )
        assert not watcher.get_status().ready
        wait_until(
            lambda target_count=simulator.sent[JOINTS] + 2 * robot.RATE: simulator.sent[JOINTS] > target_count
        )
        slow.clear()
        wait_until(lambda: filter_events(outputs, "end", "health", "source"))
        assert watcher.inputs.signals.counts.received < simulator.sent[JOINTS] - robot.RATE


def test_slow_simulation_is_followed(peer, arm_model):
    from neophobe.live import ros2

    def send(topic, message):
        peer.send("/clock", b"\0\1\0\0" + struct.pack("<II", *divmod(round(simulator.seconds * 1e9), 10**9)))
        peer.send(topic, message)

    watcher = Watcher(arm_model, WatchOptions())
    for topic, type_name in {
        "/clock": "rosgraph_msgs/msg/Clock",
        JOINTS: robot.JOINT_STATE,
        CAMERA: robot.IMAGE,
    }.items():
        peer.advertise(topic, type_name)
    with (
        run_watcher(watcher, ros2.Ros2Source("", watcher)) as outputs,
        (simulator := SimulatedRobot(send, speed=0.4)),
    ):
        wait_until(lambda: watcher.get_status().ready)
        start_time, clock_offset = simulator.seconds, watcher.clock.get_time() - simulator.seconds
        wait_until(lambda: simulator.seconds > start_time + 3, 60)
        assert watcher.clock.get_time() - simulator.seconds == pytest.approx(
            clock_offset, abs=1
        )  # 4.5 in real time
        wait_until(lambda: watcher.get_status().state == "normal")
    assert not filter_events(outputs, "start", "health", "source")


def test_reloaded_model_can_have_other_detectors(peer, arm_model, tmp_path):
    peer.listen(BOOL, ALARM, HAZARD)
    full_model, path = neophobe.load(arm_model), tmp_path / "robot.neophobe"
    reduced_model = replace(full_model, detectors=full_model.detectors[1:])
    reduced_model.save(path)
    with spawn_watch(path, "ros2:") as watch:
        peer.wait_for_value(ALARM, True)
        full_model.save(path)
        peer.wait_for_value(HAZARD, True)
        reduced_model.save(path)
        wait_until(lambda: "".join(watch.errors).count("Reloaded") == 2)
        peer.wait_for_value(ALARM, True)
        watch.stop()
    assert "KeyError" not in "".join(watch.errors)


@pytest.mark.parametrize(
    "type_name",
    [
        "sensor_msgs/msg/Imu",
        "sensor_msgs/msg/JointState",
        "sensor_msgs/msg/BatteryState",
        "sensor_msgs/msg/MultiDOFJointState",
        "geometry_msgs/msg/TwistWithCovarianceStamped",
        "std_msgs/msg/Float64MultiArray",
        "std_msgs/msg/Char",
        "std_msgs/msg/Empty",
        "rcl_interfaces/msg/ParameterDescriptor",
    ],
)
def test_installed_type_decodes_as_it_does_from_a_bag(peer, type_name):
    from neophobe.live.ros2 import build_definition

    messages, warnings = [], []
    peer.advertise("/topic", type_name)
    peer.node.create_subscription(
        get_message_class(type_name), "/topic", lambda raw: messages.append((0.0, raw)), 1, raw=True
    )
    wait_until(lambda: peer.send("/topic", get_message_class(type_name)()) or messages)
    live = MessageDecoder("/topic", type_name, build_definition(type_name), warn=warnings.append)
    bag = MessageDecoder("/topic", type_name)
    assert live.stream == bag.stream
    decoded, expected = (
        [(chunk.channels, chunk.values.tolist()) for chunk in decoder.samples(messages[:1])]
        for decoder in (live, bag)
    )
    assert decoded == expected and not warnings


def test_silent_lidar_is_an_event(peer, tmp_path):
    model = robot.learn(robot.write_bag(tmp_path / "good.mcap", 5, lidar=9), tmp_path / "model")
    for topic, type_name in {CAMERA: robot.IMAGE, JOINTS: robot.JOINT_STATE, robot.LIDAR: robot.SCAN}.items():
        peer.advertise(topic, type_name)
    with spawn_watch(model, "ros2:") as watch, SimulatedRobot(peer.send) as simulator:
        watch.wait_for_event("start", "health", stream=robot.LIDAR)
        simulator.scanning = True
        watch.wait_for_event("end", "health", stream=robot.LIDAR)
        simulator.scanning = False
        watch.wait_for_event("start", "health", 2, stream=robot.LIDAR)


def test_episode_services_give_the_verdict(peer, episode_model):
    from neophobe.live import ros2

    def run_episode(**options):
        peer.call("/neophobe/start_episode")
        peer.wait_for_value("/neophobe/alarm/episode", False)
        start_time = watcher.clock.replay_time
        for offset_s, *values in simulate_episode(100, **options).iter_rows():
            watcher.inputs.signals.put(
                Samples("table", channels, np.array([start_time + offset_s]), np.array([values]))
            )
            watcher.clock.replay_time = start_time + offset_s
            assert watcher.inputs.signals.wait_until_idle(20)
        return peer.call("/neophobe/end_episode")

    watcher, channels = Watcher(episode_model, WatchOptions()), tuple(simulate_episode(0).columns[1:])
    peer.listen(BOOL, "/neophobe/alarm/episode")
    with run_watcher(watcher, ros2.Ros2Source("", watcher)) as outputs:
        wait_until(lambda: "only between the ROS 2 services" in robot.join_log_messages(outputs))
        watcher.clock.replay_time = watcher.clock.get_time()  # the test sets the clock, so load has no effect
        assert "no episode was running" in peer.call("/neophobe/end_episode", success=False)
        assert run_episode() == "normal"
        assert run_episode(failure="aborted").startswith("events: ")
        peer.wait_for_value("/neophobe/alarm/episode", True)
        peer.call("/neophobe/pause")
        assert "paused" in peer.call("/neophobe/start_episode", success=False)
        peer.call("/neophobe/resume")
        assert run_episode() == "normal"
