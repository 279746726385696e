"""Builds the training set: runs with one stream schema, without duplicates, cached for repeated passes."""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from neophobe.data import Array, Block, Frame, Run
from neophobe.detectors.protocol import Progress
from neophobe.errors import NeophobeError
from neophobe.imaging.bit_depth import estimate_pixel_range
from neophobe.recordings import Reader, ReadOptions
from neophobe.streams.feed import IGNORED_REASON, ContentFingerprint, Feed, Scope
from neophobe.streams.intervals import Interval, clip_intervals
from neophobe.streams.resolver import strip_namespaces
from neophobe.streams.schema import (
    StreamSchema,
    deduplicate_transports,
    normalize_name,
    remap_name,
    strip_transport,
)
from neophobe.support.formatting import format_count, format_list
from neophobe.survey import Survey, select
from neophobe.survey.selection import match_globs
from neophobe.training.collection import (
    PlaceIntervals,
    compute_survey_key,
    find_originals,
    list_learnable_names,
    make_unique_names,
    require_connected_recordings,
    survey_recordings,
)

MIN_FRAME_COUNT, MIN_SAMPLE_COUNT = 10, 100
_FRAME_METADATA = np.dtype([("time", "f8"), ("stream_index", "i2"), ("fingerprint", "i8")])
# Logs, the simulation clock and neophobe's own topics, whose silence is no fault.
_UNWATCHED_TOPICS = re.compile(r"(^|/)(rosout|rosout_agg|parameter_events|clock)$|(^|/)neophobe/")


@dataclass
class MemoryBudget:
    """Bytes for caching the signals of all recordings. Those that do not fit are read again."""

    remaining_bytes: int = 64 << 20


class RunCache:
    """Caches a recording's signals and frame metadata, since learning makes several passes over it."""

    def __init__(self, feed: Feed, budget: MemoryBudget) -> None:
        self._feed, self._budget = feed, budget
        self._signal_blocks: list[Block] | None = None
        self._fingerprint = ""
        self._frame_metadata: Array | None = (
            None if feed.resolver.frame_streams else np.empty(0, _FRAME_METADATA)
        )

    def compute_fingerprint(self) -> str:
        if not self._fingerprint:
            deque(self.iter_metadata(), maxlen=0)
        return self._fingerprint

    def iter_signals(self) -> Iterator[Block]:
        if self._signal_blocks is not None:
            yield from self._signal_blocks
            return
        blocks, size = [], 0
        for block in self._feed.iter_blocks(frames=False):
            size += sum(array.nbytes for array in (block.times, block.values, *block.arrivals.values()))
            blocks.append(block)
            if size > self._budget.remaining_bytes:
                blocks.clear()
            yield block
        if size <= self._budget.remaining_bytes:
            self._signal_blocks = blocks
            self._budget.remaining_bytes -= size

    def iter_frames(self) -> Iterator[Block]:
        streams = list(self._feed.schema.frame_streams)
        metadata, empty_blocks = [np.empty(0, _FRAME_METADATA)], []
        for block in self._feed.iter_blocks(signals=False):
            records = [(frame.time, streams.index(frame.stream), frame.fingerprint) for frame in block.frames]
            metadata.append(np.array(records, _FRAME_METADATA))
            if not self._feed.resolver.signal_streams:  # a pass for signals would give the same empty blocks
                empty_blocks.append(replace(block, frames=()))
            yield block
        self._frame_metadata = np.concatenate(metadata)
        self._signal_blocks = empty_blocks or self._signal_blocks

    def iter_metadata(self) -> Iterator[Block]:
        """Yield the signal blocks, with frames that have a timestamp and a fingerprint but no payload."""
        if self._frame_metadata is None:  # no detector has read all frames
            deque(self.iter_frames(), maxlen=0)
        assert self._frame_metadata is not None
        streams, times = list(self._feed.schema.frame_streams), self._frame_metadata["time"].copy()
        start, fingerprint = 0, ContentFingerprint()
        for block in self.iter_signals():
            stop = int(times.searchsorted(block.until, side="right"))
            frames = [
                replace(Frame.from_error(streams[stream_index], time), fingerprint=frame_fingerprint)
                for time, stream_index, frame_fingerprint in self._frame_metadata[start:stop].tolist()
            ]
            arrivals = {
                stream: np.array([frame.time for frame in frames if frame.stream == stream])
                for stream in self._feed.resolver.frame_streams.values()
            }
            block = replace(block, frames=frames, arrivals={**block.arrivals, **arrivals})
            fingerprint.add(block)
            yield block
            start = stop
        self._fingerprint = str(fingerprint)


@dataclass(frozen=True)
class TrainingRun:
    run: Run
    feed: Feed
    cache: RunCache


class Dataset:
    """The training recordings, opened and surveyed, as runs with one schema."""

    def __init__(
        self,
        paths: Mapping[Path | Reader, PlaceIntervals],
        streams: str | Sequence[str],
        ignore: str | Sequence[str],
        scope: Scope,
        reading: ReadOptions | None,
        progress: Progress,
        warnings: Sequence[str] = (),
        on_error: Callable[[Path | Reader, NeophobeError], None] | None = None,
        is_ignore_inherited: bool = False,
    ) -> None:
        """`streams` and `ignore` are globs. With `on_error`, unreadable recordings are skipped.

        A glob that matches nothing is an error, unless it is in an inherited `ignore`.
        """
        self.scope, self._warnings = scope, list(warnings)
        streams, ignore = to_glob_list(streams), to_glob_list(ignore)
        recordings, surveys, places = survey_recordings(paths, reading or ReadOptions(), progress, on_error)
        names = make_unique_names([r.name for r in recordings], [r.path for r in recordings])
        remaps, namespaced = _compute_remaps(surveys, scope.remap)
        surveys = [
            s.rename_streams(partial(remap_name, remap=r)) for s, r in zip(surveys, remaps, strict=True)
        ]

        if is_ignore_inherited:
            known = {
                n for s in surveys for stream, entry in s.streams.items() for n in (stream, *entry.channels)
            }
            ignore = [glob for glob in ignore if any(match_globs(name, [glob]) for name in known)]
        schema, frame_sources, self.excluded_streams = choose_streams(surveys, streams, ignore)
        if not any(places):  # a place may be learned from a video alone
            learnable = [list_learnable_names(survey, schema, self.excluded_streams) for survey in surveys]
            require_connected_recordings(names, learnable)
        all_streams = dict.fromkeys(name for survey in surveys for name in survey.streams)
        schema = replace(
            schema,
            namespaced_streams=tuple(name for name in schema.streams if name in namespaced),
            unlearned_streams=tuple(name for name in all_streams if name not in schema.streams),
        )
        feeds = [
            Feed(
                recording,
                schema,
                replace(scope, remap=remap),
                [name for name in recording.streams if remap_name(name, remap) in sources],
            )
            for recording, remap, sources in zip(recordings, remaps, frame_sources, strict=True)
        ]
        self.schema = add_pixel_ranges(drop_short_streams(schema, feeds, self.excluded_streams), feeds)
        candidates = _find_watch_candidates(
            list(all_streams), self.schema, frame_sources, self.excluded_streams
        )
        self.watch_candidates = dict.fromkeys(candidates, not streams)  # optional after --stream

        budget, runs = MemoryBudget(), []
        for feed, name, survey, intervals in zip(feeds, names, surveys, places, strict=True):
            feed = _restrict_feed(feed, self.schema, candidates)
            run = feed.to_run(name, survey.duration, intervals, _find_common_gaps(survey, self.schema))
            cache = RunCache(feed, budget)
            run = replace(run, frames=cache.iter_frames, signals=cache.iter_signals)
            runs.append(TrainingRun(run, feed, cache))
        self.training_runs, self.duplicates = self._remove_duplicates(runs, surveys)

    @property
    def runs(self) -> list[Run]:
        return [entry.run for entry in self.training_runs]

    def get_warnings(self) -> list[str]:
        """Return the warnings from the passes so far."""
        return self._warnings + [
            f"{entry.run.name}: {warning}"
            for entry in self.training_runs
            for warning in entry.feed.recording.warnings
        ]

    def _remove_duplicates(
        self, runs: Sequence[TrainingRun], surveys: Sequence[Survey]
    ) -> tuple[list[TrainingRun], list[tuple[TrainingRun, TrainingRun]]]:
        """Return the distinct runs, and (duplicate, original) pairs. Duplicates would leak across folds."""

        def hash_first_frame(index: int) -> int | None:
            blocks = runs[index].feed.iter_blocks(signals=False) if self.schema.frame_streams else ()
            return next((frame.fingerprint for block in blocks for frame in block.frames), None)

        keys = [
            (compute_survey_key(survey, self.schema), tuple(entry.run.places))
            for survey, entry in zip(surveys, runs, strict=True)
        ]
        originals = find_originals(
            keys, [hash_first_frame, lambda index: runs[index].cache.compute_fingerprint()]
        )
        duplicates = [(runs[index], runs[first]) for index, first in enumerate(originals) if first != index]
        if duplicates:
            pairs = [f"{duplicate.run.name} of {original.run.name}" for duplicate, original in duplicates]
            self._warnings.append(f"Copies of a run count once: {format_list(pairs, 5)}.")
        return [runs[index] for index in dict.fromkeys(originals)], duplicates


def to_glob_list(globs: str | Sequence[str]) -> list[str]:
    """Return `globs` as a list. An empty string, which overrides a stored option, is no glob."""
    return [glob for glob in ([globs] if isinstance(globs, str) else globs) if glob]


def choose_streams(
    surveys: Sequence[Survey], streams: Sequence[str] = (), ignore: Sequence[str] = ()
) -> tuple[StreamSchema, list[list[str]], dict[str, str]]:
    """Return the schema to learn, each recording's frame streams that feed it, and the exclusion reasons."""
    selection = select(surveys, streams, ignore)
    selected = set(map(strip_transport, selection.frame_streams))
    frame_sources = [
        {
            name: entry.stream.kind
            for name, entry in survey.streams.items()
            if entry.count and entry.stream.has_frames and strip_transport(name) in selected
        }
        for survey in surveys
    ]
    frame_streams: dict[str, str] = {}
    for stream, modality in selection.frame_streams.items():
        # If no recording has two sensors of a modality, they are one stream whatever their names.
        sensors = ([name for name in sources if sources[name] == modality] for sources in frame_sources)
        if modality not in frame_streams.values() or any(len(deduplicate_transports(s)) > 1 for s in sensors):
            frame_streams[stream] = modality
    schema = StreamSchema(frame_streams, dict(selection.signals), source_keys=selection.source_keys)
    return schema, [list(sources) for sources in frame_sources], dict(selection.exclusions)


def drop_short_streams(
    schema: StreamSchema, feeds: Sequence[Feed], exclusions: dict[str, str]
) -> StreamSchema:
    """Return `schema` without the streams that have too little data, and add those to `exclusions`."""
    frame_counts: Counter[str] = Counter()
    for block in (
        block for feed in feeds if schema.frame_streams for block in feed.iter_blocks(signals=False)
    ):
        frame_counts.update(frame.stream for frame in block.frames)
        if all(frame_counts[stream] >= MIN_FRAME_COUNT for stream in schema.frame_streams):
            break
    sample_count = 0
    for block in (block for feed in feeds if schema.signals for block in feed.iter_blocks(frames=False)):
        if (sample_count := sample_count + len(block.times)) >= MIN_SAMPLE_COUNT:
            break
    short = {
        stream: f"{format_count(frame_counts[stream], 'frame')}, of {MIN_FRAME_COUNT} needed"
        for stream in schema.frame_streams
        if frame_counts[stream] < MIN_FRAME_COUNT
    }
    if sample_count < MIN_SAMPLE_COUNT:
        short |= dict.fromkeys(
            schema.signals, f"{format_count(sample_count, 'sample')}, of {MIN_SAMPLE_COUNT} needed"
        )
    exclusions |= short
    schema = replace(
        schema,
        frame_streams={
            name: modality for name, modality in schema.frame_streams.items() if name not in short
        },
        signals={name: channels for name, channels in schema.signals.items() if name not in short},
    )
    if not schema.streams:
        reasons = [f"{name} ({reason})" for name, reason in (short or exclusions).items()] or ["no stream"]
        part = "" if feeds[0].scope.is_unrestricted else " in the part selected by --from, --to and --when"
        message = f"Too little data to learn from{part}: {format_list(reasons, 5)}."
        raise NeophobeError(" ".join([message, *feeds[0].recording.warnings]))
    return schema


def add_pixel_ranges(schema: StreamSchema, feeds: Sequence[Feed]) -> StreamSchema:
    """Return `schema` with the value range of each stream whose pixels have over 8 bits."""
    pixel_ranges = {}
    for stream in schema.frame_streams:
        runs = (
            feed.iter_blocks(signals=False)
            for feed in feeds
            if stream in feed.resolver.frame_streams.values()
        )
        frames = ((frame for block in run for frame in block.get_frames(stream)) for run in runs)
        if pixel_range := estimate_pixel_range(frames):
            pixel_ranges[stream] = pixel_range
    return replace(schema, pixel_ranges=pixel_ranges)


def _compute_remaps(
    surveys: Sequence[Survey], remap: Mapping[str, str]
) -> tuple[list[dict[str, str]], set[str]]:
    """Return each recording's `remap` plus namespace removal, and the names that lost a namespace."""
    user_remap = {normalize_name(old): new for old, new in remap.items()}
    stripped = strip_namespaces([[remap_name(name, user_remap) for name in s.streams] for s in surveys])
    remaps = [{normalize_name(old): new for old, new in names.items()} | user_remap for names in stripped]
    return remaps, {new for names in stripped for new in names.values()}


def _find_common_gaps(survey: Survey, schema: StreamSchema) -> list[Interval]:
    """Return the intervals in which no learned stream has data."""
    gaps = [(0.0, math.inf)]
    for name, entry in survey.streams.items():
        if entry.count and (name in schema.signals or entry.stream.kind in schema.frame_streams.values()):
            gaps = [interval for gap in gaps for interval in clip_intervals(entry.gap_intervals, *gap)]
    return gaps


def _find_watch_candidates(
    streams: Sequence[str],
    schema: StreamSchema,
    frame_sources: Sequence[Sequence[str]],
    exclusions: Mapping[str, str],
) -> list[str]:
    """Return the unlearned `streams` whose silence could be a fault."""
    learned = {*schema.streams, *(name for sources in frame_sources for name in sources)}
    learned |= set(map(strip_transport, learned))
    return [
        name
        for name in streams
        if exclusions.get(name) != IGNORED_REASON
        and strip_transport(name) not in learned
        and not _UNWATCHED_TOPICS.search(name)
    ]


def _restrict_feed(feed: Feed, schema: StreamSchema, watched_streams: Sequence[str]) -> Feed:
    sources = [
        source for source, stream in feed.resolver.frame_streams.items() if stream in schema.frame_streams
    ]
    watched = dict.fromkeys(watched_streams, True)
    return Feed(feed.recording, schema, feed.scope, sources, feed.condition_intervals, watched)
