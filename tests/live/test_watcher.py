import shutil
import socket
import threading
from dataclasses import replace

import numpy as np
import pytest
from live import robot
from live.robot import CAMERA, JOINTS, filter_events, join_log_messages, run_watcher, wait_until

import neophobe
from neophobe.live import watcher as watcher_module
from neophobe.live.routing import TopicRouter
from neophobe.live.watcher import Watcher, WatchOptions
from neophobe.recordings.ros import MessageDecoder


class IdleSource:
    name = "a test"

    def __init__(self, watcher):
        self.run = watcher.stop_event.wait


def create_routes(watcher):
    decoders = [MessageDecoder(CAMERA, robot.IMAGE), MessageDecoder(JOINTS, robot.JOINT_STATE)]
    return {route.topic: route for route in TopicRouter(watcher.context).resolve_routes(decoders)}


def connect_robot(watcher):
    routes = create_routes(watcher)
    return robot.SimulatedRobot(
        lambda topic, message: topic in routes and routes[topic].dispatch(watcher.clock.get_time(), message)
    )


def test_silent_source_raises_the_alarm_and_then_events(arm_model, monkeypatch):
    monkeypatch.setattr(watcher_module, "DISCOVERY_TIMEOUT_S", 0.0)
    watcher = Watcher(arm_model, WatchOptions())
    assert watcher.get_status().state == "waiting" and all(watcher.get_status().alarms.values())
    with run_watcher(watcher, IdleSource(watcher)) as outputs:
        wait_until(lambda: len(filter_events(outputs, "start", "health")) == 2)
    assert len(filter_events(outputs, "end", "health")) == 2


def test_hung_camera_detector_is_an_event_and_does_not_block_signals(arm_model, monkeypatch):
    watcher, release = Watcher(arm_model, WatchOptions()), threading.Event()
    with run_watcher(watcher, IdleSource(watcher)) as outputs, connect_robot(watcher) as simulator:
        wait_until(lambda: not watcher.get_status().alarms["hazard"])
        monkeypatch.setattr(
            robot,
            "Scores",
            lambda *arguments, original=robot.Scores: release.wait(20) and original(*arguments),
        )
        wait_until(lambda: filter_events(outputs, "start", "health", CAMERA))
        assert watcher.get_status().alarms["hazard"] and watcher.inputs.signals.counts.scored > 100
        simulator.effort_fault = True
        wait_until(lambda: watcher.get_status().scores["signals"] > 5)
        release.set()


def test_thread_exception_ends_the_watch_with_the_alarm_on(arm_model, monkeypatch):
    monkeypatch.setattr(robot, "Scores", lambda *arguments: 1 / 0)
    watcher = Watcher(arm_model, WatchOptions())
    with pytest.raises(ZeroDivisionError), run_watcher(watcher, IdleSource(watcher)), connect_robot(watcher):
        wait_until(watcher.stop_event.is_set)
    assert watcher.get_status().alarm


def test_changed_model_is_reloaded_unless_it_is_corrupt(camera_model, tmp_path, monkeypatch):
    monkeypatch.setattr(watcher_module, "RELOAD_INTERVAL_S", 0.05)
    path = shutil.copyfile(camera_model, tmp_path / "robot.neophobe")
    model, watcher = neophobe.load(path), Watcher(path, WatchOptions())
    with run_watcher(watcher, IdleSource(watcher)) as outputs, connect_robot(watcher) as simulator:
        simulator.red = True
        wait_until(lambda: filter_events(outputs, "start", "hazard"))
        path.write_bytes(b"half a model")
        wait_until(lambda: "continues with the old model" in join_log_messages(outputs))
        assert watcher.get_status().state == "alarm"
        (calibrated,) = model.detectors
        replace(
            model,
            detectors=(
                replace(calibrated, calibration=replace(calibrated.calibration, fixed_threshold=2.0)),
            ),
        ).save(path)
        wait_until(lambda: filter_events(outputs, "end", "hazard") and watcher.get_status().state == "normal")
        assert watcher.get_status().scores["hazard"] == pytest.approx(250 / 255 / 2)


def test_event_keeps_the_id_of_the_model_that_started_it(camera_model, tmp_path, monkeypatch):
    monkeypatch.setattr(watcher_module, "RELOAD_INTERVAL_S", 0.05)
    path = shutil.copyfile(camera_model, tmp_path / "robot.neophobe")
    watcher = Watcher(path, WatchOptions())
    old_id = watcher.model_id
    with run_watcher(watcher, IdleSource(watcher)) as outputs, connect_robot(watcher) as simulator:
        simulator.red = True
        wait_until(lambda: filter_events(outputs, "start", "hazard"))
        neophobe.load(path).with_budget("2/h").save(path)
        wait_until(lambda: filter_events(outputs, "start", "hazard")[1:])
    assert watcher.model_id != old_id
    for state in ("start", "end"):
        identities = [(event.robot, event.model_id) for event in filter_events(outputs, state, "hazard")]
        assert identities == [(socket.gethostname(), old_id), (socket.gethostname(), watcher.model_id)]


def test_undecodable_frames_raise_a_health_event(camera_model):
    watcher = Watcher(camera_model, WatchOptions())
    route = create_routes(watcher)[CAMERA]
    truncated_message = robot.serialize_message(robot.IMAGE, 48, 64, "rgb8", 0, 192, np.zeros(5, np.uint8))
    with run_watcher(watcher, IdleSource(watcher)) as outputs:
        wait_until(
            lambda: (
                route.dispatch(watcher.clock.get_time(), truncated_message)
                or filter_events(outputs, "start", "health")
            )
        )
    assert (
        watcher.inputs.frames[CAMERA].counts.undecodable and not watcher.inputs.frames[CAMERA].counts.scored
    )
