"""A robot without ROS, which logs Protobuf and JSON through the real foxglove-sdk."""

import time

import pytest
from live import robot
from live.robot import CAMERA, FPS, JOINTS, NAMES, RATE, filter_events, run_watcher, wait_until

from neophobe.live.foxglove import FoxgloveSource
from neophobe.live.watcher import Watcher, WatchOptions

foxglove = pytest.importorskip("foxglove", reason="needs foxglove-sdk, a real Foxglove server")
sdk, channels = foxglove.messages, foxglove.channels
JOINT_FIELDS = ("position", "velocity", "effort")


def make_joint_message(state, encoding):
    if encoding == "json":
        return {"name": NAMES, **dict(zip(JOINT_FIELDS, state.tolist(), strict=True))}
    joints = zip(NAMES, state.T.tolist(), strict=True)
    return sdk.JointStates(
        joints=[
            sdk.JointState(name=name, **dict(zip(JOINT_FIELDS, values, strict=True)))
            for name, values in joints
        ]
    )


@pytest.mark.parametrize("encoding", ["protobuf", "json"])
def test_model_learned_from_ros_bags_detects_faults(arm_model, port, encoding):
    context, watcher, step = foxglove.Context(), Watcher(arm_model, WatchOptions()), 0
    joints = (foxglove.Channel if encoding == "json" else channels.JointStatesChannel)(
        JOINTS, context=context
    )
    camera = channels.RawImageChannel(CAMERA, context=context)
    pose = channels.PoseInFrameChannel("/where", context=context)

    def publish_until(condition, faulty):
        def publish_due_messages():
            nonlocal step
            while step < (time.monotonic() - start_time) * RATE:
                stamp = robot.EPOCH * 10**9 + step * 10**9 // RATE
                joints.log(make_joint_message(robot.make_joint_state(step, faulty), encoding), log_time=stamp)
                if step % (RATE // FPS) == 0:
                    data = robot.make_image(step, faulty).tobytes()
                    image = sdk.RawImage(width=64, height=48, encoding="rgb8", step=192, data=data)
                    camera.log(image, log_time=stamp)
                    pose.log(sdk.PoseInFrame(pose=sdk.Pose(position=sdk.Vector3(x=1, y=2))), log_time=stamp)
                step += 1
            return condition()

        wait_until(publish_due_messages)

    server, start_time = foxglove.start_server(host="127.0.0.1", port=port, context=context), time.monotonic()
    try:
        with run_watcher(watcher, FoxgloveSource(f"ws://127.0.0.1:{port}", watcher.context)) as outputs:
            publish_until(lambda: watcher.get_status().state == "normal", faulty=False)
            publish_until(
                lambda: (
                    filter_events(outputs, "start", "hazard") and filter_events(outputs, "start", "signals")
                ),
                faulty=True,
            )
    finally:
        server.stop()
    assert "elbow/effort" in filter_events(outputs, "start", "signals")[0].explanation.text
    assert filter_events(outputs, "start", "hazard")[0].whereabouts.pose == {
        f"/where/pose/position/{axis}": value for axis, value in zip("xyz", (1, 2, 0), strict=True)
    }
