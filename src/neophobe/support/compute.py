"""Distributes work over CPU cores, and detects a fork that would deadlock Polars."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TypeVar

from neophobe.data import Frame
from neophobe.errors import CorruptFrameError, NeophobeError

Item = TypeVar("Item")
Output = TypeVar("Output")

MAX_DEFAULT_CORES = 8  # more gain little, and each worker holds a frame's activations


def count_usable_cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, MAX_DEFAULT_CORES)


def _resolve_thread_count(threads: int | None) -> int:
    if threads is not None and threads < 0:
        raise NeophobeError(f"`threads` must be positive, or None for all cores, not {threads}.")
    return threads or count_usable_cores()


@dataclass(frozen=True)
class Cores:
    workers: int = 1  # frames processed concurrently
    threads: int = 1  # for each network pass
    device: str | None = None  # "cpu" or "cuda"; by default, the environment variable NEOPHOBE_DEVICE

    @classmethod
    def create_for_throughput(cls, count: int | None = None, device: str | None = None) -> Cores:
        """Process one frame per core, which is more efficient than parallelizing within a frame."""
        return cls(_resolve_thread_count(count), 1, device)

    @classmethod
    def create_for_latency(cls, count: int | None = None, device: str | None = None) -> Cores:
        """Process one frame at a time on all cores."""
        return cls(1, _resolve_thread_count(count), device)

    def map(self, function: Callable[[Item], Output], items: Sequence[Item]) -> list[Output]:
        if self.workers == 1 or len(items) < 2:
            return [function(item) for item in items]
        # No thread outlives the call, since a forked child would wait for it forever.
        with ThreadPoolExecutor(self.workers, thread_name_prefix="neophobe") as pool:
            return list(pool.map(function, items))


def filter_decodable(frames: Sequence[Frame], cores: Cores) -> list[Frame]:
    """Decode `frames` in parallel, and return those that succeed."""

    def try_decode(frame: Frame) -> bool:
        try:
            return bool(frame.payload.nbytes)
        except CorruptFrameError:
            return False

    return list(compress(frames, cores.map(try_decode, frames)))


class _ForkDetector:
    """Records whether this process was forked while Polars had threads, which the child then lacks."""

    def __init__(self) -> None:
        self._had_threads = self.lost_threads = False
        if sys.platform == "linux":  # elsewhere Python does not fork by default
            os.register_at_fork(before=self._detect_threads, after_in_child=self._mark_child)

    def _detect_threads(self) -> None:
        for name in Path("/proc/self/task").glob("*/comm") if "polars" in sys.modules else ():
            with suppress(OSError):  # that thread has just ended
                self._had_threads |= name.read_bytes() == b"polars-0\n"

    def _mark_child(self) -> None:
        self.lost_threads = self._had_threads


_FORK_DETECTOR = _ForkDetector()


def require_polars_threads() -> None:
    """Raise if a Polars call would deadlock in this process."""
    if _FORK_DETECTOR.lost_threads:
        raise NeophobeError(
            "This process was forked after Polars had started its threads, and would hang. "
            'Start it with multiprocessing.get_context("spawn").'
        )
