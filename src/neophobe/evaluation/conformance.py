"""`check_detector`: verifies the detector protocol on small simulated recordings."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from neophobe.data import SIGNALS, Array, Batch, Block
from neophobe.detectors.protocol import Detector, Method, Scores
from neophobe.detectors.registry import get_method
from neophobe.errors import NeophobeError
from neophobe.modalities import Modality, get_modality
from neophobe.model import Model, learn, load
from neophobe.recordings import Reader, ReadOptions, Stream
from neophobe.support.compute import Cores

Inputs: TypeAlias = Array | Sequence[Any]  # rows of the signal matrix, or values for `Modality.create_frame`
CHANNELS = ("position", "velocity", "effort", "volts")
FRAME_RATE, TRAINING_FRAME_COUNT = 10, 15
UNKNOWN_SCENE = 5


def check_detector(method: str | Method, settings: Mapping[str, object] | None = None) -> Model:
    """Return the model that `method` learned, or raise NeophobeError with every rule that it breaks."""
    resolved = method if isinstance(method, Method) else get_method(method)
    classes = [detector for detector in resolved.detectors if method in (resolved, detector.kind)]
    role, runs = classes[0].role, list[Any]()
    if role.consumes_frames:
        runs += [_SimulatedRecording(get_modality(role.consumes), scene) for scene in range(2)]
    else:
        for times, values in map(_simulate_signals, range(5)):
            runs.append({"time": times, **dict(zip(CHANNELS, values.T, strict=True))})
    places = {run.name: run for run in runs if any(detector.role.tells_places for detector in classes)}
    model = learn(runs, places=places, method=method, settings=settings, threads=1)
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, "model"))
        loaded = load(Path(directory, "model"), [resolved])
    for original, restored in zip(model.detectors, loaded.detectors, strict=True):
        detector = original.detector
        if type(detector) in classes:
            rules = _check_rules(detector, restored.detector, model.compute_threshold(original))
            if broken := [rule for rule, holds in rules.items() if not holds]:
                raise NeophobeError(f"The detector {detector.kind} breaks these rules: {'; '.join(broken)}.")
    return model


def _check_rules(original: Detector, restored: Detector, threshold: float) -> dict[str, bool]:
    """Return whether each rule holds. `restored` is `original` after saving and loading."""
    times, inputs, extreme_inputs = create_trial_data(original)
    half, tolerance = len(times) // 2, 0.02 if original.role.consumes_frames else 0.001

    def score(
        data: Inputs = inputs, splits: Sequence[int] = (), detector: Detector = original, scale: float = 1
    ) -> Array:
        cores = Cores(workers=1 + len(splits) % 2)
        blocks = score_in_blocks(detector, scale * threshold, times, data, splits, cores)
        return scale * np.concatenate([scores.values for scores in blocks])

    def is_close(actual: Array, expected: Array) -> bool:
        return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-4, atol=tolerance)

    values, extreme_values = score(), score(extreme_inputs)
    blocks = score_in_blocks(original, threshold, times, inputs, [half, len(times) - 1], Cores())
    explanation = blocks[-2].explain(len(blocks[-2].times) - 1)
    return {
        "each frame or sample gets one row": np.array_equal(np.concatenate([s.times for s in blocks]), times)
        and all(len(s.details) == len(s.values) == len(s.times) for s in blocks),
        "anomalies score higher": np.median(values[half:]) > values[:half].max(),
        "scores are finite and not negative on extreme data": np.isfinite(extreme_values).all()
        and (extreme_values >= 0).all(),
        "the threshold divides the scores": is_close(score(scale=2), values),
        "blocks and cores do not change the scores": is_close(score(splits=range(1, len(times))), values)
        and is_close(score(splits=[1, half + 1]), values),
        "no score uses the future": is_close(score(inputs[:half]), values[:half]),
        "a saved model scores the same": is_close(score(detector=restored), values)
        and restored.policy == original.policy,
        "a row is explained, in text and finite facts, even after later blocks": bool(explanation.text)
        and "NaN" not in json.dumps(dict(explanation.facts)),
    }


def score_in_blocks(
    detector: Detector, threshold: float, times: Array, inputs: Inputs, splits: Sequence[int], cores: Cores
) -> list[Scores]:
    """Return the scores of `inputs`, divided into blocks at the indices `splits`."""
    scorer, results = detector.start(threshold, cores), []
    for start, stop in pairwise([0, *splits, len(inputs)]):
        block_times, block_inputs = times[start:stop], inputs[start:stop]
        if detector.role.consumes_frames:
            create_frame = partial(get_modality(detector.role.consumes).create_frame, detector.stream)
            block = Block.from_frames(list(map(create_frame, block_times, block_inputs)), start == 0)
        else:
            block = Block(block_times[-1], (), block_times, np.asarray(block_inputs), start == 0)
        results.append(scorer(block))
    return [scores for scores in results if scores is not None]


def create_trial_data(detector: Detector) -> tuple[Array, Inputs, Inputs]:
    """Return times, inputs whose second half is anomalous, and extreme inputs."""
    if detector.stream == SIGNALS:
        times, values = _simulate_signals(99, row_count=300)
        values[150:, 2] += 15
        extreme = values.copy()
        extreme[:40, 0] = extreme[60:90, 1] = np.nan
        extreme[100:120], extreme[130, 2], extreme[140, 3] = 0, 1e30, -1e300
        return times, values, extreme
    modality = get_modality(detector.role.consumes)
    scene, is_anomalous = (UNKNOWN_SCENE, False) if detector.role.tells_places else (0, True)
    inputs = [modality.simulate(0, step) for step in range(50, 53)]
    inputs += [modality.simulate(scene, step, is_anomalous) for step in range(53, 56)]
    return np.arange(len(inputs)) / FRAME_RATE, inputs, modality.create_extreme_values()[: len(inputs)]


def _simulate_signals(seed: int, row_count: int = 600) -> tuple[Array, Array]:
    """Return times at 50 Hz, and (row_count, 4) noisy sinusoids of a periodic motion."""
    random, times = np.random.default_rng(seed), np.arange(row_count) / 50
    phase = 2.5 * times + random.uniform(0, 6)
    waves = [3 + np.sin(phase), 6 + 2.5 * np.cos(phase), 10 - 4 * np.sin(phase), 24 + 0.3 * np.cos(2 * phase)]
    return times, np.column_stack(waves) + random.normal(0, 0.01, (row_count, 4))


class _SimulatedRecording(Reader):
    """A recording of a simulated scene, with a single stream that is named after its modality."""

    def __init__(self, modality: Modality, scene: int) -> None:
        self._frames = [
            modality.create_frame(modality.name, step / FRAME_RATE, modality.simulate(scene, step))
            for step in range(TRAINING_FRAME_COUNT)
        ]
        self._stream = Stream(modality.name, modality.name, "simulated")
        super().__init__(Path(f"room{scene}"), ReadOptions())

    def _open(self) -> None:
        self.streams = {self._stream.name: self._stream}

    def _read(self, streams: set[str], pixels: bool) -> Iterator[Batch]:
        yield Batch(self._frames[-1].time, self._frames if streams else ())
