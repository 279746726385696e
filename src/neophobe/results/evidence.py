"""Writes and reads `evidence.zip`: each event's card (images or plots), clip and signature."""

from __future__ import annotations

import base64
import hashlib
import io
import json
import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any
from zipfile import ZipFile, ZipInfo

import numpy as np
from PIL import Image

from neophobe.alarms.events import Event
from neophobe.detectors.protocol import SIGNALS, Bands, Explanation, Scores
from neophobe.engine.pipeline import ScoreRows, StepResult
from neophobe.imaging.stills import encode_jpeg
from neophobe.results.charts import SCORE, TIME, PeakDownsampler, draw_band_plot
from neophobe.results.heat_map import ScoredFrame, get_scored_frames, to_data_url, to_heat_url
from neophobe.results.summary import StoredEvent

EVIDENCE_FILE = "evidence.zip"
CONTEXT_S = 1.5  # included before and after an event
MIN_CLIP_PERIOD_S, MAX_CLIP_FRAMES = 0.19, 40
MAX_PLOT_POINTS, MAX_PLOT_CHANNELS = 240, 3
# Explaining a frame is slow, so only the highest-scoring frame of each window is explained.
MIN_WINDOW_S, MIN_WINDOW_FRAMES = 1.0, 4
MAX_EXTRA_OBJECTS = 8


def get_member_name(event: Event | StoredEvent, part: str) -> str:
    """Return the archive path of an event's "card", "clip" or "signature"."""
    identity = json.dumps([event.detector, event.stream, round(event.start, 6)])
    return f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}/{part}.json"


@dataclass(frozen=True)
class _Detection:
    time: float
    score: float
    explanation: Explanation


class _ObjectCollector:
    """Keeps the best detection of each distinct object in an event, by non-maximum suppression."""

    def __init__(self, min_similarity: float) -> None:
        self._min_similarity = min_similarity
        self._detections: list[_Detection] = []
        self._window_start, self._window_frame_count = 0.0, 0
        self._window_peak: tuple[Scores, int] | None = None  # with the row index

    def add(self, rows: ScoreRows, event: Event) -> None:
        scores, end = rows.scores, math.inf if event.end is None else event.end
        for row in np.flatnonzero(rows.alarms & (scores.times >= event.start) & (scores.times <= end)):
            time = float(scores.times[row])
            if self._window_frame_count >= MIN_WINDOW_FRAMES and time - self._window_start >= MIN_WINDOW_S:
                self._close_window(event)
            if not self._window_frame_count:
                self._window_start = time
            self._window_frame_count += 1
            peak = self._window_peak
            if peak is None or scores.values[row] > peak[0].values[peak[1]]:
                self._window_peak = scores, int(row)

    def finish(self, event: Event) -> list[_Detection]:
        """Return the objects that differ from the one at the event's peak, sorted by time."""
        self._close_window(event)
        others = (d for d in self._detections if not self._is_similar(d.explanation, event.explanation))
        return sorted(islice(others, MAX_EXTRA_OBJECTS), key=lambda detection: detection.time)

    def _close_window(self, event: Event) -> None:
        peak, self._window_peak, self._window_frame_count = self._window_peak, None, 0
        if peak is None:
            return
        scores, row = peak
        time, score = float(scores.times[row]), float(scores.values[row])
        if score < 1:
            return
        candidate = _Detection(time, score, event.explanation if time == event.peak else scores.explain(row))
        distinct: list[_Detection] = []
        for detection in sorted([*self._detections, candidate], key=lambda detection: -detection.score):
            if not any(self._is_similar(detection.explanation, other.explanation) for other in distinct):
                distinct.append(detection)
        self._detections = distinct[: MAX_EXTRA_OBJECTS + 1]

    def _is_similar(self, first: Explanation, second: Explanation) -> bool:
        if first.signature is None or second.signature is None:
            return True
        return bool(first.signature @ second.signature >= self._min_similarity)


@dataclass(frozen=True)
class _BufferedStep:
    """The data of one pipeline step that an event's evidence may need."""

    end: float
    frames: Sequence[ScoredFrame]
    signals: Sequence[tuple[Scores, Callable[[], Bands]]]


class _EventRecorder:
    """Accumulates the evidence of one event, from `CONTEXT_S` before it to `CONTEXT_S` after it."""

    def __init__(self, event: Event, clip_stream: str | None) -> None:
        self.event = event
        self._clip_stream = clip_stream
        self._clip: list[dict[str, Any]] = []
        self._clip_period_s = 0.0
        self._samples = PeakDownsampler(MAX_PLOT_POINTS)
        self._channels: Sequence[str] = ()
        role = event.role
        self._objects = _ObjectCollector(role.alike) if role and role.consumes_frames else None

    @property
    def end(self) -> float:
        return math.inf if self.event.end is None else self.event.end + CONTEXT_S

    def add_step(self, step: _BufferedStep) -> None:
        start = self.event.start - CONTEXT_S
        for scored in step.frames:
            next_time = self._clip[-1]["time"] + self._clip_period_s if self._clip else start
            if scored.frame.stream == self._clip_stream and next_time <= scored.frame.time <= self.end:
                self._clip.append(scored.clip_entry)
                if len(self._clip) > MAX_CLIP_FRAMES:
                    self._clip = self._clip[::2]
                    self._clip_period_s = 2 * (self._clip_period_s or MIN_CLIP_PERIOD_S)
        for scores, get_bands in step.signals if self.event.stream == SIGNALS else ():
            rows = slice(*np.searchsorted(scores.times, [start, self.end]))
            if rows.start < rows.stop:
                bands = get_bands()
                self._channels = list(bands.channels)
                columns = (scores.times, scores.values, bands.observed, bands.low, bands.high)
                self._samples.add(np.column_stack([column[rows] for column in columns]))

    def collect_objects(self, step: StepResult) -> None:
        for rows in step.rows:
            if self._objects and (rows.detector, rows.stream) == (self.event.detector, self.event.stream):
                self._objects.add(rows, self.event)

    def serialize(self) -> dict[str, Any]:
        """Return the JSON content of each archive member. The keys are those of the released format."""
        explanation = self.event.explanation
        card = {
            "pictures": [
                (name, base64.b64encode(jpeg).decode()) for name, jpeg in explanation.pictures.items()
            ],
            "has_heat": explanation.heat is not None,
            "heat": to_heat_url(explanation.heat),
            "things": self._serialize_objects(),
            **self._draw_plots(),
        }
        signature = explanation.signature
        rounded = None if signature is None else signature.astype(float).round(4).tolist()
        return {"card": card, "clip": self._clip, "signature": rounded}

    def _serialize_objects(self) -> list[dict[str, Any]]:
        return [
            {
                "time": detection.time,
                "score": detection.score,
                "text": detection.explanation.text,
                "box": detection.explanation.facts.get("box"),
                "picture": base64.b64encode(detection.explanation.pictures["frame"]).decode(),
            }
            for detection in (self._objects.finish(self.event) if self._objects else ())
            if "frame" in detection.explanation.pictures
        ]

    def _draw_plots(self) -> dict[str, Any]:
        rows = self._samples.get_rows()
        if history := self.event.explanation.history:
            times, bands = history
            rows = np.column_stack([times, times, bands.observed, bands.low, bands.high])
            self._channels = bands.channels
        if not len(rows):
            return {}
        series = rows[:, 2:].reshape(len(rows), 3, -1)  # observed, low and high of each channel
        plots = []
        for channel in self.event.explanation.facts.get("channels", ())[:MAX_PLOT_CHANNELS]:
            if channel["name"] in self._channels:
                observed, low, high = series[:, :, self._channels.index(channel["name"])].T
                quoted = [channel[key] for key in ("observed", "expected") if channel.get(key) is not None]
                if plot := draw_band_plot(rows[:, TIME], rows[:, SCORE], observed, low, high, quoted):
                    plots.append({"name": channel["name"], **plot})
        return {"plots": plots, "start": float(rows[0, TIME]), "end": float(rows[-1, TIME])}


class EvidenceWriter:
    """A sink that buffers only the last `CONTEXT_S` and the open events. Call `flush` at the end."""

    def __init__(self, archive: ZipFile, frame_streams: Collection[str]) -> None:
        self._archive = archive
        self._frame_streams = frame_streams
        self._buffer: deque[_BufferedStep] = deque()
        self._last_frame_times: dict[str, float] = {}
        self._recorders: dict[tuple[str, str, float], _EventRecorder] = {}

    def __call__(self, step: StepResult) -> None:
        if step.block.starts_segment:
            self.flush()
        for event in step.events:
            key = (event.detector, event.stream, event.start)
            if key not in self._recorders:
                # An event without frames gets a clip of the first frame stream.
                streams = [event.stream] if event.stream in self._frame_streams else self._frame_streams
                self._recorders[key] = _EventRecorder(event, next(iter(streams), None))
                for earlier in self._buffer:
                    self._recorders[key].add_step(earlier)
            self._recorders[key].event = event
        buffered = self._extract_evidence(step)
        for key, recorder in list(self._recorders.items()):
            recorder.add_step(buffered)
            recorder.collect_objects(step)
            if recorder.end <= buffered.end:
                self._write_event(self._recorders.pop(key))
        self._buffer.append(buffered)
        while self._buffer[0].end < buffered.end - CONTEXT_S:
            self._buffer.popleft()

    def flush(self) -> None:
        for recorder in self._recorders.values():
            self._write_event(recorder)
        self._recorders.clear()
        self._buffer.clear()

    def _extract_evidence(self, step: StepResult) -> _BufferedStep:
        frames = []
        for scored in get_scored_frames(step):
            stream, time = scored.frame.stream, scored.frame.time
            if time >= self._last_frame_times.get(stream, -math.inf) + MIN_CLIP_PERIOD_S:
                self._last_frame_times[stream] = time
                frames.append(scored)
        signals = [(rows.scores, cache(rows.scores.bands)) for rows in step.rows if rows.scores.bands]
        return _BufferedStep(step.block.until, frames, signals)

    def _write_event(self, recorder: _EventRecorder) -> None:
        for part, content in recorder.serialize().items():
            # ZipInfo's default timestamp is constant, which makes the archive reproducible.
            self._archive.writestr(ZipInfo(get_member_name(recorder.event, part)), json.dumps(content))


def read_card(archive: ZipFile, event: StoredEvent, max_bytes: float = math.inf) -> dict[str, Any]:
    """Return the values for card.html, with images whose data URLs total at most `max_bytes`."""
    card = json.loads(archive.read(get_member_name(event, "card")))
    images, objects = card.pop("pictures"), card.pop("things", [])  # 0.1.0 stored no further objects
    # Base64 encodes 3 bytes as 4.
    max_image_bytes = (max_bytes - len(card["heat"] or "")) * 3 / 4 / (len(images) + len(objects) or 1)
    images.sort(key=lambda image: image[0] != "frame")  # the heat map and the box are drawn on the first
    card["images"] = [{"caption": name, **_encode_image(jpeg, max_image_bytes)} for name, jpeg in images]
    card["objects"] = [{**_encode_image(entry.pop("picture"), max_image_bytes), **entry} for entry in objects]
    return card


def _encode_image(base64_jpeg: str, max_bytes: float) -> dict[str, Any]:
    """Return the original size, and a data URL of the image downscaled to `max_bytes`."""
    jpeg = base64.b64decode(base64_jpeg)
    with Image.open(io.BytesIO(jpeg)) as image:
        width, height = image.size
        max_side = float(max(image.size))
        while len(jpeg) > max_bytes and max_side > 32:
            max_side *= min(0.9, math.sqrt(max(max_bytes, 1) / len(jpeg)))
            jpeg = encode_jpeg(np.asarray(image), max_side, 65)
    return {"url": to_data_url(jpeg), "width": width, "height": height}
