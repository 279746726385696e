"""The base classes of table readers, which convert chunks of columns to time-ordered samples."""

from __future__ import annotations

import csv
import heapq
import lzma
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import ClassVar

import numpy as np
import polars as pl
import zstandard

from neophobe.data import SIGNALS, Array, Batch, Frame, Samples
from neophobe.errors import NeophobeError
from neophobe.recordings.batching import attach_frames, split_by_load
from neophobe.recordings.clock import DAY_NS, REORDER_WINDOW_NS, ClockValidator, RelativeClock
from neophobe.recordings.reader import DataLossWarning, Reader, Stream, make_skipped_rows_warning
from neophobe.recordings.sources import format_split_hint
from neophobe.recordings.tables.columns import (
    Chunks,
    Columns,
    count_rows,
    is_text,
    pivot_named_lists,
    require_channel_count,
    to_floats,
)
from neophobe.recordings.tables.schema import (
    TableSchema,
    find_similar_names,
    format_channel_name,
    infer_schema,
)
from neophobe.recordings.tables.times import TimeColumn
from neophobe.support.compute import require_polars_threads
from neophobe.support.formatting import format_list
from neophobe.support.limits import MAX_CHANNELS, compute_batch_row_count

# Nanosecond timestamps (n,) and values (n, columns). In a long-format table, column 0 is the source index.
# A later block may have additional columns at the end.
RowBlock = tuple[Array, Array]
_ChunkRows = tuple[Columns, Array, Array]  # a chunk, its source indices (n,), and its values as in a RowBlock

PARSE_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, csv.Error)
_DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
_MAX_ROWS_PER_TIMESTAMP = 25
_MAX_BUFFERED_VALUES = 1 << 25


class TableReader(Reader):
    """Reads one stream, "table", whose channels are the numeric columns that `_read_chunks` yields."""

    library_errors: ClassVar[tuple[type[BaseException], ...]] = (*PARSE_ERRORS, *_DECOMPRESSION_ERRORS)
    format: str
    _is_cached = False  # whether the chunks that `_open` parses are kept for the next pass

    @abstractmethod
    def _read_chunks(self) -> Chunks:
        """Read the table from its first row."""

    def _open(self) -> None:
        require_polars_threads()
        chunks = self._iter_columns()
        head = next(chunks, None)
        if not head:
            raise NeophobeError(" ".join(["the table has no rows.", *self.warnings]))
        self._schema = infer_schema(
            head, chunks, self.options.restrict_to(head), self.warn, partial(self._apply_schema, head)
        )
        text_channels = tuple(name for name, column in head.items() if is_text(column))
        self.streams = {"table": Stream("table", SIGNALS, self.format, text_channels=text_channels)}

    def _apply_schema(self, head: Columns, schema: TableSchema) -> None:
        """Find time 0 under `schema`. Raise NeophobeError if the timestamps of `head` are invalid."""
        if not any(schema.is_channel(name, column) for name, column in head.items()):
            raise NeophobeError(f"no column holds numbers to learn from. It has: {format_list(head, 12)}.")
        self._schema, self._split_hint = schema, format_split_hint(head)
        # If the sources are concatenated, any of them may hold the earliest timestamp.
        chunks, warnings = self._iter_columns() if schema.is_concatenated else [head], list[str]()
        self._start_ns = int(next(self._iter_sorted(chunks, [], [], warnings.append))[0][0])
        self.origin = self._start_ns / 1e9 if schema.time and schema.time.is_unix else None
        for warning in warnings:  # only now, since another schema is tried after an error
            self.warn(warning)

    def _read(self, streams: set[str], pixels: bool) -> Iterator[Batch]:
        clock = RelativeClock(self, self._start_ns)
        columns: list[str] = []
        sources: list[str] = []
        for timestamps, values in self._iter_sorted(self._iter_columns(), columns, sources, self.warn):
            if similar_names := find_similar_names(sources):
                names = format_list([f"'{name}'" for name in similar_names], 3)
                self.warn(f"{names} were read as separate sources. If they are one, use one spelling.")
            times = clock.to_seconds(timestamps)
            for rows in split_by_load(
                times, np.full(len(times), 1 / compute_batch_row_count(values.shape[1]))
            ):
                samples = _split_by_source(times[rows], values[rows], columns, sources) if streams else []
                for item in samples:
                    self._warn_repeated_times(item)
                yield Batch(float(times[rows][-1]), samples=samples)

    def _read_texts(self, channel: str) -> Iterator[tuple[float, str]]:
        codes: dict[str, int] = {}

        def add_code_column(chunk: Columns) -> Columns:
            """Encode the strings as integers in the column "", so that they are sorted like any channel."""
            encoded = [codes.setdefault(text, len(codes)) if text else None for text in chunk[channel]]
            return {**chunk, "": pl.Series(encoded, dtype=pl.Int64)}

        clock, column_index = RelativeClock(self, self._start_ns), int(bool(self._schema.source_columns))
        for timestamps, values in self._iter_sorted(
            map(add_code_column, self._iter_columns()), [""], [], self.warn
        ):
            texts, is_valid = list(codes), ~np.isnan(values[:, column_index])
            times = clock.to_seconds(timestamps)[is_valid].tolist()
            yield from zip(times, (texts[int(code)] for code in values[is_valid, column_index]), strict=True)

    def _iter_columns(self) -> Iterator[Columns]:
        for progress, columns in _load_cached_chunks(self) if self._is_cached else self._read_chunks():
            self.progress = progress
            yield pivot_named_lists(columns)

    def _warn_repeated_times(self, samples: Samples) -> None:
        """Report values that a later row overwrites, as data loss if the clock has stopped."""
        rows = np.flatnonzero(np.diff(samples.times) == 0)
        rows = rows[(abs(samples.values[rows + 1] - samples.values[rows]) > 0).any(axis=1)]
        if len(rows) and self._schema.time:
            self.warn(f"Some rows repeat the time in '{self._schema.time.name}'. The last of each is used.")
            times, counts = np.unique(samples.times[rows], return_counts=True)
            for time in times[counts >= _MAX_ROWS_PER_TIMESTAMP]:
                self.warn(DataLossWarning(f"The clock stops at {time:.2f} s, so rows overwrite each other."))

    def _iter_sorted(
        self, chunks: Iterable[Columns], columns: list[str], sources: list[str], warn: Callable[[str], None]
    ) -> Iterator[RowBlock]:
        """Yield the rows in time order, appending new names to `columns` and `sources`."""
        rows, time = self._iter_rows(chunks, columns, sources), self._schema.time
        blocks = self._apply_time_column(rows, time, warn) if time else self._apply_rate(rows)
        return _sort_in_window(_merge_sources(blocks) if self._schema.is_concatenated else blocks)

    def _iter_rows(
        self, chunks: Iterable[Columns], columns: list[str], sources: list[str]
    ) -> Iterator[_ChunkRows]:
        schema = self._schema
        for chunk in chunks:
            known_columns, row_count = set(columns), count_rows(chunk)
            columns += [
                name for name in chunk if name not in known_columns and schema.is_channel(name, chunk[name])
            ]
            source_indices = np.zeros(row_count, np.int64)
            if schema.source_columns:
                source_indices = _encode_sources(schema.get_sources(chunk), sources)
            require_channel_count(len(columns) * max(len(sources), 1))
            arrays = [
                to_floats(chunk[name]) if name in chunk else np.full(row_count, np.nan) for name in columns
            ]
            values = np.column_stack([source_indices, *arrays] if sources else arrays)
            values[~np.isfinite(values)] = np.nan
            yield chunk, source_indices, values

    def _apply_rate(self, rows: Iterable[_ChunkRows]) -> Iterator[RowBlock]:
        """Time each row by its index within its source."""
        period_ns, totals = 1e9 / (self.options.rate or 1.0), np.zeros(MAX_CHANNELS, np.int64)
        for _, source_indices, values in rows:
            order = np.argsort(source_indices, kind="stable")
            sorted_sources, indices = source_indices[order], totals[source_indices]
            indices[order] += np.arange(len(order)) - np.searchsorted(sorted_sources, sorted_sources)
            totals += np.bincount(source_indices, minlength=MAX_CHANNELS)
            yield np.round(indices * period_ns).astype(np.int64), values

    def _apply_time_column(
        self, rows: Iterable[_ChunkRows], time: TimeColumn, warn: Callable[[str], None]
    ) -> Iterator[RowBlock]:
        """Yield the rows that have a valid timestamp, in file order, with clock resets removed."""
        advice = (
            f"Sort the rows, pad fractions with zeros, or give --time-column or --rate. {self._split_hint}"
        )
        validator = ClockValidator(f"the times in '{time.name}'", advice, warn, self._schema.is_concatenated)
        row_count, previous = 0, None
        for chunk, source_indices, values in rows:
            parsed = time.to_nanoseconds(chunk)
            is_valid = parsed.is_not_null().to_numpy()
            has_value = ~np.isnan(values[:, bool(self._schema.source_columns) :])
            row_numbers, row_count = row_count + 1 + np.arange(len(values)), row_count + len(values)
            if len(lost_rows := row_numbers[~is_valid][has_value[~is_valid].any(axis=1)]):
                message = (
                    f"Rows with no valid time in '{time.name}' were skipped, first at row {lost_rows[0]}."
                )
                warn(make_skipped_rows_warning(len(lost_rows), message))
            if not len(timestamps := parsed.drop_nulls().to_numpy()):
                continue
            if time.is_time_of_day:
                timestamps = _unwrap_midnight(timestamps, previous)
                previous = timestamps[-1]
            # In a sparse table each topic fills other columns, so a row's last value identifies its topic.
            groups = source_indices if self._schema.source_columns else has_value[:, ::-1].argmax(axis=1)
            timestamps, is_kept = validator.repair(timestamps, row_numbers[is_valid], groups[is_valid])
            yield timestamps, values if len(timestamps) == len(values) else values[is_valid][is_kept]


class EpisodeReader(TableReader):
    """A table with cameras, each of which has one frame per row."""

    @abstractmethod
    def _count_rows(self) -> int:
        """Return the number of rows, including those without a valid timestamp."""

    @abstractmethod
    def _read_frames(self, camera: str, times: Array, pixels: bool) -> Iterator[Frame]:
        """Yield the frames of `camera`. `times` holds the time of each row."""

    def _read(self, streams: set[str], pixels: bool) -> Iterator[Batch]:
        batches = super()._read(streams & {"table"}, pixels)
        if not (cameras := sorted(streams - {"table"})):
            yield from batches
            return
        times = np.concatenate(
            [item.times for batch in super()._read({"table"}, False) for item in batch.samples]
        )
        if (row_count := self._count_rows()) != len(times):  # a skipped row still has its frame
            times = np.linspace(times[0], times[-1], row_count)
        frame_iterators = (self._read_frames(camera, times, pixels) for camera in cameras)
        for batch in attach_frames(batches, heapq.merge(*frame_iterators, key=lambda frame: frame.time)):
            self.progress = batch.until / (float(times[-1]) or 1)
            yield batch


@lru_cache(maxsize=1)
def _load_cached_chunks(reader: TableReader) -> list[tuple[float, Columns]]:
    return list(reader._read_chunks())


def _encode_sources(names: pl.Series, known_names: list[str]) -> Array:
    """Return the index of each of `names` in `known_names`, to which new names are appended."""
    known_names += names.filter(~names.is_in(known_names)).unique(maintain_order=True).to_list()
    if len(known_names) > MAX_CHANNELS:
        raise NeophobeError(f"it has over {MAX_CHANNELS:,} sources, such as {format_list(known_names, 3)}.")
    return names.cast(pl.Enum(known_names)).to_physical().to_numpy().astype(np.int64)


def _split_by_source(times: Array, values: Array, columns: list[str], sources: list[str]) -> list[Samples]:
    """Return the samples of each source, omitting the columns in which it has no value."""
    if not sources:
        return [Samples("table", tuple(columns[: values.shape[1]]), times, values)]
    order = np.argsort(values[:, 0], kind="stable")
    samples = []
    for rows in np.split(order, np.flatnonzero(np.diff(values[order, 0])) + 1):
        source, source_values = sources[int(values[rows[0], 0])], values[rows, 1:]
        if len(column_indices := np.flatnonzero(~np.isnan(source_values).all(axis=0))):
            channels = tuple(format_channel_name(source, columns[index]) for index in column_indices)
            samples.append(Samples("table", channels, times[rows], source_values[:, column_indices]))
    return samples


def _sort_in_window(blocks: Iterable[RowBlock]) -> Iterator[RowBlock]:
    """Sort rows that are at most REORDER_WINDOW_NS late. No timestamp spans two output blocks."""
    timestamps, values = np.empty(0, np.int64), np.empty((0, 0))
    for block in blocks:
        ready_count = (
            int(np.searchsorted(timestamps, timestamps[-1] - REORDER_WINDOW_NS)) if len(timestamps) else 0
        )
        if ready_count:
            yield timestamps[:ready_count], values[:ready_count]
        elif values.size > _MAX_BUFFERED_VALUES:
            raise NeophobeError("its times hardly advance. Check --time-column and --time-unit.")
        timestamps, values = _sort_block(
            *_concatenate_blocks([(timestamps[ready_count:], values[ready_count:]), block])
        )
    if not len(timestamps):
        raise NeophobeError("no row has both a time and a value.")
    yield timestamps, values


def _merge_sources(blocks: Iterable[RowBlock]) -> Iterator[RowBlock]:
    """Sort in memory a table that holds one source after another."""
    buffered, value_count = [], 0
    for block in blocks:
        buffered.append(block)
        if (value_count := value_count + block[1].size) > _MAX_BUFFERED_VALUES:
            raise NeophobeError(
                f"it holds one source after the other, and is past the limit of {_MAX_BUFFERED_VALUES:,} "
                "values for such a table. Sort its rows by time."
            )
    if buffered:
        yield _sort_block(*_concatenate_blocks(buffered))


def _unwrap_midnight(timestamps: Array, previous: int | None) -> Array:
    """Add the elapsed days to times of day. A step of nearly a day, in either direction, crosses midnight."""
    steps = np.diff(timestamps, prepend=timestamps[0] if previous is None else previous)
    day_steps = np.where(abs(steps) > 0.75 * DAY_NS, np.round(steps / DAY_NS), 0)
    return timestamps - DAY_NS * np.cumsum(day_steps, dtype=int)


def _concatenate_blocks(blocks: list[RowBlock]) -> RowBlock:
    """Concatenate `blocks`, padding the earlier ones with NaN to the width of the last."""
    blocks = [block for block in blocks if len(block[0])]
    if len(blocks) == 1:
        return blocks[0]
    timestamps = np.concatenate([timestamps for timestamps, _ in blocks])
    concatenated, start = np.full((len(timestamps), blocks[-1][1].shape[1]), np.nan), 0
    for _, values in blocks:
        concatenated[start : start + len(values), : values.shape[1]] = values
        start += len(values)
    return timestamps, concatenated


def _sort_block(timestamps: Array, values: Array) -> RowBlock:
    if not (np.diff(timestamps) < 0).any():
        return timestamps, values
    order = np.argsort(timestamps, kind="stable")
    return timestamps[order], values[order]
