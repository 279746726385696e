"""Whether an event names the right channel first. The runs are real, and the faults simulated.

python benchmarks/blame.py DATA/signals
"""

import sys
from itertools import combinations, product
from pathlib import Path

import numpy as np
import polars as pl

import neophobe

# Intervals without a fault: the file, and the time from which it is taken.
INTERVALS = {
    "ur10e_collision": [("3link", 30.0)],
    "ur10e_payload": [("pairA_19_12_23_free", 5.0), ("pairB_20_01_31-unload", 5.0)],
}
LENGTH, START, END = 8.5, 4.0, 5.0  # of an interval, and of the fault in it
SIZES = (1.0, 4.0)  # in standard deviations of the channel over the interval


def iter_faults(values, times):
    """Yield `values` with an offset, a spike and noise at each size, and a stuck value."""
    is_faulty = (times >= START) & (times < END)
    shapes = (
        is_faulty,
        is_faulty & (times < START + 0.03),
        is_faulty * np.random.default_rng(0).normal(size=len(times)),
    )
    yield from (values + size * values.std() * shape for shape, size in product(shapes, SIZES))
    yield np.where(is_faulty, values[is_faulty][0], values)


def get_named_channels(model, run):
    """Return the channels of the event that the fault raised, or None."""
    events = [e for e in model.check(run).events if e.detector == "signals" and START <= e.peak < END + 0.5]
    return [channel["name"] for channel in events[0].explanation.facts["channels"]] if events else None


def main(data_directory):
    for name, intervals in INTERVALS.items():
        model, single, double = neophobe.learn([data_directory / name / "train"]), [], []
        for file, start in intervals:
            run = pl.read_parquet(data_directory / name / f"test/{file}.parquet")
            run = run.filter(pl.col("time").is_between(start, start + LENGTH))
            times = (run["time"] - run["time"][0]).to_numpy()
            for channel in model.channels:
                for values in iter_faults(run[channel].to_numpy(), times):
                    if names := get_named_channels(model, run.with_columns(pl.Series(channel, values))):
                        single.append((names[0] == channel, names == [channel]))
            currents = [channel for channel in model.channels if channel.startswith("current")]
            for pair, size in product(combinations(currents, 2), SIZES):
                offset = size * pl.col(*pair).std() * pl.Series((times >= START) & (times < END))
                if names := get_named_channels(model, run.with_columns(pl.col(*pair) + offset)):
                    double.append(set(names[:2]) == set(pair))
        first, alone = np.sum(single, axis=0)
        print(
            f"{name}: of {len(single)} faults seen, {first} named first and {alone} alone;",
            f"of {len(double)} pairs, {sum(double)} both named first",
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
