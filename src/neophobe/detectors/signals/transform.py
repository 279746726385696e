"""Maps each channel to one stationary, standardized column."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from neophobe.data import Array
from neophobe.detectors.signals.filters import Delay, MovingAverage
from neophobe.detectors.signals.rows import Rows
from neophobe.survey.exclusions import split_name_words

MAX_DEVIATIONS = 1e3  # columns are clipped to this, which preserves the precision of running sums
MAX_RESOLUTION = 0.01  # of a channel's level. A larger step, such as a flag's, is a change of state
DRIFT_RESOLUTION = 0.33  # of a bounded channel's increments, whose mean differs from day to day
INCREMENT_SPAN, MAX_INCREMENT_STEP = 4, 12.5  # periods. The increment across a longer gap is missing
VARIOGRAM_LAG_S = 10.0  # or a quarter of a shorter run
MAX_SLOW_VARIOGRAM = 0.1  # of a channel's variance
MIN_DRIFT = 0.005  # standard deviations in a run
# A level is normal up to the largest of these margins beyond its learned range.
RANGE_MARGIN, LEVEL_MARGIN, TEMPERATURE_MARGIN = 0.5, 0.15, 20.0

# Short runs may not show that a channel is non-stationary. These match the words of its name.
TEMPERATURE_NAME = re.compile(r"\b(temp|temperatures?|thermo\w*)\b")
_BATTERY_VOLTAGE_NAME = re.compile(r"\b(batt|battery)\b.*\bvolt\w*|\bvbatt?\b")
_HEADING = r"heading|course|compass|azimuth|(^|(odom|pose|imu|rpy|euler|attitude|orientation) )(yaw|theta)"
_UNIT = r"( (\d+|m|deg|rad|[xyz]|m?ah|wh|pct|data))*$"
_HEADING_NAME = re.compile(rf"\b({_HEADING})( angle)?{_UNIT}")
_UNBOUNDED_NAME = re.compile(
    r"^(?!.*\b(delta|diff|err|error|rate|speed|vel|velocity|twist|acc|accel\w*|gyro|steer\w*)\b).*\b("
    r"(odom\w*|gps|gnss|world|map|global|amcl|ned|enu|local|pose pose)\b.*\b(position|pos|translation|[xyz])|"
    r"^(pose )?(position )?[xy]|lat|lon|lng|latitude|longitude|altitude|easting|northing|odometer|mileage|"
    r"(wheel|caster)\b.*\b(position|pos|angle|encoder|ticks?)|mag|magnetic field|magnetometer|soc|discharged|"
    r"count|total|cycles|packets|"
    rf"state of charge|batt\w*\b.*\b(percent\w*|charge|capacity|remaining|level)|{_HEADING}){_UNIT}"
)
_ANGLE_NAME = re.compile(
    r"\b(yaw|pitch|roll|head\w*|course|compass|bearing|azimuth|angle|theta|phi|psi|rad|deg\w*|euler|rpy|r[xyz]|"
    r"orientation|attitude|rotation|pos|position|q|joint)\b"
)
_COMPONENT_SUFFIX = re.compile(r"([wxyzWXYZ]|[0-4]\]?)$")

# For a unit quaternion q = (w, x, y, z), q' T[i] q is half of the vertical axis in the body frame (its z, y
# and -x), which depends neither on the heading nor on the sign of q. q' T[3] p is half the heading change
# from p to q. Each T[i] is a signed permutation, halved.
_QUATERNION_FORMS = 0.5 * np.array(
    [
        [[1, 0, 0, 0], [0, -1, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1]],
        [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]],
        [[0, 0, 1, 0], [0, 0, 0, -1], [1, 0, 0, 0], [0, -1, 0, 0]],
        [[0, 0, 0, -1], [0, 0, -1, 0], [0, 1, 0, 0], [1, 0, 0, 0]],
    ]
)


@dataclass(frozen=True, eq=False)
class Transform:
    """A stationary channel's column is its level. A non-stationary channel's column is its increment.

    Arrays are (channels,) unless noted.
    """

    turns: Array  # the period of an angle that wraps, or 0
    quaternions: Array  # (quaternions, 4) the channel indices of w, x, y and z
    levels: Array  # the median, which is the origin of the bounds and of a stationary column
    is_differenced: Array
    bounds: Array  # (2, channels) outside them, the column of a non-stationary channel is its level
    scales: Array
    resolutions: Array  # the quantization step, in units of `scales`

    @classmethod
    def fit(cls, names: Sequence[str], runs: Sequence[Rows], period_s: float) -> Transform:
        words, values = list(map(split_name_words, names)), np.concatenate([run.values for run in runs])
        turns, quaternions = find_periodic_channels(names, values)
        levels = np.array([_compute_level(*pair) for pair in zip(values.T, turns, strict=True)])
        offsets = [_wrap(run.values - levels, turns) for run in runs]
        low, high, scales, steps = np.transpose([_measure_spread(c) for c in np.concatenate(offsets).T])
        resolutions = np.minimum(steps, MAX_RESOLUTION * np.abs(levels))
        scales = np.where((scales > 0) | (resolutions > 0), np.maximum(scales, resolutions), 1e-6)

        is_temperature, is_voltage, is_unbounded = (
            np.array([bool(pattern.search(name)) for name in words])
            for pattern in (TEMPERATURE_NAME, _BATTERY_VOLTAGE_NAME, _UNBOUNDED_NAME)
        )
        is_drifting, is_monotonic = _classify_trends(runs, [offset / scales for offset in offsets])
        is_unbounded |= is_monotonic & ~is_temperature & ~is_voltage | (high - low > 0.9 * turns) & (
            turns > 0
        )
        is_differenced = is_drifting | is_temperature | is_voltage | is_unbounded
        margins = np.maximum(RANGE_MARGIN * (high - low), LEVEL_MARGIN * np.abs(levels))
        margins = np.maximum(margins, TEMPERATURE_MARGIN * is_temperature)
        is_differenced[quaternions], is_unbounded[quaternions] = [False, False, False, True], True
        levels[quaternions], scales[quaternions], resolutions[quaternions] = 0.0, 1.0, 1e-3
        bounds = np.where(
            is_unbounded | ~is_differenced, [[-np.inf], [np.inf]], [low - margins, high + margins]
        )

        # The scales of increments and of quaternions are measured on the output of a preliminary transform.
        draft = cls(turns, quaternions, levels, is_differenced, bounds, scales, resolutions)
        columns = np.concatenate([Standardizer(draft, period_s)(run.times, run.values)[0] for run in runs])
        scales = np.maximum(scales * [_measure_spread(c)[2] or 1e-3 for c in columns.T], resolutions)
        resolutions = np.maximum(resolutions / scales, DRIFT_RESOLUTION * (is_differenced & ~is_unbounded))
        return replace(draft, scales=scales, resolutions=resolutions)

    def compute_expected(self, values: Array, references: Array, columns: Array) -> Array:
        """Return the (n, channels) values that have the given `columns`, near the observed `values`."""
        expected = references + columns * self.scales
        for channels in self.quaternions:
            changes = expected[:, channels] - values[:, channels]
            gradients = np.einsum("ijk,nk->nij", _QUATERNION_FORMS, values[:, channels])
            expected[:, channels] = values[:, channels] + 2 * np.einsum("ni,nij->nj", changes, gradients)
        return expected


class Standardizer:
    """Applies a `Transform` to one contiguous segment."""

    def __init__(self, transform: Transform, period_s: float) -> None:
        self._transform, self._period_s = transform, period_s
        self._time_delay, self._value_delay = Delay(-np.inf), Delay(np.nan * transform.scales)
        self._average = MovingAverage([INCREMENT_SPAN] * 2, [0, 1], period_s, INCREMENT_SPAN * period_s)

    def __call__(self, times: Array, values: Array) -> tuple[Array, Array]:
        """Return the (n, channels) columns, and the values at which they would be zero."""
        transform, selected = self._transform, self._transform.is_differenced
        offsets = _wrap(values - transform.levels, transform.turns)
        if selected.any():
            previous = self._value_delay(values)
            increments = _wrap(values - previous, transform.turns)
            for channels in transform.quaternions:
                current, earlier = values[:, channels].clip(-2, 2), previous[:, channels].clip(-2, 2)
                offsets[:, channels] = np.einsum("nj,ijk,nk->ni", current, _QUATERNION_FORMS, current)
                turn = np.einsum("nj,jk,nk->n", current, _QUATERNION_FORMS[3], earlier)
                increments[:, channels[3]] = 2 * turn * np.sign((current * earlier).sum(axis=1))
            steps = ((times - self._time_delay(times)) / self._period_s)[:, None, None].clip(1e-3)
            limits = MAX_DEVIATIONS * transform.scales[selected]
            rates = increments[:, None, selected].clip(-limits, limits) / np.where(
                steps > MAX_INCREMENT_STEP, np.nan, steps
            )
            rates, coverage = self._average(
                times, np.hstack((np.nan_to_num(rates), ~np.isnan(rates)))
            ).swapaxes(0, 1)
            increments[:, selected] = np.where(coverage > 0.9, INCREMENT_SPAN * rates, np.nan)
            is_in_bounds = (offsets >= transform.bounds[0]) & (offsets <= transform.bounds[1])
            offsets = np.where(selected & is_in_bounds, increments, offsets)
        is_level = ~selected & (transform.turns == 0)
        is_level[transform.quaternions] = False
        references = np.where(is_level, transform.levels, values - offsets)  # exact for an extreme value
        return np.minimum(np.maximum(offsets / transform.scales, -MAX_DEVIATIONS), MAX_DEVIATIONS), references


def group_components(names: Sequence[str]) -> list[list[int]]:
    """Return the groups of channel indices whose names differ only in a final w, x, y, z or index."""
    groups = defaultdict(list)
    for index, name in sorted(enumerate(names), key=lambda pair: pair[1].lower()):
        groups[_COMPONENT_SUFFIX.sub("", name)].append(index)
    return [group for group in groups.values() if len(group) == 4]


def find_periodic_channels(names: Sequence[str], values: Array) -> tuple[Array, Array]:
    """Return `Transform.turns` and `Transform.quaternions` for the (n, channels) training `values`."""
    turns = np.array([_find_turn(*pair) for pair in zip(values.T, map(split_name_words, names), strict=True)])
    norms = {tuple(group): np.linalg.norm(values[:, group], axis=1) for group in group_components(names)}
    # Drivers send zeros until they have an orientation.
    groups = [
        group for group, norm in norms.items() if np.sum(abs(norm - 1) < 0.01) > 0.99 * np.sum(norm > 0)
    ]
    return turns, np.array(groups, int).reshape(-1, 4)


def _find_turn(values: Array, words: str) -> float:
    """Return 2 pi or 360 for an angle that wraps or could wrap, and otherwise 0.

    A 358 V bus that is switched off looks like a heading that passes north. So the name must be that of an
    angle, unless the values cover the circle.
    """
    values = values[~np.isnan(values)]
    jumps, extent = np.abs(np.diff(values)), np.abs(values).max(initial=0)
    for turn in (turn for turn in (2 * np.pi, 360.0) if extent <= 1.001 * turn):
        is_named, is_jump = _ANGLE_NAME.search(words), jumps > turn / 2
        covers_circle = len(np.unique(np.floor(12 * values / turn) % 12)) == 12
        wraps = is_jump.any() and np.median(jumps[is_jump]) > 0.8 * turn and np.ptp(values) <= 1.001 * turn
        if wraps and (is_named or covers_circle):
            return turn
        is_near_wrap = abs(_wrap(extent, turn / 2)) < 0.01 * extent and np.ptp(values) < turn / 2
        if _HEADING_NAME.search(words) or (is_named and is_near_wrap):
            return turn
    return 0.0


def _wrap(offsets: Array, turns: Array | float) -> Array:
    """Reduce `offsets` to within half a turn of zero, where `turns` is not 0."""
    return offsets - turns * np.rint(offsets / np.where(turns, turns, np.inf))


def _compute_level(values: Array, turn: float) -> float:
    """Return the median of `values`, or the circular mean of an angle."""
    values = values[~np.isnan(values)]
    if turn:
        return float(np.angle(np.exp(2j * np.pi * values / turn).sum()) * turn / (2 * np.pi))
    return float(np.median(values)) if len(values) else 0.0


def _measure_spread(values: Array) -> tuple[float, float, float, float]:
    """Return a robust minimum, maximum and standard deviation, and the smallest step between values.

    Each distinct value counts once, so that neither idle time nor a repeated error code sets the scale.
    """
    values = np.append(values[~np.isnan(values)], [0.0] * int(np.isnan(values).all()))
    distinct = np.unique(values.clip(*np.quantile(values, [0.002, 0.998], method="nearest")))
    low, high = np.quantile(distinct, [0.02, 0.98], method="nearest")
    return (
        low,
        high,
        distinct.clip(4 * low - 3 * high, 4 * high - 3 * low).std(),
        np.diff(distinct).min(initial=np.inf),
    )


def _classify_trends(runs: Sequence[Rows], columns: Sequence[Array]) -> tuple[Array, Array]:
    """Return (channels,) masks: slow in 90% of the runs and drifting, and monotonic in every run."""
    duration_s = float(np.median([np.ptp(run.times) for run in runs]))
    variograms, drifts, directions = [], [], []
    for run, column in zip(runs, columns, strict=True):
        # The lags are random, so that no periodic motion can match them.
        lags = np.random.default_rng(0).uniform(0, 2 * min(VARIOGRAM_LAG_S, duration_s / 4), len(run))
        later = run.times.searchsorted(run.times + lags)
        changes = np.ma.masked_invalid(column[later[later < len(run)]] - column[later < len(run)])
        variograms.append(np.ma.filled(np.square(changes.clip(-10, 10)).mean(axis=0) / 2, 0.0))
        drifts.append(np.ma.filled(np.abs(4 * changes.mean(axis=0)), 0.0))
        directions.append(np.sign(np.diff(column, axis=0)))
    is_slow = np.quantile(variograms, 0.9, axis=0) < MAX_SLOW_VARIOGRAM
    rises, falls = ((np.concatenate(directions) == sign).sum(axis=0) for sign in (1, -1))
    is_monotonic = (np.minimum(rises, falls) == 0) & (rises + falls > 3 * len(runs))
    is_long = duration_s >= VARIOGRAM_LAG_S  # within a few seconds, any motion looks like a trend
    return is_long & is_slow & (np.median(drifts, axis=0) > MIN_DRIFT), is_monotonic & (is_slow | is_long)
