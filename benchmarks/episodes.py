"""Measures `audit` and the naming of taught faults on a labeled set of episodes.

    python benchmarks/episodes.py DIRECTORY

DIRECTORY holds train/ (good runs), test/ and labels.csv. Times are processor seconds.
"""

import csv
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import neophobe

DRAW_COUNT, GOOD_COUNT, FAULTY_COUNT = 20, 20, 3
NAMING_DRAW_COUNT, EXAMPLE_COUNT = 3, 2


def read_faults(directory):
    """Return the paths of the faulty test runs, by label."""
    with (directory / "labels.csv").open() as file:
        labels = {
            r["recording"]: r["label"] for r in csv.DictReader(file) if r["label"] not in ("normal", "unsure")
        }
    faults = defaultdict(list)
    for path in sorted((directory / "test").iterdir()):
        if path.stem in labels:
            faults[labels[path.stem]].append(path)
    return faults


def measure_audit(good, faulty, random):
    rates = []
    for _ in range(DRAW_COUNT):
        groups = [random.choice(faulty, FAULTY_COUNT, False), random.choice(good, GOOD_COUNT, False)]
        flagged = {entry.path for entry in neophobe.audit([*groups[0], *groups[1]]).odd}
        rates.append([np.mean([path.absolute() in flagged for path in group]) for group in groups])
    print("audit flags {:.0%} of the faulty runs and {:.1%} of the good ones".format(*np.mean(rates, axis=0)))


def measure_scaling(good):
    for count in (len(good) // 10, len(good) // 10 * 10):
        start = time.process_time()
        neophobe.audit(good[:: len(good) // count][:count])
        print(f"audit of {count} runs: {time.process_time() - start:.1f} s")


def measure_naming(good, faults, random):
    model, outcomes = neophobe.learn(good, episodes=True), []
    for _ in range(NAMING_DRAW_COUNT):
        examples = {
            label: list(random.choice(paths, EXAMPLE_COUNT, False)) for label, paths in faults.items()
        }
        taught = model
        for label, paths in examples.items():
            taught = taught.teach(paths, hazard=label)
        for label, paths in faults.items():
            names = taught.check_episodes([path for path in paths if path not in examples[label]])["hazard"]
            outcomes += [name and name == label for name in names]
    named = [outcome for outcome in outcomes if outcome is not None]
    print(f"{len(named) / len(outcomes):.0%} of the other faults get a name; {np.mean(named):.0%} are right")


def main():
    directory, random = Path(sys.argv[1]), np.random.default_rng(0)
    good, faults = sorted((directory / "train").iterdir()), read_faults(directory)
    measure_audit(good, [path for paths in faults.values() for path in paths], random)
    measure_scaling(good)
    measure_naming(good, faults, random)


if __name__ == "__main__":
    main()
