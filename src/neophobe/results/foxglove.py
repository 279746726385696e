"""Writes scores, events and heat maps to an MCAP file on the recording's clock, for Foxglove."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mcap.writer import Writer

from neophobe.alarms.events import Event
from neophobe.data import Array, Frame
from neophobe.engine.batch import Sink
from neophobe.engine.pipeline import StepResult
from neophobe.imaging.stills import encode_jpeg, resize_to_fit
from neophobe.results.heat_map import draw_heat_overlay

MCAP_FILE = "neophobe.mcap"
MAX_IMAGE_SIDE = 640
INFO, WARNING = 2, 3  # levels of foxglove.Log

Message = tuple[float, str, str, dict[str, Any]]  # time, topic, schema name and fields


def _define_object(**properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties}


_STRING, _INTEGER, _NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
_TIME = {**_define_object(sec=_INTEGER, nsec=_INTEGER), "title": "time"}
# Foxglove's panels select messages by these schema names.
SCHEMAS = {
    "neophobe.Score": _define_object(timestamp=_TIME, score=_NUMBER, alarm=_INTEGER, detail=_STRING),
    "foxglove.Log": _define_object(
        timestamp=_TIME, level=_INTEGER, message=_STRING, name=_STRING, file=_STRING, line=_INTEGER
    ),
    "foxglove.CompressedImage": _define_object(
        timestamp=_TIME, frame_id=_STRING, data={**_STRING, "contentEncoding": "base64"}, format=_STRING
    ),
}


@contextmanager
def open_mcap_sink(directory: Path, origin: float | None) -> Iterator[Sink]:
    """Yield a sink that writes `MCAP_FILE`. `origin` is the ROS or Unix time of the recording's time 0."""
    with (directory / MCAP_FILE).open("wb") as file:
        writer = Writer(file)
        writer.start(library="neophobe")
        yield _McapSink(writer, origin or 0.0)
        writer.finish()


class _McapSink:
    def __init__(self, writer: Writer, origin: float) -> None:
        self._writer = writer
        self._origin_ns = round(origin * 1e6) * 1000  # a float64 Unix time resolves only microseconds
        self._schemas = {
            name: writer.register_schema(name, "jsonschema", json.dumps({"title": name, **schema}).encode())
            for name, schema in SCHEMAS.items()
        }
        self._channels: dict[str, int] = {}

    def __call__(self, step: StepResult) -> None:
        messages = [_create_log_message(event) for event in step.events]
        for rows in step.rows:
            topic = _join_topic(rows.detector, "" if rows.stream == rows.detector else rows.stream, "score")
            scores = rows.scores
            messages += map(partial(_create_heat_message, rows.detector), scores.frames, scores.heat)
            columns = (scores.times.tolist(), scores.values.tolist(), rows.alarms.tolist(), scores.details)
            messages += [
                (time, topic, "neophobe.Score", {"score": score, "alarm": int(alarm), "detail": detail})
                for time, score, alarm, detail in zip(*columns, strict=True)
            ]
        for time, topic, schema, fields in sorted(messages, key=lambda message: message[0]):
            if topic not in self._channels:
                self._channels[topic] = self._writer.register_channel(topic, "json", self._schemas[schema])
            stamp_ns = max(self._origin_ns + round(time * 1e9), 0)
            sec, nsec = divmod(stamp_ns, 10**9)
            data = json.dumps({"timestamp": {"sec": sec, "nsec": nsec}, **fields}).encode()
            self._writer.add_message(self._channels[topic], stamp_ns, data, stamp_ns)


def _join_topic(*parts: str) -> str:
    return "/".join(["/neophobe", *(part.strip("/") for part in parts if part)])


def _create_log_message(event: Event) -> Message:
    time, level = (event.start, WARNING) if event.end is None else (event.end, INFO)
    fields = {"level": level, "message": str(event), "name": event.detector, "file": "", "line": 0}
    return time, _join_topic("events"), "foxglove.Log", fields


def _create_heat_message(detector: str, frame: Frame, heat: Array) -> Message:
    image = draw_heat_overlay(resize_to_fit(frame.rgb, MAX_IMAGE_SIDE), heat)
    data = base64.b64encode(encode_jpeg(image, MAX_IMAGE_SIDE)).decode()
    fields = {"frame_id": frame.stream, "data": data, "format": "jpeg"}
    return frame.time, _join_topic(detector, frame.stream, "heat"), "foxglove.CompressedImage", fields
