"""Writes `report.html`, a self-contained page with a score timeline and a card for each event."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from neophobe.alarms.debounce import TIME_TOLERANCE_S
from neophobe.data import Array
from neophobe.engine.pipeline import StepResult
from neophobe.model import Model
from neophobe.results.charts import SCORE, TIME, PeakDownsampler
from neophobe.results.evidence import EVIDENCE_FILE, EvidenceWriter, read_card
from neophobe.results.pages import write_page
from neophobe.results.summary import REPORT_FILE, StoredEvent, Summary
from neophobe.streams.intervals import Interval

MAX_TIMELINE_POINTS = 30_000  # for each detector: 8 Hz for an hour
MAX_IMAGE_BYTES = 17_000_000  # for all cards together
MAX_ILLUSTRATED_CARDS = 600  # the other cards have only text
MAX_CARDS = 2000


class ScoreTimeline:
    """A sink that downsamples each detector's scores for timeline.js."""

    def __init__(self, model: Model) -> None:
        keys = [(calibrated.detector.name, calibrated.detector.stream) for calibrated in model.detectors]
        self._tracks = {key: PeakDownsampler(MAX_TIMELINE_POINTS) for key in keys}

    def __call__(self, step: StepResult) -> None:
        for rows in step.rows:
            if rows.role:
                points = np.column_stack((rows.scores.times, rows.scores.values))
                self._tracks[rows.detector, rows.stream].add(points)

    def serialize_tracks(self, events: Sequence[StoredEvent]) -> list[dict[str, Any]]:
        """Return each track as integers: time deltas in milliseconds, and scores in thousandths."""
        tracks = []
        for (detector, stream), downsampler in self._tracks.items():
            rows = downsampler.get_rows()
            intervals = [(e.start, e.end) for e in events if (e.detector, e.stream) == (detector, stream)]
            tracks.append(
                {
                    "detector": detector,
                    "stream": stream,
                    "deltas": np.diff(np.round(rows[:, TIME] * 1000), prepend=0).astype(int).tolist(),
                    "scores": np.floor(np.minimum(rows[:, SCORE], 1e12) * 1000).astype(int).tolist(),
                    "crossings": _find_crossings(rows, intervals),
                }
            )
        return tracks


def _find_crossings(rows: Array, events: Sequence[Interval]) -> list[tuple[float, float]]:
    """Return the peak time and score of each run of rows above the threshold that overlaps no event."""
    starts, ends = np.array([*events, (np.inf, np.inf)]).T
    edges = np.flatnonzero(np.diff(rows[:, SCORE] >= 1, prepend=False, append=False))
    crossings = []
    for first, stop in edges.reshape(-1, 2):
        # Include the next row: downsampling or the running median can delay the alarm until then.
        start, end = rows[first, TIME], rows[min(stop, len(rows) - 1), TIME]
        if starts[ends.searchsorted(start - TIME_TOLERANCE_S)] > end + TIME_TOLERANCE_S:
            time, score = rows[first + rows[first:stop, SCORE].argmax()].tolist()
            crossings.append((round(time, 3), round(score, 3)))
    return crossings


class ReportWriter:
    """A sink that collects the evidence and the timeline. Call `write` after the last step."""

    def __init__(self, directory: Path, model: Model) -> None:
        self._directory = directory
        self._archive = ZipFile(directory / EVIDENCE_FILE, "w")
        self._evidence = EvidenceWriter(self._archive, model.schema.frame_streams)
        self._timeline = ScoreTimeline(model)

    def close(self) -> None:
        self._archive.close()

    def __call__(self, step: StepResult) -> None:
        self._timeline(step)
        self._evidence(step)

    def write(self, summary: Summary) -> None:
        self._evidence.flush()
        events = summary.events
        ranking = sorted(range(len(events)), key=lambda index: -events[index].score)
        illustrated = set(ranking[:MAX_ILLUSTRATED_CARDS])

        def load_card(index: int) -> dict[str, Any] | None:
            if index not in illustrated:
                return None
            return read_card(self._archive, events[index], MAX_IMAGE_BYTES / len(illustrated))

        tracks = self._timeline.serialize_tracks(events)
        with (self._directory / REPORT_FILE).open("wb") as file:
            write_page(
                file,
                "report.html",
                summary=summary,
                order=summary.sort_hierarchically(ranking[:MAX_CARDS]),
                illustrated_count=len(illustrated),
                load_card=load_card,
                crossings=[(*peak, track["detector"]) for track in tracks for peak in track["crossings"]],
                timeline={
                    "tracks": tracks,
                    "events": [[e.detector, e.stream, e.start, e.end, e.peak] for e in events],
                    "gaps": [[gap.stream, gap.start, gap.end] for gap in summary.unexcused_gaps if gap.end],
                    "segments": [[segment.start, segment.end] for segment in summary.stretches],
                },
            )
