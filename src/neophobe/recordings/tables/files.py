"""Readers for a table file, and for the partitions into which `--split-by` divides one."""

from __future__ import annotations

import io
import math
import mmap
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote, unquote

import polars as pl

from neophobe.errors import NeophobeError
from neophobe.recordings.formats import PARQUET_SUFFIXES, TEXT_SUFFIXES, get_file_version
from neophobe.recordings.reader import ReadOptions
from neophobe.recordings.tables.cells import ColumnParser
from neophobe.recordings.tables.columns import (
    Chunks,
    find_column,
    flatten_columns,
    group_row_indices,
    to_strings,
)
from neophobe.recordings.tables.parquet import read_table_size
from neophobe.recordings.tables.reader import TableReader
from neophobe.recordings.tables.text import TextTable
from neophobe.support.formatting import format_list
from neophobe.support.limits import MAX_CHANNELS, MAX_CHUNK_VALUES, require_compression_ratio

MAX_PARTITIONS = 100_000
_MAX_CACHED_FILE_BYTES = 1 << 18


def scan_parquet(path: Path, warn: Callable[[str], None] | None = None) -> pl.LazyFrame:
    """Open a Parquet file, without columns of very long lists, such as point clouds."""
    table = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
    row_count, value_counts = read_table_size(path, get_file_version(path))
    sizes = {  # a null array occupies its full size in memory
        name: max(value_counts[name], row_count * math.prod(getattr(dtype, "shape", ())))
        for name, dtype in table.collect_schema().items()
    }
    wide_columns = [name for name, size in sizes.items() if size > MAX_CHANNELS * row_count]
    if wide_columns and warn:
        warn(f"Columns with over {MAX_CHANNELS:,} values per row are skipped: {format_list(wide_columns)}.")
    require_compression_ratio(sum(sizes[name] for name in sizes.keys() - wide_columns), path.stat().st_size)
    return table.drop(wide_columns) if wide_columns else table


def iter_chunks(table: pl.LazyFrame, warn: Callable[[str], None]) -> Chunks:
    """Yield the rows of a Parquet file or a data frame as chunks of scalar columns."""
    parser = ColumnParser(".", (), warn)
    row_count = table.select(pl.len()).collect().item()
    dtypes = table.collect_schema().dtypes()
    has_lists = any(dtype.is_nested() for dtype in dtypes)
    row_values = int(table.head(1).collect().estimated_size()) // 8 if has_lists else 0
    chunk_rows = max(MAX_CHUNK_VALUES // max(row_values, len(dtypes), 1), 1024)
    for start in range(0, row_count, chunk_rows):
        chunk = table.slice(start, chunk_rows).collect()
        if chunk.is_empty():
            return
        columns = (
            parser.parse_typed(column.name, column.alias("")) if column.dtype == pl.String else column
            for column in chunk
        )
        yield start / row_count, flatten_columns(zip(chunk.columns, columns, strict=True), warn)


class TableFileReader(TableReader):
    def _open(self) -> None:
        self.format = _get_format(self.path)
        self._read_file = _open_table(self.path, self.options, self.warn)
        is_compressed = self.path.suffix.lower() not in (*TEXT_SUFFIXES, *PARQUET_SUFFIXES)
        self._is_cached = self.path.stat().st_size <= _MAX_CACHED_FILE_BYTES and not is_compressed
        super()._open()

    def _read_chunks(self) -> Chunks:
        return self._read_file()


class PartitionReader(TableReader):
    """Reads the rows that have one value in one column. Its path has the form `runs.csv/trial=3`."""

    def _open(self) -> None:
        column, _, self._value = map(unquote, self.path.name.partition("="))
        self.format = _get_format(self.path.parent)
        self._store = _load_partitions(self.path.parent, column, self.options)
        if self._value not in self._store.chunk_index:
            raise NeophobeError(
                f"'{column}' is never '{self._value}', only {format_list(self._store.chunk_index)}."
            )
        for warning in self._store.warnings:
            self.warn(warning)
        super()._open()

    def _read_chunks(self) -> Chunks:
        return self._store.read_chunks(self._value)


def list_partitions(path: Path, options: ReadOptions) -> list[Path]:
    """Return a virtual path for each value of the column `options.split_by`, in order of first occurrence."""
    with TableReader.translate_errors(path):
        if "split_by" in options.inherited:
            _, head = next(_open_table(path, options, lambda warning: None)(), (0, {}))
            if not options.restrict_to(head).split_by:
                return []
        store = _load_partitions(path, options.split_by or "", options)
    return [path / f"{quote(store.column, ' ')}={quote(value, ' ')}" for value in store.chunk_index]


def _get_format(path: Path) -> str:
    return "Parquet" if path.suffix.lower() in PARQUET_SUFFIXES else "CSV"


def _open_table(path: Path, options: ReadOptions, warn: Callable[[str], None]) -> Callable[[], Chunks]:
    """Return a function that reads the file from its start."""
    if _get_format(path) == "Parquet":
        return lambda: iter_chunks(scan_parquet(path, warn), warn)
    return TextTable(path, options, warn).read_chunks


class _PartitionStore:
    """A table parsed once into a temporary file of Arrow chunks, from which each partition is read alone."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.warnings: list[str] = []
        # By value: the column names and the byte range of each of its chunks.
        self.chunk_index: dict[str, list[tuple[list[str], slice]]] = {}
        with tempfile.TemporaryFile() as file:
            for _, columns in _open_table(path, options, self.warnings.append)():
                self.column = find_column(options.split_by or "", columns)
                values, names = to_strings(columns.pop(self.column)), list(columns)
                table = pl.DataFrame({str(index): column for index, column in enumerate(columns.values())})
                for value, row_indices in group_row_indices(values):
                    start = file.tell()
                    file.write(table[row_indices].write_ipc(None).getbuffer())
                    self.chunk_index.setdefault(value, []).append((names, slice(start, file.tell())))
                    if len(self.chunk_index) > MAX_PARTITIONS:
                        raise NeophobeError(
                            f"'{self.column}' would split it into over {MAX_PARTITIONS:,} recordings."
                        )
            if not self.chunk_index:
                raise NeophobeError("the table has no rows.")
            file.flush()
            self._buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def read_chunks(self, value: str) -> Chunks:
        for index, (names, byte_range) in enumerate(entries := self.chunk_index[value]):
            table = pl.read_ipc(io.BytesIO(self._buffer[byte_range]))
            yield index / len(entries), dict(zip(names, (column.alias("") for column in table), strict=True))


def _load_partitions(path: Path, column: str, options: ReadOptions) -> _PartitionStore:
    options = replace(options, split_by=column.casefold())
    return _load_cached_partitions(path.resolve(), get_file_version(path), options)


@lru_cache(maxsize=4)
def _load_cached_partitions(path: Path, version: object, options: ReadOptions) -> _PartitionStore:
    return _PartitionStore(path, options)
