"""Limits a watch's CPU use, and detects when scoring cannot keep up with the input."""

import threading
import time
from collections.abc import Mapping
from dataclasses import replace

from neophobe.live.context import EventBus
from neophobe.live.queues import InputQueue, QueueCounts
from neophobe.support.formatting import format_count

MAX_CREDIT_S = 0.25  # idle time that may be carried forward
MAX_SLEEP_S = 2.0  # so that a burst of work, such as a reload, does not suspend a camera for long
MAX_DEFICIT_S, DEFICIT_TOLERANCE = 20.0, 0.05  # warn after this much missed sleep, beyond 5% of the time

WINDOW_S, MIN_FINAL_WINDOW_S = 3.0, 1.0
MIN_SCORED_FPS = 2.0  # consecutive frames are redundant, so dropping down to this rate is no overload


class CpuLimiter:
    """A token bucket over the CPU time of the whole process, including receiving, publishing and saving."""

    def __init__(self, max_cores: float, max_fps: float | None, bus: EventBus) -> None:
        self._max_cores, self._bus = max_cores, bus
        self._max_sleep_s = max(MAX_SLEEP_S, 2 / max_fps if max_fps else 0.0)
        self._lock = threading.Lock()
        self._last_sample: tuple[float, float] | None = None  # monotonic time and CPU time
        self._debt_s = 0.0  # sleep that is due; negative for credit
        self._deficit_s = 0.0  # recent sleep that was due but exceeded the maximum

    def compute_sleep(self) -> float:
        """Return the seconds of sleep that bring the average CPU use back to `max_cores`."""
        with self._lock:
            sample = time.monotonic(), time.process_time()
            previous, self._last_sample = self._last_sample or sample, sample
            elapsed_s, cpu_s = sample[0] - previous[0], sample[1] - previous[1]
            debt_s = self._debt_s + cpu_s / self._max_cores - elapsed_s
            self._debt_s = min(max(debt_s, -MAX_CREDIT_S), self._max_sleep_s)
            missed_s = max(debt_s - self._debt_s, 0.0)
            self._deficit_s = max(self._deficit_s + missed_s - DEFICIT_TOLERANCE * elapsed_s, 0.0)
            if self._deficit_s > MAX_DEFICIT_S:
                self._bus.warn_once(
                    f"The watch exceeds --max-cpu {self._max_cores:g}. Receiving the data, scoring the "
                    f"signals and scoring one frame every {self._max_sleep_s:g} s need more than that."
                )
            return max(self._debt_s, 0.0)


class OverloadDetector:
    """Compares each queue's dropped and scored items over consecutive windows of `WINDOW_S`."""

    def __init__(self, queues: Mapping[str, InputQueue], max_cpu: float | None = None) -> None:
        self._queues = queues
        self._limit_text = f" within --max-cpu {max_cpu:g}" if max_cpu else ""
        self._window_starts = {name: (0.0, QueueCounts()) for name in queues}

    def find_overloads(self, now: float, is_final: bool = False) -> list[str]:
        """Return an explanation for each overloaded queue. `is_final` also evaluates a partial window."""
        explanations = []
        for name, queue in self._queues.items():
            (start_time, start_counts), counts = self._window_starts[name], replace(queue.counts)
            dropped, elapsed_s = counts.dropped - start_counts.dropped, now - start_time
            processed = counts.scored + counts.undecodable - start_counts.scored - start_counts.undecodable
            is_complete = elapsed_s >= (MIN_FINAL_WINDOW_S if is_final else WINDOW_S)
            if queue.keeps_latest:
                is_overloaded = is_complete and dropped > processed and processed < MIN_SCORED_FPS * elapsed_s
            else:
                is_overloaded = dropped > 0
            if is_overloaded:
                explanations.append(
                    f"this computer cannot keep up{self._limit_text}: it dropped "
                    f"{format_count(dropped, queue.item_name)} of {name} and scored {processed:,} "
                    f"in {elapsed_s:.1f} s"
                )
            if is_complete or is_overloaded or not counts.received:
                self._window_starts[name] = now, counts
        return explanations
