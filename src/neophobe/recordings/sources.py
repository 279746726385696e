"""Finds the keys, such as `frame_id` or `joint`, that identify which sensor a row or a message came from.

A source key differs from a mode, a counter or a measurement in that its values are concurrent: they are
interleaved from row to row, or each has a block of rows and the blocks overlap in time. Only keys and
timestamps are examined, never measured values. Tables and message topics use the same rule.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from neophobe.data import Array
from neophobe.errors import NeophobeError
from neophobe.recordings.clock import infer_unix_unit
from neophobe.support.limits import MAX_CHANNELS

# From the outermost level to the innermost, which is the order of the keys in a channel's name.
_SOURCE_WORDS = (
    "robot|device|dev|node|source|src|topic|measurement|entity|entitypath",
    "arm|leg|side|body|link|frame(?=id)|childframe",
    "joint|motor|servo|actuator|wheel|can|sensor|imu|esc|instance|inst|core|i|c|id",
    "series|signal|channel|name|tag|key|metric|variable|var|parameter|param|field|quantity|axis|interface",
)
_ID_SUFFIX = "(?:name|id|index|idx|no|nr|num|number|instance)"
_SOURCE_NAMES = [re.compile(f"(?:{words}){_ID_SUFFIX}?") for words in _SOURCE_WORDS]
_RUN_NAME = re.compile(
    f"(?:run|episode|trial|cycle|experiment|session|recording|demo|flight|lap|file|test|boot)(?:count|{_ID_SUFFIX})?"
)
_MIN_COUNTER_MODULUS = 16  # a key that increments through this many values is a sequence number
_MIN_ROUND_ROBIN_CHANGES = 20  # fewer could be in a fixed order by chance


def find_source_keys(
    times: Array,
    candidates: Mapping[str, Array],
    channel_masks: Mapping[str, Array] | None = None,
    warn: Callable[[str], None] | None = None,
) -> tuple[str, ...]:
    """Return the names of the `candidates` that identify a row's source, outermost first.

    `times` (n,) are in any unit, in file order. Each candidate (n,) holds strings or integers.
    `channel_masks` (n,) tell in which rows each channel has a value: sources that have no channel in
    common need no split. `warn` is told of a string key for which the evidence is inconclusive.
    """
    is_text = {name: values.dtype.kind in "OSU" for name, values in candidates.items()}
    names = sorted(
        candidates, key=lambda name: (not is_source_name(name), not is_text[name], _rank_name(name))
    )
    has_value_column = any(map(is_value_column, channel_masks or ()))
    keys: list[str] = []
    groups = np.zeros(len(times), np.int64)
    # Each key is tested within the sources found so far, so a unit column beside a name adds nothing.
    for name in names:
        codes = _encode_values(candidates[name])
        masks = [mask for channel, mask in (channel_masks or {}).items() if channel not in (name, *keys)]
        if (
            channel_masks
            and not has_value_column
            and not any(np.ptp(codes[mask]) for mask in masks if mask.any())
        ):
            continue
        sequence = _KeySequence(times, codes, groups)
        if not sequence.has_recurring_values():
            continue
        if sequence.has_overlapping_blocks():
            is_source = _is_source_in_blocks(name, times)
        elif not sequence.is_interleaved():
            continue
        else:
            is_source = _is_interleaved_source(name, is_text[name], sequence) or (
                is_text[name] and has_value_column
            )
            if not is_source and is_text[name] and warn:
                warn(
                    f"The values of '{name}' alternate. If they name sensors, give --source-column '{name}'."
                )
        if is_source:
            keys.append(name)
            groups = _encode_values(sequence.combine(groups, codes))
    return tuple(sorted(keys, key=_rank_name))


def format_source(key_name: str, value: object) -> str:
    """Return a source's part of a channel name: "left", or "id3" for the integer 3 of the key `id`."""
    return f"{key_name}{value}" if re.fullmatch(r"-?\d+", str(value)) else str(value)


def format_split_hint(names: Iterable[str]) -> str:
    """Suggest `--split-by`, with the first of `names` that is named like a run's identifier."""
    run_names = (name for name in names if _RUN_NAME.fullmatch(_normalize_name(name)))
    return f"If it holds several runs, give --split-by {next(run_names, 'COLUMN')}."


def is_source_name(name: str) -> bool:
    return _rank_name(name)[0] < len(_SOURCE_NAMES)


def is_value_column(name: str) -> bool:
    """Whether `name` is the single column in which a long-format table stores the samples of all sources."""
    return name.lower().strip("_") == "value"


def _is_source_in_blocks(name: str, times: Array) -> bool:
    """Blocks that overlap in time are sources or runs. Runs may all start at 0, but not at one Unix time."""
    if _RUN_NAME.fullmatch(_normalize_name(name)):
        return False
    if is_source_name(name) or infer_unix_unit(float(times[0])):
        return True
    raise NeophobeError(
        f"rows with different values of '{name}' overlap in time. Give --source-column '{name}' if those are "
        f"joints or sensors, --split-by '{name}' if they are runs, or else --source-column none."
    )


def _is_interleaved_source(name: str, is_text: bool, sequence: _KeySequence) -> bool:
    """The less a key's name and type rule out a measurement, the more the timestamps must show."""
    letters, is_named = _normalize_name(name), is_source_name(name)
    if is_named and (is_text or re.search(f".{_ID_SUFFIX}$", letters)):  # `frame_id`, `motor_id`
        return True
    if sequence.measure_simultaneous_fraction() >= (0.5 if is_named or is_text else 0.9):
        return True
    if letters in ("id", "instance"):
        return not sequence.is_counter()
    # `I` and `C` are an autopilot's instance and core, but also common names of measurements.
    return (
        is_text or (is_named and len(letters) > 1 and not sequence.is_counter())
    ) and sequence.is_round_robin()


class _KeySequence:
    """The values of one candidate key in file order, within each of the `groups` that other keys define."""

    def __init__(self, times: Array, codes: Array, groups: Array) -> None:
        order = np.argsort(groups, kind="stable")
        self._value_count = int(codes.max()) + 1
        self._times, self._codes = times[order], codes[order]
        self._sources = self.combine(groups, codes)[order]
        # The following describe the n - 1 transitions from one row to the next.
        is_same_group = np.diff(groups[order]) == 0
        self._steps = np.where(is_same_group, np.diff(self._times), np.nan)
        self._is_change = is_same_group & (np.diff(self._codes) != 0)

    def combine(self, groups: Array, codes: Array) -> Array:
        """Return a distinct integer for each pair of a group and a key value."""
        return groups * self._value_count + codes

    def has_recurring_values(self) -> bool:
        return bool(self._is_change.any()) and self._value_count <= min(MAX_CHANNELS, len(self._times) / 2)

    def has_overlapping_blocks(self) -> bool:
        """Whether each value has one block of rows, and most start before the previous one's midpoint."""
        starts = np.flatnonzero(np.diff(self._sources, prepend=-1))
        if len(starts) > len(np.unique(self._sources[starts])):
            return False
        ends = np.append(starts[1:], len(self._times)) - 1
        midpoints = (self._times[starts] + self._times[ends]) / 2
        overlaps = (self._times[starts[1:]] < midpoints[:-1])[self._is_change[ends[:-1]]]
        return bool(overlaps.mean() >= 0.5)

    def is_interleaved(self) -> bool:
        """Whether many runs of equal values last a single timestamp, unlike those of a mode.

        Of two sources at different rates, the slower one contributes half of the runs.
        """
        changes = np.flatnonzero(self._is_change)
        advance_counts = np.cumsum((self._steps > 0) & ~self._is_change)[changes]
        is_instantaneous = (np.diff(advance_counts, prepend=0) == 0) | (self._steps[changes] < 0)
        return len(changes) >= self._value_count and bool(is_instantaneous.mean() >= 0.4)

    def measure_simultaneous_fraction(self) -> float:
        """Return the mean fraction of the values that one sampling instant holds; 0 if they repeat within it.

        Rows belong to one instant if their step is under half of what evenly spaced sources would have.
        """
        order = np.argsort(self._sources, kind="stable")
        periods = np.diff(self._times[order])[np.diff(self._sources[order]) == 0]
        is_simultaneous = abs(self._steps) < np.median(abs(periods)) / (2 * self._value_count)
        instants = np.cumsum(np.append(True, ~is_simultaneous))
        repeat_count = len(instants) - len(np.unique(self.combine(instants, self._codes)))
        is_common = is_simultaneous.sum() >= 0.3 * self._is_change.sum()
        if not is_common or repeat_count > 0.1 * is_simultaneous.sum():
            return 0.0
        return len(instants) / int(instants[-1]) / self._value_count

    def is_round_robin(self) -> bool:
        """Whether most rows are followed by the commonest successor of their value, other than itself."""
        changes = np.flatnonzero(self._is_change)
        pairs, counts = np.unique(
            self.combine(self._codes[changes], self._codes[changes + 1]), return_counts=True
        )
        max_counts = np.zeros(self._value_count)
        np.maximum.at(max_counts, pairs // self._value_count, counts)
        has_enough_rows = len(changes) >= max(_MIN_ROUND_ROBIN_CHANGES, 4 * self._value_count)
        return has_enough_rows and bool(max_counts.sum() >= 0.75 * len(self._steps))

    def is_counter(self) -> bool:
        return self._value_count >= _MIN_COUNTER_MODULUS and bool(np.mean(np.diff(self._codes) == 1) > 0.5)


def _encode_values(values: Array) -> Array:
    """Return the rank of each of `values` among the distinct ones."""
    return np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)[1]


def _rank_name(name: str) -> tuple[int, str]:
    """Return a sort key: the level in _SOURCE_WORDS, or their count if there is no match, then `name`."""
    letters = _normalize_name(name)
    levels = (level for level, pattern in enumerate(_SOURCE_NAMES) if pattern.fullmatch(letters))
    return next(levels, len(_SOURCE_NAMES)), name


def _normalize_name(name: str) -> str:
    """Return the last component of `name` in lowercase letters and digits. `motor1` is not a source word."""
    return re.sub(r"[\W_]", "", re.sub(r"^.*(\.|header/)", "", name.lower()))
