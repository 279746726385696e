"""The accuracy of the signals detector on real recordings, with each mechanism removed in turn.

python benchmarks/signal_sets.py DATA/signals [SET ...]

DATA/signals holds the sets that docs/accuracy.md lists, each with train/, test/ and labels.csv.
"""

import re
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

from neophobe.data import Block, Run
from neophobe.detectors.protocol import Training
from neophobe.detectors.signals import estimators, nominal, training, transform
from neophobe.evaluation.metrics import Ranking
from neophobe.recordings.labels import read_labels
from neophobe.support.compute import Cores

# The seconds between the instants that are evaluated.
STEPS = {"ur10e_collision": 0.01, "ur10e_payload": 0.01, "baxter_kitting": 0.05, "alfa_uav": 0.05}
STEPS |= {"hiro_injected": 0.02, "skab": 1, "ur3_cobotops": 1, "husky_terrain": 0.1, "franka_touch": 0.02}
PAIRED_SETS = {"skab"}  # a model for each recording
AUROC_SETS = {"husky_terrain"}  # nearly all of it is faulty


def find_nothing(runs, columns):
    return np.zeros((2, columns[0].shape[1]), bool)


def draw_uniform_order(features, mask):
    return np.random.default_rng(0).permutation(len(mask))


TRAINING_ABLATIONS = {
    "nothing": nullcontext,
    "local calibration": partial(patch.object, estimators, "MAX_CELLS", 1),
    "mixture components": partial(patch.object, estimators, "MAX_COMPONENTS", 1),
    "sampling by motion": partial(patch.object, training, "_draw_training_order", draw_uniform_order),
    "trim and refit": partial(patch.object, training, "OUTLIER_RATIO", np.inf),
    "increments": partial(
        patch.multiple, transform, _classify_trends=find_nothing, TEMPERATURE_NAME=re.compile("^$")
    ),
}


def read_run(path):
    table = pl.read_parquet(path).cast(pl.Float64)
    times, rows = np.unique(table[:, 0].to_numpy() - table[0, 0], return_index=True)
    values, starts = table[:, 1:].to_numpy()[rows], range(0, len(times), 1024)
    blocks = [Block(times[-1], (), times[i : i + 1024], values[i : i + 1024], not i) for i in starts]
    return Run(path.stem, times[-1], partial(iter, []), partial(iter, blocks))


def compute_lengths(training_paths, test_paths, labels, step):
    """Return the normalizer, the (instants, views, 1) lengths of the views, and which instants are faulty."""
    channels = pl.read_parquet(training_paths[0]).columns[1:]
    trainer = training.Trainer(Training(list(map(read_run, training_paths)), {}, channels, Cores()))
    with patch.object(trainer, "_score_runs"):  # a ranking needs no threshold
        model = trainer.train()[0].model
    lengths, is_faulty = [], []
    for run in map(read_run, test_paths):
        compute_batch = model.start()
        batches = [batch for block in run.signals() if (batch := compute_batch(block.times, block.values))]
        times = np.concatenate([batch.times for batch in batches])
        run_lengths = np.concatenate([nominal._measure_views(batch.vectors) for batch in batches])
        for label in (label for label in labels if label.recording == run.name and label.label != "unsure"):
            instants = np.arange(label.start + step / 2, label.end, step)
            lengths.append(run_lengths[(times.searchsorted(instants, "right") - 1).clip(0), :, None])
            is_faulty += [label.label != "normal"] * len(instants)
    return model.normalizer, np.concatenate(lengths), np.array(is_faulty)


def evaluate_set(directory):
    paths = [sorted(directory.glob(f"{part}/*")) for part in ("train", "test")]
    pairs = [([a], [b]) for a, b in zip(*paths, strict=True)] if directory.name in PAIRED_SETS else [paths]
    labels = read_labels(directory / "labels.csv")
    return [compute_lengths(*pair, labels, STEPS[directory.name]) for pair in pairs]


def print_row(title, results, removed_view=None):
    """A removed view is set to its held-out median."""
    figures = []
    for name, models in results.items():
        rankings = []
        for normalizer, lengths, is_faulty in models:
            is_removed = np.arange(lengths.shape[1]) == removed_view
            remaining = np.where(is_removed[:, None], normalizer.quantiles[0][:, None], lengths)
            rankings.append(Ranking.from_scores(normalizer.compute_scores(remaining), is_faulty))
        metric = "auroc" if name in AUROC_SETS else "average_precision"
        figures.append(np.mean([getattr(ranking, metric) for ranking in rankings if ranking]))
    print(f"| {title} |", *(f"{value:.3f} |" for value in (*figures, np.mean(figures))), flush=True)


def main(data_directory, *names):
    print("| Without |", *(f"{name} |" for name in names or STEPS), "Mean |")
    for title, remove_mechanism in TRAINING_ABLATIONS.items():
        with remove_mechanism():
            results = {name: evaluate_set(Path(data_directory, name)) for name in names or STEPS}
        print_row(title, results)
        if title == "nothing":
            for view, view_name in enumerate(nominal.VIEW_NAMES):
                print_row(f"the {view_name} view", results, view)
            with patch.object(nominal, "SOLO_WEIGHTS", 0.0):
                print_row("the single-view floor", results)


if __name__ == "__main__":
    main(*sys.argv[1:])
