"""A result's scores as a Polars table with the columns of `scores.csv`, and their plot for notebooks."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

import numpy as np
import polars as pl

from neophobe.alarms.events import Event
from neophobe.engine.pipeline import ScoreRows, StepResult
from neophobe.support.formatting import compute_ticks, format_detector_title

SCHEMA = pl.Schema(
    {
        "time": pl.Float64,
        "stream": pl.String,
        "detector": pl.String,
        "item": pl.String,
        "score": pl.Float64,
        "alarm": pl.Int8,
        "detail": pl.String,
    }
)
_WIDTH, _PANEL_HEIGHT, _PANEL_GAP = 720, 64, 22  # pixels
_MIN_SCORE, _MAX_SCORE = 0.125, 8.0  # of a logarithmic axis centred on the threshold
_MAX_LISTED_EVENTS = 50
_RED = "#d1495b"  # legible in light and dark themes


class ScoreTable:
    """A sink that keeps every row in memory."""

    def __init__(self) -> None:
        self._tables: list[pl.DataFrame] = []

    def __call__(self, step: StepResult) -> None:
        self._tables += [_to_table(rows) for rows in step.rows]

    def to_data_frame(self) -> pl.DataFrame:
        return pl.concat([SCHEMA.to_frame(), *self._tables]).sort("time", maintain_order=True)


def _to_table(rows: ScoreRows) -> pl.DataFrame:
    def fill_column(text: str) -> pl.Series:
        return pl.Series([text]).new_from_index(0, len(rows.alarms))

    scores = rows.scores
    columns = {
        "time": scores.times,
        "stream": fill_column(rows.stream),
        "detector": fill_column(rows.detector),
        "item": [frame.item for frame in scores.frames] or fill_column(""),
        "score": scores.values,
        "alarm": rows.alarms.astype("i1"),
        "detail": list(scores.details),
    }
    return pl.DataFrame(columns, schema=SCHEMA)


def render_html(
    heading: str, end_time: float, scores: pl.DataFrame | None, events: Sequence[Event], notes: Sequence[str]
) -> str:
    """Return a plot of `scores` and a table of `events`. Notebooks strip scripts and style sheets."""
    panels = {} if scores is None else scores.partition_by("detector", "stream", as_dict=True)
    duration, panel_step = end_time or 1.0, _PANEL_HEIGHT + _PANEL_GAP
    bottom = len(panels) * panel_step
    plot = "".join(
        f'<g transform="translate(0 {index * panel_step + _PANEL_GAP})">'
        f"{_render_panel(detector, stream, rows, events, duration)}</g>"
        for index, ((detector, stream), rows) in enumerate(panels.items())
    )
    plot += "".join(
        f'<text x="{tick / duration * _WIDTH:.0f}" y="{bottom + 14}">{tick:g} s</text>'
        for tick in compute_ticks(0.0, duration, max_intervals=8)
        if tick < 0.95 * duration
    )
    table = "".join(_render_event_row(event, end_time) for event in events[:_MAX_LISTED_EVENTS])
    if len(events) > _MAX_LISTED_EVENTS:
        notes = [f"{len(events) - _MAX_LISTED_EVENTS} more are in `events`.", *notes]
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(heading)}</b></p>'
        f'<svg viewBox="0 0 {_WIDTH} {bottom + 20}" width="{_WIDTH}" style="max-width:100%" font-size="12" '
        f'font-family="sans-serif" fill="currentColor" role="img" aria-label="Scores over time">{plot}</svg>'
        f"<table style='color:inherit'>{table}</table>"
        f"{''.join(f'<p>{escape(note)}</p>' for note in notes)}</div>"
    )


def _render_event_row(event: Event, end_time: float) -> str:
    texts = (
        f"{event.start:.2f} to {event.end or end_time:.2f} s",
        format_detector_title(event.detector, event.stream),
        f"{event.score:.3g}",
        event.explanation.text,
    )
    cells = "".join(f'<td style="text-align:left;padding:0 1em 0 0">{escape(text)}</td>' for text in texts)
    return f"<tr>{cells}</tr>"


def _render_panel(
    detector: str, stream: str, rows: pl.DataFrame, events: Sequence[Event], duration: float
) -> str:
    """Return SVG that plots the maximum score in each pixel column, with breaks where scores are missing."""
    scale = _WIDTH / duration
    peaks = rows.group_by(x=(pl.col("time") * scale).round()).agg(pl.max("score")).drop_nans().sort("x")
    xs, scores = peaks["x"].to_numpy(), np.clip(peaks["score"].to_numpy(), _MIN_SCORE, _MAX_SCORE)
    ys = _PANEL_HEIGHT * np.log(_MAX_SCORE / scores) / np.log(_MAX_SCORE / _MIN_SCORE)
    steps = np.diff(xs, prepend=-np.inf)
    commands = np.where(steps > 5 * np.median(steps[1:] if len(xs) > 1 else 1), "M", "L")
    path = "".join(f"{command}{x:.0f} {y:.1f}h0" for command, x, y in zip(commands, xs, ys, strict=True))
    event_bars = {
        (round(event.start * scale), max(round(((event.end or duration) - event.start) * scale), 2))
        for event in events
        if (event.detector, event.stream) == (detector, stream)
    }
    return (
        f'<text y="-6">{escape(format_detector_title(detector, stream))}</text>'
        f'<rect width="{_WIDTH}" height="{_PANEL_HEIGHT}" opacity=".06"/>'
        + "".join(
            f'<rect x="{x}" width="{width}" height="{_PANEL_HEIGHT}" fill="{_RED}" opacity=".3"/>'
            for x, width in sorted(event_bars)
        )
        + f'<path d="M0 {_PANEL_HEIGHT / 2}H{_WIDTH}" stroke="{_RED}" stroke-dasharray="4 3"/>'
        f'<text x="{_WIDTH - 3}" y="{_PANEL_HEIGHT / 2 - 4}" text-anchor="end" fill="{_RED}">threshold</text>'
        f'<path d="{path}" fill="none" stroke="currentColor" stroke-linecap="round"/>'
    )
