"""Time units, the validation of timestamps, and their conversion to seconds from a recording's start."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from neophobe.data import Array
from neophobe.errors import NeophobeError
from neophobe.recordings.reader import Reader

NANOSECONDS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
DAY_NS = 86_400 * 10**9
CLOSED_JUMP_NS = 10**6  # the step that replaces a clock jump
UNSET_TIMESTAMP_NS = 1  # ROS time is 0 before a simulator's first `/clock`, which ROS 1 writes as 1 ns
# A step is a gap if it exceeds both of these.
MIN_GAP_PERIODS = 5
MIN_GAP_S = 0.1
REORDER_WINDOW_NS = 10**9  # a row that is later than this is not sorted into place
MAX_RATE_HZ = 1e6
_MAX_PERIOD_S = 3600
_MAX_RESETS = 3
_MAX_UNORDERED_FRACTION, _MIN_UNORDERED_COUNT = 0.05, 5  # a clock that exceeds both is refused
_CONTEXT_ROWS = 64  # rows of the previous chunk that the next is compared with
_MAX_SILENCE_S = 5  # a longer interval without any message separates clocks
_YEAR_2000_S, _YEAR_2100_S = 946_684_800, 4_102_444_800
_PERIOD_SAMPLE_SIZE = 100  # timestamps from which the sampling period is estimated


def infer_unix_unit(value: float) -> str | None:
    """Return the unit in which `value` is a Unix time in the years 2000 to 2099, or None."""
    units = NANOSECONDS_PER_UNIT.items()
    return next((unit for unit, scale in units if _YEAR_2000_S <= value * scale / 1e9 < _YEAR_2100_S), None)


def find_start_after_unset(reader: Reader, start: int, stamps: Iterable[Array]) -> int:
    """Return time 0, in nanoseconds, of a recording whose first timestamps are unset.

    It is just before the first valid timestamp if a gap precedes that, and otherwise `start`.
    """
    valid = np.empty(0, np.int64)
    for chunk in stamps:
        valid = np.concatenate([valid, np.unique(chunk[chunk > UNSET_TIMESTAMP_NS])[:_PERIOD_SAMPLE_SIZE]])
        if len(valid) >= _PERIOD_SAMPLE_SIZE:
            break
    if not len(valid):
        reader.warn("Every message is stamped 0; a simulated clock may never have started.")
    if len(valid) < 2 or valid[0] <= max(MIN_GAP_PERIODS * np.quantile(np.diff(valid), 0.9), MIN_GAP_S * 1e9):
        return start
    reader.warn(
        f"Some messages are stamped 0, from before the clock began at {valid[0] / 1e9:.1f} s. "
        "They were moved to just before that time."
    )
    return int(valid[0]) - CLOSED_JUMP_NS


def require_plausible_rate(
    times_ns: Array, description: str, max_rate_hz: float = MAX_RATE_HZ, advice: str = ""
) -> None:
    """Raise NeophobeError if the steps of `times_ns` are too short or long, which suggests a wrong unit."""
    steps = np.diff(times_ns) / 1e9
    if len(steps := steps[steps > 0]) < 10:
        return
    # The high quantile tolerates samples that arrive in bursts.
    period, long_period = np.quantile(steps, [0.5, 0.99])
    if long_period * max_rate_hz < 0.999 or period > _MAX_PERIOD_S:
        raise NeophobeError(
            f"{description} are {period:.3g} s apart, which is not a plausible sampling period. {advice}"
        )


def find_common_interval(streams: Sequence[Array]) -> tuple[int, int]:
    """Return the first and last timestamp, in nanoseconds, of the clock that most of `streams` use.

    The timeline is split wherever all streams are silent. The segment with the most streams, and any other
    in which the majority of those continue, belong to that clock.
    """
    merged = np.sort(np.concatenate(streams))
    gaps = np.flatnonzero(np.diff(merged) > _MAX_SILENCE_S * 10**9)
    starts, ends = merged[np.append(0, gaps + 1)], merged[np.append(gaps, -1)]
    # (streams, segments). A single message may be a stale value.
    is_active = np.array(
        [np.searchsorted(times, ends, "right") - np.searchsorted(times, starts) > 1 for times in streams]
    )
    reference = is_active[:, np.argmax(is_active.sum(axis=0))]
    is_common = 2 * is_active[reference].sum(axis=0) > reference.sum() - (not reference.any())
    return int(starts[is_common][0]), int(ends[is_common][-1])


class ClockValidator:
    """Checks the order of timestamps during one pass, and reports each repair with its row.

    An isolated outlier is dropped. A backward step after which the clock continues is a reset: later rows
    are shifted forward. Any other late row is left to be sorted. Frequent resets or late rows are refused.
    """

    def __init__(
        self, description: str, advice: str, warn: Callable[[str], None], is_concatenated: bool = False
    ) -> None:
        """If `is_concatenated`, each group of rows may start the clock again, and a reset is refused."""
        self._description, self._advice, self._warn = description, advice, warn
        self._is_concatenated = is_concatenated
        self._offset_ns = self._reset_count = self._unordered_count = 0
        self._context = np.empty((3, 0), np.int64)

    def repair(self, timestamps: Array, row_numbers: Array, groups: Array) -> tuple[Array, Array]:
        """Return the next chunk's repaired nanosecond `timestamps`, and the mask of the rows that remain.

        `groups` identify each row's source. Sources may lag each other by up to REORDER_WINDOW_NS.
        """
        context_count = self._context.shape[1]
        rows = np.hstack([self._context, [timestamps + self._offset_ns, row_numbers, groups]])
        is_kept = np.ones(rows.shape[1], bool)
        if (np.diff(rows[0]) < 0).any():
            outliers = _find_outliers(rows[0])
            if len(outliers := outliers[outliers >= context_count]):
                self._warn(
                    f"Rows were skipped in which {self._description} are far from both neighbours, "
                    f"first at row {rows[1, outliers[0]]}."
                )
            is_kept[outliers] = False
            rows = rows[:, is_kept]
            self._remove_resets(rows[0], rows[1], rows[2], context_count)
        self._context = rows[:, -_CONTEXT_ROWS:].copy()
        return rows[0, context_count:], is_kept[context_count:]

    def _remove_resets(
        self, timestamps: Array, row_numbers: Array, groups: Array, context_count: int
    ) -> None:
        """Shift `timestamps` in place, and report the late rows that remain."""
        previous, following = _link_rows(groups)
        while True:
            steps = timestamps - timestamps[previous]
            maxima = timestamps[previous] if self._is_concatenated else np.maximum.accumulate(timestamps)
            is_persistent = (steps < 0) & (timestamps[following] < timestamps[previous[previous]])
            is_persistent &= (following != np.arange(len(steps))) & (previous[previous] != previous)
            if not len(resets := np.flatnonzero(is_persistent | (timestamps < maxima - REORDER_WINDOW_NS))):
                break
            step = int(maxima[resets[0]] - timestamps[resets[0]])
            message = f"{self._description} step back by {step / 1e9:.3g} s at row {row_numbers[resets[0]]}"
            self._reset_count += 1
            if self._reset_count > (0 if self._is_concatenated else _MAX_RESETS):
                raise NeophobeError(f"{message}, which is reset number {self._reset_count}. {self._advice}")
            self._warn(f"Later rows were shifted forward, since {message}. {self._advice}")
            step += max(int(np.median(np.abs(np.diff(timestamps)))), 1)
            timestamps[resets[0] :] += step
            self._offset_ns += step
        if len(late_rows := row_numbers[context_count:][steps[context_count:] < 0]):
            self._unordered_count += len(late_rows)
            message = f"{self._description} are out of order at row {late_rows[0]}"
            if self._unordered_count > max(_MAX_UNORDERED_FRACTION * row_numbers[-1], _MIN_UNORDERED_COUNT):
                raise NeophobeError(f"{message} and {self._unordered_count - 1:,} others. {self._advice}")
            if self._unordered_count == len(late_rows):
                self._warn(f"Rows were sorted, since {message}.")


def _find_outliers(timestamps: Array) -> Array:
    """Return the indices of single timestamps that are far from two neighbours that are in order."""
    before, current, after = timestamps[:-2], timestamps[1:-1], timestamps[2:]
    is_far = (current < before - REORDER_WINDOW_NS) | (current > after + REORDER_WINDOW_NS)
    return np.flatnonzero(is_far & (after >= before) & (after - before <= REORDER_WINDOW_NS)) + 1


def _link_rows(groups: Array) -> tuple[Array, Array]:
    """Return the index of each row's predecessor and successor in its group, or its own if there is none."""
    order = np.argsort(groups, kind="stable")
    links = np.flatnonzero(np.diff(groups[order]) == 0)
    previous, following = np.arange(len(groups)), np.arange(len(groups))
    previous[order[links + 1]], following[order[links]] = order[links], order[links + 1]
    return previous, following


class RelativeClock:
    """Converts sorted nanosecond timestamps to seconds from `start`, during one pass over a recording."""

    def __init__(self, reader: Reader, start: int) -> None:
        self._reader = reader
        self._start_ns = self._offset_ns = self._previous_ns = start

    def to_seconds(self, stamps: Array) -> Array:
        """Convert the next `stamps`. A jump of over a day, as when a clock is set after boot, is removed."""
        stamps = np.maximum(stamps, self._start_ns)
        steps = np.diff(stamps, prepend=self._previous_ns)
        removed_ns = np.cumsum(np.where(steps > DAY_NS, steps - CLOSED_JUMP_NS, 0))
        times = (stamps - removed_ns - self._offset_ns) / 1e9
        if removed_ns[-1]:
            jump_time = times[np.argmax(removed_ns > 0)]
            self._reader.warn(f"The clock jumps by over a day at {jump_time:.1f} s. The jump was removed.")
            self._offset_ns += int(removed_ns[-1])
            if infer_unix_unit(self._offset_ns) == "ns":
                self._reader.origin = self._offset_ns / 1e9
        self._previous_ns = int(stamps[-1])
        return times
