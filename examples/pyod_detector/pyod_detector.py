"""A signals detector around PyOD's nearest neighbours: `neophobe learn good --method pyod-knn -o MODEL`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pyod.models.knn import KNN

from neophobe.data import Array, Block
from neophobe.detectors.holdout import Folds
from neophobe.detectors.protocol import (
    SIGNALS,
    SIGNALS_ROLE,
    Detector,
    Explanation,
    Learned,
    Method,
    Policy,
    Scorer,
    Scores,
    Trace,
    Training,
)
from neophobe.detectors.signals.rows import Hold
from neophobe.support.compute import Cores

MAX_EXAMPLES = 5000


@dataclass(frozen=True)
class KnnSettings:
    neighbours: int = 5  # `--set neighbours=10` changes it


@dataclass(frozen=True, eq=False)
class KnnDetector(Detector):
    kind, role = "pyod-knn", SIGNALS_ROLE

    # A model file stores these fields. It contains no pickle, so PyOD is refitted after loading.
    stream: str
    policy: Policy
    channels: list[str]
    examples: Array  # (n, channels) normal rows
    neighbours: int

    def start(self, threshold: float, cores: Cores) -> Scorer:
        hold = Hold(len(self.channels))  # forward-fills channels that are sampled at different times
        self.compute_raw_scores(self.examples[:1])  # fits now, so that no live sample waits for it

        def score(block: Block) -> Scores | None:
            rows = hold(block.times, block.values)
            if not len(rows):
                return None
            blamed = [
                self.channels[column] for column in np.abs(self._standardize(rows.values)).argmax(axis=1)
            ]
            values = self.compute_raw_scores(rows.values) / threshold
            return Scores(rows.times, values, blamed, lambda row: Explanation(f"{blamed[row]} is unusual"))

        return score

    def compute_raw_scores(self, values: Array) -> Array:
        return self._knn.decision_function(self._standardize(values))

    def _standardize(self, values: Array) -> Array:
        mean, deviation = self._moments
        return np.nan_to_num((values.clip(-1e30, 1e30) - mean) / deviation).clip(-1e6, 1e6)

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        return np.nanmean(self.examples, axis=0), np.nanstd(self.examples, axis=0) + 1e-9

    @cached_property
    def _knn(self) -> KNN:
        return KNN(n_neighbors=self.neighbours).fit(self._standardize(self.examples))


def learn(training: Training) -> list[Learned]:
    chunks = []
    for index, run in enumerate(training.runs):
        hold = Hold(len(training.channels))
        for rows in (hold(block.times, block.values) for block in run.signals()):
            chunks.append((np.full(len(rows), index), rows.times, rows.values))
    runs, times, values = map(np.concatenate, zip(*chunks, strict=True))

    def fit(rows: Array) -> KnnDetector:
        examples, policy = rows[:: len(rows) // MAX_EXAMPLES + 1], Policy(rise=0.1, fall=0.3)
        return KnnDetector(SIGNALS, policy, list(training.channels), examples, training.settings.neighbours)

    # The threshold comes from cross-validated scores of the normal data.
    folds, scores = Folds(runs, times, count=5, lopsided=0.4).rows, np.zeros(len(times))
    for fold in np.unique(folds):
        scores[folds == fold] = fit(values[folds != fold]).compute_raw_scores(values[folds == fold])
    traces = [Trace(run.name, times[runs == n], scores[runs == n]) for n, run in enumerate(training.runs)]
    return [Learned(fit(values), traces)]


METHOD = Method((KnnDetector,), learn, KnnSettings)
