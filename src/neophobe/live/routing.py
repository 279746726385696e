"""Selects the topics that a model needs from those that a source offers, and dispatches their messages."""

import re
import struct
import threading
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum, auto

from neophobe.data import Samples
from neophobe.live.context import SourceContext
from neophobe.recordings.reader import Stream
from neophobe.recordings.ros import MessageDecoder
from neophobe.streams.resolver import NameResolver

DERIVED_IMAGE_TOPIC = re.compile(r"depth|disparity|/heat_map(/|$)", re.IGNORECASE)
CLOCK_TOPIC = "/clock", "rosgraph_msgs/msg/Clock"
CLOCK_MESSAGE = struct.Struct("<II")  # a whole Clock message in ROS 1, and the end of one in CDR


class RouteKind(Enum):
    FRAMES = auto()
    SIGNALS = auto()
    CLOCK = auto()  # the time of a simulation
    WATCHED = auto()  # checked only for silence
    POSE = auto()  # used only to locate events


@dataclass(frozen=True, eq=False)
class Route:
    """The destination of one topic's messages."""

    kind: RouteKind
    decoder: MessageDecoder
    context: SourceContext
    resolver: NameResolver
    model_stream: str | None = None  # the model's name for a frame stream or a watched stream

    @property
    def topic(self) -> str:
        return self.decoder.stream.name

    @property
    def has_large_messages(self) -> bool:
        return self.kind in (RouteKind.FRAMES, RouteKind.WATCHED) and not self.decoder.stream.pose

    def dispatch(self, time: float, message: bytes) -> None:
        """Enqueue a serialized message that has the watch time `time`."""
        inputs = self.context.inputs
        if self.model_stream:
            inputs.arrivals.add(self.model_stream, time)
        if self.kind is RouteKind.FRAMES and self.model_stream:
            self._enqueue_frames(self.model_stream, time, message)
        elif self.kind is RouteKind.SIGNALS:
            if not self.context.clock.is_measuring_speed:
                inputs.signals.put_message(self._decode_samples, time, message)
        elif self.kind is RouteKind.CLOCK:
            if len(message) >= CLOCK_MESSAGE.size:
                seconds, nanoseconds = CLOCK_MESSAGE.unpack(message[-CLOCK_MESSAGE.size :])
                self.context.track_simulation(seconds + nanoseconds / 1e9)
        elif self.decoder.stream.pose:
            for samples in self.decoder.samples([(time, message)]):
                inputs.poses.add(samples)

    def _enqueue_frames(self, stream: str, time: float, message: bytes) -> None:
        frames = self.decoder.frames([(time, message)])  # the first message may change the stream's kind
        kind, expected_kind = self.decoder.stream.kind, self.resolver.schema.frame_streams[stream]
        if kind != expected_kind:
            reason = self.decoder.stream.reason or f"its modality is {kind}, not {expected_kind}"
            return self.context.bus.warn_once(f"{self.topic} cannot be used: {reason}.")
        for frame in frames:
            frame.stream = stream
            self.context.inputs.frames[stream].put(frame)

    def _decode_samples(self, messages: list[tuple[float, bytes]]) -> list[Samples]:
        chunks = self.decoder.samples(messages)
        for chunk in chunks if self.decoder.stream.pose else ():
            self.context.inputs.poses.add(chunk)
        return [self.resolver.rename_samples(chunk) for chunk in chunks]


class TopicRouter:
    """Thread-safe. It keeps the resolver's choices, so no other robot or camera replaces one that fails."""

    def __init__(self, context: SourceContext) -> None:
        self._context, self._resolver = context, context.resolver
        self._lock = threading.Lock()
        self._bound_state: object = None  # rebinding discards the resolver's caches, so it needs a change

    def resolve_routes(self, decoders: Collection[MessageDecoder], is_complete: bool = True) -> list[Route]:
        """Return a route for each needed topic. `is_complete` is False while discovery is in progress."""
        context = self._context
        with self._lock:
            state = [decoder.stream for decoder in decoders], is_complete
            if state != self._bound_state:
                self._resolver, self._bound_state = self._bind_resolver(decoders, is_complete), state
            resolver = self._resolver
        for notice in resolver.notices:
            context.bus.log_once(notice)
        for warning in resolver.warnings if is_complete else ():
            context.bus.warn_once(warning)

        streams = {decoder.stream.name: decoder.stream for decoder in decoders}
        source_keys = resolver.get_source_keys(streams)
        for decoder in decoders:
            decoder.source_keys = source_keys.get(decoder.stream.name, ())
        for topic in resolver.match_names(resolver.schema.streams, streams).values():
            if streams[topic].reason:
                context.bus.warn_once(f"{topic} cannot be used: {streams[topic].reason}.")
        arrivals = context.inputs.arrivals
        arrivals.expect(stream for stream, is_required in arrivals.watched_streams.items() if is_required)
        watched = {
            topic: name for name, topic in resolver.match_names(arrivals.watched_streams, streams).items()
        }
        model_streams = {**watched, **resolver.frame_streams}
        return [
            Route(kind, decoder, context, resolver, model_streams.get(decoder.stream.name))
            for decoder in decoders
            if (kind := _classify_route(decoder.stream, resolver, decoder.stream.name in watched))
        ]

    def _bind_resolver(self, decoders: Collection[MessageDecoder], is_complete: bool) -> NameResolver:
        streams = [decoder.stream for decoder in decoders]
        topics = [stream.name for stream in streams]
        # A substitute may serve as the model's only stream of its modality, whatever its name.
        substitutes = {topic for topic in topics if is_complete and not DERIVED_IMAGE_TOPIC.search(topic)}
        substitutes -= set(self._resolver.match_names(self._resolver.schema.frame_streams, topics).values())
        # Before its first message, a topic may be of any modality that accepts its type.
        streams += [
            replace(decoder.stream, kind=modality.name)
            for decoder in decoders
            if not decoder.is_classified and decoder.stream.name not in substitutes
            for modality in decoder.modalities[1:]
        ]
        resolver = self._resolver.bind(streams, substitutes, strict=False)
        if resolver.namespace_notice and not is_complete:  # a second robot's namespace may still appear
            return self._resolver.bind([])
        return resolver


def _classify_route(stream: Stream, resolver: NameResolver, is_watched: bool) -> RouteKind | None:
    if stream.name in resolver.frame_streams:
        return RouteKind.FRAMES
    if (stream.name, stream.type) == CLOCK_TOPIC:
        return RouteKind.CLOCK
    if stream.name in resolver.signal_streams:
        return RouteKind.SIGNALS
    if is_watched:
        return RouteKind.WATCHED
    return RouteKind.POSE if stream.pose and not stream.reason else None
