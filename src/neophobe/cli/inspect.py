"""`neophobe inspect`, and the model summary that `learn` prints."""

import json
import math
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from neophobe.cli import options as shared
from neophobe.cli.terminal import (
    EXIT_ERROR,
    EXIT_NORMAL,
    print_error,
    print_line,
    print_table,
    print_warnings,
)
from neophobe.errors import NeophobeError
from neophobe.support.formatting import format_count, format_duration, format_list

if TYPE_CHECKING:
    from neophobe.model import Model
    from neophobe.persistence.schema import CalibratedDetector
    from neophobe.recordings.reader import Recording


def inspect(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="RECORDING_OR_MODEL", help="Recordings, directories of them, or models."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, with every channel.")] = False,
    streams: shared.Streams = None,
    ignore: shared.Ignore = None,
    *,
    common: shared.ReadArguments,
) -> None:
    """Show a recording's streams, or what a model has learned."""
    from neophobe.persistence.model_file import is_model
    from neophobe.recordings import SkippedFiles, expand_paths, open_recording

    read_options = common.to_read_options()
    descriptions, status = [], EXIT_NORMAL
    skipped_files = SkippedFiles()
    for path in expand_paths(paths, read_options, skipped_files):
        try:
            if is_model(path):
                description = describe_model(shared.load_model(path))
            else:
                description = describe_recording(
                    open_recording(path, read_options), streams or [], ignore or []
                )
        except NeophobeError as error:
            print_error(str(error))
            status = EXIT_ERROR
            continue
        descriptions.append({"path": str(path), **description})
        if not as_json:
            print_line(str(path), "bold underline")
            (_print_model_description if description["kind"] == "model" else _print_recording)(description)
            print_line()
    print_warnings(skipped_files.format_messages())
    if as_json:
        print(json.dumps(descriptions, indent=1))
    raise typer.Exit(status)


def describe_model(model: "Model") -> dict[str, Any]:
    """Return the model's entry in `inspect --json`."""
    from neophobe.data import CAMERA

    return {
        "kind": "model",
        "recordings": [{"name": name, "seconds": seconds} for name, seconds in model.origin.recordings],
        "when": model.origin.when,
        "cameras": model.schema.get_streams(CAMERA),
        "frame_streams": dict(model.schema.frame_streams),
        "signals": {stream: list(channels) for stream, channels in model.schema.signals.items()},
        "left_out": dict(model.origin.left_out),
        "false_alarms_per_hour": model.false_alarms_per_hour,
        "detectors": [
            _describe_detector(model, d) for d in model.detectors if d is not model.episode_detector
        ],
        "episodes": model.episode_detector and _describe_episodes(model.episode_detector.detector),
        "health": _describe_health(model),
        "options": {**vars(model.options), "masks": list(model.options.masks)},
        "lessons": [asdict(lesson) for lesson in model.lessons],
        "warnings": list(model.origin.warnings),
    }


def _describe_episodes(detector: Any) -> dict[str, Any]:
    return {
        "count": len(detector.held_out.distances),
        "false_reject_rate": detector.false_reject_rate,
        "count_needed": detector.count_episodes_needed(),
        "longest_seconds": float(detector.longest_duration),
        "cameras": list(detector.encoders),
    }


def _describe_health(model: "Model") -> list[dict[str, Any]]:
    """Return the limits of each stream's strictest channel. A limit that does not apply is None."""
    from neophobe.health.limits import SILENT, get_source_indices

    limits, streams = model.health_limits, []
    for stream, sources in get_source_indices(model.schema, limits.watched_streams).items():
        silent, frozen, _ = limits.timeouts_s[:, sources].min(axis=1).tolist()
        streams.append(
            {
                "stream": stream,
                "learned": stream not in limits.watched_streams,
                "silent_seconds": silent,
                "silent_when_parked": bool(limits.motion_gated[SILENT, sources].all()),
                "frozen_seconds": frozen if math.isfinite(frozen) else None,
                "least_rate": float(limits.min_rates[sources].max()) or None,
            }
        )
    return streams


def _describe_detector(model: "Model", calibrated: "CalibratedDetector") -> dict[str, Any]:
    from neophobe.detectors.registry import is_default_kind

    threshold = model.compute_threshold(calibrated)
    bound = calibrated.calibration.compute_false_alarm_bound(threshold, model.budget_per_detector)
    return {
        "detector": calibrated.detector.name,
        "stream": calibrated.detector.stream,
        "method": "default" if is_default_kind(calibrated.detector.kind) else calibrated.detector.kind,
        "places": list(calibrated.detector.known_places),
        "threshold": threshold,
        "follows_budget": calibrated.calibration.fixed_threshold is None,
        "held_out_seconds": calibrated.calibration.hours * 3600,
        "held_out_events": calibrated.calibration.count_events(threshold),
        "vouched_per_hour": bound if math.isfinite(bound) else None,
    }


def describe_recording(recording: "Recording", streams: list[str], ignore: list[str]) -> dict[str, Any]:
    """Describe each stream, and whether `learn` would use it with these `--stream` and `--ignore` globs."""
    from neophobe.streams.schema import normalize_name
    from neophobe.survey import survey
    from neophobe.training.dataset import MIN_FRAME_COUNT, choose_streams

    recording_survey = survey(recording)
    schema, _, exclusions = choose_streams([recording_survey], streams, ignore)
    for name in schema.frame_streams:
        if recording_survey.streams[name].count < MIN_FRAME_COUNT:
            exclusions[name] = f"fewer than {MIN_FRAME_COUNT} frames"
    used = {normalize_name(stream) for stream in schema.streams if stream not in exclusions}
    return {
        "kind": "recording",
        "name": recording.name,
        "duration": recording_survey.duration,
        "clock": recording.origin,
        "streams": [
            {
                "name": name,
                "type": statistics.stream.type,
                "kind": statistics.stream.kind,
                "count": statistics.count,
                "rate": statistics.rate,
                "gaps": statistics.gap_count,
                "longest_gap": statistics.longest_gap,
                "used": normalize_name(name) in used,
                "channels": list(statistics.channels),
                "channels_used": list(schema.signals.get(name, ())),
            }
            for name, statistics in recording_survey.streams.items()
        ],
        "left_out": exclusions,
        "warnings": list(recording.warnings),
    }


def print_model(model: "Model") -> None:
    _print_model_description(describe_model(model))


def _print_model_description(description: dict[str, Any]) -> None:
    recordings = description["recordings"]
    duration = format_duration(sum(recording["seconds"] for recording in recordings))
    condition = f" with {description['when']}" if description["when"] else ""
    names = format_list([recording["name"] for recording in recordings])
    count = format_count(len(recordings), "recording")
    print_line(f"Learned from {count}, {duration}{condition}: {names}", "bold")
    rows = list(description["frame_streams"].items())
    rows += [
        (stream, _format_channels(stream, channels)) for stream, channels in description["signals"].items()
    ]
    print_table(["stream", "used as"], rows)
    _print_exclusions(description["left_out"])
    for detector in description["detectors"]:
        if detector["places"]:
            print_line(f"Places on {detector['stream']}: {format_list(detector['places'], 20)}")
    _print_thresholds(description["detectors"], description["false_alarms_per_hour"])
    if description["episodes"]:
        _print_episodes(**description["episodes"])
    print_line("A health event is raised if a stream is", "bold")
    health_rows = map(_format_health_row, description["health"])
    print_table(["stream", "silent for", "frozen for", "slower than"], health_rows)
    if arguments := _format_stored_options(description["options"]):
        print_line(f"Stored options: {format_list(arguments)}")
    if description["lessons"]:
        print_line("Lessons", "bold")
        print_lessons(description["lessons"])
    print_warnings(description["warnings"])


def _print_thresholds(detectors: list[dict[str, Any]], budget_per_hour: float) -> None:
    budget = f"{budget_per_hour:.3g} an hour" if budget_per_hour >= 1 else f"{budget_per_hour * 24:.3g} a day"
    print_line(f"Thresholds, set on held-out normal data for a false-alarm budget of {budget}", "bold")
    print_table(
        ["detector", "stream", "method", "held-out data", "held-out alarms", "false-alarm bound"],
        map(_format_threshold_row, detectors),
    )
    bounds = [
        detector["vouched_per_hour"] or math.inf for detector in detectors if detector["follows_budget"]
    ]
    if sum(bounds) > budget_per_hour:
        duration = format_duration(3 * 3600 * len(bounds) / budget_per_hour)  # the statistical rule of three
        print_line(f"The thresholds are estimates: confirming this budget takes {duration} of normal data.")


def _print_episodes(count: int, false_reject_rate: float, count_needed: int, **details: Any) -> None:
    rate = f"{100 * false_reject_rate:g}%"
    print_line(f"Each episode gets a verdict, set on {count} episodes to reject {rate} of good ones.", "bold")
    if count < count_needed:
        print_line(
            f"Holding {rate} takes {count_needed} episodes. With {count}, expect about {1 / (count + 1):.0%}."
        )


def _format_threshold_row(detector: dict[str, Any]) -> tuple[object, ...]:
    identity = detector["detector"], detector["stream"], detector["method"]
    bound = detector["vouched_per_hour"]
    if bound is None:
        return *identity, "single frames", "", "unknown"
    rate = f"{bound:.2g}" if bound < 10 else f"{bound:,.0f}"
    duration = format_duration(detector["held_out_seconds"])
    return *identity, duration, detector["held_out_events"], f"under {rate} an hour"


def _format_health_row(limits: dict[str, Any]) -> tuple[str, ...]:
    frozen_s, min_rate = limits["frozen_seconds"], limits["least_rate"]
    return (
        limits["stream"],
        format_duration(limits["silent_seconds"]) + (" in motion" if limits["silent_when_parked"] else ""),
        format_duration(frozen_s) if frozen_s else "",
        f"{min_rate:.3g} Hz" if min_rate else "",
    )


def _format_stored_options(options: dict[str, Any]) -> list[str]:
    """Return the stored options as command-line arguments."""
    reading = dict(options["reading"])
    values = {
        "stream": options["streams"],
        "ignore": options["ignore"],
        "remap": map("=".join, options["remap"].items()),
        "method": options["methods"],
        "set": map("=".join, options["settings"].items()),
        "mask": [f"({stream or 'image'})" for stream in options["masks"]],
        "msg": reading.pop("message_paths", ()),
        **{name.replace("_", "-"): [value] for name, value in reading.items()},
    }
    flags = [] if options["episodes"] is None else ["--episodes" if options["episodes"] else "--no-episodes"]
    return [f"--{name} {value}" for name in values for value in values[name]] + flags


def print_lessons(lessons: list[dict[str, Any]]) -> None:
    rows = [(number, *_format_lesson_row(lesson)) for number, lesson in enumerate(lessons, 1)]
    print_table(["number", "taught", "as", "recording", "seconds"], rows)


def _format_lesson_row(lesson: dict[str, Any]) -> tuple[str, ...]:
    return (
        f"{lesson['taught_at'][:16].replace('T', ' ')} UTC",
        f"{lesson['verdict']} {lesson['name']}",
        lesson["recording"],
        f"{lesson['start']:.1f} to {lesson['end']:.1f}",
    )


def _print_recording(description: dict[str, Any]) -> None:
    from neophobe.streams.poses import StampedPose

    utc, exclusions = StampedPose(description["clock"]).utc, description["left_out"]
    print_line(f"Duration {format_duration(description['duration'])}{f', from {utc}' if utc else ''}")
    rows = []
    for stream in description["streams"]:
        if not stream["used"]:
            usage = f"no: {exclusions.get(stream['name'], 'all its channels are excluded')}"
        elif stream["kind"] == "signals":
            usage = f"{len(stream['channels_used'])} of {format_count(len(stream['channels']), 'channel')}"
        else:
            usage = stream["kind"]
        gaps = f"{stream['gaps']}, up to {format_duration(stream['longest_gap'])}" if stream["gaps"] else ""
        rate = f"{stream['rate']:.4g}" if stream["rate"] else ""
        count = f"{stream['count']:,}" if stream["count"] else ""
        rows.append((stream["name"], stream["type"].rpartition("/")[2], count, rate, gaps, usage))
    print_table(["stream", "type", "count", "Hz", "gaps", "learn would use"], rows)
    stream_names = {stream["name"] for stream in description["streams"]}
    _print_exclusions({name: reason for name, reason in exclusions.items() if name not in stream_names})
    print_warnings(description["warnings"])


def _print_exclusions(exclusions: dict[str, str]) -> None:
    """Print the excluded streams and channels, grouped by reason."""
    if exclusions:
        print_line("Not learned", "bold")
    for reason in dict.fromkeys(exclusions.values()):
        print_line(
            f"  {reason}: {format_list([name for name in exclusions if exclusions[name] == reason], 3)}"
        )


def _format_channels(stream: str, channels: Collection[str]) -> str:
    names = format_list([channel.removeprefix(f"{stream}/") for channel in channels], 4)
    return f"{format_count(len(channels), 'channel')}: {names}"
