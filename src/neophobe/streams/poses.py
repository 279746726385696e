"""The robot's absolute time and pose, which annotate events."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone

from neophobe.data import Samples

_UNIX_TIME_RANGE = (946_684_800, 7_258_118_400)  # 2000 to 2200; other clocks start at boot or at 0
_POSE_CHANNEL = re.compile(
    r"(position/[xyz]|orientation/[xyzw]|/(latitude|longitude|altitude|lat|lon|alt))$|"
    r"^/?[^/]+/([xyz]|theta|heading|yaw)$"
)


@dataclass(frozen=True)
class StampedPose:
    clock: float | None = None  # ROS or Unix time, in seconds
    pose: Mapping[str, float] = field(default_factory=dict)  # by channel

    @property
    def utc(self) -> str | None:
        """`clock` in ISO 8601, or None if it is not a Unix time."""
        if self.clock is None or not _UNIX_TIME_RANGE[0] < self.clock < _UNIX_TIME_RANGE[1]:
            return None
        return datetime.fromtimestamp(self.clock, timezone.utc).isoformat(timespec="milliseconds")


def get_pose(pose_samples: Iterable[Samples], time: float) -> dict[str, float]:
    """Return the latest value of each pose channel at `time`. Each stream's samples must be in time order."""
    latest_rows = {}
    for samples in pose_samples:
        if row_count := int(samples.times.searchsorted(time, side="right")):
            latest_rows[samples.channels] = samples.values[row_count - 1]
    return {
        channel: value
        for channels, row in latest_rows.items()
        for channel, value in zip(channels, row.tolist(), strict=True)
        if math.isfinite(value) and _POSE_CHANNEL.search(channel)
    }
