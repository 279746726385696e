"""What flaws in the good runs cost the signals detector.

python benchmarks/flawed_runs.py shifts
python benchmarks/flawed_runs.py DATA/signals/SET...

`shifts` is simulated: an arm warms up while its battery sags. A SET has train/, test/ and labels.csv. Some of
its faulty test runs join the training runs, and the remaining test runs are evaluated.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import neophobe
from neophobe.evaluation.metrics import Ranking
from neophobe.recordings.labels import read_labels

FRACTIONS, DRAWS = (0.05, 0.15), 2
READING = neophobe.ReadOptions(time_unit="s")


def simulate_shift(seed, hours, rate=20):
    random, time = np.random.default_rng(seed), np.arange(hours * 3600 * rate) / rate
    warm_up = np.exp(-time / random.uniform(1200, 1800))
    volts = random.uniform(26.5, 27.5) - 1.1 * time / 3600
    columns = {"time": time, "battery": (volts + random.normal(0, 0.02, len(time))).round(2)}
    for joint in range(3):
        pace = np.pi / 2 * (1 + joint % 2)
        position, speed = np.sin(pace * time + joint), pace * np.cos(pace * time + joint)
        friction = (1 + 0.3 * warm_up) * (np.tanh(10 * speed) + 0.5 * speed)
        current = (8 * np.cos(position) - 0.5 * pace**2 * position + friction) * (27 / volts) ** 0.2
        heat = random.uniform(18, 24) + 22 * (1 - warm_up) + 1.5 * time / 3600
        for name, values, noise in ("q", position, 0.001), ("qd", speed, 0.01), ("current", current, 0.1):
            columns[f"{name}{joint}"] = values + random.normal(0, noise, len(time))
        columns[f"t{joint}"] = np.round(4 * (heat + random.normal(0, 0.03, len(time)))) / 4
    return pl.DataFrame(columns)


def evaluate_shifts():
    model = neophobe.learn([simulate_shift(seed, 2) for seed in range(4)])
    counts = [len(model.check(simulate_shift(seed, 3)).events) for seed in range(10, 13)]
    faulty_run = simulate_shift(13, 3).with_columns(
        pl.col("current1") + pl.col("time").is_between(10_000, 10_005)
    )
    caught = any(10_000 <= event.start < 10_001 for event in model.check(faulty_run).events)
    print(f"four 2 h shifts learned; events in 3 h shifts: {counts}; a late push of 1 A caught: {caught}")


def measure_precision(model, tests, labels):
    """Return the average precision over rows or, where whole runs are labelled, over runs."""
    scores, faulty = [], []
    for path in tests:
        rows = model.check(path, reading=READING).scores.filter(detector="signals")
        times, values = rows["time"].to_numpy(), rows["score"].to_numpy()
        for label in (item for item in labels if item.recording == path.stem and item.label != "unsure"):
            label_scores = values[(label.start <= times) & (times < label.end)]
            scores.append(label_scores.max(keepdims=True) if times[-1] < 2 else label_scores)
            faulty.append(np.full(len(scores[-1]), label.label != "normal"))
    scores, faulty = np.concatenate(scores), np.concatenate(faulty)
    return Ranking.from_scores(scores, faulty, np.ones(len(scores))).average_precision


def evaluate_contamination(directory):
    good, tests = sorted(directory.glob("train/*")), sorted(directory.glob("test/*"))
    labels = read_labels(directory / "labels.csv")
    names = {label.recording for label in labels if label.label not in ("normal", "unsure")}
    bad = [path for path in tests if path.stem in names]
    clean, audited = neophobe.learn(good, reading=READING), neophobe.audit(good, reading=READING).recordings
    excluded_s = sum(end - start for item in audited for start, end in item.stretches)
    line = f"{directory.name:16} clean: {excluded_s / sum(item.seconds for item in audited):.1%} left out"
    for fraction in FRACTIONS if bad else ():
        count, changes, recalls = (
            min(max(round(fraction * len(good) / (1 - fraction)), 1), len(bad) // 2),
            [],
            [],
        )
        for seed in range(DRAWS):
            added = [bad[index] for index in np.random.default_rng(seed).permutation(len(bad))[:count]]
            rest = [path for path in tests if path not in added]
            model = neophobe.learn([*good, *added], reading=READING)
            changes.append(measure_precision(model, rest, labels) - measure_precision(clean, rest, labels))
            ranked = neophobe.audit([*good, *added], reading=READING).recordings
            first = sorted(ranked, key=lambda item: -item.score)[: 2 * count]
            recalls.append(len({item.path for item in first} & {path.absolute() for path in added}) / count)
        line += f" | {count} of {count + len(good)}: AP {np.mean(changes):+.3f}, audit {np.mean(recalls):.0%}"
    print(line, flush=True)


if __name__ == "__main__":
    for word in sys.argv[1:]:
        evaluate_shifts() if word == "shifts" else evaluate_contamination(Path(word))
