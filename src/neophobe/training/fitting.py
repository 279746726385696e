"""Fits a model to a dataset: each method's detectors, their calibration, and the health limits."""

from __future__ import annotations

import errno
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from neophobe.alarms.calibration import Calibration
from neophobe.data import SIGNALS, Array
from neophobe.detectors import registry
from neophobe.detectors.protocol import Learned, Method, Progress, Training
from neophobe.errors import NeophobeError
from neophobe.health.fitting import fit_health_limits
from neophobe.persistence.schema import CalibratedDetector, ModelRecord, Origin
from neophobe.streams.feed import Scope
from neophobe.streams.schema import StreamSchema, normalize_name
from neophobe.support.compute import Cores
from neophobe.support.formatting import format_list
from neophobe.training.dataset import Dataset

MASK_SIDE = 224  # masks are stored as squares, and scaled to the frame
MaskSource = str | Path | Array


@dataclass(frozen=True)
class LearnOptions:
    false_alarms_per_hour: float
    methods: Sequence[str | Method]
    settings: Mapping[str, object]
    masks: Mapping[str, MaskSource]
    cores: Cores
    progress: Progress
    episodes: bool | None = None  # whether to learn the episode detector; None decides from the data


def fit_model(dataset: Dataset, options: LearnOptions) -> tuple[ModelRecord, list[Learned]]:
    """Return the model, and the held-out scores of each of its detectors."""
    schema, runs, progress = dataset.schema, dataset.runs, options.progress
    modalities = {*schema.frame_streams.values(), *([SIGNALS] if schema.signals else [])}
    methods = registry.select_methods(options.methods, modalities, any(run.places for run in runs))
    settings = registry.resolve_settings(list(methods), options.settings)

    warnings: list[str] = []
    masks = resolve_masks(options.masks, schema)
    training = Training(
        runs, schema.frame_streams, schema.channels, options.cores, masks, warnings.append, progress
    )
    try:
        results = [
            learned
            for method, roles in methods.items()
            for learned in method.learn(replace(training, roles=roles, settings=settings[method]))
        ]
        results += _learn_episodes(training, results, options.episodes, dataset.scope)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise NeophobeError(
            f"Cannot write to the temporary directory {tempfile.gettempdir()}: {error.strerror}. "
            "Free some space, or set TMPDIR to another directory."
        ) from error
    named_runs = [(entry.run.name, entry.cache.iter_metadata) for entry in dataset.training_runs]
    limits = fit_health_limits(schema, named_runs, dataset.watch_candidates, warnings.append, progress)
    origin = Origin(
        [(run.name, run.duration) for run in runs],
        dataset.excluded_streams,
        [*warnings, *dataset.get_warnings()],
        dataset.scope.when,
        [entry.cache.compute_fingerprint() for entry in dataset.training_runs],
    )
    detectors = tuple(
        CalibratedDetector(result.detector, Calibration.from_learned(result)) for result in results
    )
    return ModelRecord(schema, detectors, limits, options.false_alarms_per_hour, origin), results


def _learn_episodes(
    training: Training, results: Sequence[Learned], is_requested: bool | None, scope: Scope
) -> list[Learned]:
    """Return the episode detector, if it applies. It shares the encoders of the detectors in `results`."""
    from neophobe.detectors.episodes.training import learn_episodes

    if scope.start or scope.end is not None:
        if is_requested:
            raise NeophobeError("--episodes needs whole episodes. Use --when instead of --from and --to.")
        return []
    if is_requested is False or any(result.detector.role.scores_episodes for result in results):
        return []
    return learn_episodes(training, [result.detector for result in results], bool(is_requested))


def resolve_masks(sources: Mapping[str, MaskSource], schema: StreamSchema) -> dict[str, Array]:
    """Return boolean masks by stream; True is ignored. The key "" means the only primary stream."""
    streams = {normalize_name(stream): stream for stream in schema.frame_streams}
    if len(schema.primary_streams) == 1:
        streams[""] = schema.primary_streams[0]
    for name in sources:
        if normalize_name(name) not in streams:
            raise NeophobeError(
                f"--mask must be CAMERA=IMAGE, where CAMERA is one of {format_list(schema.frame_streams)}, "
                f"not '{name}'."
            )
    return {streams[normalize_name(name)]: read_mask(source) for name, source in sources.items()}


def read_mask(source: MaskSource) -> Array:
    """Return a (MASK_SIDE, MASK_SIDE) boolean array that is True where `source` is white."""
    from PIL import Image  # not needed for a model of signals

    if isinstance(source, np.ndarray):
        if source.ndim < 2 or source.shape[2:] not in ((), (3,), (4,)):
            raise NeophobeError(f"A mask must have the shape (height, width), not {source.shape}.")
        image = Image.fromarray((source != 0).astype(np.uint8) * 255)
    else:
        try:
            with Image.open(source) as file:
                image = Image.alpha_composite(Image.new("RGBA", file.size, "black"), file.convert("RGBA"))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise NeophobeError(f"Cannot read the mask {source} as an image.") from error
    mask = np.asarray(image.convert("L").resize((MASK_SIDE, MASK_SIDE), Image.Resampling.BOX)) > 127
    if not 0 < mask.mean() < 0.9:
        raise NeophobeError(
            f"A mask must be white where the view is ignored, on under 90% of it. "
            f"This one is {mask.mean():.0%} white."
        )
    return mask
