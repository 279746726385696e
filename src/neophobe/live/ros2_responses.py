"""Stops the robot through twist_mux, and slows it through Nav2."""

import time
from typing import Any

from geometry_msgs.msg import Twist, TwistStamped
from std_msgs.msg import Bool

from neophobe.engine.monitor import Verdict
from neophobe.errors import NeophobeError
from neophobe.live.context import EventBus
from neophobe.live.responses import SLOW, STOP, ExternalLimitStore, ResponsePolicy, Slowdown, SpeedLimit

LOCK_TOPIC, BRAKE_TOPIC = "~/stop", "~/brake"
SPEED_LIMIT_TOPIC = "speed_limit"  # Nav2's default
LIMIT_FRAME_ID = "neophobe"  # marks this node's speed limits; Nav2 ignores the field
VELOCITY_TYPES = {"geometry_msgs/msg/Twist", "geometry_msgs/msg/TwistStamped"}
RESTORE_REPEAT_COUNT = 20  # a subscriber that has just matched may miss the first messages
SUBSCRIBER_TIMEOUT_S = 5.0  # for discovery of the robot's nodes


def import_speed_limit_type() -> Any:
    try:
        from nav2_msgs.msg import SpeedLimit as SpeedLimitMessage
    except ImportError as error:
        raise NeophobeError(
            "--respond slow needs nav2_msgs. Install ros-$ROS_DISTRO-nav2-msgs, or respond with stop."
        ) from error
    return SpeedLimitMessage


def _get_node_key(endpoint_info: Any) -> tuple[str, str]:
    return endpoint_info.node_namespace, endpoint_info.node_name


class Responder:
    """Applies a `ResponsePolicy`. Call `publish` periodically, or the lock's timeout stops the robot."""

    def __init__(self, node: Any, policy: ResponsePolicy, bus: EventBus) -> None:
        self.description = ""  # of the current response, for diagnostics
        self._node, self._policy = node, policy
        self._lock_publisher = node.create_publisher(Bool, LOCK_TOPIC, 1)
        self._brake_publisher: Any = None
        self._limiter = _SpeedLimiter(node, policy.slowdown, bus) if policy.has_response(SLOW) else None
        self._started_at = time.monotonic()

    def publish(self, status: Verdict) -> None:
        stop_triggers = self._policy.list_triggers(STOP, status.alarms, status.paused)
        slow_triggers = self._policy.list_triggers(SLOW, status.alarms, status.paused)
        self._publish_commands(bool(stop_triggers), bool(slow_triggers))
        if stop_triggers:
            self.description = f"stop for {', '.join(stop_triggers)}"
        elif slow_triggers and self._limiter:
            self.description = f"slow to {self._limiter.limit} for {', '.join(slow_triggers)}"
        else:
            self.description = ""

    def stop_robot(self) -> None:
        """Apply every response, because the watch is ending."""
        self._publish_commands(should_stop=True, should_slow=True)

    def check_subscribers(self) -> str:
        """Return an error message if a response cannot reach the robot, and otherwise "".

        A subscriber counts only if its node publishes velocities, as twist_mux and Nav2's controller server
        do and a bag recorder does not.
        """
        if time.monotonic() - self._started_at < SUBSCRIBER_TIMEOUT_S:
            return ""
        velocity_nodes = {
            _get_node_key(info)
            for topic, type_names in self._node.get_topic_names_and_types()
            if VELOCITY_TYPES.intersection(type_names)
            for info in self._node.get_publishers_info_by_topic(topic)
        }
        missing_topics = [
            self._node.resolve_topic_name(topic)
            for response, topic in ((STOP, LOCK_TOPIC), (STOP, BRAKE_TOPIC), (SLOW, SPEED_LIMIT_TOPIC))
            if self._policy.has_response(response)
            and velocity_nodes.isdisjoint(map(_get_node_key, self._list_subscribers(topic)))
        ]
        if not missing_topics:
            return ""
        return (
            f"No node that publishes velocities subscribes to {' or '.join(missing_topics)}, "
            "so the robot cannot respond."
        )

    def _list_subscribers(self, topic: str) -> list[Any]:
        this_node = self._node.get_namespace(), self._node.get_name()
        endpoints = self._node.get_subscriptions_info_by_topic(topic)
        return [info for info in endpoints if _get_node_key(info) != this_node]

    def _publish_commands(self, should_stop: bool, should_slow: bool) -> None:
        self._lock_publisher.publish(Bool(data=should_stop))
        if self._brake_publisher is None and (subscribers := self._list_subscribers(BRAKE_TOPIC)):
            is_stamped = subscribers[0].topic_type.endswith("Stamped")  # set by twist_mux's `use_stamped`
            message_class = TwistStamped if is_stamped else Twist
            self._brake_publisher = self._node.create_publisher(message_class, BRAKE_TOPIC, 1)
        # The lock only blocks commands, and the base keeps the last one.
        if should_stop and self._brake_publisher:
            zero_velocity = self._brake_publisher.msg_type()
            if isinstance(zero_velocity, TwistStamped):
                zero_velocity.header.stamp = self._node.get_clock().now().to_msg()
            self._brake_publisher.publish(zero_velocity)
        if self._limiter:
            self._limiter.publish(should_slow)


class _SpeedLimiter:
    """Nav2 obeys the latest limit from any node, so this tracks and restores other nodes' limits."""

    def __init__(self, node: Any, slowdown: Slowdown, bus: EventBus) -> None:
        self._node, self._slowdown = node, slowdown
        self._external = ExternalLimitStore(node.resolve_topic_name(SPEED_LIMIT_TOPIC), bus)
        self._subscriber_count = self._remaining_restores = 0
        self._publisher = node.create_publisher(import_speed_limit_type(), SPEED_LIMIT_TOPIC, 10)
        node.create_subscription(import_speed_limit_type(), SPEED_LIMIT_TOPIC, self._receive_limit, 10)

    @property
    def limit(self) -> SpeedLimit:
        return self._slowdown.compute_limit(self._external.limit)

    def publish(self, should_slow: bool) -> None:
        """Repeat the limit while `should_slow`, since a controller may clear it on a reset."""
        subscriber_count = self._publisher.get_subscription_count()
        if should_slow or subscriber_count > self._subscriber_count:  # it may have an earlier watch's limit
            self._remaining_restores = RESTORE_REPEAT_COUNT
        self._subscriber_count = subscriber_count
        if should_slow:
            self._send_limit(self.limit)
        elif self._remaining_restores:
            self._remaining_restores -= 1
            self._send_limit(self._external.limit)

    def _send_limit(self, limit: SpeedLimit) -> None:
        message = self._publisher.msg_type()
        message.header.frame_id, message.header.stamp = LIMIT_FRAME_ID, self._node.get_clock().now().to_msg()
        message.percentage, message.speed_limit = limit.percentage, limit.speed
        self._publisher.publish(message)

    def _receive_limit(self, message: Any) -> None:
        if message.header.frame_id != LIMIT_FRAME_ID:
            self._external.update(SpeedLimit(message.speed_limit, message.percentage))
