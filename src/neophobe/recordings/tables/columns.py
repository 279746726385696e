"""A chunk of a table as named scalar columns: type tests, flattening of nested types, and keying by name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from neophobe.data import Array
from neophobe.errors import NeophobeError
from neophobe.support.formatting import format_list
from neophobe.support.limits import MAX_CHANNELS

# The series themselves are unnamed, since Polars interprets a name such as "*" as a pattern.
Columns = dict[str, pl.Series]
Chunks = Iterator[tuple[float, Columns]]  # each chunk with the fraction of the table that has been read

JOINT_FIELDS = ("position", "velocity", "effort")  # of a JointState; a publisher may leave any empty
# For parallel lists, and for a list of structs: the pattern of a column of names, and the pattern of the
# value columns after the same prefix.
_NAMED_LIST_PATTERNS = {
    re.compile(r"(?i)(?P<prefix>.*[./]|)(?:joint_)?names?[./_\[]?(?P<index>\d+)\]?"): re.compile(
        r"(?P<field>\D+?)[./_\[]?(?P<index>\d+)\]?"
    ),
    re.compile(r"(?P<prefix>.*/)(?P<index>\d+)/name"): re.compile(r"(?P<index>\d+)/(?P<field>.+)"),
}


def is_numeric(column: pl.Series) -> bool:
    return column.dtype.is_numeric() or column.dtype == pl.Boolean


def is_text(column: pl.Series) -> bool:
    return column.dtype in (pl.String, pl.Categorical, pl.Enum)


def count_rows(chunk: Columns) -> int:
    return len(next(iter(chunk.values())))


def to_floats(column: pl.Series) -> Array:
    return column.cast(pl.Float64, strict=False).to_numpy()


def to_strings(column: pl.Series) -> pl.Series:
    """Convert to stripped strings, with "3" for both 3 and 3.0, and "" for null and NaN."""
    strings = column.cast(pl.String).str.strip_chars("\0").str.strip_chars().fill_null("")
    return strings.str.strip_suffix(".0").replace("NaN", "") if column.dtype.is_float() else strings


def find_column(requested_name: str, names: Iterable[str]) -> str:
    """Return the element of `names` that equals `requested_name`, ignoring case if none is identical."""
    names = list(names)
    matches = [name for name in names if name.casefold() == requested_name.strip().casefold()]
    if not matches:
        raise NeophobeError(f"it has no column '{requested_name}'. It has: {format_list(names, 12)}.")
    return requested_name if requested_name in matches else matches[0]


def require_channel_count(channel_count: int) -> None:
    if channel_count > MAX_CHANNELS:
        raise NeophobeError(f"its {channel_count:,} channels are past the limit of {MAX_CHANNELS:,}.")


def group_row_indices(strings: pl.Series) -> Sequence[tuple[str, Array]]:
    """Return each distinct value, in order of first occurrence, with the indices of its rows."""
    groups = strings.to_frame("value").with_row_index().group_by("value", maintain_order=True).agg("index")
    return [(value, indices.to_numpy()) for value, indices in zip(*groups, strict=True)]


def flatten_columns(named_columns: Iterable[tuple[str, pl.Series]], warn: Callable[[str], None]) -> Columns:
    """Expand lists and structs to scalar columns, and drop exact duplicates of a column."""
    columns: Columns = {}
    for index, (nested_name, nested) in enumerate(named_columns):
        for name, column in _flatten_column(
            nested_name.strip() or f"unnamed {index}", nested.alias(""), warn
        ):
            if columns.setdefault(name, column) is not column and not column.equals(columns[name]):
                raise NeophobeError(f"two columns are called '{name}', and their values differ. Rename one.")
            require_channel_count(len(columns))
    return columns


def _flatten_column(
    name: str, column: pl.Series, warn: Callable[[str], None]
) -> Iterator[tuple[str, pl.Series]]:
    if hasattr(column.dtype, "ext_storage"):  # an Arrow extension type, such as LeRobot's Array2D
        column = column.ext.storage()
    if column.dtype == pl.Array:
        column = column.arr.to_list()
    if column.dtype == pl.List:
        length = int(column.list.len().fill_null(0).to_numpy().max(initial=0))
        if length > MAX_CHANNELS:  # an image or a point cloud
            warn(f"The column '{name}' is skipped: its lists have over {MAX_CHANNELS:,} items.")
            return
        for index in range(length):
            yield from _flatten_column(f"{name}/{index}", column.list.get(index, null_on_oob=True), warn)
    elif column.dtype == pl.Struct:
        for field in column.struct.unnest():
            yield from _flatten_column(f"{name}/{field.name}", field.alias(""), warn)
    else:
        yield name, column


def pivot_named_lists(columns: Columns) -> Columns:
    """Replace `name0` and `position0`, as in a JointState, by columns such as `elbow/position`.

    The order of the names may differ between rows.
    """
    named_lists: dict[tuple[str, re.Pattern[str]], dict[str, str]] = defaultdict(dict)
    for name in (name for name in columns if "name" in name.lower() and is_text(columns[name])):
        for name_pattern, value_pattern in _NAMED_LIST_PATTERNS.items():
            if match := name_pattern.fullmatch(name):
                named_lists[match["prefix"], value_pattern][match["index"]] = name
    for (prefix, value_pattern), name_columns in named_lists.items():
        columns = _pivot_list(columns, name_columns, prefix, value_pattern)
    return columns


def _pivot_list(
    columns: Columns, name_columns: Mapping[str, str], prefix: str, value_pattern: re.Pattern[str]
) -> Columns:
    """`name_columns` maps each list index to the column that holds the names at that index."""
    value_columns: dict[str, dict[str, str]] = defaultdict(dict)  # by field, then by list index
    for name, column in columns.items():
        if (
            name.startswith(prefix)
            and is_numeric(column)
            and (match := value_pattern.fullmatch(name, len(prefix)))
        ):
            value_columns[match["field"]][match["index"]] = name
    joint_rows = {index: _group_by_joint(columns[name]) for index, name in name_columns.items()}
    remaining = {name: column for name, column in columns.items() if name not in name_columns.values()}
    output_prefix = "" if prefix.lower() == "field." else prefix  # rostopic prepends "field." to every name
    pivoted: dict[str, Array] = {}
    for field, field_columns in value_columns.items():
        if field_columns.keys() != name_columns.keys() and field not in JOINT_FIELDS:
            continue
        for index in (index for index in field_columns if index in name_columns):
            values = to_floats(remaining.pop(field_columns[index]))
            for joint, rows in (group for group in joint_rows[index] if group[0]):
                channel = f"{output_prefix}{joint}/{field}"
                pivoted.setdefault(channel, np.full(len(values), np.nan))[rows] = values[rows]
            require_channel_count(len(pivoted))
    if not pivoted:
        return columns
    return remaining | {name: pl.Series(values, nan_to_null=True) for name, values in pivoted.items()}


def _group_by_joint(names: pl.Series) -> Sequence[tuple[str, Array | slice]]:
    is_constant = not names.null_count() and (names == names[0]).all()
    return [(to_strings(names[:1])[0], slice(None))] if is_constant else group_row_indices(to_strings(names))
