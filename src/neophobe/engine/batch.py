"""Runs a recording through the pipeline, and collects the result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from neophobe.alarms.events import Event
from neophobe.data import Block
from neophobe.detectors.protocol import EPISODE_ROLE, Explanation, Progress, ignore_progress
from neophobe.engine.pipeline import Pipeline, StepResult
from neophobe.errors import NeophobeError
from neophobe.health.coverage import NORMAL, CoverageGap, CoverageLog, compute_verdict
from neophobe.health.monitor import HealthMonitor
from neophobe.persistence.schema import ModelRecord
from neophobe.recordings import Reader, ReadOptions, open_recording
from neophobe.streams.feed import IGNORED_REASON, ContentFingerprint, Feed, Scope
from neophobe.streams.intervals import Interval
from neophobe.support.compute import Cores
from neophobe.support.formatting import format_count

if TYPE_CHECKING:
    import polars as pl

EPISODE_COLUMNS = {
    "recording": str,
    "start": float,
    "end": float,
    "score": float,
    "verdict": str,
    "hazard": str,
    "why": str,
}
UNKNOWN_PLACE = "(unknown)"  # a key of `Result.places`
MAX_RATE_RATIO = 300  # between a channel's rate and its learned one; time units differ by 1,000
MIN_RATE_SAMPLES = 100
Sink = Callable[[StepResult], None]  # receives every step, in order


@dataclass(frozen=True)
class CheckOptions:
    scope: Scope = field(default_factory=Scope)
    reading: ReadOptions | None = None
    threads: int | None = None
    device: str | None = None

    @property
    def cores(self) -> Cores:
        return Cores.create_for_throughput(self.threads, self.device)

    def open_feed(self, model: ModelRecord, path: Path | Reader) -> Feed:
        recording = open_recording(path, self.reading or ReadOptions())
        return Feed(recording, model.schema, self.scope, watched_streams=model.health_limits.watched_streams)


@dataclass(frozen=True)
class Result:
    name: str
    path: Path
    events: list[Event]  # sorted by start
    stretches: list[Interval]  # the checked intervals: one, or with `when` one each time the condition holds
    warnings: list[str]
    frame_count: int
    sample_count: int
    origin: float | None  # ROS or Unix time of time 0
    places: dict[str, float] = field(default_factory=dict)  # fraction of frames by place, largest first
    scores: pl.DataFrame | None = field(default=None, repr=False)  # the columns of scores.csv
    not_judged: list[CoverageGap] = field(default_factory=list)
    fingerprint: str | None = None  # of the checked data, so unchanged by moving or renaming the file

    @property
    def verdict(self) -> str:
        return compute_verdict(self.events, self.not_judged)

    @property
    def normal(self) -> bool:
        """Whether there is no event and no unexcused gap in coverage."""
        return self.verdict == NORMAL

    @property
    def duration(self) -> float:
        return sum(end - start for start, end in self.stretches)

    def events_in(self, stretch: Interval) -> list[Event]:
        """Return the events that start within `stretch`."""
        return [event for event in self.events if stretch[0] <= event.start <= stretch[1]]

    def compute_verdict_in(self, interval: Interval) -> str:
        gaps = (gap for gap in self.not_judged if gap.overlaps(*interval))
        return compute_verdict(self.events_in(interval), gaps)

    def find_place_event(self, event: Event) -> int | None:
        """Return the index of an unknown-place event on the same stream that overlaps `event`."""
        if event.role is None or event.role.tells_places:
            return None
        for index, other in enumerate(self.events):
            overlaps = other.start <= (event.end or 0.0) and event.start <= (other.end or 0.0)
            if other.role and other.role.tells_places and other.stream == event.stream and overlaps:
                return index
        return None

    def _repr_html_(self) -> str:
        from neophobe.engine.score_table import render_html  # Polars is slow to import

        summary = format_count(len(self.events), "event") if self.events else self.verdict
        notes = [*(f"Not scored: {gap}" for gap in self.not_judged if not gap.excused), *self.warnings]
        return render_html(f"{self.name}: {summary}", self.stretches[-1][1], self.scores, self.events, notes)


def check_recording(
    model: ModelRecord,
    path: Path | Reader,
    options: CheckOptions,
    sinks: Sequence[Sink] = (),
    progress: Progress = ignore_progress,
) -> Result:
    return check_feed(model, options.open_feed(model, path), options.cores, sinks, progress)


def check_feed(
    model: ModelRecord,
    feed: Feed,
    cores: Cores,
    sinks: Sequence[Sink] = (),
    progress: Progress = ignore_progress,
) -> Result:
    """Score all of `feed`, passing each step to the `sinks`. The result has no `scores` table."""
    recording = feed.recording
    feed.require_streams()
    events: list[Event] = []
    segment_ends: dict[float, float] = {}  # by start
    place_counts: Counter[str] = Counter()
    health, fingerprint = HealthMonitor(feed.locate), ContentFingerprint()
    frame_count = sample_count = undecodable_count = 0
    for step in _iter_steps(model, feed, cores, health):
        for sink in sinks:
            sink(step)
        events += [event for event in step.events if event.end is not None]
        for scores in (rows.scores for rows in step.rows if rows.role and rows.role.tells_places):
            places = zip(scores.details, scores.values, strict=True)
            place_counts.update(name if score < 1 else UNKNOWN_PLACE for name, score in places)
        segment_ends[step.block.segment_start] = step.block.until
        frame_count += len(step.block.frames)
        sample_count += len(step.block.times)
        undecodable_count += step.undecodable_count
        fingerprint.add(step.block)
        progress(f"Checking {recording.name}", recording.progress)
    if not frame_count and not sample_count:
        raise _create_no_data_error(feed, undecodable_count)
    segments = list(segment_ends.items())
    _record_unread_data(health.coverage, model, feed, segments)
    return Result(
        recording.name,
        recording.path,
        sorted(events, key=lambda event: event.start),
        segments,
        list(_iter_warnings(model, feed, undecodable_count, str(fingerprint))),
        frame_count,
        sample_count,
        recording.origin,
        {name: count / place_counts.total() for name, count in place_counts.most_common()},
        not_judged=health.coverage.get_entries(),
        fingerprint=str(fingerprint),
    )


def build_episode_table(results: Iterable[Result]) -> pl.DataFrame:
    """Return a row for each checked segment. `score` is the episode detector's, and `verdict` that of all."""
    import polars as pl

    rows = []
    for result in results:
        assert result.scores is not None
        for interval in result.stretches:
            scores = result.scores.filter(pl.col("time").is_between(*interval), detector=EPISODE_ROLE.name)
            events = sorted(result.events_in(interval), key=lambda event: event.role != EPISODE_ROLE)
            explanation = events[0].explanation if events else Explanation("")
            verdict, hazard = result.compute_verdict_in(interval), explanation.facts.get("hazard")
            rows.append((result.name, *interval, scores["score"].max(), verdict, hazard, explanation.text))
    return pl.DataFrame(rows, EPISODE_COLUMNS, orient="row")


def has_whole_episodes(model: ModelRecord, scope: Scope) -> bool:
    """Return whether each segment that `scope` selects is an episode of the kind that `model` learned."""
    return not scope.start and scope.end is None and (scope.when is not None or model.origin.when is None)


def _iter_steps(model: ModelRecord, feed: Feed, cores: Cores, health: HealthMonitor) -> Iterator[StepResult]:
    """Run a new pipeline over each segment of `feed`."""
    pipeline = last_block = None
    is_unit_valid = False
    for block in feed.iter_blocks(pose=True):
        is_unit_valid = is_unit_valid or _validate_time_unit(model, feed, block)
        if pipeline and last_block and block.starts_segment:
            yield pipeline.finish(last_block)
        if pipeline is None or block.starts_segment:
            pipeline = Pipeline(model, block.segment_start, cores, health, feed.scope.max_fps)
            if has_whole_episodes(model, feed.scope):
                pipeline.start_episode(block.segment_start)
        yield pipeline.process(block)
        last_block = block
    if pipeline and last_block:
        yield pipeline.finish(last_block)


def _validate_time_unit(model: ModelRecord, feed: Feed, block: Block) -> bool:
    """Raise NeophobeError if the rate of `block` differs from the learned one as a wrong unit would make it.

    Return False if `block` has too few samples to decide.
    """
    if len(block.times) < MIN_RATE_SAMPLES:
        return False
    has_value = ~np.isnan(block.values)
    column, offset = int(has_value.sum(axis=0).argmax()), len(model.schema.frame_streams)
    rate = model.health_limits.compute_learned_rates(offset)[offset + column]
    if len(steps := np.diff(block.times[has_value[:, column]])) < MIN_RATE_SAMPLES - 1:
        return False
    # The mean tolerates bursts, and the median tolerates gaps. A model of format 1 has no rate.
    if rate and (steps.mean() * rate < 1 / MAX_RATE_RATIO or np.median(steps) * rate > MAX_RATE_RATIO):
        raise NeophobeError(
            f"{feed.recording.path}: the samples of {model.schema.channels[column]} are {steps.mean():.3g} s "
            f"apart, but {1 / rate:.3g} s in the good runs. The timestamps seem to have another unit; for a "
            "table, give --time-unit s, ms, us or ns."
        )
    return True


def _create_no_data_error(feed: Feed, undecodable_count: int) -> NeophobeError:
    path = feed.recording.path
    if undecodable_count:
        return NeophobeError(f"None of the {undecodable_count} frames of {path} can be decoded.")
    if feed.scope.is_unrestricted:
        return feed.create_no_streams_error()
    message = f"{path} has no learned data in the part selected by --from, --to and --when."
    return NeophobeError(" ".join([message, *feed.recording.warnings]))


def _iter_warnings(model: ModelRecord, feed: Feed, undecodable_count: int, fingerprint: str) -> Iterator[str]:
    yield from feed.recording.warnings
    if undecodable_count:
        yield f"Frames skipped as undecodable: {undecodable_count}."
    if model.origin.when and feed.scope.is_unrestricted:
        yield f"The model was learned with --when {model.origin.when}, but the whole recording was checked."
    if model.episode_detector and not has_whole_episodes(model, feed.scope):
        yield "No episode verdict: it needs a whole episode, so no --from or --to, and the learned --when."
    if fingerprint in model.origin.fingerprints:
        name, _ = model.origin.recordings[model.origin.fingerprints.index(fingerprint)]
        yield f"The model learned from this run, as {name}. Only other runs are a fair test."
    if feed.resolver.namespace_notice and not model.schema.namespaced_streams:
        yield feed.resolver.namespace_notice


def _record_unread_data(
    coverage: CoverageLog, model: ModelRecord, feed: Feed, segments: Sequence[Interval]
) -> None:
    """Log what never reached the pipeline: time outside `segments`, and whole streams."""
    start, end = segments[0][0], segments[-1][1]
    for (_, gap_start), (gap_end, _) in pairwise([(0.0, 0.0), *segments]):
        if gap_start < gap_end:
            coverage.add("", gap_start, gap_end, "not asked", excused=True)
    if end >= feed.intervals[-1][1]:
        coverage.add("", end, None, "not asked", excused=True)
    if feed.recording.has_lost_data and end < feed.scope.interval[1]:
        coverage.add("", end, None, "lost")
    for stream in model.health_limits.watched_streams:
        if stream not in feed.watched_streams:
            coverage.add(stream, start, end, "not recorded", excused=True)
    for stream, cause in feed.classify_unscored_streams().items():
        is_ignored = model.origin.left_out.get(stream) == IGNORED_REASON
        coverage.add(stream, start, end, "ignored" if is_ignored else cause, excused=True)
