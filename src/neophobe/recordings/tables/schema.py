"""Infers from a table's first rows which columns hold its timestamps, its source keys and its channels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from neophobe.data import Array
from neophobe.errors import NeophobeError
from neophobe.recordings.clock import REORDER_WINDOW_NS
from neophobe.recordings.reader import ReadOptions
from neophobe.recordings.sources import (
    find_source_keys,
    format_source,
    format_split_hint,
    is_source_name,
    is_value_column,
)
from neophobe.recordings.tables.columns import (
    Columns,
    count_rows,
    find_column,
    is_numeric,
    is_text,
    to_floats,
    to_strings,
)
from neophobe.recordings.tables.times import (
    TimeColumn,
    describe_time_column,
    is_time_name,
    list_time_candidates,
)
from neophobe.support.formatting import format_list
from neophobe.support.limits import MAX_CHANNELS

_KEY_SAMPLE_ROWS = 256


@dataclass(frozen=True)
class TableSchema:
    time: TimeColumn | None  # None if the times follow from `--rate`
    source_columns: tuple[str, ...] = ()  # the keys of a long-format table, which has a row per source
    is_concatenated: bool = False  # one source follows another, so the whole table must be sorted

    def is_channel(self, name: str, column: pl.Series) -> bool:
        if self.source_columns and (name in self.source_columns or is_time_name(name)):
            return False
        return is_numeric(column) and not (self.time and name in self.time.columns)

    def get_sources(self, chunk: Columns) -> pl.Series:
        """Return each row's source: "elbow", "imu/x", or "joint3" for an integer key."""
        parts = []
        for name in self.source_columns:
            keys = to_strings(chunk[name]).str.normalize("NFKC")
            parts.append(pl.lit(keys.replace({key: format_source(name, key) for key in keys.unique()})))
        return pl.select(pl.concat_str(parts, separator="/")).to_series()


def infer_schema(
    head: Columns,
    later_chunks: Iterator[Columns],
    options: ReadOptions,
    warn: Callable[[str], None],
    validate: Callable[[TableSchema], object],
) -> TableSchema:
    """Use the first time column for which `validate` does not raise, or else `options.rate`."""
    requested_keys = _parse_source_option(head, options.source_column)
    sample = _extend_to_second_source(head, later_chunks, requested_keys)
    errors = []
    for name in list_time_candidates(head, options):
        try:
            time = describe_time_column(sample, name, options)
            validate(schema := _infer_timed_schema(sample, time, requested_keys, options.time_unit, warn))
            return schema
        except NeophobeError as error:
            errors.append(error)
    if options.rate is not None and options.time_column is None:
        row_indices = np.arange(count_rows(sample), dtype=float)
        keys = (
            _find_keys(sample, TableSchema(None), row_indices, warn)
            if requested_keys is None
            else requested_keys
        )
        validate(schema := TableSchema(None, keys, is_concatenated=bool(keys)))
        return schema
    if errors:
        raise errors[0]
    raise NeophobeError(
        "it has no time column. Name one with --time-column, or give the rows per second with --rate. "
        f"It has: {format_list(head, 12)}."
    )


def format_channel_name(source: str, column: str) -> str:
    """Return `source/column`, or `source` alone for the column `value`."""
    if not source.strip("/"):
        return column
    return source if is_value_column(column) else f"{source}/{column}"


def find_similar_names(sources: Sequence[str]) -> list[str]:
    """Return the first group of `sources` that differ only in case or surrounding punctuation."""
    groups: dict[str, list[str]] = {}
    for name in sources:
        groups.setdefault(name.casefold().strip(" .,;:!?'\"*"), []).append(name)
    return next((names for names in groups.values() if len(names) > 1), [])


def _parse_source_option(head: Columns, option: str | None) -> tuple[str, ...] | None:
    if option is None or option.strip().lower() in ("", "none"):
        return None if option is None else ()
    return tuple(find_column(name, head) for name in ([option] if option in head else option.split(",")))


def _extend_to_second_source(
    head: Columns, later_chunks: Iterator[Columns], keys: Sequence[str] | None
) -> Columns:
    """If one source fills `head`, append the chunk in which the next source starts."""
    if keys is None:
        keys = [name for name, column in head.items() if is_source_name(name) and _is_discrete(column)]
    constant_keys = [name for name in keys if head[name].n_unique() == 1]
    for chunk in later_chunks if constant_keys else ():
        if any(name in chunk and (chunk[name] != head[name][0]).any() for name in constant_keys):
            return {
                name: pl.concat([column, chunk[name].cast(column.dtype, strict=False)])
                for name, column in head.items()
                if name in chunk
            }
    return head


def _infer_timed_schema(
    sample: Columns,
    time: TimeColumn,
    keys: tuple[str, ...] | None,
    unit: str | None,
    warn: Callable[[str], None],
) -> TableSchema:
    times = time.to_raw_times(sample)
    schema = TableSchema(time, _find_keys(sample, TableSchema(time), times, warn) if keys is None else keys)
    sources = np.zeros(len(times), np.int64)
    if schema.source_columns:
        sources = schema.get_sources(sample).rank("dense").to_numpy().astype(np.int64)
    is_valid = np.isfinite(times)
    is_largest_source = is_valid & (sources == np.bincount(sources[is_valid]).argmax())
    _require_distinct_times(sample, schema, time.name, times, is_largest_source)
    time = time.resolve_unit(times[is_largest_source], unit)
    if not schema.source_columns:
        return TableSchema(time)
    timestamps, sources = to_floats(time.to_nanoseconds(sample))[is_valid], sources[is_valid]
    order = np.argsort(sources, kind="stable")
    has_reset = (np.diff(timestamps[order]) < -REORDER_WINDOW_NS)[np.diff(sources[order]) == 0].any()
    restarts_at_source = (np.diff(timestamps) < -REORDER_WINDOW_NS)[np.diff(sources) != 0].any()
    return TableSchema(time, schema.source_columns, bool(restarts_at_source and not has_reset))


def _find_keys(
    sample: Columns, schema: TableSchema, times: Array, warn: Callable[[str], None]
) -> tuple[str, ...]:
    """Apply `find_source_keys` to the discrete columns, in the rows that have a valid time."""
    is_valid = np.isfinite(times)
    is_increasing = (np.diff(times[is_valid]) > 0).all()
    # A message's sequence number is in every row, but is not a channel that sources have in common.
    columns = {
        name: column
        for name, column in sample.items()
        if not (is_time_name(name) or name.endswith(".seq") or (schema.time and name in schema.time.columns))
    }
    candidates = {
        name: (to_strings(column) if is_text(column) else column.fill_null(0)).to_numpy()[is_valid]
        for name, column in columns.items()
        if _is_discrete(column)
        # For speed: rule out most measurements by their first rows.
        and not (is_increasing and not is_source_name(name) and column.head(_KEY_SAMPLE_ROWS).n_unique() > 32)
        and 1 < column.n_unique() <= MAX_CHANNELS
    }
    if not candidates:
        return ()
    masks = {
        name: ~np.isnan(to_floats(column)[is_valid]) for name, column in columns.items() if is_numeric(column)
    }
    return find_source_keys(times[is_valid], candidates, masks, warn)


def _is_discrete(column: pl.Series) -> bool:
    """Whether `column` holds strings or integral numbers, in at least 90% of its rows."""
    if column.null_count() > len(column) / 10:
        return False
    if not column.dtype.is_float():
        return is_text(column) or column.dtype.is_integer()
    # The first value rules out most columns.
    return not (column[0] or 0) % 1 > 0 and not (np.nan_to_num(to_floats(column)) % 1).any()


def _require_distinct_times(
    sample: Columns, schema: TableSchema, name: str, times: Array, row_mask: Array
) -> None:
    """Only the last row of a timestamp is scored. Refuse if that discards most rows, or a whole source."""
    channels = [column for key, column in sample.items() if schema.is_channel(key, column)]
    if channels:  # in a sparse table, examine the rows of the fullest column
        row_mask = row_mask & max(channels, key=pl.Series.count).is_not_null().to_numpy()
    rows = np.flatnonzero(row_mask)
    _, first_indices = np.unique(times[rows], return_index=True)
    if len(rows) <= 10 or (repeat_fraction := 1 - len(first_indices) / len(rows)) < 0.25:
        return
    if repeat_fraction > 0.6 or 2 * sum(
        _is_alternating(to_floats(column)[rows]) for column in channels
    ) > len(channels):
        raise NeophobeError(
            f"{repeat_fraction:.0%} of its rows repeat the time in '{name}', first at row "
            f"{np.delete(rows, first_indices)[0] + 1}. Name a finer column with --time-column, or give the "
            "rows per second with --rate. If it has a row for each joint or sensor, name the column that "
            f"identifies them with --source-column. {format_split_hint(sample)}"
        )


def _is_alternating(values: Array) -> bool:
    """Whether most values are much closer to the one two rows earlier than to the previous one."""
    return bool(np.mean(3 * abs(values[2:] - values[:-2]) < abs(values[2:] - values[1:-1])) > 0.5)
