"""`eval --inject`: finds the smallest simulated faults that a model detects in normal recordings."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import asdict
from itertools import groupby, takewhile
from pathlib import Path

from neophobe.detectors.protocol import Progress, ignore_progress
from neophobe.engine.batch import CheckOptions
from neophobe.errors import NeophobeError
from neophobe.evaluation import frame_trials, signal_trials
from neophobe.evaluation.findings import EvaluationReport, Table, format_cell
from neophobe.evaluation.ground_truth import find_recordings_and_warn
from neophobe.evaluation.labeled import warn_if_learned
from neophobe.evaluation.metrics import TrialResult
from neophobe.evaluation.signal_trials import MIN_SEGMENT_S, SIGNAL_FAULTS
from neophobe.modalities import get_modalities, get_modality
from neophobe.model import Model
from neophobe.results.charts import LinePlot
from neophobe.support.formatting import format_detector_title, format_list
from neophobe.survey import survey

DEFAULT_TRIAL_COUNT, MIN_TRIAL_COUNT = 40, 5
MIN_DETECTION_RATE = 0.9  # at which a size counts as detected
NOTE = (
    "The faults are simulated. Trials that were in alarm without the fault, or that it did not change, are "
    "not counted. AUROC ranks the data with the fault against the same data without it."
)


def inject_faults(
    model: Model,
    recordings: Sequence[Path],
    options: CheckOptions,
    fault_names: Collection[str] = (),
    trial_count: int = DEFAULT_TRIAL_COUNT,
    progress: Progress = ignore_progress,
) -> EvaluationReport:
    """Inject the faults in `fault_names`, or all if it is empty, at each of their sizes."""
    known_names = [*(name for kind in get_modalities().values() for name in kind.faults), *SIGNAL_FAULTS]
    if unknown_names := [name for name in fault_names if name not in known_names]:
        raise NeophobeError(f"There is no fault '{unknown_names[0]}'. Choose from {', '.join(known_names)}.")
    selected = fault_names or known_names
    warnings: list[str] = []
    paths = find_recordings_and_warn(recordings, options.reading, warnings.append)
    feeds = [options.open_feed(model, path) for path in paths]
    results: list[TrialResult] = []
    sheets: dict[str, bytes] = {}
    for calibrated in model.detectors:
        detector, role = calibrated.detector, calibrated.detector.role
        if role.scores_episodes:
            continue
        if role.consumes_frames:
            faults = {name: f for name, f in get_modality(role.consumes).faults.items() if name in selected}
            if role.tells_places or not faults:
                continue
            if payloads := frame_trials.sample_payloads(feeds, detector, trial_count, options.cores):
                detector_results, sheet = frame_trials.run_trials(
                    detector, model.compute_threshold(calibrated), payloads, faults, options.cores, progress
                )
                results += detector_results
                sheets[f"examples{len(sheets) + 1 if sheets else ''}.jpg"] = sheet
            else:
                warnings.append(f"The recordings have no frame of {detector.stream}.")
        elif signal_faults := {name: fault for name, fault in SIGNAL_FAULTS.items() if name in selected}:
            if trials := signal_trials.plan_trials(feeds, trial_count):
                results += signal_trials.run_trials(model, trials, signal_faults, progress)
            else:
                warnings.append(f"No recording has {MIN_SEGMENT_S:g} s of learned signals that vary.")
    if not results:
        raise NeophobeError(
            " ".join(warnings) or f"The model has no detector for the fault {format_list(selected)}."
        )
    learned_names = {name for name, _ in model.origin.recordings}
    candidates = [feed.recording for feed in feeds if feed.recording.name in learned_names]
    warn_if_learned(model, [(r.name, survey(r).duration) for r in candidates], warnings.append)
    warnings += [f"{feed.recording.name}: {warning}" for feed in feeds for warning in feed.recording.warnings]
    return _build_report(results, sheets, warnings)


def find_smallest_detected(results: Sequence[TrialResult]) -> TrialResult | None:
    """Return the first of a fault's increasing sizes from which all reach MIN_DETECTION_RATE, if any."""
    detected = takewhile(
        lambda result: result.trials >= MIN_TRIAL_COUNT and result.seen >= MIN_DETECTION_RATE * result.trials,
        reversed(results),
    )
    return [None, *detected][-1]


def _build_report(
    results: Sequence[TrialResult], sheets: dict[str, bytes], warnings: list[str]
) -> EvaluationReport:
    rows, summary_rows, smallest_sizes, lines = [], [], [], {}
    for (detector, stream, fault), grouped in groupby(results, lambda r: (r.detector, r.stream, r.fault)):
        sizes, title = list(grouped), format_detector_title(detector, stream)
        smallest = find_smallest_detected(sizes)
        for result in sizes:
            metrics = format_cell(result.auroc), format_cell(result.median_score, "{:.2f}")
            rows.append([title, fault, result.size_text, f"{result.seen} of {result.trials}", *metrics])
        summary_rows.append([title, fault, smallest.size_text if smallest else _describe_miss(sizes[-1])])
        size = smallest.size if smallest else None
        smallest_sizes.append({"detector": detector, "stream": stream, "fault": fault, "size": size})
        rates = {step: result.seen / result.trials for step, result in enumerate(sizes, 1) if result.trials}
        lines[f"{title}: {fault}, up to {sizes[-1].size_text}"] = list(rates), list(rates.values())
    figures = {
        "injected": [{**asdict(result), "share_seen": result.detection_rate} for result in results],
        "smallest_seen": smallest_sizes,
    }
    columns = ["detector", "fault", "size"]
    tables = [
        Table("Injected faults", [*columns, "detected", "AUROC", "median score"], rows, NOTE),
        Table(f"Smallest size detected in {MIN_DETECTION_RATE:.0%} of trials", columns, summary_rows),
    ]
    plot = LinePlot("Injected faults", "size, from the smallest to the largest", "detection rate", lines)
    return EvaluationReport(figures, tables, {"seen": plot}, warnings, sheets)


def _describe_miss(largest: TrialResult) -> str:
    if largest.trials < MIN_TRIAL_COUNT:
        return f"unknown: fewer than {MIN_TRIAL_COUNT} valid trials"
    channels = f", missed in {format_list(largest.missed_channels, 2)}" if largest.missed_channels else ""
    return f"none up to {largest.size_text}{channels}"
