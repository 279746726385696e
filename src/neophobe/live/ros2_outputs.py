"""The topics, diagnostics and services of the ROS 2 node."""

import re
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.time import Time
from sensor_msgs.msg import Image
from std_msgs.msg import Bool, Float32, String
from std_srvs.srv import Trigger

from neophobe.alarms.events import Event
from neophobe.detectors.protocol import Scores
from neophobe.engine.monitor import Verdict
from neophobe.errors import NeophobeError
from neophobe.health.monitor import HEALTH
from neophobe.live.ros2_responses import Responder
from neophobe.live.watcher import Watcher
from neophobe.results.heat_map import draw_heat_overlay

STATUS_INTERVAL_S, DIAGNOSTICS_INTERVAL_S, HEAT_MAP_INTERVAL_S = 0.05, 1.0, 0.1
MAX_FLOAT32 = 3e38


class StatusPublisher:
    def __init__(self, node: Any, watcher: Watcher, responder: Responder | None) -> None:
        self._node, self._watcher, self._responder = node, watcher, responder
        self._status_publishers: dict[str, Any] = {}  # by topic
        self._event_publisher = node.create_publisher(String, "~/events", 100)
        self._diagnostics_publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._heat_map_publishers = {}  # by stream
        for stream in watcher.schema.frame_streams:
            suffix = "" if watcher.schema.primary_streams == [stream] else _to_topic_suffix(stream)
            self._heat_map_publishers[stream] = node.create_publisher(Image, f"~/heat_map{suffix}", 1)
        self._pending_scores: dict[str, Scores] = {}  # by stream
        self._pending_lines: deque[str] = deque()
        watcher.observers.append(self._store_scores)
        watcher.bus.listeners.append(lambda event: self._pending_lines.append(event.to_line()))

    def run_status_loop(self) -> None:
        """Publish until the watch stops or publishing fails. Then stop the robot and turn every alarm on."""
        try:
            self._publish_until_stopped()
        finally:
            if self._responder:
                self._responder.stop_robot()
            for topic in self._status_publishers:
                if topic.startswith("~/alarm"):
                    self._publish_value(Bool, topic, True)
            time.sleep(2 * STATUS_INTERVAL_S)  # lets DDS deliver those messages

    def _publish_until_stopped(self) -> None:
        """Uses the monotonic clock, which continues when ROS time stops or jumps."""
        due_at, diagnosed_at, diagnosed_state = time.monotonic(), 0.0, None
        while not self._watcher.stop_event.wait(due_at - time.monotonic()):
            now, status = time.monotonic(), self._watcher.get_status()
            due_at = max(due_at + STATUS_INTERVAL_S, now)
            if self._responder:
                self._responder.publish(status)
            self._publish_status(status)
            state = status.state, status.alarms
            if now - diagnosed_at >= DIAGNOSTICS_INTERVAL_S or state != diagnosed_state:
                diagnosed_at, diagnosed_state = now, state
                self._publish_diagnostics(status)

    def run_heat_map_loop(self) -> None:
        while not self._watcher.stop_event.wait(HEAT_MAP_INTERVAL_S):
            for stream, publisher in self._heat_map_publishers.items():
                scores = self._pending_scores.pop(stream, None)
                if scores and publisher.get_subscription_count():
                    publisher.publish(self._create_heat_map_message(scores))

    def _create_heat_map_message(self, scores: Scores) -> Any:
        rgb = scores.frames[-1].rgb
        if len(scores.heat):
            rgb = draw_heat_overlay(rgb, scores.heat[-1])
        height, width, _ = rgb.shape
        message = Image(height=height, width=width, encoding="rgb8", step=3 * width)
        age_ns = round((self._watcher.clock.get_time() - scores.times[-1]) * 1e9)
        stamp_ns = max(self._node.get_clock().now().nanoseconds - age_ns, 0)
        message.header.stamp = Time(nanoseconds=stamp_ns).to_msg()
        message.data = array("B", rgb.tobytes())  # rclpy validates any other type byte by byte
        return message

    def _store_scores(self, verdict: Verdict) -> None:
        for rows in verdict.rows:
            if rows.role and rows.role.consumes_frames and not rows.role.tells_places:
                self._pending_scores[rows.stream] = rows.scores

    def _publish_status(self, status: Verdict) -> None:
        self._publish_value(Bool, "~/alarm", status.alarm)
        self._publish_value(Bool, "~/paused", status.paused)
        for detector, is_on in status.alarms.items():
            self._publish_value(Bool, f"~/alarm/{detector}", is_on)
        for detector, score in status.scores.items():
            if detector != HEALTH:
                self._publish_value(Float32, f"~/score/{detector}", min(score, MAX_FLOAT32))
        for role in {calibrated.detector.role for calibrated in self._watcher.monitor.model.detectors}:
            if role.tells_places and role.name in status.scores:
                is_known = status.scores[role.name] < 1
                self._publish_value(String, "~/place", status.details[role.name] if is_known else "")
        while self._pending_lines:
            self._event_publisher.publish(String(data=self._pending_lines.popleft()))

    def _publish_value(self, message_class: Any, topic: str, value: object) -> None:
        """Create the publisher on first use, since a reloaded model may have other detectors."""
        if topic not in self._status_publishers:
            self._status_publishers[topic] = self._node.create_publisher(message_class, topic, 1)
        self._status_publishers[topic].publish(message_class(data=value))

    def _publish_diagnostics(self, status: Verdict) -> None:
        counts = {
            f"{name} {key}": value
            for name, queue in self._watcher.inputs.queues.items()
            for key, value in {
                **asdict(queue.counts),
                "delay_ms": round(1000 * queue.latency.latest_s),
            }.items()
        }
        entries = [
            self._create_entry("state", status.state, status.alarm, status.state != "normal", **counts)
        ]
        for detector, is_on in status.alarms.items():
            explanation, score = status.explain(detector), status.scores.get(detector)
            text = explanation or ("paused" if status.paused else "waiting for data" if is_on else "normal")
            values = {} if score is None else {"score": f"{score:.3f}", "detail": status.details[detector]}
            entries.append(
                self._create_entry(detector, text, is_on, status.paused or bool(explanation), **values)
            )
        for component, error in list(self._watcher.component_errors.items()):
            entries.append(self._create_entry(component, error or "normal", False, bool(error)))
        if responder := self._responder:
            if error := responder.check_subscribers():
                self._watcher.bus.warn_once(error)
            text = error or responder.description or "none"
            entries.append(self._create_entry("response", text, bool(error), bool(responder.description)))
        message = DiagnosticArray(status=entries)
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._diagnostics_publisher.publish(message)

    def _create_entry(
        self, name: str, text: str, is_error: bool, is_warning: bool, /, **values: object
    ) -> Any:
        node_name = f"{self._node.get_namespace()}/{self._node.get_name()}".lstrip("/")
        level = DiagnosticStatus.WARN if is_warning else DiagnosticStatus.OK
        return DiagnosticStatus(
            level=DiagnosticStatus.ERROR if is_error else level,
            name=f"{node_name}: {name}",
            message=text,
            hardware_id=node_name,
            values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
        )


class ControlServices:
    """The node's `Trigger` services."""

    def __init__(self, node: Any, watcher: Watcher) -> None:
        self._watcher = watcher
        self._episode_events: dict[tuple[str, str], Event] = {}  # the latest, by detector and stream
        monitor = watcher.monitor
        for method in (
            monitor.pause,
            monitor.resume,
            monitor.acknowledge,
            self.start_episode,
            self.end_episode,
        ):
            node.create_service(Trigger, f"~/{method.__name__}", partial(self._handle_request, method))
        watcher.bus.listeners.append(self._record_event)

    def start_episode(self) -> None:
        if self._watcher.get_status().paused:
            raise NeophobeError("The watch is paused, so it cannot score an episode.")
        self._watcher.monitor.start_episode()
        self._episode_events = {}

    def end_episode(self) -> str:
        """Return the verdict of all detectors on the episode, in the terms of `check`."""
        verdict = self._watcher.monitor.end_episode()
        if not verdict.rows:
            raise NeophobeError("There is no verdict: no episode was running, or it had no data.")
        for event in verdict.active:
            self._record_event(event)
        if explanations := [event.explanation.text for event in list(self._episode_events.values())]:
            return f"events: {'; '.join(explanations)}"
        return "normal" if verdict.ready else "incomplete"

    def _record_event(self, event: Event) -> None:
        self._episode_events[event.detector, event.stream] = event

    def _handle_request(self, method: Callable[[], object], request: Any, response: Any) -> Any:
        try:
            result = method()
            response.success = True
            response.message = result if isinstance(result, str) else self._watcher.get_status().state
        except NeophobeError as error:
            response.success, response.message = False, str(error)
        self._watcher.bus.log(f"Service {method.__name__} replied: {response.message}", not response.success)
        return response


def _to_topic_suffix(stream: str) -> str:
    """Convert any stream name to valid ROS topic tokens, each with a leading slash."""
    tokens = re.findall(r"[A-Za-z0-9]+(?:_[A-Za-z0-9]+)*", stream) or ["camera"]
    return "".join(f"/_{token}" if token[0].isdigit() else f"/{token}" for token in tokens)
