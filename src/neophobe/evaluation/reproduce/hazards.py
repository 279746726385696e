"""Reproduces Table 1 and the sweeps of Figure 4 on the Hazards&Robots data set."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from neophobe.data import Array, Block
from neophobe.detectors import registry
from neophobe.detectors.papers.patch_ae import PatchDetector, PatchSettings, aggregate_scores
from neophobe.detectors.papers.patch_ae_method import METHOD
from neophobe.detectors.protocol import HAZARD_ROLE
from neophobe.detectors.registry import DEFAULT
from neophobe.errors import NeophobeError
from neophobe.evaluation.findings import EvaluationReport, Table, format_cell
from neophobe.evaluation.metrics import compute_auroc
from neophobe.evaluation.reproduce.job import Reproduction
from neophobe.recordings.formats import IMAGE_SUFFIXES, list_directory
from neophobe.results.charts import LinePlot

SCALES = (8, 4, 2, 1)
PATCH_COUNTS = (1, 3, 10, 30, 100, 250)
QUANTILES = (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.99)
CLASSES = {  # the names of labels 1, 2 and so on
    "tunnel": "dust,root,wet",
    "factory": "mist,tape",
    "corridor": "water,cellophane,cable,defects,hanging cable,floor,human,screws",
}
VERSION_2_CLASSES = (
    "water,cable,cellophane,defects,hanging cable,floor,human,screws,boxes,door,cones,tape,trolley,debris,"
    "misc,shard,sawdust,foam,clutter"
)
SWEEPS = {  # the figure's panel and its x axis, by setting
    "bottleneck": ("4a", "bottleneck size, at scale 8"),
    "filters": ("4b", "filters of the first layer, at scale 8"),
    "patches": ("4c-top", "patches, at scale 2"),
    "quantile": ("4c-bottom", "quantile of the patches' scores, at scale 2"),
}


@dataclass(frozen=True)
class DataSet:
    name: str
    root: Path
    labels: Mapping[str, int]  # by test file; 0 is normal
    classes: Mapping[int, str]

    @classmethod
    def read(cls, root: Path, name: str) -> DataSet:
        files = [*root.glob("frames_labels.csv"), *root.glob("metadata/frames_labels.csv")]
        if not files or not (root / "test_set").is_dir() or not (root / "validation_set").is_dir():
            raise NeophobeError(
                f"{root} needs validation_set/, test_set/ and frames_labels.csv beside train_set/."
            )
        try:
            with files[0].open(newline="", encoding="utf-8-sig") as file:
                label_ids = [int(row["label"]) for row in csv.DictReader(file)]
        except (KeyError, TypeError, ValueError) as error:
            raise NeophobeError(f"{files[0]} needs a column 'label' of integers.") from error
        images = sorted(path.name for path in list_directory(root / "test_set", IMAGE_SUFFIXES))
        if len(images) != len(label_ids):
            raise NeophobeError(f"{files[0]} has {len(label_ids)} labels for {len(images)} test images.")
        if 0 not in label_ids or not any(label_ids):
            raise NeophobeError(f"{files[0]} needs both normal frames (label 0) and others.")
        kind = next((kind for kind in CLASSES if kind in name.casefold()), "")
        is_version_2 = kind in ("corridor", "") and files[0].parent != root
        class_names = dict(
            enumerate((VERSION_2_CLASSES if is_version_2 else CLASSES.get(kind, "")).split(","), 1)
        )
        classes = {
            number: class_names.get(number) or f"label {number}" for number in sorted(set(label_ids) - {0})
        }
        return cls(name, root, dict(zip(images, label_ids, strict=True)), classes)

    @property
    def training_directories(self) -> list[Path]:
        return [self.root / "train_set", self.root / "validation_set"]

    def score(self, job: Reproduction, stage: str, scorer: Callable[[Block], Array]) -> tuple[Array, Array]:
        """Return the scores and labels of the test frames."""
        chunks = [
            (scorer(block), [self.labels[frame.item] for frame in block.frames])
            for block in job.read_blocks(stage, self.root / "test_set")
        ]
        scores, labels = map(np.concatenate, zip(*chunks, strict=True))
        return scores, labels

    def compute_aucs(self, scores: Array, labels: Array) -> dict[str, float | None]:
        masks = {"all": labels != 0, **{name: labels == number for number, name in self.classes.items()}}
        return {name: compute_auroc(scores[labels == 0], scores[mask]) for name, mask in masks.items()}


def reproduce(job: Reproduction) -> Iterator[EvaluationReport]:
    settings = replace(
        registry.resolve_settings([METHOD], job.overrides)[METHOD], validation="validation_set"
    )
    roots = [train.parent for train in job.find_directories("train_set")]
    data_sets = [
        DataSet.read(r, "/".join(r.relative_to(job.directory).parts) or r.resolve().name) for r in roots
    ]
    results: dict[str, dict[str, Any]] = {}
    for data in data_sets:
        result = results[data.name] = {"table1": {}}
        for _ in _run_experiments(job, data, settings, result):
            yield _build_report(job, results)


def _run_experiments(
    job: Reproduction, data: DataSet, settings: PatchSettings, result: dict[str, Any]
) -> Iterator[None]:
    """Fill `result`, and yield after each trained model so that partial results can be written."""
    for scale in SCALES:
        patch_scores, labels = _score_patches(job, data, replace(settings, scale=scale))
        scores = _aggregate_frames(patch_scores, settings.frame_quantile)
        result["table1"][f"S{scale}"] = data.compute_aucs(scores, labels)
        if scale == 8:
            baseline_point = _summarize_scores(scores, labels)
        if scale == 2:
            counts = [count for count in PATCH_COUNTS if count < settings.patches] + [settings.patches]
            result["patches"] = {
                n: _summarize_scores(_aggregate_frames(patch_scores[:, :n], None), labels) for n in counts
            }
            result["quantile"] = {
                q: _summarize_scores(_aggregate_frames(patch_scores, q), labels) for q in QUANTILES
            }
        yield
    if job.include_default:
        stage = f"{data.name}, {DEFAULT}"
        scorer = job.learn_default(stage, data.training_directories, HAZARD_ROLE)
        result["table1"][DEFAULT] = data.compute_aucs(*data.score(job, stage, scorer))
        yield
    for key, powers in {"bottleneck": range(-3, 4), "filters": range(-4, 1)}.items() if job.sweeps else ():
        for size in sorted({max(int(getattr(settings, key) * 2.0**power), 1) for power in powers}):
            sweep_settings = replace(settings, scale=8, **{key: size})  # type: ignore[arg-type]
            point = baseline_point
            if size != getattr(settings, key):
                patch_scores, labels = _score_patches(job, data, sweep_settings)
                point = _summarize_scores(patch_scores[:, 0], labels)
            result.setdefault(key, {})[size] = point
            yield


def _score_patches(job: Reproduction, data: DataSet, settings: PatchSettings) -> tuple[Array, Array]:
    """Train with `settings`, and return (frames, patches) test scores and the frames' labels."""
    stage = f"{data.name}, S{settings.scale} F{settings.filters} B{settings.bottleneck}"
    (learned,) = METHOD.learn(job.create_training(stage, data.training_directories, HAZARD_ROLE, settings))
    detector = learned.detector
    assert isinstance(detector, PatchDetector)

    def score(block: Block) -> Array:
        images = [detector.extractor.downsample(frame.rgb) for frame in block.frames]
        return np.stack(
            job.cores.map(
                lambda image: detector.score_patches(detector.compute_errors(image, job.cores)), images
            )
        )

    return data.score(job, stage, score)


def _aggregate_frames(patch_scores: Array, quantile: float | None) -> Array:
    return np.array([aggregate_scores(frame, quantile) for frame in patch_scores])


def _summarize_scores(scores: Array, labels: Array) -> dict[str, float | None]:
    normal, anomalous = scores[labels == 0], scores[labels != 0]
    return {
        "auc": compute_auroc(normal, anomalous),
        "normal error": float(normal.mean()),
        "anomalous error": float(anomalous.mean()),
    }


def _build_report(job: Reproduction, results: Mapping[str, Mapping[str, Any]]) -> EvaluationReport:
    report = EvaluationReport({"settings": dict(job.overrides), "data_sets": results}, warnings=job.warnings)
    overall: dict[str, list[float]] = {}
    for name, result in results.items():
        rows = [[model, *map(format_cell, aucs.values())] for model, aucs in result["table1"].items()]
        report.tables.append(Table(f"Table 1, {name}: AUC", ["model", *result["table1"]["S8"]], rows))
        for model, aucs in result["table1"].items():
            overall.setdefault(model, []).append(aucs["all"])
    rows = [[model, format_cell(float(np.mean(aucs))), str(len(aucs))] for model, aucs in overall.items()]
    report.tables.append(Table("Table 1, average", ["model", "AUC", "data sets"], rows))
    for key, (panel, x_label) in SWEEPS.items():
        if sweeps := {name: result[key] for name, result in results.items() if key in result}:
            _add_sweep(report, sweeps, panel, x_label, is_logarithmic=key != "quantile")
    return report


def _add_sweep(
    report: EvaluationReport,
    sweeps: Mapping[str, Mapping[float, Any]],
    panel: str,
    x_label: str,
    is_logarithmic: bool,
) -> None:
    def collect_lines(*metrics: str) -> dict[str, Any]:
        return {
            f"{name}: {metric}": (list(sweep), [point[metric] for point in sweep.values()])
            for name, sweep in sweeps.items()
            for metric in metrics
        }

    title, errors = f"Figure {panel}", ("normal error", "anomalous error")
    rows = [
        [name, f"{x:g}", *map(format_cell, point.values())]
        for name, sweep in sweeps.items()
        for x, point in sweep.items()
    ]
    report.appendix.append(Table(title, ["data set", x_label, "AUC", *errors], rows))
    report.plots[f"figure{panel}"] = LinePlot(title, x_label, "AUC", collect_lines("auc"), is_logarithmic)
    report.plots[f"figure{panel}-errors"] = LinePlot(
        title, x_label, "mean absolute error", collect_lines(*errors), is_logarithmic, is_fraction=False
    )
