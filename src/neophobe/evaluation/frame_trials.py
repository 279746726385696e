"""Injects a modality's faults into normal frames, and scores each frame."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from neophobe.data import Array, Block, Frame, RgbImage
from neophobe.detectors.protocol import Detector, Progress
from neophobe.evaluation.metrics import TrialResult, compute_auroc
from neophobe.modalities import FrameFault, get_modality
from neophobe.streams.feed import Feed
from neophobe.support.compute import Cores, filter_decodable

TILE_WIDTH = 320


def create_value_scorer(detector: Detector, threshold: float, cores: Cores) -> Callable[[Block], Array]:
    """Return a scorer that gives only `Scores.values`."""
    scorer = detector.start(threshold, cores)
    return lambda block: scores.values if (scores := scorer(block)) else np.empty(0)


def sample_payloads(feeds: Sequence[Feed], detector: Detector, count: int, cores: Cores) -> list[Any]:
    """Return up to `count` evenly spaced and downscaled payloads of the detector's stream."""

    def iter_frames() -> Iterator[Frame]:
        blocks = (block for feed in feeds for block in feed.iter_blocks(signals=False))
        return (frame for block in blocks for frame in block.get_frames(detector.stream))

    frame_count, modality = sum(1 for _ in iter_frames()), get_modality(detector.role.consumes)
    indices = {(2 * trial + 1) * frame_count // (2 * count) for trial in range(count)}
    frames = (frame for index, frame in enumerate(iter_frames()) if index in indices)
    return [modality.downscale(frame.payload) for frame in frames if filter_decodable([frame], cores)]


def run_trials(
    detector: Detector,
    threshold: float,
    payloads: Sequence[Any],
    faults: Mapping[str, FrameFault],
    cores: Cores,
    progress: Progress,
) -> tuple[list[TrialResult], bytes]:
    """Return the result of each fault and size, and a JPEG sheet with an example of each."""
    modality = get_modality(detector.role.consumes)

    def create_frame(fault: FrameFault | None, size: float, index: int) -> Frame:
        payload = fault.apply(payloads[index], size, index) if fault else payloads[index]
        return modality.create_frame(detector.stream, float(index), payload)

    def score(fault: FrameFault | None = None, size: float = 0.0) -> tuple[list[Frame], Array]:
        frames = cores.map(partial(create_frame, fault, size), range(len(payloads)))
        return frames, create_value_scorer(detector, threshold, cores)(Block.from_frames(frames))

    clean_scores = score()[1]
    is_counted = clean_scores < 1
    cases = [(row, name, size) for row, name in enumerate(faults) for size in faults[name].sizes]
    results: list[TrialResult] = []
    tiles: list[list[Image.Image]] = [[] for _ in faults]
    for row, name, size in cases:
        progress(f"Injecting faults into {detector.stream}", len(results) / len(cases))
        (frames, scores), size_text = score(faults[name], size), faults[name].size_format.format(size)
        counts = int(is_counted.sum()), int((scores[is_counted] >= 1).sum())
        metrics = compute_auroc(clean_scores, scores), float(np.median(scores))
        results.append(TrialResult(detector.name, detector.stream, name, size, size_text, *counts, *metrics))
        index = (2 * row + 1) * len(payloads) // (2 * len(faults))
        caption = f"{name}, {size_text}: {clean_scores[index]:.2f} to {scores[index]:.2f}"
        tiles[row].append(_draw_tile(frames[index].rgb, caption))
    return results, _encode_sheet(tiles)


def _draw_tile(rgb: RgbImage, caption: str) -> Image.Image:
    height = max(round(TILE_WIDTH * rgb.shape[0] / rgb.shape[1]), 1)
    tile = Image.new("RGB", (TILE_WIDTH + 4, height + 22), "white")
    tile.paste(Image.fromarray(rgb).resize((TILE_WIDTH, height)), (2, 20))
    ImageDraw.Draw(tile).text((4, 4), caption, "black", font_size=13)
    return tile


def _encode_sheet(rows: Sequence[Sequence[Image.Image]]) -> bytes:
    width, height = np.max([tile.size for row in rows for tile in row], axis=0).tolist()
    sheet = Image.new("RGB", (width * max(map(len, rows)), height * len(rows)), "white")
    for row_index, row in enumerate(rows):
        for column_index, tile in enumerate(row):
            sheet.paste(tile, (column_index * width, row_index * height))
    sheet.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
