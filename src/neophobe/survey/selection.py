"""Selects the frame streams and channels to learn, by the default rules, `--stream` and `--ignore`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from statistics import mode

from neophobe.data import CAMERA
from neophobe.errors import NeophobeError
from neophobe.modalities import get_modalities
from neophobe.recordings import Stream
from neophobe.streams.feed import IGNORED_REASON
from neophobe.streams.schema import TABLE_STREAM, select_transport, strip_transport
from neophobe.survey.exclusions import find_channel_exclusion, find_stream_exclusion
from neophobe.survey.statistics import ChannelSurvey, Survey

RARE_REASON_PREFIX = "in only"  # starts the reason for a stream or channel that most recordings lack
_UNSELECTED_REASON = "not named by --stream"
_MIN_MESSAGES = 10
_MIN_RATE_HZ = 0.5  # applies only if another signal stream exceeds 1 Hz
_MAX_DEFAULT_CHANNELS = 128
_LIST_INDEX = re.compile(r"/\d+(/|$)")
_MOTION_TYPES = ("JointState", "Imu", "Wrench", "Twist", "Odometry", "Accel")


@dataclass(frozen=True)
class Selection:
    frame_streams: dict[str, str]  # stream -> modality name, in order of modality priority
    signals: dict[str, tuple[str, ...]]  # stream -> full channel names
    exclusions: dict[str, str]  # stream or channel -> reason
    source_keys: dict[str, tuple[str, ...]]  # of the selected topics that several sensors share

    @property
    def cameras(self) -> tuple[str, ...]:
        return tuple(name for name, modality in self.frame_streams.items() if modality == CAMERA)


@dataclass
class _Candidate:
    """One stream, aggregated over the recordings in which it has messages."""

    stream: Stream
    recording_count: int = 0
    message_count: int = 0
    duration_s: float = 0.0
    source_keys: list[tuple[str, ...]] = field(default_factory=list)  # of each recording
    channels: dict[str, list[ChannelSurvey]] = field(default_factory=dict)  # by their first spelling

    @property
    def rate(self) -> float:
        return self.message_count / max(self.duration_s, 1e-9)


def select(surveys: Sequence[Survey], streams: Sequence[str] = (), ignore: Sequence[str] = ()) -> Selection:
    """Select what to learn. `streams` and `ignore` are case-insensitive globs for streams or channels.

    A glob that matches a stream selects the channels that the default rules accept. Its exact name selects
    all channels if they accept none. A glob that matches only channels selects exactly those.
    """
    candidates = _collect_candidates(surveys)
    _require_matches(candidates, streams, ignore)
    exclusions: dict[str, str] = {}
    frame_candidates: list[_Candidate] = []
    signals: dict[str, tuple[str, ...]] = {}
    for name, candidate in candidates.items():
        is_requested = any(match_globs(item, streams) for item in (name, *candidate.channels))
        if match_globs(name, ignore):
            exclusions[name] = IGNORED_REASON
        elif candidate.stream.kind == "skipped":
            exclusions[name] = candidate.stream.reason
        elif not candidate.message_count:
            exclusions[name] = "no readable messages"
        elif streams and not is_requested:
            exclusions[name] = _UNSELECTED_REASON
        elif not is_requested and (
            reason := _find_default_exclusion(candidate, candidates.values(), surveys)
        ):
            exclusions[name] = reason
        elif candidate.stream.has_frames:
            frame_candidates.append(candidate)
        else:
            reasons = _find_channel_exclusions(candidate, streams, ignore)
            if channels := tuple(channel for channel in candidate.channels if channel not in reasons):
                signals[name] = channels
                exclusions |= reasons
            else:
                exclusions[name] = "; ".join(dict.fromkeys(reasons.values())) or "no numeric fields"
    if not streams:
        _limit_channel_count(signals, exclusions, candidates)
    exclusions |= _find_duplicate_transports(frame_candidates)
    frame_streams = {
        candidate.stream.name: modality
        for modality in get_modalities()
        for candidate in frame_candidates
        if candidate.stream.kind == modality and candidate.stream.name not in exclusions
    }
    source_keys = {name: keys for name in signals if (keys := mode(candidates[name].source_keys))}
    return Selection(frame_streams, signals, exclusions, source_keys)


def _collect_candidates(surveys: Sequence[Survey]) -> dict[str, _Candidate]:
    candidates: dict[str, _Candidate] = {}
    spellings: dict[str, str] = {}  # by case-folded channel name
    for survey in surveys:
        for name, stream_survey in survey.streams.items():
            candidate = candidates.setdefault(name, _Candidate(stream_survey.stream))
            if not stream_survey.count:
                continue
            candidate.stream = stream_survey.stream
            candidate.recording_count += 1
            candidate.source_keys.append(stream_survey.source_keys)
            candidate.message_count += stream_survey.count
            candidate.duration_s += survey.duration
            spelling_counts = Counter(channel.casefold() for channel in stream_survey.channels)
            for channel, statistics in stream_survey.statistics.items():
                if spelling_counts[channel.casefold()] == 1:  # "v" and "V" in one table are two channels
                    channel = spellings.setdefault(channel.casefold(), channel)
                candidate.channels.setdefault(channel, []).append(statistics)
    return candidates


def match_globs(name: str, globs: Sequence[str]) -> bool:
    """Match case-insensitively and with an optional leading slash. A name with brackets matches itself."""
    name = name.casefold().lstrip("/")
    return any(
        name == pattern.lstrip("/") or fnmatchcase(name, pattern) or fnmatchcase(f"/{name}", pattern)
        for pattern in (glob.strip().casefold() for glob in globs)
    )


def _require_matches(
    candidates: dict[str, _Candidate], streams: Sequence[str], ignore: Sequence[str]
) -> None:
    channels = [channel for candidate in candidates.values() for channel in candidate.channels]
    for option, globs in (("--stream", streams), ("--ignore", ignore)):
        for glob in globs:
            matches = [name for name in (*candidates, *channels) if match_globs(name, [glob])]
            if not matches:
                suggestions = channels if len(channels) <= 40 else get_close_matches(glob, channels, 10, 0)
                title = "Channels" if suggestions is channels else "The closest channels"
                raise NeophobeError(
                    f"{option} '{glob}' matches nothing. Streams: {', '.join(candidates)}."
                    + (f" {title}: {', '.join(suggestions)}." if suggestions else "")
                )
            reasons = [candidates[name].stream.reason if name in candidates else "" for name in matches]
            if option == "--stream" and all(reasons):
                raise NeophobeError(f"--stream '{glob}': {matches[0]} cannot be used: {reasons[0]}.")


def _find_default_exclusion(
    candidate: _Candidate, candidates: Collection[_Candidate], surveys: Sequence[Survey]
) -> str | None:
    """Return the reason to exclude `candidate` by its name, its rarity or its message count, or None."""
    stream, message_count = candidate.stream, candidate.message_count
    if reason := find_stream_exclusion(stream):
        return reason
    eligible = [other for other in candidates if not find_stream_exclusion(other.stream)]
    # Videos can be given together with tables, so a stream is compared only with streams of its kind.
    peers = [other for other in eligible if other.stream.kind == stream.kind]
    sensor_sets = [
        {_get_sensor(s.stream) for s in survey.streams.values() if s.count and s.stream.kind == stream.kind}
        for survey in surveys
    ]
    total = sum(map(bool, sensor_sets))
    counts = Counter(sensor for sensors in sensor_sets for sensor in sensors)
    # If no recording has two sensors of a modality, all names refer to the same sensor.
    is_only_sensor = stream.has_frames and max(map(len, sensor_sets)) == 1
    has_common_peer = any(not _is_rare(counts[_get_sensor(peer.stream)], total) for peer in peers)
    if _is_rare(count := counts[_get_sensor(stream)], total) and has_common_peer and not is_only_sensor:
        return f"{RARE_REASON_PREFIX} {count} of {total} recordings"
    if stream.has_frames:
        is_short = message_count < _MIN_MESSAGES <= max(other.message_count for other in eligible)
        return f"too few frames ({message_count})" if is_short else None
    if message_count < _MIN_MESSAGES and stream.name != TABLE_STREAM:
        return f"too few messages ({message_count})"
    if candidate.rate < _MIN_RATE_HZ and any(peer.rate > 1 for peer in peers):
        return f"too few messages ({message_count} in {candidate.duration_s:.0f} s)"
    return None


def _find_duplicate_transports(candidates: Sequence[_Candidate]) -> dict[str, str]:
    """Exclude each camera's transports, except the preferred one among those with 90% of its frames."""
    exclusions = {}
    for candidate in candidates:
        transports = [
            other for other in candidates if _get_sensor(other.stream) == _get_sensor(candidate.stream)
        ]
        min_count = 0.9 * max(other.message_count for other in transports)
        preferred = select_transport(
            other.stream.name for other in transports if other.message_count >= min_count
        )
        if preferred != candidate.stream.name:
            exclusions[candidate.stream.name] = f"another transport of {preferred}"
    return exclusions


def _get_sensor(stream: Stream) -> str:
    return strip_transport(stream.name) if stream.has_frames else stream.name


def _is_rare(count: int, total: int) -> bool:
    """Return whether absence, which `check` reports as a fault, is at least as common as presence."""
    return 2 * count <= total


def _find_channel_exclusions(
    candidate: _Candidate, streams: Sequence[str], ignore: Sequence[str]
) -> dict[str, str]:
    stream, message_count = candidate.stream, candidate.message_count
    channel_globs = [glob for glob in streams if not match_globs(stream.name, [glob])]
    reasons = {}
    for channel, surveys in candidate.channels.items():
        sample_count = sum(survey.count for survey in surveys)
        if match_globs(channel, channel_globs):
            continue
        if streams and not match_globs(stream.name, streams):
            reasons[channel] = _UNSELECTED_REASON
        elif reason := find_channel_exclusion(stream, channel, surveys):
            reasons[channel] = reason
        elif _is_rare(len(surveys), candidate.recording_count):
            reasons[channel] = (
                f"{RARE_REASON_PREFIX} {len(surveys)} of {candidate.recording_count} recordings"
            )
        elif sample_count < _MIN_MESSAGES <= message_count:
            reasons[channel] = f"too few samples ({sample_count})"
        elif (
            _LIST_INDEX.search(channel) and sample_count < 0.9 * message_count and stream.name != TABLE_STREAM
        ):
            reasons[channel] = "an item of a variable-length list"
    if len(reasons) == len(candidate.channels) and stream.name in streams:
        reasons = {}
    return reasons | {
        channel: IGNORED_REASON for channel in candidate.channels if match_globs(channel, ignore)
    }


def _limit_channel_count(
    signals: dict[str, tuple[str, ...]], exclusions: dict[str, str], candidates: dict[str, _Candidate]
) -> None:
    """Reduce `signals` to _MAX_DEFAULT_CHANNELS: drop constant channels, then streams of low priority."""
    is_flight_log = any(candidates[name].stream.type == "ULog" for name in signals)  # has unused outputs
    if TABLE_STREAM in signals or (
        sum(map(len, signals.values())) <= _MAX_DEFAULT_CHANNELS and not is_flight_log
    ):
        return
    for name, channels in list(signals.items()):
        surveys = candidates[name].channels
        constants = {
            c for c in channels if min(s.minimum for s in surveys[c]) == max(s.maximum for s in surveys[c])
        }
        signals[name] = tuple(channel for channel in channels if channel not in constants)
        if not signals[name]:
            del signals[name]
        excluded = sorted(constants) if name in signals else [name]
        exclusions |= dict.fromkeys(excluded, "constant, in a recording with many channels")

    def get_priority(name: str) -> tuple[bool, float]:
        candidate = candidates[name]
        return re.split("[/.]", candidate.stream.type)[-1].startswith(_MOTION_TYPES), candidate.rate

    for name in sorted(signals, key=get_priority)[:-1]:
        if sum(map(len, signals.values())) > _MAX_DEFAULT_CHANNELS:
            del signals[name]
            exclusions[name] = (
                f"faster streams fill the default {_MAX_DEFAULT_CHANNELS} channels; use --stream"
            )
