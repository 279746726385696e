"""`neophobe check`."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from neophobe.cli import options as shared
from neophobe.cli.terminal import (
    EXIT_ERROR,
    EXIT_EVENTS,
    EXIT_NORMAL,
    print_coverage_gaps,
    print_error,
    print_line,
    print_table,
    print_warning,
    print_warnings,
    show_progress,
)
from neophobe.errors import NeophobeError
from neophobe.support.formatting import format_count, format_duration, format_list

if TYPE_CHECKING:
    from neophobe.fleet.jobs import Executor, Outcome
    from neophobe.fleet.overview import Overview
    from neophobe.model import Model
    from neophobe.results.summary import SegmentVerdict, StoredEvent, Summary

MAX_EVENTS_SHOWN, MAX_TRENDS_SHOWN = 20, 5
MAX_DETAILED_RECORDINGS = 10  # with more recordings, each gets one line
EXIT_STATUSES = {"normal": EXIT_NORMAL, "incomplete": EXIT_EVENTS, "events": EXIT_EVENTS, "error": EXIT_ERROR}
VERDICT_COLORS = {"normal": "green", "incomplete": "yellow", "events": "red"}


def check(
    model: shared.ModelFile,
    recordings: Annotated[
        list[str],
        typer.Argument(metavar="RECORDING", help="Recordings or directories, as paths or addresses."),
    ],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="Directory for the results.")],
    no_report: Annotated[bool, typer.Option("--no-report", help="Write no HTML reports or images.")] = False,
    video: Annotated[bool, typer.Option("--video", help="Write an MP4 with heat map and scores.")] = False,
    mcap: Annotated[
        bool, typer.Option("--mcap", help="Write the scores as an MCAP file for Foxglove.")
    ] = False,
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Check N recordings in parallel.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Check on this Dask scheduler's workers.")
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Recheck recordings that already have results.")
    ] = False,
    robot: Annotated[
        str | None,
        typer.Option(metavar="REGEX", help="Extracts the robot's name from a path, for wear trends."),
    ] = None,
    false_alarms: shared.Budget = None,
    max_fps: shared.MaxFps = None,
    *,
    common: shared.CheckArguments,
) -> None:
    """Check recordings against a model."""
    from neophobe.fleet.jobs import check_recordings, find_unique_recordings
    from neophobe.fleet.origins import compile_robot_pattern
    from neophobe.fleet.overview import Overview, OverviewEntry
    from neophobe.recordings.discovery import SkippedFiles
    from neophobe.recordings.remote import parse_path
    from neophobe.results.staging import lock_output_directory
    from neophobe.results.summary import compute_setup_digest
    from neophobe.support.compute import count_usable_cores

    if jobs and cluster:
        raise NeophobeError("Give --jobs or --cluster, not both.")
    pattern = None if robot is None else compile_robot_pattern(robot)
    loaded_model = shared.load_model(model, false_alarms)
    options = common.to_check_options(max_fps, loaded_model)
    entries, skipped_data, skipped_other = [], SkippedFiles(), SkippedFiles()

    def record_skipped_file(path: Path, reason: str, may_hold_data: bool) -> None:
        (skipped_data if may_hold_data else skipped_other)(path, reason, may_hold_data)
        if may_hold_data:
            entries.append(OverviewEntry.from_skipped_file(path, reason))

    inputs = list(map(parse_path, recordings))
    paths = find_unique_recordings(inputs, options.reading, record_skipped_file)
    jobs = min(jobs or 1, len(paths))
    if not options.threads and (cluster or jobs > 1):
        options = replace(options, threads=1 if cluster else max(1, count_usable_cores() // jobs))
    extras = [
        name for name, enabled in (("report", not no_report), ("video", video), ("mcap", mcap)) if enabled
    ]

    outcomes = check_recordings(
        loaded_model, paths, output, options, extras, _create_executor(jobs, cluster), again
    )
    for number, outcome in enumerate(outcomes, 1):
        entries.append(OverviewEntry.from_outcome(outcome))
        _print_outcome(outcome, number, len(paths))
    for message in skipped_other.format_messages():
        print_line(message, "dim")
    print_warnings(skipped_data.format_messages())
    with lock_output_directory(output):
        setup = compute_setup_digest(loaded_model, options)
        overview = Overview.from_results(
            entries, inputs, output, setup, pattern, skipped_other.format_messages()
        )
        if len(overview.entries) + overview.stale_count > 1:
            overview.write(output, page=not no_report)
            _print_overview(overview, output / ("summary.csv" if no_report else "index.html"))
    checked_paths = {entry.path for entry in entries}
    worn_robots = {trend.robot for trend in overview.trends if trend.is_rising}
    has_wear = any(entry.robot in worn_robots for entry in overview.entries if entry.path in checked_paths)
    raise typer.Exit(
        max(EXIT_EVENTS if has_wear else EXIT_NORMAL, *(EXIT_STATUSES[entry.verdict] for entry in entries))
    )


def _create_executor(jobs: int, cluster: str | None) -> "Executor":
    from neophobe.fleet.jobs import Job, JobResult, run_job

    def run_locally(model: "Model", job: Job) -> JobResult:
        with show_progress() as progress:
            return job, run_job(model, job, progress)

    if cluster:
        from neophobe.fleet.cluster import run_on_cluster

        return partial(run_on_cluster, cluster, print_warning)
    if jobs > 1:
        from neophobe.fleet.processes import run_in_processes

        return partial(run_in_processes, jobs)
    return lambda model, pending_jobs: (run_locally(model, job) for job in pending_jobs)


def _print_outcome(outcome: "Outcome", number: int, total: int) -> None:
    suffix = " Reused an earlier result." if outcome.is_cached else ""
    if outcome.summary is None:
        print_error(outcome.error or "")
    elif total <= MAX_DETAILED_RECORDINGS:
        print_summary(outcome.summary, outcome.directory, suffix)
    else:
        _print_verdict(outcome.summary, f"[{number}/{total}] {outcome.directory.name}", suffix)


def _print_overview(overview: "Overview", path: Path) -> None:
    from neophobe.fleet.trend import MIN_TREND_DAYS

    verdicts = Counter(entry.verdict for entry in overview.entries)
    incomplete = f"{verdicts['incomplete']} not fully scored, " if verdicts["incomplete"] else ""
    print_line(
        f"{format_count(len(overview.entries), 'recording')}: {verdicts['normal']} normal, "
        f"{verdicts['events']} with events, {incomplete}{verdicts['error']} not checked. "
        f"Overview in {path}",
        "bold",
    )
    for trend in [trend for trend in overview.trends if trend.is_rising][:MAX_TRENDS_SHOWN]:
        advice = f" Inspect {trend.joint} for wear." if trend.joint else ""
        print_line(
            f"  Rising over {len(trend.days)} days: {trend.name} of {trend.robot}, "
            f"by {trend.growth - 1:.0%}.{advice}",
            "bold red",
        )
    if names := [
        robot.name
        for robot in overview.robots
        if robot.has_enough_days and robot.last_day_high_trends and not robot.rising_trends
    ]:
        print_line(f"  Higher on the last day only, which may be noise: {format_list(names)}.", "yellow")
    if names := [robot.name for robot in overview.robots if not robot.has_enough_days]:
        print_line(
            f"  No wear trend yet for robot {format_list(names)}: it needs recordings from at least "
            f"{MIN_TREND_DAYS} days. Robots are named by their directory, or by --robot.",
            "yellow",
        )


def _print_verdict(summary: "Summary", title: str, suffix: str) -> None:
    counts = (summary.frames, "frame"), (summary.samples, "sample")
    scored = ", ".join(format_count(count, noun) for count, noun in counts if count)
    if summary.events:
        verdict = format_count(len(summary.events), "event")
    else:
        verdict = "all normal" if summary.normal else "not fully scored"
    print_line(
        f"{title}: {verdict} in {format_duration(summary.duration)} ({scored}).{suffix}",
        f"bold {VERDICT_COLORS[summary.verdict]}",
    )
    print_coverage_gaps(summary.unexcused_gaps, "in events.json")
    if places := [f"{name} {fraction:.0%}" for name, fraction in summary.places.items()]:
        print_line(f"  Frames by place: {format_list(places)}")
    print_warnings(f"{summary.recording}: {warning}" for warning in summary.warnings)


def print_summary(summary: "Summary", directory: Path, suffix: str = "") -> None:
    """Print one recording's verdict, its `--when` intervals and its first events."""
    _print_verdict(summary, summary.recording, f"{suffix} Results in {directory}")
    for line in summary.describe_excused_gaps():
        print_line(f"  Not scored: {line}", "dim")
    if len(summary.stretches) > 1:
        interval_rows = [
            (number, _format_interval(segment), "ALARM" if segment.verdict == "events" else segment.verdict)
            for number, segment in enumerate(summary.stretches, 1)
        ]
        print_table(["interval", "seconds", "verdict"], interval_rows)
    events = [summary.events[index] for index in summary.sort_hierarchically(range(len(summary.events)))]
    event_rows = [
        (
            _format_interval(event),
            "  " * (event.under is not None) + event.detector,
            event.stream,
            f"{event.score:.2f}",
            event.explanation,
        )
        for event in events[:MAX_EVENTS_SHOWN]
    ]
    if event_rows:
        print_table(["seconds", "detector", "stream", "score", "explanation"], event_rows)
    if len(events) > len(event_rows):
        print_line(f"  and {len(events) - len(event_rows)} more, in events.json")


def _format_interval(interval: "SegmentVerdict | StoredEvent") -> str:
    return f"{interval.start:.2f} to {interval.end:.2f}"
