"""The robot's ROS 2 node in the tests."""

import socket
import threading
from collections import defaultdict
from contextlib import contextmanager
from importlib.util import find_spec

from live import robot
from live.robot import wait_until


class Peer:
    """Publishes as the robot's drivers, and subscribes as its planner."""

    def __init__(self, node):
        self.node, self.received, self.publishers = node, defaultdict(list), {}

    def advertise(self, topic, type_name, reliable=True, name=None):
        from rclpy.qos import QoSProfile, ReliabilityPolicy

        qos = QoSProfile(depth=100, reliability=ReliabilityPolicy["RELIABLE" if reliable else "BEST_EFFORT"])
        self.publishers[topic] = self.node.create_publisher(get_message_class(type_name), name or topic, qos)

    def send(self, topic, message):
        if topic in self.publishers:
            self.publishers[topic].publish(message)

    def listen(self, type_name, *topics):
        for topic in topics:
            self.node.create_subscription(
                get_message_class(type_name), topic, self.received[topic].append, 100
            )

    def wait_for_value(self, topic, data):
        count = len(self.received[topic])
        wait_until(lambda: any(message.data == data for message in self.received[topic][count:]))

    def wait_for_diagnostic(self, name, message):
        def find_entry():
            latest = [entry for report in self.received["/diagnostics"][-1:] for entry in report.status]
            return next((entry for entry in latest if entry.name == name and message in entry.message), None)

        return wait_until(find_entry)

    def call(self, service, success=True):
        from std_srvs.srv import Trigger

        client = self.node.create_client(Trigger, service)
        assert client.wait_for_service(20)
        future = client.call_async(Trigger.Request())
        wait_until(future.done)
        assert future.result().success == success, future.result().message
        return future.result().message


def get_message_class(type_name):
    package, _, name = type_name.split("/")
    return getattr(__import__(f"{package}.msg").msg, name)


@contextmanager
def start_ros_peer():
    robot.require_dependency(find_spec("rclpy"), "needs ROS 2's rclpy; .ci/ros.sh installs it and runs this")
    is_isolated = {name for _, name in socket.if_nameindex()} == {"lo"}
    robot.require_dependency(
        is_isolated, "DDS would reach other hosts; .ci/ros.sh runs this with loopback alone"
    )
    import rclpy
    from rclpy.executors import SingleThreadedExecutor

    context = rclpy.Context()
    rclpy.init(context=context)
    node, executor = rclpy.create_node("robot", context=context), SingleThreadedExecutor(context=context)
    executor.add_node(node)
    stop = threading.Event()

    def run_executor():
        while not stop.is_set():
            executor.spin_once(0.05)

    (thread := threading.Thread(target=run_executor)).start()
    peer = Peer(node)
    peer.listen("diagnostic_msgs/msg/DiagnosticArray", "/diagnostics")
    yield peer
    stop.set()
    thread.join()
    executor.shutdown()
    node.destroy_node()
    context.shutdown()
