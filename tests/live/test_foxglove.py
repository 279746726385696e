"""Against the real server of foxglove-sdk."""

import json
import struct
import time
from contextlib import contextmanager
from threading import Thread

import pytest
from live import range_sensors, robot
from live.proxy import ThrottlingProxy
from live.robot import (
    CAMERA,
    JOINTS,
    SimulatedRobot,
    filter_events,
    join_log_messages,
    run_watcher,
    spawn_watch,
    wait_until,
)
from rosbags.typesys import Stores, get_typestore
from websockets.sync.server import serve

from neophobe.live.foxglove import SUBPROTOCOLS, FoxgloveSource
from neophobe.live.watcher import Watcher, WatchOptions
from neophobe.recordings.ros import get_standard_definition

foxglove = pytest.importorskip("foxglove", reason="needs foxglove-sdk, a real Foxglove server")


class Bridge:
    def __init__(self, ros1=False):
        self.context, self.channels, self.clock_offset_s = foxglove.Context(), {}, 0
        self.typestore = get_typestore(Stores.ROS1_NOETIC) if ros1 else None

    def advertise(self, topic, type_name, name=None):
        if self.typestore:
            text = self.typestore.generate_msgdef(type_name)[0]
            schema = foxglove.Schema(
                name=type_name.replace("/msg", ""), encoding="ros1msg", data=text.encode()
            )
        else:
            schema = foxglove.Schema(
                name=type_name, encoding="ros2msg", data=get_standard_definition(type_name).encode()
            )
        wire = "ros1" if self.typestore else "cdr"
        self.channels[topic] = foxglove.Channel(
            name or topic, schema=schema, message_encoding=wire, context=self.context
        )

    def send(self, topic, message, stamp=None):
        if channel := self.channels.get(topic):
            channel.log(message, log_time=(stamp or time.time_ns()) + self.clock_offset_s * 10**9)

    @contextmanager
    def serve_on(self, port, **options):
        server = foxglove.start_server(host="127.0.0.1", port=port, context=self.context, **options)
        try:
            yield server
        finally:
            server.stop()


@pytest.mark.parametrize("ros1", [False, True])
def test_faults_of_a_ros_robot_are_detected(arm_model, port, ros1):
    bridge, watcher = Bridge(ros1), Watcher(arm_model, WatchOptions())
    bridge.advertise(CAMERA, robot.IMAGE, name="/another/name")
    bridge.advertise(JOINTS, robot.JOINT_STATE)
    bridge.advertise("/pose", robot.POSE)
    foxglove.Channel("/json", context=bridge.context)
    source = FoxgloveSource(f"ws://127.0.0.1:{port}", watcher.context)
    with (
        bridge.serve_on(port),
        run_watcher(watcher, source) as outputs,
        SimulatedRobot(bridge.send, bridge.typestore) as simulator,
    ):
        wait_until(lambda: watcher.get_status().state == "normal")
        bridge.send("/pose", robot.serialize_message(robot.POSE, 1.0, 2.0, 3.0, typestore=bridge.typestore))
        simulator.red = simulator.effort_fault = True
        wait_until(
            lambda: filter_events(outputs, "start", "hazard") and watcher.get_status().scores["signals"] > 5
        )
    assert "Using /another/name" in join_log_messages(outputs) and not filter_events(
        outputs, "start", "health"
    )
    assert filter_events(outputs, "end", "hazard")[0].whereabouts.pose == {
        "/pose/x": 1,
        "/pose/y": 2,
        "/pose/theta": 3,
    }


def test_clock_jumps_and_driver_restarts_raise_no_event(camera_model, port):
    bridge, watcher = Bridge(), Watcher(camera_model, WatchOptions())
    counts = watcher.inputs.frames[CAMERA].counts

    def wait_for_frames():
        wait_until(lambda target_count=counts.scored + 3: counts.scored >= target_count)

    with (
        bridge.serve_on(port),
        run_watcher(watcher, FoxgloveSource(f"ws://127.0.0.1:{port}", watcher.context)) as outputs,
        SimulatedRobot(bridge.send),
    ):
        for bridge.clock_offset_s in (10**6, -(10**9), 0):
            bridge.advertise(CAMERA, robot.IMAGE)
            wait_for_frames()
            bridge.clock_offset_s += 3600
            wait_for_frames()
            bridge.channels.pop(CAMERA).close()
        assert watcher.get_status().state == "normal"
    assert not outputs


def test_command_reconnects_and_hides_the_password(camera_model, port, tmp_path):
    bridge = Bridge()
    bridge.advertise(CAMERA, robot.IMAGE)
    address = f"ws://user:secret@127.0.0.1:{port}/?key=secret"
    with (
        spawn_watch(camera_model, address, "-o", tmp_path) as watch,
        SimulatedRobot(bridge.send) as simulator,
    ):
        assert "refused" in watch.wait_for_event("start", "health", stream="source")["explanation"]
        with bridge.serve_on(port):
            watch.wait_for_event("end", "health", stream="source")
        watch.wait_for_event("start", "health", 2, stream="source")
        with bridge.serve_on(port):
            simulator.red = True
            watch.wait_for_event("start", "hazard")
            assert watch.stop() == 1
    assert len(watch.find_events("end", "health", stream="source")) == 2 and watch.find_events(
        "end", "hazard"
    )
    assert "secret" not in f"{watch.events} {watch.errors}" and "Traceback" not in str(watch.errors)
    assert (files := list(tmp_path.iterdir())) and all(b"secret" not in file.read_bytes() for file in files)


@contextmanager
def simulate_robot(bridge, server, time_source, **options):
    """Yield a robot whose simulated time is from the bridge (`use_sim_time`), from /clock, or absent."""

    def send(topic, message):
        simulated_ns = round((1 + simulator.seconds) * 1e9)
        if topic == JOINTS and time_source == "bridge":
            server.broadcast_time(simulated_ns)
        if topic == JOINTS and time_source:
            bridge.send("/clock", b"\0\1\0\0" + struct.pack("<II", *divmod(simulated_ns, 10**9)))
        bridge.send(topic, message, simulated_ns if time_source == "bridge" else None)

    if time_source:
        bridge.advertise("/clock", "rosgraph_msgs/msg/Clock")
    with (simulator := SimulatedRobot(send, **options)):
        yield simulator


@pytest.mark.extended
@pytest.mark.parametrize("time_source", [None, "bridge", "topic"])
def test_insufficient_bandwidth_is_an_event_and_the_backlog_is_dropped(camera_model, port, time_source):
    bridge, watcher, size = Bridge(), Watcher(camera_model, WatchOptions()), (180, 240)
    bridge.advertise(CAMERA, robot.IMAGE)
    bridge.clock_offset_s = 0 if time_source else -(10**6)
    with (
        bridge.serve_on(port, capabilities=[foxglove.Capability.Time]) as server,
        ThrottlingProxy(port) as proxy,
        run_watcher(watcher, FoxgloveSource(f"ws://127.0.0.1:{proxy.port}", watcher.context)) as outputs,
        simulate_robot(bridge, server, time_source, size=size) as simulator,
    ):
        wait_until(lambda: watcher.get_status().state == "normal", 60)
        proxy.bytes_per_second = robot.FPS * size[0] * size[1] * 3 / 2
        (event, *_) = wait_until(lambda: filter_events(outputs, "start", "health", "source"))
        assert event.explanation.facts["symptom"] == "late"
        assert watcher.get_status().alarm and not watcher.get_status().ready
        wait_until(
            lambda target_count=proxy.connection_count + 2: proxy.connection_count >= target_count, 60
        )  # one for each backlog
        simulator.red, received = True, watcher.inputs.frames[CAMERA].counts.received
        wait_until(lambda: filter_events(outputs, "start", "hazard"))
        assert (
            watcher.inputs.frames[CAMERA].counts.received - received < 3 * robot.FPS
        )  # frames that were still queued
        simulator.red, proxy.bytes_per_second = False, float("inf")
        wait_until(lambda: watcher.get_status().state == "normal" and watcher.get_status().ready, 60)
    assert filter_events(outputs, "end", "health", "source")


@pytest.mark.extended
@pytest.mark.parametrize("time_source", ["bridge", "topic"])
def test_slow_simulation_is_followed_and_is_not_late(arm_model, port, time_source):
    bridge, watcher = Bridge(), Watcher(arm_model, WatchOptions())
    bridge.advertise(CAMERA, robot.IMAGE)
    bridge.advertise(JOINTS, robot.JOINT_STATE)
    with (
        bridge.serve_on(port, capabilities=[foxglove.Capability.Time]) as server,
        run_watcher(watcher, FoxgloveSource(f"ws://127.0.0.1:{port}", watcher.context)) as outputs,
    ):
        with simulate_robot(bridge, server, time_source, speed=0.4) as simulator:
            wait_until(lambda: simulator.seconds > 1)
            clock_offset = watcher.clock.get_time() - simulator.seconds
            wait_until(lambda: simulator.seconds > 4, 60)
            assert watcher.clock.get_time() - simulator.seconds == pytest.approx(
                clock_offset, abs=1
            )  # 4.5 in real time
            wait_until(lambda: watcher.get_status().state == "normal")
            assert not filter_events(
                outputs, "start", "health", "source"
            ) and "simulation" in join_log_messages(outputs)
        wait_until(lambda: any("silent" in event.explanation.text for event in watcher.get_status().active))


def test_absent_or_silent_lidar_is_an_event(port, tmp_path):
    model = robot.learn(robot.write_bag(tmp_path / "good.mcap", 5, lidar=9), tmp_path / "model")
    bridge, watcher = Bridge(), Watcher(model, WatchOptions())
    bridge.advertise(CAMERA, robot.IMAGE)
    bridge.advertise(JOINTS, robot.JOINT_STATE)
    source = FoxgloveSource(f"ws://127.0.0.1:{port}", watcher.context)
    with (
        bridge.serve_on(port),
        run_watcher(watcher, source) as outputs,
        SimulatedRobot(bridge.send) as simulator,
    ):
        wait_until(lambda: filter_events(outputs, "start", "health", robot.LIDAR))
        bridge.advertise(robot.LIDAR, robot.SCAN)
        simulator.scanning = True
        wait_until(lambda: filter_events(outputs, "end", "health", robot.LIDAR))
        simulator.scanning = False
        wait_until(lambda: filter_events(outputs, "start", "health", robot.LIDAR)[1:])


@pytest.mark.parametrize(
    "frame",
    [
        "[" * 200_000,
        json.dumps(
            {
                "op": "advertise",
                "channels": [dict.fromkeys(["id", "topic", "schemaName", "schema", "encoding"], 1)],
            }
        ),
    ],
    ids=["deeply nested", "wrong types"],
)
def test_invalid_json_frame_is_a_connection_fault(camera_model, port, frame):
    def send_frame(connection):
        connection.send(frame)
        list(connection)

    with serve(send_frame, "127.0.0.1", port, subprotocols=SUBPROTOCOLS) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        watcher = Watcher(camera_model, WatchOptions())
        with run_watcher(watcher, FoxgloveSource(f"ws://127.0.0.1:{port}", watcher.context)) as outputs:
            wait_until(lambda: filter_events(outputs, "start", "health", "source"))
    assert "Foxglove protocol" in filter_events(outputs, "start", "health", "source")[0].explanation.text


def test_rejected_subscription_is_retried(camera_model, port):
    """The real server rejects a new channel only in a race, so this uses a scripted server."""
    channel = {"id": 7, "topic": CAMERA, "encoding": "cdr", "schemaName": robot.IMAGE, "schema": ""}
    requests = []

    def reject_first_request(connection):
        connection.send(json.dumps({"op": "advertise", "channels": [channel]}))
        for message in connection:
            requests.append(json.loads(message))
            if len(requests) == 1:
                connection.send(json.dumps({"op": "status", "level": 2, "message": "Unknown channel ID: 7"}))

    with serve(reject_first_request, "127.0.0.1", port, subprotocols=SUBPROTOCOLS) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        watcher = Watcher(camera_model, WatchOptions())
        with run_watcher(watcher, FoxgloveSource(f"ws://127.0.0.1:{port}", watcher.context)):
            wait_until(lambda: len(requests) >= 3)
    assert requests == [
        {"op": "subscribe", "subscriptions": [{"id": 1, "channelId": 7}]},
        {"op": "unsubscribe", "subscriptionIds": [1]},
        {"op": "subscribe", "subscriptions": [{"id": 2, "channelId": 7}]},
    ]


def test_lidar_and_depth_camera_detect_an_obstacle(port, tmp_path):
    bridge, watcher = Bridge(), Watcher(range_sensors.learn(tmp_path), WatchOptions())
    for topic, type_name in range_sensors.TYPES.items():
        bridge.advertise(topic, type_name)
    with (
        bridge.serve_on(port),
        run_watcher(watcher, FoxgloveSource(f"ws://127.0.0.1:{port}", watcher.context)) as outputs,
        range_sensors.publish(bridge.send) as sensors,
    ):
        wait_until(lambda: watcher.get_status().state == "normal")
        assert not filter_events(outputs, "start", "range")
        sensors.has_obstacle = True
        wait_until(lambda: all(filter_events(outputs, "start", "range", t) for t in range_sensors.TYPES))
