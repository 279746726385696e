"""Detects that the timestamps given to a `Monitor` stop or barely advance, so that no alarm could rise.

Data may be fed faster or slower than real time, and at a higher rate than was learned. A clock therefore
counts as stuck only if it fails to advance over more calls than a real source could make.
"""

from __future__ import annotations

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass

MIN_ADVANCE_S = 0.1  # a clock that has advanced this much is running
TIMEOUT_S, MIN_CALL_COUNT = 2.0, 5  # real time and number of calls allowed for that advance


@dataclass(frozen=True)
class CallLimits:
    """Upper bounds on the calls that a real source makes for one kind of data."""

    max_rate: float  # calls per second of the caller's clock
    max_simultaneous_calls: float  # with one timestamp, from a coarse clock


FRAME_LIMITS = CallLimits(400, 20)
SAMPLE_LIMITS = CallLimits(5000, 200)
TICK_LIMITS = CallLimits(1000, math.inf)


@dataclass
class _Window:
    start_timestamp: float  # on the caller's clock
    start_real_time: float
    call_count: int = 0


class ClockWatchdog:
    def __init__(self) -> None:
        self._windows: dict[Hashable, _Window] = {}  # by source, since its clock last advanced

    def check_timestamp(
        self, source: Hashable, timestamp: float, limits: CallLimits, normal_rate: float
    ) -> str:
        """Count one call, and return a description of the fault if the clock is stuck, or else "".

        Up to `normal_rate` calls per second are always accepted; pass 0 if the source's rate is unknown.
        """
        real_time, window = time.monotonic(), self._windows.get(source)
        if window:
            window.call_count += 1
            advance_s, count = timestamp - window.start_timestamp, window.call_count
            if advance_s < min(MIN_ADVANCE_S, count / (normal_rate or limits.max_rate)):
                timed_out = count >= MIN_CALL_COUNT and real_time - window.start_real_time >= TIMEOUT_S
                if timed_out or count >= max(limits.max_simultaneous_calls, limits.max_rate * advance_s):
                    return (
                        f"the timestamps advanced by {max(advance_s, 0.0):.3g} s in {count:,} calls: "
                        "the clock has stopped, or is not in seconds"
                    )
                return ""
        self._windows[source] = _Window(timestamp, real_time)
        return ""
