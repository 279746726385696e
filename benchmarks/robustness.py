"""Accuracy on real recordings with occlusion, a single training run, or faults in the training data.

python benchmarks/robustness.py DATA [covered] [single] [tainted] [bounds]

DATA holds the sets that docs/accuracy.md lists, each with train/, test/ and labels.csv.
"""

import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

import neophobe
from neophobe.detectors.vision.hazard_training import SAME_RUN_MARGIN
from neophobe.evaluation.metrics import Ranking, compute_auroc
from neophobe.recordings.labels import read_labels

BORDER_FRAME_COUNT = 3  # at each end of a place


def list_sorted(directory):
    return sorted(directory.iterdir())


def compute_scores(model, path, detector):
    return model.check(path).scores.filter(detector=detector)["score"].to_numpy()


def score_labelled_frames(model, data_set, excluded_run=None):
    """Return the hazard scores of a set's labelled test frames, and whether each shows a hazard."""
    runs = [path for path in list_sorted(data_set / "test") if path.stem != excluded_run]
    scores = {path.stem: compute_scores(model, path, "hazard") for path in runs}
    labels = [
        label
        for label in read_labels(data_set / "labels.csv")
        if label.recording != excluded_run and label.label != "unsure"
    ]
    intervals = [scores[label.recording][round(10 * label.start) : round(10 * label.end)] for label in labels]
    is_hazard = np.repeat([label.label != "normal" for label in labels], list(map(len, intervals)))
    return np.concatenate(intervals), is_hazard


def evaluate_occlusion(data, directory):
    """Print the AUROC of known against unknown places, with a third of each frame occluded."""
    gardens, rng = data / "places/gardens_point", np.random.default_rng(0)
    occluders = [  # a person and a kettle
        Image.open(list_sorted(data / "camera/dronet/test/DSCN2571")[-1]).crop((100, 0, 210, 244)),
        Image.open(list_sorted(data / "camera/jetbot_objects/test/run3202")[561]).crop((0, 0, 75, 224)),
    ]
    for index, path in enumerate(sorted(gardens.glob("day_left/*/*"))):
        image = Image.open(path)
        occluder = occluders[index % 2].resize((image.width // 3, image.height))
        image.paste(occluder, (int(rng.integers(image.width - occluder.width)), 0))
        (directory / path.parent.name).mkdir(exist_ok=True)
        image.save(directory / path.parent.name / f"{path.stem}.png")
    places, aurocs = list_sorted(gardens / "day_right"), []
    for known_places in (places[0::2], places[1::2]):
        model = neophobe.learn(places={place.name: place for place in known_places})
        original, occluded = (
            {place: compute_scores(model, root / place.name, "place") for place in places}
            for root in (gardens / "day_left", directory)
        )
        interior = {
            place: scores[BORDER_FRAME_COUNT:-BORDER_FRAME_COUNT] for place, scores in original.items()
        }
        for scores in (original, occluded, interior):
            known = np.concatenate([scores[place] for place in known_places])
            unknown = np.concatenate([scores[place] for place in places if place not in known_places])
            aurocs.append(compute_auroc(known, unknown))
    original, occluded, interior = np.reshape(aurocs, (2, 3)).mean(axis=0)
    print(
        f"gardens by day: AUROC {original:.3f}, occluded {occluded:.3f}, without the borders {interior:.3f}"
    )


def evaluate_single_recording(data, directory):
    """Print the fraction of frames over a one-recording model's threshold, without and with the margin."""
    for data_set in sorted(path.parent for path in data.glob("camera/*/labels.csv")):
        for run in list_sorted(data_set / "train")[:2]:
            scores, is_hazard = score_labelled_frames(neophobe.learn(run), data_set)
            fractions = [
                f"{kind} {np.mean(subset * SAME_RUN_MARGIN >= 1):.2f}, {np.mean(subset >= 1):.2f}"
                for kind, subset in (("normal", scores[~is_hazard]), ("hazards", scores[is_hazard]))
                if len(subset)
            ]
            print(f"{data_set.name}, {run.stem}:", "; ".join(fractions), flush=True)


def evaluate_contamination(data, directory):
    """Train with one test run's hazards, as 2% of the frames or as the whole run, and score the others."""
    learn = cache(neophobe.learn)
    for name, source in (
        ("jetbot_objects", "run3202"),
        ("jetbot_objects", "run3345"),
        ("dronet", "GOPR0386"),
    ):
        data_set = data / "camera" / name
        source_frames = list_sorted(data_set / "test" / source)
        hazards = [
            path
            for label in read_labels(data_set / "labels.csv")
            if label.recording == source and label.label not in ("normal", "unsure", "small_far")
            for path in source_frames[round(10 * label.start) : round(10 * label.end)]
        ]
        train = shutil.copytree(data_set / "train", directory / source, copy_function=shutil.copyfile)
        (run := list_sorted(train)[0]).chmod(0o755)
        count = round(0.02 * len(list(train.glob("*/*"))))
        for index, path in enumerate(hazards[:: len(hazards) // count][:count]):
            shutil.copyfile(path, run / f"z{index}{path.suffix}")
        for kind, recordings in (
            ("clean", (data_set / "train",)),
            (f"2% from {source}", (train,)),
            (f"all of {source}", (data_set / "train", data_set / "test" / source)),
        ):
            model = learn(recordings)
            scores, is_hazard = score_labelled_frames(model, data_set, excluded_run=source)
            print(
                f"{name}, {kind}: AP {Ranking.from_scores(scores, is_hazard).average_precision:.3f},",
                f"{np.mean(scores[is_hazard] >= 1):.0%} of hazard frames over the threshold.",
                *model.origin.warnings,
                flush=True,
            )


def evaluate_false_alarm_bounds(data, directory):
    """Compare the false-alarm bound that `learn` prints with the event rate in normal test intervals."""
    for data_set in sorted(path.parent for path in data.glob("*/*/labels.csv")):
        model, labels = neophobe.learn(data_set / "train"), read_labels(data_set / "labels.csv")
        event_count = normal_s = 0
        for path in list_sorted(data_set / "test"):
            event_starts = [event.start for event in model.check(path).events]
            for label in labels:
                if (label.recording, label.label) == (path.stem, "normal"):
                    normal_start = label.start + (label.start > 0)  # skips the second after a fault
                    event_count += sum(normal_start <= start < label.end for start in event_starts)
                    normal_s += max(label.end - normal_start, 0)
        (calibrated,) = model.detectors
        bound = calibrated.calibration.compute_false_alarm_bound(model.compute_threshold(calibrated))
        measured = (
            f"{event_count} events in {normal_s / 60:.1f} min, {3600 * event_count / normal_s:.0f} per hour"
        )
        print(f"{data_set.name}: a bound of {bound:.0f} per hour; measured {measured}", flush=True)


BENCHMARKS = {
    "covered": evaluate_occlusion,
    "single": evaluate_single_recording,
    "tainted": evaluate_contamination,
    "bounds": evaluate_false_alarm_bounds,
}

if __name__ == "__main__":
    for name in sys.argv[2:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as work_directory:
            BENCHMARKS[name](Path(sys.argv[1]), Path(work_directory))
