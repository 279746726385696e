"""Readers for in-memory data frames and arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from neophobe.data import Batch, Frame
from neophobe.errors import NeophobeError
from neophobe.imaging.bit_depth import create_array_frame
from neophobe.recordings.batching import group_frames
from neophobe.recordings.reader import Reader, ReadOptions, Stream
from neophobe.recordings.tables.columns import Chunks, find_column, group_row_indices, to_strings
from neophobe.recordings.tables.files import iter_chunks
from neophobe.recordings.tables.reader import PARSE_ERRORS, TableReader


def create_memory_readers(
    data: Any, name_suffix: str, options: ReadOptions, channels: Sequence[str]
) -> list[Reader]:
    """Return one reader of `data`, or one for each distinct value of the column `options.split_by`."""
    is_array = isinstance(data, np.ndarray)
    is_array_list = (
        isinstance(data, list | tuple) and data and all(isinstance(item, np.ndarray) for item in data)
    )
    if (is_array and data.ndim > 2) or (is_array_list and data[0].ndim > 1):
        return [FrameArrayReader(Path(f"frames{name_suffix}"), options, data)]
    path = Path(f"table{name_suffix}")
    if is_array and not (options.rate or options.time_column or data.dtype.names):
        raise NeophobeError("An array of samples needs its rate: reading=neophobe.ReadOptions(rate=HZ).")
    try:
        table = _to_data_frame(data, channels)
    except (TypeError, ValueError, OverflowError, *PARSE_ERRORS) as error:
        cause = str(error).partition("\n")[0]
        raise NeophobeError(f"{path} is not a valid table: {cause}") from error
    if options.split_by is None or not options.restrict_to(table.columns).split_by:
        return [DataFrameReader(path, options, table)]
    with DataFrameReader.translate_errors(path):
        column = find_column(options.split_by, table.columns)
    return [
        DataFrameReader(Path(f"{path}_{value}"), options, table.drop(column)[row_indices])
        for value, row_indices in group_row_indices(to_strings(table[column]))
    ]


class DataFrameReader(TableReader):
    format = "data frame"

    def __init__(self, path: Path, options: ReadOptions, table: pl.DataFrame) -> None:
        self._table = table
        super().__init__(path, options)
        self.name = str(path)

    def _read_chunks(self) -> Chunks:
        return iter_chunks(self._table.lazy(), self.warn)


class FrameArrayReader(Reader):
    """Reads a sequence of image arrays as one camera at a constant frame rate."""

    def __init__(self, path: Path, options: ReadOptions, images: Sequence[Any]) -> None:
        self._images = images
        super().__init__(path, options)

    def _open(self) -> None:
        if not len(self._images):
            raise NeophobeError("it holds no frame.")
        create_array_frame("camera", 0.0, self._images[0])  # validates the shape and dtype
        self.streams = {"camera": Stream("camera", "camera", "array")}

    def _read(self, streams: set[str], pixels: bool) -> Iterator[Batch]:
        return group_frames(self._iter_frames(pixels and bool(streams)), include_frames=bool(streams))

    def _iter_frames(self, pixels: bool) -> Iterator[Frame]:
        rate = self.options.fps or self.options.rate or self.options.frame_rate
        for index, image in enumerate(self._images):
            self.progress, time = index / len(self._images), index / rate
            yield create_array_frame("camera", time, image) if pixels else Frame.from_error("camera", time)


def _to_data_frame(data: Any, channels: Sequence[str] = ()) -> pl.DataFrame:
    pandas = sys.modules.get("pandas")  # it is already imported if `data` is a pandas object
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return data.lazy().collect()
    if pandas and isinstance(data, pandas.DataFrame | pandas.Series):
        return _convert_pandas(pandas.DataFrame(data))
    if isinstance(data, Mapping):
        return pl.DataFrame([_to_series(name, values) for name, values in data.items()])
    if not isinstance(data, np.ndarray):
        raise NeophobeError(
            "A recording is a path, a Polars or pandas data frame, a dict of columns, or an array of samples "
            f"or frames, not {type(data).__name__}."
        )
    if data.dtype.names:
        return _to_data_frame({name: data[name] for name in data.dtype.names})
    if data.dtype.kind not in "biuf" or not data.ndim or not data.size:
        raise TypeError(f"samples are numbers of shape (rows, channels), not {data.dtype} {data.shape}.")
    columns = np.ma.filled(data.astype(float), np.nan).T.reshape(-1, len(data))
    has_names = len(channels) == len(columns) and not all(name.startswith("column_") for name in channels)
    if channels and not has_names and not channels[0].startswith("column_"):
        raise ValueError(f"it has {len(columns)} columns, and the model {len(channels)} in model.channels.")
    return _to_data_frame(dict(zip(channels if has_names else range(len(columns)), columns, strict=True)))


def _convert_pandas(frame: Any) -> pl.DataFrame:
    """Convert column by column, since `polars.from_pandas` requires PyArrow."""
    index = frame.index
    if any(name is not None and name not in frame.columns for name in index.names):
        frame = frame.reset_index()
    elif index.name is None and index.dtype.kind in "Mmf" and "time" not in frame.columns:
        frame = frame.reset_index(names="time")
    columns = []
    for name, column in frame.items():
        if column.dtype.kind == "M" and column.dt.tz is not None:
            values = column.dt.tz_convert(None).to_numpy()
        elif column.dtype.kind in "biuf" and column.hasnans:
            values = column.to_numpy(float, na_value=np.nan)
        else:
            values = column.to_numpy()
        if values.dtype == object:
            values = np.where(column.isna().to_numpy(), None, values)
        columns.append(_to_series(name, values))
    return pl.DataFrame(columns)


def _to_series(key: object, values: Any) -> pl.Series:
    name = _format_column_name(key)
    if isinstance(values, pl.Series):
        return values.alias(name)
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise TypeError(f"column '{name}' must hold a value for each row, not one {type(values).__name__}.")
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    if isinstance(values, np.ndarray) and values.dtype != object:
        kind = values.dtype.kind
        return pl.Series(name, values.astype(f"{kind}8[ns]") if kind in "Mm" else values)
    return pl.Series(
        name, [item.tolist() if isinstance(item, np.ndarray) else item for item in values], strict=False
    )


def _format_column_name(key: object) -> str:
    if isinstance(key, tuple):  # a pandas MultiIndex
        return "/".join(str(level) for level in key if level != "")
    return f"column_{key}" if isinstance(key, int | np.integer) else str(key)
