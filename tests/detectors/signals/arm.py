"""A simulated arm, and helpers that train and score the signals detector on arrays."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from neophobe.alarms.calibration import Calibration
from neophobe.alarms.debounce import Debouncer
from neophobe.data import Block, Run
from neophobe.detectors.protocol import Training
from neophobe.detectors.signals.detector import SignalsDetector
from neophobe.detectors.signals.method import SignalsSettings, learn
from neophobe.support.compute import Cores

CHANNELS = [
    f"{joint}/{part}" for part in ("position", "velocity", "effort") for joint in ("base", "elbow", "wrist")
]


def simulate_arm(seed, seconds=12.0, rate=100.0, pause=None, pace=None):
    """Return the times and values of a periodic motion from a random phase. The arm stops during `pause`."""
    random = np.random.default_rng(seed)
    times = np.arange(round(seconds * rate)) / rate
    speed = np.full(len(times), pace or random.uniform(0.95, 1.05))
    if pause:
        speed *= np.clip(np.maximum(pause[0] - times, times - pause[1]) / 0.5, 0, 1)
    angles = (random.uniform(0, 7) + np.cumsum(speed) / rate * 1.5)[:, None] * [1, 2, 3] + [0, 1, 2]
    position = np.sin(angles) * [1.0, 0.6, 0.3]
    velocity = np.gradient(position, 1 / rate, axis=0)
    effort = 4 * np.cos(position.cumsum(axis=1)) + np.tanh(8 * velocity) + 0.5 * velocity
    values = np.hstack((position, velocity, effort))
    noise = random.normal(size=values.shape) * np.repeat([0.001, 0.01, 0.05], 3)
    noise[speed == 0, :6] = 0  # braked encoders repeat exactly
    return times, values + noise


def add_offset(recording, name, offset, start=5.0, end=7.0):
    times, values = recording[0], recording[1].copy()
    values[:, CHANNELS.index(name)] += np.where((times >= start) & (times < end), offset, 0)
    return times, values


def iter_blocks(times, values, cuts=()):
    for index, rows in enumerate(np.split(np.arange(len(times)), cuts)):
        until = times[rows[-1]] if len(rows) else 0.0
        yield Block(until, (), times[rows], values[rows], starts_segment=not index)


def make_run(recording, name="run"):
    times, values = recording
    cuts = range(700, len(times), 700)
    return Run(name, times[-1] - times[0], lambda: iter(()), lambda: iter_blocks(times, values, cuts))


@dataclass(frozen=True)
class TrainedDetector:
    detector: SignalsDetector
    threshold: float
    held_out: list
    warnings: list

    def score_rows(self, recording):
        return self.detector.start(self.threshold, Cores())(next(iter_blocks(*recording)))

    def compute_scores(self, recording, cuts=()):
        results = map(self.detector.start(self.threshold, Cores()), iter_blocks(*recording, cuts))
        return np.concatenate([rows.values for rows in results if rows])

    def measure_alarm_fraction(self, recording, start=-np.inf, end=np.inf):
        rows = self.score_rows(recording)
        assert np.isfinite(rows.values).all()
        alarms = Debouncer(self.detector.policy).feed(rows.times, rows.values)
        return alarms[(rows.times >= start) & (rows.times < end)].mean()

    def teach(self, recording, start=-np.inf, end=np.inf, hazard=None):
        times, values = recording
        mask = (times >= start) & (times < end)
        run = make_run((times[mask], values[mask]))
        return replace(self, detector=self.detector.taught(run, hazard, self.threshold, Cores()))


def train_detector(recordings, names=CHANNELS):
    runs = [r if isinstance(r, Run) else make_run(r, f"run{index}") for index, r in enumerate(recordings)]
    warnings = []
    (learned,) = learn(Training(runs, {}, names, Cores(), warn=warnings.append, settings=SignalsSettings()))
    threshold = Calibration.from_learned(learned).compute_threshold(1.0)
    return TrainedDetector(learned.detector, threshold, learned.held_out, warnings)


@cache
def get_arm_detector():
    return train_detector([simulate_arm(seed) for seed in range(6)])
