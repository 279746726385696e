"""Detects slow wear as a rise in each robot's daily levels."""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median, median_low

from neophobe.detectors.protocol import SIGNALS
from neophobe.results.levels import Levels
from neophobe.survey.exclusions import split_name_words

MIN_GROWTH, MIN_RISE = 1.25, 0.02  # of the late level over the early level, as a ratio and a difference
LEVEL_OFFSET = 0.01  # keeps ratios finite
MIN_TREND_DAYS = 3
MIN_GROWTH_TO_NOISE = 4.0
MIN_MONOTONIC_DAYS = 5  # five days increase monotonically by chance with probability 1/120
MIN_PRIMARY_FRACTION = 2 / 3  # of a robot's largest channel rise, which may be the cause of smaller rises

_QUANTITY = re.compile(
    r"d*qd*|pos(itions?)?|angles?|vel(ocity|ocities)?|speeds?|acc(el|elerations?)?|efforts?|torques?|tau|"
    r"moments?|cur(r|rents?)?|volt(s|ages?)?|temp(eratures?)?|"
    r"actual|target|desired|reference|measured|feedback|error|command(ed)?|cmd"
)


@dataclass(frozen=True)
class Trend:
    robot: str
    name: str  # a channel, or a detector and its stream
    days: Sequence[date]
    levels: Sequence[float]  # the median of each day's recordings
    is_channel: bool = True
    joint: str = ""
    is_secondary: bool = False  # significant, but another channel rose far more
    baseline_step: float = 0.0  # the median `mean_step` of the robot's other channels

    @cached_property
    def _steps(self) -> list[float]:
        """The log ratios of consecutive days."""
        return [math.log(_compute_growth(*pair)) for pair in pairwise(self.levels)]

    @property
    def mean_step(self) -> float:
        return fmean(map(abs, self._steps or [0.0]))

    @cached_property
    def _early_and_late(self) -> tuple[float, float]:
        """The medians of the first and last third. The lower median ignores a single high day."""
        third = max(len(self.levels) // 3, 2) if len(self.levels) >= MIN_TREND_DAYS else 1
        early = self.levels[: max(min(third, len(self.levels) - third), 1)]
        return median(early), median_low(self.levels[-third:])

    @property
    def rise(self) -> float:
        early, late = self._early_and_late
        return late - early

    @property
    def growth(self) -> float:
        return _compute_growth(*self._early_and_late)

    @cached_property
    def is_significant(self) -> bool:
        """Whether the growth exceeds the noise. Speed and load move all channels, in both directions."""
        if len(self.days) < MIN_TREND_DAYS or not self._is_high(self._early_and_late[1]):
            return False
        if len(self.days) >= MIN_MONOTONIC_DAYS and min(self._steps) > 0:
            return True
        mean_decrease = fmean(max(-step, 0.0) for step in self._steps)
        return math.log(self.growth) >= MIN_GROWTH_TO_NOISE * (self.baseline_step + mean_decrease)

    @property
    def is_rising(self) -> bool:
        return self.is_significant and not self.is_secondary

    @property
    def is_last_day_high(self) -> bool:
        return not self.is_significant and self._is_high(self.levels[-1])

    def _is_high(self, level: float) -> bool:
        early = self._early_and_late[0]
        return _compute_growth(early, level) >= MIN_GROWTH and level - early >= MIN_RISE


def _compute_growth(early: float, late: float) -> float:
    return (late + LEVEL_OFFSET) / (early + LEVEL_OFFSET)


@dataclass(frozen=True)
class RobotTrends:
    name: str
    trends: Sequence[Trend]  # in the order of `compute_trends`

    @cached_property
    def days(self) -> list[date]:
        return sorted({day for trend in self.trends for day in trend.days})

    @property
    def has_enough_days(self) -> bool:
        return any(len(trend.days) >= MIN_TREND_DAYS for trend in self.trends)

    @property
    def rising_trends(self) -> list[Trend]:
        return [trend for trend in self.trends if trend.is_rising]

    @property
    def last_day_high_trends(self) -> list[Trend]:
        return [trend for trend in self.trends if trend.is_last_day_high]

    def group_by_joint(self) -> Mapping[str, Sequence[Trend]]:
        """Group the trends of two or more days, largest rise first. The key "" means no joint."""
        groups: dict[str, list[Trend]] = {}
        for trend in sorted(self.trends, key=lambda t: not (t.is_significant or t.is_last_day_high)):
            if len(trend.days) > 1:
                groups.setdefault(trend.joint, []).append(trend)
        return groups


def compute_trends(recordings: Iterable[tuple[str, date, Levels]]) -> list[Trend]:
    """Return the trends of (robot, day, levels) triples: the rising ones first, by descending rise."""
    series: dict[tuple[str, str, bool], dict[date, list[float]]] = defaultdict(lambda: defaultdict(list))
    for robot, day, levels in recordings:
        for name, level in levels.channels.items():
            series[robot, name, True][day].append(level)
        for entry in levels.detectors:
            # Channel levels are more specific than the signal detector's mean.
            if entry.mean is not None and not (levels.channels and entry.stream == SIGNALS):
                series[robot, f"{entry.detector} score on {entry.stream}", False][day].append(entry.mean)
    joints = infer_joints({name for _, name, is_channel in series if is_channel})
    trends = []
    for (robot, name, is_channel), by_day in series.items():
        days = sorted(by_day)
        medians = [median(by_day[day]) for day in days]
        trends.append(Trend(robot, name, days, medians, is_channel, joints.get(name, "")))
    trends = [trend for robot in group_by_robot(trends) for trend in _compare_channels(robot.trends)]
    return sorted(trends, key=lambda t: (not t.is_rising, not t.is_significant, -t.rise, t.robot, t.name))


def _compare_channels(trends: Sequence[Trend]) -> list[Trend]:
    """Return one robot's `trends` with `baseline_step` and `is_secondary` set for its channels."""
    steps = sorted(trend.mean_step for trend in trends if trend.is_channel and len(trend.days) > 1)

    def add_baseline(trend: Trend) -> Trend:
        index = bisect_left(steps, trend.mean_step)
        return replace(trend, baseline_step=median([*steps[:index], *steps[index + 1 :]] or [0.0]))

    channels = [add_baseline(trend) for trend in trends if trend.is_channel]
    min_rise = MIN_PRIMARY_FRACTION * max((t.rise for t in channels if t.is_significant), default=0.0)
    channels = [replace(t, is_secondary=t.is_significant and t.rise < min_rise) for t in channels]
    return [*channels, *(trend for trend in trends if not trend.is_channel)]


def group_by_robot(trends: Iterable[Trend]) -> list[RobotTrends]:
    groups: dict[str, list[Trend]] = {}
    for trend in trends:
        groups.setdefault(trend.robot, []).append(trend)
    return [RobotTrends(name, group) for name, group in groups.items()]


def infer_joints(channels: Iterable[str]) -> dict[str, str]:
    """Map channels that differ only in their quantity to a joint: `q_2` and `current_2` to "joint 2"."""
    joints = {channel: _strip_quantity(channel) for channel in channels}
    channel_counts = Counter(joints.values())
    return {channel: joint for channel, joint in joints.items() if joint and channel_counts[joint] > 1}


def _strip_quantity(channel: str) -> str:
    parts = []
    for part in channel.split("/"):
        words = split_name_words(part).split()
        remaining = [word for word in words if not _QUANTITY.fullmatch(word)]
        if remaining == words:
            parts.append(part)
        elif remaining:
            parts.append(" ".join(remaining))
    name = "/".join(parts)
    if re.search(r"\b[xyzw]$", name):  # an axis of a pose or force, not a joint
        return ""
    return re.sub(r"^(joints? )?(?=\d+$)", "joint ", name)
