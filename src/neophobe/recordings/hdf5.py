"""Reads episodes from HDF5 files, in which each dataset has one row per time step.

A file holds one episode, as in ALOHA, or a group for each, as in robomimic (`data/demo_0`).
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import polars as pl

from neophobe.data import CAMERA, SIGNALS, Array, Frame
from neophobe.errors import NeophobeError
from neophobe.imaging.bit_depth import create_array_frame
from neophobe.imaging.stills import create_image_frame
from neophobe.recordings.formats import get_sort_key
from neophobe.recordings.reader import Stream
from neophobe.recordings.tables.columns import Chunks, flatten_columns, require_channel_count
from neophobe.recordings.tables.reader import EpisodeReader
from neophobe.support import limits

_EPISODE_GROUP = re.compile(r"(?i)(demo|ep|episode|traj|trajectory|rollout|trial|run)[-_]?\d+")
# Outcomes, robomimic's shifted copy of `obs`, and the lengths of ALOHA's padded JPEG images.
_METADATA_DATASET = re.compile(r"rewards?|dones?|success|terminated|truncated|next_obs/.*|compress_len")
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_MIN_IMAGE_SIDE = 16  # a smaller uint8 matrix is read as channels


def list_episodes(path: Path) -> list[Path]:
    """Return a virtual path such as `demos.hdf5/demo_3` for each episode group; [] if there are none."""
    with HDF5Reader.translate_errors(path), path.open("rb") as stream, h5py.File(stream, "r") as file:
        names = filter(_EPISODE_GROUP.fullmatch, _get_episode_parent(file))
        return sorted((path / name for name in names), key=get_sort_key)


class HDF5Reader(EpisodeReader):
    """Numeric datasets become channels such as `observations/qpos/0`, and image datasets become cameras."""

    format = "HDF5"
    library_errors = (*EpisodeReader.library_errors, KeyError, ValueError, TypeError, RuntimeError)

    def _open(self) -> None:
        self._file_path = self.path if self.path.is_file() else self.path.parent
        self.options = replace(self.options, source_column=self.options.source_column or "none")
        with self._open_group() as group:
            datasets = _find_datasets(group)
            self._row_count = _infer_row_count(datasets)
            streams = {name: self._describe_dataset(name, dataset) for name, dataset in datasets.items()}
            self._signal_names = [name for name, stream in streams.items() if stream.kind == SIGNALS]
            self._channel_count = sum(math.prod(datasets[name].shape[1:]) for name in self._signal_names)
        require_channel_count(self._channel_count)
        value_count = self._row_count * max(self._channel_count, 1)
        limits.require_compression_ratio(value_count, self._file_path.stat().st_size)
        if not self._signal_names:
            raise NeophobeError("it has no numeric dataset with one row per time step.")
        super()._open()
        self.streams = {
            **self.streams,
            **{name: stream for name, stream in streams.items() if stream.kind != SIGNALS},
        }

    @contextmanager
    def _open_group(self) -> Iterator[h5py.Group]:
        with h5py.File(self._file_path, "r") as file:
            if self.path == self._file_path:
                yield file
            elif isinstance(group := _get_episode_parent(file).get(self.path.name), h5py.Group):
                yield group
            else:
                raise NeophobeError("the file has no such episode.")

    def _describe_dataset(self, name: str, dataset: h5py.Dataset) -> Stream:
        stream_type = f"HDF5 {dataset.dtype} {dataset.shape}"
        if dataset.external or dataset.is_virtual or dataset.file.filename != str(self._file_path):
            reason = "its data is in another file"
        elif len(dataset) - self._row_count not in (0, 1):
            reason = f"it has {len(dataset):,} rows, and the episode {self._row_count:,}"
        elif math.prod(dataset.chunks or ()) * dataset.dtype.itemsize > limits.MAX_CHUNK_BYTES:
            reason = f"its chunks are past the limit of {limits.MAX_CHUNK_BYTES >> 20:,} MiB"
        elif "depth" in name.lower() and dataset.ndim > 2:
            return Stream(name, "skipped", stream_type, "depth images")
        elif _is_image_dataset(dataset):
            return Stream(name, CAMERA, stream_type)
        elif math.prod(dataset.shape[1:]) > limits.MAX_CHANNELS:
            reason = f"it is past the limit of {limits.MAX_CHANNELS:,} channels"
        elif dataset.dtype.kind in "biuf" or dataset.dtype.names or h5py.check_string_dtype(dataset.dtype):
            return Stream(name, SIGNALS, stream_type)
        else:
            reason = "it holds neither numbers nor images"
        self.warn(f"The dataset {name} is skipped: {reason}.")
        return Stream(name, "skipped", stream_type, reason)

    def _read_chunks(self) -> Chunks:
        chunk_rows = limits.MAX_CHUNK_VALUES // max(self._channel_count, 1)
        with self._open_group() as group:
            for start in range(0, self._row_count, chunk_rows):
                rows = slice(start, min(start + chunk_rows, self._row_count))
                columns = (
                    column for name in self._signal_names for column in _split_array(name, group[name][rows])
                )
                yield start / self._row_count, flatten_columns(columns, self.warn)

    def _count_rows(self) -> int:
        return self._row_count

    def _read_frames(self, camera: str, times: Array, pixels: bool) -> Iterator[Frame]:
        with self._open_group() as group:
            dataset = group[camera]
            for index, time in enumerate(times.tolist()):
                yield (
                    _create_frame(camera, time, dataset[index]) if pixels else Frame.from_error(camera, time)
                )


def _get_episode_parent(file: h5py.File) -> h5py.Group:
    return file["data"] if isinstance(file.get("data"), h5py.Group) else file


def _find_datasets(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """Return the non-empty arrays under `group` by relative path. Links to other files are not followed."""
    names: list[str] = []
    group.visit(names.append)
    items = ((name, group[name]) for name in names if not _METADATA_DATASET.fullmatch(name))
    return {name: item for name, item in items if isinstance(item, h5py.Dataset) and item.ndim and item.size}


def _infer_row_count(datasets: dict[str, h5py.Dataset]) -> int:
    """Return the length that accounts for the largest total of rows, as opposed to that of a calibration.

    An episode of n actions may have n + 1 observations. Its length is then n.
    """
    totals: Counter[int] = Counter()
    for dataset in datasets.values():
        totals[len(dataset)] += len(dataset)
    length = max(totals, key=totals.__getitem__, default=0)
    return length - 1 if length - 1 in totals else length


def _is_image_dataset(dataset: h5py.Dataset) -> bool:
    """Whether each row is an encoded image, or uint8 pixels: (H, W), (H, W, C) or (C, H, W)."""
    row_shape = sorted(dataset.shape[1:])
    if math.prod(row_shape) > 4 * limits.MAX_PIXELS:
        return False
    if len(row_shape) < 2:
        is_bytes = dataset.dtype.kind in "SO" or dataset.dtype == np.uint8
        return is_bytes and np.asarray(dataset[0]).tobytes().startswith(_IMAGE_SIGNATURES)
    return (
        dataset.dtype == np.uint8
        and row_shape[:-2] in ([], [1], [3], [4])
        and row_shape[-2] >= _MIN_IMAGE_SIDE
    )


def _create_frame(camera: str, time: float, row: Array | bytes) -> Frame:
    array = np.asarray(row)
    if array.ndim < 2:
        return create_image_frame(camera, time, array.tobytes())
    if array.ndim == 3:
        array = np.moveaxis(array, int(np.argmin(array.shape)), 2)
        array = array[:, :, 0] if array.shape[2] == 1 else array[:, :, :3]
    return create_array_frame(camera, time, array)


def _split_array(name: str, array: Array) -> Iterator[tuple[str, pl.Series]]:
    """Yield one column for each field of a compound type, and for each index after the first axis."""
    if array.dtype.names:
        for field in array.dtype.names:
            yield from _split_array(f"{name}/{field}", array[field])
    elif array.shape[1:] == (1,):
        yield from _split_array(name, array[:, 0])
    elif array.ndim > 1:
        for index in range(array.shape[1]):
            yield from _split_array(f"{name}/{index}", array[:, index])
    elif array.dtype.kind in "SO":
        yield name, pl.Series([bytes(item).decode(errors="replace") for item in array])
    else:  # Polars requires the native byte order
        yield name, pl.Series(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))
