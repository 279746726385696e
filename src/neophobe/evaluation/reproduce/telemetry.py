"""Reproduces the VAE paper's band (Figure 4) and window lengths (Figures 5 and 6) on any telemetry."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from neophobe.data import Array
from neophobe.detectors.papers.vae import RULES, VaeDetector
from neophobe.detectors.protocol import SIGNALS
from neophobe.detectors.registry import DEFAULT
from neophobe.engine.batch import CheckOptions, check_recording
from neophobe.engine.pipeline import StepResult
from neophobe.errors import NeophobeError
from neophobe.evaluation import signal_trials
from neophobe.evaluation.findings import EvaluationReport, Table, format_cell
from neophobe.evaluation.ground_truth import GroundTruth, read_ground_truth
from neophobe.evaluation.injection import DEFAULT_TRIAL_COUNT
from neophobe.evaluation.labeled import BEST_F1_NOTE, accumulate_statistics
from neophobe.evaluation.metrics import Ranking
from neophobe.evaluation.reproduce.job import Reproduction
from neophobe.evaluation.signal_trials import MAX_FAULT_S, SIGNAL_FAULTS
from neophobe.evaluation.timeline import DetectionStatistics
from neophobe.model import Model, learn
from neophobe.persistence.schema import CalibratedDetector
from neophobe.recordings import find_recordings
from neophobe.recordings.labels import NORMAL, UNSURE, Label
from neophobe.results.charts import LinePlot
from neophobe.streams.feed import Scope

WINDOWS_S = (0.064, 0.128, 0.256, 1.024, 2.048)  # the paper's at 1 kHz, besides the default of 2 samples
INJECTED_SIZES = {"variation": 0.2, "swap": MAX_FAULT_S}
PLOT_DURATION_S = 10.0
Rankings = dict[str, Ranking]  # by fault


def reproduce(job: Reproduction) -> Iterator[EvaluationReport]:
    train, test, labels = (job.directory / name for name in ("train", "test", "labels.csv"))
    if not (train.is_dir() and test.is_dir()):
        raise NeophobeError(
            f"{job.directory} needs the directories train/ and test/, and may have a labels.csv."
        )
    if labels.is_file():
        truth = read_ground_truth(labels, [test], (), job.warnings.append)
    else:
        truth = {path: [Label(path.name, 0.0, math.inf, NORMAL)] for path in find_recordings([test])}

    def train_model(stage: str, method: str, settings: Mapping[str, object]) -> Model:
        model = learn(
            train, method=method, settings=settings, threads=job.threads, progress=job.create_progress(stage)
        )
        job.warnings.extend(model.origin.warnings)
        return replace(
            model, detectors=tuple(entry for entry in model.detectors if entry.detector.stream == SIGNALS)
        )

    first = train_model("first window", "vae", job.overrides)
    band, band_plots = _run_band_experiment(job, first, truth)
    results = {
        f"{_get_vae(first).window} samples": (_get_vae(first).window, _compute_rankings(job, first, truth))
    }
    yield _build_report(job, results, band, band_plots)
    for seconds in WINDOWS_S if job.sweeps else ():
        model = train_model(f"window of {seconds} s", "vae", {**job.overrides, "seconds": seconds})
        window = _get_vae(model).window
        if all(window != earlier_window for earlier_window, _ in results.values()):
            results[f"{window} samples, {seconds} s"] = window, _compute_rankings(job, model, truth)
            yield _build_report(job, results, band, band_plots)
    if job.include_default:
        results[DEFAULT] = 0, _compute_rankings(job, train_model(DEFAULT, DEFAULT, {}), truth)
        yield _build_report(job, results, band, band_plots)


def _get_vae(model: Model) -> VaeDetector:
    assert isinstance(model.detectors[0].detector, VaeDetector)
    return model.detectors[0].detector


def _replace_rule(model: Model, rule: str) -> Model:
    calibration = replace(model.detectors[0].calibration, fixed_threshold=None if rule == "loss" else 1.0)
    return replace(model, detectors=(CalibratedDetector(replace(_get_vae(model), rule=rule), calibration),))


def _evaluate_labels(job: Reproduction, model: Model, truth: GroundTruth) -> DetectionStatistics:
    statistics = accumulate_statistics(
        model, truth, CheckOptions(threads=job.threads), job.warnings.append, job.progress
    )
    return statistics[model.detectors[0].detector.name, SIGNALS]


def _compute_rankings(job: Reproduction, model: Model, truth: GroundTruth) -> Rankings:
    """Return rankings of the labeled faults, and of the paper's faults injected into the normal test runs."""
    labeled = _evaluate_labels(job, model, truth)
    rankings = {label: labeled.compute_ranking(label) for label in labeled.labels}
    normal = [path for path, rows in truth.items() if all(row.label == NORMAL for row in rows)]
    trials = signal_trials.plan_trials(
        [CheckOptions().open_feed(model, path) for path in normal], DEFAULT_TRIAL_COUNT
    )
    for name, size in INJECTED_SIZES.items():
        injected = DetectionStatistics()
        for trial in trials:
            if faulty := trial.inject_fault(SIGNAL_FAULTS[name], size):
                before = Label("", faulty.segment_start, trial.onset, NORMAL)
                during = Label("", trial.onset, faulty.until, name)
                injected.add(signal_trials.score_excerpt(model, faulty), [before, during])
        rankings[f"injected {name}"] = injected.compute_ranking()
    return {fault: ranking for fault, ranking in rankings.items() if ranking}


def _run_band_experiment(
    job: Reproduction, model: Model, truth: GroundTruth
) -> tuple[list[dict[str, Any]], dict[str, LinePlot]]:
    """Return the metrics and plots of Figure 4. Labeled faults replace the paper's changed end effector."""
    labeled = [(path, row) for path, rows in truth.items() for row in rows if row.label != UNSURE]
    normal = [(path, row) for path, row in labeled if row.label == NORMAL]
    other = [(path, row) for path, row in labeled if row.label != NORMAL]
    if not normal or not other:
        job.warnings.append("Figure 4 is skipped: it needs a labels.csv with both normal and faulty runs.")
        return [], {}
    figures = []
    # Only a model with the rule "loss" has a calibrated threshold for it.
    for rule in RULES if _get_vae(model).rule == "loss" else RULES[1:]:
        if ranking := _evaluate_labels(job, _replace_rule(model, rule), truth).compute_ranking():
            normal_rate, fault_rate = ranking.compute_rates(1.0)
            figures.append(
                {
                    "rule": rule,
                    "normal_outside": normal_rate,
                    "other_outside": fault_rate,
                    "auroc": ranking.auroc,
                }
            )
    plots = {}
    for rule in RULES[1:]:
        bands = {
            name: _compute_bands(_replace_rule(model, rule), *runs[0])
            for name, runs in (("normal", normal), ("other", other))
        }
        _, observed, low, high = bands["other"]
        column = int(((observed < low) | (observed > high)).sum(axis=0).argmax())
        for name, (times, *series) in bands.items():
            lines = {
                legend: (times, values[:, column])
                for legend, values in zip(("measured", "low", "high"), series, strict=True)
            }
            title = f"Figure 4: the {rule}, on the first {name} run"
            plots[f"figure4-{rule}-{name}"] = LinePlot(
                title, "seconds", model.schema.channels[column], lines, is_fraction=False
            )
    return figures, plots


def _compute_bands(model: Model, path: Path, label: Label) -> list[Array]:
    """Return the times, the observed values and the band's lower and upper bounds at the start of `label`."""
    chunks = []

    def collect_bands(step: StepResult) -> None:
        for scores in (rows.scores for rows in step.rows):
            if scores.bands and (bands := scores.bands()):
                chunks.append((scores.times, bands.observed, bands.low, bands.high))

    start = max(label.start, 0.0)
    check_recording(model, path, CheckOptions(Scope(start, start + PLOT_DURATION_S)), [collect_bands])
    return [np.concatenate(arrays) for arrays in zip(*chunks, strict=True)]


def _build_report(
    job: Reproduction,
    results: Mapping[str, tuple[int, Rankings]],
    band: Sequence[Mapping[str, Any]],
    band_plots: Mapping[str, LinePlot],
) -> EvaluationReport:
    faults = dict.fromkeys(fault for _, rankings in results.values() for fault in rankings)
    sweep = [
        {
            "fault": fault,
            "model": name,
            "window": window or None,
            "best_f1": ranking.best_f1[0],
            "f1": ranking.compute_f1(1.0),
            "auroc": ranking.auroc,
        }
        for fault in faults
        for name, (window, rankings) in results.items()
        if (ranking := rankings.get(fault))
    ]
    rows = [
        [
            str(entry["fault"]),
            str(entry["model"]),
            *(f"{entry[key]:.3f}" for key in ("best_f1", "f1", "auroc")),
        ]
        for entry in sweep
    ]
    header = ["fault", "window", "best F1*", "F1", "AUROC"]
    tables = [Table("Figures 5 and 6: window length", header, rows, BEST_F1_NOTE)]
    if band:
        rows = [
            [
                entry["rule"],
                f"{entry['normal_outside']:.1%}",
                f"{entry['other_outside']:.1%}",
                format_cell(entry["auroc"]),
            ]
            for entry in band
        ]
        tables.append(
            Table(
                "Figure 4: fraction of time above the threshold", ["rule", "normal", "other", "AUROC"], rows
            )
        )
    plots, best = dict(band_plots), {}
    for fault in faults:
        fault_rankings = {
            name: (window, rankings[fault])
            for name, (window, rankings) in results.items()
            if fault in rankings
        }
        points = sorted((window, ranking.best_f1[0]) for window, ranking in fault_rankings.values() if window)
        best[fault] = [window for window, _ in points], [f1 for _, f1 in points]
        curves = {name: (r.false_positive_rate, r.recall) for name, (_, r) in fault_rankings.items()}
        plots[re.sub(r"\W", "-", f"roc-{fault}")[:100]] = LinePlot(
            f"ROC: {fault}", "false positive rate", "true positive rate", curves
        )
    plots["f1"] = LinePlot("F1 at the best threshold", "samples in a window", "F1", best, is_logarithmic=True)
    return EvaluationReport(
        {"settings": dict(job.overrides), "windows": sweep, "band": band}, tables, plots, job.warnings
    )
