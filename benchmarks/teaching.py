"""The effect of camera lessons on real recordings: python benchmarks/teaching.py DATA

DATA holds camera/jetbot_objects.
"""

import sys
from pathlib import Path

import numpy as np

import neophobe
from neophobe.recordings.labels import read_labels

# Each is one event of `check`. "at" is the time of the frame that the review page shows.
BOTTLE = ("run3202", {"start": 2.8, "end": 4.9, "at": 4.2})
BOTTLE_THEN_KETTLE = ("run3202", {"start": 7.4, "end": 11.2, "at": 7.6})
KETTLE = ("run3202", {"start": 28.1, "end": 30.4, "at": 29.3})
CONES = [("run3345", {"start": 24.8, "end": 28.7}), ("run3345", {"start": 35.1, "end": 36.6})]
HAND_START_S = 43  # later frames of the bottle also show a hand


def print_hit_rates(title, model, data_set, hazard_name=None):
    """Print, by label, the fraction of frames that get `hazard_name`, or else that exceed the threshold."""
    hits = {}
    for recording in sorted((data_set / "test").iterdir()):
        rows = model.check(recording).scores.filter(detector="hazard")
        is_hit = rows["detail"] == hazard_name if hazard_name else rows["score"] >= 1
        times = rows["time"].to_numpy()
        for label in read_labels(data_set / "labels.csv"):
            if label.recording == recording.name and not (
                label.label == "bottle" and label.start > HAND_START_S
            ):
                is_labelled = (times > label.start - 1e-6) & (times < label.end - 1e-6)
                hits.setdefault(label.label, []).extend(is_hit.fill_null(False).to_numpy()[is_labelled])
    rates = [f"{name} {np.mean(hits[name]):.0%}" for name in ("bottle", "kettle", "cone", "normal")]
    print(f"{title}: {', '.join(rates)}", flush=True)


def teach_events(model, data_set, events, **options):
    for recording, event in events:
        model = model.teach(data_set / "test" / recording, **event | options)
    return model


def main(data_set):
    model = neophobe.learn(data_set / "train")
    print_hit_rates("no lesson", model, data_set)
    for title, event in ("bottle", BOTTLE), ("bottle, then kettle", BOTTLE_THEN_KETTLE):
        for lesson, options in ("bottle harmless", {}), ("all normal", {"at": None}):
            print_hit_rates(
                f"{title}: {lesson}", teach_events(model, data_set, [event], normal=True, **options), data_set
            )
    for name, events in ("cone", CONES), ("kettle", [KETTLE]), ("bottle", [BOTTLE]):
        print_hit_rates(f"named {name}", teach_events(model, data_set, events, hazard=name), data_set, name)


if __name__ == "__main__":
    main(Path(sys.argv[1], "camera/jetbot_objects"))
