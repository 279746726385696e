"""A ROS 2 node on the system's rclpy, which discovers the learned topics and takes their raw messages."""

import platform
import re
import threading
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from neophobe.errors import NeophobeError
from neophobe.live.clock import ConnectionClock
from neophobe.live.responses import SLOW, ResponsePolicy
from neophobe.live.routing import Route, TopicRouter
from neophobe.live.watcher import Watcher
from neophobe.recordings.reader import Stream
from neophobe.recordings.ros import MessageDecoder

try:
    import rclpy
    from rclpy.callback_groups import ReentrantCallbackGroup
    from rclpy.executors import SingleThreadedExecutor
    from rclpy.qos import QoSProfile, ReliabilityPolicy

    from neophobe.live.ros2_outputs import ControlServices, StatusPublisher
    from neophobe.live.ros2_responses import Responder, import_speed_limit_type
except ImportError as error:
    raise NeophobeError(
        f"ros2: needs ROS 2's Python packages, and Python {platform.python_version()} cannot "
        f"import {error.name or 'them'}. Source ROS's setup.bash and install neophobe for the Python "
        "that ROS uses, or watch through the Foxglove bridge with ws://HOST:8765."
    ) from error

POLL_INTERVAL_S = 0.004
GRAPH_INTERVAL_S = 0.25
DISCOVERY_DURATION_S = 2.0  # by then DDS has announced all topics that existed at startup
LARGE_QUEUE_DEPTH, SMALL_QUEUE_DEPTH = 10, 4000  # DDS history depth for large and for small messages
NOT_INSTALLED = "is not installed; source its workspace"
IDL_TO_MSG_TYPES = {"double": "float64", "float": "float32", "boolean": "bool", "octet": "byte"}


class _PolledCallbackGroup(ReentrantCallbackGroup):  # type: ignore[misc]
    """Hides a subscription from the executor, whose wait for each message costs far more than polling."""

    def can_execute(self, entity: Any) -> bool:
        return False


@dataclass
class _Subscription:
    route: Route
    is_reliable: bool
    ros_subscription: Any
    clock: ConnectionClock

    def drain(self) -> None:
        """Dispatch the pending messages: at most the queue's depth, so that no topic starves the others."""
        subscription = self.ros_subscription
        with subscription.handle:
            for _ in range(subscription.qos_profile.depth):
                result = subscription.handle.take_message(subscription.msg_type, True)
                if result is None or self.clock.has_backlog:
                    return
                message, info = result
                published_at = info["source_timestamp"] / 1e9  # 0 if the middleware does not provide it
                self.route.dispatch(self.clock.map_stamp(subscription.topic, published_at), message)


class Ros2Source:
    """Receives the model's topics, and publishes the status of `watcher`."""

    def __init__(self, node_name: str, watcher: Watcher, policy: ResponsePolicy | None = None) -> None:
        """`node_name` may include a namespace, or be empty for /neophobe."""
        if not re.fullmatch(r"/*([A-Za-z_]\w*(/[A-Za-z_]\w*)*)?", node_name, re.ASCII):
            raise NeophobeError(
                f"'{node_name}' is not a valid node name. Expected ros2: or, for example, ros2:/robot1/guard."
            )
        if policy and policy.has_response(SLOW):
            import_speed_limit_type()  # fails early if nav2_msgs is missing
        self._node_name = "/" + (node_name.strip("/") or "neophobe")
        self.name = f"ROS 2 as {self._node_name}"
        self._watcher, self._context, self._policy = watcher, watcher.context, policy
        self._callback_group = _PolledCallbackGroup()
        self._decoders: dict[tuple[str, str], MessageDecoder] = {}  # by topic and type
        self._subscriptions: dict[MessageDecoder, _Subscription] = {}
        self._poll_locks = {True: threading.Lock(), False: threading.Lock()}  # by `Route.has_large_messages`

    def run(self) -> None:
        ros_context = rclpy.Context()  # not the default context, for which rclpy installs signal handlers
        namespace, _, name = self._node_name.rpartition("/")
        try:
            rclpy.init(args=[], context=ros_context)
            node = rclpy.create_node(name, namespace=namespace, context=ros_context)
        except RuntimeError as error:
            raise NeophobeError(f"ROS 2 cannot start: {error}") from error
        responder = Responder(node, self._policy, self._context.bus) if self._policy else None
        publisher = StatusPublisher(node, self._watcher, responder)
        ControlServices(node, self._watcher)
        executor = SingleThreadedExecutor(context=ros_context)
        executor.add_node(node)
        try:
            with self._context.workers.run_threads(
                publisher.run_status_loop,
                publisher.run_heat_map_loop,
                partial(self._run_discovery_loop, node),
                *(partial(self._run_poll_loop, is_large) for is_large in self._poll_locks),
            ):
                while not self._watcher.stop_event.is_set():
                    executor.spin_once(timeout_sec=0.1)
        finally:
            executor.shutdown()
            node.destroy_node()
            ros_context.shutdown()

    def _run_discovery_loop(self, node: Any) -> None:
        router, start_time = TopicRouter(self._context), self._context.clock.get_time()
        while not self._watcher.stop_event.wait(GRAPH_INTERVAL_S):
            self._decoders = {
                (topic, type_name): self._decoders.get((topic, type_name))
                or self._create_decoder(topic, type_name)
                for topic, type_names in node.get_topic_names_and_types()
                for type_name in type_names[:1]  # a node can subscribe to a topic with only one type
                if not topic.startswith(f"{self._node_name}/") and node.count_publishers(topic)
            }
            is_complete = self._context.clock.get_time() - start_time > DISCOVERY_DURATION_S
            routes = {}
            for route in router.resolve_routes(self._decoders.values(), is_complete):
                if (reason := route.decoder.stream.reason).endswith(NOT_INSTALLED):
                    self._context.bus.warn_once(f"{route.topic} cannot be watched: {reason}.")
                else:
                    routes[route.decoder] = route
            self._update_subscriptions(node, routes)

    def _update_subscriptions(self, node: Any, routes: dict[MessageDecoder, Route]) -> None:
        # A best-effort subscription matches every publisher, but loses fragments of large images.
        reliability = {
            decoder: _has_only_reliable_publishers(node, decoder.stream.name) for decoder in routes
        }
        for decoder, subscription in list(self._subscriptions.items()):
            is_unchanged = (
                reliability.get(decoder) == subscription.is_reliable
                and routes[decoder].kind is subscription.route.kind
            )
            if is_unchanged and not subscription.clock.has_backlog:
                subscription.route = routes[decoder]
            else:  # a new subscription does not receive the old one's backlog
                with self._poll_locks[subscription.route.has_large_messages]:
                    node.destroy_subscription(self._subscriptions.pop(decoder).ros_subscription)
        for decoder in routes.keys() - self._subscriptions.keys():
            self._subscriptions[decoder] = self._subscribe(node, routes[decoder], reliability[decoder])

    def _subscribe(self, node: Any, route: Route, is_reliable: bool) -> _Subscription:
        qos = QoSProfile(
            depth=LARGE_QUEUE_DEPTH if route.has_large_messages else SMALL_QUEUE_DEPTH,
            reliability=ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT,
        )
        message_class = _import_message_class(route.decoder.stream.type)
        subscription = node.create_subscription(
            message_class, route.topic, lambda _: None, qos, callback_group=self._callback_group, raw=True
        )
        return _Subscription(
            route, is_reliable, subscription, self._context.create_connection_clock(route.topic)
        )

    def _run_poll_loop(self, is_large: bool) -> None:
        while not self._watcher.stop_event.wait(POLL_INTERVAL_S):
            with self._poll_locks[is_large]:
                for subscription in list(self._subscriptions.values()):
                    if subscription.route.has_large_messages == is_large:
                        subscription.drain()

    def _create_decoder(self, topic: str, type_name: str) -> MessageDecoder:
        try:
            return MessageDecoder(
                topic, type_name, build_definition(type_name), warn=self._context.bus.warn_once
            )
        except (ImportError, AttributeError, LookupError, ValueError):  # also for a non-ROS DDS type
            decoder = MessageDecoder(topic, type_name)
            decoder.stream = Stream(topic, "skipped", type_name, f"{type_name} {NOT_INSTALLED}")
            return decoder


def _has_only_reliable_publishers(node: Any, topic: str) -> bool:
    publishers = node.get_publishers_info_by_topic(topic)
    return all(publisher.qos_profile.reliability == ReliabilityPolicy.RELIABLE for publisher in publishers)


def _import_message_class(type_name: str) -> Any:
    *package, name = type_name.split("/")
    return getattr(import_module(".".join(package) if len(package) > 1 else f"{package[0]}.msg"), name)


def build_definition(type_name: str) -> str:
    """Return the `.msg` text of an installed type and its dependencies, which differ between ROS releases."""
    type_names = [type_name]  # grows as dependencies are found
    sections: list[str] = []
    for current_type in type_names:
        lines = [f"MSG: {current_type}"] if sections else []
        for field_name, idl_type in _import_message_class(current_type).get_fields_and_field_types().items():
            # Such as "double[9]", "string<8>" and "sequence<geometry_msgs/Point, 4>".
            base_type = re.findall(r"[\w/]+", idl_type.removeprefix("sequence<"))[0]
            size = "[]" if idl_type.startswith("sequence<") else "".join(re.findall(r"\[\d+\]", idl_type))
            lines.append(f"{IDL_TO_MSG_TYPES.get(base_type, base_type)}{size} {field_name}")
            if "/" in base_type and base_type not in type_names:
                type_names.append(base_type)
        sections.append("\n".join(lines))
    return f"\n{'=' * 80}\n".join(sections) + "\n"
