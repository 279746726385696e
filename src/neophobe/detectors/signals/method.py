"""The default method for signals: one detector or, for many channels, one for each group of them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from neophobe.data import Array
from neophobe.detectors.outliers import warn_about_outliers
from neophobe.detectors.protocol import Detector, Learned, Method, Trace, Training
from neophobe.detectors.settings import check_ranges
from neophobe.detectors.signals.detector import ChannelGroup, GroupedDetector, SignalsDetector, select_columns
from neophobe.detectors.signals.rows import SAMPLING
from neophobe.detectors.signals.training import PROGRESS_TASK, Trainer, find_outliers, sample_segments
from neophobe.detectors.signals.transform import group_components

GROUPING_ROWS = 2000
SUSTAIN_ROWS, MIN_NORMAL_SCORE, MIN_STEP_FRACTION = 17, 0.7, 0.4  # see `Learned`


@dataclass(frozen=True)
class SignalsSettings:
    group: int = 64  # the maximum size of a group, if there are more than twice as many channels

    def __post_init__(self) -> None:
        check_ranges(self, group=(1, 512))


def learn(training: Training) -> list[Learned]:
    names, groups, group_traces = training.channels, [], []
    training.progress(PROGRESS_TASK, 0.0)
    is_grouped = len(names) > 2 * training.settings.group
    grouping = _group_channels(training) if is_grouped else [np.arange(len(names))]
    for index, columns in enumerate(grouping):

        def report_progress(task: str, fraction: float, index: int = index) -> None:
            training.progress(task, (index + fraction) / len(grouping))

        runs, channels = [select_columns(run, columns) for run in training.runs], [names[c] for c in columns]
        trainer = Trainer(replace(training, runs=runs, channels=channels, progress=report_progress))
        group_detector, traces = trainer.train()
        groups.append(ChannelGroup(columns, group_detector))
        group_traces.append(traces)
    training.progress(PROGRESS_TASK, 1.0)
    if trainer.row_count < max(1000, 20 * len(channels)):
        training.warn(
            f"Signals are learned from only {trainer.row_count} rows of {len(names)} channels."
            " Expect false alarms on any behaviour that they do not contain."
        )
    elif len(training.runs) == 1:
        training.warn(
            "Signals are learned from one recording, which cannot show the variation between good runs."
            " Expect false alarms until you add more."
        )
    # New runs differ from the training runs by more than a few of those differ from each other.
    margin = 1 + 1 / len(training.runs)
    traces = [_merge_traces(segment_traces, margin) for segment_traces in zip(*group_traces, strict=False)]
    warn_about_outliers("the signals", traces, training.warn)
    detector: Detector = GroupedDetector(tuple(groups)) if is_grouped else group_detector
    return [
        Learned(
            detector,
            _mark_score_outliers(traces),
            sustain_rows=SUSTAIN_ROWS,
            min_normal_score=MIN_NORMAL_SCORE,
            min_step_fraction=MIN_STEP_FRACTION,
            # So that a minority of the runs cannot set the threshold.
            max_validation_events=max(len(training.runs) / 2, Learned.max_validation_events),
        )
    ]


def _group_channels(training: Training) -> list[Array]:
    """Order the channels along a maximum spanning tree of similarity, and cut it at its weakest links."""
    count = len(training.channels)
    segments = sample_segments(training.runs, SAMPLING, np.zeros(count, bool)).values()
    values = np.concatenate([rows.values for rows in segments])
    ranks = values[:: len(values) // GROUPING_ROWS + 1].argsort(axis=0).argsort(axis=0)
    ranks = (ranks - ranks.mean(axis=0)).astype(np.float32)
    similarity = np.abs(ranks.T @ ranks) / float(ranks[:, 0] @ ranks[:, 0])  # Spearman's correlation
    # A shared name prefix outweighs correlation, which misses that a velocity belongs to its position.
    paths = [re.split("[/.]", name)[:-1] for name in training.channels]
    for depth in range(1, max(map(len, paths)) + 1):
        parents = np.unique(["/".join(path[:depth]) for path in paths], return_inverse=True)[1]
        similarity += (parents[:, None] == parents) & (np.array(list(map(len, paths))) >= depth)
    for components in group_components(training.channels):
        similarity[np.ix_(components, components)] += 1
    order, links, closest = [], [], np.zeros(count)
    for _ in range(count):
        order.append(channel := int(closest.argmax()))
        links.append(closest[channel])
        closest = np.maximum(closest, similarity[channel])
        closest[order] = -np.inf
    size, cuts = training.settings.group, [0]
    while (last := cuts[-1] + size) < count:
        cuts.append(last - int(np.argmin(links[last - size // 2 : last + 1][::-1])))
    return [np.sort(group) for group in np.split(order, cuts[1:])]


def _merge_traces(traces: Sequence[Trace], factor: float) -> Trace:
    """Return `factor` times the highest score of the groups' `traces`, at the times of the first."""
    times = traces[0].times
    pairs = [(trace, (trace.times.searchsorted(times, "right") - 1).clip(0)) for trace in traces]
    outliers = np.any([trace.outliers[rows] for trace, rows in pairs if trace.outliers is not None], axis=0)
    return Trace(
        traces[0].run, times, factor * np.max([trace.scores[rows] for trace, rows in pairs], axis=0), outliers
    )


def _mark_score_outliers(traces: Sequence[Trace]) -> list[Trace]:
    """Also mark the peaks of a few runs. They were learned, but must not set the threshold."""
    sizes, runs = (
        [len(trace.times) for trace in traces],
        np.unique([t.run for t in traces], return_inverse=True)[1],
    )
    is_outlier = find_outliers(runs.repeat(sizes), np.concatenate([trace.scores for trace in traces]))
    masks = zip(traces, np.split(is_outlier, np.cumsum(sizes)[:-1]), strict=True)
    return [replace(trace, outliers=mask | trace.outliers) for trace, mask in masks]


METHOD = Method((SignalsDetector, GroupedDetector), learn, SignalsSettings)
