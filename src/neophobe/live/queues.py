"""Bounded queues between the threads that receive data and the threads that score it."""

import math
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from neophobe.data import SIGNALS, Batch, Frame, Samples
from neophobe.engine.monitor import Monitor
from neophobe.engine.pipeline import RateLimiter
from neophobe.modalities import get_modality
from neophobe.streams.poses import get_pose

MAX_QUEUE_AGE_S = 1.0  # older items are dropped, which bounds the latency
POSE_HISTORY_LENGTH = 256

SampleDecoder = Callable[[list[tuple[float, bytes]]], list[Samples]]  # takes (time, message) pairs


@dataclass
class QueueCounts:
    received: int = 0
    scored: int = 0
    dropped: int = 0  # because scoring was too slow
    skipped: int = 0  # deliberately: above `--max-fps`, or while paused
    undecodable: int = 0


@dataclass
class LatencyStats:
    """Seconds to each verdict from the oldest item since the previous one, even a dropped or skipped item."""

    latest_s: float = 0.0
    max_s: float = 0.0
    total_s: float = 0.0
    count: int = 0

    def add(self, latency_s: float) -> None:
        self.latest_s = max(latency_s, 0.0)  # a replay advances its clock after it enqueues the data
        self.max_s = max(self.max_s, self.latest_s)
        self.total_s += self.latest_s
        self.count += 1


class InputQueue(ABC):
    """Any thread may enqueue. One consumer thread alternates between `pop_batch` and `finish_batch`."""

    item_name: str
    keeps_latest = False  # a new item replaces the pending one

    def __init__(self) -> None:
        self.counts, self.latency = QueueCounts(), LatencyStats()
        self._condition = threading.Condition()
        # The earliest item time among the pending items, and in the batch that is being scored.
        self._pending_time = self._batch_time = math.inf
        # The same, but including dropped and skipped items.
        self._pending_arrival_time = self._batch_arrival_time = math.inf

    @property
    def oldest_time(self) -> float:
        """The time of the oldest item that is pending or being scored; infinite if there is none."""
        with self._condition:
            return min(self._pending_time, self._batch_time)

    def wait_until_idle(self, timeout_s: float) -> bool:
        with self._condition:
            return self._condition.wait_for(lambda: self.oldest_time == math.inf, timeout_s)

    @abstractmethod
    def pop_batch(self, timeout_s: float) -> Batch | None:
        """Return all pending items, or None on timeout. `Batch.until` is the time of the oldest."""

    def finish_batch(self, scored_at: float | None = None) -> None:
        """Mark the popped batch as done. `scored_at` is the watch time of its verdict, if it was scored."""
        with self._condition:
            if scored_at is not None:
                self.latency.add(scored_at - self._batch_arrival_time)
            self._batch_time = math.inf
            self._condition.notify_all()

    def _record_arrival(self, time: float, count: int) -> None:
        self.counts.received += count
        self._pending_arrival_time = min(self._pending_arrival_time, time)

    def _start_batch(self, timeout_s: float) -> bool:
        if not self._condition.wait_for(lambda: self._pending_time < math.inf, timeout_s):
            return False
        self._batch_time, self._pending_time = self._pending_time, math.inf
        self._batch_arrival_time, self._pending_arrival_time = self._pending_arrival_time, math.inf
        return True


class FrameQueue(InputQueue):
    """The frames of one stream."""

    item_name = "frame"

    def __init__(
        self, keeps_latest: bool, max_fps: float | None, on_discard: Callable[[Frame], None]
    ) -> None:
        """`on_discard` receives each frame that is dropped or skipped, and must not block."""
        super().__init__()
        self.keeps_latest, self._on_discard = keeps_latest, on_discard
        self._rate_limiter = RateLimiter(max_fps)
        self._frames: deque[Frame] = deque()

    def put(self, frame: Frame) -> None:
        with self._condition:
            self._record_arrival(frame.time, 1)
            if not self._rate_limiter.try_acquire(frame.time):
                self.counts.skipped += 1
                self._on_discard(frame)
                return
            while self._frames and (self.keeps_latest or self._frames[0].time < frame.time - MAX_QUEUE_AGE_S):
                self.counts.dropped += 1
                self._on_discard(self._frames.popleft())
            self._frames.append(frame)
            self._pending_time = self._frames[0].time
            self._condition.notify_all()

    def pop_batch(self, timeout_s: float) -> Batch | None:
        with self._condition:
            if not self._start_batch(timeout_s):
                return None
            frames, self._frames = list(self._frames), deque()
        return Batch(frames[0].time, frames)


class SignalQueue(InputQueue):
    """The samples of all signal streams. Messages are decoded in bulk when they are popped."""

    item_name = "sample"

    def __init__(self) -> None:
        super().__init__()
        self._samples: deque[Samples] = deque()
        self._messages: deque[tuple[SampleDecoder, float, bytes]] = deque()

    def put(self, *chunks: Samples) -> None:
        """Enqueue `chunks` atomically. If they overlap in time, they must be scored in one batch."""
        with self._condition:
            for samples in chunks:
                self._samples.append(samples)
                while self._samples[0].times[-1] < samples.times[0] - MAX_QUEUE_AGE_S:
                    self.counts.dropped += len(self._samples.popleft().times)
                self._mark_pending(float(samples.times[0]), len(samples.times))

    def put_message(self, decode: SampleDecoder, time: float, message: bytes) -> None:
        with self._condition:
            self._messages.append((decode, time, message))
            while self._messages[0][1] < time - MAX_QUEUE_AGE_S:
                self._messages.popleft()
                self.counts.dropped += 1
            self._mark_pending(time, 1)

    def _mark_pending(self, time: float, count: int) -> None:
        self._record_arrival(time, count)
        if self._pending_time == math.inf:
            self._condition.notify_all()
        self._pending_time = min(self._pending_time, time)

    def pop_batch(self, timeout_s: float) -> Batch | None:
        with self._condition:
            if not self._start_batch(timeout_s):
                return None
            samples, self._samples = list(self._samples), deque()
            messages, self._messages = self._messages, deque()
        messages_by_decoder: dict[SampleDecoder, list[tuple[float, bytes]]] = defaultdict(list)
        for decode, time, message in messages:
            messages_by_decoder[decode].append((time, message))
        for decode, topic_messages in messages_by_decoder.items():
            decoded = decode(topic_messages)
            self.counts.undecodable += len(topic_messages) - sum(len(chunk.times) for chunk in decoded)
            samples += decoded
        return Batch(self._batch_time, samples=samples)


class PoseHistory:
    """The latest samples of each pose stream, which locate events."""

    def __init__(self) -> None:
        self._samples: dict[str, deque[Samples]] = {}  # by stream

    def add(self, samples: Samples) -> None:
        self._samples.setdefault(samples.stream, deque(maxlen=POSE_HISTORY_LENGTH)).append(samples)

    def get_pose(self, time: float) -> dict[str, float]:
        # `list` takes a snapshot, since other threads append concurrently.
        return get_pose([chunk for chunks in list(self._samples.values()) for chunk in list(chunks)], time)


class WatchInputs:
    """Everything that a source writes to. Streams and channels have the model's names."""

    def __init__(self, monitor: Monitor, poses: PoseHistory, max_fps: float | None) -> None:
        schema = monitor.model.schema
        self.poses = poses
        self.arrivals = monitor.arrivals  # the times of all frames, and of watched streams' messages
        self.frames = {
            stream: FrameQueue(get_modality(modality).keeps_latest, max_fps, self.arrivals.add_skipped)
            for stream, modality in schema.frame_streams.items()
        }
        self.signals = SignalQueue()
        self.queues: dict[str, InputQueue] = {**self.frames}
        if schema.signals:
            self.queues[SIGNALS] = self.signals
