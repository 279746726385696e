"""SVG geometry for all charts: band plots of events, trend lines and the line plots of an evaluation."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from importlib.resources import files
from itertools import cycle
from typing import Any

import jinja2
import numpy as np

from neophobe.data import Array
from neophobe.support.formatting import compute_ticks

TIME, SCORE = 0, 1  # the first two columns of a `PeakDownsampler` row
WIDTH, HEIGHT = 1000, 200  # of band and trend plots, in SVG user units, which the page scales
TOOLTIP_COUNT = 48  # across a band plot
MAX_VALUE_INTERVALS = 3  # between the ticks of a value axis, before it is extended to round limits
MIN_TREND_RANGE = 0.5  # so that noise looks flat

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#8c6d31", "#888888")
DASH_PATTERNS = ("none", "6 3", "2 3")
PLOT_AREA = (64, 44, 420, 320)  # left, top, width and height of a `LinePlot`, in pixels
MAX_LINE_POINTS = 600
MAX_MARKER_COUNT = 16

Line = tuple[Sequence[float] | Array, Sequence[float] | Array]


class PeakDownsampler:
    """Keeps the highest-scoring row of each time bin. The bin width doubles until `max_rows` remain."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._bin_width_s = 2.0**-10
        self._chunks: list[Array] = []
        self._row_count = 0

    def add(self, rows: Array) -> None:
        """Append (n, 2 or more) `rows`, sorted by time."""
        self._chunks.append(rows)
        self._row_count += len(rows)
        if self._row_count > 4 * self._max_rows:
            self.get_rows()

    def get_rows(self) -> Array:
        rows = np.concatenate(self._chunks) if self._chunks else np.empty((0, 2))
        if len(rows) > self._max_rows:
            while len(starts := self._find_bin_starts(rows[:, TIME])) > self._max_rows:
                self._bin_width_s *= 2
            scores = rows[:, SCORE]
            maxima = np.repeat(np.maximum.reduceat(scores, starts), np.diff(starts, append=len(rows)))
            peaks = np.flatnonzero(scores == maxima)
            rows = rows[peaks[np.searchsorted(peaks, starts)]]
        self._chunks, self._row_count = [rows] if len(rows) else [], len(rows)
        return rows

    def _find_bin_starts(self, times: Array) -> Array:
        return np.flatnonzero(np.diff(np.floor(times / self._bin_width_s), prepend=-np.inf))


def format_number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "unknown"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def compute_time_ticks(start: float, end: float) -> list[tuple[float, str]]:
    """Return each tick's position, as a fraction of the axis, and its label."""
    if end <= start:
        return []
    ticks = (((time - start) / (end - start), f"{time:.10g} s") for time in compute_ticks(start, end))
    return [(position, label) for position, label in ticks if 0 <= position < 0.97]  # or the label overflows


def draw_band_plot(
    times: Array, scores: Array, observed: Array, low: Array, high: Array, quoted_values: Sequence[float] = ()
) -> dict[str, Any] | None:
    """Return SVG paths and tooltips for a channel and its expected band, or None if nothing is finite.

    The arrays have shape (n,), and the paths are interrupted at NaN. The value axis also covers
    `quoted_values`, which downsampling may have dropped.
    """
    x = np.round((times - times[0]) / ((times[-1] - times[0]) or 1.0) * WIDTH).astype(int)
    values = np.concatenate((observed, low, high, quoted_values))
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    ticks = compute_ticks(float(values.min()), float(values.max()), MAX_VALUE_INTERVALS)
    bottom, top = ticks[0], ticks[-1]

    def format_points(series: Array, rows: Array) -> str:
        y = np.round((top - series[rows]) / (top - bottom) * HEIGHT).astype(int)
        return " ".join(map(str, np.column_stack((x[rows], y)).ravel().tolist()))

    def format_tooltip(rows: Array) -> str:
        """Describe the highest-scoring row, which is the same in the plots of all channels."""
        row = rows[scores[rows].argmax()]
        band = f", expected {format_number(low[row])} to {format_number(high[row])}"
        return f"{times[row]:.2f} s: {format_number(observed[row])}{band if low[row] <= high[row] else ''}"

    bin_count = min(TOOLTIP_COUNT, len(x))
    bins = (np.flatnonzero(x * bin_count // (WIDTH + 1) == index) for index in range(bin_count))
    return {
        "readings": [format_tooltip(rows) if len(rows) else "" for rows in bins],
        "ticks": ticks,
        "line": "".join(f"M{format_points(observed, rows)}h0" for rows in _split_finite_runs(observed)),
        "band": "".join(
            f"M{format_points(high, rows)} {format_points(low, rows[::-1])}Z"
            for rows in _split_finite_runs(low + high)
        ),
    }


def draw_trend_plot(days: Sequence[date], levels: Sequence[float]) -> dict[str, Any]:
    """Return SVG paths of `levels` over `days`, value ticks from 0, and (position, label) date ticks."""
    ticks = compute_ticks(0.0, max(MIN_TREND_RANGE, *levels), MAX_VALUE_INTERVALS)
    day_count = (days[-1] - days[0]).days or 1
    points = [
        f"{(day - days[0]).days / day_count * WIDTH:.0f} {(1 - level / ticks[-1]) * HEIGHT:.0f}"
        for day, level in zip(days, levels, strict=True)
    ]
    offsets = [offset for offset in compute_ticks(0, day_count, 4, min_step=1) if offset <= day_count]
    dates = [days[0] + timedelta(offset) for offset in offsets]
    return {
        "ticks": ticks,
        "dates": [((day - days[0]).days / day_count, f"{day.day} {day:%b}") for day in dates],
        "line": f"M{' '.join(points)}",
        "markers": "".join(f"M{point}h0" for point in points),
    }


def _split_finite_runs(series: Array) -> list[Array]:
    """Return the indices of each run of consecutive finite values."""
    finite = np.flatnonzero(np.isfinite(series))
    return np.split(finite, np.flatnonzero(np.diff(finite) > 1) + 1) if len(finite) else []


@dataclass(frozen=True)
class LinePlot:
    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, Line]  # by legend entry
    is_logarithmic: bool = False  # the x axis, which then has a tick at each point
    is_fraction: bool = True  # the y axis spans 0 to 1

    def render_svg(self) -> str:
        lines = {name: np.array(line, float) for name, line in self.lines.items() if len(line[0])}
        lines = {name: line[:, np.isfinite(line).all(axis=0)] for name, line in lines.items()}
        xs, ys = np.concatenate([*lines.values()] or [np.ones((2, 1))], axis=1)
        x_ticks = np.unique(xs) if self.is_logarithmic else _compute_data_ticks(xs)
        y_ticks = np.linspace(0, 1, 6) if self.is_fraction else _compute_data_ticks(ys)
        left, top, width, height = PLOT_AREA

        def scale_x(values: Array) -> Array:
            values, limits = (np.log(x) if self.is_logarithmic else x for x in (values, x_ticks[[0, -1]]))
            return np.interp(values, limits, [left, left + width]).round(1)

        def scale_y(values: Array) -> Array:
            return np.interp(values, y_ticks[[0, -1]], [top + height, top]).round(1)

        styles = cycle((color, dashes) for dashes in DASH_PATTERNS for color in COLORS)
        polylines = [
            (name, _resample_line(scale_x(x), scale_y(y)).tolist(), len(x) <= MAX_MARKER_COUNT, *style)
            for (name, (x, y)), style in zip(lines.items(), styles, strict=False)
        ]
        source = (files("neophobe.results") / "templates/plot.svg.j2").read_text("utf-8")
        svg = jinja2.Template(source, autoescape=True).render(
            plot=self,
            box=PLOT_AREA,
            lines=polylines,
            legend_width=60 + 7 * max(map(len, lines), default=0),
            x_ticks=zip(scale_x(x_ticks), x_ticks, strict=True),
            y_ticks=zip(scale_y(y_ticks), y_ticks, strict=True),
        )
        return re.sub(r"[\x00-\x08\x0b-\x1f]", "\ufffd", svg)  # XML cannot represent these characters


def _compute_data_ticks(values: Array) -> Array:
    min_step = 0 if (values % 1).any() else 1
    return np.array(compute_ticks(float(values.min()), float(values.max()), min_step=min_step))


def _resample_line(x: Array, y: Array) -> Array:
    """Return (n, 2) points at equal arc length, so that steep segments keep their shape."""
    points = np.column_stack((x, y))
    if len(points) <= MAX_LINE_POINTS:
        return points
    arc_length = np.r_[0, np.hypot(np.diff(x), np.diff(y)).cumsum()]
    return points[np.unique(np.searchsorted(arc_length, np.linspace(0, arc_length[-1], MAX_LINE_POINTS)))]
