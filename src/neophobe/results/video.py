"""Writes an MP4 for each frame stream, annotated with the heat map and the detectors' scores."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from neophobe.detectors.protocol import SIGNALS
from neophobe.engine.batch import Sink
from neophobe.engine.pipeline import StepResult
from neophobe.health.monitor import HEALTH
from neophobe.model import Model
from neophobe.results.heat_map import ScoredFrame, draw_heat_overlay, get_scored_frames

MIN_SIDE, MAX_SIDE = 480, 960  # of the longer side; small frames are upscaled to fit the text
LINE_HEIGHT, MARGIN = 22, 8  # pixels
NORMAL_COLOR, ALARM_COLOR, TEXT_COLOR, BAR_COLOR = "#4cc38a", "#ff5a52", "#e8ebf0", "#333a45"
TIME_BASE = Fraction(1, 1000)


@contextmanager
def open_video_sink(directory: Path, model: Model) -> Iterator[Sink]:
    with ExitStack() as stack:
        writers = {}
        for number, stream in enumerate(model.schema.frame_streams, 1):
            slug = re.sub(r"[\W_]+", "-", stream).strip("-")[:60]
            name = "video.mp4" if model.schema.primary_streams == [stream] else f"video-{number}-{slug}.mp4"
            writers[stream] = _VideoWriter(directory / name, stream, model, stack)

        def write_step(step: StepResult) -> None:
            for scored in get_scored_frames(step):
                writers[scored.frame.stream].add_frame(scored, step)
            for writer in writers.values():
                writer.update_scores(step, step.block.until)

        yield write_step


class _VideoWriter:
    def __init__(self, path: Path, stream: str, model: Model, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        detectors = (calibrated.detector for calibrated in model.detectors)
        self._roles = {(d.name, d.stream): d.role for d in detectors if d.stream in (stream, SIGNALS)}
        self._latest: dict[tuple[str, str], tuple[float, bool, str]] = {}  # score, alarm and detail
        self._font = ImageFont.load_default(14)
        self._video_stream: Any = None
        self._last_pts = -1

    def update_scores(self, step: StepResult, time: float) -> None:
        """Store each detector's last row at or before `time`."""
        for rows in step.rows:
            row = int(np.searchsorted(rows.scores.times, time, side="right")) - 1
            if row >= 0:
                score, detail = rows.scores.values[row], rows.scores.details[row]
                self._latest[rows.detector, rows.stream] = score, rows.alarms[row], detail

    def add_frame(self, scored: ScoredFrame, step: StepResult) -> None:
        self.update_scores(step, scored.frame.time)
        if self._video_stream is None:
            self._open_container(*scored.frame.rgb.shape[:2])
        frame = av.VideoFrame.from_image(self._render_frame(scored))
        self._last_pts = max(round(scored.frame.time * 1000), self._last_pts + 1)
        frame.pts, frame.time_base = self._last_pts, TIME_BASE
        self._container.mux(self._video_stream.encode(frame))

    def _open_container(self, height: int, width: int) -> None:
        scale = float(np.clip(max(width, height), MIN_SIDE, MAX_SIDE)) / max(width, height)
        # H.264 in 4:2:0 needs even sides.
        self._size = (max(2, round(width * scale / 2) * 2), max(2, round(height * scale / 2) * 2))
        self._container = self._stack.enter_context(av.open(str(self._path.absolute()), "w"))
        self._video_stream = self._container.add_stream("h264", options={"preset": "veryfast", "crf": "23"})
        codec = self._video_stream.codec_context
        codec.width = max(self._size[0], 400)
        codec.height = self._size[1] + LINE_HEIGHT * (len(self._roles) + 1) + MARGIN
        codec.pix_fmt = "yuv420p"
        self._video_stream.time_base = codec.time_base = TIME_BASE
        self._stack.callback(lambda: self._container.mux(self._video_stream.encode(None)))

    def _render_frame(self, scored: ScoredFrame) -> Image.Image:
        rgb = np.asarray(Image.fromarray(scored.frame.rgb).resize(self._size, Image.Resampling.BILINEAR))
        codec = self._video_stream.codec_context
        image = Image.new("RGB", (codec.width, codec.height), "#111419")
        image.paste(Image.fromarray(rgb if scored.heat is None else draw_heat_overlay(rgb, scored.heat)))
        draw = ImageDraw.Draw(image)
        y = self._size[1] + MARGIN
        draw.text((MARGIN, y), f"{scored.frame.time:.2f} s", TEXT_COLOR, self._font)
        symptoms = [
            f"{stream} {detail}"
            for (detector, stream), (_, is_alarm, detail) in self._latest.items()
            if detector == HEALTH and is_alarm
        ]
        draw.text((80, y), ", ".join(symptoms), ALARM_COLOR, self._font)
        for key, role in self._roles.items():
            y += LINE_HEIGHT
            draw.text((MARGIN, y), role.name, TEXT_COLOR, self._font)
            draw.rectangle((80, y + 4, 200, y + 13), BAR_COLOR)
            if key in self._latest:
                score, is_alarm, detail = self._latest[key]
                color = ALARM_COLOR if is_alarm else NORMAL_COLOR
                draw.rectangle((80, y + 4, 80 + 60 * min(max(score, 0), 2), y + 13), color)
                # Except for a place name, `detail` is meaningful only during an alarm.
                label = f"ALARM  {detail}" if is_alarm else detail if role.tells_places else ""
                draw.text((210, y), f"{score:.2f}  {label}", color, self._font)
            draw.line((140, y + 1, 140, y + 16), TEXT_COLOR)  # the threshold
        return image
