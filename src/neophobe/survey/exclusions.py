"""The rules that exclude a stream or a channel from training unless `--stream` names it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from neophobe.recordings import Stream
from neophobe.streams.schema import TABLE_STREAM
from neophobe.survey.statistics import ChannelSurvey

CLOCK_REASON = "a timestamp or clock"
COUNTER_REASON = "a counter or identifier"

_INFRASTRUCTURE_TOPICS = re.compile(
    r"(^|/)(tf|tf_static|rosout|rosout_agg|clock|statistics|diagnostics\w*|parameter_\w+|camera_info|"
    r"metadata|events/\w+|transition_event|bond|_action/status|neophobe/.+)$"
)
_INFRASTRUCTURE_TYPES = re.compile(
    r"(tf|tf2_msgs|rosgraph_msgs|rcl_interfaces|rosbag2_interfaces|diagnostic_msgs|\w*statistics_msgs|"
    r"dynamic_reconfigure|actionlib_msgs|action_msgs|lifecycle_msgs|visualization_msgs|bond)/|"
    r".*/(CameraInfo|TimeReference)$|foxglove.*[/.](FrameTransforms?|Log|CameraCalibration|Event)$"
)
# A flight log has about 100 topics, mostly the autopilot's internal state. These measure motion and effort.
_FLIGHT_CHANNELS = re.compile(
    r"(sensor_combined/(gyro_rad|accelerometer_m_s2)|vehicle_(angular_velocity|acceleration)/xyz|"
    r"actuator_(outputs(\.\d)?/output|motors/control|servos/control|controls_\d/control)|"
    r"vehicle_rates_setpoint/(roll|pitch|yaw|thrust\w*)|vehicle_attitude/(roll|pitch|yaw)speed|"
    r"vehicle_attitude_setpoint/(roll|pitch)_body|vehicle_local_position/vz|battery_status/current_a|"
    r"airspeed/indicated_airspeed_m_s|esc_status/esc/\d+/esc_(rpm|current)|"
    r"vehicle_imu_status/(accel|gyro)_vibration_metric)(/\d+)?$"
)

# The patterns below match the output of `split_name_words`.
_LABEL = re.compile(
    r"(is |has )?(labels?|anomal(y|ies|ous)|faults?|faulty|failure|outlier|class|target|category|attack|"
    r"changepoint|ground truth|normal|abnormal|collision)( (label|type|class|flag|id|code))?"
)
_COVARIANCE = re.compile(r"\b(cov|covariances?|variances?)\b|\b(ep[hv]|ev[hv]|[ghpvt]dop|fom)$")
_TIMESTAMP = re.compile(r"\b(stamp|timestamp|datetime|utc|epoch)\b|^(date|n?secs?|nanosec)$")
_TIME = re.compile(r"\b(time|uptime|elapsed)\b|^(t|ts|millis|micros)$")
_COUNTER = re.compile(
    r"\b(id|seq|sequence|counter|index|idx|uuid|checksum|crc)( \d+| number| num| level \d+)?$|^unnamed \d+$|"
    r"^(frame|row|sample|step|run|trial|episode|cycle)( (no|nr|num|number|count))?$"
)
_BODY_PART = re.compile(
    r"\b(joints?|tool|tcp|ee|eef|effector|endpoint|flange|gripper|hand|finger|wrist|elbow|shoulder|arm|link|"
    r"cartesian|hip|knee|ankle|foot|leg|waist|torso|neck|head|gimbal|turret|motor|servo)\b"
)
_ANGLE = re.compile(r"\b(j|q|pos|position|angle|encoder|enc|ticks?|theta|axis)\b")


def split_name_words(name: str) -> str:
    """Return the lowercase words of `name`: "imu angular velocity x" for "/imu/angularVelocity/x"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def find_stream_exclusion(stream: Stream) -> str | None:
    """Return the reason to exclude `stream` by its name or type, or None."""
    if _INFRASTRUCTURE_TOPICS.search(stream.name) or _INFRASTRUCTURE_TYPES.match(stream.type):
        return "bookkeeping, not a measurement"
    if stream.type.endswith("LaserScan") and not stream.has_frames:
        return "depends on the robot's surroundings"
    return None


def find_channel_exclusion(stream: Stream, channel: str, surveys: Sequence[ChannelSurvey]) -> str | None:
    """Return the reason why `channel` is not a measurement, or None. `surveys` has one item per recording."""
    if stream.type == "ULog":
        return None if _FLIGHT_CHANNELS.match(channel) else "not a motion or effort channel of the flight log"
    words = split_name_words(channel)
    field = split_name_words(channel.removeprefix(f"{stream.name}/"))
    if re.fullmatch(r"data( \d+)?", field):  # in std_msgs, only the topic names the quantity
        field = split_name_words(stream.name.rpartition("/")[2])
    if re.search(r"[/.]JointStates?$", stream.type):  # a joint can have any name, such as "index"
        return None
    # A long-format table prefixes each column with its source.
    column = split_name_words(channel.rpartition("/")[2]) if stream.name == TABLE_STREAM else field
    is_integer = all(survey.is_integer for survey in surveys)
    if _LABEL.fullmatch(field) or (is_integer and _LABEL.fullmatch(column)):
        return "a label"
    if _COVARIANCE.search(field):
        return "a covariance or accuracy"
    # A duration, such as a time of flight, decreases about as often as it increases.
    decrease_count = sum(survey.decrease_count for survey in surveys)
    is_increasing = 4 * decrease_count <= sum(survey.increase_count for survey in surveys)
    if _TIMESTAMP.search(field) or (is_increasing and _TIME.search(field)):
        return CLOCK_REASON
    if is_integer and any(map(_COUNTER.search, (field, column))):  # a float "motor_id" is a d-axis current
        return COUNTER_REASON
    return _detect_counter(words, surveys)


def _detect_counter(words: str, surveys: Sequence[ChannelSurvey]) -> str | None:
    """Return the reason if the values are those of a counter or clock. A joint can be monotonic too."""
    if _ANGLE.search(words) or _BODY_PART.search(words):
        return None
    step_count = sum(survey.count - 1 for survey in surveys)
    if step_count >= 10 and sum(survey.unit_step_count for survey in surveys) >= 0.9 * step_count:
        return COUNTER_REASON
    if (
        any(survey.decrease_count for survey in surveys)
        or sum(survey.increase_count for survey in surveys) < 3
    ):
        return None
    return CLOCK_REASON if all(map(_is_clock, surveys)) else None


def _is_clock(survey: ChannelSurvey) -> bool:
    """Return whether the value advances within 1% of the elapsed time, in s, ms, us or ns."""
    seconds, change = survey.last[0] - survey.first[0], survey.last[1] - survey.first[1]
    return any(abs(change - seconds * unit) < 0.01 * seconds * unit for unit in (1, 1e3, 1e6, 1e9))
