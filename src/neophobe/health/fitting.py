"""Learns each source's rate, and how long it may normally be silent, frozen or slow.

A pause is normal only if it recurs, so a minority of flawed runs raises no limit and is named in a warning.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, groupby

import numpy as np

from neophobe.data import Array, Block
from neophobe.detectors.protocol import Progress, ignore_progress
from neophobe.health.limits import (
    FROZEN,
    MIN_CHANNEL_RATE_FRACTION,
    MIN_FRAME_RATE_FRACTION,
    SILENT,
    SLOW,
    SYMPTOMS,
    HealthLimits,
    SymptomTracker,
    get_source_indices,
    get_source_names,
)
from neophobe.health.slots import Slot, SlotAggregator, SlotTiming
from neophobe.streams.schema import StreamSchema
from neophobe.support.formatting import format_list

TIMING = SlotTiming()
FRAME_STREAM, CHANNEL, WATCHED = 0, 1, 2  # source kinds
MIN_RATE_FRACTIONS = np.array([MIN_FRAME_RATE_FRACTION, MIN_CHANNEL_RATE_FRACTION, 0.0])  # by source kind

BASE_TIMEOUT_S = 1.0  # of a source that never paused
TIMEOUT_FACTORS = np.array([[2.0], [3.0], [2.0]])  # on the longest normal pause, by symptom
MIN_OCCURRENCES = 3  # for a pause to count as recurring
MIN_RUN_FRACTIONS = np.array([[0.25], [0.05], [0.25]])  # likewise; a plateau may belong to one rare task
MIN_HOLD_S = 1.0  # a channel that is constant this long in motion is a mode, a set point or an idle joint
MIN_FROZEN_SAMPLES = 3  # a slow stream may repeat fewer by chance
SHORT_RUN_S = 300.0  # a single shorter run cannot show what recurs
MAX_SHORT_RUN_BREAK_S, MAX_SHORT_RUN_FRAME_BREAK_S = 60.0, 5.0  # without and with frame streams
MIN_GAPS_S = np.array([[1.0], [1.5]]) * TIMING.slot_s  # silent, frozen
GAP_FACTOR = 2.5  # on the period, so that one lost sample is never a gap
MIN_STEADY_MESSAGES, MAX_STEADY_PERIODS = 5, 3  # per run, and per pause

NOISE_WINDOW_SLOTS = 8  # the window with the smallest changes estimates a channel's noise
MOTION_NOISE_FACTOR = 8.0
MIN_MOTION_FRACTION, MAX_MOTION_FRACTION = 0.03, 0.1  # of the channel's standard deviation

NamedRun = tuple[str, Callable[[], Iterable[Block]]]  # its frames need only timestamps and fingerprints
SlotSegments = Iterator[tuple[float, Iterator[tuple[Slot, Array]]]]  # start, and slots with `is_counted`


def fit_health_limits(
    schema: StreamSchema,
    runs: Sequence[NamedRun],
    watch_candidates: Mapping[str, bool],
    warn: Callable[[str], None] = lambda message: None,
    progress: Progress = ignore_progress,
) -> HealthLimits:
    """Fit the limits in two passes over `runs`: rates and motion thresholds, then pauses.

    `watch_candidates` maps unlearned streams to whether they are required. The steady ones are watched.
    """
    sizes = [len(schema.frame_streams), len(schema.channels), len(watch_candidates)]
    kinds = np.repeat([FRAME_STREAM, CHANNEL, WATCHED], sizes)

    def iter_runs(task: str) -> Iterator[SlotSegments]:
        for index, (_, iter_blocks) in enumerate(runs):
            progress(task, index / len(runs))
            yield _iter_slot_segments(schema, watch_candidates, iter_blocks())

    counts = [RunCounts(len(kinds)) for _ in runs]
    first_pass = zip(counts, iter_runs("Learning the streams' rates"), strict=True)
    motion_thresholds = fit_motion_thresholds(
        schema, (run_counts.accumulate(slots) for run_counts, run in first_pass for _, slots in run)
    )
    baseline_silence_s = 2 * _compute_median_silence(counts) + TIMING.slot_s
    durations = np.array([run.compute_duration(baseline_silence_s) for run in counts])
    sample_counts = np.array([run.sample_counts for run in counts])
    rates = _compute_majority(
        sample_counts / np.maximum(durations, TIMING.slot_s)[:, None], sample_counts > 0
    )
    periods = np.divide(1, rates, out=np.zeros_like(rates), where=rates > 0)

    unset, min_rates = np.empty(0), MIN_RATE_FRACTIONS[kinds] * rates
    limits = HealthLimits(
        unset, unset, min_rates, unset, motion_thresholds, {}, baseline_silence_s, np.inf, TIMING
    )
    symptoms = [RunSymptoms(run, limits) for run in iter_runs("Learning normal pauses")]
    limits = _fit_timeouts(limits, symptoms, kinds, periods, durations)

    # A stream is steady if, in most runs, it has at most two long pauses that total a quarter of the run.
    silences = np.array([run.total_s[:, SILENT] for run in symptoms])
    is_steady = sample_counts >= MIN_STEADY_MESSAGES
    is_steady &= silences[:, -1] <= BASE_TIMEOUT_S + MAX_STEADY_PERIODS * periods
    is_steady &= silences[:, 0] + silences[:, 1] <= durations[:, None] / 4 + 2 * periods
    is_counted = np.array([run.is_counted for run in counts])
    is_kept = (kinds != WATCHED) | (_compute_majority(is_steady * 1.0, is_counted) > 0)
    limits = replace(
        limits,
        watched_streams=dict(compress(watch_candidates.items(), is_kept[kinds == WATCHED])),
        timeouts_s=limits.timeouts_s[:, is_kept],
        motion_gated=limits.motion_gated[:, is_kept],
        min_rates=limits.min_rates[is_kept],
        max_gaps_s=limits.max_gaps_s[:, is_kept],
    )
    named_symptoms = zip((name for name, _ in runs), symptoms, strict=True)
    for fault, names in _find_faults(schema, limits, named_symptoms, is_kept).items():
        warn(f"{fault} in {format_list(names, 3)}. That does not recur, so it was not learned as normal.")
    return limits


class RunCounts:
    """The amount of data in one run."""

    def __init__(self, source_count: int) -> None:
        self.sample_counts = np.zeros(source_count)
        self.is_counted = np.zeros(source_count, bool)
        self.silences: Counter[float] = Counter()  # histogram of the silence before each non-empty slot

    def accumulate(self, slots: Iterable[tuple[Slot, Array]]) -> Iterator[Slot]:
        """Count each slot while yielding it."""
        silence_s = 0.0
        for slot, self.is_counted in slots:
            self.sample_counts += slot.usable
            if slot.usable.any():
                self.silences[silence_s] += 1
            silence_s = 0.0 if slot.usable.any() else silence_s + slot.duration
            yield slot

    def compute_duration(self, baseline_silence_s: float) -> float:
        """Return the run's length in seconds, without its breaks."""
        return sum(
            count * (min(silence_s, baseline_silence_s) + TIMING.slot_s)
            for silence_s, count in self.silences.items()
        )


class _LongestDurations:
    """The `MIN_OCCURRENCES` longest durations in each cell of an array, longest first."""

    def __init__(self, *shape: int) -> None:
        self.durations, self._current = np.zeros((MIN_OCCURRENCES, *shape)), np.zeros(shape)

    def track(self, current: Array | float) -> None:
        """Take running durations. One that decreases has ended."""
        self.add(self._current * (current < self._current))
        self._current = np.broadcast_to(current, self._current.shape)

    def add(self, durations: Array) -> None:
        if (durations > self.durations[-1]).any():
            self.durations = np.sort([*self.durations, durations], axis=0)[:0:-1]


class RunSymptoms:
    """One run's longest values of `SymptomTracker`'s durations, on a first axis of `MIN_OCCURRENCES`."""

    def __init__(self, segments: SlotSegments, limits: HealthLimits) -> None:
        source_count = len(limits.min_rates)
        pauses, gaps = _LongestDurations(3, 3, source_count), _LongestDurations(2, source_count)
        breaks = _LongestDurations(1)
        self.received, self.max_stationary_s = np.zeros(source_count, bool), 0.0
        for start, slots in segments:
            tracker, end = SymptomTracker(limits, start), start
            for slot, is_counted in slots:
                tracker.feed(slot, is_counted)
                pauses.track(np.array([tracker.total_s, tracker.in_motion_s, tracker.while_stationary_s]))
                breaks.track(tracker.break_s)
                gaps.add(tracker.gaps_s)
                end, self.max_stationary_s = slot.end, max(self.max_stationary_s, tracker.stationary_s)
            gaps.add(end - tracker.last_update_times)
            pauses.track(0.0)
            breaks.track(0.0)
            self.received |= tracker.ever_received
        self.total_s, self.in_motion_s, self.while_stationary_s = pauses.durations.swapaxes(0, 1)
        self.gaps_s, self.breaks_s = gaps.durations, breaks.durations


def fit_motion_thresholds(schema: StreamSchema, segments: Iterable[Iterable[Slot]]) -> Array:
    """Return the (channels,) change between slots that counts as motion; infinite for a constant channel."""
    count = len(schema.channels)
    noise, low, high = np.full(count, np.inf), np.full(count, np.nan), np.full(count, np.nan)
    sign_correlation = np.zeros(count)  # of consecutive changes: positive for motion, negative for noise
    for segment in segments:
        window: deque[Array] = deque(maxlen=NOISE_WINDOW_SLOTS)
        for slot in segment:
            low, high = np.fmin(low, slot.level), np.fmax(high, slot.level)
            if window:
                sign_correlation += np.nan_to_num(np.sign(slot.level_change) * np.sign(window[-1]))
            window.append(slot.level_change)
            if len(window) == NOISE_WINDOW_SLOTS:
                noise = np.fmin(noise, np.fmax.reduce(np.abs(window)))
    deviation = (high - low) / 4  # range rule for the standard deviation
    # If the robot never stopped, `noise` measures motion, so the threshold needs an upper limit.
    upper_limit = np.where(sign_correlation > 0, MAX_MOTION_FRACTION * deviation, np.inf)
    thresholds = MOTION_NOISE_FACTOR * np.where(np.isinf(noise), 0.0, noise)
    return np.where(deviation > 0, np.clip(thresholds, MIN_MOTION_FRACTION * deviation, upper_limit), np.inf)


def _fit_timeouts(
    limits: HealthLimits, runs: Sequence[RunSymptoms], kinds: Array, periods: Array, durations: Array
) -> HealthLimits:
    """Return `limits` with its timeouts, motion gates, and maximum gaps and break filled in."""
    gated = _find_motion_gated(runs, periods)
    gated[SILENT, kinds == FRAME_STREAM] = False  # a stationary robot still needs its cameras
    received = np.array([run.received for run in runs])[:, None]  # a run without the source has no vote
    all_runs = np.ones((len(runs), 1), bool)
    pauses = np.array([np.where(gated, run.in_motion_s, run.total_s) for run in runs])
    breaks, gaps = np.array([run.breaks_s for run in runs]), np.array([run.gaps_s for run in runs])
    normal_pause = _find_longest_recurring(pauses, received, MIN_RUN_FRACTIONS)
    normal_break = _find_longest_recurring(breaks, all_runs, MIN_RUN_FRACTIONS[SILENT])
    normal_gap = _find_longest_recurring(gaps, received, MIN_RUN_FRACTIONS[:SLOW])
    if len(runs) == 1 and durations[0] < SHORT_RUN_S:
        normal_pause = _find_longest_below(pauses, received, np.inf)
        normal_gap = _find_longest_below(gaps, received, np.inf)
        max_break_s = MAX_SHORT_RUN_FRAME_BREAK_S if FRAME_STREAM in kinds else MAX_SHORT_RUN_BREAK_S
        normal_break = np.maximum(normal_break, _find_longest_below(breaks, all_runs, max_break_s))

    base_s = BASE_TIMEOUT_S + TIMING.stationary_after_s * gated
    base_s[FROZEN] = np.maximum(base_s[FROZEN], MIN_FROZEN_SAMPLES * periods)
    # Pauses below the timeout of the recurring ones are normal too, and show the random variation.
    recurring_timeouts_s = base_s + TIMEOUT_FACTORS * normal_pause
    timeouts_s = base_s + TIMEOUT_FACTORS * _find_longest_below(pauses, received, recurring_timeouts_s)
    may_be_constant = kinds == WATCHED
    holds = normal_pause[FROZEN] - 1.5 * TIMING.stationary_after_s * gated[FROZEN] >= MIN_HOLD_S
    may_be_constant[kinds == CHANNEL] = holds[kinds == CHANNEL] | np.isinf(limits.motion_thresholds)
    timeouts_s[FROZEN, may_be_constant] = np.inf

    gap_limit_s = np.minimum(timeouts_s[:SLOW], MIN_GAPS_S + TIMEOUT_FACTORS[:SLOW] * normal_gap)
    longest_gap = _find_longest_below(gaps, received, gap_limit_s)
    max_gaps_s = np.minimum(GAP_FACTOR * longest_gap, longest_gap + MIN_GAPS_S)
    max_gaps_s = np.maximum(np.maximum(max_gaps_s, GAP_FACTOR * periods), MIN_GAPS_S)
    max_gaps_s[gated[:SLOW] | np.isinf(timeouts_s[:SLOW]) | (kinds == WATCHED)] = np.inf
    return replace(
        limits,
        timeouts_s=timeouts_s,
        motion_gated=gated,
        max_gaps_s=max_gaps_s,
        max_break_s=float(TIMEOUT_FACTORS[SILENT, 0] * normal_break[0]),
    )


def _find_motion_gated(runs: Sequence[RunSymptoms], periods: Array) -> Array:
    """Return (symptoms, sources) booleans: whether the source pauses when the robot is stationary."""
    stationary_s = np.array([run.max_stationary_s for run in runs])[:, None, None]
    votes = (stationary_s >= TIMING.stationary_after_s / 2) & np.array([[run.received] for run in runs])
    pauses = np.array([run.while_stationary_s for run in runs])
    sustained_s = _compute_majority(pauses[:, 0] * (pauses[:, 0] >= stationary_s / 2), votes)
    min_pause_s = np.full(sustained_s.shape, TIMING.stationary_after_s / 2)
    min_pause_s[SILENT] += periods  # a slow stream's period is not a pause
    return np.maximum(_find_longest_recurring(pauses, votes, MIN_RUN_FRACTIONS), sustained_s) >= min_pause_s


def _compute_median_silence(runs: Iterable[RunCounts]) -> float:
    histogram = sum((run.silences for run in runs), Counter({0.0: 1}))
    lengths = sorted(histogram)
    return lengths[np.cumsum([histogram[length] for length in lengths]).searchsorted(histogram.total() / 2)]


def _compute_majority(values: Array, votes: Array, quorum: Array | float = np.inf) -> Array:
    """Return the largest value that over half of the voting runs, or `quorum` runs, reach along axis 0."""
    votes = np.broadcast_to(votes, values.shape)
    descending = -np.sort(-values * votes, axis=0)
    rank = np.minimum(votes.sum(axis=0) // 2, quorum - 1).astype(int)
    return np.take_along_axis(descending, rank[None], axis=0)[0]


def _find_longest_recurring(pauses: Array, votes: Array, run_fraction: Array) -> Array:
    """Return the longest of the (runs, MIN_OCCURRENCES, ...) `pauses` that recurs.

    It must occur in most runs, or in `run_fraction` of many runs, or repeatedly within one or two runs.
    """
    voter_count = votes.sum(axis=0)
    quorum = np.maximum(MIN_OCCURRENCES, np.ceil(run_fraction * voter_count))
    across_runs = _compute_majority(pauses[:, 0], votes, quorum)
    pooled = np.sort((pauses * votes[:, None]).reshape(-1, *pauses.shape[2:]), axis=0)[-MIN_OCCURRENCES]
    return np.maximum(across_runs * (voter_count > 1), pooled * (voter_count < MIN_OCCURRENCES))


def _find_longest_below(pauses: Array, votes: Array, limit: Array | float) -> Array:
    return (pauses * votes[:, None] * (pauses < limit)).max(axis=(0, 1))


def _find_faults(
    schema: StreamSchema, limits: HealthLimits, runs: Iterable[tuple[str, RunSymptoms]], is_kept: Array
) -> dict[str, list[str]]:
    """Return each health fault that `check` would report in the good runs, with the runs that have it."""
    faults: dict[str, list[str]] = {}
    names = get_source_names(schema, limits.watched_streams)
    for run_name, run in runs:
        pauses = np.where(limits.motion_gated, run.in_motion_s[0][:, is_kept], run.total_s[0][:, is_kept])
        pauses = pauses * run.received[is_kept]
        silence_s = run.breaks_s.max() + limits.baseline_silence_s
        if silence_s >= limits.max_break_s + limits.timeouts_s[SILENT].min():
            faults.setdefault("All streams: silent", []).append(f"{run_name} ({silence_s:,.1f} s)")
        for stream, sources in get_source_indices(schema, limits.watched_streams).items():
            excess = (pauses * (pauses >= limits.timeouts_s))[:, sources]
            if excess.any():
                symptom = int(excess.max(axis=1).argmax())
                failed = names[sources[excess[symptom] > 0]].tolist()
                subject = stream if excess[symptom].all() else format_list(failed, 3)
                fault = f"{subject}: {SYMPTOMS[symptom]}"
                faults.setdefault(fault, []).append(f"{run_name} ({excess.max():,.1f} s)")
    return faults


def _iter_slot_segments(
    schema: StreamSchema, watched_streams: Collection[str], blocks: Iterable[Block]
) -> SlotSegments:
    def iter_slots(segment: Iterable[Block], aggregator: SlotAggregator) -> Iterator[tuple[Slot, Array]]:
        return ((slot, aggregator.is_counted) for block in segment for slot in aggregator.feed(block))

    for start, segment in groupby(blocks, key=lambda block: block.segment_start):
        yield start, iter_slots(segment, SlotAggregator(schema, watched_streams, TIMING, start))
