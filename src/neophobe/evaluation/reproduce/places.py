"""Reproduces the one-against-one matrices (Tables 3 to 9), Figure 9 and Table 10 on MDDRobots."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from neophobe.data import CAMERA, Array
from neophobe.detectors import registry
from neophobe.detectors.papers.dependencies import require_library
from neophobe.detectors.papers.place_models import PlaceModel
from neophobe.detectors.papers.resnet50 import FeatureExtractor, load_resnet_graph
from neophobe.detectors.papers.resnet_places import MAX_TRAINING_FRAMES, ResnetSettings
from neophobe.detectors.protocol import PLACE_ROLE
from neophobe.detectors.registry import DEFAULT
from neophobe.detectors.sampling import require_frames, sample_frames
from neophobe.errors import NeophobeError
from neophobe.evaluation.findings import EvaluationReport, Table, format_cell
from neophobe.evaluation.reproduce.job import Reproduction
from neophobe.inference.network import Network
from neophobe.results.charts import LinePlot

METHOD_NAMES = ("resnet-if", "resnet-ocsvm", "resnet-ae")
CALIBRATED_DEFAULT = "default at its own threshold"
SEQUENCE_LENGTHS = {"1": 1, "5": 5, "10": 10, "25": 25, "all": 10**9}
THRESHOLD_CANDIDATE_COUNT = 400
Rooms = dict[str, Path]
RoomScores = dict[str, dict[str, Array]]  # frame scores, by training room and then by test room


@dataclass(frozen=True)
class DatasetCamera:
    name: str
    train: Rooms
    tests: Mapping[str, Rooms]


def reproduce(job: Reproduction) -> Iterator[EvaluationReport]:
    resolved = registry.resolve_settings([registry.get_method(name) for name in METHOD_NAMES], job.overrides)
    settings: dict[str, ResnetSettings] = dict(zip(METHOD_NAMES, resolved.values(), strict=True))
    cameras = _find_cameras(job)
    for method_settings in settings.values():
        require_library(method_settings.library)
    features = FeatureExtractor(Network(load_resnet_graph(settings[METHOD_NAMES[0]].weights)))
    results: dict[str, dict[str, RoomScores]] = {}  # by test run, then by method
    thresholds: dict[str, float] = {}
    for camera in cameras:
        results |= _score_camera(job, camera, settings, features)
        if not thresholds:
            for method in next(iter(results.values())):
                configured = (
                    1.0 if method == CALIBRATED_DEFAULT else method in settings and settings[method].threshold
                )
                thresholds[method] = configured or find_best_threshold(
                    [run[method] for run in results.values()]
                )
        yield _build_report(job, results, thresholds, cameras[0].name)


def compute_sequence_medians(scores: Array, length: int) -> Array:
    """Return the median of each run of `length` scores. A remainder is dropped, unless it is all of them."""
    length = min(length, len(scores))
    return np.median(scores[: len(scores) // length * length].reshape(-1, length), axis=1)


def compute_accuracies(
    room_scores: RoomScores, thresholds: Array | float, length: int = 1
) -> dict[str, dict[str, Array]]:
    """Return the balanced accuracy of each training room against each other room."""
    matrix = {}
    for known, test_scores in room_scores.items():
        sequences = {
            room: np.sort(compute_sequence_medians(scores, length)) for room, scores in test_scores.items()
        }
        accepted = {room: np.searchsorted(m, thresholds) / len(m) for room, m in sequences.items()}
        matrix[known] = {
            room: (accepted[known] + 1 - accepted[room]) / 2 for room in test_scores if room != known
        }
    return matrix


def find_best_threshold(runs: Sequence[RoomScores]) -> float:
    """Return the threshold with the best mean accuracy on single test images, as the paper chose it."""
    candidates = _list_threshold_candidates(runs)
    means = np.mean(
        [_flatten_matrix(compute_accuracies(run, candidates)).mean(axis=0) for run in runs], axis=0
    )
    return float(candidates[means.argmax()])


def _list_threshold_candidates(runs: Sequence[RoomScores]) -> Array:
    scores = np.concatenate([s for run in runs for test_scores in run.values() for s in test_scores.values()])
    return np.quantile(scores, np.linspace(0, 1, THRESHOLD_CANDIDATE_COUNT))


def _flatten_matrix(matrix: Mapping[str, Mapping[str, Any]]) -> Array:
    return np.array([value for row in matrix.values() for value in row.values()])


def _find_cameras(job: Reproduction) -> list[DatasetCamera]:
    """Return the cameras, with the Pi camera first because its test runs set the thresholds."""
    trains, cameras = job.find_directories("DataSet_*_train"), []
    for train in trains:
        prefix, known = train.name.removesuffix("train"), _find_rooms(train)
        runs = {
            path.name.removeprefix(prefix): _find_rooms(path)
            for path in job.find_directories("DataSet_*_test[0-9]")
            if path.name.startswith(prefix)
        }
        tests = {
            name: rooms for name, rooms in runs.items() if len(rooms) > 1 and rooms.keys() & known.keys()
        }
        if tests:
            name = prefix.removeprefix("DataSet_").removesuffix("_").removesuffix("_RGB")
            cameras.append(DatasetCamera(name, known, tests))
        else:
            job.warnings.append(
                f"{train.name} is skipped: it has no test run with one of its rooms and another."
            )
    if not cameras:
        raise NeophobeError(" ".join(job.warnings))
    return sorted(cameras, key=lambda camera: "picamera" not in camera.name.casefold())


def _find_rooms(directory: Path) -> Rooms:
    nested = directory / directory.name if (directory / directory.name).is_dir() else directory
    return {path.name.removesuffix("_RGB"): path for path in sorted(nested.glob("*_RGB")) if path.is_dir()}


def _score_camera(
    job: Reproduction,
    camera: DatasetCamera,
    settings: Mapping[str, ResnetSettings],
    features: FeatureExtractor,
) -> dict[str, dict[str, RoomScores]]:
    models: dict[tuple[str, str], PlaceModel] = {}  # by method and room
    defaults = {}
    for room, directory in camera.train.items():
        stage = f"{camera.name}, {room}"
        extract = partial(features.extract_from_image, cores=job.cores)
        sample = sample_frames(
            job.create_training(stage, [directory], PLACE_ROLE), CAMERA, extract, MAX_TRAINING_FRAMES
        )
        require_frames(len(sample.times), str(directory))
        models |= {
            (method, room): settings[method].fit_place(sample.values, job.cores) for method in settings
        }
        if job.include_default:
            defaults[DEFAULT, room] = job.learn_default(stage, [directory], PLACE_ROLE)
    results: dict[str, dict[str, RoomScores]] = {}
    for test, rooms in camera.tests.items():
        run = results[f"{camera.name} {test}"] = {}
        for test_room, directory in rooms.items():
            chunks_by_model: dict[tuple[str, str], list[Array]] = {
                key: [] for key in [*models, *defaults] if key[1] in rooms
            }
            for block in job.read_blocks(f"{camera.name} {test}", directory):
                descriptors = np.stack(
                    job.cores.map(lambda frame: features.extract_from_frame(frame, job.cores), block.frames)
                )
                for key, chunks in chunks_by_model.items():
                    chunks.append(models[key](descriptors) if key in models else defaults[key](block))
            for (method, known), chunks in chunks_by_model.items():
                if not chunks:
                    raise NeophobeError(f"{directory} has no image that can be decoded.")
                run.setdefault(method, {}).setdefault(known, {})[test_room] = np.concatenate(chunks)
        if job.include_default:
            run[CALIBRATED_DEFAULT] = run[DEFAULT]
    return results


def _build_report(
    job: Reproduction,
    results: Mapping[str, Mapping[str, RoomScores]],
    thresholds: Mapping[str, float],
    calibration_camera: str,
) -> EvaluationReport:
    matrices = [
        {
            "run": name,
            "method": method,
            "sequence": sequence,
            "accuracy": compute_accuracies(room_scores, thresholds[method], length),
        }
        for name, run in results.items()
        for method, room_scores in run.items()
        for sequence, length in SEQUENCE_LENGTHS.items()
    ]
    report = EvaluationReport(
        {"settings": dict(job.overrides), "thresholds": thresholds, "matrices": matrices},
        warnings=job.warnings,
    )
    report.appendix = [_build_matrix_table(**matrix) for matrix in matrices]  # type: ignore[arg-type]
    for method, threshold in thresholds.items():
        pairs = {
            name: [
                _flatten_matrix(compute_accuracies(run[method], threshold, n))
                for n in SEQUENCE_LENGTHS.values()
            ]
            for name, run in results.items()
        }
        rows = [[name, *(f"{a.mean():.4f} ± {a.std():.3f}" for a in row)] for name, row in pairs.items()]
        means = np.array([[a.mean() for a in row] for row in pairs.values()])
        rows += [
            [name, *(f"{value:.4f}" for value in row)]
            for name, row in (("mean", means.mean(0)), ("std. dev.", means.std(0)))
        ]
        note = f"Threshold {threshold:.4g}."
        if method != CALIBRATED_DEFAULT and "threshold" not in job.overrides:
            note += f" It is the best on the test runs of {calibration_camera}."
        title = f"Table 10, {method}: accuracy by images in a sequence"
        report.tables.append(Table(title, ["test run", *SEQUENCE_LENGTHS], rows, note))
    name, run = next(iter(results.items()))
    for method in [*METHOD_NAMES, *([DEFAULT] if job.include_default else [])]:
        candidates = _list_threshold_candidates([run[method]])
        for known, row in compute_accuracies(run[method], candidates).items():
            lines = {f"against {room}": (candidates, values) for room, values in row.items()}
            plot = LinePlot(f"Figure 9: {method}, {name}, {known} known", "threshold", "accuracy", lines)
            report.plots[re.sub(r"\W", "-", f"figure9-{method}-{known}")] = plot
    return report


def _build_matrix_table(
    run: str, method: str, sequence: str, accuracy: Mapping[str, Mapping[str, float]]
) -> Table:
    rooms = sorted({*accuracy, *(room for row in accuracy.values() for room in row)})
    rows = [
        [known, *(format_cell(row.get(room), "{:.4f}") for room in rooms)] for known, row in accuracy.items()
    ]
    return Table(f"{method}, {run}, sequences of {sequence}", ["known room", *rooms], rows)
