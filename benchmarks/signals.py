"""The signals detector's speed beside PyOD's KNN on windows of 8.

    python benchmarks/signals.py [DIRECTORY]        # with pyod, as `make benchmark` has it

A DIRECTORY holds train/ and test/ with Parquet files whose first column is the time in seconds.
Without one, simulated arms of 21 and 200 channels are timed. Both methods get the same rows.
"""

import argparse
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from measurement import describe_processor, measure_seconds
from numpy.lib.stride_tricks import sliding_window_view

from neophobe.data import Block, Run
from neophobe.detectors.protocol import Training
from neophobe.detectors.signals.method import SignalsSettings, learn
from neophobe.support.compute import Cores

WINDOW = 8
BATCH_ROWS, SINGLE_ROWS = 2000, 200
REPEATS = 3
TARGET = 2.0


def simulate_arm(seed, channels):
    """20 s at 200 Hz: the time, then positions, velocities and efforts."""
    random = np.random.default_rng(seed)
    times = np.arange(4000) / 200
    angles = (times[:, None] + random.uniform(0, 20)) * np.linspace(0.5, 2, -(-channels // 3))
    values = np.hstack((np.sin(angles), np.cos(angles), np.cos(np.sin(angles).cumsum(axis=1))))[:, :channels]
    return np.column_stack((times, values + random.normal(0, 0.01, values.shape)))


def read_tables(directory):
    tables = {path.stem: pl.read_parquet(path) for path in sorted(directory.glob("*.parquet"))}
    return {name: table.to_numpy().astype(np.float64) for name, table in tables.items()}


def make_block(table):
    return Block(table[-1, 0], (), table[:, 0].copy(), table[:, 1:].copy(), starts_segment=True)


def train_detector(tables, names=None):
    runs = [
        Run(name, np.ptp(table[:, 0]), partial(iter, []), partial(iter, [make_block(table)]))
        for name, table in tables.items()
    ]
    names = names or [f"channel {index}" for index in range(1, next(iter(tables.values())).shape[1])]
    return learn(Training(runs, {}, names, Cores(), settings=SignalsSettings()))[0]


def measure_cost(work):
    """Return the duration and the peak allocation of `work`, as text."""
    tracemalloc.start()
    seconds, peak = measure_seconds(work), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{seconds:.1f} s in {peak / 1e6:.0f} MB"


def compare_speed(train, test):
    """Print the timings, and return whether scoring is `TARGET` times as fast as PyOD."""
    from pyod.models.knn import KNN

    values = np.concatenate([*train.values()])[:, 1:]
    mean, deviation = values.mean(axis=0), values.std(axis=0) + 1e-12
    fitted = {}

    def make_windows(table):
        view = sliding_window_view((table[:, 1:] - mean) / deviation, WINDOW, axis=0)
        return view.reshape(len(view), -1)

    def fit_detector():
        fitted["detector"] = train_detector(train).detector

    def fit_knn():
        fitted["knn"] = KNN().fit(np.concatenate([make_windows(table) for table in train.values()]))

    def score_blocks(blocks):
        score = fitted["detector"].start(1.0, Cores())
        for item in blocks:
            score(item)

    def score_with_knn(batches):
        for item in batches:
            fitted["knn"].decision_function(item)

    print(f"{len(values)} training rows of {values.shape[1]} channels")
    print(f"  learn   neophobe {measure_cost(fit_detector)}  PyOD KNN {measure_cost(fit_knn)}")
    ratios = []
    for name, rows, cuts in (("batch", test[:BATCH_ROWS], 1), ("singly", test[:SINGLE_ROWS], SINGLE_ROWS)):
        tables, batches = (np.array_split(a, min(cuts, len(a))) for a in (rows, make_windows(rows)))
        row_seconds = measure_seconds(
            partial(score_blocks, [make_block(table) for table in tables]), REPEATS
        ) / len(rows)
        knn_row_seconds = measure_seconds(partial(score_with_knn, batches), REPEATS) / (
            len(rows) - WINDOW + 1
        )
        ratios.append(knn_row_seconds / row_seconds)
        print(
            f"  {name:7} neophobe {row_seconds * 1e6:7.1f}  PyOD KNN {knn_row_seconds * 1e6:7.1f}"
            "  microseconds a row:"
            f" {knn_row_seconds / row_seconds:.1f} times as fast",
            flush=True,
        )
    return min(ratios) >= TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directories", nargs="*", type=Path)
    args = parser.parse_args()
    if args.directories:
        results = [
            compare_speed(read_tables(f / "train"), max(read_tables(f / "test").values(), key=len))
            for f in args.directories
        ]
    else:
        results = [
            compare_speed({f"run {n}": simulate_arm(n, c) for n in range(5)}, simulate_arm(5, c))
            for c in (21, 200)
        ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    print(describe_processor())
    main()
